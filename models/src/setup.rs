//! How a rank loads a model.

use warpline_kernels::KvDtype;

use crate::{Quantize, Scheme, Shard};

/// What a [`Program`](crate::Program) is loaded with, beside the limits of its steps.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Setup {
    pub shard: Shard,
    pub quantize: Quantize,
    /// Rounds the output head, which must be [plain](crate::Model::has_plain_head).
    pub head: Option<Scheme>,
    pub kv_dtype: KvDtype,
    /// The longest sequence.
    pub context_tokens: usize,
}

impl Setup {
    pub fn new(shard: Shard, quantize: Quantize, context_tokens: usize) -> Self {
        Self { shard, quantize, head: None, kv_dtype: KvDtype::default(), context_tokens }
    }
}
