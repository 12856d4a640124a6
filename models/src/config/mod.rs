//! `config.json`: everything that tells one supported decoder from another.

mod rope;

use std::path::Path;

use serde_json::Value;
use warpline_kernels::Heads;

pub(crate) use rope::Rope;

use crate::json::{Fields, JsonFile, whole};
use crate::quantized::Format;
use crate::{Error, Result};

// Far beyond any real model, and small enough that no product of dimensions overflows.
const MAX_WIDTH: usize = 1 << 22;
const MAX_HEADS: usize = 1 << 12;
const MAX_HEAD_SIZE: usize = 1 << 10;
const MAX_LAYERS: usize = 1 << 10;
const MAX_POSITIONS: usize = 1 << 30;

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

/// A supported architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

impl Family {
    fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "llama" => Some(Self::Llama),
            "mistral" | "ministral" => Some(Self::Mistral),
            "qwen2" => Some(Self::Qwen2),
            "qwen3" => Some(Self::Qwen3),
            _ => None,
        }
    }

    /// `model_type` decides. `architectures` must name a language model too: a classifier shares the type.
    fn parse(fields: &Fields) -> Result<Self> {
        const SUPPORTED: &str = "the supported architectures are Llama, Mistral, Qwen2 and Qwen3 (`...ForCausalLM`)";
        let classes = fields.typed("architectures", "a list", Value::as_array)?.map_or(&[][..], Vec::as_slice);
        let by_class = classes.iter().find_map(|class| Self::named(class.as_str()?.strip_suffix("ForCausalLM")?));
        let model_type = fields.text("model_type")?;
        if by_class.is_none() && !classes.is_empty() {
            let of_type = model_type.map(|name| format!("this is a model of type {name:?}, and ")).unwrap_or_default();
            return Err(fields.refuse("architectures", format!("{of_type}{SUPPORTED}")));
        }
        model_type.map_or(by_class, Self::named).ok_or_else(|| fields.refuse("model_type", SUPPORTED))
    }
}

/// The checked description of a decoder.
#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    /// Rows of the embedding table and of the output head. The tokenizer may end earlier.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside an MLP.
    pub intermediate: usize,
    pub layers: usize,
    /// The heads of the whole model; [`Config::split`] gives one rank's.
    pub heads: Heads,
    /// The longest sequence that the model was made for.
    pub context_tokens: usize,
    /// The longest that a user may ask for, which is more under linear RoPE scaling.
    pub longest_context_tokens: usize,
    /// The tokens that end a reply. All are in the vocabulary.
    pub eos_token_ids: Vec<u32>,
    pub(crate) norm_epsilon: f32,
    pub(crate) tied_head: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) out_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
    /// One for each layer.
    pub(crate) attention: Vec<LayerAttention>,
    /// How the published weights are quantized.
    pub(crate) format: Option<Format>,
}

/// What may differ from layer to layer.
#[derive(Clone, Debug)]
pub(crate) struct LayerAttention {
    pub window: Option<usize>,
    pub rope: Rope,
}

impl Config {
    /// The scheme in which the checkpoint was published (`awq`, `gptq`, `compressed-tensors` or `fp8`), if any.
    pub fn quant_method(&self) -> Option<&'static str> {
        self.format.as_ref().map(Format::name)
    }

    /// The sliding window of each layer.
    pub fn windows(&self) -> impl Iterator<Item = Option<usize>> {
        self.attention.iter().map(|layer| layer.window)
    }

    /// Reads `config.json`, and `generation_config.json` if it is there.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let missing = || Error::in_file(&path, "no such file; a model folder holds it beside the weights");
        let file = JsonFile::read(&path)?.ok_or_else(missing)?;
        let mut config = Self::parse(&file.fields())?;

        let generation = JsonFile::read(&folder.join("generation_config.json"))?;
        let ids = &mut config.eos_token_ids;
        for file in [Some(&file), generation.as_ref()].into_iter().flatten() {
            ids.extend(eos_token_ids(&file.fields())?);
        }
        if ids.is_empty()
            && !file.fields().has("eos_token_id")
            && matches!(config.family, Family::Llama | Family::Mistral)
        {
            ids.push(2);
        }
        ids.retain(|&id| (id as usize) < config.vocabulary);
        ids.sort_unstable();
        ids.dedup();
        Ok(config)
    }

    /// Everything but the stop tokens. What a config leaves out has the value that transformers gives it.
    pub(crate) fn parse(fields: &Fields) -> Result<Self> {
        let family = Family::parse(fields)?;
        refuse_other_mathematics(fields)?;
        let size = |key, max| fields.require(key, |fields, key| fields.integer(key, 1..=max));
        let hidden = size("hidden_size", MAX_WIDTH)?;
        let layers = size("num_hidden_layers", MAX_LAYERS)?;
        let heads = heads(fields, family, hidden, size("num_attention_heads", MAX_HEADS)?)?;
        let positions = fields.integer("max_position_embeddings", 1..=MAX_POSITIONS)?.unwrap_or(match family {
            Family::Llama => 2048,
            Family::Mistral => 131_072,
            Family::Qwen2 | Family::Qwen3 => 32_768,
        });

        let mut attention = Vec::new();
        for window in windows(fields, family, layers)? {
            let layer_type = if window.is_some() { SLIDING } else { FULL };
            attention.push(LayerAttention { window, rope: Rope::parse(fields, layer_type, positions, heads.size)? });
        }
        let most = |of: fn(&Rope) -> usize| {
            attention.iter().map(|layer| of(&layer.rope)).fold(1, usize::max).min(MAX_POSITIONS)
        };

        let flag = |key| Ok::<_, Error>(fields.flag(key)?.unwrap_or(false));
        let attention_bias = matches!(family, Family::Llama | Family::Qwen3) && flag("attention_bias")?;
        Ok(Self {
            family,
            vocabulary: size("vocab_size", MAX_WIDTH)?,
            hidden,
            intermediate: size("intermediate_size", MAX_WIDTH)?,
            layers,
            heads,
            context_tokens: most(|rope| rope.context_tokens),
            longest_context_tokens: most(|rope| rope.longest_context_tokens),
            eos_token_ids: Vec::new(),
            norm_epsilon: fields.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            tied_head: flag("tie_word_embeddings")?,
            qkv_bias: attention_bias || family == Family::Qwen2,
            out_bias: attention_bias,
            mlp_bias: family == Family::Llama && flag("mlp_bias")?,
            qk_norm: family == Family::Qwen3,
            attention,
            format: Format::parse(fields)?,
        })
    }
}

