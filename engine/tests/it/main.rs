//! The engine through its public API, on the tiny checkpoints: on the CPU, or with `WARPLINE_TEST_GPU=1` on a GPU.

mod drafts;
mod grammars;
mod invariance;
mod requests;
mod stops;
mod support;
