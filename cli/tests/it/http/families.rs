//! Each family's syntax, from its template to the wire, and what a request may ask of reasoning and answers.

use serde_json::{Value, json};

use super::agents::ask;
use super::scripted::{self, PLAIN, Scripted, cued};
use super::server::{CHAT, COMPLETIONS, RESPONSES, error, joined, merged, pieces};

struct Family {
    name: &'static str,
    /// What gives its template away.
    hint: &'static str,
    special: &'static [&'static str],
    /// Reasoning, and then a call. `¦` parts its tokens.
    script: &'static str,
}

const FAMILIES: [Family; 6] = [
    Family {
        name: "qwen3_xml",
        hint: "<think><tool_call><function=<parameter=",
        special: &[],
        script: "<think>¦Hm.¦</think>\n\n¦<tool_call>¦\n<function=note>\n<parameter=rank>\n3\n</parameter>\n\
                 ¦<parameter=text>\n12¦\n</parameter>\n</function>\n</tool_call>",
    },
    Family {
        name: "glm45",
        hint: "<think><arg_key>",
        special: &["<tool_call>", "</tool_call>"],
        script: "\n<think>¦Hm.¦</think>\n¦<tool_call>¦note\n<arg_key>rank</arg_key>\n<arg_value>3</arg_value>\n\
                 ¦<arg_key>text</arg_key><arg_value>12¦</arg_value>¦</tool_call>",
    },
    Family {
        name: "openai",
        hint: "<|channel|><|message|>",
        special: &["<|constrain|>"],
        script: "<|channel|>analysis<|message|>¦Hm.¦<|end|><|start|>assistant¦<|channel|>commentary to=functions.note \
                 ¦<|constrain|>¦json<|message|>{\"rank\":3,¦\"text\":\"12¦\"}",
    },
    Family {
        name: "gemma4",
        hint: "<|channel><|tool_call>",
        special: &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"],
        script: "<|channel>¦thought\nHm.¦<channel|>¦<|tool_call>¦call:note{rank:3,¦text:<|\"|>12¦<|\"|>}¦<tool_call|>",
    },
    Family {
        name: "mistral",
        hint: "[THINK][TOOL_CALLS][ARGS]",
        special: &["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"],
        script: "[THINK]¦Hm.¦[/THINK]¦[TOOL_CALLS]¦note¦[ARGS]¦{\"rank\": 3, \"text\": \"12¦\"}",
    },
    Family {
        name: "phi4_mini_json",
        hint: "<think><|/tool|>",
        special: &["<|tool_call|>", "<|/tool_call|>"],
        script: "<think>¦Hm.¦</think>¦<|tool_call|>¦[{\"name\": \"note\", \"arguments\": {\"rank\": 3, \"text\": \"12¦\"}}]\
                 ¦<|/tool_call|>",
    },
];

fn serve(hint: &str, special: &[&str], script: &str, flags: &[&str]) -> Scripted {
    let template = format!("{{# {hint} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}{{{{ cue }}}}");
    scripted::recite(&template, special, script, flags)
}

fn offering(cue: &str, properties: Value, strict: bool) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().filter(|key| *key != "spare").collect();
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    let function = json!({"name": "note", "parameters": parameters, "strict": strict});
    merged(&cued(cue), json!({"tools": [{"type": "function", "function": function}], "max_tokens": 2000}))
}

#[test]
fn every_family_thinks_and_calls_however_the_call_is_asked_for() {
    for Family { name, hint, special, script } in FAMILIES {
        let server = serve(hint, special, script, &[]);
        assert!(server.log().contains(name), "{}", server.log());
        let request = |strict| offering("A", json!({"rank": {"type": "integer"}, "text": {"type": "string"}}), strict);
        let forced = |choice| json!({"tool_choice": choice, "reasoning_effort": "high"});
        let mut beside_strict = request(false)["tools"].clone();
        beside_strict
            .as_array_mut()
            .unwrap()
            .push(json!({"type": "function", "function": {"name": "f", "strict": true}}));
        for (strict, more) in [
            (false, json!({})),
            (true, json!({})),
            (false, json!({"tools": beside_strict})),
            (false, json!({"stop": ["Hm", "thought", "analysis"], "skip_special_tokens": false})),
            (false, forced(json!("required"))),
            (false, forced(json!({"type": "function", "function": {"name": "note"}}))),
        ] {
            let (choice, calls) = ask(&server, &merged(&request(strict), more.clone()));
            assert_eq!(calls, json!([["note", {"rank": 3, "text": "12"}]]), "{name} {strict} {more} {choice}");
            let said =
                json!([choice["message"]["reasoning_content"], choice["message"]["content"], choice["finish_reason"]]);
            assert_eq!(said, json!(["Hm.", null, "tool_calls"]), "{name} {more}");
        }
    }
}

