//! `--quant`, and published schemes beyond what the golden files cover.

use safetensors::Dtype;
use serde_json::json;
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

#[test]
fn a_gptq_zero_point_of_0_is_stored_as_15() {
    let with_zeros = |byte: u8, layout: &str| {
        let folder = Folder::of("gptq").config(json!({"quantization_config": {"checkpoint_format": layout}}));
        let folder = folder.tensors(|tensors| {
            tensors
                .iter_mut()
                .filter(|(name, _)| name.ends_with("qzeros"))
                .for_each(|(_, zeros)| zeros.bytes.fill(byte));
        });
        folder.logprobs(1, Quantize::default())
    };
    assert!(with_zeros(0xf7, "gptq") == with_zeros(0x08, "gptq_v2"));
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
        ("w4a16", json!({"format": "nvfp4-pack-quantized"}), ["format", "nvfp4"]),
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
