//! Reasoning, tool calls and responses.

use serde_json::{Value, json};

use super::scripted::{self, PLAIN, Scripted, cued};
use super::server::{CHAT, RESPONSES, error, joined, merged, pieces};

/// A template that writes tools, calls and results itself. `MARK` tells its convention and `RULE` what it refuses.
const WITH_TOOLS: &str = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}\
    <|start|>{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}\
    {% if RULE %}{{ raise_exception('refused') }}{% endif %}MARK{{ call.function | tojson }}\
    {% endfor %}<|end|>{% endfor %}{{ cue }}";

/// A server for each convention and one whose template has no tools, with the cue for its two calls.
fn servers() -> impl Iterator<Item = (Scripted, &'static str)> {
    let template = |mark, rule| WITH_TOOLS.replace("MARK", mark).replace("RULE", rule);
    [
        (template("<tool_call>", "false"), "H"),
        (template("{# ipython #}", "m.tool_calls | length > 1"), "L"),
        (template("[TOOL_CALLS]", "call.id | length != 9"), "M"),
        (PLAIN.to_owned(), "H"),
    ]
    .into_iter()
    .map(|(template, cue)| (scripted::serve(&template, &[]), cue))
}

fn functions(a: Value, strict: bool) -> [Value; 2] {
    let parameters = json!({"type": "object", "properties": {"a": a}, "required": ["a"]});
    [
        json!({"name": "add", "parameters": parameters, "strict": strict}),
        json!({"name": "now", "description": "The time"}),
    ]
}

fn with_tools(cue: &str, functions: [Value; 2]) -> Value {
    merged(&cued(cue), json!({"tools": functions.map(|function| json!({"type": "function", "function": function}))}))
}

/// Asks whole and streamed, checks that both agree, and returns the choice and its calls as `[name, arguments]`.
#[track_caller]
pub fn ask(server: &Scripted, request: &Value) -> (Value, Value) {
    let choice = server.ask(CHAT, request)["choices"][0].take();
    let chunks = server.stream(CHAT, request);
    for key in ["content", "reasoning_content"] {
        assert_eq!(joined(&chunks, 0, &format!("/delta/{key}")), choice["message"][key].as_str().unwrap_or(""));
    }
    assert_eq!(pieces(&chunks, 0, "/finish_reason"), [&choice["finish_reason"]]);
    let mut streamed: Vec<(Value, String)> = Vec::new();
    for piece in pieces(&chunks, 0, "/delta/tool_calls/0") {
        let is_first = piece["index"] == streamed.len();
        assert_eq!([piece["id"].is_string(), piece["type"] == "function"], [is_first; 2]);
        streamed.extend(is_first.then(|| (piece["function"]["name"].clone(), String::new())));
        streamed[piece["index"].as_u64().unwrap() as usize].1 += piece["function"]["arguments"].as_str().unwrap();
    }
    let calls = choice["message"]["tool_calls"].as_array().into_iter().flatten();
    let whole: Value = calls.map(|call| json!([call["function"]["name"], call["function"]["arguments"]])).collect();
    assert_eq!(whole, json!(streamed));
    let parse = |(name, arguments): (_, String)| json!([name, serde_json::from_str::<Value>(&arguments).unwrap()]);
    (choice, streamed.into_iter().map(parse).collect())
}

