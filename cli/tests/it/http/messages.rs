//! Anthropic's Messages API, and what Codex sends to OpenAI's Responses.

use reqwest::Method;
use reqwest::blocking::Response;
use serde_json::{Value, json};

use super::scripted::{self, PLAIN, Scripted, cued};
use super::server::{MESSAGES, RESPONSES, error, merged};

fn request(cue: &str) -> Value {
    let tools =
        json!([{"name": "add", "input_schema": {"type": "object"}}, {"name": "now"}, {"type": "web_search_20250305"}]);
    merged(&cued(cue), json!({"max_tokens": 1_000_000, "tools": tools}))
}

/// Asks whole and streamed, checks that both agree, and returns the message with no ids in its blocks.
#[track_caller]
fn ask(server: &Scripted, request: &Value) -> Value {
    let (mut whole, events) = (server.ask(MESSAGES, request), server.stream(MESSAGES, request));
    let (mut blocks, mut input) = (Vec::<Value>::new(), String::new());
    let [start, middle @ .., end, stop] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&start["type"], &end["type"], &stop["type"]], ["message_start", "message_delta", "message_stop"]);
    for event in middle {
        blocks.extend(event.get("content_block").cloned());
        assert_eq!(event["index"], blocks.len() - 1);
        let block = blocks.last_mut().unwrap();
        input += event["delta"]["partial_json"].as_str().unwrap_or_default();
        for key in ["text", "thinking"].into_iter().filter(|key| event["delta"][key].is_string()) {
            block[key] = [&block[key], &event["delta"][key]].map(|text| text.as_str().unwrap()).concat().into();
        }
        if event["type"] == "content_block_stop" && !input.is_empty() {
            block["input"] = serde_json::from_str(&std::mem::take(&mut input)).unwrap();
        }
    }
    for block in blocks.iter_mut().chain(whole["content"].as_array_mut().unwrap()) {
        block.as_object_mut().unwrap().shift_remove("id");
    }
    assert_eq!(whole["content"], json!(blocks));
    assert_eq!(end["delta"], json!({"stop_reason": whole["stop_reason"], "stop_sequence": whole["stop_sequence"]}));
    whole
}

#[test]
fn a_message_has_blocks_and_says_why_it_ended() {
    let server = scripted::serve(PLAIN, &[]);
    let (text, call) = (
        |text| json!({"type": "text", "text": text}),
        |name, input| json!({"type": "tool_use", "name": name, "input": input}),
    );
    let only = |kind| json!({"tool_choice": {"type": kind, "name": "now", "disable_parallel_tool_use": true}});
    for (cue, more, content, reason) in [
        ("T", json!({}), json!([{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("Yes.")]), "end_turn"),
        ("H", json!({}), json!([text("On it."), call("add", json!({"a": 1})), call("now", json!({}))]), "tool_use"),
        ("H", only("auto"), json!([text("On it."), call("add", json!({"a": 1}))]), "tool_use"),
        ("H", json!({"max_tokens": 2}), json!([text("On it."), call("add", json!({}))]), "max_tokens"),
        ("A", only("tool"), json!([call("now", json!({}))]), "tool_use"),
        ("A", json!({"stop_sequences": ["never", " d"]}), json!([text("a b c")]), "stop_sequence"),
        (
            "A",
            json!({"output_config": {"format": {"type": "json_schema", "schema": {"const": 5}}}, "tools": []}),
            json!([text("5")]),
            "end_turn",
        ),
    ] {
        let message = ask(&server, &merged(&request(cue), more));
        assert_eq!((&message["content"], &message["stop_reason"]), (&content, &json!(reason)));
        assert_eq!(message["stop_sequence"], if reason == "stop_sequence" { json!(" d") } else { Value::Null });
    }
    let begun = json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "A"}]);
    assert_eq!(ask(&server, &merged(&request("T"), json!({"messages": begun})))["content"], json!([text("a b c d e")]));
}

#[test]
fn a_history_is_the_prompt_of_the_same_chat_and_is_cached_under_its_salt() {
    let server = scripted::serve(PLAIN, &[]);
    let system = |stamp| {
        json!([{"type": "text", "text": format!("x-anthropic-billing-header: cch={stamp};")},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}])
    };
    let turns = json!([
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "1",
            "name": "add", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text",
            "text": "2"}]}, {"type": "text", "text": "So?"}]},
    ]);
    let chat = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{\"a\": 1}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        {"role": "user", "content": "So?"},
    ]);
    let count = server.ask("/tokenize", &json!({"messages": chat}))["count"].as_u64().unwrap();
    let request =
        |stamp, salt| json!({"system": system(stamp), "messages": turns, "max_tokens": 1, "cache_salt": salt});
    assert_eq!(server.ask("/v1/messages/count_tokens", &request(1, "a")), json!({"input_tokens": count}));
    for (stamp, salt, cached) in [(1, "a", 0), (2, "a", (count - 1) / 16 * 16), (3, "b", 0)] {
        let usage = server.ask(MESSAGES, &request(stamp, salt))["usage"].take();
        assert_eq!([&usage["input_tokens"], &usage["cache_read_input_tokens"]], [count - cached, cached]);
    }
}

