//! One backend with its shard of the model.

use std::collections::BTreeMap;

use warpline_kernels::{Backend, KernelTime, KvShape, Limits, Mask, PAGE_TOKENS, Picked, Work};
use warpline_models::{Drafter, LayerGroup, Program, Progress, Setup, Shard};
use warpline_scheduler::Window;

use super::layout::Seat;
use super::plan::Plan;
use super::room::{Allotment, Demand, Room};
use crate::caches::Caches;
use crate::drafting::first_pass_limits;
use crate::executor::Executor;
use crate::models::Models;
use crate::{Config, Result};

/// On a GPU a recurrent state is written only for every fourth decoded token.
const DEFERRED_TOKENS: usize = 3;

/// Starts in three calls, between which the ranks of a group agree: [`load`](Self::load), [`room`](Self::room) and
/// [`allocate`](Self::allocate).
pub(crate) struct Rank<B: Backend> {
    // Fields drop in order: what the backend allocated goes before the backend.
    drafter: Option<Drafter<B>>,
    program: Program<B>,
    pub(super) backend: B,
    plan: Plan,
    allotment: Allotment,
}

/// What came of the flags and the memory.
pub(super) struct Sizes {
    pub limits: Limits,
    pub step_weight_bytes: usize,
    pub experts: (usize, usize),
    pub caches: Caches,
}

impl<B: Backend> Rank<B> {
    /// A rank that joins no group, ready for its first step.
    pub fn alone(
        backend: B,
        config: &Config,
        shard: Shard,
        seat: Seat,
        models: &Models,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let plan = Plan::new(config, shard, seat, backend.memory()?, models)?;
        let mut rank = Self::load(backend, plan, models, progress)?;
        rank.allocate(&rank.room(config)?.allot(config, &rank.demand())?)?;
        Ok(rank)
    }

    /// Loads the weights and allocates everything but the cache.
    pub(super) fn load(mut backend: B, plan: Plan, models: &Models, progress: &dyn Progress) -> Result<Self> {
        let what = "the weights and a step's buffers";
        let fix = "freeing memory, a lower --max-num-batched-tokens or --max-num-seqs";
        let program = Program::load(&mut backend, &models.main, &plan.setup, &plan.limits, progress);
        let program = program.map_err(plan.if_full(what, fix))?;
        let vocabulary = models.draft.as_ref().unwrap_or(&models.main).vocabulary();
        let passes = (&Limits { vocabulary, ..first_pass_limits(&plan.limits) }, models.extras.longest_draft());
        let load = |source| Drafter::load(&mut backend, (&program, &plan.setup), source, passes, progress);
        let drafter = models.draft_source().map(load).transpose().map_err(plan.if_full(what, fix))?;
        Ok(Self { drafter, program, backend, plan, allotment: Allotment::default() })
    }

    /// What the cache's groups cost.
    pub(super) fn demand(&self) -> Demand {
        let page_bytes = |layers: &LayerGroup| self.backend.page_bytes(layers.shape(self.plan.setup.kv_dtype, 0));
        let groups = self.program.groups();
        let windows = groups.iter().filter_map(|layers| Some((layers.group.window?, page_bytes(layers))));
        let first = page_bytes(&groups[0]) + self.drafter.as_ref().map_or(0, |own| own.page_bytes(&self.backend));
        Demand::new(self.plan.limits, first, windows.collect(), self.program.state_bytes().0)
    }

    /// Measures the room for a cache. Every rank on the device must have loaded, and none allocated.
    pub(super) fn room(&self, config: &Config) -> Result<Room> {
        Ok(Room::new(config, self.plan.seat, self.plan.memory_before, self.backend.memory()?, &self.demand()))
    }

    /// Allocates the cache and records the graphs.
    pub(super) fn allocate(&mut self, allotment: &Allotment) -> Result<()> {
        let (what, fix) = ("the KV cache and graphs", "a lower --gpu-memory-utilization or --kv-cache-tokens");
        self.allotment.clone_from(allotment);
        let Self { drafter, program, backend, plan, .. } = self;
        program.allocate(backend, &allotment.pages, allotment.slots).map_err(plan.if_full(what, fix))?;
        let allocate = |drafter: &mut Drafter<B>| drafter.allocate(backend, program, allotment.pages[0]);
        drafter.iter_mut().try_for_each(allocate).map_err(plan.if_full(what, fix))
    }

