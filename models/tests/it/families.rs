//! What sets each family apart: that it counts, how it may be spelled, and what is refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use warpline_kernels::{Batch, Cpu};
use warpline_models::{Quantize, Scheme, Shard};

use crate::support::*;

/// The edits that take one feature out of a checkpoint. Keys of the config are JSON pointers.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Removal {
    set: BTreeMap<String, Value>,
    remove: Vec<String>,
    /// The value to fill each of these tensors with.
    fill: BTreeMap<String, f32>,
}

impl Removal {
    fn of(self, folder: Folder) -> Folder {
        let changes = self.set.into_iter().map(|(pointer, value)| (pointer, Some(value)));
        let folder = folder.edit("config.json", |config| {
            for (pointer, value) in changes.chain(self.remove.into_iter().map(|pointer| (pointer, None))) {
                let (parent, key) = pointer.rsplit_once('/').unwrap();
                let parent = config.pointer_mut(parent).unwrap().as_object_mut().unwrap();
                match value {
                    Some(value) => parent.insert(key.into(), value),
                    None => parent.remove(key),
                };
            }
        });
        folder.tensors(|tensors| {
            for (name, value) in self.fill {
                // A bf16 is the upper half of an f32.
                let Tensor { dtype, bytes, .. } = tensors.get_mut(&name).unwrap();
                let size = dtype.bitsize() / 8;
                *bytes = value.to_le_bytes()[4 - size..].repeat(bytes.len() / size);
            }
        })
    }
}

fn error_against(folder: &Folder, golden: &str) -> f32 {
    golden_error(&folder.open().unwrap(), &json_lines(&folder.path(golden)), 1, Quantize::default())
}

#[test]
fn leaving_out_any_feature_exceeds_the_tolerance() {
    for (name, suffix) in VARIED.map(|name| (name, "")).into_iter().chain([("phi4", "-short")]) {
        let file = std::fs::read(fixture(&format!("tiny/{name}/without{suffix}.json"))).unwrap();
        for (feature, removal) in serde_json::from_slice::<BTreeMap<String, Removal>>(&file).unwrap() {
            let error = error_against(&removal.of(Folder::of(name)), &format!("golden{suffix}.jsonl"));
            println!("{name}{suffix} without {feature}: {error}");
            assert!(error > 1.5 * TOLERANCE_NATS, "{name}{suffix} without {feature}: {error}");
        }
    }
}

#[test]
fn longrope_takes_its_short_list_within_the_original_length() {
    let error = error_against(&Folder::of("phi4"), "golden-short.jsonl");
    assert!(error < TOLERANCE_NATS, "{error}");
}

#[test]
fn every_quantization_applies_to_every_family_alike_on_any_ranks() {
    for name in ["gemma3", "gemma4", "gemma4-e", "phi3", "qwen3_5", "gpt-oss-bf16", "qwen3_5-moe"] {
        let folder = Folder::of(name);
        let plain = folder.logprobs(1, Quantize::default());
        for (scheme, group_size) in [(Scheme::Int8, None), (Scheme::Fp8, None), (Scheme::Int4, Some(32))] {
            let [whole, split] =
                [1, 2].map(|ranks| folder.logprobs(ranks, Quantize { scheme: Some(scheme), group_size }));
            let (rounding, splitting) = (mean_difference(&plain, &whole), mean_difference(&whole, &split));
            assert!(splitting < rounding / 2.0 && rounding < 1.0, "{name}, {scheme}: {splitting} against {rounding}");
        }
    }
}

#[test]
fn other_spellings_score_alike() {
    let listed =
        json!({"global_head_dim": 64, "per_layer_config": {"02": {"head_dim": 512, "num_key_value_heads": 1}}});
    let by_type =
        json!({"sliding_attention": {"rope_theta": 1e4}, "full_attention": {"rope_type": "linear", "factor": 8}});
    for (name, spelling) in [
        ("gemma4", json!({"text_config": listed})),
        ("gemma4", json!({"text_config": {"model_type": null, "layer_types": null}, "model_type": null})),
        ("gemma3", json!({"text_config": {"rope_scaling": null, "rope_parameters": by_type}})),
        ("phi4", json!({"rope_scaling": {"type": "su"}})),
        ("smollm3", json!({"no_rope_layers": null, "no_rope_layer_interval": 2})),
    ] {
        let score = |folder: Folder| folder.logprobs(1, Quantize::default());
        assert!(score(Folder::of(name)) == score(Folder::of(name).config(spelling.clone())), "{name} with {spelling}");
    }
}

#[test]
fn towers_and_unused_keys_are_never_read() {
    let unused = |name: &str| {
        let is_shared = name.contains("layers.3.") || name.contains("layers.4.");
        !name.contains("language_model")
            || (is_shared && ["k_proj", "v_proj", "k_norm"].iter().any(|part| name.contains(part)))
    };
    let bare = Folder::of("gemma4-e").tensors(|tensors| {
        let before = tensors.len();
        tensors.retain(|name, _| !unused(name));
        assert!(tensors.len() + 6 < before);
    });
    assert!(bare.logprobs(1, Quantize::default()) == Folder::of("gemma4-e").logprobs(1, Quantize::default()));
}

/// This wrapper ties its head unless the checkpoint has one, so a head that is overlooked gives another model.
#[test]
fn the_layers_and_the_head_are_each_found_under_any_wrapper() {
    let expected = Folder::of("ministral3").logprobs(1, Quantize::default());
    for (model, head) in [
        ("language_model.model.", "lm_head"),
        ("model.language_model.", "language_model.lm_head"),
        ("model.language_model.language_model.language_model.", "lm_head"),
        ("", "lm_head"),
    ] {
        let renamed =
            |name: String| name.replace("language_model.model.", model).replace("language_model.lm_head", head);
        let folder = Folder::of("ministral3").tensors(|all| {
            *all = std::mem::take(all).into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect()
        });
        assert!(folder.logprobs(1, Quantize::default()) == expected, "{model} and {head}");
    }
}

