//! Mistral: a Llama whose layers may slide. Ministral 3 and Devstral 2 also scale queries by their position, and
//! Mixtral has experts.

use serde_json::json;

use super::dimensions::{Dimensions, in_layer};
use super::gguf::Architecture;
use super::rope::{self, MAX_POSITIONS};
use super::{Family, llama};
use crate::Result;
use crate::json::Fields;
use crate::spec::{Op, Spec};

pub(super) const MISTRAL: Family = Family {
    model_types: &["mistral", "ministral"],
    defaults: || json!({"max_position_embeddings": 131_072, "sliding_window": 4096, "eos_token_id": 2}),
    spec: |config| spec(config, None),
};

pub(super) const MINISTRAL3: Family = Family {
    model_types: &["ministral3"],
    defaults: || {
        json!({
            "vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 34,
            "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
            "eos_token_id": 2,
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
                "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
            },
        })
    },
    spec: |config| spec(config, query_growth(config)?),
};

pub(super) const MIXTRAL: Family = Family {
    model_types: &["mixtral"],
    defaults: || {
        json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_local_experts": 8, "num_experts_per_tok": 2, "eos_token_id": 2,
        })
    },
    spec: mixtral,
};

fn mixtral(config: &Fields) -> Result<Spec> {
    let model = Dimensions::read(config)?;
    model.spec(|layer| {
        let mut experts =
            model.experts(layer, &["num_experts", "num_local_experts"], "num_experts_per_tok", "intermediate_size")?;
        experts.router.name = in_layer(layer, "block_sparse_moe.gate");
        (experts.name, experts.parts) = (in_layer(layer, "block_sparse_moe.experts"), ["w1", "w3", "w2"]);
        let attention = model.attention(layer, model.sliding_window()?)?;
        Ok(model.layer_of(layer, Op::Attention(Box::new(attention)), Op::Experts(Box::new(experts))))
    })
}

fn spec(config: &Fields, query_growth: Option<(f32, usize)>) -> Result<Spec> {
    let mut model = Dimensions::read(config)?;
    if !config.has("num_key_value_heads") && model.heads.query.is_multiple_of(8) {
        model.heads.kv = 8;
    }
    let windows = model.windows(model.sliding_window()?, |_| true)?;
    model.spec(|layer| {
        let mut attention = model.attention(layer, windows[layer])?;
        attention.form.query_growth = query_growth;
        Ok(model.layer(layer, attention))
    })
}

fn query_growth(config: &Fields) -> Result<Option<(f32, usize)>> {
    let Some(own) = rope::Keys::of_layer(config, None)?.own else { return Ok(None) };
    let Some(rate) = own.number("llama_4_scaling_beta")? else { return Ok(None) };
    let tokens = own.require("original_max_position_embeddings", |own, key| own.integer(key, 1..=MAX_POSITIONS))?;
    Ok(Some((rate as f32, tokens)))
}

pub(super) const GGUF: Architecture = Architecture {
    name: "mistral3",
    config: |config| {
        const DELAY: &str = "realtime_delay_tokens";
        if config.get(DELAY).is_some() {
            let why = "Voxtral Realtime, whose norms depend on this delay, is not supported";
            return Err(config.file.keys().refuse(&config.key(DELAY), why));
        }
        config.copy_nonzero("rope_parameters.llama_4_scaling_beta", "attention.temperature_scale");
        config.copy("rope_parameters.mscale_all_dim", "rope.scaling.yarn_log_multiplier");
        config.set("rope_parameters.mscale", 1);
        Ok("ministral3")
    },
    names: &[],
    layout: llama::neighbouring_pairs,
};