#[test]
fn calls_are_parsed_and_their_results_fed_back() {
    for (server, cue) in servers() {
        let request = with_tools(cue, functions(json!({"type": "integer"}), false));
        let (choice, calls) = ask(&server, &request);
        assert_eq!(calls, json!([["add", {"a": 1}], ["now", {}]]), "{cue}");
        assert_eq!(choice["finish_reason"], "tool_calls");
        assert_eq!(choice["message"]["content"], if cue == "H" { json!("On it.") } else { Value::Null });
        assert_eq!(
            ask(&server, &merged(&request, json!({"parallel_tool_calls": false}))).1,
            json!([["add", {"a": 1}]])
        );
        assert_eq!(ask(&server, &merged(&request, json!({"tool_choice": "none"}))).1, json!([]));
        assert_eq!(ask(&server, &with_tools(cue, functions(json!({"type": "integer"}), true))).1, calls);

        let made = &choice["message"]["tool_calls"];
        let result = |index: usize, text| json!({"role": "tool", "tool_call_id": made[index]["id"], "content": text});
        let asks = json!({"role": "assistant", "tool_calls": made});
        let history = json!([request["messages"][0], asks, result(0, "two"), result(1, "noon")]);
        let tokens = server.ask("/tokenize", &merged(&request, json!({"messages": history})));
        let prompt = server.ask("/detokenize", &tokens)["prompt"].as_str().unwrap().to_owned();
        let words = ["The time", r#""a": 1}"#, "two", "noon"];
        let places = words.map(|word| prompt.find(word).or(prompt.find(&word.replace(' ', ""))).expect(&prompt));
        assert!(places.is_sorted(), "{prompt}");
    }
}

#[test]
fn grammars_force_calls_that_fit_on_a_model_that_would_not_make_them() {
    for (server, cue) in servers() {
        let seven = || functions(json!({"const": 7}), true);
        let request = merged(&with_tools("A", seven()), json!({"temperature": 1, "seed": 1}));
        let named = json!({"tool_choice": {"type": "function", "function": {"name": "add"}}});
        let (choice, calls) = ask(&server, &merged(&request, named.clone()));
        assert_eq!((calls, &choice["finish_reason"]), (json!([["add", {"a": 7}]]), &json!("tool_calls")));

        let cut = server.ask(CHAT, &merged(&merged(&request, named), json!({"stop": "7"})));
        assert_eq!(cut["choices"][0]["finish_reason"], "stop");

        // With the stop token and the closing bracket out of favour, the model goes on calling.
        let end = server.ask("/tokenize", &json!({"prompt": "<|end|>"}))["tokens"][1].to_string();
        let eager = json!({"tool_choice": "required", "logit_bias": {end: -100, "93": -100}});
        for (parallel, count) in [(true, 2..=16), (false, 1..=1)] {
            let (_, calls) =
                ask(&server, &merged(&merged(&request, eager.clone()), json!({"parallel_tool_calls": parallel})));
            assert!(count.contains(&calls.as_array().unwrap().len()), "{calls}");
            assert!(
                calls
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|call| [json!(["add", {"a": 7}]), json!(["now", {}])].contains(call))
            );
        }

        // The script passes 1, which a strict function does not allow. Text needs no call.
        let strict = merged(&with_tools(cue, seven()), json!({"tools": [request["tools"][0]]}));
        assert_eq!(ask(&server, &strict).1[0], json!(["add", {"a": 7}]));
        assert_eq!(ask(&server, &request).0["message"]["content"], "a b c d e");

        let format = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": {"name": "add"}}}});
        let either =
            |bias| ask(&server, &merged(&request, json!({"response_format": format, "logit_bias": {"123": bias}})));
        let answer: Value = serde_json::from_str(either(100).0["message"]["content"].as_str().unwrap()).unwrap();
        assert_eq!(answer, json!({"name": "add"}));
        assert_eq!(either(-100).0["finish_reason"], "tool_calls");
    }
}

