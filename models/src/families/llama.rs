//! Llama, from which the other families depart.

use serde_json::json;

use super::Family;
use super::dimensions::Dimensions;
use super::gguf::Architecture;
use crate::Result;
use crate::json::Fields;
use crate::source::gguf::{Layout, Transposed};
use crate::spec::{Keys, Spec};

pub(super) const LLAMA: Family =
    Family { model_types: &["llama"], defaults: || json!({"max_position_embeddings": 2048, "eos_token_id": 2}), spec };

fn spec(config: &Fields) -> Result<Spec> {
    let mut model = Dimensions::read(config)?.with_attention_bias()?;
    model.mlp_bias = model.flag("mlp_bias")?;
    model.spec(|layer| Ok(model.layer(layer, model.attention(layer, None)?)))
}

/// Mistral and Mixtral are converted to it too, and lose their windows.
pub(super) const GGUF: Architecture = Architecture {
    name: "llama",
    config: |config| {
        if config.get("expert_count").is_none_or(|count| count == 0) {
            return Ok("llama");
        }
        config.require(&[("num_experts", "expert_count"), ("num_experts_per_tok", "expert_used_count")])?;
        Ok("mixtral")
    },
    names: &[("block_sparse_moe.gate", "ffn_gate_inp")],
    layout: neighbouring_pairs,
};

/// The rows of queries and keys are stored so that RoPE turns neighbours, not the two halves of a head.
pub(super) fn neighbouring_pairs(spec: &Spec, layout: &mut Layout) {
    for op in spec.attentions() {
        let Keys::Own { key, .. } = &op.keys else { continue };
        let order = Transposed { start: 0, outer: 2, inner: op.heads.size / 2, run: 1 };
        layout.rows.extend([&op.query, key].map(|linear| (linear.name.clone(), order)));
    }
}
