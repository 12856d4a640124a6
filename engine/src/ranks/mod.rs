//! The devices that run a model: one rank in this process, and under tensor parallelism a worker for each other.

mod options;

pub use options::{RankOptions, Secret, WorkerOptions};

/// A model that is ready for its first step.
pub(crate) struct Started {
    pub executor: Box<dyn crate::executor::Executor>,
    pub device: warpline_kernels::Device,
    pub device_reason: String,
    pub limits: warpline_kernels::Limits,
    pub kv_pages: usize,
    pub step_weight_bytes: usize,
    pub kv_bytes_per_token: usize,
}

pub(crate) fn start(
    _: &crate::Config,
    _: &warpline_models::Checkpoint,
    _: &dyn crate::Progress,
) -> crate::Result<Started> {
    Err(crate::Error::Config("this build has no executor".into()))
}
