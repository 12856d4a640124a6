//! Continuous batching over a paged KV cache, as a pure state machine.
//!
//! Read [`Scheduler`] first. Sequences are added and cancelled at any time; [`Scheduler::schedule`] gives the next
//! [`StepPlan`], and [`Scheduler::complete`] takes its results. One token budget serves prefill chunks, decode and
//! drafts. A step may be planned while the one before it still runs.
//!
//! This crate knows nothing of devices, threads, text or clocks.

mod cache;
mod pages;
mod plan;
mod scheduler;
mod sequence;
mod states;
mod table;
mod waiting;

pub use cache::Window;
pub use pages::{PAGE_TOKENS, PageId};
pub use plan::{Entry, Inputs, Pick, StepPlan, Verdict};
pub use scheduler::{Limits, Scheduler};
pub use sequence::Prompt;
pub use states::StateUse;
pub use table::SequenceId;
pub use waiting::Terms;
