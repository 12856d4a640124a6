//! Blocking work, sorted by its cost so that cheap work never waits behind costly work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::Semaphore;

use crate::error::{ApiError, Result};

/// Each lane runs a few pieces of work at a time, in order of arrival. That also bounds their memory.
pub(crate) struct Lanes(Vec<Lane>);

struct Lane {
    most_cost: usize,
    places: Arc<Semaphore>,
}

/// What running work knows of its lane and its client.
pub(crate) struct Turn {
    most_cost: usize,
    claimed: AtomicUsize,
    is_wanted: AtomicBool,
}

impl Lanes {
    /// Each lane's most cost and its width, cheapest first. One more lane, `last_width` wide, takes the rest.
    pub fn new(lanes: &[(usize, usize)], last_width: usize) -> Self {
        let lane = |(most_cost, width)| Lane { most_cost, places: Arc::new(Semaphore::new(width)) };
        Self(lanes.iter().copied().chain([(usize::MAX, last_width)]).map(lane).collect())
    }

    pub async fn run<T: Send + 'static>(
        &self,
        cost: usize,
        work: impl FnOnce(&Turn) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_within(Duration::MAX, cost, work).await.expect("there is no deadline")
    }

    /// `None` if the work has run for `deadline` and is not done.
    ///
    /// Work that nobody waits for any more never starts, or learns of it through its [`Turn`]. It keeps its place
    /// until it has ended.
    pub async fn run_within<T: Send + 'static>(
        &self,
        deadline: Duration,
        cost: usize,
        work: impl FnOnce(&Turn) -> Result<T> + Send + 'static,
    ) -> Option<Result<T>> {
        let index = self.0.partition_point(|lane| lane.most_cost < cost);
        let (Lane { most_cost, places }, is_costly) = (&self.0[index], index + 2 >= self.0.len());
        let place = places.clone().acquire_owned().await.expect("a lane is never closed");
        let turn = Arc::new(Turn { most_cost: *most_cost, claimed: cost.into(), is_wanted: true.into() });
        let (_waiter, span) = (Waiter(turn.clone()), tracing::Span::current());
        let task = tokio::task::spawn_blocking(move || {
            let outcome = span.in_scope(|| work(&turn));
            if is_costly {
                return_freed_memory();
            }
            drop(place);
            outcome
        });
        let crashed = || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "see the server's log");
        Some(tokio::time::timeout(deadline, task).await.ok()?.unwrap_or_else(|_| Err(crashed())))
    }
}

impl Turn {
    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Ordering::Relaxed)
    }

    /// Says that the work costs at least this much. An error means that it must end here: it belongs in another lane,
    /// or its client has left. No client sees that error.
    pub fn claim(&self, cost: usize) -> Result<()> {
        self.claimed.fetch_max(cost, Ordering::Relaxed);
        if self.outgrown().is_none() && self.is_wanted() {
            return Ok(());
        }
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "the work was given up"))
    }

    /// The cost that was claimed, if it is too much for this lane.
    pub fn outgrown(&self) -> Option<usize> {
        Some(self.claimed.load(Ordering::Relaxed)).filter(|&cost| cost > self.most_cost)
    }

    /// Whether no claim can be too much.
    pub fn is_in_last_lane(&self) -> bool {
        self.most_cost == usize::MAX
    }
}

/// Tells the work when nobody waits for it any more.
struct Waiter(Arc<Turn>);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.is_wanted.store(false, Ordering::Relaxed);
    }
}

/// glibc keeps what a thread has freed for that thread, so each would come to hold the most that it ever needed.
fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it has no precondition, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn late_work_is_told_so_and_holds_up_only_its_own_lane_until_it_ends() {
        let lanes = Lanes::new(&[(10, 1)], 1);
        let ((release, released), (tell, told)) = (channel(), channel());
        let slow = move |turn: &Turn| {
            released.recv().unwrap();
            tell.send(turn.is_wanted()).unwrap();
            Ok(())
        };
        assert!(lanes.run_within(Duration::from_millis(1), 11, slow).await.is_none());

        let (start, started) = channel();
        assert!(lanes.run(11, move |_| Ok(start.send(()))).now_or_never().is_none());
        let outgrown = lanes.run(10, |turn| Ok([10, 11].map(|cost| (turn.claim(cost).is_ok(), turn.outgrown()))));
        assert_eq!(outgrown.await.unwrap(), [(true, None), (false, Some(11))]);

        release.send(()).unwrap();
        lanes.run(11, |_| Ok(())).await.unwrap();
        assert_eq!((told.recv(), started.recv().ok()), (Ok(false), None));
    }
}
