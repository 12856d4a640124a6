//! Sums and gathers across ranks.

use std::rc::Rc;

use super::Cuda;
use super::buffers::{Results, Rows, View};
use super::driver::Event;
use super::linear::Gate;
use super::nccl::{Communicator, NcclAbort, NcclId};
use crate::Result;
use crate::profile::Cost;

impl Cuda {
    /// Makes this backend rank `rank` of `ranks`. Blocks until all have joined.
    pub fn join(&mut self, id: &NcclId, rank: usize, ranks: usize) -> Result<NcclAbort> {
        Ok(self.group.insert(Rc::new(Communicator::join(id, rank, ranks)?)).abort.clone())
    }

    /// Waits for `event`, unless the other ranks are lost first.
    pub(super) fn wait_for(&self, event: &Event) -> Result<()> {
        let Some(group) = &self.group else { return event.wait() };
        while !event.has_passed()? {
            group.check_health()?;
            std::thread::yield_now();
        }
        // An aborted collective also ends, with wrong sums.
        group.check_health()
    }

    pub(super) fn run_all_reduce(&mut self, x: View<f32>) -> Result<()> {
        let Some(group) = self.group.as_ref().filter(|_| x.count > 0) else { return Ok(()) };
        if !self.target.deterministic {
            return self
                .launcher
                .other_work(|| Cost::moving("all_reduce", x.bytes()), |queue| group.all_reduce(queue, x));
        }
        // NCCL's order of summation depends on the size of the message.
        let (shares, ranks) = self.gather("all_reduce", x)?;
        self.sum_splits(shares, ranks, Gate::None, Results::F32(x), x.stride)
    }

    pub(super) fn run_all_gather(&mut self, share: &Rows<f32>, whole: &mut Rows<f32>) -> Result<()> {
        let to = whole.rewrite(share.count);
        let (shares, ranks) = self.gather("all_gather", share.view())?;
        for (rank, column) in (0..whole.width).step_by(share.width).take(ranks).enumerate() {
            let width = share.width.min(whole.width - column);
            self.sum_splits(shares.layer(rank), 1, Gate::None, Results::F32(to.starting_at(column)), width)?;
        }
        Ok(())
    }

    /// Every rank's `mine`, one after the other, and how many there are.
    fn gather(&mut self, name: &str, mine: View<f32>) -> Result<(View<f32>, usize)> {
        let Some(group) = self.group.as_ref().filter(|_| mine.count > 0) else { return Ok((mine, 1)) };
        let all = self.scratch.pieces.rows(&self.launcher.queue, group.ranks, mine.count, mine.stride)?;
        // SAFETY: `all` was just sized for every rank's share.
        let gather = |queue: &_| unsafe { group.all_gather(queue, mine, all.address) };
        self.launcher.other_work(|| Cost::moving(name, mine.bytes()), gather)?;
        Ok((all, group.ranks))
    }
}
