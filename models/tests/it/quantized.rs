//! `--quant`, and published schemes beyond what the golden files cover.

use safetensors::Dtype;
use serde_json::{Value, json};
use warpline_models::{Checkpoint, NoProgress, Quantize, Scheme, Shard};

use crate::support::*;

fn quantize(scheme: Scheme, group_size: Option<usize>) -> Quantize {
    Quantize { scheme: Some(scheme), group_size }
}

#[test]
fn ranks_round_weights_as_one_rank_does() {
    let folder = Folder::of("llama");
    let plain = folder.logprobs(1, Quantize::default());
    for scheme in [Scheme::Int8, Scheme::Fp8, Scheme::Int4] {
        let [whole, split] = [1, 4].map(|ranks| folder.logprobs(ranks, quantize(scheme, None)));
        let (rounding, splitting) = (mean_difference(&plain, &whole), mean_difference(&whole, &split));
        assert!(splitting < rounding / 2.0 && rounding < 1.0, "{scheme}: {splitting} against {rounding}");
    }
}

#[test]
fn fp8_in_blocks_leaves_weights_that_lie_on_its_grid_as_they_are() {
    // Every block gets its own power of two, and reaches e4m3's largest value; no row but the first of a block does.
    let on_grid = |tensors: &mut std::collections::BTreeMap<String, Tensor>| {
        for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.ends_with("_proj.weight")) {
            let width = tensor.shape[1];
            for (index, value) in tensor.bytes.as_chunks_mut().0.iter_mut().enumerate() {
                let (row, column) = (index / width, index % width);
                let code = if row % 128 + column % 128 == 0 { 448.0 } else { f32::from(value[0] % 13) * 16.0 - 96.0 };
                let weight = code / (1024 << ((row / 128 + column / 128) % 2)) as f32;
                *value = [weight.to_le_bytes()[2], weight.to_le_bytes()[3]];
            }
        }
    };
    let folder = Folder::of("llama").tensors(on_grid);
    let plain = folder.logprobs(1, Quantize::default());
    let [blocks, rows] =
        [Some(128), None].map(|size| mean_difference(&plain, &folder.logprobs(1, quantize(Scheme::Fp8, size))));
    assert!(blocks < 1e-3 && rows > 0.01, "{blocks} against {rows}");
}

#[test]
fn options_that_cannot_apply_are_refused() {
    let load = |name, quantize| Folder::of(name).load(Shard::WHOLE, quantize);
    assert_says(load("awq", quantize(Scheme::Int8, None)), &["--quant int8", "awq"]);
    assert_says(load("llama", quantize(Scheme::Fp8, Some(64))), &["--group-size", "int4"]);
    for size in [0, 16, 48, 256] {
        assert_says(load("llama", quantize(Scheme::Int4, Some(size))), &["--group-size", "32, 64, 128"]);
    }
}

#[test]
fn a_70b_model_in_int4_is_expected_to_fit_one_card() {
    let checkpoint = Checkpoint::open("random:llama-3.1-70b", &NoProgress).unwrap();
    let gigabytes = checkpoint.weight_bytes(Shard::WHOLE, quantize(Scheme::Int4, None)) as f64 / 1e9;
    assert!((40.0..41.0).contains(&gigabytes), "{gigabytes}");
}

/// The GPTQ fixture with other `settings`, and with `word` for every eight zero points.
fn gptq_with_zeros(word: u32, settings: Value) -> Folder {
    Folder::of("gptq").config(json!({"quantization_config": settings})).tensors(|tensors| {
        for (_, zeros) in tensors.iter_mut().filter(|(name, _)| name.ends_with("qzeros")) {
            zeros.bytes = word.to_le_bytes().repeat(zeros.bytes.len() / 4);
        }
    })
}

