//! The `vllm serve` lines of vLLM's recipes and of model cards, each on a tiny checkpoint of its family.

use std::fs;

use serde_json::json;
use tempfile::NamedTempFile;

use super::server::{COMPLETIONS, Server, command};
use crate::support::tiny;

/// A later flag wins. The tiny checkpoints have few heads and a short context.
const SCALED_DOWN: [&str; 4] = ["--tp=1", "--max-model-len=auto", "--host=127.0.0.1", "--port=0"];

const QWEN3_5: &str = "--language-model-only --reasoning-parser qwen3 --enable-prefix-caching";
const MINISTRAL: &str = "--enable-auto-tool-choice --tool-call-parser mistral --reasoning-parser mistral";
const MISTRAL_FORMATS: &str = "--tokenizer_mode mistral --config_format mistral --load_format mistral";

/// A checkpoint, the flags of a line that are taken, and those that must be left out.
const LINES: &[(&str, &str, &str)] = &[
    ("qwen3_5-moe", "--tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3", ""),
    ("qwen3_5-moe", "--tensor-parallel-size 8 --reasoning-parser qwen3 --enable-prefix-caching", ""),
    ("qwen3_5-moe", r#"--reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'"#, ""),
    (
        "../mtp/moe",
        r#"--reasoning-parser qwen3 --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"#,
        "",
    ),
    ("qwen3_5-moe-fp8", QWEN3_5, "-dp 8 --enable-expert-parallel"),
    (
        "qwen3_5-moe-fp8",
        "--reasoning-parser qwen3 --enable-prefix-caching",
        "-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm",
    ),
    ("qwen3_5-moe", "--max-model-len 1010000", r#"--hf-overrides '{"text_config": {"rope_parameters": {}}}'"#),
    (
        "qwen3-moe",
        "--trust-remote-code -tp 4 --disable-log-requests --distributed-executor-backend mp \
         --max-num-batched-tokens 32768 --max-model-len 32768 --no-enable-prefix-caching --gpu-memory-utilization 0.8",
        "--swap-space 32",
    ),
    (
        "qwen3-moe",
        "--tensor-parallel-size 8 --max-model-len 32000 --enable-auto-tool-choice --tool-call-parser qwen3_coder",
        "",
    ),
    (
        "qwen3-moe-fp8",
        "--enable-auto-tool-choice --tool-call-parser qwen3_coder",
        "--enable-expert-parallel --data-parallel-size 8",
    ),
    ("gemma4", "--tensor-parallel-size 2 --max-model-len 32768 --gpu-memory-utilization 0.90", ""),
    ("gemma4-moe", "--max-model-len 32768 --gpu-memory-utilization 0.90", ""),
    (
        "gemma4",
        "--max-model-len 16384 --enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4",
        "",
    ),
    ("gemma4-e", "--limit-mm-per-prompt image=0 audio=0 --async-scheduling", ""),
    (
        "gemma4",
        "--tensor-parallel-size 8 --max-model-len 16384 --host 0.0.0.0 --port 8000",
        "--disable_chunked_mm_input",
    ),
    ("gemma4", "", r#"--mm-processor-kwargs '{"max_soft_tokens": 560}'"#),
    ("gemma4", "--max-model-len 8192", "--limit-mm-per-prompt image=4,audio=1"),
    ("gpt-oss", "--tensor-parallel-size 2 --async-scheduling", ""),
    ("gpt-oss", "--gpu-memory-utilization 0.95 --max-num-batched-tokens 1024", ""),
    (
        "gpt-oss",
        "--tensor_parallel_size 8 --max-model-len 131072 --max-num-batched-tokens 10240 --max-num-seqs 128 \
         --gpu-memory-utilization 0.85 --no-enable-prefix-caching",
        "",
    ),
    ("gpt-oss", "", r#"--compilation-config '{"full_cuda_graph": true}' --block-size 64"#),
    ("gpt-oss", "", "--tool-server demo"),
    ("ministral3", MINISTRAL, MISTRAL_FORMATS),
    ("phi4", "--host 0.0.0.0 --max-model-len 4000", ""),
    ("smollm3", "--enable-auto-tool-choice --tool-call-parser=hermes", ""),
];

/// Starts with the flags that are `taken`. With the `refused` ones too, says to leave out just those.
fn check(checkpoint: &str, taken: &str, refused: &str) {
    let line = || {
        let mut line = command(&tiny(checkpoint));
        line.args(shlex::split(taken).unwrap()).args(SCALED_DOWN);
        line
    };
    Server::spawn(&mut line()).ask(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 2}));
    if refused.is_empty() {
        return;
    }
    let words = shlex::split(refused).unwrap();
    let mut server = Server::launch(line().args(&words));
    assert_eq!(server.wait().code(), Some(2), "{refused}");
    let flags: Vec<_> = words.iter().filter(|word| word.starts_with('-')).map(|flag| flag.replace('_', "-")).collect();
    assert_eq!(server.log().lines().count(), flags.len());
    for (advice, flag) in server.log().lines().zip(flags) {
        assert!(advice.contains(&flag) && advice.contains("leave it out; "), "{flag}");
    }
}

#[test]
fn a_line_serves_as_it_is_or_once_its_advice_is_followed() {
    LINES.iter().for_each(|(checkpoint, taken, refused)| check(checkpoint, taken, refused));
}

#[test]
fn llamas_recipe_serves_with_its_config_file() {
    let (file, flags) =
        (NamedTempFile::new().unwrap(), "--tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240");
    let yaml =
        "kv-cache-dtype: fp8\nasync-scheduling: true\nno-enable-prefix-caching: true\nmax-num-batched-tokens: 8192\n";
    fs::write(&file, yaml).unwrap();
    check("llama3", &format!("--config '{}' {flags}", file.path().display()), "");
}
