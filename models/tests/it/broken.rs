//! A damaged or unsupported folder is refused with the file, the tensor or the value at fault.

use serde_json::json;
use warpline_models::{Checkpoint, NoProgress, Quantize, Shard};

use crate::support::*;

const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 269060552\n";

#[test]
fn damaged_files_are_named() {
    let weights = std::fs::read(fixture("tiny/llama/model.safetensors")).unwrap();
    for (file, contents, cause) in [
        ("model.safetensors", LFS_POINTER.as_bytes(), "Git LFS pointer"),
        ("model.safetensors", b"", "empty"),
        ("model.safetensors", &weights[..5], "cut short"),
        ("model.safetensors", &weights[..100], "cut short"),
        ("model.safetensors", &weights[..weights.len() - 1], "cut short"),
        ("model.safetensors", b"<html>Not found</html>", "not a valid safetensors"),
        ("config.json", b"{\"a\": 1,}", "line 1"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b"\xff\xfe{\0}\0", "UTF-8"),
        ("generation_config.json", b"{\"eos_token_id\": \"two\"}", "two"),
        ("tokenizer.json", LFS_POINTER.as_bytes(), "Git LFS pointer"),
        ("tokenizer.json", b"{\"decoder\": {\"type\": ", "not a valid tokenizer"),
        ("tokenizer.json", b"{}", "not a valid tokenizer"),
        ("tokenizer_config.json", b"{", "JSON"),
        ("tokenizer_config.json", b"{\"chat_template\": \"{% if %}\"}", "does not parse"),
        ("chat_template.jinja", b"\n", "empty"),
        ("chat_template.jinja", b"{% for x in y %}", "does not parse"),
    ] {
        Folder::of("llama").write(file, contents).assert_refused(&[file, cause]);
    }
}

