//! The warpline inference engine: load a model, submit requests, read their events.
//!
//! Read [`Engine`] first. It is a handle to a thread that owns the scheduler and the devices, and that runs all live
//! requests together, a step at a time. This crate knows nothing of HTTP.
//!
//! ```no_run
#![doc = include_str!("../examples/generate.rs")]
//! ```
#![warn(missing_docs)]

mod caches;
mod config;
mod drafting;
mod engine;
mod error;
mod event;
mod executor;
mod generation;
mod grammar;
mod job;
mod masks;
mod models;
mod queue;
mod ranks;
mod reasoning;
mod request;
mod selftest;
mod status;
mod step_loop;
mod submission;
mod text;

pub use config::{Config, DeviceChoice, DraftWith, Extras, Speculate};
pub use engine::Engine;
pub use error::{Error, Result};
pub use event::{Event, FinishReason, Scores};
pub use generation::Generation;
pub use grammar::{Grammar, GrammarSource, GrammarSpec};
pub use ranks::{RankOptions, Secret, WorkerOptions, run_worker};
pub use reasoning::Reasoning;
pub use request::{MAX_STOP_BYTES, MAX_STOP_STRINGS, MAX_TOKEN_LIST, Request, SamplingParams};
pub use selftest::{selftest, selftest_with};
pub use status::{Info, Stats};
pub use submission::Submission;
pub use warpline_kernels::cuda::{OtherCard, survey};
pub use warpline_kernels::selftest::Check;
pub use warpline_kernels::timing::{Timing, time_cuda as time_kernels};
pub use warpline_kernels::{Device, KernelTime, KvDtype, MAX_TOP_LOGPROBS, PAGE_TOKENS};
pub use warpline_models::{Chat, Error as ModelError, NoProgress, Pieces, Progress, Scheme, Tokenizer};
