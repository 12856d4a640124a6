//! A GPU that runs a model alone. Its calls are timed as a leader's are, so that a kernel that hangs is noticed.

use std::sync::Arc;
use std::time::Duration;

use warpline_kernels::{KernelTime, Mask, Picked, Work};

use super::watchdog::{STEP, Watchdog};
use crate::executor::{Alarm, Executor};
use crate::{RankOptions, Result};

pub(crate) struct Solo<E> {
    // Fields drop in order: releasing a GPU that has hung never ends, so that is watched too.
    rank: E,
    watchdog: Arc<Watchdog>,
    step_limit: Duration,
    start_limit: Duration,
}

impl<E> Solo<E> {
    pub fn new(rank: E, options: &RankOptions) -> Self {
        Self { rank, watchdog: Watchdog::start(), step_limit: options.timeout, start_limit: options.start_timeout }
    }

    fn step<T>(&mut self, call: impl FnOnce(&mut E) -> Result<T>) -> Result<T> {
        self.watchdog.time(STEP, Some(self.step_limit), || call(&mut self.rank))
    }
}

impl<E: Executor> Executor for Solo<E> {
    fn forward(&mut self, work: &Work) -> Result<()> {
        self.step(|rank| rank.forward(work))
    }

    fn sample(&mut self, masks: &[Mask]) -> Result<()> {
        self.step(|rank| rank.sample(masks))
    }

    fn collect(&mut self) -> Result<Vec<Picked>> {
        self.step(E::collect)
    }

    fn draft(&mut self, passes: Vec<Work>) -> Result<()> {
        self.step(|rank| rank.draft(passes))
    }

    fn collect_drafts(&mut self) -> Result<Vec<Vec<Picked>>> {
        self.step(E::collect_drafts)
    }

    fn check_idle(&mut self) -> Result<()> {
        self.watchdog.check()
    }

    fn profile(&mut self, work: &Work) -> Result<Vec<KernelTime>> {
        self.watchdog.time("profiling", Some(self.start_limit), || self.rank.profile(work))
    }

    fn experts_read(&self) -> u64 {
        self.rank.experts_read()
    }

    fn read_ceiling_gb_s(&mut self) -> Result<f64> {
        self.watchdog.time("measuring bandwidth", Some(self.start_limit), || self.rank.read_ceiling_gb_s())
    }

    fn on_failure(&mut self, tell: Alarm) {
        self.watchdog.set_alarm(tell);
    }
}

impl<E> Drop for Solo<E> {
    fn drop(&mut self) {
        self.watchdog.dismiss(self.start_limit);
    }
}