#[test]
fn infinity_and_nan_are_passed_over_or_refused_by_their_key() {
    let config = std::fs::read_to_string(fixture("tiny/llama/config.json")).unwrap();
    let with = |members: &str| Folder::of("llama").write("config.json", config.replace('}', &format!(",{members}}}")));
    let unused = with(r#""limit": [0.0, Infinity, -Infinity], "é \" \\": {"loss":NaN}, "low": -1"#);
    assert!(unused.logprobs(1, Quantize::default()) == Folder::of("llama").logprobs(1, Quantize::default()));
    for (members, says) in [
        (r#""rope_theta": Infinity"#, "`rope_theta` is Infinity;"),
        (r#""rope_theta": {"__float__": "Infinity"}"#, "`rope_theta` is Infinity;"),
        (r#""rms_norm_eps": NaN"#, "`rms_norm_eps` is NaN;"),
        (r#""rope_scaling": NaN"#, "`rope_scaling` is NaN;"),
        (r#""rope_scaling": {"type": "linear", "factor": -Infinity}"#, "`rope_scaling.factor` is -Infinity;"),
        (r#""hidden_act": "\" NaN Infinity""#, r#"`hidden_act` is "\" NaN Infinity";"#),
        (r#""loss": NaNa"#, "not a valid JSON"),
    ] {
        with(members).assert_refused(&["config.json", says]);
    }
}

#[test]
fn shards_that_hold_only_towers_may_be_absent() {
    let with = |tensors: &[&str]| {
        Folder::of("llama3").edit("model.safetensors.index.json", |index| {
            tensors.iter().for_each(|tensor| index["weight_map"][tensor] = "absent.safetensors".into());
        })
    };
    let towers = ["vision_tower.encoder.layers.0.self_attn.q_proj.weight", "model.audio_tower.output_proj.weight"];
    assert!(with(&towers).error(1) < TOLERANCE_NATS);
    with(&[towers[0], "model.language_model.norm.weight"]).assert_refused(&["absent.safetensors", "missing"]);
}

#[test]
fn a_tokenizer_must_define_the_tokens_that_it_adds() {
    let folder =
        Folder::of("mistral").edit("tokenizer.json", |file| file["post_processor"]["special_tokens"] = json!({}));
    folder.assert_refused(&["tokenizer.json", "post_processor", "<s>"]);
}

#[test]
fn missing_files_are_named() {
    for file in ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors", "model.safetensors.index.json"] {
        Folder::of("llama3").remove(file).assert_refused(&[file]);
    }
    let pickled = Folder::of("llama").remove("model.safetensors").write("pytorch_model.bin", "");
    pickled.assert_refused(&["model.safetensors", "pytorch_model.bin"]);
    let linked = Folder::of("llama").remove("model.safetensors");
    std::os::unix::fs::symlink("../blobs/0", linked.path("model.safetensors")).unwrap();
    linked.assert_refused(&["model.safetensors", "a link to a file that is not there"]);
}

#[test]
fn an_index_cannot_point_out_of_the_folder() {
    for path in ["../model.safetensors", "/model.safetensors"] {
        let folder =
            Folder::of("llama3").edit("model.safetensors.index.json", |index| index["weight_map"]["x"] = path.into());
        folder.assert_refused(&["index.json", path, "inside"]);
    }
}

#[test]
fn missing_and_misshapen_tensors_are_named() {
    for name in ["model.layers.1.self_attn.k_proj.bias", "model.layers.0.mlp.up_proj.weight", "model.norm.weight"] {
        Folder::of("qwen2").tensors(|all| drop(all.remove(name))).assert_refused(&[name, "missing"]);
    }
    for name in ["qwen2", "awq"] {
        Folder::of(name).config(json!({"tie_word_embeddings": false})).assert_refused(&["lm_head.weight", "missing"]);
    }
    let wider = Folder::of("llama").config(json!({"intermediate_size": 512}));
    wider.assert_refused(&["model.layers.0.mlp.gate_proj.weight", "[256, 128]", "[512, 128]"]);
}

#[test]
fn a_bad_config_shows_the_value_at_fault() {
    for (change, words) in [
        (json!({"num_attention_heads": 0}), "`num_attention_heads` is 0"),
        (json!({"num_key_value_heads": 3}), "`num_key_value_heads` is 3"),
        (json!({"hidden_size": "128"}), "`hidden_size` is \"128\""),
        (json!({"vocab_size": null}), "`vocab_size` is null"),
        (json!({"num_hidden_layers": 1e18}), "`num_hidden_layers`"),
        (json!({"head_dim": 63}), "`head_dim` is 63"),
        (json!({"rms_norm_eps": -1}), "`rms_norm_eps` is -1"),
        (json!({"model_type": "gemma2"}), "gemma2"),
        (json!({"model_type": "gemma3"}), "`text_config` is missing"),
        (json!({"architectures": ["Qwen2ForSequenceClassification"]}), "Qwen2ForSequenceClassification"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` is 0.5"),
        (json!({"rope_scaling": {"type": "dynamic"}}), "`rope_scaling.type` is \"dynamic\""),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "`rope_scaling.low_freq_factor` is missing"),
        (json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_attention"),
        (json!({"rope_scaling": {"type": null}}), "`rope_scaling.rope_type` is missing"),
        (json!({"layer_types": ["full_attention"]}), "2 entries"),
    ] {
        Folder::of("qwen2").config(change).assert_refused(&["config.json", words]);
    }
}

#[test]
fn files_saved_on_windows_load() {
    let mut folder = Folder::of("qwen3");
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        let text = std::fs::read_to_string(folder.path(file)).unwrap();
        folder = folder.write(file, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    folder.load(Shard::WHOLE, Quantize::default()).unwrap();
    assert_eq!(folder.tokenizer().template_source(), Folder::of("qwen3").tokenizer().template_source());
}

#[test]
fn a_name_that_is_no_folder_and_no_hub_id_says_what_a_model_is() {
    for model in ["", "llama", "./no/such", "/no/such", "a/b/c", "a/b@", "a/b@../x", "~/model"] {
        assert_says(Checkpoint::open(model, &NoProgress), &["no folder", "org/name"]);
    }
    assert_says(Checkpoint::open(fixture("prose.jsonl").to_str().unwrap(), &NoProgress), &["is a file", "folder"]);
}
