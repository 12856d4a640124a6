//! Rank 0 of several: it repeats each call to the workers, then makes it itself.

use std::sync::Arc;
use std::time::Duration;

use warpline_kernels::{KernelTime, Mask, Picked, Work};
use warpline_models::{Progress, Shard};

use super::device::Member;
use super::group::{Group, Hub};
use super::launch;
use super::layout::Layout;
use super::plan::Plan;
use super::rank::Rank;
use super::room::Room;
use super::watchdog::STEP;
use super::wire::{Assignment, Command, Report};
use crate::executor::{Alarm, Executor};
use crate::models::Models;
use crate::{Config, RankOptions, Result};

pub(super) struct Leader<B: Member> {
    // Fields drop in order: the workers are still there while rank 0 leaves the communicator.
    rank: Rank<B>,
    group: Arc<Group>,
    /// How long a call may take. A CPU rank computes inside its calls, so there the [`Hub`] times its waits instead.
    step_limit: Option<Duration>,
    start_limit: Duration,
}

impl<B: Member> Leader<B> {
    pub fn start(
        backend: B,
        config: &Config,
        layout: &Layout,
        models: &Models,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let on_gpu = backend.device().is_gpu;
        let (shard, seat) = (Shard { rank: 0, ranks: layout.ranks }, layout.seat(0, on_gpu));
        if on_gpu && (0..layout.cards.len()).any(|rank| layout.seat(rank, true).sharers > 1) {
            tracing::warn!(
                "--devices names a card twice: that is for testing, as an all-reduce then takes milliseconds"
            );
        }
        let plan = Plan::new(config, shard, seat, backend.memory()?, models)?;
        if on_gpu {
            launch::warn_unless_nccl_is_confined(layout);
        }
        let nccl_id = B::new_id()?;
        let group = Arc::new(Group::gather(&config.ranks, layout)?);
        let ranks = RankOptions { timeout: config.ranks.timeout, ..RankOptions::default() };
        for rank in 1..layout.ranks {
            let assignment = Assignment {
                config: Config { chat_template: None, ranks: ranks.clone(), ..config.clone() },
                extras: models.extras.clone(),
                checkpoint_identity: models.identity(),
                rank,
                seat: (rank < layout.cards.len()).then(|| layout.seat(rank, on_gpu)),
                nccl_id: nccl_id.clone(),
            };
            group.send(Some(rank), &Command::Load(Box::new(assignment)))?;
        }

        let (watchdog, start_limit) = (group.watchdog.clone(), config.ranks.start_timeout);
        let rank = watchdog.guard("loading", None, || Rank::load(backend, plan, models, progress))?;
        let mut leader = Self { rank, step_limit: on_gpu.then_some(group.timeout), start_limit, group };
        let Self { rank, group, .. } = &mut leader;
        group.receive("loading", start_limit, |report| matches!(report, Report::Loaded).then_some(()))?;

        group.send(None, &Command::Join)?;
        let hub = Box::new(Hub(group.clone()));
        let room = watchdog.guard("starting NCCL", Some(start_limit), || {
            watchdog.set_abort(rank.backend.join_group(shard, nccl_id.as_ref(), hub)?);
            rank.room(config)
        })?;
        let rooms = group.receive("joining", start_limit, |report| match report {
            Report::Joined(room) => Some(room),
            _ => None,
        })?;
        let allotment = rooms.into_iter().fold(room, Room::least).allot(config, &rank.demand());
        let allotment = allotment.inspect_err(|error| drop(watchdog.fail(error.to_string())))?;

        group.send(None, &Command::Allocate(allotment.clone()))?;
        watchdog.guard("warming up", Some(start_limit), || rank.allocate(&allotment))?;
        group.receive("warming up", start_limit, |report| matches!(report, Report::Ready).then_some(()))?;
        Ok(leader)
    }

    pub fn rank(&self) -> &Rank<B> {
        &self.rank
    }

    fn step<T>(&mut self, command: &Command, call: impl FnOnce(&mut Rank<B>) -> Result<T>) -> Result<T> {
        self.group.send(None, command)?;
        self.group.watchdog.guard(STEP, self.step_limit, || call(&mut self.rank))
    }
}

impl<B: Member> Executor for Leader<B> {
    fn forward(&mut self, work: &Work) -> Result<()> {
        self.step(&Command::Forward(work.clone()), |rank| rank.forward(work))
    }

    fn sample(&mut self, masks: &[Mask]) -> Result<()> {
        self.step(&Command::Sample(masks.to_vec()), |rank| rank.sample(masks))
    }

    fn collect(&mut self) -> Result<Vec<Picked>> {
        self.step(&Command::Collect, Rank::collect)
    }

    fn draft(&mut self, passes: Vec<Work>) -> Result<()> {
        self.step(&Command::Draft(passes.clone()), |rank| rank.draft(passes))
    }

    fn collect_drafts(&mut self) -> Result<Vec<Vec<Picked>>> {
        self.step(&Command::CollectDrafts, Rank::collect_drafts)
    }

    fn check_idle(&mut self) -> Result<()> {
        self.group.watchdog.check()
    }

    fn profile(&mut self, work: &Work) -> Result<Vec<KernelTime>> {
        self.group.send(None, &Command::Profile(work.clone()))?;
        self.group.watchdog.guard("profiling", Some(self.start_limit), || self.rank.profile(work))
    }

    fn experts_read(&self) -> u64 {
        self.rank.experts_read()
    }

    fn read_ceiling_gb_s(&mut self) -> Result<f64> {
        self.group.watchdog.time("measuring bandwidth", Some(self.start_limit), || self.rank.read_ceiling_gb_s())
    }

    fn on_failure(&mut self, tell: Alarm) {
        self.group.watchdog.set_alarm(tell);
    }
}

impl<B: Member> Drop for Leader<B> {
    fn drop(&mut self) {
        self.group.watchdog.dismiss(self.group.timeout);
        let _ = self.group.send(None, &Command::Stop);
    }
}
