//! Checkpoints, tokenizers, chat templates and the forward pass.
//!
//! [`Checkpoint::open`] finds a model in a folder, on the hub or among the `random:` shapes, and checks its
//! [`Config`]. [`Decoder::load`] hands one rank's share of the weights to a backend, and [`Decoder::forward`] is the
//! one forward pass that every family runs: read that first. A [`Tokenizer`] turns text and [`Chat`]s into ids.
//!
//! A checkpoint means what it means to transformers, or it is refused with the reason. This crate knows nothing of
//! requests, nor of which device it runs on.

mod checkpoint;
mod config;
mod decoder;
mod error;
mod json;
mod loader;
mod progress;
mod quantized;
mod shard;
mod text;

pub use checkpoint::Checkpoint;
pub use config::{Config, Family};
pub use decoder::{Decoder, Scratch};
pub use error::{Error, Result};
pub use progress::{NoProgress, Progress};
pub use quantized::{Quantize, Scheme};
pub use shard::Shard;
pub use text::{Chat, Tokenizer};
