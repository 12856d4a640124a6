//! A decoder with all that its passes run on.

use warpline_kernels::{self as kernels, Backend, KernelTime, KvDtype, Limits, Mask, Picked, Work};

use crate::{Decoder, LayerGroup, Model, Progress, Result, Scratch, Setup};

/// One rank's forward pass, with its own buffers, caches and recordings. Several can share a backend.
///
/// After [`load`](Self::load) and [`allocate`](Self::allocate), a step is [`forward`](Self::forward) and
/// [`sample`](Self::sample); two may be queued before the older is [collected](Self::collect).
pub struct Program<B: Backend> {
    // Fields drop in order: recordings go before what they name.
    pub(crate) step: B::Step,
    caches: Vec<B::Kv>,
    states: Vec<B::Sums>,
    pub(crate) scratch: Scratch<B>,
    pub(crate) decoder: Decoder<B>,
    pub(crate) dtype: KvDtype,
}

impl<B: Backend> Program<B> {
    /// Loads the weights, compiles the kernels, and allocates everything but the caches.
    pub fn load(b: &mut B, model: &Model, setup: &Setup, limits: &Limits, progress: &dyn Progress) -> Result<Self> {
        let decoder = Decoder::load_for(b, model, setup, progress)?;
        let windows: Vec<_> = decoder.layers.groups[1..].iter().map(|layers| layers.group).collect();
        let (scratch, step) =
            (decoder.scratch(b, limits)?, b.new_grouped_step(limits, &windows, model.is_recurrent())?);
        let mut program =
            Self { step, caches: Vec::new(), states: Vec::new(), scratch, decoder, dtype: setup.kv_dtype };
        program.new_caches(b, &vec![1; 1 + windows.len()], 1)?;
        let Self { step, caches, states, scratch, decoder, .. } = &mut program;
        b.prepare(step, |b, step| decoder.run(b, step, (caches, states), scratch))?;
        caches.clear();
        states.clear();
        Ok(program)
    }

    /// The groups that each need a cache. The first keeps every position.
    pub fn groups(&self) -> &[LayerGroup] {
        &self.decoder.layers.groups
    }

    /// The bytes of a slot for one sequence's recurrent state, and of the matrices in it; zeros if no layer has any.
    pub fn state_bytes(&self) -> (usize, usize) {
        let needs = &self.decoder.layers.needs;
        (size_of::<f32>() * needs.states.iter().sum::<usize>(), size_of::<f32>() * needs.state_values)
    }

    /// The bytes of one routed expert of each layer that has any.
    pub fn expert_bytes(&self) -> &[usize] {
        &self.decoder.expert_bytes
    }

    /// See [`Backend::experts_read`].
    pub fn experts_read(&self, b: &B) -> u64 {
        b.experts_read(&self.step)
    }

    /// The bytes of weights that every step reads.
    pub fn step_bytes(&self) -> usize {
        self.decoder.step_bytes()
    }

    /// Allocates this many pages for each group and slots of recurrent state, and records the passes that run on them.
    pub fn allocate(&mut self, b: &mut B, pages: &[usize], slots: usize) -> kernels::Result<()> {
        assert!(self.caches.is_empty() && pages.len() == self.groups().len(), "each group gets one cache");
        self.new_caches(b, pages, slots)?;
        let Self { step, caches, states, scratch, decoder, .. } = self;
        b.record(step, |b, step| decoder.run(b, step, (caches, states), scratch))
    }

    /// Queues the forward pass.
    pub fn forward(&mut self, b: &mut B, work: &Work) -> kernels::Result<()> {
        let Self { step, caches, states, scratch, decoder, .. } = self;
        b.load_work(step, work)?;
        b.forward(step, |b, step| decoder.run(b, step, (caches, states), scratch))
    }

    /// Queues the picks of the pass that was queued last.
    pub fn sample(&mut self, b: &mut B, masks: &[Mask]) -> kernels::Result<()> {
        b.sample(&mut self.step, self.scratch.logits(), &self.caches[0], masks)
    }

    /// Waits for the oldest step that was not yet collected.
    pub fn collect(&mut self, b: &mut B) -> kernels::Result<Vec<Picked>> {
        b.collect(&mut self.step)
    }

    /// Says where the time of a pass goes. No step may be in flight.
    pub fn profile(&mut self, b: &mut B, work: &Work) -> kernels::Result<Vec<KernelTime>> {
        let Self { step, caches, states, scratch, decoder, .. } = self;
        b.load_work(step, work)?;
        b.profile(step, |b, step| decoder.run(b, step, (caches, states), scratch))
    }

    fn new_caches(&mut self, b: &mut B, pages: &[usize], slots: usize) -> kernels::Result<()> {
        let shapes = self.groups().iter().zip(pages).map(|(layers, &pages)| layers.shape(self.dtype, pages));
        self.caches = shapes.map(|shape| b.new_cache(shape)).collect::<kernels::Result<_>>()?;
        let states = self.decoder.layers.needs.states.iter().map(|&width| b.new_sums(slots, width));
        self.states = states.collect::<kernels::Result<_>>()?;
        Ok(())
    }
}