#[test]
fn gptq_zero_points_mean_what_they_do_to_the_library_that_wrote_them() {
    let score = |word, settings| gptq_with_zeros(word, settings).logprobs(1, Quantize::default());
    let by = |quantizer: Value| json!({"meta": {"quantizer": quantizer}});
    for (stored, settings, meant) in [
        (0xf7e0_ff3f, by(json!(["gptqmodel:7.7.0"])), 0x08f2_1050),
        (0xf7de_ef3f, by(json!(["optimum:1.24.0", "gptqmodel:1.7.4-dev"])), 0x08f0_0050),
        (0x7777_773f, by(json!("GPTQModel:0.9.0")), 0x8888_8850),
        (0xf7e0_ff3f, json!({}), 0x08f1_0040),
        (0x7777_773f, by(json!(["autogptq:0.8.0"])), 0x8888_8840),
        (0xf7e0_7734, by(json!(["gptqmodel:7.10.0"])), 0x08f1_8845),
        (0x7777_773f, json!({"format": "gptq_v2", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}), 0x7777_773f),
    ] {
        let expected = score(meant, json!({"checkpoint_format": "gptq_v2"}));
        assert!(score(stored, settings.clone()) == expected, "{stored:#x} under {settings}");
    }
    gptq_with_zeros(0x7777_773f, by(json!(["gptqmodel:7.10.0"]))).assert_refused(&["qzeros", "GPTQModel", "gptq_v2"]);
}

#[test]
fn optional_tensors_may_be_absent_or_blank() {
    let score = |folder: Folder| folder.logprobs(1, Quantize::default());
    let bare =
        Folder::of("gptq-v2").tensors(|all| all.retain(|name, _| !name.ends_with("g_idx") && !name.ends_with("bias")));
    assert!(score(bare) == score(Folder::of("gptq-v2")));

    let blank = Tensor { dtype: Dtype::I32, shape: vec![256], bytes: vec![0xff; 1024] };
    let name = "model.layers.1.mlp.down_proj.weight_g_idx".to_owned();
    assert!(score(Folder::of("w4a16").tensors(|all| drop(all.insert(name, blank)))) == score(Folder::of("w4a16")));
}

#[test]
fn symmetric_and_asymmetric_groups_may_share_a_checkpoint() {
    for (name, symmetric) in [("w4a16", false), ("w4a16-asym", true)] {
        let other = json!({"weights": {"type": "int", "num_bits": 4, "strategy": "channel", "symmetric": symmetric}});
        let mixed = Folder::of(name).config(json!({"quantization_config": {"config_groups": {"group_1": other}}}));
        assert!(mixed.error(1) < TOLERANCE_NATS, "{name}");
    }
}

#[test]
fn a_quantized_head_is_used_even_if_the_config_ties_it() {
    let with_head = |tied: bool| {
        Folder::of("w4a16").config(json!({"tie_word_embeddings": tied})).tensors(|all| {
            for end in ["weight_packed", "weight_scale"] {
                let Tensor { dtype, shape, bytes } = &all[&format!("model.layers.0.mlp.gate_proj.{end}")];
                let bytes = bytes.iter().copied().cycle().take(bytes.len() / shape[0] * 384).collect();
                let head = Tensor { dtype: *dtype, shape: vec![384, shape[1]], bytes };
                all.insert(format!("lm_head.{end}"), head);
            }
        })
    };
    let describe = |folder: Folder| {
        let (model, plain) = (folder.open().unwrap(), Quantize::default());
        (model.has_plain_head(), model.weight_bytes(Shard::WHOLE, plain), folder.logprobs(1, plain))
    };
    assert!(describe(with_head(true)) == describe(with_head(false)));
}

