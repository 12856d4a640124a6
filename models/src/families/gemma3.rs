//! Gemma 3: norms on both sides of each block, GELU, and five sliding layers to each full one.

use serde_json::{Value, json};
use warpline_kernels::Activation;

use super::Family;
use super::dimensions::{Dimensions, MAX_WIDTH, refuse_per_layer_config};
use super::gguf::Architecture;
use super::rope;
use crate::Result;
use crate::json::Fields;
use crate::spec::{Attention, Block, Mlp, Op, Spec};

pub(super) const GEMMA3: Family = Family {
    model_types: &["gemma3_text"],
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131_072, "sliding_window": 4096, "rope_theta": 1e6,
            "tie_word_embeddings": true, "eos_token_id": 1,
        })
    },
    spec,
};

fn spec(config: &Fields) -> Result<Spec> {
    let mut model = dimensions(config)?;
    model.norm_offset = 1.0;
    refuse_per_layer_config(config)?;
    if model.flag("use_bidirectional_attention")? {
        return Err(config.refuse("use_bidirectional_attention", "only causal attention is supported"));
    }
    let pattern = config.integer("sliding_window_pattern", 1..=1 << 20)?.unwrap_or(6);
    let windows = model.windows(model.sliding_window()?, |layer| !(layer + 1).is_multiple_of(pattern))?;
    let scalar = config.require("query_pre_attn_scalar", Fields::positive)?;
    let spec = model.spec(|layer| {
        let (window, heads) = (windows[layer], model.heads);
        let rope = rope_keys(config, window)?.whole_head(model.positions, heads.size)?;
        let mut attention = model.attention_with(layer, window, heads, rope);
        attention.form.query_gain = (heads.size as f64 / scalar).sqrt() as f32;
        Ok(blocks(&model, layer, attention, model.mlp(layer, model.intermediate)))
    })?;
    with_ends(config, spec)
}

/// The sliding layers have a base of their own, and `rope_scaling` is not for them.
fn rope_keys<'a>(config: &'a Fields<'a>, window: Option<usize>) -> Result<rope::Keys<'a>> {
    if window.is_none() {
        return rope::Keys::of_layer(config, window);
    }
    let own = config.object("rope_parameters")?.map(|by_type| by_type.object(rope::SLIDING)).transpose()?.flatten();
    Ok(rope::Keys { config, own, base: "rope_local_base_freq" })
}

pub(super) fn dimensions<'a>(config: &'a Fields<'a>) -> Result<Dimensions<'a>> {
    if !matches!(config.text("hidden_activation")?, None | Some("gelu_pytorch_tanh" | "gelu_new")) {
        return Err(config.refuse("hidden_activation", "only gelu_pytorch_tanh is supported"));
    }
    if config.get("attn_logit_softcapping").is_some() {
        return Err(config.refuse("attn_logit_softcapping", "capped attention scores are not supported"));
    }
    Dimensions::with_activation(config, Activation::GeluTanh)?.with_attention_bias()
}

pub(super) fn blocks(model: &Dimensions, layer: usize, attention: Attention, mlp: Mlp) -> Vec<Block> {
    let attention = Attention { qk_norm: model.qk_norm(layer, attention.heads), ..attention };
    let block = |pre, op, post| Block {
        pre: model.layer_norm(layer, pre),
        op,
        post: model.layer_norm(layer, post),
        scale: None,
    };
    vec![
        block("input_layernorm", Op::Attention(Box::new(attention)), "post_attention_layernorm"),
        block("pre_feedforward_layernorm", Op::Mlp(mlp), "post_feedforward_layernorm"),
    ]
}

/// Scales the embeddings, and caps the logits.
pub(super) fn with_ends(config: &Fields, spec: Spec) -> Result<Spec> {
    let logit_cap = config.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(Spec { embedding_scale: (spec.hidden as f32).sqrt(), logit_cap, ..spec })
}

pub(super) const GGUF: Architecture = Architecture {
    name: "gemma3",
    config: |config| {
        const PATTERN: &str = "attention.sliding_window_pattern";
        config.copy_nonzero("sliding_window", "attention.sliding_window");
        if config.get(PATTERN).is_some_and(Value::is_array) {
            config.layer_types(PATTERN, rope::SLIDING)?;
        } else {
            config.copy("sliding_window_pattern", PATTERN);
        }
        config.copy("rope_local_base_freq", "rope.freq_base_swa");
        config.copy_nonzero("final_logit_softcapping", "final_logit_softcapping");
        // No key has the scalar. Like llama.cpp, we know the 27B by its depth.
        let of_27b = config.count("embedding_length", MAX_WIDTH)? / config.count("attention.head_count", MAX_WIDTH)?;
        config.set("query_pre_attn_scalar", if config.layers == 62 { of_27b } else { config.head_size });
        Ok("gemma3_text")
    },
    names: &[
        ("post_attention_layernorm", "post_attention_norm"),
        ("pre_feedforward_layernorm", "ffn_norm"),
        ("post_feedforward_layernorm", "post_ffw_norm"),
    ],
    layout: |_, _| (),
};