#[test]
fn every_familys_grammar_makes_a_random_model_fit_a_schema() {
    let all_special = ["<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|start|>", "<|\"|>", "</arg_value>"];
    let properties = json!({
        "word": {"enum": ["12", "b c"]},
        "code": {"type": "string", "pattern": "^\\d{2}/x$"},
        "day": {"type": "string", "format": "date"},
        "list": {"type": "array", "minItems": 2, "maxItems": 2, "items": {"type": "object",
            "properties": {"k": {"const": "v"}}, "required": ["k"], "additionalProperties": false}},
        "spare": {"type": "boolean"},
        "rank": {"type": "integer", "minimum": 7, "maximum": 7},
    });
    for Family { name, hint, special, .. } in FAMILIES {
        let server = serve(hint, &[special, &all_special].concat(), "Hello", &[]);
        for (seed, choice) in
            [json!("required"), json!({"type": "function", "function": {"name": "note"}})].iter().enumerate()
        {
            let more = json!({"tool_choice": choice, "temperature": 1, "seed": seed, "reasoning_effort": "none",
                "parallel_tool_calls": false});
            let (choice, calls) = ask(&server, &merged(&offering("?", properties.clone(), true), more));
            let (call, text) = (&calls[0][1], |key| calls[0][1][key].as_str().unwrap_or_default());
            assert_eq!(json!([call["rank"], call["list"]]), json!([7, [{"k": "v"}, {"k": "v"}]]), "{name} {choice}");
            assert!(["12", "b c"].contains(&text("word")) && text("day").len() == 10, "{name} {call}");
            assert!(text("code").len() == 4 && text("code").ends_with("/x"), "{name} {call}");
            assert_eq!(choice["finish_reason"], "tool_calls");
        }
    }
}

