//! Checkpoints, tokenizers, chat templates and the forward pass.
//!
//! [`Model::open`] finds a model in a folder, on the hub or among the `random:` shapes. Its family turns its config
//! into a list of blocks, and [`Decoder`] runs any such list: read `spec.rs` and `decoder.rs` first. A [`Program`] is
//! one rank's decoder on a backend, with its buffers and caches. A [`Tokenizer`] turns text and [`Chat`]s into ids.
//!
//! A checkpoint means what it means to transformers, or it is refused with the reason. This crate knows nothing of
//! requests, nor of which device it runs on.

mod blocks;
mod checkpoint;
mod config;
mod decoder;
mod drafter;
mod error;
mod families;
mod json;
mod layers;
mod layout;
mod loader;
mod mtp;
mod program;
mod progress;
mod quantize;
mod setup;
mod shard;
mod source;
mod spec;
mod text;
mod uniform;

pub use checkpoint::{Model, Preview};
pub use decoder::Decoder;
pub use drafter::{DraftSource, Drafter};
pub use error::{Error, Result};
pub use layers::Scratch;
pub use layout::LayerGroup;
pub use program::Program;
pub use progress::{NoProgress, Progress};
pub use quantize::{Quantize, Scheme};
pub use setup::Setup;
pub use shard::Shard;
pub use text::{Chat, Pieces, Tokenizer};
pub use uniform::{Checkpoint, Config, Family};
