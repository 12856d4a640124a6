//! The forward pass, and the weights and buffers that it runs on.

use warpline_kernels::Input::Plain;
use warpline_kernels::Output::Sums;
use warpline_kernels::{self as kernels, Addend, Backend, Heads, Limits, Update};

use crate::blocks::{Block, LayerInputs, Needs, Pass};
use crate::layout::{LayerGroup, Layout};
use crate::loader::{EMBEDDING, HEAD, Loader};
use crate::{Model, Progress, Quantize, Result, Shard};

/// One rank's share of a model, on a backend.
pub struct Decoder<B: Backend> {
    embedding: B::Matrix,
    embedding_scale: f32,
    layer_inputs: Option<LayerInputs<B>>,
    first_norm: Option<B::Norm>,
    blocks: Vec<Block<B>>,
    ropes: Vec<B::Rope>,
    /// `None` if the embedding table is the head too.
    head: Option<B::Matrix>,
    logit_cap: Option<f32>,
    pub(crate) groups: Vec<LayerGroup>,
    pub(crate) needs: Needs,
    layer_bytes: usize,
    pub(crate) expert_bytes: Vec<usize>,
    shard: Shard,
    hidden: usize,
    vocabulary: usize,
}

/// The buffers of a forward pass.
pub struct Scratch<B: Backend> {
    partial: B::Sums,
    stream: B::Stream,
    side: Option<B::Stream>,
    buffers: Vec<B::Buffer>,
    sums: Vec<B::Sums>,
    picks: B::Buffer,
    /// This rank's columns of the logits, if there are other ranks.
    logit_share: Option<B::Sums>,
    logits: B::Sums,
}

impl<B: Backend> Scratch<B> {
    /// A row for each pick of the last forward pass, over the whole vocabulary.
    pub fn logits(&self) -> &B::Sums {
        &self.logits
    }
}

impl<B: Backend> Decoder<B> {
    /// Runs the step's tokens through the model, and leaves the logits of its picks in `s`.
    pub(crate) fn run(
        &self,
        b: &mut B,
        step: &B::Step,
        (caches, states): (&mut [B::Kv], &mut [B::Sums]),
        s: &mut Scratch<B>,
    ) -> kernels::Result<()> {
        let first_token = self.shard.rank * self.logit_share();
        b.embed(step, &self.embedding, first_token, &mut caches[0], &mut s.partial)?;
        b.all_reduce(&mut s.partial)?;

        let Scratch { partial, stream, side, buffers, sums, .. } = s;
        let pass = &mut Pass {
            b,
            step,
            caches,
            states,
            ropes: &self.ropes,
            stream,
            side: side.as_mut(),
            in_sum: false,
            partial,
            buffers,
            sums,
            ranks: self.shard.ranks,
        };
        let start = |pass: &mut Pass<B>, norm| {
            pass.b.update_stream(Addend::Sums(pass.partial), Update::starting(self.embedding_scale, norm), pass.stream)
        };
        if let Some(layer_inputs) = &self.layer_inputs {
            start(pass, None)?;
            layer_inputs.forward(pass, first_token)?;
        }
        start(pass, self.first_norm.as_ref())?;
        self.blocks.iter().try_for_each(|block| block.forward(pass))?;

        let final_norm = self.blocks.last().and_then(|block| block.next.as_ref()).expect("a model ends in a norm");
        b.select_picks(step, &s.stream, final_norm, &mut s.picks)?;
        b.linear(Plain(&s.picks), self.head(), Sums(s.logit_share.as_mut().unwrap_or(&mut s.logits)))?;
        if let Some(share) = &s.logit_share {
            b.all_gather(share, &mut s.logits)?;
        }
        self.logit_cap.map_or(Ok(()), |cap| b.cap_logits(&mut s.logits, cap))
    }

    /// Reads one rank's weights, a matrix at a time, for sequences of up to `context_tokens`.
    pub(crate) fn load_for(
        b: &mut B,
        model: &Model,
        (shard, quantize): (Shard, Quantize),
        context_tokens: usize,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (settings, source, spec) = (&model.settings, &model.source, &model.settings.spec);
        model.split(shard.ranks)?;
        assert!(shard.rank < shard.ranks, "a rank is below the number of ranks");
        model.check(quantize)?;
        let Layout { groups, places } = Layout::new(spec, shard, context_tokens)?;
        if shard.rank == 0 {
            quantize.warn_of_substitutes(&model.input_widths());
        }
        progress.start("Loading weights", model.weight_bytes(shard, quantize) as u64);
        let loader = &mut Loader {
            b,
            settings,
            source,
            shard,
            quantize,
            context_tokens,
            progress,
            ropes: Vec::new(),
            layer_bytes: 0,
            expert_bytes: Vec::new(),
        };

        // The largest tensors go first: one is both mapped and copied for a moment, while little else is held.
        let (mut needs, mut places) = (Needs::default(), places.into_iter());
        let (embedding, head) = if spec.tied_head { source.tie(EMBEDDING, HEAD) } else { (EMBEDDING, Some(HEAD)) };
        let layer_inputs =
            spec.layer_inputs.as_ref().map(|all| LayerInputs::load(loader, &mut needs, all)).transpose()?;
        let embedding = loader.table(embedding, spec.hidden)?;
        let head = head.map(|head| loader.table(head, spec.hidden)).transpose()?;

        let nexts = spec.blocks[1..].iter().map(|block| block.pre.as_ref()).chain([Some(&spec.final_norm)]);
        let blocks = spec
            .blocks
            .iter()
            .zip(nexts)
            .map(|(block, next)| Block::load(loader, &mut needs, &mut places, block, next));
        Ok(Self {
            blocks: blocks.collect::<Result<_>>()?,
            embedding,
            embedding_scale: spec.embedding_scale,
            layer_inputs,
            first_norm: spec.blocks[0].pre.as_ref().map(|norm| loader.norm(norm)).transpose()?,
            ropes: loader.ropes.drain(..).map(|(_, rope)| rope).collect(),
            head,
            logit_cap: spec.logit_cap,
            groups,
            needs,
            layer_bytes: loader.layer_bytes,
            expert_bytes: loader.expert_bytes.clone(),
            shard,
            hidden: spec.hidden,
            vocabulary: spec.vocabulary,
        })
    }

    /// Allocates the buffers for any step within `limits`.
    pub fn scratch(&self, b: &mut B, limits: &Limits) -> Result<Scratch<B>> {
        let Limits { tokens, picks, .. } = *limits;
        Ok(Scratch {
            partial: b.new_sums(tokens, self.hidden)?,
            stream: b.new_stream(tokens, self.hidden)?,
            side: self.needs.side.then(|| b.new_stream(tokens, self.hidden)).transpose()?,
            buffers: self.needs.new_buffers(b, tokens)?,
            sums: self.needs.new_sums(b, tokens)?,
            picks: b.new_buffer(picks, self.hidden)?,
            logit_share: (self.shard.ranks > 1).then(|| b.new_sums(picks, self.logit_share())).transpose()?,
            logits: b.new_sums(picks, self.vocabulary)?,
        })
    }

    /// This rank's attention heads.
    pub fn heads(&self) -> Heads {
        self.groups[0].group.heads
    }

    /// The bytes of weights that this rank reads in a step: all but the embedding tables and the routed experts.
    pub fn step_bytes(&self) -> usize {
        self.layer_bytes + B::matrix_bytes(self.head())
    }

    fn head(&self) -> &B::Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
    }

    fn logit_share(&self) -> usize {
        self.vocabulary.div_ceil(self.shard.ranks)
    }
}
