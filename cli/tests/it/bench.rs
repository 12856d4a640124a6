//! `warpline bench`.

use std::fs;

use serde_json::Value;

use crate::http::server::Server;
use crate::support::{has_gpu, json_lines, refusal, succeed, tiny};

fn bench(flags: &[&str]) -> Value {
    let arguments = ["bench", &tiny("llama"), "--device", "cpu", "--json", "--prompt-tokens", "2"];
    let [report] = json_lines(&succeed(&[&arguments, flags].concat(), "").0).try_into().unwrap();
    report
}

#[test]
fn the_report_has_each_workload_or_why_not() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("report.html");
    let workloads = "decode_b1,ttft_32,decode_b3,ttft_2048,decode_b9";
    let limits = ["--max-model-len", "128", "--max-num-seqs", "8", "--tokens", "100"];
    let report = bench(&[&limits[..], &["--workload", workloads, "--report", page.to_str().unwrap()]].concat());

    let field = |list: &str, name: &str| {
        report[list].as_array().unwrap().iter().map(|entry| entry[name].clone()).collect::<Vec<_>>()
    };
    assert_eq!(field("results", "name"), ["decode_b1", "ttft_32", "decode_b3"]);
    assert_eq!(field("results", "unit"), ["tokens/s", "ms", "tokens/s"]);
    assert_eq!(field("skipped", "name"), ["ttft_2048", "decode_b9"]);
    assert!(report["skipped"][1]["reason"].as_str().unwrap().contains("--max-num-seqs 9"));
    assert_eq!(report["quant"], "none");
    let (date, command) = (report["date"].as_str().unwrap(), report["command"].as_str().unwrap());
    assert!(chrono::DateTime::parse_from_rfc3339(date).is_ok(), "{date}");
    assert!(command.starts_with("warpline bench ") && command.contains(" --max-num-seqs 8 "), "{command}");
    assert!(std::fs::read_to_string(&page).unwrap().contains(&format!("{date}: warpline bench ")));

    let decode = &report["results"][2];
    let number = |value: &Value| value.as_f64().unwrap();
    let gb_s = number(&decode["step_bytes"]) * number(&decode["value"]) / 3.0 / 1e9;
    let utilization = gb_s / number(&report["ceiling_gb_s"]);
    assert!((number(&decode["bandwidth_utilization"]) / utilization - 1.0).abs() < 1e-9, "{report}");
    assert!(number(&decode["step_bytes"]) > number(&report["results"][0]["step_bytes"]), "live KV counts");
    assert_eq!(decode["runs"].as_array().unwrap().len(), 3);

    let page = fs::read_to_string(page).unwrap();
    let kernel = decode["profile"]["kernels"][0]["name"].as_str().unwrap();
    assert!(page.contains(&format!("<td>{kernel}</td>")) && page.matches("<svg").count() == 2, "{page}");
}

#[test]
fn random_routers_spread_and_only_the_chosen_experts_count() {
    let folder = tempfile::tempdir().unwrap();
    let config = serde_json::json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4,
        "vocab_size": 4096, "num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let model = format!("random:{}", folder.path().display());
    let flags = ["--device=cpu", "--json", "--workload=decode_b1,decode_b8", "--prompt-tokens=1", "--tokens=16"];
    let [report] = json_lines(&succeed(&[&["bench", &model], &flags[..]].concat(), "").0).try_into().unwrap();

    let [one, eight] = [0, 1]
        .map(|row| ["experts_per_layer", "step_bytes"].map(|field| report["results"][row][field].as_f64().unwrap()));
    assert_eq!(one[0], 2.0);
    assert!((0.85 * 32.0 * (1.0 - (30.0_f64 / 32.0).powi(8))..=16.0).contains(&eight[0]), "{report}");
    let (expert_bytes, kv_bytes) = (3.0 * 32.0 * 256.0 * 2.0, 9.0 * 2.0 * 256.0 * 2.0);
    let expected = 4.0 * ((eight[0] - one[0]) * expert_bytes + 7.0 * kv_bytes);
    assert!((eight[1] - one[1] - expected).abs() <= 1.0, "{expected} {report}");
    assert!(bench(&["--workload=decode_b1"])["results"][0].get("experts_per_layer").is_none());
}

