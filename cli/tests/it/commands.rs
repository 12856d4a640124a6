//! What every command has in common.

use std::fs::File;

use crate::support::{has_gpu, refusal, succeed, tiny, warpline};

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
    ] {
        let stderr = refusal(arguments, "");
        assert!(stderr.contains(cause), "{arguments:?}: {stderr}");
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
    assert!(succeed(&arguments, "").1.contains("running on"));
    let on_cuda = [&arguments[..], &["--device", "cuda"]].concat();
    if has_gpu("run --device cuda") {
        assert!(succeed(&on_cuda, "").1.contains("running on NVIDIA"));
    } else {
        assert!(refusal(&on_cuda, "").contains("--device cpu"));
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
