//! A thread pool for work that comes in bursts of microseconds.
//!
//! A decode step has over a hundred parallel sections, and waking a sleeping thread takes longer than many of
//! them, so workers poll for a while before they sleep. The caller works too, and waits only for workers that
//! have joined in: one that the operating system has paused holds nobody up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Longer than the gap between two steps.
const POLL_TIME: Duration = Duration::from_millis(1);

type Job = &'static (dyn Fn() + Sync);

#[derive(Default)]
struct Shared {
    job: Mutex<Option<Job>>,
    /// Counts jobs, so that workers can poll without the lock.
    posted: AtomicUsize,
    /// Workers inside the job. Raised only under the lock.
    inside: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// Threads that help their caller through a burst of work.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
}

impl Pool {
    /// A pool in which `threads` threads work, the caller's included.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let spawn = |_| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || shared.serve()).thread().clone()
        };
        Self { workers: (1..threads).map(spawn).collect(), shared }
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` on every item, in any order.
    pub fn for_each<T>(&mut self, items: impl Iterator<Item = T> + Send, task: impl Fn(T) + Sync) {
        let items = Mutex::new(items);
        let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
        let job = || std::iter::from_fn(next).for_each(&task);
        // SAFETY: only the lifetime changes. The job is withdrawn below, and every worker that took it has left
        // it, before this function returns; `Shared::run` does not unwind.
        let job = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), Job>(&job) };

        *self.shared.job() = Some(job);
        self.shared.posted.fetch_add(1, Ordering::Release);
        self.workers.iter().for_each(Thread::unpark);
        self.shared.run(job);
        *self.shared.job() = None;
        while self.shared.inside.load(Ordering::Acquire) > 0 {
            thread::yield_now();
        }
        assert!(!self.shared.panicked.swap(false, Ordering::Relaxed), "a task of a thread pool panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::Release);
        self.workers.iter().for_each(Thread::unpark);
    }
}

impl Shared {
    fn job(&self) -> std::sync::MutexGuard<'_, Option<Job>> {
        self.job.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, job: Job) {
        if catch_unwind(AssertUnwindSafe(job)).is_err() {
            self.panicked.store(true, Ordering::Relaxed);
        }
    }

    fn serve(&self) {
        let (mut seen, mut idle_since) = (0, Instant::now());
        while !self.closed.load(Ordering::Acquire) {
            let posted = self.posted.load(Ordering::Acquire);
            if posted == seen {
                if idle_since.elapsed() < POLL_TIME {
                    thread::yield_now()
                } else {
                    thread::park()
                }
                continue;
            }
            seen = posted;
            let job = self.job().inspect(|_| _ = self.inside.fetch_add(1, Ordering::Relaxed));
            if let Some(job) = job {
                self.run(job);
                self.inside.fetch_sub(1, Ordering::Release);
            }
            idle_since = Instant::now();
        }
    }
}
