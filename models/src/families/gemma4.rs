//! Gemma 4: Gemma 3's layer with unscaled scores, normed values, and wider heads in the full layers. The E models add
//! per-layer inputs, and their last layers reuse earlier keys and values. The 26B has experts beside each MLP.

use std::f32::consts::FRAC_1_SQRT_2;

use serde_json::{Value, json};
use warpline_kernels::Heads;

use super::dimensions::{self, Dimensions, MAX_WIDTH, in_layer};
use super::gguf::{Architecture, Config};
use super::{Family, gemma3, rope};
use crate::Result;
use crate::json::Fields;
use crate::spec::{Block, Keys, LayerInput, LayerInputs, Linear, Norm, Op, Spec};

pub(super) const GEMMA4: Family =
    Family { model_types: &["gemma4_text"], defaults: || defaults(131_072, 512, 256), spec };

pub(super) const GEMMA4_UNIFIED: Family =
    Family { model_types: &["gemma4_unified_text"], defaults: || defaults(262_144, 1024, 0), spec };

fn defaults(positions: usize, window: usize, input_width: usize) -> Value {
    json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "max_position_embeddings": positions, "sliding_window": window, "hidden_size_per_layer_input": input_width,
        "tie_word_embeddings": true, "eos_token_id": 1,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    })
}

fn spec(config: &Fields) -> Result<Spec> {
    let model = gemma3::dimensions(config)?;
    if !matches!(config.text("use_bidirectional_attention")?, None | Some("vision")) {
        return Err(config.refuse("use_bidirectional_attention", "only causal attention is supported"));
    }
    let mut windows = model.windows(model.sliding_window()?, |layer| !(layer + 1).is_multiple_of(6))?;
    windows[model.layers - 1] = None;
    let first_shared = model.layers - config.integer("num_kv_shared_layers", 0..=model.layers)?.unwrap_or(0);
    let input_width = config.integer("hidden_size_per_layer_input", 0..=MAX_WIDTH / model.layers)?.unwrap_or(0);

    let spec = model.spec(|layer| {
        let window = windows[layer];
        let heads = layer_heads(&model, layer, window)?;
        let rope = rope::Keys::of_layer(config, window)?.whole_head(model.positions, heads.size)?;
        let mut attention = model.attention_with(layer, window, heads, rope);
        attention.form.norms_values = true;
        attention.form.query_gain = (heads.size as f32).sqrt();
        let mut width = model.intermediate;
        if layer >= first_shared {
            let source = (0..first_shared).rfind(|&source| windows[source] == window);
            let source = source.filter(|&source| layer_heads(&model, source, window).is_ok_and(|its| its == heads));
            let lacking =
                || config.refuse("num_kv_shared_layers", format!("no earlier layer has keys that suit layer {layer}"));
            attention.keys = Keys::Shared(source.ok_or_else(lacking)?);
            width *= if model.flag("use_double_wide_mlp")? { 2 } else { 1 };
        } else if let Keys::Own { key, .. } = &attention.keys
            && window.is_none()
            && model.flag("attention_k_eq_v")?
        {
            attention.keys = Keys::AsValues(key.clone());
        }
        let mut blocks = gemma3::blocks(&model, layer, attention, model.mlp(layer, width));
        if model.flag("enable_moe_block")? {
            blocks[1].op = beside_experts(&model, layer, blocks[1].op.clone())?;
        }
        blocks.extend((input_width > 0).then(|| layer_input(&model, layer, input_width)));
        blocks.last_mut().expect("a layer has blocks").scale = Some(in_layer(layer, "layer_scalar"));
        Ok(blocks)
    })?;
    let layer_inputs = (input_width > 0).then(|| layer_inputs(&model, input_width));
    gemma3::with_ends(config, Spec { layer_inputs, ..spec })
}

/// Newer configs list each layer that differs; older ones give the heads of all full layers.
fn layer_heads(model: &Dimensions, layer: usize, window: Option<usize>) -> Result<Heads> {
    const KEYS: [&str; 2] = ["num_key_value_heads", "head_dim"];
    let config = model.config;
    let Some(listed) = config.object("per_layer_config")? else {
        let kv_key = if model.flag("attention_k_eq_v")? { "num_global_key_value_heads" } else { KEYS[0] };
        return dimensions::heads(
            config,
            if window.is_some() { KEYS } else { [kv_key, "global_head_dim"] },
            model.heads,
        );
    };
    let Some(key) = listed.keys().find(|key| key.parse() == Ok(layer)) else { return Ok(model.heads) };
    let own = listed.require(key, Fields::object)?;
    match own.keys().find(|key| !KEYS.contains(key)) {
        Some(other) => Err(own.refuse(other, "only the heads may differ from layer to layer")),
        None => dimensions::heads(&own, KEYS, model.heads),
    }
}