/// Options that transformers honours in these families and the forward pass does not.
fn refuse_other_mathematics(fields: &Fields) -> Result<()> {
    if !matches!(fields.text("hidden_act")?, None | Some("silu" | "swish")) {
        return Err(fields.refuse("hidden_act", "only silu is supported"));
    }
    if fields.flag("is_causal")? == Some(false) {
        return Err(fields.refuse("is_causal", "only causal attention is supported"));
    }
    if fields.object("per_layer_config")?.is_some_and(|layers| layers.keys().next().is_some()) {
        return Err(fields.refuse("per_layer_config", "layers of different shapes are not supported"));
    }
    Ok(())
}

fn heads(fields: &Fields, family: Family, hidden: usize, query: usize) -> Result<Heads> {
    let kv = match fields.integer("num_key_value_heads", 1..=MAX_HEADS)? {
        Some(kv) => kv,
        None if family == Family::Mistral && !fields.has("num_key_value_heads") && query.is_multiple_of(8) => 8,
        None => query,
    };
    if !query.is_multiple_of(kv) {
        return Err(fields.refuse("num_key_value_heads", format!("it must divide the {query} attention heads")));
    }
    let size = match fields.integer("head_dim", 1..=MAX_HEAD_SIZE)? {
        Some(size) => size,
        None if family == Family::Qwen3 && !fields.has("head_dim") => 128,
        None if hidden.is_multiple_of(query) => hidden / query,
        None => return Err(fields.refuse("num_attention_heads", format!("it must divide `hidden_size`, {hidden}"))),
    };
    if !size.is_multiple_of(2) || size > MAX_HEAD_SIZE {
        let why =
            format!("heads of {size} values are not supported: the size must be even and at most {MAX_HEAD_SIZE}");
        return Err(fields.refuse("head_dim", why));
    }
    Ok(Heads { query, kv, size })
}

/// The sliding window of each layer.
fn windows(fields: &Fields, family: Family, layers: usize) -> Result<Vec<Option<usize>>> {
    let (enabled, first_sliding_layer) = match family {
        Family::Llama => return Ok(vec![None; layers]),
        Family::Mistral => (true, 0),
        Family::Qwen2 | Family::Qwen3 => (
            fields.flag("use_sliding_window")?.unwrap_or(false),
            fields.integer("max_window_layers", 0..=MAX_POSITIONS)?.unwrap_or(28),
        ),
    };
    let window = match enabled {
        true if fields.has("sliding_window") => fields.integer("sliding_window", 1..=MAX_POSITIONS)?,
        true => Some(4096),
        false => None,
    };
    let Some(types) = fields.typed("layer_types", "a list", Value::as_array)? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first_sliding_layer)).collect());
    };
    if types.len() != layers {
        return Err(fields.refuse("layer_types", format!("expected {layers} entries, one for each layer")));
    }
    let of_type = |kind: &Value| match kind.as_str() {
        Some(FULL) => Ok(None),
        Some(SLIDING) if window.is_some() => Ok(window),
        Some(SLIDING) => Err(fields.refuse("layer_types", "no `sliding_window` is set and switched on")),
        _ => Err(fields.refuse("layer_types", format!("{kind} is not supported, only {FULL} and {SLIDING}"))),
    };
    types.iter().map(of_type).collect()
}

fn eos_token_ids(fields: &Fields) -> Result<Vec<u32>> {
    let ids = fields.typed("eos_token_id", "a token id or a list of them", |value| {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        // Some converters write -1 for "none".
        values.iter().filter(|id| id.as_i64() != Some(-1)).map(|id| u32::try_from(whole(id)?).ok()).collect()
    })?;
    Ok(ids.unwrap_or_default())
}
