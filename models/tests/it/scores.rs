//! Whole models against float32 transformers, and what a config means.

use std::collections::HashSet;

use serde_json::{Value, json};
use warpline_kernels::{Cpu, Heads};
use warpline_models::{Checkpoint, Decoder, Model, NoProgress, Quantize, Shard};

use crate::support::*;

#[test]
fn every_family_and_format_scores_as_transformers_does_on_any_number_of_ranks() {
    for name in PLAIN.into_iter().chain(QUANTIZED).chain(VARIED) {
        let folder = Folder::of(name);
        for ranks in [1, 2, 4] {
            let error = folder.error(ranks);
            println!("{name} on {ranks} ranks: {error}");
            assert!(error < TOLERANCE_NATS, "{name} on {ranks} ranks: {error}");
        }
    }
}

#[test]
fn smollm2_scores_as_transformers_does() {
    let model = Model::open(SMOLLM2, &NoProgress).unwrap();
    let error = golden_error(&model, &json_lines(&fixture("smollm2-135m.jsonl")), 1, Quantize::default());
    println!("{error}");
    assert!(error < TOLERANCE_NATS, "{error}");
}

#[test]
fn the_fixtures_expose_wrong_mathematics() {
    for (name, mistake) in [
        ("llama", json!({"rope_theta": 1e5})),
        ("llama3", json!({"rope_scaling": null})),
        ("llama3", json!({"rope_scaling": {"rope_type": "linear"}})),
        ("llama-bias", json!({"rope_scaling": null})),
        ("llama-bias", json!({"attention_bias": false})),
        ("llama-bias", json!({"mlp_bias": false})),
        ("mistral", json!({"sliding_window": null})),
        ("qwen2", json!({"rope_scaling": {"attention_factor": 1}})),
        ("qwen2", json!({"rope_scaling": {"factor": 1, "attention_factor": 1.1386}})),
        ("qwen2", json!({"max_window_layers": 0})),
        ("qwen2", json!({"use_sliding_window": false})),
        ("awq", json!({"model_type": "llama"})),   // no QKV bias
        ("qwen3", json!({"model_type": "llama"})), // no QK-norm
        ("qwen3", json!({"rope_parameters": null})),
        ("gptq", json!({"quantization_config": {"checkpoint_format": "gptq_v2"}})),
        (
            "w4a16-asym",
            json!({"quantization_config": {"config_groups": {"group_0": {"weights": {"symmetric": true}}}}}),
        ),
    ] {
        let error = Folder::of(name).config(mistake.clone()).error(1);
        println!("{name} with {mistake}: {error}");
        assert!(error > 1.5 * TOLERANCE_NATS, "{name} with {mistake}: {error}");
    }
}

#[test]
fn other_spellings_of_a_config_score_alike() {
    let yarn = json!({"rope_type": "yarn", "rope_theta": 1e6, "factor": null, "original_max_position_embeddings": 512});
    let by_layer_type = json!({"full_attention": yarn, "sliding_attention": yarn});
    for (name, spelling) in [
        ("llama", json!({"rope_theta": null, "rope_scaling": {}, "sliding_window": 4, "torch_dtype": "float32"})),
        ("llama", json!({"model_type": null, "hidden_size": 128.0, "tie_word_embeddings": true})),
        ("llama-bias", json!({"rope_scaling": null, "rope_parameters": {"rope_type": "linear", "factor": 4.0}})),
        ("mistral", json!({"layer_types": ["sliding_attention", "sliding_attention"], "attention_bias": true})),
        ("qwen2", json!({"max_window_layers": 9, "layer_types": ["full_attention", "sliding_attention"]})),
        ("qwen2", json!({"rope_theta": 5, "rope_scaling": null, "rope_parameters": by_layer_type})),
        ("qwen3", json!({"rope_theta": 10_000, "sliding_window": 4, "max_window_layers": 0})),
        ("awq", json!({"quantization_config": {"version": "GEMM", "modules_to_not_convert": null}})),
    ] {
        let score = |folder: Folder| folder.logprobs(1, Quantize::default());
        assert!(score(Folder::of(name)) == score(Folder::of(name).config(spelling.clone())), "{name} with {spelling}");
    }
}

