//! Reports from work that takes a while.

/// Follows downloads and loads, one at a time.
pub trait Progress: Sync {
    /// A piece of work begins.
    fn start(&self, label: &str, total_bytes: u64);
    /// This many more bytes are done.
    fn advance(&self, bytes: u64);
    /// The work has ended, well or not.
    fn finish(&self);
}

/// Reports nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoProgress;

impl Progress for NoProgress {
    fn start(&self, _label: &str, _total_bytes: u64) {}
    fn advance(&self, _bytes: u64) {}
    fn finish(&self) {}
}