    /// The sizes of the whole group, whose shards are alike, with a note on any limit that had to be lowered.
    pub(super) fn sizes(&self) -> Sizes {
        let Plan { limits, setup: Setup { shard, .. }, .. } = self.plan;
        let (wanted, cached) = (limits.context_tokens, self.allotment.pages[0] * PAGE_TOKENS);
        if cached < wanted {
            tracing::info!(
                "the context is cut from the model's {wanted} tokens to the {cached} that the KV cache holds; \
                 a larger --kv-cache-tokens, --kv-cache-dtype fp8 or smaller weights make room for more"
            );
        }
        let sequences = self.allotment.slots.checked_sub(1).map_or(limits.sequences, |most| most.min(limits.sequences));
        if sequences < limits.sequences {
            tracing::info!(
                "{sequences} sequences may run at once, as their recurrent states allow; see --max-num-seqs"
            );
        }
        let experts = self.program.expert_bytes();
        Sizes {
            limits: Limits { context_tokens: wanted.min(cached), sequences, ..limits },
            step_weight_bytes: self.program.step_bytes() * shard.ranks,
            experts: (experts.len(), experts.iter().sum::<usize>() * shard.ranks / experts.len().max(1)),
            caches: self.caches(),
        }
    }

    fn caches(&self) -> Caches {
        let groups = self.program.groups();
        let layer_bytes = |layers: &LayerGroup| {
            KvShape { layers: 1, ..layers.shape(self.plan.setup.kv_dtype, 0) }.page_bytes() / PAGE_TOKENS
                * self.plan.setup.shard.ranks
        };
        let mut reads = BTreeMap::new();
        for layers in groups {
            layers.readers.iter().for_each(|&window| *reads.entry(window).or_default() += layer_bytes(layers));
        }
        let window = |(layers, &pages): (&LayerGroup, &usize)| Some(Window::new(layers.group.window?, pages));
        Caches {
            pages: self.allotment.pages[0],
            slots: self.allotment.slots,
            state_bytes: self.program.state_bytes().1 * self.plan.setup.shard.ranks,
            deferred_tokens: if self.plan.seat.card.is_some() { DEFERRED_TOKENS } else { 0 },
            only_windows: groups[0].layers == 0,
            windows: groups.iter().zip(&self.allotment.pages).filter_map(window).collect(),
            token_bytes: groups.iter().map(|layers| layers.layers * layer_bytes(layers)).sum(),
            reads: reads.into_iter().collect(),
        }
    }
}

impl<B: Backend> Executor for Rank<B> {
    fn forward(&mut self, work: &Work) -> Result<()> {
        Ok(self.program.forward(&mut self.backend, work)?)
    }

    fn sample(&mut self, masks: &[Mask]) -> Result<()> {
        Ok(self.program.sample(&mut self.backend, masks)?)
    }

    fn collect(&mut self) -> Result<Vec<Picked>> {
        Ok(self.program.collect(&mut self.backend)?)
    }

    fn draft(&mut self, passes: Vec<Work>) -> Result<()> {
        let drafter = self.drafter.as_mut().expect("a drafter was loaded");
        Ok(drafter.draft(&mut self.backend, &self.program, passes)?)
    }

    fn collect_drafts(&mut self) -> Result<Vec<Vec<Picked>>> {
        Ok(self.drafter.as_mut().expect("a drafter was loaded").collect(&mut self.backend)?)
    }

    fn check_idle(&mut self) -> Result<()> {
        Ok(())
    }

    fn profile(&mut self, work: &Work) -> Result<Vec<KernelTime>> {
        Ok(self.program.profile(&mut self.backend, work)?)
    }

    fn experts_read(&self) -> u64 {
        self.program.experts_read(&self.backend)
    }

    fn read_ceiling_gb_s(&mut self) -> Result<f64> {
        Ok(self.backend.read_ceiling_gb_s()?)
    }
}
