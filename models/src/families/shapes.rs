//! `random:SHAPE`: the configs of well-known models.

use std::path::Path;

use serde_json::{Value, json};

use crate::json::JsonFile;
use crate::{Error, Result};

/// The config of a named shape, of a `config.json`, or of the folder that holds one.
pub(crate) fn config(shape: &str) -> Result<JsonFile> {
    let shapes = shapes();
    if let Some((_, config)) = shapes.iter().find(|(name, _)| name.eq_ignore_ascii_case(shape)) {
        return JsonFile::parse(Path::new(shape), &config.to_string());
    }
    let path = Path::new(shape);
    let path = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    JsonFile::read(&path)?.ok_or_else(|| {
        let names = shapes.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        Error::Checkpoint(format!(
            "unknown shape {shape:?}\n  after `random:` give {names}, or the path of a config.json"
        ))
    })
}

fn shapes() -> Vec<(&'static str, Value)> {
    let shape = |family,
                 [layers, hidden, intermediate, heads, kv_heads, head_size, vocabulary]: [usize; 7],
                 rest: Value| {
        let mut config = json!({
            "model_type": family, "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate,
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size,
            "vocab_size": vocabulary,
        });
        for (key, value) in rest.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        config
    };
    let plain = |positions: usize, base: f64, epsilon: f64, tied: bool| {
        json!({
            "max_position_embeddings": positions, "rope_theta": base, "rms_norm_eps": epsilon,
            "tie_word_embeddings": tied,
        })
    };
    let llama3 = |factor: f64, tied| {
        let mut rest = plain(131_072, 5e5, 1e-5, tied);
        rest["rope_scaling"] = json!({
            "rope_type": "llama3", "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 8192,
        });
        rest
    };
    let gemma4 = |global_kv_heads: usize| {
        json!({
            "attention_k_eq_v": true, "num_global_key_value_heads": global_kv_heads, "final_logit_softcapping": 30,
        })
    };
    let qwen3_5 = |value_heads: usize, tied| {
        let mut rest = plain(262_144, 1e7, 1e-6, tied);
        rest["linear_num_value_heads"] = value_heads.into();
        rest
    };
    let with = |mut rest: Value, more: Value| {
        more.as_object().into_iter().flatten().for_each(|(key, value)| rest[key] = value.clone());
        rest
    };
    let qwen3_moe = with(plain(40_960, 1e6, 1e-6, false), json!({"norm_topk_prob": true}));
    let gpt_oss =
        |experts: usize| json!({"num_local_experts": experts, "quantization_config": {"quant_method": "mxfp4"}});
    let gemma4_moe = json!({
        "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
    });
    let gemma4_e = json!({"num_kv_shared_layers": 18, "final_logit_softcapping": 30});
    vec![
        ("smollm2-135m", shape("llama", [30, 576, 1536, 9, 3, 64, 49_152], plain(8192, 1e5, 1e-5, true))),
        ("qwen3-0.6b", shape("qwen3", [28, 1024, 3072, 16, 8, 128, 151_936], plain(40_960, 1e6, 1e-6, true))),
        ("qwen3-4b", shape("qwen3", [36, 2560, 9728, 32, 8, 128, 151_936], plain(40_960, 1e6, 1e-6, true))),
        ("qwen3-32b", shape("qwen3", [64, 5120, 25_600, 64, 8, 128, 151_936], plain(40_960, 1e6, 1e-6, false))),
        ("qwen3-30b-a3b", shape("qwen3_moe", [48, 2048, 6144, 32, 4, 128, 151_936], qwen3_moe)),
        ("qwen3.5-0.8b", shape("qwen3_5_text", [24, 1024, 3584, 8, 2, 256, 248_320], qwen3_5(16, true))),
        ("qwen3.5-4b", shape("qwen3_5_text", [32, 2560, 9216, 16, 4, 256, 248_320], qwen3_5(32, true))),
        ("qwen3.5-9b", shape("qwen3_5_text", [32, 4096, 12_288, 16, 4, 256, 248_320], qwen3_5(32, false))),
        ("qwen3.6-35b-a3b", shape("qwen3_5_moe_text", [40, 2048, 512, 16, 2, 256, 248_320], qwen3_5(32, false))),
        ("qwen3.8-27b", shape("qwen3_5_text", [64, 5120, 17_408, 24, 4, 256, 248_320], qwen3_5(48, false))),
        ("qwen2.5-7b", shape("qwen2", [28, 3584, 18_944, 28, 4, 128, 152_064], plain(32_768, 1e6, 1e-6, false))),
        ("llama-3.2-1b", shape("llama", [16, 2048, 8192, 32, 8, 64, 128_256], llama3(32.0, true))),
        ("llama-3.1-8b", shape("llama", [32, 4096, 14_336, 32, 8, 128, 128_256], llama3(8.0, false))),
        ("llama-3.1-70b", shape("llama", [80, 8192, 28_672, 64, 8, 128, 128_256], llama3(8.0, false))),
        ("gpt-oss-20b", shape("gpt_oss", [24, 2880, 2880, 64, 8, 64, 201_088], gpt_oss(32))),
        ("gpt-oss-120b", shape("gpt_oss", [36, 2880, 2880, 64, 8, 64, 201_088], gpt_oss(128))),
        ("ministral-3-8b", shape("ministral3", [34, 4096, 14_336, 32, 8, 128, 131_072], json!({}))),
        ("gemma-4-e4b", shape("gemma4_text", [42, 2560, 10_240, 8, 2, 256, 262_144], gemma4_e)),
        ("gemma-4-12b", shape("gemma4_unified_text", [48, 3840, 15_360, 16, 8, 256, 262_144], gemma4(1))),
        (
            "gemma-4-26b-a4b",
            shape("gemma4_unified_text", [30, 2816, 2112, 16, 8, 256, 262_144], with(gemma4(2), gemma4_moe)),
        ),
        ("gemma-4-31b", shape("gemma4_unified_text", [60, 5376, 21_504, 32, 16, 256, 262_144], gemma4(4))),
    ]
}
