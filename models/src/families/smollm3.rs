//! SmolLM3: a Llama in which some layers have no RoPE.

use serde_json::json;

use super::dimensions::Dimensions;
use super::gguf::Architecture;
use super::{Family, llama};
use crate::Result;
use crate::json::{Fields, whole};
use crate::spec::Spec;

pub(super) const SMOLLM3: Family = Family {
    model_types: &["smollm3"],
    defaults: || {
        json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6,
            "tie_word_embeddings": true, "eos_token_id": 128_001,
        })
    },
    spec,
};

fn spec(config: &Fields) -> Result<Spec> {
    let mut model = Dimensions::read(config)?.with_attention_bias()?;
    model.mlp_bias = model.flag("mlp_bias")?;
    // In spite of the list's name, a 1 stands for RoPE.
    let listed = config.typed("no_rope_layers", "a 0 or a 1 for each layer", |list| {
        let list = list.as_array().filter(|list| list.len() >= model.layers)?;
        list.iter().map(|entry| whole(entry).map(|entry| entry != 0)).collect::<Option<Vec<_>>>()
    })?;
    let interval = config.integer("no_rope_layer_interval", 1..=1 << 20)?.unwrap_or(4);
    let has_rope = |layer: usize| listed.as_ref().map_or(!(layer + 1).is_multiple_of(interval), |list| list[layer]);
    let window = if model.flag("use_sliding_window")? { model.sliding_window()? } else { None };
    let windows = model.windows(window, |layer| !has_rope(layer))?;
    model.spec(|layer| {
        let mut attention = model.attention(layer, windows[layer])?;
        if !has_rope(layer) {
            attention.rope = attention.rope.still();
        }
        Ok(model.layer(layer, attention))
    })
}

pub(super) const GGUF: Architecture = Architecture {
    name: "smollm3",
    config: |config| {
        const KEY: &str = "attention.rope_pattern";
        if config.get(KEY).is_some() {
            let has_rope: Vec<_> = config.of_layers(KEY)?.iter().map(|flag| u8::from(flag == true)).collect();
            config.derive("no_rope_layers", KEY, has_rope);
        }
        Ok("smollm3")
    },
    names: &[],
    layout: llama::neighbouring_pairs,
};
