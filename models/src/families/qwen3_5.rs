//! Qwen3.5, 3.6 and 3.8: three layers of Gated DeltaNet to each of gated attention, with MLPs or with experts.

use serde_json::{Value, json};
use warpline_kernels::{DELTA_TAPS, Heads};

use super::dimensions::{self, Dimensions, MAX_HEADS, MAX_WIDTH, in_layer};
use super::gguf::{Architecture, Config};
use super::{Family, rope};
use crate::Result;
use crate::json::Fields;
use crate::source::gguf::{Layout, Transposed};
use crate::spec::{Attention, Delta, Experts, Linear, Mtp, Norm, Op, Spec};

pub(super) const QWEN3_5: Family = Family {
    model_types: &["qwen3_5_text"],
    defaults: || {
        json!({
            "vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32,
            "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32_768,
            "partial_rotary_factor": 0.25, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        })
    },
    spec: |config| spec(config, |model, layer| Ok(Op::Mlp(model.mlp(layer, model.intermediate)))),
};

pub(super) const QWEN3_5_MOE: Family = Family {
    model_types: &["qwen3_5_moe_text"],
    defaults: || {
        let own = json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
            "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        });
        [(QWEN3_5.defaults)(), own].iter().filter_map(Value::as_object).flat_map(Clone::clone).collect()
    },
    spec: |config| spec(config, |model, layer| Ok(Op::Experts(Box::new(experts(model, layer)?)))),
};

fn experts(model: &Dimensions, layer: usize) -> Result<Experts> {
    let shared = model.mlp_under(
        &in_layer(layer, "mlp.shared_expert"),
        model.count(&["shared_expert_intermediate_size"], MAX_WIDTH)?,
    );
    let gate = Linear::new(in_layer(layer, "mlp.shared_expert_gate"), 1, model.hidden, false);
    let routed = model.experts(layer, &["num_experts"], "num_experts_per_tok", "moe_intermediate_size")?;
    Ok(Experts { shared: Some((shared, gate)), ..routed })
}

fn spec(config: &Fields, mlp: fn(&Dimensions, usize) -> Result<Op>) -> Result<Spec> {
    let mut model = Dimensions::read(config)?.with_attention_bias()?;
    model.norm_offset = 1.0;
    if config.flag("attn_output_gate")? == Some(false) {
        return Err(config.refuse("attn_output_gate", "this family's attention is gated"));
    }
    if !matches!(config.text("output_gate_type")?, None | Some("swish" | "silu")) {
        return Err(config.refuse("output_gate_type", "only swish is supported"));
    }
    let (attends, heads) = (attention_layers(&model)?, delta_heads(config)?);
    let layer = |layer: usize| {
        let mixer = match attends.get(layer) {
            Some(false) => Op::Delta(Box::new(delta(&model, layer, heads))),
            _ => Op::Attention(Box::new(attention(&model, layer)?)),
        };
        Ok(model.layer_of(layer, mixer, mlp(&model, layer)?))
    };
    let spec = model.spec(layer)?;
    let mtp = mtp(&model, Spec { blocks: layer(model.layers)?, ..spec.clone() });
    Ok(Spec { mtp: Some(Box::new(mtp)), ..spec })
}

/// It is named as one more layer, which is how GGUF files have it.
fn mtp(model: &Dimensions, spec: Spec) -> Mtp {
    let name = |name: &str| in_layer(model.layers, &format!("mtp.{name}"));
    let norm = |of: &str| model.norm(name(of), model.hidden);
    Mtp {
        norms: ["pre_fc_norm_embedding", "pre_fc_norm_hidden"].map(norm),
        join: Linear::new(name("fc"), model.hidden, 2 * model.hidden, false),
        spec: Spec { final_norm: norm("norm"), ..spec },
        renamed: vec![(name(""), "mtp."), (in_layer(model.layers, ""), "mtp.layers.0.")],
    }
}

/// Whether each layer is one of attention.
fn attention_layers(&Dimensions { config, layers, .. }: &Dimensions) -> Result<Vec<bool>> {
    let kind = format!("linear_attention or full_attention for each of {layers} layers");
    let listed = config.typed("layer_types", &kind, |types| {
        let attends = |kind: &Value| {
            [("linear_attention", false), (rope::FULL, true)].iter().find(|known| kind == known.0).map(|known| known.1)
        };
        types.as_array().filter(|types| types.len() == layers)?.iter().map(attends).collect::<Option<Vec<_>>>()
    })?;
    let interval = config.integer("full_attention_interval", 1..=1 << 20)?.unwrap_or(4);
    let attends = listed.unwrap_or_else(|| (1..=layers).map(|number| number.is_multiple_of(interval)).collect());
    if !attends.contains(&true) {
        return Err(config.refuse("layer_types", "a model without a layer of full attention is not supported"));
    }
    Ok(attends)
}