#[test]
fn tied_weights_may_go_by_either_name_or_both() {
    let expected = Folder::of("qwen3").logprobs(1, Quantize::default());
    for keep_the_table in [true, false] {
        let folder = Folder::of("qwen3").tensors(|tensors| {
            let table = &tensors["model.embed_tokens.weight"];
            let copy = Tensor { dtype: table.dtype, shape: table.shape.clone(), bytes: table.bytes.clone() };
            tensors.insert("lm_head.weight".into(), copy);
            tensors.retain(|name, _| keep_the_table || name != "model.embed_tokens.weight");
        });
        assert!(folder.logprobs(1, Quantize::default()) == expected);
    }
}

#[test]
fn only_a_missing_head_size_comes_from_the_hidden_size() {
    let size = |changes| Folder::of("llama").config(changes).checkpoint().unwrap().config().heads.size;
    assert_eq!((size(json!({})), size(json!({"head_dim": null}))), (64, 32));
}

#[test]
fn yarn_stretches_the_context() {
    let folder = Folder::of("qwen2").config(json!({"max_position_embeddings": 512}));
    assert_eq!(folder.checkpoint().unwrap().config().context_tokens, 2048);
}

#[test]
fn stop_tokens_come_from_both_configs() {
    let ids = |config: Value, generation: Option<Value>| {
        let mut folder = Folder::of("llama").config(json!({"eos_token_id": config}));
        if let Some(ids) = generation {
            folder = folder.write("generation_config.json", json!({"eos_token_id": ids}).to_string());
        }
        folder.checkpoint().unwrap().config().eos_token_ids.clone()
    };
    assert_eq!(ids(json!(2), Some(json!([2, 9]))), [2, 9]);
    assert_eq!(ids(json!([7, 3, 100_000]), None), [3, 7]);
    assert_eq!(ids(json!(null), Some(json!(9))), [9]);
    assert!(ids(json!(null), None).is_empty());
}

#[test]
fn an_impossible_split_names_the_heads_and_the_sizes_that_work() {
    let checkpoint = Checkpoint::open("random:qwen2.5-7b", &NoProgress).unwrap();
    assert_eq!(checkpoint.config().split(28).unwrap(), Heads { query: 1, kv: 1, size: 128 });
    for ranks in [0, 3, 7, 8, usize::MAX] {
        assert_says(checkpoint.config().split(ranks), &["28 attention heads", "4 key-value heads", "1, 2, 4, 28"]);
    }
}

#[test]
fn random_shapes_have_the_sizes_of_the_real_models() {
    for (shape, parameters) in [
        ("smollm2-135m", 134.5e6),
        ("qwen3-0.6b", 596e6),
        ("llama-3.2-1b", 1.236e9),
        ("qwen2.5-7b", 7.616e9),
        ("llama-3.1-8b", 8.03e9),
        ("llama-3.1-70b", 70.55e9),
        ("qwen3-4b", 4.022e9),
        ("qwen3-32b", 32.76e9),
        ("qwen3.5-0.8b", 752e6),
        ("qwen3.5-9b", 8.954e9),
        ("qwen3.8-27b", 26.9e9),
        ("qwen3-30b-a3b", 30.53e9),
        ("qwen3.6-35b-a3b", 34.66e9),
        ("gemma-4-26b-a4b", 25.23e9),
        ("ministral-3-8b", 8.49e9),
        ("gemma-4-e4b", 7.463e9),
        ("gemma-4-12b", 11.91e9),
        ("gemma-4-31b", 30.7e9),
    ] {
        let model = Model::open(&format!("random:{shape}"), &NoProgress).unwrap();
        let bytes = model.weight_bytes(Shard::WHOLE, Quantize::default());
        assert!((bytes as f64 / 2.0 / parameters - 1.0).abs() < 1e-3, "{shape}: {bytes}");
    }
    assert_says(Checkpoint::open("random:llama-9", &NoProgress), &["llama-9", "llama-3.1-8b", "config.json"]);
}

