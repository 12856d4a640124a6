//! NVFP4 as ModelOpt and compressed-tensors write it, alone and beside other formats.

use serde_json::json;
use warpline_models::{Quantize, Shard};

use crate::support::*;

pub const NVFP4: [&str; 3] =
    ["../blocks/nvfp4-modelopt", "../blocks/nvfp4-modelopt-mixed", "../blocks/nvfp4-compressed"];
const UP: &str = "model.layers.0.mlp.up_proj";

#[test]
fn both_layouts_score_as_their_libraries_dequantized_weights_do_on_any_number_of_ranks() {
    for (name, ranks) in NVFP4.into_iter().flat_map(|name| [1, 2, 4].map(|ranks| (name, ranks))) {
        let error = Folder::of(name).error(ranks);
        println!("{name} on {ranks} ranks: {error}");
        assert!(error < TOLERANCE_NATS, "{name} on {ranks} ranks: {error}");
    }
}

#[test]
fn either_of_model_opt_s_two_descriptions_is_enough() {
    for name in &NVFP4[..2] {
        let scores = |folder: Folder| folder.logprobs(1, Quantize::default());
        let older = Folder::of(name).config(json!({"quantization_config": null}));
        assert_eq!(older.open().unwrap().quant_method(), Some("nvfp4"));
        assert!(scores(older) == scores(Folder::of(name).remove("hf_quant_config.json")), "{name}");
    }
}

#[test]
fn each_matrix_of_a_stack_keeps_its_own_global_scale() {
    for (from, to) in [("self_attn.q_proj", "self_attn.k_proj"), ("mlp.gate_proj", "mlp.up_proj")] {
        let folder = Folder::of(NVFP4[2]).tensors(|tensors| {
            let [from, to] = [from, to].map(|name| format!("model.layers.0.{name}.weight_global_scale"));
            tensors.get_mut(&to).unwrap().bytes = tensors[&from].bytes.clone();
        });
        assert!(folder.error(1) > 1.5 * TOLERANCE_NATS, "{to}");
    }
}

#[test]
fn each_layer_counts_with_the_bits_of_its_own_format() {
    let (attention, mlp) = (64 * (256 + 128 + 128 + 256), 64 * 160);
    let expected = (attention + 5 * mlp) * 9 / 16 + attention + 2 * (mlp + 2 * 384 * 64);
    assert_eq!(Folder::of(NVFP4[2]).open().unwrap().weight_bytes(Shard::WHOLE, Quantize::default()), expected);
}

#[test]
fn other_algorithms_and_damaged_scales_are_refused_by_name() {
    let configured = |name, changes| Folder::of(name).config(json!({"quantization_config": changes}));
    configured(NVFP4[0], json!({"quant_algo": "NVFP4_AWQ"})).assert_refused(&["quant_algo", "NVFP4_AWQ"]);
    configured(NVFP4[0], json!({"group_size": 32})).assert_refused(&["group_size", "32"]);
    configured(NVFP4[1], json!({"quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}}))
        .assert_refused(&["lm_head", "W4A8_AWQ"]);
    configured(NVFP4[2], json!({"config_groups": {"group_0": {"weights": {"group_size": 32}}}}))
        .assert_refused(&["group_size"]);

    for (name, end, byte, word) in [
        (NVFP4[0], "weight_scale", 0x7f, "NaN"),
        (NVFP4[0], "weight_scale_2", 0xff, "NaN"),
        (NVFP4[2], "weight_global_scale", 0, "holds 0"),
    ] {
        let tensor = format!("{UP}.{end}");
        Folder::of(name)
            .tensors(|tensors| tensors.get_mut(&tensor).unwrap().bytes.fill(byte))
            .assert_refused(&[&tensor, word]);
        Folder::of(name).tensors(|tensors| drop(tensors.remove(&tensor))).assert_refused(&[&tensor, "missing"]);
    }
    let smoothed = Folder::of(NVFP4[0]).tensors(|tensors| {
        let scale = tensors.remove(&format!("{UP}.input_scale")).unwrap();
        tensors.insert(format!("{UP}.pre_quant_scale"), scale);
    });
    smoothed.assert_refused(&["pre_quant_scale", "not supported"]);
}
