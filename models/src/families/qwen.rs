//! Qwen2, a Llama with biases on queries, keys and values; and Qwen3, which norms queries and keys instead.

use serde_json::json;

use super::Family;
use super::dimensions::Dimensions;
use super::rope::MAX_POSITIONS;
use crate::Result;
use crate::json::Fields;
use crate::spec::{Attention, Spec};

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

fn windows(model: &Dimensions) -> Result<Vec<Option<usize>>> {
    let window = if model.flag("use_sliding_window")? { model.sliding_window()? } else { None };
    let first_sliding = model.config.integer("max_window_layers", 0..=MAX_POSITIONS)?.unwrap_or(28);
    model.windows(window, |layer| layer >= first_sliding)
}
