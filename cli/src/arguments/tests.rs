use std::fs;

use clap::CommandFactory;

use super::*;

/// The line as clap gets it, which clap must take; or the refusal.
fn read(line: &str) -> Result<String, String> {
    let words = shlex::split(&format!("warpline {line}")).unwrap().into_iter().map(OsString::from);
    let words = in_own_words(crate::Cli::command(), words.collect()).map_err(|error| format!("{error:#}"))?;
    crate::Cli::command().try_get_matches_from(&words).unwrap_or_else(|error| panic!("{line}: {error}"));
    Ok(words[1..].join(OsStr::new(" ")).into_string().unwrap())
}

fn with_file(yaml: &str, line: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, yaml).unwrap();
    read(&format!("serve --config {} {line}", file.path().display()))
}

#[test]
fn vllms_spellings_become_ours() {
    for (line, ours) in [
        ("--model o/m -tp 2 --max_model_len=32K", "--tp=2 --max-model-len=32768 -- o/m"),
        (
            "m --max-model-len 25.6k --max-num-batched-tokens 8k",
            "--max-model-len=25600 --max-num-batched-tokens=8000 -- m",
        ),
        ("m --max-model-len -1 --max-model-len auto --dtype bfloat16 --trust_remote_code -pp 1", "-- m"),
        ("m --kv-cache-dtype fp8_e4m3 -q fp8 --enforce-eager", "--kv-cache-dtype=fp8 --quant=fp8 --no-graphs -- m"),
        ("m --quantization awq_marlin --limit-mm-per-prompt image=0 audio=0", "-- m"),
        ("m --no-enable-prefix-caching --seed 0", "--no-prefix-cache --seed=0 -- m"),
        ("m --no-prefix-cache --enable-prefix-caching --port 1 --port 2", "--port=2 -- m"),
        ("o/m --revision v1", "--served-model-name=o/m -- o/m@v1"),
        (". --revision v1 --served-model-name a", "--served-model-name=a -- ."),
        (r#"m --speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'"#, "--speculate=ngram -- m"),
        (r#"m -sc '{"method": "mtp", "num_speculative_tokens": null}'"#, "--speculate=mtp -- m"),
        (
            r#"m --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'"#,
            "--speculate=mtp --num-speculative-tokens=2 -- m",
        ),
        (r#"m -sc '{"model": "o/d"}'"#, "--speculate=draft --draft-model=o/d -- m"),
        (r#"m --allowed-origins '["http://a", "http://b"]'"#, "--allowed-origins=http://a,http://b -- m"),
    ] {
        assert_eq!(read(&format!("serve {line}")), Ok(format!("serve {ours}")));
    }
}

#[test]
fn a_models_name_never_becomes_a_key() {
    for (line, ours) in [
        ("--api-key k m", "--api-key=k -- m"),
        ("--served-model-name a m", "--served-model-name=a -- m"),
        ("--api-key k --api-key l m", "--api-key=k --api-key=l -- m"),
        (
            "m --api-key k l --served-model-name a b",
            "--api-key=k --api-key=l --served-model-name=a --served-model-name=b -- m",
        ),
        ("--model m --api-key k l", "--api-key=k --api-key=l -- m"),
    ] {
        assert_eq!(read(&format!("serve {line}")), Ok(format!("serve {ours}")));
    }
    assert_eq!(read("serve --api-key --trust-remote-code m").unwrap_err(), "--api-key needs a value");
    assert!(read("serve --api-key k l --model m").unwrap_err().contains("given twice"));
}

#[test]
fn a_value_is_never_taken_for_a_flag() {
    for (line, ours) in [
        ("run m --prompt --max_tokens --system -tp", "run --prompt=--max_tokens --system=-tp -- m"),
        ("run --prompt=a_b=c --temperature -0 -- -tp", "run --prompt=a_b=c --temperature=-0 -- -tp"),
        ("--log-format json run serve --prompt ''", "--log-format json run --prompt= -- serve"),
        ("bench serve --url u --model a_b --api-key k", "bench serve --url u --model a_b --api-key k"),
        (
            "worker --join h:1 --model m --rank-secret 0123456789abcdef",
            "worker --join h:1 --model m --rank-secret 0123456789abcdef",
        ),
    ] {
        assert_eq!(read(line).as_deref(), Ok(ours));
    }
}

/// The flags of the lines in the model cards and vLLM's recipes for Qwen, Llama, gpt-oss, Gemma, Mistral, Phi and SmolLM3.
#[test]
fn a_published_line_starts_or_is_told_what_to_write() {
    for flags in [
        "--port 8000 --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3 --language-model-only",
        "--enable-reasoning --reasoning-parser deepseek_r1",
        "--enable-auto-tool-choice --tool-call-parser qwen3_coder --enable-prefix-caching",
        r#"--reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'"#,
        "--enable-auto-tool-choice --tool-call-parser=hermes --dtype bfloat16 --gpu-memory-utilization 0.85",
        "--enable-auto-tool-choice --tool-call-parser llama3_json --chat-template tool_chat_template.jinja",
        "--async-scheduling --tool-call-parser openai --gpu-memory-utilization 0.95 --max-num-batched-tokens 1024",
        "--tensor_parallel_size 8 --max-num-batched-tokens 10240 --max-num-seqs 128 --no-enable-prefix-caching",
        "--max-model-len 16384 --enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4",
        r#"--limit-mm-per-prompt '{"image": 0, "audio": 0}' --host 0.0.0.0"#,
        "--enable-auto-tool-choice --tool-call-parser mistral --reasoning-parser mistral",
        "--served_model_name phi4 --enable-chunked-prefill --trust-remote-code --seed 0",
    ] {
        read(&format!("serve o/m {flags}")).unwrap();
    }
    for (flags, words) in [
        (
            "--tokenizer_mode mistral --config_format mistral --load_format mistral",
            &["--tokenizer-mode", "--config-format", "--load-format", "leave it out"][..],
        ),
        ("-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data", &["router", "--tp", "only the text model"]),
        (r#"--speculative-config '{"method": "eagle3", "model": "o/d"}'"#, &["--speculate ngram"]),
        (
            r#"--hf-overrides '{"text_config": {}}' --rope-scaling '{}'"#,
            &["--hf-overrides", "--rope-scaling", "config.json"],
        ),
        ("--limit-mm-per-prompt image=4,audio=1", &["only the text model"]),
        (
            r#"--compilation-config '{"full_cuda_graph": true}' --block-size 64 -O3"#,
            &["--compilation-config", "16 tokens", "-O3"],
        ),
        ("--tool-server demo --tool-call-parser pythonic", &["--tool-server", "llama3_json"]),
        ("--enable-lora --lora-modules a=b c=d", &["--enable-lora", "merge"]),
        ("--dtype half --kv-cache-dtype fp8_e5m2 -q bitsandbytes", &["bfloat16", "write fp8", "--quant int4"]),
        ("--default-chat-template-kwargs.enable_thinking false", &["one JSON object"]),
        ("--worker-use-ray --max-num-partial-prefills 2 --model-impl vllm", &["--worker-use-ray", "--model-impl"]),
    ] {
        let refusal = read(&format!("serve o/m {flags}")).unwrap_err();
        assert!(words.iter().all(|word| refusal.contains(word)) && !refusal.contains("did you mean"), "{refusal}");
    }
    assert!(read("serve --prot 1").unwrap_err().ends_with("did you mean --port?"));
    assert!(read("serve --tensor-parallel 1").unwrap_err().ends_with("did you mean --tensor-parallel-size?"));
}

#[test]
fn a_file_gives_what_the_command_line_does_not() {
    let yaml = "model: o/m\nport: 1\napi-key: [0123, b]\nmax_model_len: 4K\nenable-prefix-caching: false\n";
    for (line, ours) in [
        ("", "--port=1 --api-key=0123 --api-key=b --max-model-len=4096 --no-prefix-cache -- o/m"),
        ("n --port 2 --api-key c --max-model-len auto --enable-prefix-caching", "--port=2 --api-key=c -- n"),
    ] {
        assert_eq!(with_file(yaml, line), Ok(format!("serve {ours}")));
    }
    for (yaml, ours) in [
        ("# nothing\n", "--"),
        ("\u{feff}served-model-name: 1.10\r\nspeculate: off\r\n", "--served-model-name=1.10 --speculate=off --"),
        ("deterministic: True\nno-graphs: no\nenable-lora: false\nquantization:\n", "--deterministic --"),
        ("default-chat-template-kwargs:\n  a: false\n", r#"--default-chat-template-kwargs={"a":false} --"#),
    ] {
        assert_eq!(with_file(yaml, ""), Ok(format!("serve {ours}")));
    }
    for (yaml, cause) in [
        ("api-key:\n", "--api-key needs a value"),
        ("port: [1, 2]", "--port takes one value"),
        ("deterministic: 2", "true or false"),
        ("enable-lora: true", "--enable-lora is not supported"),
        ("config: other.yaml", "cannot name another"),
        ("port: 1\nport: 2", "key `port` is not allowed here at line 2"),
        ("--port 8000", "must be YAML"),
        ("api-key: secret\nport: [", "line 2"),
    ] {
        let refusal = with_file(yaml, "").unwrap_err();
        assert!(refusal.contains(cause) && !refusal.contains("secret"), "{refusal}");
    }
}