#[test]
fn speculation_reports_its_rounds() {
    let draft_model = format!("--draft-model={}", tiny("llama"));
    let flags =
        ["--speculate=draft", &draft_model, "--num-speculative-tokens=3", "--workload=decode_b2", "--tokens=16"];
    let arguments = ["bench", &tiny("llama"), "--device=cpu", "--json", "--prompt-tokens=8"];
    let [report] = json_lines(&succeed(&[arguments, flags].concat(), "").0).try_into().unwrap();
    let result = &report["results"][0];
    assert_eq!([&result["drafts_per_round"], &result["tokens_per_round"]], [3.0, 4.0], "{report}");
    assert!(["round_us", "step_us"].iter().all(|time| result[time].as_f64() > Some(0.0)), "{report}");
}

#[test]
fn several_ranks_report_their_all_reduce() {
    let report = bench(&["--tp", "2", "--workload", "ttft_8", "--repeats", "1"]);
    assert!(report["results"][0]["all_reduce_us"].as_f64().unwrap() > 0.0, "{report}");
}

#[test]
fn random_weights_are_declared() {
    let model = format!("random:{}/config.json", tiny("llama"));
    let (stdout, _) = succeed(&["bench", &model, "--device", "cpu", "--workload", "ttft_8"], "");
    assert!(stdout.contains("The weights are random") && stdout.contains(" ms"), "{stdout}");
}

#[test]
fn a_decode_far_shorter_than_its_prompt_still_has_a_figure() {
    let arguments = ["--workload=decode_b2", "--tokens=1", "--prompt-tokens=200", "--repeats=8", "--json"];
    let (stdout, _) = succeed(&[&["bench", &tiny("llama"), "--device=cpu"], &arguments[..]].concat(), "");
    let runs = json_lines(&stdout)[0]["results"][0]["runs"].as_array().unwrap().clone();
    assert!(runs.iter().all(|run| run.as_f64().unwrap() > 0.0), "{runs:?}");
}

#[test]
fn a_failed_run_leaves_no_empty_report() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("report.html");
    refusal(&["bench", "random:gpt-9", "--report", page.to_str().unwrap()], "");
    assert!(!page.exists());
}

#[test]
fn a_run_with_no_figure_fails() {
    let stderr = refusal(&["bench", &tiny("llama"), "--device", "cpu", "--workload", "ttft_4000000"], "");
    assert!(stderr.contains("every workload was skipped"), "{stderr}");
}

#[test]
fn kernels_are_timed_on_a_gpu_and_refused_without_one() {
    let arguments = ["bench", "kernels", "--filter", "attention_bf16 portable", "--json"];
    if has_gpu("bench kernels") {
        let report = json_lines(&succeed(&arguments, "").0).remove(0);
        assert!(report["results"][0]["share_of_ceiling"].as_f64().unwrap() > 0.0, "{report}");
    } else {
        assert!(refusal(&arguments, "").contains("NVIDIA"));
    }
}

#[test]
fn a_server_is_loaded_in_every_form() {
    let server = Server::start(&tiny("llama"), &["--api-key", "sesame"]);
    let arguments =
        ["bench", "serve", "--url", &server.address, "--requests", "6", "--prompt-tokens", "20", "--tokens"];
    let arguments = |tokens, flags: &[&'static str]| [&arguments[..], &[tokens], flags].concat();
    for flags in [
        &["--prompts", "ids"][..],
        &["--prompts", "text", "--concurrency", "2", "--temperature", "1", "--top-p", "0.9"],
        &["--prompts", "chat", "--rate", "100"],
    ] {
        let (stdout, _) = succeed(&arguments("10", &[flags, &["--api-key", "sesame", "--json"]].concat()), "");
        let summary = json_lines(&stdout).remove(0);
        assert_eq!([&summary["completed"], &summary["failed"], &summary["output_tokens"]], [6, 0, 60], "{summary}");
        assert_eq!(summary["prompt_tokens"] == 120, flags[1] == "ids", "{summary}");
        let slowest = |name: &str| summary[name]["max"].as_f64().unwrap();
        assert!(slowest("first_token_ms").max(slowest("between_tokens_ms")) <= slowest("whole_reply_ms"), "{summary}");
    }

    assert!(refusal(&arguments("10", &[]), "").contains("401"));
    let stderr = refusal(&arguments("4000000", &["--api-key", "sesame"]), "");
    assert!(stderr.contains("6 of 6 requests failed") && stderr.contains("context"), "{stderr}");
}
