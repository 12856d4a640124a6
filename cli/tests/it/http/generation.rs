//! Text, streams, sampling and prompts.

use std::thread;

use serde_json::{Value, json};

use super::scripted::{self, PLAIN, cued};
use super::server::{CHAT, COMPLETIONS, RESPONSES, Server, joined, merged, pieces};
use crate::support::tiny;

fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 24, "ignore_eos": true, "seed": 9})
}

#[test]
fn streams_keep_characters_whole_and_stop_strings_back() {
    let server = scripted::serve(PLAIN, &[]);
    let chunks = server.stream(CHAT, &merged(&cued("E"), json!({"logprobs": true})));
    assert!(pieces(&chunks, 0, "/delta/content").contains(&&json!("🌍!")));
    assert_eq!(joined(&chunks, 0, "/delta/content"), "Hi 🌍!");
    assert_eq!(pieces(&chunks, 0, "/logprobs/content/0/bytes")[1], &json!([0x9f, 0x8c]));
    assert!(!json!(chunks).to_string().contains('\u{fffd}'));

    let stop = json!({"stop": ["c d"], "prompt": "A"});
    for (path, text) in [(CHAT, "/delta/content"), (COMPLETIONS, "/text")] {
        let chunks = server.stream(path, &merged(&cued("A"), stop.clone()));
        assert_eq!(joined(&chunks, 0, text), "a b ");
        assert_eq!(pieces(&chunks, 0, "/finish_reason"), ["stop"]);
    }
    let cut = server.ask(CHAT, &merged(&cued("A"), json!({"stop": "c d", "max_tokens": 2})));
    assert_eq!(cut["choices"][0]["message"]["content"], "a b c");
    assert_eq!(cut["choices"][0]["finish_reason"], "length");

    let echo = server.ask(COMPLETIONS, &json!({"prompt": "éE", "echo": true, "logprobs": 0}));
    assert_eq!(echo["choices"][0]["text"], "éEHi 🌍!");
    assert_eq!(echo["choices"][0]["logprobs"]["text_offset"], json!([0, 0, 0, 1, 2, 5, 5, 7]));
}

#[test]
fn several_choices_stream_as_they_come_whole() {
    let server = Server::start(&tiny("llama"), &[]);
    let request = merged(&hello(), json!({"n": 3, "prompt": "Hello"}));
    for (path, whole_text, piece) in [(CHAT, "/message/content", "/delta/content"), (COMPLETIONS, "/text", "/text")] {
        let whole = server.ask(path, &request);
        let chunks = server.stream(path, &merged(&request, json!({"stream_options": {"include_usage": true, "x": 1}})));
        let texts = [0, 1, 2].map(|index| joined(&chunks, index, piece));
        assert!(texts[0] != texts[1] && texts[1] != texts[2]);
        for (index, text) in texts.iter().enumerate() {
            assert_eq!(whole["choices"][index].pointer(whole_text).unwrap(), text);
            assert_eq!(pieces(&chunks, index, "/finish_reason"), ["length"]);
            assert_eq!(pieces(&chunks, index, "/delta/role").len(), usize::from(path == CHAT));
        }
        let (last, others) = chunks.split_last().unwrap();
        assert!(others.iter().all(|chunk| chunk["usage"].is_null() && chunk["id"] == last["id"]));
        let alone = server.ask(path, &merged(&request, json!({"n": 1})));
        assert_eq!(last["choices"], json!([]));
        assert_eq!(last["usage"]["prompt_tokens"], alone["usage"]["prompt_tokens"]);
        assert_eq!(last["usage"]["completion_tokens"], 3 * 24);
        assert!(server.stream(path, &request).iter().all(|chunk| chunk["choices"][0].is_object()));
    }
}

#[test]
fn a_seed_gives_the_same_text_beside_others_and_through_preemption() {
    let server = Server::start(&tiny("llama"), &["--max-model-len", "256", "--kv-cache-tokens", "256"]);
    let request = json!({"prompt": "Once", "max_tokens": 200, "ignore_eos": true, "seed": 9});
    let alone = server.ask(COMPLETIONS, &request)["choices"][0]["text"].take();
    thread::scope(|scope| {
        let unseeded = scope.spawn(|| server.stream(COMPLETIONS, &merged(&request, json!({"seed": null}))));
        let together = server.stream(COMPLETIONS, &merged(&request, json!({"prompt": vec!["Once"; 4]})));
        (0..4).for_each(|index| assert_eq!(joined(&together, index, "/text"), alone));
        assert_ne!(joined(&unseeded.join().unwrap(), 0, "/text"), alone);
    });
    assert!(server.metric("preemptions_total") > 0.0);
}

#[test]
fn sampling_fields_take_effect() {
    let server = Server::start(&tiny("llama"), &[]);
    let ask = |fields| server.ask(CHAT, &merged(&hello(), fields));
    let text = |fields| ask(fields)["choices"][0]["message"]["content"].take();
    let greedy = text(json!({"temperature": 0}));
    assert_ne!(text(json!({})), greedy);
    for narrow in [json!({"top_k": 1}), json!({"top_p": 0}), json!({"min_p": 1})] {
        assert_eq!(text(narrow.clone()), greedy, "{narrow}");
    }
    for (penalty, value) in [("presence_penalty", -2.0), ("frequency_penalty", -2.0), ("repetition_penalty", 0.1)] {
        assert_ne!(text(json!({"temperature": 0, penalty: value})), greedy, "{penalty}");
    }
    assert_eq!(text(json!({"temperature": null, "stop": null, "tools": null, "novel": 1})), text(json!({})));

    let count = |fields| ask(fields)["usage"]["completion_tokens"].take();
    assert_eq!(count(json!({"max_completion_tokens": 5})), 5);
    let stops = json!({"logit_bias": {"77": 100}, "stop_token_ids": [77]});
    assert_eq!(count(stops.clone()), 1);
    assert_eq!(count(merged(&stops, json!({"min_tokens": 7}))), 8);

    let scored = ask(json!({"logprobs": true, "top_logprobs": 20, "temperature": 0}));
    let hot = ask(json!({"logprobs": true, "top_logprobs": 20, "temperature": 2}));
    let first = |answer: &Value| answer["choices"][0]["logprobs"]["content"][0].clone();
    assert_eq!(first(&scored)["top_logprobs"].as_array().unwrap().len(), 20);
    assert_eq!(first(&scored)["top_logprobs"][0]["logprob"], first(&scored)["logprob"]);
    assert_eq!(first(&scored)["top_logprobs"], first(&hot)["top_logprobs"]);
}

