//! What the step loop needs from the devices, however many there are.

use warpline_kernels::{KernelTime, Mask, Picked, Work};

use crate::Result;

/// Runs steps on one rank or on all of them. Lives on the engine's thread.
///
/// A step is `forward` then `sample`; two steps may be queued before the older one is collected. After an error
/// nothing more can run.
pub(crate) trait Executor {
    /// Queues the forward pass.
    fn forward(&mut self, work: &Work) -> Result<()>;
    /// Queues the picks of the step whose forward pass was queued last.
    fn sample(&mut self, masks: &[Mask]) -> Result<()>;
    /// Waits for the oldest step that was not yet collected.
    fn collect(&mut self) -> Result<Vec<Picked>>;
    /// Queues the passes that draft after the step that was sampled last.
    fn draft(&mut self, passes: Vec<Work>) -> Result<()>;
    /// Waits for those passes, and gives the picks of each.
    fn collect_drafts(&mut self) -> Result<Vec<Vec<Picked>>>;
    /// Called about every 100 ms while there is no work: fails if a rank has been lost.
    fn check_idle(&mut self) -> Result<()>;
    /// Times the kernels of `work` on rank 0. No step may be in flight.
    fn profile(&mut self, work: &Work) -> Result<Vec<KernelTime>>;
    /// Measures rank 0's read bandwidth. No step may be in flight.
    fn read_ceiling_gb_s(&mut self) -> Result<f64>;
    /// The routed experts that the steps collected so far have read, over all layers.
    fn experts_read(&self) -> u64 {
        0
    }
    /// Gives an executor that watches its devices the way to report a failure while one of its calls is stuck.
    fn on_failure(&mut self, _tell: Alarm) {}
}

/// Takes the cause of a failure, on any thread.
pub(crate) type Alarm = Box<dyn FnOnce(String) + Send>;
