//! One backend with its shard of the model.

use warpline_kernels::{
    self as kernels, Backend, Batch, KernelTime, KvShape, Limits, Mask, Memory, PAGE_TOKENS, Picked,
};
use warpline_models::{Checkpoint, Decoder, Progress, Quantize, Scheme, Scratch, Shard};

use super::layout::Seat;
use super::sizing::{self, Room, size};
use crate::executor::Executor;
use crate::{Config, Error, Result};

/// Random weights were trained to no length, so they may be timed at any.
const LONGEST_RANDOM_CONTEXT: usize = 1 << 20;

/// Starts in three calls, between which the ranks of a group agree: [`load`](Self::load), [`room`](Self::room) and
/// [`allocate`](Self::allocate).
pub(crate) struct Rank<B: Backend> {
    // Fields drop in order: graphs go before the buffers and the communicator that they name.
    step: B::Step,
    kv: Option<B::Kv>,
    scratch: Scratch<B>,
    decoder: Decoder<B>,
    pub(super) backend: B,
    pub(super) limits: Limits,
    kv_shape: KvShape,
    ranks: usize,
    seat: Seat,
    memory_before: Memory,
}

/// What came of the flags and the memory.
pub(super) struct Sizes {
    pub limits: Limits,
    pub kv_pages: usize,
    pub step_weight_bytes: usize,
    pub kv_bytes_per_token: usize,
}

impl<B: Backend> Rank<B> {
    /// A rank that joins no group, ready for its first step.
    pub fn alone(
        backend: B,
        config: &Config,
        shard: Shard,
        seat: Seat,
        checkpoint: &Checkpoint,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut rank = Self::load(backend, config, shard, seat, checkpoint, progress)?;
        rank.allocate(rank.room(config)?.pages(config, &rank.limits)?)?;
        Ok(rank)
    }

    /// Loads the weights and allocates everything but the cache.
    pub(super) fn load(
        mut backend: B,
        config: &Config,
        shard: Shard,
        seat: Seat,
        checkpoint: &Checkpoint,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let model = checkpoint.config();
        let heads = model.split(shard.ranks)?;
        let longest = if checkpoint.is_random() { LONGEST_RANDOM_CONTEXT } else { 0 }.max(model.context_tokens);
        let contexts = (model.context_tokens, longest);
        let limits = sizing::limits(config, seat.card.is_some(), contexts, model.vocabulary, heads)?;
        let quantize = Quantize { scheme: config.quant, group_size: config.group_size };
        let memory_before = backend.memory()?;
        check_weights_fit(checkpoint, shard, quantize, seat, sizing::weight_room(config, seat, memory_before))?;

        let decoder = Decoder::load(&mut backend, checkpoint, shard, quantize, progress)?;
        let too_large = |error| explain_memory(error, "a step's buffers", seat, "a lower --max-num-batched-tokens");
        let scratch = decoder.scratch(&mut backend, &limits).map_err(|error| too_large(error.into()))?;
        let step = backend.new_step(&limits).map_err(|error| too_large(error.into()))?;
        let kv_shape = KvShape { layers: model.layers, heads, dtype: config.kv_cache_dtype, pages: 0 };
        Ok(Self {
            step,
            kv: None,
            scratch,
            decoder,
            backend,
            limits,
            kv_shape,
            ranks: shard.ranks,
            seat,
            memory_before,
        })
    }

    /// Measures the room for a cache. Every rank on the device must have loaded, and none allocated.
    pub(super) fn room(&self, config: &Config) -> Result<Room> {
        let now = self.backend.memory()?;
        Ok(Room::new(config, self.seat, self.memory_before, now, &self.limits, self.kv_shape.page_bytes()))
    }

    /// Allocates the cache and warms up.
    pub(super) fn allocate(&mut self, pages: usize) -> Result<()> {
        let Self { backend, step, decoder, scratch, kv, kv_shape, seat, .. } = self;
        let too_large = |error: kernels::Error| {
            explain_memory(error.into(), "the KV cache and graphs", *seat, "a lower --gpu-memory-utilization")
        };
        kv_shape.pages = pages;
        let kv = kv.insert(backend.new_kv(*kv_shape).map_err(too_large)?);
        backend.warm_up(step, |backend, step| decoder.forward(backend, step, kv, scratch)).map_err(too_large)
    }

