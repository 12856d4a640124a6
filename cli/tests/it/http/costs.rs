//! Requests that cost more than their size.
#![cfg(target_os = "linux")]

use std::io::Write;
use std::net::TcpStream;
use std::thread;

use serde_json::{Value, json};

use super::metered::{MAX_GROWTH_MIB, leave_room, measure, send, serve};
use super::scripted::{Scripted, cued, endless};
use super::server::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, eventually, merged};

const MIB: usize = 1 << 20;

/// A request that is served, or else refused with a 400 that has these words.
#[track_caller]
fn check(server: &Scripted, name: &str, path: &str, body: impl ToString, refusal: Option<&str>) {
    let (status, text) = send(server, name, path, body.to_string());
    let is_right =
        refusal.map_or(status == 200 && !text.contains(r#""error":{"#), |words| status == 400 && text.contains(words));
    assert!(is_right, "{name} got {status}: {text:.400}");
}

fn chat(fields: Value) -> Value {
    merged(&merged(&cued("A"), json!({"max_tokens": 2})), fields)
}

fn format(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}})
}

/// The text of `body`, with `count` times `item` in place of each `"MANY"`.
fn with_many(body: Value, item: &str, count: usize) -> String {
    body.to_string().replace(r#""MANY""#, &format!("{}{item}", format!("{item},").repeat(count - 1)))
}

fn numbered(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|index| (format!("p{index}"), value(index))).collect()
}

fn reference(index: usize) -> String {
    format!("#/$defs/p{index}")
}

/// Thirty definitions, each of which has the next one twice.
fn doubling(member: impl Fn(String) -> Value) -> Value {
    let level = |index| json!({"type": "object", "properties": numbered(2, |_| member(reference(index + 1)))});
    json!({"$defs": numbered(31, |index| if index < 30 { level(index) } else { json!({"type": "object"}) }), "$ref": reference(0)})
}

fn at_least_one_of(count: usize) -> Value {
    let properties = numbered(count, |_| json!({"type": "boolean"}));
    json!({"type": "object", "properties": properties, "minProperties": 1, "additionalProperties": false})
}

fn words(count: usize) -> Value {
    json!({"enum": (0..count).map(|index| format!("w{}", index * 7919)).collect::<Value>()})
}

#[test]
fn a_schema_is_reckoned_before_it_is_compiled() {
    let server = serve(&[]);
    let too_large = Some("multiplied out");
    let beside = doubling(|next| json!({"type": "object", "$ref": next}));
    let by_anchor = doubling(|next| json!({"type": "object", "$ref": next.replace("$defs", "%24defs")}));
    let hidden = beside.to_string().replace("$defs", "default").parse().unwrap();
    let long_name = json!({"enum": ["x".repeat(100_000)]});
    let named = numbered(2000, |_| json!({"propertyNames": {"$ref": "#/$defs/name"}}));
    let long_options = json!({"allOf": [{"const": "x".repeat(100_000)}, words(10_000)]});
    let required: Value = (0..4000).map(|index| format!("p{index}")).collect();
    let nested = format!("^{}a{}$", "(".repeat(20), "b?){1,9}".repeat(20));
    let keyed = json!({"patternProperties": {nested: {}}, "properties": {"a".repeat(200): {}}});
    let chain = numbered(7000, |index| if index < 6999 { json!({"$ref": reference(index + 1)}) } else { json!({}) });
    let references = numbered(3000, |_| json!({"$ref": "#"}));
    let model =
        |_| json!({"type": "object", "properties": numbered(20, |_| json!({"type": "string", "maxLength": 99}))});
    let models = numbered(100, |index| json!({"allOf": [{"$ref": reference(index % 20)}], "type": "object"}));
    for (name, schema, refusal) in [
        ("keywords beside references", beside.clone(), too_large),
        ("references spelled otherwise", by_anchor, too_large),
        ("references into data", hidden, too_large),
        ("references under allOf", doubling(|next| json!({"allOf": [{"type": "object"}, {"$ref": next}]})), too_large),
        ("plain references", doubling(|next| json!({"$ref": next, "description": "a"})), None),
        ("names copied into each object", json!({"$defs": {"name": long_name}, "properties": named}), too_large),
        ("a constant copied into each option", long_options, too_large),
        ("a schema copied for each key", json!({"required": required, "additionalProperties": words(9000)}), too_large),
        ("a long base", json!({"$id": format!("a:/{}", "b".repeat(99_999)), "properties": references}), Some("$id")),
        ("Unicode classes", json!({"type": "string", "pattern": r"\p{L}".repeat(40_000)}), too_large),
        (
            "cases of every character",
            json!({"pattern": format!("(?i){}", r"[\x00-\x{10ffff}]".repeat(700))}),
            too_large,
        ),
        (
            "a costly pattern that nothing refers to",
            json!({"$defs": {"a": {"pattern": r"\p{L}".repeat(40_000)}}}),
            too_large,
        ),
        ("a large divisor", json!({"type": "integer", "multipleOf": 399_999_959}), Some("too many states")),
        ("a pattern tried on a name", keyed, Some("too many states")),
        (
            "huge counts",
            json!({"anyOf": (0..2500).map(|less| json!({"maxItems": u64::MAX - less})).collect::<Value>()}),
            too_large,
        ),
        ("a chain of references", json!({"$defs": chain, "$ref": reference(0)}), Some("levels deep")),
        ("minProperties over 400", at_least_one_of(400), too_large),
        ("minProperties over 30", at_least_one_of(30), None),
        (
            "2,000 properties by reference",
            json!({"$defs": numbered(20, model), "type": "object", "properties": models}),
            None,
        ),
    ] {
        check(&server, name, CHAT, chat(format(schema)), refusal);
    }
    let tool =
        |name: &str, parameters| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    let forced = |tools: Value| chat(json!({"tools": tools, "tool_choice": "required"}));
    check(&server, "one costly tool", CHAT, forced(json!([tool("f", beside)])), Some("parameters of `f`"));
    let tools = (0..30).map(|index| tool(&format!("f{index}"), at_least_one_of(100))).collect();
    check(&server, "tools that are costly together", CHAT, forced(tools), too_large);
}

