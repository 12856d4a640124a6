//! Keys, logs, metrics, queues, and starting and stopping.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;

use reqwest::Method;
use serde_json::json;

use super::scripted::{self, PLAIN, cued, endless};
use super::server::{CHAT, COMPLETIONS, RESPONSES, Server, chunks, command, error, eventually, joined, merged};
use crate::support::{json_lines, refusal, tiny};

#[test]
fn the_key_guards_all_but_health_and_metrics() {
    let server = scripted::serve(PLAIN, &["--api-key", "sesame"]);
    for path in [CHAT, COMPLETIONS, RESPONSES, "/tokenize", "/detokenize", "/v1/models", "/v1/models/x", "/v1/other"] {
        assert_eq!(error(server.post(path, &json!({})), 401)["code"], "invalid_api_key");
    }
    let models =
        |authorization| server.request(Method::GET, "/v1/models").header("authorization", authorization).send();
    for wrong in ["Bearer sesam", "Bearer sesame2", "Bearer", "sesame", "Basic sesame"] {
        error(models(wrong).unwrap(), 401);
    }
    assert!(
        [
            models("Bearer sesame").unwrap(),
            models("bearer sesame").unwrap(),
            server.get("/health"),
            server.get("/metrics")
        ]
        .iter()
        .all(|response| response.status() == 200)
    );
    assert!(!server.log().contains("sesame"));
    assert!(refusal(&["serve", "no-model", "--api-key", ""], "").contains("empty"));
}

#[test]
fn cors_is_only_for_the_origins_named() {
    let allowed = |server: &scripted::Scripted, origin| {
        let preflight = server.request(Method::OPTIONS, CHAT).header("access-control-request-method", "POST");
        let response = preflight.header("origin", origin).send().unwrap();
        response.status() == 200 && response.headers().contains_key("access-control-allow-origin")
    };
    assert!(!allowed(&scripted::serve(PLAIN, &[]), "http://localhost:3000"));
    let server = scripted::serve(PLAIN, &["--allowed-origins", "http://localhost:3000", "--api-key", "k"]);
    assert!(allowed(&server, "http://localhost:3000") && !allowed(&server, "http://localhost:3001"));
}

#[test]
fn logs_have_request_ids_and_no_prompts() {
    let mut scripted = scripted::serve(PLAIN, &["--log-format", "json"]);
    let server = &mut scripted.server;
    let request = merged(&cued("A"), json!({"messages": [{"role": "user", "content": "private"}]}));
    let id = |given, fields| {
        let builder = server.request(Method::POST, CHAT).header("x-request-id", given);
        builder.json(&merged(&request, fields)).send().unwrap().headers()["x-request-id"].to_str().unwrap().to_owned()
    };
    assert_eq!(id("trace-1", json!({})), "trace-1");
    let ours = id("private words", json!({"logit_bias": {"private": 1}}));
    id("trace-2", json!({"model": "private"}));
    assert!(server.get("/v1/embeddings?private").headers().contains_key("x-request-id"));
    server.terminate();
    server.wait();

    assert!(!server.log().contains("private") && !server.log().contains("a b c"));
    let lines = json_lines(&server.log());
    assert!(lines.iter().any(|line| line["status"] == 404 && line["path"] == "/v1/embeddings"));
    let line = |id: &str| lines.iter().find(|line| line["span"]["id"] == id).unwrap();
    assert_eq!((&line("trace-1")["outcome"], &line("trace-1")["completion_tokens"]), (&json!("finished"), &json!(5)));
    assert_eq!((&line(&ours)["status"], &line(&ours)["param"]), (&json!(400), &json!("logit_bias")));
}

