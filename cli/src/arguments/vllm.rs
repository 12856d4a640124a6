//! Every spelling of vLLM's that is tolerated, and what to say of those that cannot be. None is in `--help`.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Command;

use super::flag::{Flag, MODEL, Value, own};

/// Other names of flags that take a value.
const RENAMED: &[(&str, &str)] = &[("-tp", "--tp"), ("-q", "--quant"), ("--quantization", "--quant")];

/// Switches, each with one of ours and whether it turns that on.
const SWITCHES: &[(&str, &str, bool)] = &[
    ("--enforce-eager", "--no-graphs", true),
    ("--no-enforce-eager", "--no-graphs", false),
    ("--enable-prefix-caching", "--no-prefix-cache", false),
    ("--no-enable-prefix-caching", "--no-prefix-cache", true),
];

/// Switches that ask for what happens anyway. A checkpoint's code is never run, and prompts are never logged.
const ANYWAY: &str = "--trust-remote-code --no-trust-remote-code --enable-auto-tool-choice --enable-chunked-prefill \
    --async-scheduling --language-model-only --enable-reasoning --enable-prompt-tokens-details \
    --enable-tokenizer-info-endpoint --enable-request-id-headers --disable-log-requests --no-enable-log-requests \
    --disable-log-stats --disable-fastapi-docs --no-enable-expert-parallel --no-enable-lora";

const SPECULATIVE_CONFIG: &str = "--speculative-config -sc";

const HF_FILES: &str = "the repository's files for transformers are read: config.json, tokenizer.json and safetensors";
const ONE_COPY: &str = "start a server for each copy of the model, behind a router, or split one copy with --tp";
const BY_TP: &str = "--tp splits a model, experts too";
const NO_OFFLOAD: &str = "nothing is kept in the host's memory; --quant and --kv-cache-dtype fp8 make room";
const TEXT_ONLY: &str = "only the text model runs";

/// Flags, the values with which they ask for what happens anyway, and why no other is taken.
const ANYWAY_WITH: &[(&str, &str, &str)] = &[
    ("--dtype", "auto bfloat16", "activations are bfloat16, whatever the checkpoint holds"),
    ("--tokenizer-mode --config-format --load-format", "auto hf safetensors", HF_FILES),
    ("--data-parallel-size -dp --api-server-count", "1", ONE_COPY),
    ("--pipeline-parallel-size -pp", "1", BY_TP),
    ("--distributed-executor-backend", "mp uni", "ranks on other machines join with --listen and `warpline worker`"),
    ("--swap-space --cpu-offload-gb", "0", NO_OFFLOAD),
    ("--block-size", "16", "a page has 16 tokens"),
    ("--scheduling-policy", "fcfs priority", "requests go by `priority`, and then in turn"),
    ("--task --runner", "auto generate", "only generation is served"),
    ("--chat-template-content-format", "auto", "the template shows which form it reads"),
    ("--guided-decoding-backend", "auto guidance", "llguidance enforces every constraint"),
    ("--max-logprobs", "20", "a request may ask for up to 20"),
];