#[test]
fn an_mtp_layer_may_lie_beside_a_single_file_if_an_index_lists_both() {
    const LAYER: &str = "model_mtp.safetensors";
    let share = |is_mtp| Folder::of("qwen3_5").tensors(|all| all.retain(|name, _| name.starts_with("mtp.") == is_mtp));
    let with_index = |main: &str| {
        let index = json!({"weight_map": {"model.language_model.norm.weight": main, "mtp.fc.weight": LAYER}});
        let layer = std::fs::read(share(true).path("model.safetensors")).unwrap();
        share(false).write(LAYER, layer).write("model.safetensors.index.json", index.to_string())
    };
    assert!(with_index("model.safetensors").open().unwrap().has_mtp());
    assert!(!with_index("model.safetensors").remove(LAYER).open().unwrap().has_mtp());
    assert!(!with_index("model-00001-of-00001.safetensors").open().unwrap().has_mtp());
}

#[test]
fn a_missing_tensor_is_named_as_the_wrapper_has_it() {
    for (family, name) in
        [("gemma3", "language_model.model.norm.weight"), ("gemma4", "model.language_model.layers.1.layer_scalar")]
    {
        Folder::of(family).tensors(|all| drop(all.remove(name).unwrap())).assert_refused(&[name, "missing"]);
    }
}

#[test]
fn other_mathematics_is_refused_by_name() {
    let text = |change: Value| json!({"text_config": change});
    for (name, change, words) in [
        ("gemma3-text", json!({"attn_logit_softcapping": 50}), "`attn_logit_softcapping` is 50"),
        ("gemma3-text", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("gemma3-text", json!({"hidden_activation": "relu"}), "relu"),
        ("gemma3-text", json!({"architectures": ["Gemma3TextModel"]}), "Gemma3TextModel"),
        ("gemma4", text(json!({"enable_moe_block": true})), "`text_config.num_experts`"),
        ("gemma4", text(json!({"use_bidirectional_attention": "all"})), "\"all\""),
        ("gemma4", text(json!({"num_kv_shared_layers": 1})), "num_kv_shared_layers"),
        (
            "gemma4",
            text(json!({"per_layer_config": {"1": {"sliding_window": 9}}})),
            "per_layer_config.1.sliding_window",
        ),
        ("ministral3", text(json!({"model_type": "mistral4"})), "`text_config.model_type` is \"mistral4\""),
        ("phi4", json!({"rope_scaling": {"long_factor": [1, 2]}}), "a list of 48 positive numbers"),
        ("phi4", json!({"partial_rotary_factor": 2}), "`partial_rotary_factor` is 2"),
        ("qwen3_5-text", json!({"linear_conv_kernel_dim": 3}), "`linear_conv_kernel_dim` is 3"),
        ("qwen3_5-text", json!({"linear_value_head_dim": 64}), "`linear_value_head_dim` is 64"),
        ("qwen3_5-text", json!({"layer_types": null, "full_attention_interval": 9}), "full attention"),
        ("qwen3_5-text", json!({"model_type": "qwen3_next"}), "qwen3_next"),
        ("gpt-oss", json!({"swiglu_alpha": 1}), "`swiglu_alpha` is 1"),
        ("mixtral", json!({"num_experts_per_tok": 7}), "`num_experts_per_tok` is 7"),
        ("smollm3", json!({"no_rope_layers": [1]}), "no_rope_layers"),
    ] {
        Folder::of(name).config(change).assert_refused(&["config.json", words]);
    }
    assert_says(Folder::of("gemma3-text").checkpoint(), &["config.json", "gemma3_text", "`Model`"]);
}

#[test]
fn layers_are_grouped_by_what_they_keep() {
    let groups = |name| {
        let program = load(
            &mut Cpu::new(1),
            &Folder::of(name).open().unwrap(),
            Shard::WHOLE,
            Quantize::default(),
            &Batch::default(),
        );
        let describe =
            |layers: &warpline_models::LayerGroup| (layers.group.window, layers.layers, layers.readers.len());
        program.unwrap().groups().iter().map(describe).collect::<Vec<_>>()
    };
    assert_eq!(groups("gemma4-e"), [(None, 1, 2), (Some(24), 2, 3)]);
    // In a context that the window takes in, layers with the same heads need no other group.
    assert_eq!(groups("gemma3-text"), [(None, 6, 6)]);
}

#[test]
fn a_shared_expert_scores_alike_in_the_stack_and_apart() {
    // Zeros make it as wide as the others.
    let widened = Folder::of("qwen3_5-moe")
        .config(json!({"text_config": {"shared_expert_intermediate_size": 64}}))
        .tensors(|all| {
            for (name, tensor) in all.iter_mut().filter(|(name, _)| name.contains(".shared_expert.")) {
                let axis = usize::from(name.contains("down_proj"));
                let run = tensor.bytes.len() / if axis == 0 { 1 } else { tensor.shape[0] };
                tensor.bytes = tensor.bytes.chunks(run).flat_map(|run| [run, &vec![0; run.len()]].concat()).collect();
                tensor.shape[axis] *= 2;
            }
        });
    let [apart, stacked] = [Folder::of("qwen3_5-moe"), widened].map(|folder| folder.logprobs(1, Quantize::default()));
    assert!(mean_difference(&apart, &stacked) < 1e-3);
}