#[test]
fn a_strict_function_leaves_reasoning_and_text_alone() {
    for (server, convention) in servers() {
        let request = |cue| {
            let mut request = with_tools(cue, functions(json!({"const": 7}), true));
            // Calls without a marker take a rule for each function, and must work with as many as are allowed.
            let count = if convention == "L" && ["W", "X"].contains(&cue) { 254 } else { 0 };
            let others = (0..count).map(|index| json!({"type": "function", "function": {"name": format!("f{index}")}}));
            request["tools"].as_array_mut().unwrap().extend(others);
            merged(&request, json!({"parallel_tool_calls": false}))
        };
        let seven = json!([["add", {"a": 7}]]);
        for (cue, content) in [("T", "Yes."), ("V", "<b>Hi</b>"), ("W", r#"{"name": "Ada"}"#), ("?", "")] {
            let (choice, calls) = ask(&server, &request(cue));
            assert_eq!((&choice["message"]["content"], calls), (&json!(content), json!([])), "{convention}");
        }
        // The second prompt opens the thinking itself.
        for cue in ["U", "<think>\t"] {
            let (choice, calls) = ask(&server, &request(cue));
            assert_eq!(choice["message"]["reasoning_content"], "Use <tool_call> tags.");
            assert_eq!(calls, if convention == "H" { seven.clone() } else { json!([]) });
        }
        assert_eq!(ask(&server, &request("X")).1, if convention == "L" { seven } else { json!([]) });
    }
}

#[test]
fn a_refused_schema_is_named() {
    let server = scripted::serve(PLAIN, &[]);
    let unique = json!({"type": "array", "uniqueItems": true});
    let format = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let [bad, good] = functions(unique.clone(), true);
    let request = with_tools("A", [good, bad]);
    for (more, param, start) in [
        (json!({}), "tools", "in the parameters of `add`, the schema"),
        (json!({"tool_choice": "required"}), "tools", "in the parameters of `add`, the schema"),
        (format(json!({})), "tools", "in the parameters of `add`, the schema"),
        (format(unique), "response_format", "the schema"),
    ] {
        let error = error(server.post(CHAT, &merged(&request, more)), 400);
        assert_eq!(error["param"], param);
        assert_eq!(error["message"], format!("{start} cannot be enforced: Unimplemented keys: [\"uniqueItems\"]"));
    }
}

#[test]
fn mistrals_later_form_is_read_and_enforced() {
    let server = scripted::serve(&WITH_TOOLS.replace("MARK", "[TOOL_CALLS][ARGS]").replace("RULE", "false"), &[]);
    let request = with_tools("N", functions(json!({"const": 7}), false));
    assert_eq!(ask(&server, &request).1, json!([["add", {"a": 1}], ["now", {}]]));
    let (seven, marker) = (json!(["add", {"a": 7}]), server.ask("/tokenize", &json!({"prompt": "[TOOL_CALLS]"})));
    let add = json!({"type": "function", "function": {"name": "add"}});
    assert_eq!(ask(&server, &merged(&request, json!({"tool_choice": add}))).1, json!([seven]));
    let eager = json!({marker["tokens"][1].to_string(): 100});
    let only_add = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [add]}});
    let forced = merged(&request, json!({"tool_choice": only_add, "logit_bias": eager}));
    assert_eq!(ask(&server, &forced).1, json!(vec![&seven; 16]));
    let strict = merged(&with_tools("A", functions(json!({"const": 7}), true)), json!({"logit_bias": eager}));
    assert_eq!(ask(&server, &merged(&strict, json!({"tools": [strict["tools"][0]]}))).1, json!(vec![&seven; 16]));
}

#[test]
fn thinking_is_kept_apart_from_the_answer() {
    let server = scripted::serve(PLAIN, &[]);
    // The second prompt opens the thinking itself.
    for cue in ["T", "<think>"] {
        let open = merged(
            &cued(cue),
            json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 5}}}}),
        );
        assert_eq!(ask(&server, &open).0["message"]["content"], "5");
    }
    let message = ask(&server, &cued("T")).0["message"].take();
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm.", "Yes."]);
    let inside = merged(&cued("<think>"), json!({"logit_bias": {"120": 100}, "max_tokens": 2}));
    assert_eq!(ask(&server, &inside).0["message"]["reasoning_content"], "xx");
}

