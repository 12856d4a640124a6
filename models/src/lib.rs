//! Checkpoints, tokenizers, chat templates and the forward pass.
