//! What is known of a hub model before its weights are fetched.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::channel;
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{tiny, warpline};

/// Runs the tiny llama3 from a hub that has `changes` in its config, and lists `files`, of which a `huge` one has a petabyte.
/// Gives the stderr, and the requests.
fn run_from_hub(changes: Value, files: &'static [&str], flags: &[&str]) -> (String, Vec<String>) {
    let mut config: Value = serde_json::from_slice(&fs::read(tiny("llama3") + "/config.json").unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let (home, listener) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (endpoint, (ask, asked)) = (format!("http://{}", listener.local_addr().unwrap()), channel());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { continue };
            ask.send(head[0].clone()).unwrap();
            let file = path.rsplit('/').next().unwrap();
            let (status, body) = match fs::read(format!("{}/{file}", tiny("llama3"))) {
                _ if file == "config.json" => ("200 OK", config.to_string().into_bytes()),
                _ if path.starts_with("/api/") => {
                    let files = Value::from_iter(files.iter().map(|file| json!({"rfilename": file})));
                    ("200 OK", json!({"sha": "a".repeat(40), "siblings": files}).to_string().into_bytes())
                }
                _ if files.contains(&file) => ("200 OK", vec![0; 1 << 20]),
                Ok(body) => ("200 OK", body),
                Err(_) => ("404 Not Found\r\nX-Error-Code: EntryNotFound", Vec::new()),
            };
            let (length, commit) = (if file.starts_with("huge") { 1 << 50 } else { body.len() }, "a".repeat(40));
            let headers =
                format!("Connection: close\r\nContent-Length: {length}\r\nETag: \"{file}\"\r\nX-Repo-Commit: {commit}");
            let body = if head[0].starts_with("HEAD") { &[][..] } else { &body };
            stream.write_all(&[format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n").as_bytes(), body].concat()).ok();
        }
    });
    let mut command = warpline(&["run", "org/tiny", "--device", "cpu", "--raw", "--prompt", "Hi", "--max-tokens", "1"]);
    command.args(flags).env("HF_ENDPOINT", endpoint).env("HF_HUB_CACHE", home.path()).env("HF_HOME", home.path());
    let output = command.env_remove("HF_HUB_OFFLINE").env_remove("HF_TOKEN").output().unwrap();
    (String::from_utf8(output.stderr).unwrap(), asked.try_iter().collect())
}

fn huge() -> Value {
    json!({"hidden_size": 65_536, "intermediate_size": 1 << 20, "num_hidden_layers": 200})
}

#[test]
fn a_gguf_file_is_judged_by_its_size_and_not_by_a_config_beside_it() {
    let has_weights =
        |requests: &[String]| requests.iter().any(|line| line.starts_with("GET") && line.contains(".gguf"));
    let (stderr, requests) = run_from_hub(huge(), &["huge-Q4_K_M.gguf", "m-Q2_K.gguf"], &[]);
    assert!(stderr.contains("try org/tiny:Q2_K (1.0 MiB)") && !has_weights(&requests), "{stderr}");
    let (stderr, requests) = run_from_hub(huge(), &["m-Q4_K_M.gguf"], &[]);
    assert!(!stderr.contains("does not fit") && has_weights(&requests), "{stderr}");
}

#[test]
fn a_model_that_cannot_run_is_refused_from_its_config() {
    let has_weights = |paths: &[String]| paths.iter().any(|path| path.contains("safetensors"));
    for (changes, flags, cause) in [
        (huge(), &[][..], "the model does not fit in this machine's memory"),
        (json!({}), &["--max-model-len", "99999999"], "--max-model-len must be"),
    ] {
        let (stderr, paths) = run_from_hub(changes, &[], flags);
        assert!(stderr.contains(cause) && stderr.contains("no weights were downloaded"), "{stderr}");
        assert!(!has_weights(&paths), "{paths:?}");
    }
    let (stderr, paths) = run_from_hub(json!({}), &[], &[]);
    assert!(has_weights(&paths) && !stderr.contains("error"), "{stderr}");
}