#[test]
fn responses_stream_their_items_in_order_and_take_them_back() {
    let server = scripted::serve(&WITH_TOOLS.replace("MARK", "<tool_call>").replace("RULE", "false"), &[]);
    let tools = functions(json!({}), false).map(|function| merged(&function, json!({"type": "function"})));
    let request = |cue| merged(&cued(cue), json!({"input": "Go", "tools": tools}));
    let text = |kind| {
        format!("output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done")
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    for (cue, items) in [
        ("T", format!("{} {}", text("reasoning_text"), text("output_text"))),
        ("H", format!("{} {call} {call}", text("output_text"))),
    ] {
        let events = server.stream(RESPONSES, &request(cue));
        let names: Vec<_> = events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
        assert_eq!(names.join(" "), format!("created in_progress {items} completed"));
        let output = &events.last().unwrap()["response"]["output"];
        for (number, event) in events.iter().enumerate() {
            assert_eq!(event["sequence_number"], number);
            if let Some(id) = event.get("item_id") {
                assert_eq!(&output[event["output_index"].as_u64().unwrap() as usize]["id"], id);
            }
        }
    }

    let forced = merged(&request("A"), json!({"tool_choice": {"type": "function", "name": "add"}, "stop": "a"}));
    assert_eq!(server.ask(RESPONSES, &forced)["output"][0]["status"], "incomplete");

    let mut input = server.ask(RESPONSES, &request("H"))["output"].as_array().unwrap().clone();
    input.push(json!({"type": "function_call_output", "call_id": input[1]["call_id"], "output": "two"}));
    let next = server.ask(RESPONSES, &merged(&request("A"), json!({"input": input, "max_output_tokens": 2})));
    let mut chat = with_tools("H", functions(json!({}), false));
    chat["messages"] = json!([server.ask(CHAT, &chat)["choices"][0]["message"], {"role": "tool", "content": "two"}]);
    assert_eq!(next["usage"]["input_tokens"], server.ask("/tokenize", &chat)["count"]);
    assert_eq!([&next["status"], &next["output"][0]["status"]], ["incomplete"; 2]);
    assert_eq!(next["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(next["output"][0]["content"][0]["text"], "a b c");
}

/// The output of a response, which must be the same whole and streamed but for its ids.
#[track_caller]
fn output(server: &Scripted, request: &Value) -> Value {
    let streamed = server.stream(RESPONSES, request).pop().unwrap()["response"].take();
    let [whole, streamed] = [server.ask(RESPONSES, request), streamed].map(|mut response| {
        for item in response["output"].as_array_mut().unwrap() {
            item.as_object_mut().unwrap().retain(|key, _| !key.ends_with("id"));
        }
        response["output"].take()
    });
    assert_eq!(whole, streamed);
    whole
}

#[test]
fn a_response_scores_the_tokens_of_its_message() {
    let call = r#"<tool_call>¦{"name": "now", "arguments": {}}</tool_call>"#;
    for (script, expected) in [
        ("Yes¦, so.", &["Yes", ", so.", "<eos>"][..]),
        ("<think>¦Hm.¦</think>¦Yes¦, so.", &["Yes", ", so.", "<eos>"]),
        (&format!("Yes¦, so.¦{call}"), &["Yes", ", so."]),
    ] {
        let server = scripted::recite(PLAIN, &[], script, &[]);
        let more = json!({"input": "Go", "top_logprobs": 1, "tools": [{"type": "function", "name": "now"}]});
        let items = output(&server, &merged(&cued("A"), more));
        let message = items.as_array().unwrap().iter().find(|item| item["type"] == "message").unwrap();
        let entries = message["content"][0]["logprobs"].as_array().unwrap();
        assert_eq!(entries.iter().map(|entry| entry["token"].as_str().unwrap()).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_call_that_goes_wrong_is_incomplete_wherever_it_stands() {
    let script =
        r#"<tool_call>{"name": "add", "arguments": {"a": ¦?}}</tool_call>¦<tool_call>{"name": "now", "arguments": {}}"#;
    let server = scripted::recite(PLAIN, &[], script, &["--stream-tool-calls"]);
    let tools = ["add", "now"].map(|name| json!({"type": "function", "name": name}));
    let items = output(&server, &merged(&cued("A"), json!({"input": "Go", "tools": tools})));
    let calls = items.as_array().unwrap().iter().filter(|item| item["type"] == "function_call");
    let calls: Value = calls.map(|call| json!([call["name"], call["status"]])).collect();
    assert_eq!(calls, json!([["add", "incomplete"], ["now", "completed"]]));
}