/// Flags that cannot be honoured, and why. Any other is refused with no reason.
const REFUSED: &[(&str, &str)] = &[
    (
        "--enable-lora --lora-modules --max-loras --max-lora-rank --max-cpu-loras",
        "merge the adapter into the checkpoint",
    ),
    ("--enable-expert-parallel -ep --enable-eplb --all2all-backend --decode-context-parallel-size -dcp", BY_TP),
    ("--hf-overrides --rope-scaling --rope-theta", "make the change in config.json, in a copy of the model's folder"),
    (
        "--override-generation-config",
        "edit generation_config.json in a copy of the model, and give --generation-config auto",
    ),
    ("--tokenizer --tokenizer-revision --skip-tokenizer-init", "the tokenizer is the model's own"),
    ("--download-dir", "set HF_HUB_CACHE"),
    ("--hf-token", "set HF_TOKEN"),
    ("--kv-cache-memory-bytes --num-gpu-blocks-override", "--kv-cache-tokens sizes the cache"),
    ("--calculate-kv-scales", "--kv-cache-dtype fp8 needs no other flag"),
    ("--kv-transfer-config --kv-events-config --kv-offloading-size", "the KV cache stays on this server's devices"),
    (
        "--ssl-keyfile --ssl-certfile --ssl-ca-certs --root-path --uds --middleware",
        "put a proxy in front of the server",
    ),
    (
        "--uvicorn-log-level --enable-log-requests --enable-log-outputs --max-log-len",
        "WARPLINE_LOG sets the level, and no prompt is logged",
    ),
    ("--tool-server", "the client runs its own tools"),
    ("--tool-parser-plugin --reasoning-parser-plugin", "the syntax is found from the chat template"),
    ("--speculative-model --ngram-prompt-lookup-max", "--speculate chooses how to draft"),
    ("--no-enable-chunked-prefill --no-async-scheduling", "that is always on; --max-num-batched-tokens sizes a chunk"),
    (
        "--long-prefill-token-threshold --max-num-partial-prefills",
        "a long prompt shares each step with short ones anyway",
    ),
    (
        "--mm-processor-kwargs --mm-encoder-tp-mode --mm-processor-cache-type --mm-processor-cache-gb --media-io-kwargs \
         --allowed-local-media-path --disable-chunked-mm-input --skip-mm-profiling --no-language-model-only",
        TEXT_ONLY,
    ),
    (
        "--compilation-config -cc -O -O0 -O1 -O2 -O3 --max-cudagraph-capture-size --cuda-graph-sizes \
         --max-seq-len-to-capture --attention-backend --moe-backend --disable-custom-all-reduce --mamba-cache-mode \
         --mamba-ssm-cache-dtype --num-scheduler-steps --stream-interval --structured-outputs-config",
        "it tunes a part that only vLLM has",
    ),
];

/// Formats of `--quantization` that a checkpoint names itself.
const PUBLISHED: &str =
    "awq awq_marlin gptq gptq_marlin marlin moe_wna16 compressed-tensors mxfp4 modelopt modelopt_fp4 gguf";

fn lists(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed == word)
}

/// Whether a flag that is tolerated takes a value.
pub fn takes_value(command: &Command, name: &str) -> Option<bool> {
    if lists(ANYWAY, name) || SWITCHES.iter().any(|switch| switch.0 == name) {
        return Some(false);
    }
    let is_of_model = [MODEL, "--revision"].contains(&name) && command.get_positionals().next().is_some();
    let is_listed = RENAMED.iter().any(|pair| pair.0 == name) || ANYWAY_WITH.iter().any(|row| lists(row.0, name));
    (is_of_model || is_listed || lists(SPECULATIVE_CONFIG, name) || name == "--limit-mm-per-prompt").then_some(true)
}

/// What to write in place of a flag that cannot be honoured.
pub fn refusal(name: &str) -> Option<String> {
    let (whole, member) = name.split_once('.').unwrap_or((name, ""));
    let reason = REFUSED.iter().find(|row| lists(row.0, whole)).map(|row| format!("leave it out; {}", row.1));
    reason.or_else(|| (!member.is_empty()).then(|| format!("give {whole} one JSON object")))
}

/// The switch that a file means when it sets `name` to false, if that means anything.
pub fn opposite(name: &str) -> Option<String> {
    Some(name.replacen("--", "--no-", 1)).filter(|name| SWITCHES.iter().any(|switch| switch.0 == name))
}

/// The flags that say the same in our spelling.
pub fn translate(command: &Command, flag: Flag) -> Result<Vec<Flag>> {
    match &flag.value {
        Value::Text(text) if lists(SPECULATIVE_CONFIG, &flag.name) => speculation(&flag.name, &text.to_string_lossy()),
        _ => translate_to_one(command, flag).map(Vec::from_iter),
    }
}