#[test]
fn random_weights_give_finite_varied_logits_at_any_depth() {
    let tokens: Vec<u32> = (0..49).map(|position| position * 7).collect();
    for (layers, tied) in [(1, true), (80, true), (80, false)] {
        let folder = Folder::of("qwen2").config(json!({"num_hidden_layers": layers, "tie_word_embeddings": tied}));
        let model = Model::open(&format!("random:{}", folder.path("config.json").display()), &NoProgress).unwrap();
        let [whole, split] = [1, 2].map(|ranks| score(&model, &[&tokens], ranks, Quantize::default()));
        let logprobs =
            |picks: &[warpline_kernels::Picked]| picks.iter().map(|p| p.logprob.unwrap()).collect::<Vec<_>>();
        assert!(logprobs(&whole).iter().all(|logprob| (-25.0..0.0).contains(logprob)));
        let distinct: HashSet<_> = whole.iter().map(|picked| picked.token.unwrap()).collect();
        assert!(distinct.len() > 24, "{layers} layers: {} distinct picks", distinct.len());
        let difference = mean_difference(&logprobs(&whole), &logprobs(&split));
        assert!(difference < TOLERANCE_NATS, "{layers} layers: {difference}");
    }
}

#[test]
fn a_step_reads_the_head_but_not_the_embedding_table() {
    let checkpoint = Folder::of("llama").checkpoint().unwrap();
    let decoder = Decoder::load(&mut Cpu::new(1), &checkpoint, Shard::WHOLE, Quantize::default(), &NoProgress).unwrap();
    let table_bytes = 2 * checkpoint.config().vocabulary * checkpoint.config().hidden;
    assert_eq!(decoder.step_bytes(), checkpoint.weight_bytes(Shard::WHOLE, Quantize::default()) - table_bytes);
}

#[test]
fn identity_follows_the_contents_and_not_the_place() {
    let identity = |folder: Folder| folder.open().unwrap().identity();
    let original = identity(Folder::of("llama"));
    assert_eq!(identity(Folder::of("llama").config(json!({"transformers_version": "9"}))), original);
    assert_ne!(identity(Folder::of("llama").config(json!({"rope_theta": 20_000}))), original);
    let tuned = Folder::of("llama").tensors(|tensors| tensors.get_mut("lm_head.weight").unwrap().bytes.rotate_left(2));
    assert_ne!(identity(tuned), original);
}

#[cfg(target_os = "linux")]
#[test]
fn loading_leaves_next_to_nothing_of_the_file_in_memory() {
    let folder = Folder::of("llama").config(json!({"vocab_size": 1 << 16})).tensors(|tensors| {
        for name in ["model.embed_tokens.weight", "lm_head.weight"] {
            let table = tensors.get_mut(name).unwrap();
            (table.shape, table.bytes) = (vec![1 << 16, 128], vec![0; 16 << 20]);
        }
    });
    let checkpoint = folder.checkpoint().unwrap();
    Decoder::load(&mut Cpu::new(1), &checkpoint, Shard::WHOLE, Quantize::default(), &NoProgress).unwrap();
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let (_, mapping) = maps.split_once(folder.path("model.safetensors").to_str().unwrap()).unwrap();
    let resident_kib: usize =
        mapping.split_whitespace().skip_while(|&word| word != "Rss:").nth(1).unwrap().parse().unwrap();
    assert!(resident_kib < 8 << 10, "{resident_kib} KiB of 33 MiB");
}
