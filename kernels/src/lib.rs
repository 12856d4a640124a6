//! The operations of a decoder, on CUDA and on the CPU.
//!
//! Read [`Backend`] first: it states the mathematics of each operation, and each implementation chooses the
//! launches. A step's work arrives as a [`Batch`], and weights arrive as [`Part`]s that the backend repacks.
//! This crate knows shapes; it knows nothing of models, text or requests.

mod backend;
mod batch;
mod blocks;
pub mod cuda;
mod error;
mod forms;
mod host;
mod inspect;
mod meminfo;
mod numerics;
mod parallel;
mod pool;
mod profile;
mod quantize;
pub mod selftest;
pub mod timing;
mod weights;
mod work;

pub use backend::{
    Attention, Backend, Device, Exchange, Heads, Input, KernelTime, KvDtype, KvShape, Limits, Memory, Options, Output,
};
pub use batch::{Batch, MAX_TOP_LOGPROBS, Mask, PAGE_TOKENS, Pick, Picked, Sampling, Sequence, Token};
pub use blocks::{BlockType, Blocks};
pub use error::{Error, Result};
pub use forms::{
    Activation, Addend, Attend, AttentionForm, DELTA_TAPS, Delta, Experts, LayerInput, MatrixForm, Mixed, Projected,
    Routing, Update,
};
pub use host::{Cpu, Host, Reference};
pub use pool::Pool;
pub use weights::{AnyPart, Code, Dense, Dtype, Lent, Part, Quant, Quantized, Stacking, Values, Weights};
pub use work::{CacheGroup, Cut, Drafting, MOST_DRAFTS, StateRun, Work};
