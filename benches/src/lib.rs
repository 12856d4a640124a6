//! What `warpline bench` measures and how it reports it.
//!
//! Read [`Workload`] first, then [`Report::measure`], which times one through the engine's public API. A report
//! prints as text, serializes as JSON, and renders as a page with [`html::page`]. [`serve`] loads a server over
//! HTTP instead. This crate knows nothing of flags, and nothing of the engine beyond its public API.

pub mod html;
mod kernels;
mod measure;
mod profile;
mod report;
mod rounds;
pub mod serve;
mod statistics;
mod text;
mod workload;

pub use kernels::{KernelRate, KernelReport};
pub use measure::Method;
pub use profile::{KernelShare, Profile};
pub use report::{Bandwidth, Measurement, Report, Skipped};
pub use rounds::Rounds;
pub use workload::{Kind, Workload};

/// The result of a benchmark.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a benchmark could not run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] warpline_engine::Error),
    /// The engine or the server did not do the work that was to be timed.
    #[error("{0}")]
    Failed(String),
}
