//! Bad requests, and limits.

use std::io::{Read, Write};
use std::net::TcpStream;

use reqwest::Method;
use serde_json::{Value, json};

use super::scripted::{self, PLAIN, Scripted, cued};
use super::server::{CHAT, COMPLETIONS, PATIENCE, RESPONSES, error, merged};

/// A request that the route accepts.
fn valid(path: &str) -> Value {
    merged(&cued("A"), if path == RESPONSES { json!({"input": "Go"}) } else { json!({"prompt": "A"}) })
}

/// Sends these bytes, and reads until the server hangs up.
fn exchange(server: &Scripted, sent: &str) -> String {
    let (mut connection, mut answer) = (TcpStream::connect(&server.address).unwrap(), String::new());
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    connection.write_all(sent.as_bytes()).unwrap();
    connection.read_to_string(&mut answer).unwrap();
    answer
}

fn schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}})
}

#[test]
fn a_bad_field_gets_a_400_that_names_it() {
    let server = scripted::serve(PLAIN, &[]);
    let check = |path, fields: &Value, param: &str| {
        for stream in [false, true] {
            let request = merged(&merged(&valid(path), json!({"stream": stream})), fields.clone());
            assert_eq!(error(server.post(path, &request), 400)["param"], param, "{path} {fields:.200}");
        }
    };
    let everywhere = json!([
        ["temperature", 2.1], ["temperature", -0.1], ["temperature", "1"], ["top_p", 1.5], ["top_k", -2], ["min_p", 2],
        ["seed", 0.5], ["n", 0], ["n", 129], ["presence_penalty", 2.5], ["frequency_penalty", -3],
        ["repetition_penalty", 0], ["logit_bias", {"999": 1}], ["logit_bias", {"-1": 1}], ["logit_bias", {"5": 101}],
        ["stop", ""], ["stop", "x".repeat(4097)], ["stop", vec!["x"; 65]], ["min_tokens", -1], ["stream", "yes"],
        ["model", 5], ["guided_regex", "("], ["cache_salt", ""], ["cache_salt", 7],
    ]);
    let chat = json!([
        ["messages", []], ["messages", null], ["max_tokens", 0], ["max_completion_tokens", -1], ["top_logprobs", 2],
        ["tool_choice", "required"], ["functions", [{"name": "f"}]], ["stream_options", 1],
    ]);
    let completions =
        json!([["prompt", ""], ["prompt", []], ["prompt", null], ["suffix", "x"], ["best_of", 2], ["logprobs", 21]]);
    let responses =
        json!([["previous_response_id", "resp_1"], ["background", true], ["input", []], ["truncation", "auto"]]);
    for (path, own) in [(CHAT, chat), (COMPLETIONS, completions), (RESPONSES, responses)] {
        for case in everywhere.as_array().unwrap().iter().chain(own.as_array().unwrap()) {
            let param = case[0].as_str().unwrap();
            check(path, &json!({param: case[1]}), param);
        }
    }

    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    let deep = (0..40).fold(json!({}), |inner, _| json!({"properties": {"a": inner}}));
    let unique = json!({"type": "object", "properties": {"a": {"type": "array", "uniqueItems": true}}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": unique}}]);
    for (path, fields, param) in [
        (CHAT, json!({"messages": [{"role": "wizard", "content": "Hi"}]}), "messages[0].role"),
        (CHAT, json!({"messages": [{"role": "user", "content": image}]}), "messages[0].content[0].type"),
        (CHAT, json!({"min_tokens": 9, "max_tokens": 8}), "min_tokens"),
        (CHAT, json!({"stop_token_ids": [999]}), "stop_token_ids[0]"),
        (CHAT, schema(unique), "response_format"),
        (CHAT, schema(deep), "response_format"),
        (CHAT, schema(json!({"const": "x".repeat(300_000)})), "response_format"),
        (CHAT, json!({"tools": tools, "tool_choice": "required"}), "tools"),
        (CHAT, json!({"tools": tools, "tool_choice": {"type": "function", "function": {"name": "g"}}}), "tool_choice"),
        (COMPLETIONS, json!({"prompt": [1, 999]}), "prompt[1]"),
        (COMPLETIONS, json!({"prompt": [[1], []]}), "prompt[1]"),
        (RESPONSES, json!({"tools": [{"type": "wand"}]}), "tools[0].type"),
        ("/detokenize", json!({"tokens": [-1]}), "tokens[0]"),
        ("/tokenize", json!({}), "prompt"),
    ] {
        check(path, &fields, param);
    }
    let answer = server.ask(CHAT, &merged(&valid(CHAT), json!({"stop": vec!["x".repeat(1024); 4]})));
    assert_eq!(answer["choices"][0]["message"]["content"], "a b c d e");
}

#[test]
fn an_image_or_a_sound_is_refused_with_the_reason_on_every_route() {
    let server = scripted::serve(PLAIN, &[]);
    let check = |path, fields: Value| {
        let message = error(server.post(path, &fields), 400)["message"].take();
        assert!(
            message.as_str().unwrap().contains("only the text model"),
            "{path} {:.200} got {message}",
            fields.to_string()
        );
    };
    for part in [
        json!({"type": "image_url", "image_url": {"url": "data:,"}}),
        json!({"type": "input_image", "image_url": "data:,"}),
        json!({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}),
        json!({"type": "video_url", "video_url": {"url": "data:,"}}),
        json!({"type": "input_file", "file_data": ""}),
        json!({"image_url": "data:,"}),
    ] {
        let turns = json!([{"role": "user", "content": [{"type": "text", "text": "Look"}, part]}]);
        check(CHAT, json!({"messages": turns}));
        check("/tokenize", json!({"messages": turns}));
        check(RESPONSES, json!({"input": turns}));
        check(RESPONSES, json!({"input": [part]}));
        check(RESPONSES, json!({"input": [{"type": "function_call_output", "call_id": "1", "output": [part]}]}));
        check(COMPLETIONS, json!({"prompt": ["Look", part]}));
    }
    // A photograph is larger than a conversation's text may be.
    let photograph = json!([{"type": "image_url", "image_url": {"url": "A".repeat(9 << 20)}}]);
    check(CHAT, json!({"messages": [{"role": "user", "content": photograph}]}));
    check(CHAT, json!({"messages": [{"role": "user", "content": "Look", "images": ["AAAA"]}]}));
    check(CHAT, json!({"messages": [{"role": "assistant", "audio": {"id": "1"}}]}));
    check(COMPLETIONS, json!({"prompt": "Look", "image_data": ["AAAA"]}));
    check(COMPLETIONS, json!({"prompt": {"prompt": "Look", "multi_modal_data": {"image": "AAAA"}}}));
}

#[test]
fn the_context_is_filled_exactly_and_never_trimmed() {
    let server = scripted::serve(PLAIN, &["--max-model-len", "64"]);
    let fits = server.ask(COMPLETIONS, &json!({"prompt": vec![7; 60], "max_tokens": 4, "ignore_eos": true}));
    assert_eq!(fits["usage"]["total_tokens"], 64);
    let unlimited = server.ask(CHAT, &merged(&valid(CHAT), json!({"ignore_eos": true})));
    assert_eq!(
        (&unlimited["usage"]["total_tokens"], &unlimited["choices"][0]["finish_reason"]),
        (&json!(64), &json!("length"))
    );

    let long = |bytes: usize| "word ".repeat(bytes / 5);
    for (path, fields) in [
        (COMPLETIONS, json!({"prompt": vec![7; 60], "max_tokens": 5})),
        (COMPLETIONS, json!({"prompt": ["A", long(100)], "stream": true})),
        (COMPLETIONS, json!({"prompt": long(4 << 20)})),
        (CHAT, json!({"max_tokens": u64::MAX, "stream": true})),
        (CHAT, json!({"messages": [{"role": "user", "content": long(100)}]})),
        (RESPONSES, json!({"input": long(4 << 20), "stream": true})),
    ] {
        let error = error(server.post(path, &merged(&valid(path), fields)), 400);
        assert_eq!(error["code"], "context_length_exceeded");
        assert!(error["message"].as_str().unwrap().contains("context"));
    }
}

#[test]
fn bad_bodies_routes_and_models_get_the_same_shape_of_error() {
    let server = scripted::serve(PLAIN, &["--served-model-name", "org/name"]);
    let send = |path, body: Vec<u8>| server.request(Method::POST, path).body(body).send().unwrap();
    for path in [CHAT, COMPLETIONS, RESPONSES, "/tokenize", "/detokenize"] {
        for body in [
            &b""[..],
            b"{",
            b"[]",
            b"{\"prompt\": \"\xff\"}",
            br#"{"prompt": "\ud800"}"#,
            br#"{"n": NaN}"#,
            &[b'['; 100_000],
        ] {
            assert_eq!(error(send(path, body.to_vec()), 400)["code"], "invalid_body");
        }
        assert_eq!(
            error(server.post(path, &merged(&valid(path), json!({"model": "other"}))), 404)["code"],
            "model_not_found"
        );
        error(server.get(path), 405);
    }
    error(send(COMPLETIONS, format!(r#"{{"prompt": "A", "x": [{}0]}}"#, "0,".repeat(2_100_000)).into()), 400);
    error(send(CHAT, vec![b' '; (32 << 20) + 1]), 413);
    let chunk = format!("100000\r\n{}\r\n", " ".repeat(1 << 20));
    let no_length =
        format!("POST {CHAT} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n{}", chunk.repeat(33));
    assert!(exchange(&server, &no_length).starts_with("HTTP/1.1 413"));
    let long_head = format!("GET /health HTTP/1.1\r\nHost: {}\r\n\r\n", "a".repeat(65 << 10));
    assert_eq!(exchange(&server, &long_head).split(' ').nth(1), Some("431"));
    error(server.get("/v1/nothing"), 404);
    error(server.get("/v1/models/other"), 404);
    error(server.get("/v1/models/%ff"), 400);

    let listed = server.get("/v1/models").json::<Value>().unwrap()["data"][0].take();
    assert_eq!(listed["id"], "org/name");
    for path in ["/v1/models/org/name", "/v1/models/org%2Fname"] {
        assert_eq!(server.get(path).json::<Value>().unwrap(), listed);
    }
    assert_eq!(server.ask(CHAT, &merged(&valid(CHAT), json!({"model": "org/name"})))["model"], "org/name");
}

#[test]
fn half_sent_requests_time_out() {
    let server = scripted::serve(PLAIN, &["--read-timeout", "0.5"]);
    let answer = |sent| exchange(&server, sent);
    assert_eq!(answer(""), "");
    assert_eq!(answer("POST /v1/completions HTTP/1.1\r\nHost"), "");
    let stalled = answer("POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{");
    assert!(stalled.starts_with("HTTP/1.1 408") && stalled.contains("request_timeout"), "{stalled}");
}