#[test]
fn errors_have_anthropics_shape_and_the_key_may_come_in_its_header() {
    let server = scripted::serve(PLAIN, &["--api-key", "key", "--max-model-len", "64"]);
    let send = |path, key: &str, more| {
        server
            .request(Method::POST, path)
            .header("x-api-key", key)
            .json(&merged(&merged(&cued("A"), json!({"max_tokens": 9})), more))
            .send()
            .unwrap()
    };
    let check = |response: Response, status: u16, kind: &str, words: &str| {
        assert_eq!(response.status(), status);
        let ids = ["request-id", "x-request-id"].map(|name| response.headers()[name].to_str().unwrap().to_owned());
        let body: Value = response.json().unwrap();
        assert_eq!(json!(ids), json!([body["request_id"], body["request_id"]]));
        assert_eq!([&body["type"], &body["error"]["type"]], ["error", kind]);
        assert!(body["error"]["message"].as_str().unwrap().contains(words), "{body}");
    };
    let saying = |content| json!({"messages": [{"role": "user", "content": content}]});
    assert_eq!(send("/v1/messages?beta=true", "key", json!({})).status(), 200);
    check(send(MESSAGES, "other", json!({})), 401, "authentication_error", "key");
    check(send(MESSAGES, "key", json!({"model": "other"})), 404, "not_found_error", "other");
    check(send(MESSAGES, "key", json!({"max_tokens": null})), 400, "invalid_request_error", "max_tokens");
    check(send(MESSAGES, "key", saying(json!("word ".repeat(99)))), 400, "invalid_request_error", "prompt is too long");
    for path in [MESSAGES, "/v1/messages/count_tokens"] {
        let image = json!([{"type": "image", "source": {}}]);
        for content in [json!([{"type": "tool_result", "tool_use_id": "1", "content": image}]), image] {
            check(send(path, "key", saying(content)), 400, "invalid_request_error", "only the text model");
        }
    }
}

#[test]
fn responses_take_the_tools_that_codex_offers() {
    let script = "<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"a\\¦n\\ud83c¦\\udf0d\\\\\"}}\n</tool_call>\n\
                  ¦<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": ¦1}}\n</tool_call>";
    let server = scripted::recite(PLAIN, &[], script, &["--stream-tool-calls"]);
    let request = |a: Value| {
        let add = json!({"type": "function", "name": "add", "parameters": {"properties": {"a": a}, "required": ["a"],
            "additionalProperties": false}});
        let tools = json!([
            {"type": "web_search"},
            {"type": "custom", "name": "patch", "format": {"type": "text"}},
            {"type": "namespace", "name": "sums", "description": "Arithmetic", "tools": [add]},
        ]);
        merged(&cued("A"), json!({"input": "Go", "tools": tools, "max_output_tokens": 999}))
    };
    // The script passes 1. A schema holds with no `strict`, unless it cannot be enforced.
    let unenforceable = request(json!({"not": {"const": 1}}));
    let mut output = server.ask(RESPONSES, &unenforceable)["output"].as_array().unwrap().clone();
    assert_eq!([&output[0]["type"], &output[0]["name"], &output[0]["input"]], ["custom_tool_call", "patch", "a\n🌍\\"]);
    assert!(output[0]["id"].as_str().unwrap().starts_with("ctc_") && output[0]["status"] == "completed");
    assert_eq!([&output[1]["namespace"], &output[1]["name"], &output[1]["arguments"]], ["sums", "add", "{\"a\": 1}"]);
    let events = server.stream(RESPONSES, &unenforceable);
    let deltas = events.iter().filter(|event| event["type"] == "response.custom_tool_call_input.delta");
    assert_eq!(deltas.map(|event| event["delta"].as_str().unwrap()).collect::<Vec<_>>(), ["a", "\n", "🌍\\"]);

    let input =
        json!([{"type": "additional_tools", "tools": unenforceable["tools"]}, {"role": "user", "content": "Go"}]);
    let later = server.ask(RESPONSES, &merged(&unenforceable, json!({"input": input, "tools": null})));
    assert_eq!([&later["output"][0]["input"], &later["output"][1]["namespace"]], ["a\n🌍\\", "sums"]);

    let direct = scripted::serve(PLAIN, &[]);
    let held =
        direct.ask(RESPONSES, &merged(&request(json!({"const": 7})), json!({"chat_template_kwargs": {"cue": "H"}})));
    assert_eq!(
        serde_json::from_str::<Value>(held["output"][1]["arguments"].as_str().unwrap()).unwrap(),
        json!({"a": 7})
    );

    output.push(json!({"type": "custom_tool_call_output", "call_id": output[0]["call_id"], "output": "Done"}));
    assert_eq!(server.ask(RESPONSES, &merged(&unenforceable, json!({"input": output})))["status"], "completed");
}

