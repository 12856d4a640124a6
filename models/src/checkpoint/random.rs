//! `random:SHAPE`: the shapes of well-known models, and seeded weights to fill them.

use std::path::Path;

use serde_json::{Value, json};
use warpline_kernels::Values;

use crate::json::JsonFile;
use crate::loader::Block;
use crate::{Error, Result};

/// The config of a named shape, of a `config.json`, or of the folder that holds one.
pub(super) fn config(shape: &str) -> Result<JsonFile> {
    let shapes = shapes();
    if let Some((_, config)) = shapes.iter().find(|(name, _)| name.eq_ignore_ascii_case(shape)) {
        return JsonFile::parse(Path::new(shape), &config.to_string());
    }
    let path = Path::new(shape);
    let path = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    JsonFile::read(&path)?.ok_or_else(|| {
        let names = shapes.map(|(name, _)| name).join(", ");
        Error::Checkpoint(format!(
            "unknown shape {shape:?}\n  after `random:` give {names}, or the path of a config.json"
        ))
    })
}

fn shapes() -> [(&'static str, Value); 6] {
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
    [
        ("smollm2-135m", shape("llama", [30, 576, 1536, 9, 3, 64, 49_152], plain(8192, 1e5, 1e-5, true))),
        ("qwen3-0.6b", shape("qwen3", [28, 1024, 3072, 16, 8, 128, 151_936], plain(40_960, 1e6, 1e-6, true))),
        ("qwen2.5-7b", shape("qwen2", [28, 3584, 18_944, 28, 4, 128, 152_064], plain(32_768, 1e6, 1e-6, false))),
        ("llama-3.2-1b", shape("llama", [16, 2048, 8192, 32, 8, 64, 128_256], llama3(32.0, true))),
        ("llama-3.1-8b", shape("llama", [32, 4096, 14_336, 32, 8, 128, 128_256], llama3(8.0, false))),
        ("llama-3.1-70b", shape("llama", [80, 8192, 28_672, 64, 8, 128, 128_256], llama3(8.0, false))),
    ]
}

/// Every product reads a normed input or a bounded function of one, so with a deviation of `gain / sqrt(inputs)` its
/// outputs are about `gain` in size, and the stream grows only as the square root of the depth.
pub(crate) fn matrix(block: &Block) -> Values<'static> {
    let gain = match block.name.rsplit('.').next() {
        // Logits spread over a few nats, as a trained model's do.
        Some("embed_tokens" | "lm_head") => 2.0,
        // Attention averages over tokens. At full strength it makes them all alike in a deep model.
        Some("o_proj") => 0.25,
        _ => 1.0,
    };
    let deviation = gain / (block.shape[1] as f32).sqrt();
    Values::Random { seed: seed(&block.name), deviation, first_row: block.rows.start }
}

/// Norm weights or a bias: uniform within 0.125 of `centre`.
pub(crate) fn vector(name: &str, length: usize, centre: f32) -> Vec<f32> {
    let mut state = seed(name);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        centre + f32::from((state >> 56) as i8) / 1024.0
    };
    (0..length).map(|_| next()).collect()
}

/// FNV-1a.
fn seed(name: &str) -> u64 {
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}