fn beside_experts(model: &Dimensions, layer: usize, mlp: Op) -> Result<Op> {
    let mut experts = model.experts(layer, &["num_experts"], "top_k_experts", "moe_intermediate_size")?;
    (experts.name, experts.router.name) = (in_layer(layer, "experts"), in_layer(layer, "router.proj"));
    experts.scales = Some(in_layer(layer, "router.per_expert_scale"));
    experts.norm = model.layer_norm(layer, "pre_feedforward_layernorm_2");
    let (name, scale) = (in_layer(layer, "router.scale"), (model.hidden as f32).sqrt().recip());
    let router_norm = Norm { name, scale, ..model.norm(String::new(), model.hidden) };
    let term = |pre, op, post| Block { pre, op, post: model.layer_norm(layer, post), scale: None };
    Ok(Op::Sum(vec![
        term(None, mlp, "post_feedforward_layernorm_1"),
        term(Some(router_norm), Op::Experts(Box::new(experts)), "post_feedforward_layernorm_2"),
    ]))
}

fn layer_inputs(model: &Dimensions, width: usize) -> LayerInputs {
    let norm = model.norm("model.per_layer_projection_norm".to_owned(), width);
    LayerInputs {
        table: "model.embed_tokens_per_layer".to_owned(),
        table_scale: (width as f32).sqrt() * FRAC_1_SQRT_2,
        projection: Linear::new(
            "model.per_layer_model_projection".to_owned(),
            model.layers * width,
            model.hidden,
            false,
        ),
        // The projection is divided by the root of the hidden size, of which a norm leaves only this.
        norm: Norm { epsilon: norm.epsilon * model.hidden as f32, scale: FRAC_1_SQRT_2, ..norm },
    }
}

fn layer_input(model: &Dimensions, layer: usize, width: usize) -> Block {
    let op = LayerInput {
        slice: layer,
        gate: Linear::new(in_layer(layer, "per_layer_input_gate"), width, model.hidden, false),
        out: Linear::new(in_layer(layer, "per_layer_projection"), model.hidden, width, false),
    };
    Block { pre: None, op: Op::LayerInput(op), post: model.layer_norm(layer, "post_per_layer_input_norm"), scale: None }
}

pub(super) const GGUF: Architecture = Architecture {
    name: "gemma4",
    config: gguf_config,
    names: &[
        ("model.embed_tokens_per_layer", "per_layer_token_embd"),
        ("model.per_layer_model_projection", "per_layer_model_proj"),
        ("model.per_layer_projection_norm", "per_layer_proj_norm"),
        ("per_layer_input_gate", "inp_gate"),
        ("per_layer_projection", "proj"),
        ("post_per_layer_input_norm", "post_norm"),
        ("layer_scalar", "layer_output_scale.weight"),
        ("router.proj", "ffn_gate_inp"),
        ("router.scale", "ffn_gate_inp.scale"),
        ("router.per_expert_scale", "ffn_down_exps.scale"),
        ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
        ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ],
    layout: |_, layout| layout.names.insert(0, gemma3::GGUF.names),
};

fn gguf_config(config: &mut Config) -> Result<&'static str> {
    config.require(&[
        ("sliding_window", "attention.sliding_window"),
        ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ])?;
    config.copy("num_kv_shared_layers", "attention.shared_kv_layers");
    config.copy_nonzero("final_logit_softcapping", "final_logit_softcapping");
    config.set("rope_parameters", json!({rope::SLIDING: {}}));
    config.copy("rope_parameters.sliding_attention.rope_theta", "rope.freq_base_swa");
    config.rope("rope_parameters.full_attention")?;
    config.file.get("rope_freqs.weight")?;

    let slides = config.layer_types("attention.sliding_window_pattern", rope::SLIDING)?;
    let (kv_heads, widths) = (config.of_layers("attention.head_count_kv")?, config.of_layers("feed_forward_length")?);
    for (layer, kv) in kv_heads.iter().enumerate() {
        let size = if slides[layer] { "attention.key_length_swa" } else { "attention.key_length" };
        config.require(&[(&format!("per_layer_config.{layer}.head_dim"), size)])?;
        config.derive(&format!("per_layer_config.{layer}.num_key_value_heads"), "attention.head_count_kv", kv.clone());
    }
    config.set("num_key_value_heads", kv_heads[0].clone());
    config.set("intermediate_size", widths[0].clone());
    config.set("use_double_wide_mlp", widths.first() != widths.last());
    let has = |layer, name| config.has_tensor(&format!("blk.{layer}.{name}.weight"));
    let keys_as_values = (0..config.layers).any(|layer| has(layer, "attn_k") && !has(layer, "attn_v"));
    config.set("attention_k_eq_v", keys_as_values);
    if config.has_tensor("blk.0.ffn_gate_inp.weight") {
        config.set("enable_moe_block", true);
        config.experts(["num_experts", "top_k_experts", "moe_intermediate_size"])?;
    }
    Ok("gemma4_text")
}
