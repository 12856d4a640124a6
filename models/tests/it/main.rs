//! The crate through its public API, on the checkpoints in tests/fixtures.

mod broken;
mod families;
mod fuzz;
mod gguf;
mod mtp;
mod nvfp4;
mod quantized;
mod scores;
mod support;
mod text;
