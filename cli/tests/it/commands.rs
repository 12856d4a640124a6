//! What every command has in common.

use std::fs::{self, File};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{has_gpu, refusal, succeed, tiny, warpline};

/// The tiny Llama, with a change to one of its JSON files.
fn changed_copy(file: &str, change: impl FnOnce(&mut Value)) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(tiny("llama")).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let path = folder.path().join(file);
    let mut value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    change(&mut value);
    fs::write(path, value.to_string()).unwrap();
    folder
}

#[test]
fn refusals_name_their_cause() {
    let model = tiny("llama");
    let long_prompt = "word ".repeat(100);
    for (arguments, cause) in [
        (&["run", "/no/such/folder", "--prompt", "Hi"][..], "/no/such/folder"),
        (&["run", "random:gpt-9", "--prompt", "Hi"], "llama-3.1-8b"),
        (&["run", &model, "--prompt", &long_prompt, "--max-model-len", "32"], "context"),
        (&["run", &model, "--prompt", "Hi", "--temperature", "-1"], "from 0 to 2"),
        (&["run", &model, "--prompt", "Hi", "--temperature", "nan"], "from 0 to 2"),
        (&["run", &model, "--prompt", "Hi", "--tp", "0"], "--tp"),
        (&["run", &model, "--prompt", "Hi", "--gpu-memory-utilization", "90"], "at most 1"),
        (&["run", &model, "--prompt", "Hi", "--quant", "int3"], "int4"),
        (&["score", &model], "nothing to score"),
        (&["bench", &model, "--workload", "decode"], "decode_bN"),
        (&["bench", &model, "--report", "/no/such/folder/report.html"], "cannot write the report"),
        (&["worker", "--join", "127.0.0.1:0"], "WARPLINE_RANK_SECRET"),
        (&["worker", "--join", "http://127.0.0.1:0"], "no scheme"),
        (&["run", &model, "--prompt", "Hi", "--listen", "tcp://127.0.0.1:0"], "no scheme"),
    ] {
        let stderr = refusal(arguments, "");
        assert!(stderr.contains(cause), "{arguments:?}: {stderr}");
    }
}

#[test]
fn flags_that_contradict_each_other_are_refused_before_any_weight_is_read() {
    for flags in [["--max-model-len=128", "--kv-cache-tokens=64"], ["--quant=int4", "--group-size=48"]] {
        let stderr =
            refusal(&[&["run", &tiny("llama"), "--prompt=Hi", "--tp=2", "--device=cpu"], &flags[..]].concat(), "");
        assert!(stderr.starts_with("error: ") && !stderr.contains("rank"), "{stderr}");
    }
}

#[test]
fn linear_rope_scaling_allows_a_context_longer_by_its_factor() {
    let model = tiny("llama-bias");
    let run = |flag| ["run", &model, "--prompt=Hi", "--max-tokens=1", "--device=cpu", flag];
    assert!(succeed(&run("--max-model-len=8192"), "").1.contains("a context of 8192"));
    assert!(refusal(&run("--max-model-len=8193"), "").contains("from 1 to 8192"));
}

#[test]
fn int4_says_which_layers_it_cannot_serve() {
    let folder = changed_copy("config.json", |config| config["intermediate_size"] = 100.into());
    let model = format!("random:{}", folder.path().display());
    let (_, stderr) = succeed(&["run", &model, "--prompt=Hi", "--max-tokens=1", "--quant=int4", "--device=cpu"], "");
    assert!(stderr.contains("WARN") && stderr.contains("100 inputs take int8"), "{stderr}");
}

#[test]
fn a_tokenizer_that_its_library_panics_over_gets_a_plain_refusal() {
    let normalizer = json!({"type": "Precompiled", "precompiled_charsmap": "?"});
    let folder = changed_copy("tokenizer.json", |tokenizer| tokenizer["normalizer"] = normalizer);
    let stderr = refusal(&["run", folder.path().to_str().unwrap(), "--prompt=Hi"], "");
    assert!(stderr.contains("tokenizer.json do not fit together"), "{stderr}");
}

#[test]
fn a_draft_length_without_a_method_gets_a_warning() {
    let model = tiny("llama");
    for (method, is_warned) in [("--speculate=off", true), ("--speculate=ngram", false)] {
        let run =
            ["run", &model, "--prompt=Hi", "--max-tokens=1", "--device=cpu", "--num-speculative-tokens=2", method];
        assert_eq!(succeed(&run, "").1.contains("does nothing without --speculate"), is_warned);
    }
}

#[test]
fn only_a_level_hides_warnings() {
    let model = format!("random:{}", tiny("llama"));
    for (filter, expected) in [
        ("", [true, true, false]),
        ("warning", [false, true, false]),
        ("warpline=loud", [true, true, true]),
        ("error", [false, false, false]),
    ] {
        let mut command = warpline(&["run", &model, "--prompt=Hi", "--max-tokens=1", "--device=cpu"]);
        let log = String::from_utf8(command.env("WARPLINE_LOG", filter).output().unwrap().stderr).unwrap();
        let lines = ["running on cpu", "the weights are random", "WARPLINE_LOG is ignored"];
        assert_eq!(lines.map(|line| log.contains(line)), expected, "{filter}: {log}");
    }
}

#[test]
fn a_refused_secret_is_not_repeated() {
    let stderr = refusal(&["worker", "--join", "127.0.0.1:0", "--rank-secret", "hunter2"], "");
    assert!(stderr.contains("at least 16") && !stderr.contains("hunter2"), "{stderr}");
}

#[test]
fn cuda_never_falls_back_and_auto_says_what_it_chose() {
    let arguments = ["run", &tiny("llama"), "--prompt", "Hi", "--max-tokens", "1", "--kv-cache-tokens", "1024"];
    let on_cuda = [&arguments[..], &["--device", "cuda"]].concat();
    if has_gpu("run --device cuda") {
        assert!(succeed(&on_cuda, "").1.contains("running on cuda (NVIDIA"));
    } else {
        let stderr = succeed(&arguments, "").1;
        assert!(stderr.contains("running on cpu (") && stderr.contains("NVIDIA"), "{stderr}");
        assert!(refusal(&on_cuda, "").contains("--device cpu"));
        assert_eq!(refusal(&[&arguments[..], &["--device", "gpu"]].concat(), ""), refusal(&on_cuda, ""));
    }
}

#[test]
fn a_closed_stdout_is_no_error_but_a_full_one_is() {
    let model = tiny("llama");
    for arguments in
        [&["run", &model, "--prompt", "Hi", "--max-tokens", "4", "--device", "cpu"][..], &["completions", "bash"]]
    {
        let closed = || std::io::pipe().unwrap().1;
        assert!(warpline(arguments).stdout(closed()).stderr(closed()).status().unwrap().success());
        let output = warpline(arguments).stdout(File::create("/dev/full").unwrap()).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to stdout"));
    }
}

#[test]
fn version_and_completions_print() {
    assert_eq!(succeed(&["--version"], "").0, format!("warpline {}\n", env!("CARGO_PKG_VERSION")));
    assert!(succeed(&["completions", "zsh"], "").0.contains("--kv-cache-tokens"));
}
