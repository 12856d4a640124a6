//! The forward pass, and the weights and buffers that it runs on.

use warpline_kernels::Input::{Normed, Plain};
use warpline_kernels::Output::{Residual, Store, Sums};
use warpline_kernels::{Attention, Backend, Heads, Limits};

use crate::config::Rope;
use crate::loader::Loader;
use crate::shard::Slices;
use crate::{Checkpoint, Progress, Quantize, Result, Shard};

/// One rank's share of a model, on a backend.
pub struct Decoder<B: Backend> {
    embedding: B::Matrix,
    first_norm: B::Norm,
    layers: Vec<Layer<B>>,
    ropes: Vec<B::Rope>,
    /// `None` if the embedding table is the head too.
    head: Option<B::Matrix>,
    slices: Slices,
    ranks: usize,
    hidden: usize,
    vocabulary: usize,
}

/// A norm goes with the update of the stream that it follows, so a layer ends with the next one's first norm.
struct Layer<B: Backend> {
    qkv: B::Matrix,
    qk_norm: Option<(B::Norm, B::Norm)>,
    /// An index into [`Decoder::ropes`].
    rope: usize,
    window: Option<usize>,
    out: B::Matrix,
    mlp_norm: B::Norm,
    gate_up: B::Matrix,
    down: B::Matrix,
    next_norm: B::Norm,
}

/// The buffers of a forward pass.
pub struct Scratch<B: Backend> {
    partial: B::Sums,
    stream: B::Stream,
    qkv: B::Buffer,
    attended: B::Buffer,
    inner: B::Buffer,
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
    pub fn forward(
        &self,
        b: &mut B,
        step: &B::Step,
        kv: &mut B::Kv,
        s: &mut Scratch<B>,
    ) -> warpline_kernels::Result<()> {
        b.embed(step, &self.embedding, self.slices.vocabulary.start, kv, &mut s.partial)?;
        b.all_reduce(&mut s.partial)?;
        b.start_stream(&s.partial, &self.first_norm, &mut s.stream)?;

        let mut last_norm = &self.first_norm;
        for (layer, w) in self.layers.iter().enumerate() {
            let qk_norm = w.qk_norm.as_ref().map(|(query, key)| (query, key));
            let attention = Attention { layer, rope: &self.ropes[w.rope], qk_norm, window: w.window };
            b.linear(Normed(&s.stream), &w.qkv, Store(&mut s.qkv))?;
            b.attention(step, &mut s.qkv, attention, kv, &mut s.attended)?;
            self.add_product(b, &s.attended, &w.out, &w.mlp_norm, &mut s.partial, &mut s.stream)?;
            b.linear(Normed(&s.stream), &w.gate_up, Store(&mut s.inner))?;
            self.add_product(b, &s.inner, &w.down, &w.next_norm, &mut s.partial, &mut s.stream)?;
            last_norm = &w.next_norm;
        }

        b.select_picks(step, &s.stream, last_norm, &mut s.picks)?;
        let Some(share) = &mut s.logit_share else {
            return b.linear(Plain(&s.picks), self.head(), Sums(&mut s.logits));
        };
        b.linear(Plain(&s.picks), self.head(), Sums(share))?;
        b.all_gather(share, &mut s.logits)
    }

    /// `stream += matrix · input`, where each rank holds some columns of the matrix.
    fn add_product(
        &self,
        b: &mut B,
        input: &B::Buffer,
        matrix: &B::Matrix,
        norm: &B::Norm,
        partial: &mut B::Sums,
        stream: &mut B::Stream,
    ) -> warpline_kernels::Result<()> {
        if self.ranks == 1 {
            return b.linear(Plain(input), matrix, Residual(stream, norm));
        }
        b.linear(Plain(input), matrix, Sums(partial))?;
        b.all_reduce(partial)?;
        b.add_to_stream(partial, norm, stream)
    }

    /// Reads one rank's weights, a matrix at a time, and hands them to the backend.
    pub fn load(
        b: &mut B,
        checkpoint: &Checkpoint,
        shard: Shard,
        quantize: Quantize,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let config = checkpoint.config();
        let slices = config.slices(shard)?;
        let loader = Loader::start(checkpoint, shard, quantize, progress)?;
        // The largest tensors go first: one is both mapped and copied for a moment, while little else is held.
        let (embedding, head) = loader.embedding_and_head(b)?;

        let mut distinct_ropes: Vec<&Rope> = Vec::new();
        let mut layers = Vec::new();
        for (index, attention) in config.attention.iter().enumerate() {
            if !distinct_ropes.contains(&&attention.rope) {
                distinct_ropes.push(&attention.rope);
            }
            let norm = |b: &mut B, name, width| loader.norm(b, &format!("model.layers.{index}.{name}"), width);
            let head_norm = |b: &mut B, name| config.qk_norm.then(|| norm(b, name, config.heads.size)).transpose();
            let next_norm = match index + 1 {
                next if next < config.layers => format!("model.layers.{next}.input_layernorm"),
                _ => "model.norm".to_owned(),
            };
            let [qkv, out, gate_up, down] = loader.layer(b, index)?;
            layers.push(Layer {
                qkv,
                qk_norm: head_norm(b, "self_attn.q_norm")?.zip(head_norm(b, "self_attn.k_norm")?),
                rope: distinct_ropes.iter().take_while(|&&rope| *rope != attention.rope).count(),
                window: attention.window,
                out,
                mlp_norm: norm(b, "post_attention_layernorm", config.hidden)?,
                gate_up,
                down,
                next_norm: loader.norm(b, &next_norm, config.hidden)?,
            });
        }

        let ropes = distinct_ropes.iter().map(|rope| b.load_rope(&rope.frequencies, rope.magnitude));
        Ok(Self {
            ropes: ropes.collect::<warpline_kernels::Result<_>>()?,
            embedding,
            first_norm: loader.norm(b, "model.layers.0.input_layernorm", config.hidden)?,
            layers,
            head,
            slices,
            ranks: shard.ranks,
            hidden: config.hidden,
            vocabulary: config.vocabulary,
        })
    }

    /// Allocates the buffers for any step within `limits`.
    pub fn scratch(&self, b: &mut B, limits: &Limits) -> Result<Scratch<B>> {
        let Limits { tokens, picks, .. } = *limits;
        let share = self.vocabulary.div_ceil(self.ranks);
        Ok(Scratch {
            partial: b.new_sums(tokens, self.hidden)?,
            stream: b.new_stream(tokens, self.hidden)?,
            qkv: b.new_buffer(tokens, self.heads().qkv_width())?,
            attended: b.new_buffer(tokens, self.slices.query.len())?,
            inner: b.new_buffer(tokens, self.slices.intermediate.len())?,
            picks: b.new_buffer(picks, self.hidden)?,
            logit_share: (self.ranks > 1).then(|| b.new_sums(picks, share)).transpose()?,
            logits: b.new_sums(picks, self.vocabulary)?,
        })
    }

    /// This rank's attention heads.
    pub fn heads(&self) -> Heads {
        self.slices.heads
    }

    /// The bytes of weights that this rank reads in a step: all but the embedding table.
    pub fn step_bytes(&self) -> usize {
        let layers = self.layers.iter().flat_map(|w| [&w.qkv, &w.out, &w.gate_up, &w.down]);
        layers.chain([self.head()]).map(B::matrix_bytes).sum()
    }

    fn head(&self) -> &B::Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}