#[test]
fn a_pattern_may_have_its_anchors_anywhere_in_every_family() {
    let cases = [("(?i)^7$", "7"), ("(^7$)", "7"), (r"\A7\z", "7"), (r"^7\\$", r"7\"), (r"^[$]\^$", "$^")];
    let properties = cases.map(|(pattern, _)| json!({"type": "string", "pattern": pattern}));
    for Family { name, hint, special, .. } in FAMILIES {
        let server = serve(hint, special, "Hello", &[]);
        for (property, (pattern, text)) in properties.iter().zip(cases) {
            let more = json!({"tool_choice": "required", "reasoning_effort": "none", "parallel_tool_calls": false});
            let (_, calls) = ask(&server, &merged(&offering("?", json!({"text": property}), true), more));
            assert_eq!(calls, json!([["note", {"text": text}]]), "{name} {pattern}");
        }
    }
}

#[test]
fn a_custom_tools_grammar_is_enforced_in_every_family_or_refused() {
    let request = |syntax: &str, definition: &str| {
        let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
        let own = json!({"input": "Go", "tools": [{"type": "custom", "name": "patch", "format": format}]});
        merged(
            &merged(&cued("?"), own),
            json!({"tool_choice": {"type": "custom", "name": "patch"}, "max_output_tokens": 999, "reasoning": {"effort": "none"}}),
        )
    };
    let lark = "start: \"*** \\\"a/\\\\\" LF line~2\nline: \"+\" /[7]/ LF -> added\n%import common.LF";
    for Family { name, hint, special, .. } in FAMILIES {
        let server = serve(hint, special, "Hello", &[]);
        for (syntax, definition, input) in [("lark", lark, "*** \"a/\\\n+7\n+7\n"), ("regex", "^7{3}$", "777")] {
            let output = server.ask(RESPONSES, &request(syntax, definition))["output"].take();
            assert_eq!([&output[0]["type"], &output[0]["input"]], ["custom_tool_call", input], "{name}");
        }
        for (syntax, definition) in [("lark", "start: \"(\" start? \")\""), ("regex", "(?=a)b")] {
            assert!(
                error(server.post(RESPONSES, &request(syntax, definition)), 400)["param"].to_string().contains("tools")
            );
        }
    }
}

#[test]
fn a_chosen_call_is_streamed_as_it_is_written_only_under_the_flag() {
    let Family { hint, script, .. } = FAMILIES[0];
    let request = merged(&offering("A", json!({"text": {"type": "string"}}), false), json!({"max_tokens": 6}));
    let eager = serve("", &[], script, &["--stream-tool-calls", "--tool-call-parser", "qwen3_coder"]);
    let (whole, chunks) = (eager.ask(CHAT, &request)["choices"][0].take(), eager.stream(CHAT, &request));
    let cut = r#"{"rank": 3, "text": "12"#;
    assert_eq!([&whole["message"]["tool_calls"][0]["function"]["arguments"], &whole["finish_reason"]], [cut, "length"]);
    assert_eq!(joined(&chunks, 0, "/delta/tool_calls/0/function/arguments"), cut);
    assert_eq!(pieces(&chunks, 0, "/finish_reason"), ["length"]);
    assert_eq!(ask(&serve(hint, &[], script, &[]), &request).1, json!([]));
}

#[test]
fn a_syntax_that_is_not_known_gets_a_warning() {
    let warns = |template: &str| scripted::serve(template, &[]).log().contains("--tool-call-parser");
    assert!(warns("{{ tools | tojson }}{{ messages[0].content }}") && !warns(PLAIN));
    let calling = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>CALL{% endfor %}{% endfor %}";
    assert!(warns(&calling.replace("CALL", "{{ c.function.name }}({{ c.function.arguments }})")));
    assert!(!warns(&calling.replace("CALL", "{{ c.function | tojson }}")));
}

#[test]
fn stop_strings_formats_and_budgets_take_their_turn_after_reasoning() {
    let server = serve("<think>", &[], "<think>¦One.\n\n¦Two.¦</think>¦\n\n¦{}¦\n\nMore.", &[]);
    let said = |more| {
        let message = ask(&server, &merged(&merged(&cued("A"), json!({"max_tokens": 99})), more)).0["message"].take();
        json!([message["reasoning_content"], message["content"]])
    };
    let format = json!({"type": "json_object"});
    assert_eq!(said(json!({"stop": ["\n\n"]})), json!(["One.\n\nTwo.", "{}"]));
    assert_eq!(said(json!({"response_format": format, "reasoning_effort": "high"})), json!(["One.\n\nTwo.", "{}"]));
    assert_eq!(said(json!({"json_schema": {"const": 5}})), json!([null, "5"]));
    let endless = json!({"chat_template_kwargs": {"cue": "<think>"}, "logit_bias": {"120": 100}});
    assert_eq!(
        said(merged(&endless, json!({"guided_choice": ["yes"], "thinking_token_budget": 3}))),
        json!(["xxx", "yes"])
    );
    assert_eq!(said(merged(&endless, json!({"thinking_token_budget": 70})))[0], "x".repeat(70));
    for (budget, reasoning) in
        [(0, json!(null)), (1, json!("One.")), (2, json!("One.\n\nTwo.")), (99, json!("One.\n\nTwo."))]
    {
        let more = json!({"thinking_token_budget": budget});
        assert_eq!(said(more)[0], reasoning, "{budget}");
    }
}

#[test]
fn a_schema_and_a_stop_string_hold_for_harmonys_final_message_only() {
    let script =
        "<|channel|>analysis<|message|>¦One ¦final¦<|end|>¦<|start|>assistant<|channel|>final<|message|>¦55¦, final";
    let server = serve("<|channel|><|message|>", &["<|end|>"], script, &[]);
    for more in [json!({"json_schema": {"const": 55}}), json!({"stop": ["final", ", "]})] {
        let message = ask(&server, &merged(&merged(&cued("A"), json!({"max_tokens": 99})), more)).0["message"].take();
        assert_eq!([&message["reasoning_content"], &message["content"]], ["One final", "55"]);
    }
    let brief = json!({"thinking_token_budget": 1, "json_schema": {"const": 55}, "max_tokens": 200});
    let message = ask(&server, &merged(&cued("A"), brief)).0["message"].take();
    assert_eq!([&message["reasoning_content"], &message["content"]], ["One ", "55"]);
}

#[test]
fn a_constraint_in_any_spelling_is_honoured_or_refused() {
    let server = scripted::serve(PLAIN, &[]);
    let (five, lark) = (json!({"const": 5}), "start: FIVE\r\nFIVE: \"5\" // a digit");
    let decimal = json!({"anyOf": [five, {"type": "string", "pattern": "^(?!^[-+.]*$)\\d*$"}]});
    let base = merged(&cued("A"), json!({"input": "Go", "max_tokens": 999, "max_output_tokens": 999}));
    for fields in [
        json!({"structured_outputs": {"choice": ["5"]}}),
        json!({"structured_outputs": {"regex": "^[5]$", "json": null}}),
        json!({"structured_outputs": {"json": decimal}}),
        json!({"structured_outputs": {"grammar": lark}}),
        json!({"guided_choice": ["5"], "reasoning_effort": "high"}),
        json!({"guided_regex": "5"}),
        json!({"guided_json": five.to_string()}),
        json!({"guided_grammar": lark, "enable_thinking": true}),
        json!({"json_schema": five}),
        json!({"grammar": lark}),
        json!({"response_format": {"type": "json_object", "schema": five}}),
        json!({"response_format": {"type": "json_schema", "schema": five}}),
    ] {
        let request = merged(&base, fields.clone());
        assert_eq!(server.ask(CHAT, &request)["choices"][0]["message"]["content"], "5", "{fields}");
        assert_eq!(
            server.ask(COMPLETIONS, &merged(&request, json!({"prompt": "A"})))["choices"][0]["text"],
            "5",
            "{fields}"
        );
        assert_eq!(server.ask(RESPONSES, &request)["output"][0]["content"][0]["text"], "5", "{fields}");
    }
    for (fields, param) in [
        (json!({"grammar": "root ::= \"5\""}), "grammar"),
        (json!({"grammar": "start: missing"}), "grammar"),
        (json!({"guided_regex": "("}), "guided_regex"),
        (json!({"guided_regex": "a".repeat(70_000)}), "guided_regex"),
        (json!({"guided_regex": "5", "guided_choice": ["5"]}), "guided_choice"),
        (json!({"structured_outputs": {"structural_tag": "x"}}), "structured_outputs"),
    ] {
        assert_eq!(error(server.post(CHAT, &merged(&base, fields)), 400)["param"], param);
    }
    for count in [3, 8] {
        let values: Vec<_> = (0..count).collect();
        let set = json!({"type": "array", "items": {"enum": values}, "uniqueItems": true, "minItems": count});
        let answer = server.ask(CHAT, &merged(&base, json!({"json_schema": set, "temperature": 1, "seed": 1})));
        let mut items: Vec<i32> =
            serde_json::from_str(answer["choices"][0]["message"]["content"].as_str().unwrap()).unwrap();
        items.sort_unstable();
        assert_eq!(items, values);
    }
}

#[test]
fn what_the_checkpoint_says_beside_its_config_is_heeded() {
    let start = |flags: &[&str]| {
        let folder = scripted::reciting("{{ cue }}", &["<turn>"], "One¦<turn>¦Two");
        let write = |name, json: Value| std::fs::write(folder.path().join(name), json.to_string()).unwrap();
        write("tokenizer_config.json", json!({"eos_token": "<turn>"}));
        write("generation_config.json", json!({"top_k": 1, "top_p": 7}));
        scripted::start(folder, |command| command.args(flags))
    };
    // The bias leaves the script only just ahead of every other token.
    let hot = merged(&cued("A"), json!({"temperature": 2, "seed": 1, "max_tokens": 1, "logit_bias": {"256": -31}}));
    let said =
        |server: &Scripted, request: &Value| server.ask(CHAT, request)["choices"][0]["message"]["content"].take();
    let (plain, auto) = (start(&[]), start(&["--generation-config", "auto"]));
    assert_eq!(said(&plain, &cued("A")), "One");
    assert!(plain.log().contains("--generation-config auto") && auto.log().contains("`top_p` must be"));
    assert_eq!(said(&auto, &hot), "One");
    assert_ne!(said(&plain, &hot), "One");
    assert_eq!(said(&auto, &merged(&hot, json!({"top_k": 0}))), said(&plain, &hot));
}

#[test]
fn a_suppressed_token_is_not_said_unless_a_bias_names_it() {
    let folder = scripted::reciting("{{ cue }}", &[], "One");
    std::fs::write(folder.path().join("generation_config.json"), r#"{"suppress_tokens": [256, 9999]}"#).unwrap();
    let server = scripted::start(folder, |command| command);
    let said = |bias: Value| {
        let request = merged(&cued("A"), json!({"max_tokens": 1, "logit_bias": bias}));
        server.ask(CHAT, &request)["choices"][0]["message"]["content"].take()
    };
    assert_ne!(said(json!({})), "One");
    assert_eq!(said(json!({"256": 0})), "One");
}

#[test]
fn the_space_before_a_first_word_is_dropped_in_a_chat_if_the_decoder_drops_it() {
    for (strips, expected) in [(true, "Hello"), (false, " Hello")] {
        let folder = scripted::reciting("{{ cue }}", &[], " Hello");
        let path = folder.path().join("tokenizer.json");
        let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let strip = json!({"type": "Strip", "content": " ", "start": usize::from(strips), "stop": 0});
        tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [tokenizer["decoder"], strip]});
        std::fs::write(&path, tokenizer.to_string()).unwrap();
        let server = scripted::start(folder, |command| command);
        assert_eq!(ask(&server, &cued("A")).0["message"]["content"], expected);
        assert_eq!(server.ask(COMPLETIONS, &json!({"prompt": "A", "temperature": 0}))["choices"][0]["text"], " Hello");
    }
}
