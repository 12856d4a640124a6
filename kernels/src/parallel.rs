//! Spreading slow, independent jobs over the machine's cores.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::thread;

/// The threads that this process can run at once.
pub fn cores() -> usize {
    // Asking reads files.
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// `job` of each item, in order, computed on at most `most_threads` threads.
pub fn map_in_parallel<'a, T: Sync, R: Send + Sync>(
    items: &'a [T],
    most_threads: usize,
    job: impl Fn(&'a T) -> R + Sync,
) -> Vec<R> {
    if most_threads == 1 {
        return items.iter().map(job).collect();
    }
    let results: Vec<OnceLock<R>> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { break };
            results[index].get_or_init(|| job(item));
        }
    };
    thread::scope(|scope| {
        for _ in 0..cores().min(most_threads).min(items.len()) {
            // A compiler's recursion needs more than the default stack.
            thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).expect("a thread can be started");
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// Calls `job` on every item, in any order, on at most `most_threads` threads, the caller's included.
pub fn for_each_in_parallel<T>(items: impl Iterator<Item = T> + Send, most_threads: usize, job: impl Fn(T) + Sync) {
    crate::Pool::new(cores().min(most_threads)).for_each(items, job);
}
