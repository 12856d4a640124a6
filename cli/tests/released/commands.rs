//! Every command and flag, and the JSON that they print.

use std::fs;
use std::io::{BufRead, BufReader, Write, read_to_string};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Golden, Running, assert_has, json_of, output, succeed, tiny, warpline};

pub const CPU: &str = "--device cpu --threads 1 --kv-cache-tokens 2048";
const SAMPLING: &str = "--temperature 0.7 --top-p 0.9 --top-k 40 --min-p 0.01 --seed 1";

/// What every command that loads a model takes, less `--listen` and `--local-ranks`, which need a worker.
pub fn model_command(line: &str) -> std::process::Command {
    let mut command = warpline(&format!(
        "{line} {CPU} --devices 0 --tp 1 --quant int4 --group-size 32 --max-model-len 2000 --max-num-seqs 8 \
         --max-num-batched-tokens 256 --gpu-memory-utilization 0.8 --kv-cache-dtype fp8 --speculate ngram \
         --deterministic --no-prefix-cache --no-graphs --portable-kernels --no-fp8-activations \
         --rank-secret 0123456789abcdef --rank-timeout 300 --rank-start-timeout 300 --log-format text"
    ));
    command.arg("--chat-template").arg(tiny("qwen3") + "/chat_template.jinja");
    command
}

fn assert_golden(scores: &Value, golden: &Golden) {
    assert_eq!(scores["tokens"], json!(golden.tokens));
    assert_eq!(scores["argmax"].as_array().unwrap().len(), golden.tokens.len() - 1);
    golden.assert_matches(serde_json::from_value::<Vec<f32>>(scores["logprobs"].clone()).unwrap());
}

#[test]
fn the_version_help_and_completions_print() {
    assert!(succeed(&mut warpline("--version"), "").0.starts_with("warpline "));
    for command in ["", "serve", "chat", "run", "score", "bench", "bench kernels", "bench serve", "selftest", "worker"]
    {
        assert!(succeed(&mut warpline(&format!("{command} --help")), "").0.contains("--log-format"), "{command}");
    }
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert!(succeed(&mut warpline(&format!("completions {shell}")), "").0.contains("selftest"), "{shell}");
    }
}

#[test]
fn run_prints_a_reply() {
    let line = format!("run @qwen2 --prompt Hello --system Brief --max-tokens 3 --json {SAMPLING}");
    let reply = json_of(&mut model_command(&line), "");
    assert_has(&reply, "prompt_tokens/0:number tokens/2:number text:string");
    assert_eq!(reply["finish_reason"], "length");

    let raw = format!("run @qwen2 --raw --prompt <|im_end|> --max-tokens 3 {CPU}");
    assert_eq!(json_of(warpline(&raw).arg("--json"), "")["prompt_tokens"], json!([379]));
    assert!(succeed(&mut warpline(&raw), "").0.ends_with('\n'));
}

#[test]
fn every_value_and_other_name_of_a_flag_is_taken() {
    for flags in [
        "--device auto --quant none --kv-cache-dtype auto --speculate off --log-format json",
        "--device cpu --quantization int8 --tensor-parallel-size 2 --no-enable-prefix-caching --enforce-eager",
        "--device cpu --quant fp8 --devices 0,0",
    ] {
        let line = format!("run @llama --raw --prompt Hi --max-tokens 1 --json --kv-cache-tokens 64 {flags}");
        assert_has(&json_of(&mut warpline(&line), ""), "tokens/0:number");
    }
}

/// Status 2 is a bad flag; 1 is a machine with no GPU.
#[test]
fn the_flags_that_need_a_gpu_are_known() {
    for line in
        ["run @llama --raw --prompt Hi --max-tokens 1 --device cuda", "bench kernels --filter = --devices 0 --json"]
    {
        assert!(matches!(output(&mut warpline(line), "").status.code(), Some(0 | 1)), "{line}");
    }
}

