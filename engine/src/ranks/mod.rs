//! The devices that run a model: one rank in this process, and under tensor parallelism a worker for each other.

mod options;

pub use options::{RankOptions, Secret, WorkerOptions};
