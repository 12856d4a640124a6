//! Llama, from which the other families depart.

use serde_json::json;

use super::Family;
use super::dimensions::Dimensions;
use crate::Result;
use crate::json::Fields;
use crate::spec::Spec;

pub(super) const LLAMA: Family =
    Family { model_types: &["llama"], defaults: || json!({"max_position_embeddings": 2048, "eos_token_id": 2}), spec };

fn spec(config: &Fields) -> Result<Spec> {
    let mut model = Dimensions::read(config)?.with_attention_bias()?;
    model.mlp_bias = model.flag("mlp_bias")?;
    model.spec(|layer| Ok(model.layer(layer, model.attention(layer, None)?)))
}
