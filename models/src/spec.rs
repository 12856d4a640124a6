//! A model as data: its blocks in order, and the names of their tensors.
//!
//! Names are those of a checkpoint without a wrapper, and end before `.weight` or `.bias`.

use std::ops::Range;

use warpline_kernels::{Activation, AttentionForm, Heads};

/// The names of the two tables, without any wrapper.
pub(crate) const EMBEDDING: &str = "model.embed_tokens";
pub(crate) const HEAD: &str = "lm_head";

/// Embed; each block; norm; head.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    /// Rows of the embedding table and of the output head.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    pub embedding_scale: f32,
    pub layer_inputs: Option<LayerInputs>,
    pub blocks: Vec<Block>,
    pub final_norm: Norm,
    /// Whether the embedding table is the head too, unless the checkpoint has another.
    pub tied_head: bool,
    pub logit_cap: Option<f32>,
    /// The longest sequence that the model was made for.
    pub context_tokens: usize,
    /// The longest that a user may ask for.
    pub longest_context_tokens: usize,
    /// A layer that drafts, if the family has one. A checkpoint may still lack its tensors.
    pub mtp: Option<Box<Mtp>>,
}

/// From the model's final state at a token and the embedding of the next, the state that predicts the one after.
#[derive(Clone, Debug)]
pub(crate) struct Mtp {
    /// Of the embedding and of the state.
    pub norms: [Norm; 2],
    /// Takes the two side by side, and starts the stream.
    pub join: Linear,
    /// Its blocks and final norm. The embedding table and the head are the model's.
    pub spec: Spec,
    /// Starts of its names, each with what safetensors files have in its place.
    pub renamed: Vec<(String, &'static str)>,
}

impl Spec {
    /// Every operation in order, those inside a sum too.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.blocks
            .iter()
            .flat_map(|block| if let Op::Sum(terms) = &block.op { terms } else { std::slice::from_ref(block) })
            .map(|block| &block.op)
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.ops().filter_map(|op| if let Op::Attention(op) = op { Some(&**op) } else { None })
    }

    pub fn deltas(&self) -> impl Iterator<Item = &Delta> {
        self.ops().filter_map(|op| if let Op::Delta(op) = op { Some(&**op) } else { None })
    }

    /// The width inside each MLP and expert.
    pub fn inner_widths(&self) -> impl Iterator<Item = usize> {
        let widths = |op: &Op| match op {
            Op::Mlp(op) => [Some(op.gate.rows.len()), None],
            Op::Experts(op) => [Some(op.width), op.shared.as_ref().map(|(mlp, _)| mlp.gate.rows.len())],
            _ => [None; 2],
        };
        self.ops().flat_map(widths).flatten()
    }
}

/// `stream = (stream + post(op(pre(stream)))) * scale`.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub pre: Option<Norm>,
    pub op: Op,
    pub post: Option<Norm>,
    /// The whole name of a tensor of one value.
    pub scale: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    Attention(Box<Attention>),
    Delta(Box<Delta>),
    Mlp(Mlp),
    Experts(Box<Experts>),
    LayerInput(LayerInput),
    /// Blocks that all read the stream, and whose results are added up. The first reads it through the outer norm.
    Sum(Vec<Block>),
}

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub heads: Heads,
    pub query: Linear,
    pub keys: Keys,
    pub out: Linear,
    /// Over each query head and each key head, before the rotation.
    pub qk_norm: Option<[Norm; 2]>,
    pub rope: Rope,
    /// A token sees this many positions, its own included.
    pub window: Option<usize>,
    /// The whole name of a logit for each query head, which joins its softmax.
    pub sinks: Option<String>,
    /// Its group and what is projected are settled at load.
    pub form: AttentionForm,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Debug)]
pub(crate) enum Keys {
    Own {
        key: Linear,
        value: Linear,
    },
    /// The keys, before their norm and rotation, are the values too.
    AsValues(Linear),
    /// Those of the attention with this number, which comes earlier and has the same heads and window.
    Shared(usize),
}

