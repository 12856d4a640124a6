//! Phi-3 and Phi-4: a Llama with fused tensors, and RoPE on a part of each head.

use serde_json::json;

use super::Family;
use super::dimensions::{Dimensions, in_layer};
use super::gguf::Architecture;
use super::rope;
use crate::Result;
use crate::json::Fields;
use crate::spec::{Attention, Keys, Linear, Mlp, Op, Spec};

pub(super) const PHI3: Family = Family {
    model_types: &["phi3"],
    defaults: || {
        json!({
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "eos_token_id": 32_000,
        })
    },
    spec,
};

fn spec(config: &Fields) -> Result<Spec> {
    let model = Dimensions::read(config)?;
    let Dimensions { hidden, intermediate, heads, .. } = model;
    let window = model.sliding_window()?;
    let rope = rope::Keys::of_layer(config, window)?.longrope(model.positions, heads.size)?;
    model.spec(|layer| {
        let heights = [heads.query, heads.kv, heads.kv].map(|count| count * heads.size);
        let [query, key, value] = Linear::fused(&in_layer(layer, "self_attn.qkv_proj"), heights, hidden);
        let [gate, up] = Linear::fused(&in_layer(layer, "mlp.gate_up_proj"), [intermediate; 2], hidden);
        let usual = model.attention_with(layer, window, heads, rope.clone());
        let attention = Attention { query, keys: Keys::Own { key, value }, ..usual };
        let mlp = Mlp { gate, up, ..model.mlp(layer, intermediate) };
        Ok(model.layer_of(layer, Op::Attention(Box::new(attention)), Op::Mlp(mlp)))
    })
}

pub(super) const GGUF: Architecture = Architecture {
    name: "phi3",
    config: |config| {
        config.copy_nonzero("sliding_window", "attention.sliding_window");
        config.copy("original_max_position_embeddings", "rope.scaling.original_context_length");
        if config.has_tensor("rope_factors_long.weight") {
            for length in ["long", "short"] {
                let factors = config.file.get(&format!("rope_factors_{length}.weight"))?.floats()?;
                config.set(&format!("rope_parameters.{length}_factor"), factors);
            }
            config.set("rope_parameters.rope_type", "longrope");
            // The file has the magnitude as a factor of its own.
            config.set("rope_parameters.attention_factor", 1);
        }
        Ok("phi3")
    },
    names: &[("self_attn.qkv_proj", "attn_qkv"), ("mlp.gate_up_proj", "ffn_up")],
    layout: |_, _| (),
};

/// Whether a tag takes the white space after it, which in a GGUF file only the model's name tells.
pub(crate) fn swallows_space(model_name: &str, tag: &str) -> bool {
    let name = model_name.to_lowercase();
    (name.contains("phi-3") || name.contains("phi3")) && !["<unk>", "<s>", "<|endoftext|>"].contains(&tag)
}