#[test]
fn echo_scores_the_prompt_as_transformers_does() {
    let server = Server::start(&tiny("llama"), &[]);
    let golden = std::fs::read_to_string(tiny("llama") + "/golden.jsonl").unwrap();
    let golden = crate::support::json_lines(&golden).remove(0);
    let length = golden["tokens"].as_array().unwrap().len();
    for reply in [0, 1] {
        let request = json!({
            "prompt": [golden["tokens"], [5]], "echo": true, "logprobs": 1, "max_tokens": reply, "temperature": 0,
        });
        let (whole, chunks) = (server.ask(COMPLETIONS, &request), server.stream(COMPLETIONS, &request));
        for (index, length) in [(0, length), (1, 1)] {
            let logprobs = &whole["choices"][index]["logprobs"];
            assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
            for (key, entries) in logprobs.as_object().unwrap() {
                assert_eq!(entries.as_array().unwrap().len(), length + reply, "{key}");
                let streamed = pieces(&chunks, index, &format!("/logprobs/{key}"));
                assert!(streamed.iter().flat_map(|piece| piece.as_array().unwrap()).eq(entries.as_array().unwrap()));
            }
        }
        let ours = |at: usize| whole["choices"][0]["logprobs"]["token_logprobs"][at].as_f64().unwrap();
        let error: f64 = (1..length).map(|at| (ours(at) - golden["logprobs"][at - 1].as_f64().unwrap()).abs()).sum();
        assert!(error / (length as f64) < 0.1, "{error}");
    }
}

#[test]
fn prompts_are_built_as_clients_expect() {
    let server = scripted::serve(PLAIN, &[]);
    let tokens = |request| server.ask("/tokenize", &request)["tokens"].as_array().unwrap().clone();
    let turn = |role, content| tokens(json!({"messages": [{"role": role, "content": content}]}));
    let parts = json!([{"type": "text", "text": "Hi"}, {"type": "text", "text": "you"}]);
    for role in ["system", "developer", "user", "assistant", "tool"] {
        assert_eq!(turn(role, parts.clone()), turn(role, json!("Hi\nyou")), "{role}");
    }
    assert_eq!(turn("developer", json!("Hi")), turn("system", json!("Hi")));
    assert_eq!(turn("user", json!("<|start|>")).len(), turn("user", json!("123456789")).len());

    let decoded = |tokens| server.ask("/detokenize", &json!({"tokens": tokens}))["prompt"].take();
    assert_eq!(decoded(turn("user", json!("Hi"))), "<s><|start|>user:Hi<|end|>");
    assert_eq!(decoded(tokens(json!({"prompt": "Hi"}))), "<s>Hi");
    let usage = |path, request| server.ask(path, &request)["usage"].take();
    assert_eq!(usage(CHAT, json!({"messages": [{"role": "user", "content": "Hi"}]}))["prompt_tokens"], 10);
    assert_eq!(usage(RESPONSES, json!({"input": "Hi"}))["input_tokens"], 10);
    assert_eq!(usage(COMPLETIONS, json!({"prompt": "Hi"}))["prompt_tokens"], 3);
    assert_eq!(usage(COMPLETIONS, json!({"prompt": [72, 105]}))["prompt_tokens"], 2);
    assert_eq!(usage(COMPLETIONS, json!({"prompt": "Hi", "ignore_eos": true}))["completion_tokens"], 16);

    let cached = || usage(COMPLETIONS, json!({"prompt": vec![7; 40]}))["prompt_tokens_details"]["cached_tokens"].take();
    assert_eq!([cached(), cached()], [0, 32]);
}

#[test]
fn a_prefix_is_shared_only_under_the_same_salt() {
    let server = Server::start(&tiny("llama"), &[]);
    for (path, cached) in [
        (CHAT, "/usage/prompt_tokens_details/cached_tokens"),
        (COMPLETIONS, "/usage/prompt_tokens_details/cached_tokens"),
        (RESPONSES, "/usage/input_tokens_details/cached_tokens"),
    ] {
        let text = format!("{path} {}", "word ".repeat(20));
        let request = json!({
            "messages": [{"role": "user", "content": text}], "input": text, "max_tokens": 1, "max_output_tokens": 1,
            "prompt": (path == COMPLETIONS).then_some(&text),
        });
        let cached_tokens = |salt: Option<String>| {
            let answer = server.ask(path, &merged(&request, json!({"cache_salt": salt})));
            answer.pointer(cached).unwrap().as_u64().unwrap()
        };
        let salts = || [Some(format!("{path} ours")), None, Some(format!("{path} theirs"))];
        let (first, second) = (salts().map(cached_tokens), salts().map(cached_tokens));
        // Without a salt, an earlier route may have left the template's opening.
        assert!(first[0] == 0 && first[1] < second[1] && first[2] == 0, "{path} {first:?}");
        assert!(second[0] >= 32 && second == [second[0]; 3], "{path} {second:?}");
    }
}