/// Gated DeltaNet, as [`warpline_kernels::Delta`] states it.
#[derive(Clone, Debug)]
pub(crate) struct Delta {
    /// `query` counts the value heads, and `kv` the key heads.
    pub heads: Heads,
    pub qkv: [Linear; 3],
    pub z: Linear,
    /// `a` and `b`.
    pub gates: [Linear; 2],
    /// The whole names of the convolution's taps, and of each value head's logarithm of the rate and its bias.
    pub taps: String,
    pub decays: [String; 2],
    pub norm: Norm,
    pub out: Linear,
}

/// `down(activation(gate x) * up x)`.
#[derive(Clone, Debug)]
pub(crate) struct Mlp {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

/// A mixture of MLPs, of which a router chooses a few for each token.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    /// Has a row for each expert.
    pub router: Linear,
    pub chosen: usize,
    /// Whether the softmax is over the chosen alone.
    pub normalized: bool,
    /// The whole name of a factor for each expert's weight.
    pub scales: Option<String>,
    /// Through which the experts read the stream, if that is not the router's norm.
    pub norm: Option<Norm>,
    pub width: usize,
    pub activation: Activation,
    pub bias: bool,
    /// Expert `e` has gate, up and down under `{name}.{e}.{part}`, unless they are stacked under `name`.
    pub name: String,
    pub parts: [&'static str; 3],
    /// Whether in a stack gate and up rows alternate, and plain weights have their inputs first.
    pub alternating: bool,
    /// An expert that every token takes, and the layer whose sigmoid weighs it.
    pub shared: Option<(Mlp, Linear)>,
}

/// For each token, `table_scale * table[token] + norm(projection(embedding))`, normed slice by slice.
#[derive(Clone, Debug)]
pub(crate) struct LayerInputs {
    pub table: String,
    pub table_scale: f32,
    pub projection: Linear,
    pub norm: Norm,
}

/// `out(gelu(gate x) * input)`, where the input is one slice of the [`LayerInputs`].
#[derive(Clone, Debug)]
pub(crate) struct LayerInput {
    pub slice: usize,
    pub gate: Linear,
    pub out: Linear,
}

/// Rows of a matrix: all of them, unless several layers are fused in it.
#[derive(Clone, Debug)]
pub(crate) struct Linear {
    pub name: String,
    /// Outputs and inputs of the whole tensor.
    pub shape: [usize; 2],
    pub rows: Range<usize>,
    pub bias: bool,
}

impl Linear {
    pub fn new(name: String, outputs: usize, inputs: usize, bias: bool) -> Self {
        Self { name, shape: [outputs, inputs], rows: 0..outputs, bias }
    }

    /// The layers of these heights that lie one after the other in one tensor without a bias.
    pub fn fused<const COUNT: usize>(name: &str, heights: [usize; COUNT], inputs: usize) -> [Self; COUNT] {
        let (whole, mut end) = (Self::new(name.to_owned(), heights.iter().sum(), inputs, false), 0);
        heights.map(|height| {
            end += height;
            Self { rows: end - height..end, ..whole.clone() }
        })
    }
}

/// `x / sqrt(mean(x²) + epsilon) * (offset + weights) * scale`.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    /// The whole name.
    pub name: String,
    pub width: usize,
    pub epsilon: f32,
    pub offset: f32,
    pub scale: f32,
}

/// A rotary embedding.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians per position, for each pair of the head's first values.
    pub frequencies: Vec<f32>,
    /// Other frequencies, for contexts of up to this many tokens.
    pub short: Option<(usize, Vec<f32>)>,
    pub magnitude: f32,
    /// The positions that it is meant to cover.
    pub context_tokens: usize,
    /// The positions that it may be asked to cover.
    pub longest_context_tokens: usize,
}

impl Rope {
    /// One that leaves heads as they are.
    pub fn still(self) -> Self {
        Self { frequencies: vec![0.0; self.frequencies.len()], short: None, magnitude: 1.0, ..self }
    }

    /// Cached keys cannot change their rotation, so the longest context decides for every sequence.
    pub fn frequencies_for(&self, context_tokens: usize) -> &[f32] {
        self.short.as_ref().filter(|(most, _)| context_tokens <= *most).map_or(&self.frequencies, |(_, short)| short)
    }
}
