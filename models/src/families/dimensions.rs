//! The keys that every family has, and the Llama layer that each departs from.

use serde_json::Value;
use warpline_kernels::{Activation, AttentionForm, Heads};

use super::rope::{self, FULL, MAX_POSITIONS, SLIDING};
use crate::Result;
use crate::json::Fields;
use crate::spec::{Attention, Block, Experts, Keys, Linear, Mlp, Norm, Op, Rope, Spec};

// Far beyond any real model, and small enough that no product of dimensions overflows.
pub(super) const MAX_WIDTH: usize = 1 << 22;
pub(super) const MAX_HEADS: usize = 1 << 12;
const MAX_HEAD_SIZE: usize = 1 << 10;
const MAX_EXPERTS: usize = 1 << 10;
pub(super) const MAX_LAYERS: usize = 1 << 10;

pub(super) struct Dimensions<'a> {
    pub config: &'a Fields<'a>,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: Heads,
    pub positions: usize,
    pub activation: Activation,
    /// Added to the weights of every norm.
    pub norm_offset: f32,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    epsilon: f32,
}

pub(super) fn in_layer(layer: usize, name: &str) -> String {
    format!("model.layers.{layer}.{name}")
}

impl<'a> Dimensions<'a> {
    /// For a family whose MLP gates with SiLU and whose layers are all of one shape.
    pub fn read(config: &'a Fields<'a>) -> Result<Self> {
        if !matches!(config.text("hidden_act")?, None | Some("silu" | "swish")) {
            return Err(config.refuse("hidden_act", "only silu is supported"));
        }
        refuse_per_layer_config(config)?;
        Self::with_activation(config, Activation::Silu)
    }

    pub fn with_activation(config: &'a Fields<'a>, activation: Activation) -> Result<Self> {
        if config.flag("is_causal")? == Some(false) {
            return Err(config.refuse("is_causal", "only causal attention is supported"));
        }
        let size = |key, max| config.require(key, |config, key| config.integer(key, 1..=max));
        let (hidden, layers) = (size("hidden_size", MAX_WIDTH)?, size("num_hidden_layers", MAX_LAYERS)?);
        let query = size("num_attention_heads", MAX_HEADS)?;
        if config.get("head_dim").is_none() && !hidden.is_multiple_of(query) {
            return Err(config.refuse("num_attention_heads", format!("it must divide `hidden_size`, {hidden}")));
        }
        let usual = Heads { query, kv: query, size: hidden / query };
        Ok(Self {
            config,
            hidden,
            intermediate: size("intermediate_size", MAX_WIDTH)?,
            layers,
            heads: heads(config, ["num_key_value_heads", "head_dim"], usual)?,
            positions: config.integer("max_position_embeddings", 1..=MAX_POSITIONS)?.unwrap_or(2048),
            activation,
            norm_offset: 0.0,
            qkv_bias: false,
            out_bias: false,
            mlp_bias: false,
            epsilon: config.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        })
    }