#[test]
fn schemes_for_attention_or_the_cache_alone_leave_the_weights_as_they_are() {
    let fp8 = json!({"type": "float", "num_bits": 8, "strategy": "tensor"});
    let attention =
        json!({"targets": ["LlamaAttention"], "weights": null, "input_activations": fp8, "format": "dense"});
    let beside = json!({"config_groups": {"attention": attention}});
    let alone = json!({"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": fp8});
    for (name, change, method) in [("fp8-channel", beside, Some("compressed-tensors")), ("llama", alone, None)] {
        let folder = Folder::of(name).config(json!({"quantization_config": change}));
        assert_eq!(folder.open().unwrap().quant_method(), method);
        assert!(folder.error(1) < TOLERANCE_NATS, "{name}");
    }
}

#[test]
fn mxfp4_scales_go_as_high_as_gpt_oss_20b_s() {
    const SCALES: &str = "model.layers.0.mlp.experts.down_proj_scales";
    let with = |exponent| Folder::of("gpt-oss").tensors(|all| all.get_mut(SCALES).unwrap().bytes[0] = exponent);
    with(136).load(Shard::WHOLE, Quantize::default()).unwrap();
    with(137).assert_refused(&[SCALES, "2^10", "up to 2^9"]);
}

#[test]
fn other_schemes_are_refused_by_name() {
    let weights = |weights| json!({"config_groups": {"group_0": {"weights": weights}}});
    for (name, change, words) in [
        ("awq", json!({"quant_method": "bitsandbytes"}), ["quant_method", "bitsandbytes"]),
        ("awq", json!({"version": "gemv"}), ["version", "gemv"]),
        ("awq", json!({"zero_point": false}), ["zero_point", "false"]),
        ("gptq", json!({"bits": 8}), ["bits", "8"]),
        ("gptq", json!({"checkpoint_format": "marlin"}), ["checkpoint_format", "marlin"]),
        ("gptq", json!({"dynamic": {"+:.*mlp": {"bits": 2}}}), ["mlp.bits", "2"]),
        ("gptq", json!({"group_size": 0}), ["group_size", "0"]),
        ("fp8-block", json!({"fmt": "e5m2"}), ["fmt", "e5m2"]),
        ("w4a16", json!({"format": "mxfp4-pack-quantized"}), ["format", "mxfp4"]),
        ("w4a16", json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), ["sparsity_config", "sparse-24"]),
        ("w4a16", json!({"transform_config": {"config_groups": {}}}), ["transform_config", "rotated"]),
        ("w4a16", weights(json!({"num_bits": 8})), ["num_bits", "8"]),
        ("fp8-channel", weights(json!({"strategy": "token"})), ["strategy", "token"]),
    ] {
        Folder::of(name).config(json!({"quantization_config": change})).assert_refused(&[
            "config.json",
            words[0],
            words[1],
        ]);
    }
}

#[test]
fn tensors_that_contradict_the_scheme_are_named() {
    const LAYER: &str = "model.layers.1.mlp.down_proj";
    for (name, lost) in
        [("awq", "qzeros"), ("gptq", "g_idx"), ("w4a16-asym", "weight_zero_point"), ("fp8-tensor", "weight_scale")]
    {
        let lost = format!("{LAYER}.{lost}");
        Folder::of(name).tensors(|all| drop(all.remove(&lost))).assert_refused(&[&lost, "missing"]);
    }
    let order = format!("{LAYER}.g_idx");
    Folder::of("gptq").tensors(|all| all.get_mut(&order).unwrap().bytes[0] = 99).assert_refused(&[&order, "group 99"]);
    let scale = format!("{LAYER}.weight_scale");
    Folder::of("fp8-tensor")
        .tensors(|all| all.get_mut(&scale).unwrap().bytes.fill(0xff))
        .assert_refused(&[&scale, "NaN"]);

    let regrouped = Folder::of("awq").config(json!({"quantization_config": {"group_size": 64}}));
    regrouped.assert_refused(&["q_proj.scales", "[1, 256]", "[2, 256]"]);
    let undeclared = Folder::of("fp8-tensor").config(json!({"quantization_config": null}));
    undeclared.assert_refused(&["q_proj.weight", "F8_E4M3"]);
}
