//! The crate through its public API, on the checkpoints in tests/fixtures.

mod broken;
mod fuzz;
mod quantized;
mod scores;
mod support;
mod text;
