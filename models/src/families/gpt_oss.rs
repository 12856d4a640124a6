//! gpt-oss: experts with biases and a clamped activation, attention sinks, and a window on every other layer.

use serde_json::json;
use warpline_kernels::Activation;

use super::Family;
use super::dimensions::{Dimensions, in_layer, refuse_per_layer_config};
use super::gguf::Architecture;
use crate::Result;
use crate::json::Fields;
use crate::spec::{Attention, Experts, Linear, Op, Spec};

pub(super) const GPT_OSS: Family = Family {
    model_types: &["gpt_oss"],
    defaults: || {
        json!({
            "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
            "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
            "max_position_embeddings": 131_072, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150_000,
            "num_local_experts": 128, "num_experts_per_tok": 4,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false,
            },
        })
    },
    spec,
};

fn spec(config: &Fields) -> Result<Spec> {
    refuse_per_layer_config(config)?;
    if config.number("swiglu_alpha")?.is_some_and(|alpha| alpha != 1.702) {
        return Err(config.refuse("swiglu_alpha", "only 1.702 is supported"));
    }
    let thousandths = config.typed("swiglu_limit", "a multiple of 0.001 from 0.01 to 10000", |limit| {
        let thousandths = 1000.0 * limit.as_f64().filter(|limit| (0.01..=1e4).contains(limit))?;
        ((thousandths - thousandths.round()).abs() < 1e-6).then_some(thousandths.round() as u32)
    })?;
    let model =
        Dimensions::with_activation(config, Activation::Clamped(thousandths.unwrap_or(7000)))?.with_attention_bias()?;
    let windows = model.windows(model.sliding_window()?, |layer| layer.is_multiple_of(2))?;
    model.spec(|layer| {
        let attention =
            Attention { sinks: Some(in_layer(layer, "self_attn.sinks")), ..model.attention(layer, windows[layer])? };
        let usual =
            model.experts(layer, &["num_experts", "num_local_experts"], "num_experts_per_tok", "intermediate_size")?;
        let router = Linear { name: in_layer(layer, "mlp.router"), bias: true, ..usual.router };
        let experts = Experts { router, bias: true, alternating: true, ..usual };
        Ok(model.layer_of(layer, Op::Attention(Box::new(attention)), Op::Experts(Box::new(experts))))
    })
}

pub(super) const GGUF: Architecture = Architecture {
    name: "gpt-oss",
    config: |config| {
        config.experts(["num_experts", "num_experts_per_tok", "intermediate_size"])?;
        config.require(&[("sliding_window", "attention.sliding_window")])?;
        // Older files lack the key.
        config.set("rope_parameters.truncate", false);
        config.copy("rope_parameters.truncate", "rope.scaling.yarn_truncate");
        Ok("gpt_oss")
    },
    names: &[
        ("self_attn.sinks", "attn_sinks.weight"),
        ("post_attention_layernorm", "post_attention_norm"),
        ("mlp.router", "ffn_gate_inp"),
    ],
    layout: |_, _| (),
};