#[test]
fn metrics_count_what_was_served() {
    let server = scripted::serve(PLAIN, &[]);
    for _ in 0..2 {
        server.ask(COMPLETIONS, &json!({"prompt": vec![7; 40], "max_tokens": 10, "ignore_eos": true}));
    }
    eventually("the engine is idle", || {
        server.metric("generation_tokens_total") == 20.0 && server.metric("requests_running") == 0.0
    });
    for (name, value) in [
        ("prompt_tokens_total", 80.0),
        ("prefix_cache_hit_tokens_total", 32.0),
        ("requests_waiting", 0.0),
        ("queue_time_seconds_count", 2.0),
        ("request_duration_seconds_count", 2.0),
        ("requests_finished_total{reason=\"length\"}", 2.0),
        ("requests_finished_total{reason=\"stop\"}", 0.0),
        ("time_to_first_token_seconds_bucket{le=\"+Inf\"}", 2.0),
        ("time_between_tokens_seconds_count", 18.0),
        ("http_responses_total{route=\"/v1/completions\",status=\"200\"}", 2.0),
    ] {
        assert_eq!(server.metric(name), value, "{name}");
    }
    eventually("the bandwidth is known", || server.metric("bandwidth_utilization") > 0.0);
    assert!(server.metric("bytes_moved_total") > 0.0);
    let text = server.get("/metrics").text().unwrap();
    assert!(text.lines().all(|line| line.is_empty() || line.starts_with('#') || line.starts_with("warpline_")));
}

#[test]
fn a_client_that_leaves_frees_its_pages() {
    let server = scripted::serve(PLAIN, &[]);
    // Some clients end a body with a line break that its length does not count.
    for (stream, extra) in [(true, ""), (false, ""), (false, "\r\n")] {
        let body = merged(&endless(), json!({"stream": stream})).to_string();
        let request = format!("POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        let mut connection = TcpStream::connect(&server.address).unwrap();
        connection.write_all((request + extra).as_bytes()).unwrap();
        eventually("it holds pages", || server.metric("kv_pages_in_use") > 0.0);
        assert!((f64::MIN_POSITIVE..1.0).contains(&server.metric("kv_cache_usage_ratio")));
        drop(connection);
        eventually("the pages are free", || server.metric("kv_pages_in_use") == 0.0);
        assert_eq!(server.metric("kv_cache_usage_ratio"), 0.0);
    }
    eventually("all are logged", || server.log().matches("client_left").count() == 3);
    assert_eq!(server.metric("requests_finished_total{reason=\"abort\"}"), 3.0);
}

#[test]
fn a_full_queue_refuses_at_once_and_keeps_the_waiting_alive() {
    let server = scripted::serve(PLAIN, &["--max-num-seqs", "1", "--max-queue", "2", "--stream-keep-alive", "0.05"]);
    let running = server.open(COMPLETIONS, &endless());
    eventually("it runs", || server.metric("requests_running") == 1.0);
    let (first, second) = (server.open(CHAT, &cued("A")), server.open(CHAT, &cued("A")));
    assert_eq!(server.metric("requests_waiting"), 2.0);
    let extra = server.post(CHAT, &merged(&cued("A"), json!({"stream": true})));
    assert_eq!(extra.headers()["retry-after"], "1");
    assert_eq!(error(extra, 429)["code"], "queue_full");

    let mut lines = BufReader::new(first).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), ": keep-alive");
    drop(running);
    assert!(lines.any(|line| line == "data: [DONE]"));
    assert_eq!(joined(&chunks(second), 0, "/delta/content"), "a b c d e");
}

#[test]
fn sigterm_lets_streams_finish_and_takes_no_new_work() {
    let mut scripted = scripted::serve(PLAIN, &["--max-num-seqs", "1", "--drain-timeout", "600"]);
    let server = &mut scripted.server;
    let (running, waiting) = (server.open(COMPLETIONS, &endless()), server.open(CHAT, &cued("A")));
    server.terminate();
    eventually("health fails", || {
        !server.request(Method::GET, "/health").send().is_ok_and(|health| health.status() == 200)
    });
    assert!(!server.request(Method::POST, CHAT).json(&cued("A")).send().is_ok_and(|answer| answer.status() != 503));
    drop(running);
    assert_eq!(joined(&chunks(waiting), 0, "/delta/content"), "a b c d e");
    assert!(server.wait().success());
}