#[test]
fn grammars_and_the_requests_of_agents_are_bounded_too() {
    let server = serve(&["--tool-call-parser", "gemma4"]);
    let doubled = |name: &str| {
        let rules: String = (0..40).map(|at| format!("{name}{at}: {name}{0} {name}{0}\n", at + 1)).collect();
        json!({"grammar": format!("start: {name}0\n{rules}{name}40: \"a\" | \"b\"")})
    };
    let choices: Value = (0..4096).map(|index| format!("{index:x}{index:09}")).collect();
    let sets = numbered(300, |_| json!({"type": "array", "uniqueItems": true, "items": words(9)}));
    let tool = |schema| json!({"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}});
    let copied = numbered(500, |_| json!({"$ref": "#/$defs/a"}));
    let result = json!({"type": "tool_result", "tool_use_id": "1"});
    let results = json!({"role": "user", "content": vec![result; 9000]});
    for (name, path, fields, refusal) in [
        ("Unicode classes in a regex", CHAT, json!({"guided_regex": r"\p{L}".repeat(12_000)}), Some("multiplied out")),
        ("terminals that double", CHAT, doubled("T"), Some("multiplied out")),
        (
            "optional parts",
            CHAT,
            json!({"grammar": format!("start: {}", "\"a\"? ".repeat(12_000))}),
            Some("multiplied out"),
        ),
        (
            "combined patterns",
            CHAT,
            json!({"grammar": format!("start: T\nT: /a+/{}", " & /.*a.{9}/".repeat(300))}),
            Some("multiplied out"),
        ),
        ("optional letters", CHAT, json!({"guided_regex": "a?(a|)".repeat(10_000)}), Some("multiplied out")),
        ("rules that double", CHAT, doubled("r"), None),
        ("nested counts", CHAT, json!({"grammar": "start: ((a{9999}){9999}){9999}\na: \"a\""}), None),
        ("the most choices", CHAT, json!({"guided_choice": choices}), None),
        ("many sets", CHAT, format(json!({"properties": sets})), Some("multiplied out")),
        (
            "definitions for each parameter",
            MESSAGES,
            tool(json!({"$defs": {"a": {"const": [words(3000)]}}, "properties": copied})),
            Some("at most"),
        ),
        ("many results", MESSAGES, json!({"messages": [results, results]}), Some("turns and results")),
    ] {
        check(&server, name, path, chat(fields), refusal);
    }
}

#[test]
fn replies_share_what_they_have_in_common() {
    let server = serve(&["--max-num-seqs", "256", "--speculate", "ngram"]);
    let many = |fields| merged(&json!({"prompt": vec!["A"; 8], "n": 128, "max_tokens": 2}), fields);
    let stops: Value = (0..64).map(|index| format!("{index:4096}")).collect();
    check(&server, "stop strings", COMPLETIONS, many(json!({"stop": stops})), None);
    check(&server, "a large enum", COMPLETIONS, many(format(words(20_000))), None);

    let long = merged(&cued("A"), json!({"messages": [{"role": "user", "content": "word ".repeat(50_000)}], "n": 128}));
    let (_stream, mib, _) = measure(&server, || server.open(CHAT, &long));
    assert!(mib <= MAX_GROWTH_MIB, "{mib} MiB for replies to a long prompt");
}

#[test]
fn a_conversation_is_bounded_by_what_it_becomes() {
    let server = serve(&[]);
    let call = |name: &str, arguments: &str| json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]});
    let result = r#"{"role": "tool", "tool_call_id": "1", "content": "4"}"#;
    let results = |name: &str| with_many(chat(json!({"messages": [call(name, "{}"), "MANY"]})), result, 9000);
    check(&server, "a long name", CHAT, results(&"f".repeat(400_000)), Some("function.name"));
    check(&server, "the longest name", CHAT, results(&"f".repeat(1024)), Some("context length"));

    let (object, too_many) = (r#"{"a":1}"#, Some("values"));
    let kwargs = |count| with_many(chat(json!({"chat_template_kwargs": {"cue": "<", "x": ["MANY"]}})), object, count);
    check(&server, "a million objects", CHAT, kwargs(1_000_000), too_many);
    check(&server, "as many objects as a body may hold", CHAT, kwargs(230_000), too_many);
    check(&server, "as many objects as a conversation may hold", CHAT, kwargs(58_000), None);
    let metadata = with_many(json!({"input": "Go", "metadata": {"x": ["MANY"]}, "stream": true}), object, 230_000);
    check(&server, "objects that a response repeats", RESPONSES, metadata, too_many);
    let inner = with_many(json!({"x": ["MANY"]}), object, 20_000);
    check(&server, "objects in arguments", CHAT, chat(json!({"messages": vec![call("f", &inner); 50]})), too_many);

    let says = |text: String| chat(json!({"messages": [{"role": "user", "content": text}]}));
    check(&server, "too much text", CHAT, says("x".repeat(31 * MIB)), Some("context_length_exceeded"));
    check(&server, "text that is all guarded", CHAT, says("<".repeat(8 * MIB - 99)), Some("context_length_exceeded"));
    let gaps = chat(json!({"messages": ["MANY"], "chat_template_kwargs": {"gap": "x".repeat(100_000)}}));
    check(
        &server,
        "a variable in each turn",
        CHAT,
        with_many(gaps, r#"{"role": "user", "content": ""}"#, 9000),
        Some("16 MiB"),
    );
    let deep = (0..90).fold(json!("MANY"), |inner, _| json!([inner]));
    let tools = chat(json!({"tools": [{"type": "function", "function": {"name": "f", "x": deep}}]}));
    check(&server, "indentation", CHAT, with_many(tools, "0", 300_000), Some("too large"));
}

#[test]
fn tokenizing_and_its_reverse_are_bounded() {
    let server = serve(&[]);
    check(&server, "spaces", "/tokenize", json!({"prompt": " ".repeat(5 * MIB)}), Some("no word ends"));
    check(&server, "a million tokens", "/tokenize", json!({"prompt": "a. ".repeat(340_000)}), None);
    check(
        &server,
        "two million ids",
        COMPLETIONS,
        with_many(json!({"prompt": ["MANY"]}), "7", 1 << 21),
        Some("context"),
    );
    let long = server.ask(COMPLETIONS, &json!({"prompt": "H", "temperature": 0, "logprobs": 0, "max_tokens": 4}));
    assert!(long["choices"][0]["logprobs"]["tokens"][3].as_str().unwrap().len() > 50);
    // The scripts' pieces follow the 256 bytes in the vocabulary, and this is that one.
    let ids = with_many(json!({"tokens": ["MANY"]}), "270", MIB);
    check(&server, "long tokens", "/detokenize", ids, Some("16 MiB"));
}

#[test]
fn an_answer_is_bounded_and_written_without_copies() {
    let server = serve(&["--max-num-seqs", "128"]);
    let echo = json!({"prompt": vec![7; 30_000], "n": 128, "echo": true, "logprobs": 5, "max_tokens": 0});
    check(&server, "echoes with scores", COMPLETIONS, echo, Some("answer_too_large"));
    // Each token is the longest piece of a script, and each has 20 alternatives.
    let scored = json!({"top_logprobs": 20, "logit_bias": {"270": 100}, "ignore_eos": true});
    let replies = chat(merged(&scored, json!({"logprobs": true, "n": 128, "max_tokens": 2000})));
    check(&server, "replies with scores", CHAT, replies, Some("answer_too_large"));
    let response = merged(&scored, json!({"input": "Go", "max_output_tokens": 4000, "stream": true}));
    check(&server, "a response with scores", RESPONSES, response, None);
}

#[test]
fn cheap_requests_pass_costly_ones_whose_work_is_dropped_when_they_leave() {
    let server = serve(&[]);
    let cheap = chat(json!({"response_format": {"type": "json_object"}}));
    let middling = json!({"prompt": "word ".repeat(30_000)});
    for (path, costly, other_path, other) in [
        (CHAT, chat(format(at_least_one_of(150))), CHAT, &cheap),
        ("/tokenize", json!({"prompt": "a. ".repeat(2 * MIB)}), "/tokenize", &middling),
    ] {
        let (_, _, seconds_each) = measure(&server, || server.post(path, &costly).text().unwrap());
        let body = costly.to_string();
        let request = format!("POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        let (_, mib, seconds) = measure(&server, || {
            let connect = |_| TcpStream::connect(&server.address).unwrap();
            let mut connections: Vec<_> = (0..10).map(connect).collect();
            connections.iter_mut().for_each(|connection| connection.write_all(request.as_bytes()).unwrap());
            server.ask(other_path, other);
            drop(connections);
            // This one waits for whatever work is left in their lane.
            server.post(path, &costly).text().unwrap();
        });
        assert!(
            mib <= MAX_GROWTH_MIB && seconds < 6.0 * seconds_each,
            "{path}: {mib} MiB, {seconds} s, {seconds_each} s each"
        );
    }
}

