//! One backend with its shard of the model.

use warpline_kernels::{Backend, Batch, KernelTime, KvShape, Limits, Mask, PAGE_TOKENS, Picked};
use warpline_models::{Checkpoint, Decoder, Progress, Scratch, Shard};

use super::layout::Seat;
use super::plan::Plan;
use super::sizing::Room;
use crate::executor::Executor;
use crate::{Config, Result};

/// Starts in three calls, between which the ranks of a group agree: [`load`](Self::load), [`room`](Self::room) and
/// [`allocate`](Self::allocate).
pub(crate) struct Rank<B: Backend> {
    // Fields drop in order: what the backend allocated goes before the backend.
    step: B::Step,
    kv: Option<B::Kv>,
    scratch: Scratch<B>,
    decoder: Decoder<B>,
    pub(super) backend: B,
    plan: Plan,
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
        let plan = Plan::new(config, shard, seat, backend.memory()?, checkpoint)?;
        let mut rank = Self::load(backend, plan, checkpoint, progress)?;
        rank.allocate(rank.room(config)?.pages(config, &plan.limits)?)?;
        Ok(rank)
    }

    /// Loads the weights and allocates everything but the cache.
    pub(super) fn load(mut backend: B, plan: Plan, checkpoint: &Checkpoint, progress: &dyn Progress) -> Result<Self> {
        let decoder = Decoder::load(&mut backend, checkpoint, plan.shard, plan.quantize, progress)
            .map_err(plan.if_full("the weights", "freeing memory"))?;
        let (what, fix) = ("a step's buffers", "a lower --max-num-batched-tokens or --max-num-seqs");
        let mut scratch = decoder.scratch(&mut backend, &plan.limits).map_err(plan.if_full(what, fix))?;
        let mut step = backend.new_step(&plan.limits).map_err(plan.if_full(what, fix))?;
        let mut kv = backend.new_kv(KvShape { pages: 1, ..plan.kv_shape }).map_err(plan.if_full(what, fix))?;
        let pass = |backend: &mut B, step: &B::Step| decoder.forward(backend, step, &mut kv, &mut scratch);
        backend.prepare(&mut step, pass).map_err(plan.if_full(what, fix))?;
        Ok(Self { step, kv: None, scratch, decoder, backend, plan })
    }

    /// Measures the room for a cache. Every rank on the device must have loaded, and none allocated.
    pub(super) fn room(&self, config: &Config) -> Result<Room> {
        let Plan { seat, memory_before, limits, kv_shape, .. } = self.plan;
        Ok(Room::new(config, seat, memory_before, self.backend.memory()?, &limits, kv_shape.page_bytes()))
    }

    /// Allocates the cache and records the graphs.
    pub(super) fn allocate(&mut self, pages: usize) -> Result<()> {
        let Self { backend, step, decoder, scratch, kv, plan } = self;
        plan.kv_shape.pages = pages;
        let (what, fix) = ("the KV cache and graphs", "a lower --gpu-memory-utilization or --kv-cache-tokens");
        let kv = kv.insert(backend.new_kv(plan.kv_shape).map_err(plan.if_full(what, fix))?);
        let pass = |backend: &mut B, step: &B::Step| decoder.forward(backend, step, kv, scratch);
        backend.record(step, pass).map_err(plan.if_full(what, fix))
    }

    /// The sizes of the whole group, whose shards are alike, with a note if the context had to be shortened.
    pub(super) fn sizes(&self) -> Sizes {
        let Plan { limits, kv_shape, shard, .. } = self.plan;
        let (wanted, cached) = (limits.context_tokens, kv_shape.pages * PAGE_TOKENS);
        if cached < wanted {
            tracing::info!(
                "the context is cut from the model's {wanted} tokens to the {cached} that the KV cache holds; \
                 a larger --kv-cache-tokens, --kv-cache-dtype fp8 or smaller weights make room for more"
            );
        }
        Sizes {
            limits: Limits { context_tokens: wanted.min(cached), ..limits },
            kv_pages: kv_shape.pages,
            step_weight_bytes: self.decoder.step_bytes() * shard.ranks,
            kv_bytes_per_token: kv_shape.page_bytes() / PAGE_TOKENS * shard.ranks,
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
