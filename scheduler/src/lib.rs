//! Continuous batching over a paged KV cache, as a pure state machine.