#[test]
fn score_reads_tokens_and_text() {
    let golden = Golden::of("llama");
    let input = json!({"tokens": golden.tokens}).to_string();
    for path in ["", "--decode"] {
        assert_golden(&json_of(&mut warpline(&format!("score @llama --json {CPU} {path}")), &input), &golden);
    }
    assert!(succeed(&mut model_command("score @llama"), r#"{"text": "Hello there"}"#).0.contains("perplexity"));
}

#[test]
fn chat_answers_each_message_and_obeys_its_commands() {
    let line = format!("chat @qwen2 --system Brief --max-tokens 2 {SAMPLING}");
    let input = "Hi\n/system Be kind.\n/system\n/reset\n/help\n/?\nHo\n/exit\nUnheard\n";
    let (stdout, stderr) = succeed(&mut model_command(&line), input);
    assert!(!stdout.is_empty() && stderr.matches("tokens/s").count() == 2, "{stderr}");
    assert_eq!(succeed(&mut model_command(&line), "/quit\nUnheard\n").0, "");
}

#[test]
fn bench_reports_as_json_and_as_a_page() {
    let folder = TempDir::new().unwrap();
    let page = folder.path().join("report.html");
    let line = format!(
        "bench @llama --workload decode_b1,ttft_16,decode_b999 --tokens 4 --prompt-tokens 8 --repeats 2 --profile \
         --json --tp 2 --shard-alone {CPU} {SAMPLING}"
    );
    let report = json_of(warpline(&line).arg("--report").arg(&page), "");
    assert_has(
        &report,
        "device:string model:string quant:string tp:number device_count:number ceiling_gb_s:number datasheet_gb_s \
         start_to_ready_s:number random_weights:bool notes:array version:string results/1/value:number \
         skipped/0/name:string skipped/0/reason:string",
    );
    let decode = &report["results"][0];
    assert_has(
        decode,
        "name:string value:number unit:string runs/1:number batch:number prompt_tokens:number tokens:number \
         step_us:number step_bytes:number gb_s:number bandwidth_utilization:number datasheet_utilization \
         all_reduces:number all_reduce_us:number",
    );
    assert_has(&decode["profile"], "sequences new_tokens context_tokens microseconds");
    let kernel = &decode["profile"]["kernels"][0];
    assert_has(kernel, "name launches microseconds bytes flops share_of_step gb_s tflop_s share_of_ceiling");
    assert!(fs::read_to_string(page).unwrap().contains("decode_b1"));
}

#[test]
fn bench_serve_loads_a_server() {
    let (_server, url) = Running::serve(&mut model_command("serve @qwen2 --served-model-name m --api-key key"));
    for flags in [
        "--prompts ids --requests 2 --concurrency 1 --rate 1000 --tokens 3",
        "--prompts text --num-prompts 2 --max-concurrency 1 --request-rate 1000 --max-tokens 3",
        r#"--prompts chat --requests 2 --tokens 3 --model m --timeout 300 --extra-body {"user":"u"}"#,
    ] {
        let line = format!("bench serve --url {url} --api-key key --prompt-tokens 8 --json {SAMPLING} {flags}");
        let summary = json_of(&mut warpline(&line), "");
        assert_eq!(json!([summary["completed"], summary["failed"], summary["output_tokens"]]), json!([2, 0, 6]));
        assert_has(
            &summary,
            "model errors duration_s prompt_tokens chunks requests_per_s output_tokens_per_s between_tokens_ms \
             whole_reply_ms/p50",
        );
        assert_has(&summary["first_token_ms"], "mean p50 p90 p99 max");
    }
}

/// Reads only as far as the first check.
#[test]
fn selftest_tells_what_it_found_and_what_passed() {
    let libraries = [("WARPLINE_NVRTC", "NVRTC", "/named/nvrtc.so"), ("WARPLINE_NCCL", "NCCL", "/named/nccl.so")];
    let variables = libraries.map(|(variable, _, path)| (variable, path));
    let mut selftest = Running::start(model_command("selftest --json").envs(variables));
    let lines = BufReader::new(selftest.child.stdout.take().unwrap()).lines();
    let mut lines = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()).peekable();
    let parts: Vec<_> = std::iter::from_fn(|| lines.next_if(|line| line["found"].is_boolean())).collect();
    for (_, name, path) in libraries {
        let part = parts.iter().find(|part| part["name"] == name).unwrap();
        assert!(part["detail"].as_str().unwrap().contains(path), "{part}");
    }
    assert!(parts.iter().any(|part| part["name"] == "driver"));
    assert_has(&lines.next().unwrap(), "name:string passed:bool detail:string");
}

#[test]
fn a_worker_joins_with_the_secret_from_a_flag_or_the_environment() {
    let (golden, secret) = (Golden::of("llama"), "0123456789abcdef");
    let line = format!("score @llama --json {CPU} --tp 2 --listen 127.0.0.1:0 --local-ranks 1 --rank-timeout 300");
    let mut leader = Running::start(warpline(&line).env("WARPLINE_RANK_SECRET", secret));
    writeln!(leader.child.stdin.take().unwrap(), "{}", json!({"tokens": golden.tokens})).unwrap();
    let address = leader.address_after("");
    let worker = format!("worker --join {address} --rank-secret {secret} --model @llama --devices 0 --threads 1");
    succeed(&mut warpline(&worker), "");
    let scores = read_to_string(leader.child.stdout.take().unwrap()).unwrap();
    assert_golden(&serde_json::from_str(&scores).unwrap(), &golden);
}