    /// The sizes of the whole group, whose shards are alike, with a note if the context had to be shortened.
    pub(super) fn sizes(&self) -> Sizes {
        let (wanted, cached) = (self.limits.context_tokens, self.kv_shape.pages * PAGE_TOKENS);
        if cached < wanted {
            tracing::info!(
                "the context is cut from the model's {wanted} tokens to the {cached} that the KV cache holds; \
                 a larger --kv-cache-tokens, --kv-cache-dtype fp8 or smaller weights make room for more"
            );
        }
        Sizes {
            limits: Limits { context_tokens: wanted.min(cached), ..self.limits },
            kv_pages: self.kv_shape.pages,
            step_weight_bytes: self.decoder.step_bytes() * self.ranks,
            kv_bytes_per_token: self.kv_shape.page_bytes() / PAGE_TOKENS * self.ranks,
        }
    }
}

const NO_CACHE: &str = "the cache is allocated before the first step";

impl<B: Backend> Executor for Rank<B> {
    fn forward(&mut self, batch: &Batch) -> Result<()> {
        let Self { backend, step, decoder, scratch, kv, .. } = self;
        let kv = kv.as_mut().expect(NO_CACHE);
        backend.load_step(step, batch)?;
        Ok(backend.forward(step, |backend, step| decoder.forward(backend, step, kv, scratch))?)
    }

    fn sample(&mut self, masks: &[Mask]) -> Result<()> {
        Ok(self.backend.sample(&mut self.step, self.scratch.logits(), self.kv.as_ref().expect(NO_CACHE), masks)?)
    }

    fn collect(&mut self) -> Result<Vec<Picked>> {
        Ok(self.backend.collect(&mut self.step)?)
    }

    fn check_idle(&mut self) -> Result<()> {
        Ok(())
    }

    fn profile(&mut self, batch: &Batch) -> Result<Vec<KernelTime>> {
        let Self { backend, step, decoder, scratch, kv, .. } = self;
        let kv = kv.as_mut().expect(NO_CACHE);
        backend.load_step(step, batch)?;
        Ok(backend.profile(step, |backend, step| decoder.forward(backend, step, kv, scratch))?)
    }

    fn read_ceiling_gb_s(&mut self) -> Result<f64> {
        Ok(self.backend.read_ceiling_gb_s()?)
    }
}

/// Refuses, before any is read, weights of more than `room_bytes`.
fn check_weights_fit(
    checkpoint: &Checkpoint,
    shard: Shard,
    quantize: Quantize,
    seat: Seat,
    room_bytes: usize,
) -> Result<()> {
    let bytes = checkpoint.weight_bytes(shard, quantize);
    if bytes <= room_bytes {
        return Ok(());
    }
    let mut fixes = String::new();
    for (name, scheme) in [("int8", Scheme::Int8), ("int4", Scheme::Int4)] {
        let smaller = checkpoint.weight_bytes(shard, Quantize { scheme: Some(scheme), group_size: None });
        if smaller <= room_bytes {
            fixes += &format!("--quant {name} ({}), ", size(smaller));
        }
    }
    if seat.card.is_some() {
        fixes += "more GPUs (--tp), a higher --gpu-memory-utilization, ";
    }
    Err(Error::Config(format!(
        "the model does not fit {}\n  {} weights need {}; {} is available\n  try {fixes}{}a smaller model",
        seat.place(),
        if shard.ranks == 1 { "its" } else { "each rank's" },
        size(bytes),
        size(room_bytes),
        if fixes.is_empty() { "" } else { "or " },
    )))
}

/// Adds to an allocation's failure what was being allocated, and the fix.
fn explain_memory(error: Error, what: &str, seat: Seat, fix: &str) -> Error {
    match error {
        Error::Device(kernels::Error::OutOfMemory { .. }) => Error::Config(format!(
            "{what} do not fit {}\n  {error}\n  try {fix}, a lower --max-num-seqs, or smaller weights (--quant, --tp)",
            seat.place()
        )),
        other => other,
    }
}