#[test]
fn sigterm_does_not_wait_for_half_a_head() {
    let mut scripted = scripted::serve(PLAIN, &["--read-timeout", "600", "--drain-timeout", "600"]);
    let server = &mut scripted.server;
    let _connections = ["", "GET /health HTTP/1.1\r\nHost: a\r\n\r\n"].map(|earlier| {
        let mut connection = TcpStream::connect(&server.address).unwrap();
        connection.write_all(format!("{earlier}POST {CHAT} HTTP/1.1\r\nHost").as_bytes()).unwrap();
        connection
    });
    assert_eq!(server.get("/health").status(), 200);
    server.terminate();
    assert!(server.wait().success());
}

#[test]
fn draining_has_a_time_limit() {
    let mut scripted = scripted::serve(PLAIN, &["--max-num-seqs", "1", "--drain-timeout", "0.1"]);
    let server = &mut scripted.server;
    // Nobody reads the first stream, which must not keep the server from ending either.
    let _unread = server.open(COMPLETIONS, &endless());
    // The others are endless too: a short reply could finish in the place that the first one gives up.
    let chat = server.open(CHAT, &merged(&cued("A"), json!({"ignore_eos": true})));
    let response = server.open(RESPONSES, &json!({"input": "Go", "ignore_eos": true}));
    server.terminate();
    assert_eq!(chunks(chat).last().unwrap()["error"]["code"], "shutting_down");
    assert_eq!(chunks(response).last().unwrap()["type"], "response.failed");
    assert!(server.wait().success());
}

#[test]
fn a_busy_port_is_reported_before_the_model_is_looked_for() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let message = refusal(&["serve", "./no-such-folder", "--port", &port], "");
    assert!(message.contains(&port) && message.contains("--port") && !message.contains("no-such-folder"), "{message}");
}

#[test]
fn more_connections_than_the_soft_limit_on_files_are_served() {
    let lower_limit = || {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls touch only `limit`.
        unsafe {
            libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
            limit.rlim_cur = 64;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
        Ok(())
    };
    let mut command = command(&tiny("llama"));
    // SAFETY: the hook only makes system calls, which is sound between fork and exec.
    let server = Server::spawn(unsafe { command.args(["--port", "0"]).pre_exec(lower_limit) });
    let idle: Vec<_> = (0..200).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
    assert_eq!(server.get("/health").status(), 200);
    assert!(!server.log().contains("cannot accept"), "with {} connections", idle.len());
}

/// Runs `check` on a server that is loading, and on the pipe that it reads its template from.
fn while_loading(check: impl FnOnce(Server, File)) {
    let folder = tempfile::tempdir().unwrap();
    let template = folder.path().join("template");
    assert!(std::process::Command::new("mkfifo").arg(&template).status().unwrap().success());
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut command = command(&tiny("llama"));
    let mut server =
        Server::launch(command.args(["--port", &address.port().to_string(), "--chat-template"]).arg(&template));
    server.address = address.to_string();
    let mut pipe = None;
    eventually("the template is being read", || {
        pipe = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&template).ok();
        pipe.is_some()
    });
    check(server, pipe.unwrap());
}

#[test]
fn health_fails_until_the_model_has_loaded() {
    while_loading(|server, mut pipe| {
        assert_eq!(error(server.get("/health"), 503)["code"], "model_loading");
        pipe.write_all(PLAIN.as_bytes()).unwrap();
        drop(pipe);
        eventually("it is ready", || server.get("/health").status() == 200);
    });
}

#[test]
fn sigterm_while_loading_ends_the_server_cleanly() {
    while_loading(|mut server, _pipe| {
        server.terminate();
        assert!(server.wait().success());
    });
}