#[test]
fn a_message_leaves_out_what_only_anthropic_acts_on() {
    let server = scripted::serve(PLAIN, &[]);
    let count = |tool: Value, hosted: &[Value], result: Value| {
        let call = json!({"type": "tool_use", "id": "1", "name": "add", "input": {}});
        let result = merged(&json!({"type": "tool_result", "tool_use_id": "1", "content": "No"}), result);
        let turns = json!([
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": ([hosted, &[call]].concat())},
            {"role": "user", "content": [result]},
        ]);
        let request = json!({"messages": turns, "tools": [merged(&json!({"name": "add"}), tool)]});
        server.ask("/v1/messages/count_tokens", &request)["input_tokens"].as_u64().unwrap()
    };
    let plain = count(json!({}), &[], json!({}));
    let hints = json!({"eager_input_streaming": true, "defer_loading": false, "allowed_callers": ["direct"]});
    assert_eq!(count(hints, &[], json!({})), plain);
    let hosted = [
        json!({"type": "server_tool_use", "id": "2", "name": "web_search", "input": {}}),
        json!({"type": "web_search_tool_result", "tool_use_id": "2", "content": []}),
    ];
    assert_eq!(count(json!({}), &hosted, json!({})), plain);
    for failed in [json!({"is_error": true}), json!({"status": "failed"})] {
        assert_eq!(count(json!({}), &[], failed), plain + "Error: ".len() as u64);
    }
}

#[test]
fn a_response_leaves_out_what_only_openai_runs() {
    let server = scripted::serve(PLAIN, &[]);
    let (function, mcp) = (json!({"type": "function", "name": "add"}), json!({"type": "mcp", "server_label": "a"}));
    let turns = [json!({"role": "user", "content": "Go"}), json!({"type": "function_call_output", "output": "2"})];
    let plain = json!({"input": turns, "tools": [function], "max_output_tokens": 1});
    let count = |more| server.ask(RESPONSES, &merged(&plain, more))["usage"]["input_tokens"].take();
    let after = |item| json!({"input": [turns[0], turns[1], item]});
    for more in [
        json!({"tools": [function, {"type": "clock"}, {"type": "programmatic_tool_calling"}]}),
        json!({"tools": [function, mcp], "tool_choice": {"type": "allowed_tools", "tools": [function, mcp]}}),
        after(json!({"type": "web_search_call", "status": "completed"})),
        after(json!({"type": "mcp_call", "name": "f", "arguments": "{}", "output": "3"})),
        after(json!({"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "3"}]})),
    ] {
        assert_eq!(count(more), count(json!({})));
    }
    let screenshot = after(json!({"type": "computer_call_output", "output": {"type": "computer_screenshot"}}));
    assert_eq!(error(server.post(RESPONSES, &merged(&plain, screenshot)), 400)["param"], "input[2].output.type");
}

#[test]
fn a_message_may_only_fill_the_cache_or_end_with_the_context() {
    let server = scripted::serve(PLAIN, &["--max-model-len", "64"]);
    let turns = json!([{"role": "user", "content": "word ".repeat(8)}]);
    let request = |limit| merged(&cued("T"), json!({"messages": turns, "ignore_eos": true, "max_tokens": limit}));
    let warmed = server.ask(MESSAGES, &request(0));
    assert_eq!(
        json!([warmed["content"], warmed["stop_reason"], warmed["usage"]["output_tokens"]]),
        json!([[], "max_tokens", 0])
    );
    let room = 64 - warmed["usage"]["input_tokens"].as_u64().unwrap();
    assert_eq!(server.ask(MESSAGES, &request(1))["usage"]["cache_read_input_tokens"], 48);
    for (limit, reason) in [(room, "max_tokens"), (room + 1, "model_context_window_exceeded")] {
        let message = ask(&server, &request(limit));
        assert_eq!(json!([message["stop_reason"], message["usage"]["output_tokens"]]), json!([reason, room]));
        assert_eq!(message["usage"]["output_tokens_details"]["thinking_tokens"], 3);
    }
    assert_eq!(server.post(MESSAGES, &merged(&request(0), json!({"stream": true}))).status(), 400);
}