fn speculation(given: &str, text: &str) -> Result<Vec<Flag>> {
    let config: serde_json::Value = serde_json::from_str(text).with_context(|| format!("{given} must be JSON"))?;
    let (method, model) = match (config["method"].as_str(), config["model"].as_str()) {
        (Some("ngram"), _) | (None, Some("ngram")) => ("ngram", None),
        (Some(method), None) if method == "mtp" || method.ends_with("_mtp") => ("mtp", None),
        (Some("draft_model") | None, Some(model)) => ("draft", Some(model.to_owned())),
        _ => bail!("{given} {text} is not supported: leave it out, or write --speculate ngram, mtp or draft"),
    };
    let tokens = config.get("num_speculative_tokens").filter(|count| !count.is_null()).map(ToString::to_string);
    let flags =
        [("--speculate", Some(method.to_owned())), ("--draft-model", model), ("--num-speculative-tokens", tokens)];
    Ok(flags.into_iter().filter_map(|(name, text)| Some(Flag::new(name, Value::Text(text?.into())))).collect())
}

/// Gives none if the flag asks for nothing.
fn translate_to_one(command: &Command, Flag { name: given, value }: Flag) -> Result<Option<Flag>> {
    if let Some(&(_, name, is_on)) = SWITCHES.iter().find(|switch| switch.0 == given) {
        return Ok(Some(Flag::new(name, if is_on { Value::On } else { Value::Unset })));
    }
    let name = RENAMED.iter().find(|pair| pair.0 == given).map_or(&*given, |pair| pair.1);
    let Value::Text(raw) = &value else { return Ok((!lists(ANYWAY, name)).then(|| Flag::new(name, value))) };
    let text = &*raw.to_string_lossy();
    let refuse = |advice: &str| bail!("{given} {text} is not supported: {advice}");
    let set = |name, text: &str| Ok(Some(Flag::new(name, Value::Text(text.into()))));
    let choices = || own(command, name).map(clap::Arg::get_possible_values).unwrap_or_default();
    if let Some((_, values, reason)) = ANYWAY_WITH.iter().find(|row| lists(row.0, name)) {
        return if lists(values, text) { Ok(None) } else { refuse(&format!("leave it out; {reason}")) };
    }
    match (name, text) {
        ("--max-model-len", "auto" | "-1") => Ok(Some(Flag::new(name, Value::Unset))),
        ("--max-model-len" | "--max-num-batched-tokens", _) => set(name, &in_full(text).unwrap_or(text.to_owned())),
        ("--kv-cache-dtype", "fp8_e4m3") => set(name, "fp8"),
        ("--kv-cache-dtype", "bfloat16") => set(name, "auto"),
        ("--kv-cache-dtype", "fp8_e5m2") => refuse("write fp8, which is E4M3"),
        ("--quant", _) if given != name && lists(PUBLISHED, text) => Ok(Some(Flag::new(name, Value::Unset))),
        ("--quant", "bitsandbytes") => refuse("write --quant int4 or --quant int8, with the unquantized model"),
        ("--limit-mm-per-prompt", _) if text.contains(|digit| ('1'..='9').contains(&digit)) => {
            refuse(&format!("leave it out; {TEXT_ONLY}"))
        }
        ("--limit-mm-per-prompt", _) => Ok(None),
        ("--allowed-origins", _) if let Ok(origins) = serde_json::from_str::<Vec<String>>(text) => {
            set(name, &origins.join(","))
        }
        ("--tool-call-parser" | "--reasoning-parser", _)
            if !choices().iter().any(|choice| choice.matches(text, false)) =>
        {
            let names: Vec<_> = choices().iter().map(|choice| choice.get_name().to_owned()).collect();
            refuse(&format!("leave it out to go by the chat template, or write one of {}", names.join(", ")))
        }
        _ => Ok(Some(Flag::new(name, value))),
    }
}

/// `32k` is 32,000 and `32K` is 32,768.
fn in_full(text: &str) -> Option<String> {
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1024.0 * 1024.0)];
    let count = units.iter().find_map(|&(unit, size)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size))?;
    Some(count.round().to_string())
}

/// Only a model on the hub has revisions.
pub fn add_revision(model: &mut OsString, revision: &OsStr) -> Result<()> {
    let text = model.to_string_lossy();
    if !Path::new(model).exists() && !text.starts_with("random:") {
        ensure!(!text.contains('@'), "{text} has a revision already: leave --revision out");
        model.extend([OsStr::new("@"), revision]);
    }
    Ok(())
}
