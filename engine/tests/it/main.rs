//! The engine through its public API, on the tiny checkpoints and the CPU.

mod grammars;
mod invariance;
mod requests;
mod stops;
mod support;