#[test]
fn schemas_take_turns_where_there_is_room_for_one_compiler() {
    let server = &serve(&[]);
    let request = |fields| chat(format(at_least_one_of(fields)));
    leave_room(server, 100);
    let refusal = server.post(CHAT, &request(2));
    assert_eq!(refusal.status(), 503);
    assert!(refusal.text().unwrap().contains("256 MiB"));

    leave_room(server, 480);
    thread::scope(|scope| (10..18).for_each(|fields| drop(scope.spawn(move || server.ask(CHAT, &request(fields))))));
}

#[test]
fn a_burst_is_queued_only_as_far_as_the_cache_and_the_queue_allow() {
    let server = serve(&["--max-queue", "4", "--max-model-len", "65536", "--kv-cache-tokens", "65536"]);
    let request =
        |index| merged(&endless(), json!({"prompt": vec![index; 33_000], "max_tokens": 32_000, "stream": true}));
    let responses: Vec<_> = thread::scope(|scope| {
        let (server, requests) = (&server, (0..16).map(request));
        let clients: Vec<_> = requests.map(|request| scope.spawn(move || server.post(COMPLETIONS, &request))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    let count = |status: u16| responses.iter().filter(|response| response.status() == status).count();
    assert_eq!((count(200), count(429)), (5, 11));
    drop(responses);
    eventually("the queue is empty", || server.metric("requests_waiting") + server.metric("requests_running") == 0.0);
    check(&server, "more replies than can ever wait", CHAT, chat(json!({"n": 128})), Some("--max-queue"));
}

#[test]
fn the_first_scrape_takes_little_memory() {
    let server = serve(&[]);
    let has_ceiling = || server.get("/metrics").text().unwrap().contains("bandwidth_ceiling");
    let ((), mib, _) = measure(&server, || eventually("the ceiling is measured", has_ceiling));
    assert!(mib < 100, "{mib} MiB");
}
