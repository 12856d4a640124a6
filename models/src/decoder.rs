//! The forward pass, and the weights that it runs on.

use warpline_kernels::{self as kernels, Addend, Backend, Heads, Limits, Update};

use crate::blocks::{LayerInputs, Needs, Pass};
use crate::layers::{Kept, Layers, Read};
use crate::layout::Layout;
use crate::loader::Loader;
use crate::{Model, Progress, Result, Scratch, Setup};

/// One rank's share of a model, on a backend.
pub struct Decoder<B: Backend> {
    embedding: B::Matrix,
    embedding_scale: f32,
    layer_inputs: Option<LayerInputs<B>>,
    pub(crate) layers: Layers<B>,
    /// `None` if the embedding table is the head too.
    head: Option<B::Matrix>,
    logit_cap: Option<f32>,
    layer_bytes: usize,
    pub(crate) expert_bytes: Vec<usize>,
}

impl<B: Backend> Decoder<B> {
    /// Runs the step's tokens through the model, and leaves the logits of its picks in `s`.
    pub(crate) fn run(&self, b: &mut B, step: &B::Step, kept: Kept<B>, s: &mut Scratch<B>) -> kernels::Result<()> {
        let left = self.layers.run(b, step, kept, s, Read::Stream, |pass| {
            self.embed(pass)?;
            if let Some(layer_inputs) = &self.layer_inputs {
                self.start(pass, None)?;
                layer_inputs.forward(pass, self.layers.first_token())?;
            }
            self.start(pass, self.layers.first_norm.as_ref())
        })?;
        self.layers.logits(b, step, left, self.head(), self.logit_cap, s)
    }

    /// Looks the step's tokens up.
    pub(crate) fn embed(&self, Pass { b, step, caches, partial, .. }: &mut Pass<B>) -> kernels::Result<()> {
        b.embed(step, &self.embedding, self.layers.first_token(), &mut caches[0], partial)?;
        b.all_reduce(partial)
    }

    /// Makes what was looked up the stream.
    pub(crate) fn start(&self, pass: &mut Pass<B>, norm: Option<&B::Norm>) -> kernels::Result<()> {
        pass.b.update_stream(Addend::Sums(pass.partial), Update::starting(self.embedding_scale, norm), pass.stream)
    }

    /// Reads one rank's weights, a matrix at a time.
    pub(crate) fn load_for(b: &mut B, model: &Model, setup: &Setup, progress: &dyn Progress) -> Result<Self> {
        let (Setup { shard, quantize, .. }, spec) = (*setup, &model.settings.spec);
        model.split(shard.ranks)?;
        assert!(shard.rank < shard.ranks, "a rank is below the number of ranks");
        model.check(quantize)?;
        Layout::new(spec, shard, setup.context_tokens)?;
        if shard.rank == 0 {
            quantize.warn_of_substitutes(&model.input_widths());
        }
        progress.start("Loading weights", model.weight_bytes(shard, quantize) as u64);
        let loader = &mut Loader::new(b, &model.settings, &model.source, setup, progress);

        // The largest tensors go first: one is both mapped and copied for a moment, while little else is held.
        let (mut needs, (embedding, head)) = (Needs::default(), model.tables());
        let layer_inputs =
            spec.layer_inputs.as_ref().map(|all| LayerInputs::load(loader, &mut needs, all)).transpose()?;
        let head = head.or(setup.head.map(|_| embedding));
        Ok(Self {
            embedding: loader.table(embedding, spec.hidden)?,
            head: head.map(|head| loader.table_in(head, spec.hidden, setup.head)).transpose()?,
            layers: Layers::load(loader, spec, needs)?,
            embedding_scale: spec.embedding_scale,
            layer_inputs,
            logit_cap: spec.logit_cap,
            layer_bytes: loader.layer_bytes,
            expert_bytes: loader.expert_bytes.clone(),
        })
    }

    /// Allocates the buffers for any step within `limits`.
    pub fn scratch(&self, b: &mut B, limits: &Limits) -> Result<Scratch<B>> {
        self.layers.scratch(b, limits)
    }

    /// This rank's attention heads.
    pub fn heads(&self) -> Heads {
        self.layers.groups[0].group.heads
    }

    /// The bytes of weights that this rank reads in a step: all but the embedding tables and the routed experts.
    pub fn step_bytes(&self) -> usize {
        self.layer_bytes + B::matrix_bytes(self.head())
    }

    pub(crate) fn head(&self) -> &B::Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}