fn delta_heads(config: &Fields) -> Result<Heads> {
    let query = config.require("linear_num_value_heads", |config, key| config.integer(key, 1..=MAX_HEADS))?;
    let heads = dimensions::heads(
        config,
        ["linear_num_key_heads", "linear_key_head_dim"],
        Heads { query, kv: query, size: 128 },
    )?;
    config.integer("linear_value_head_dim", heads.size..=heads.size)?;
    config.integer("linear_conv_kernel_dim", DELTA_TAPS..=DELTA_TAPS)?;
    Ok(heads)
}

fn attention(model: &Dimensions, layer: usize) -> Result<Attention> {
    let rope = rope::Keys::of_layer(model.config, None)?.part_of_head(model.positions, model.heads.size)?;
    let mut attention = model.attention_with(layer, None, model.heads, rope);
    let Linear { name, shape: [queries, inputs], bias, .. } = attention.query;
    attention.form.gated = true;
    Ok(Attention {
        query: Linear::new(name, 2 * queries, inputs, bias),
        qk_norm: model.qk_norm(layer, model.heads),
        ..attention
    })
}

fn delta(model: &Dimensions, layer: usize, heads: Heads) -> Delta {
    let name = |name: &str| in_layer(layer, &format!("linear_attn.{name}"));
    let projection = |of: &str, outputs| Linear::new(name(of), outputs, model.hidden, false);
    let (keys, values) = (heads.kv * heads.size, heads.query * heads.size);
    Delta {
        heads,
        qkv: Linear::fused(&name("in_proj_qkv"), [keys, keys, values], model.hidden),
        z: projection("in_proj_z", values),
        gates: ["in_proj_a", "in_proj_b"].map(|of| projection(of, heads.query)),
        taps: name("conv1d.weight"),
        decays: ["A_log", "dt_bias"].map(name),
        norm: Norm { offset: 0.0, ..model.norm(name("norm"), heads.size) },
        out: Linear::new(name("out_proj"), model.hidden, values, false),
    }
}

pub(super) const GGUF: Architecture = Architecture {
    name: "qwen35",
    config: |config| gguf_config(config).map(|()| "qwen3_5_text"),
    names: &[
        ("linear_attn.in_proj_qkv", "attn_qkv"),
        ("linear_attn.in_proj_z", "attn_gate"),
        ("linear_attn.in_proj_a", "ssm_alpha"),
        ("linear_attn.in_proj_b", "ssm_beta"),
        ("linear_attn.conv1d", "ssm_conv1d"),
        ("linear_attn.A_log", "ssm_a"),
        ("linear_attn.dt_bias", "ssm_dt.bias"),
        ("linear_attn.norm", "ssm_norm"),
        ("linear_attn.out_proj", "ssm_out"),
        ("post_attention_layernorm", "post_attention_norm"),
        ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
        ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
        ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
        ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
        ("mtp.fc", "nextn.eh_proj"),
        ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
        ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
        ("mtp.norm", "nextn.shared_head_norm"),
    ],
    layout: gguf_layout,
};

pub(super) const MOE_GGUF: Architecture = Architecture {
    name: "qwen35moe",
    config: |config| {
        config.experts(["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
        config.require(&[("shared_expert_intermediate_size", "expert_shared_feed_forward_length")])?;
        gguf_config(config).map(|()| "qwen3_5_moe_text")
    },
    ..GGUF
};

fn gguf_config(config: &mut Config) -> Result<()> {
    config.copy("full_attention_interval", "full_attention_interval");
    if config.get("attention.recurrent_layers").is_some() {
        config.layer_types("attention.recurrent_layers", "linear_attention")?;
    }
    config.require(&[
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_value_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
    ])
}

/// Value heads are stored so that they take the key heads in turn. Here those that share one are neighbours.
fn gguf_layout(spec: &Spec, layout: &mut Layout) {
    for Delta { heads, qkv, z, gates: [a, b], taps, decays, out, .. } in spec.deltas() {
        let order = |start, run| Transposed { start, outer: heads.kv, inner: heads.query / heads.kv, run };
        let (first_value, size) = (qkv[2].rows.start, heads.size);
        layout.rows.extend([
            (qkv[2].name.clone(), order(first_value, size)),
            (taps.clone(), order(first_value * DELTA_TAPS, size * DELTA_TAPS)),
            (z.name.clone(), order(0, size)),
        ]);
        layout.rows.extend([&a.name, &b.name, &decays[0], &decays[1]].map(|name| (name.clone(), order(0, 1))));
        layout.columns.insert(out.name.clone(), order(0, size));
        layout.negated_exponentials.push(decays[0].clone());
        layout.joined.push((vec![qkv[0].clone(), z.clone()], "attn_qkv_gate"));
        layout.joined.push((vec![b.clone(), a.clone()], "ssm_beta_alpha"));
    }
}