    /// False unless it is set.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.config.flag(key)?.unwrap_or(false))
    }

    /// Follows `attention_bias`.
    pub fn with_attention_bias(self) -> Result<Self> {
        let bias = self.flag("attention_bias")?;
        Ok(Self { qkv_bias: bias, out_bias: bias, ..self })
    }

    pub fn sliding_window(&self) -> Result<Option<usize>> {
        self.config.integer("sliding_window", 1..=MAX_POSITIONS)
    }

    /// Each layer's window: by `layer_types`, or else for the layers that `slide`.
    pub fn windows(&self, window: Option<usize>, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let Self { config, layers, .. } = *self;
        let Some(types) = config.typed("layer_types", "a list", Value::as_array)? else {
            return Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect());
        };
        if types.len() != layers {
            return Err(config.refuse("layer_types", format!("expected {layers} entries, one for each layer")));
        }
        let of_type = |kind: &Value| match kind.as_str() {
            Some(FULL) => Ok(None),
            Some(SLIDING) if window.is_some() => Ok(window),
            Some(SLIDING) => Err(config.refuse("layer_types", "no `sliding_window` is set and switched on")),
            _ => Err(config.refuse("layer_types", format!("{kind} is not supported, only {FULL} and {SLIDING}"))),
        };
        types.iter().map(of_type).collect()
    }

    pub fn norm(&self, name: String, width: usize) -> Norm {
        Norm { name: name + ".weight", width, epsilon: self.epsilon, offset: self.norm_offset, scale: 1.0 }
    }

    /// A norm of the stream.
    pub fn layer_norm(&self, layer: usize, name: &str) -> Option<Norm> {
        Some(self.norm(in_layer(layer, name), self.hidden))
    }

    pub fn qk_norm(&self, layer: usize, heads: Heads) -> Option<[Norm; 2]> {
        Some(["self_attn.q_norm", "self_attn.k_norm"].map(|name| self.norm(in_layer(layer, name), heads.size)))
    }

    /// With the model's heads, wholly turned by the RoPE of the layer's type.
    pub fn attention(&self, layer: usize, window: Option<usize>) -> Result<Attention> {
        let rope = rope::Keys::of_layer(self.config, window)?.whole_head(self.positions, self.heads.size)?;
        Ok(self.attention_with(layer, window, self.heads, rope))
    }

    pub fn attention_with(&self, layer: usize, window: Option<usize>, heads: Heads, rope: Rope) -> Attention {
        let projection =
            |name, count| Linear::new(in_layer(layer, name), count * heads.size, self.hidden, self.qkv_bias);
        Attention {
            heads,
            query: projection("self_attn.q_proj", heads.query),
            keys: Keys::Own {
                key: projection("self_attn.k_proj", heads.kv),
                value: projection("self_attn.v_proj", heads.kv),
            },
            out: Linear::new(in_layer(layer, "self_attn.o_proj"), self.hidden, heads.query * heads.size, self.out_bias),
            qk_norm: None,
            sinks: None,
            rope,
            window,
            form: AttentionForm::default(),
        }
    }

    /// The number that the first of these keys to be there gives.
    pub fn count(&self, keys: &[&str], most: usize) -> Result<usize> {
        let key = keys.iter().find(|key| self.config.get(key).is_some()).unwrap_or(&keys[0]);
        self.config.require(key, |config, key| config.integer(key, 1..=most))
    }

    /// Under `mlp`, with weights that add up to one. The keys give their number, how many a token takes, and their width.
    pub fn experts(&self, layer: usize, count: &[&str], chosen: &str, width: &str) -> Result<Experts> {
        let count = self.count(count, MAX_EXPERTS)?;
        Ok(Experts {
            router: Linear::new(in_layer(layer, "mlp.gate"), count, self.hidden, false),
            chosen: self.count(&[chosen], count)?,
            normalized: true,
            scales: None,
            norm: None,
            width: self.count(&[width], MAX_WIDTH)?,
            activation: self.activation,
            bias: false,
            name: in_layer(layer, "mlp.experts"),
            parts: ["gate_proj", "up_proj", "down_proj"],
            alternating: false,
            shared: None,
        })
    }

    pub fn mlp(&self, layer: usize, width: usize) -> Mlp {
        self.mlp_under(&in_layer(layer, "mlp"), width)
    }

    pub fn mlp_under(&self, prefix: &str, width: usize) -> Mlp {
        let linear = |name, outputs, inputs| Linear::new(format!("{prefix}.{name}"), outputs, inputs, self.mlp_bias);
        Mlp {
            gate: linear("gate_proj", width, self.hidden),
            up: linear("up_proj", width, self.hidden),
            down: linear("down_proj", self.hidden, width),
            activation: self.activation,
        }
    }

    /// Attention and the usual MLP, each after a norm.
    pub fn layer(&self, layer: usize, attention: Attention) -> Vec<Block> {
        self.layer_of(layer, Op::Attention(Box::new(attention)), Op::Mlp(self.mlp(layer, self.intermediate)))
    }

    pub fn layer_of(&self, layer: usize, mixer: Op, mlp: Op) -> Vec<Block> {
        let block = |norm, op| Block { pre: self.layer_norm(layer, norm), op, post: None, scale: None };
        vec![block("input_layernorm", mixer), block("post_attention_layernorm", mlp)]
    }

    /// The model that has the blocks of each `layer`.
    pub fn spec(&self, layer: impl FnMut(usize) -> Result<Vec<Block>>) -> Result<Spec> {
        let mut spec = Spec {
            blocks: (0..self.layers).map(layer).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(),
            vocabulary: self.config.require("vocab_size", |config, key| config.integer(key, 1..=MAX_WIDTH))?,
            hidden: self.hidden,
            embedding_scale: 1.0,
            layer_inputs: None,
            final_norm: self.norm("model.norm".to_owned(), self.hidden),
            tied_head: self.flag("tie_word_embeddings")?,
            logit_cap: None,
            context_tokens: 0,
            longest_context_tokens: 0,
            mtp: None,
        };
        let most = |of: fn(&Rope) -> usize| {
            spec.attentions().map(|op| of(&op.rope)).fold(self.positions, usize::max).min(MAX_POSITIONS)
        };
        (spec.context_tokens, spec.longest_context_tokens) =
            (most(|rope| rope.context_tokens), most(|rope| rope.longest_context_tokens));
        Ok(spec)
    }
}

pub(super) fn refuse_per_layer_config(config: &Fields) -> Result<()> {
    if config.object("per_layer_config")?.is_some_and(|layers| layers.keys().next().is_some()) {
        return Err(config.refuse("per_layer_config", "layers of different shapes are not supported in this family"));
    }
    Ok(())
}

/// The `usual` heads, but for the number of KV heads and the size, where these keys give them.
pub(super) fn heads(fields: &Fields, [kv_key, size_key]: [&str; 2], usual: Heads) -> Result<Heads> {
    let kv = fields.integer(kv_key, 1..=MAX_HEADS)?.unwrap_or(usual.kv);
    if !usual.query.is_multiple_of(kv) {
        return Err(fields.refuse(kv_key, format!("it must divide the {} attention heads", usual.query)));
    }
    let size = fields.integer(size_key, 1..=MAX_HEAD_SIZE)?.unwrap_or(usual.size);
    if !size.is_multiple_of(2) || size > MAX_HEAD_SIZE {
        let why =
            format!("heads of {size} values are not supported: the size must be even and at most {MAX_HEAD_SIZE}");
        return Err(fields.refuse(size_key, why));
    }
    Ok(Heads { kv, size, ..usual })
}
