//! Qwen2, a Llama with biases on queries, keys and values; and Qwen3, which norms queries and keys instead, and may have
//! experts.

use serde_json::json;

use super::Family;
use super::dimensions::Dimensions;
use super::gguf::Architecture;
use super::rope::MAX_POSITIONS;
use crate::Result;
use crate::json::{Fields, whole};
use crate::spec::{Attention, Op, Spec};

pub(super) const QWEN2: Family = Family {
    model_types: &["qwen2"],
    defaults: || json!({"max_position_embeddings": 32_768, "sliding_window": 4096}),
    spec: qwen2,
};

pub(super) const QWEN3: Family = Family {
    model_types: &["qwen3"],
    defaults: || json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "head_dim": 128}),
    spec: qwen3,
};

pub(super) const QWEN3_MOE: Family = Family {
    model_types: &["qwen3_moe"],
    defaults: || {
        json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096,
            "intermediate_size": 6144, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        })
    },
    spec: qwen3_moe,
};

fn qwen2(config: &Fields) -> Result<Spec> {
    let mut model = Dimensions::read(config)?;
    model.qkv_bias = true;
    let windows = windows(&model)?;
    model.spec(|layer| Ok(model.layer(layer, model.attention(layer, windows[layer])?)))
}

fn qwen3(config: &Fields) -> Result<Spec> {
    let model = Dimensions::read(config)?.with_attention_bias()?;
    let windows = windows(&model)?;
    model.spec(|layer| {
        let qk_norm = model.qk_norm(layer, model.heads);
        Ok(model.layer(layer, Attention { qk_norm, ..model.attention(layer, windows[layer])? }))
    })
}

fn qwen3_moe(config: &Fields) -> Result<Spec> {
    let model = Dimensions::read(config)?.with_attention_bias()?;
    let window = if model.flag("use_sliding_window")? { model.sliding_window()? } else { None };
    let numbers = |list: &serde_json::Value| list.as_array()?.iter().map(whole).collect::<Option<Vec<_>>>();
    let dense = config.typed("mlp_only_layers", "a list of layers", numbers)?.unwrap_or_default();
    let interval = config.integer("decoder_sparse_step", 1..=1 << 20)?.unwrap_or(1);
    model.spec(|layer| {
        let attention = Attention { qk_norm: model.qk_norm(layer, model.heads), ..model.attention(layer, window)? };
        if dense.contains(&layer) || !(layer + 1).is_multiple_of(interval) {
            return Ok(model.layer(layer, attention));
        }
        let mut experts = model.experts(
            layer,
            &["num_local_experts", "num_experts"],
            "num_experts_per_tok",
            "moe_intermediate_size",
        )?;
        experts.normalized = model.flag("norm_topk_prob")?;
        Ok(model.layer_of(layer, Op::Attention(Box::new(attention)), Op::Experts(Box::new(experts))))
    })
}

fn windows(model: &Dimensions) -> Result<Vec<Option<usize>>> {
    let window = if model.flag("use_sliding_window")? { model.sliding_window()? } else { None };
    let first_sliding = model.config.integer("max_window_layers", 0..=MAX_POSITIONS)?.unwrap_or(28);
    model.windows(window, |layer| layer >= first_sliding)
}

pub(super) const QWEN2_GGUF: Architecture =
    Architecture { name: "qwen2", config: |_| Ok("qwen2"), names: &[], layout: |_, _| () };

pub(super) const QWEN3_GGUF: Architecture = Architecture { name: "qwen3", config: |_| Ok("qwen3"), ..QWEN2_GGUF };

pub(super) const QWEN3_MOE_GGUF: Architecture = Architecture {
    name: "qwen3moe",
    config: |config| {
        config.experts(["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
        config.set("norm_topk_prob", true);
        Ok("qwen3_moe")
    },
    ..QWEN2_GGUF
};
