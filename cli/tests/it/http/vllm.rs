//! The flags, routes, fields and metrics that a vLLM deployment counts on.

use reqwest::Method;
use serde_json::{Value, json};

use super::scripted::{self, PLAIN, cued, endless};
use super::server::{CHAT, COMPLETIONS, Server, chunks, error, eventually, merged, pieces};
use crate::support::tiny;

#[test]
fn any_of_the_names_and_keys_will_do() {
    let flags = "--served_model_name a b --api-key k l -tp 1 --max-model-len 1K --dtype auto --trust-remote-code";
    let server = scripted::serve(PLAIN, &flags.split(' ').collect::<Vec<_>>());
    let ask = |key, model| {
        let request = server.request(Method::POST, CHAT).bearer_auth(key);
        request.json(&merged(&cued("A"), json!({"model": model}))).send().unwrap()
    };
    for (key, model) in [("k", "a"), ("l", "b")] {
        assert_eq!(ask(key, model).json::<Value>().unwrap()["model"], "a");
    }
    error(ask("a", "a"), 401);
    assert!(error(ask("k", "c"), 404)["message"].as_str().unwrap().ends_with("`a`, `b`"));
    let get = |path| server.request(Method::GET, path).bearer_auth("l").send().unwrap().json::<Value>().unwrap();
    let models = get("/v1/models")["data"].take();
    assert_eq!(json!([models[0]["id"], models[1]["id"], models[1]["max_model_len"]]), json!(["a", "b", 1024]));
    let page = get("/v1/models");
    assert_eq!(json!([page["first_id"], page["last_id"], page["has_more"]]), json!(["a", "b", false]));
    assert_eq!(json!([models[1]["type"], models[1]["display_name"]]), json!(["model", "b"]));
    assert!(models[1]["created_at"].as_str().is_some_and(|time| time.len() == 20 && time.ends_with('Z')));
    assert_eq!(get("/version"), json!({"version": env!("CARGO_PKG_VERSION")}));
    assert!(server.get("/ping").status() == 200 && server.post("/ping", &json!({})).status() == 200);
    assert_eq!(server.metric("model_info{model_name=\"a\"}"), 1.0);
}

#[test]
fn token_ids_are_those_of_the_prompt_and_the_text() {
    let server = Server::start(&tiny("qwen2"), &[]);
    let info: Value = server.get("/tokenizer_info").json().unwrap();
    assert!(info["eos_token"] == "<|im_end|>" && info["chat_template"].is_string(), "{info}");

    let chat = json!({"messages": [{"role": "user", "content": "Hello"}]});
    for (path, prompt, prompt_ids, text) in [
        (CHAT, chat, "/prompt_token_ids", "/message/content"),
        (COMPLETIONS, json!({"prompt": "Hello"}), "/choices/0/prompt_token_ids", "/text"),
    ] {
        let plain = merged(
            &prompt,
            json!({"max_tokens": 9, "seed": 1, "n": 2, "ignore_eos": true, "skip_special_tokens": false}),
        );
        assert!(!server.ask(path, &plain).to_string().contains("token_ids"));
        let request =
            merged(&plain, json!({"return_token_ids": true, "stream_options": {"continuous_usage_stats": true}}));
        let (whole, chunks) = (server.ask(path, &request), server.stream(path, &request));
        let tokens = server.ask("/tokenize", &prompt)["tokens"].take();
        assert_eq!([whole.pointer(prompt_ids), chunks[0].pointer(prompt_ids)], [Some(&tokens); 2]);
        assert_eq!(chunks.last().unwrap().pointer(prompt_ids), None);
        for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
            let streamed = pieces(&chunks, index, "/token_ids").into_iter().flat_map(|ids| ids.as_array().unwrap());
            assert_eq!(Value::from_iter(streamed.cloned()), choice["token_ids"]);
            let decoded = server.ask("/detokenize", &json!({"tokens": choice["token_ids"]}));
            assert_eq!(choice.pointer(text), Some(&decoded["prompt"]));
        }
        let counts: Vec<_> = chunks.iter().map(|chunk| chunk["usage"]["completion_tokens"].as_u64().unwrap()).collect();
        assert!(counts.is_sorted() && counts[0] == 1 && counts.last() == Some(&18), "{counts:?}");
    }

    let scored =
        server.ask(COMPLETIONS, &json!({"prompt": "Hello", "max_tokens": 1, "logprobs": 20, "temperature": 0}));
    assert_eq!(scored["choices"][0]["logprobs"]["top_logprobs"][0].as_object().unwrap().len(), 20);
}

#[test]
fn the_servers_seed_repeats_a_series_of_different_replies() {
    let series = || {
        let server = Server::start(&tiny("qwen2"), &["--seed", "7"]);
        [(); 2].map(|()| server.ask(COMPLETIONS, &json!({"prompt": "Hi", "ignore_eos": true}))["choices"].take())
    };
    let first = series();
    assert!(first[0] != first[1] && series() == first);
}

#[test]
fn a_better_priority_passes_those_that_wait() {
    let server = scripted::serve(PLAIN, &["--max-num-seqs", "1"]);
    let running = server.open(COMPLETIONS, &endless());
    eventually("it runs", || server.metric("requests_running") == 1.0);
    let _usual = server.open(COMPLETIONS, &endless());
    let urgent = server.open(CHAT, &merged(&cued("A"), json!({"priority": -1})));
    drop(running);
    chunks(urgent);
    assert_eq!(server.metric("requests_finished_total{reason=\"length\"}"), 0.0);
    assert_eq!(error(server.post(CHAT, &merged(&cued("A"), json!({"priority": "high"}))), 400)["param"], "priority");
}

#[test]
fn the_dashboard_and_the_manual_name_only_metrics_that_exist() {
    let server = scripted::serve(PLAIN, &[]);
    server.ask(CHAT, &cued("A"));
    let metrics = server.get("/metrics").text().unwrap();
    let samples = |name: &str| {
        let is_of_it = |line: &&str| line.strip_prefix(name).is_some_and(|rest| rest.starts_with([' ', '{']));
        metrics.lines().filter(is_of_it).collect::<String>()
    };
    let words = |text: &str| -> Vec<String> {
        text.split(|character: char| !character.is_alphanumeric() && character != '_').map(String::from).collect()
    };
    let dashboard = include_str!("../../../../deploy/grafana.json");
    let named = words(&[dashboard, include_str!("../../../../docs/replicas.md")].concat());
    let named: Vec<_> = named.iter().filter(|word| word.starts_with("warpline_")).collect();
    assert!(named.len() > 20);
    named.iter().for_each(|name| assert!(!samples(name).is_empty(), "{name}"));

    let dashboard: Value = serde_json::from_str(dashboard).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let query = target["expr"].as_str().unwrap();
        let name = words(query).into_iter().find(|word| word.starts_with("warpline_")).unwrap();
        assert_eq!(query.contains("rate("), name.ends_with("_total") || name.ends_with("_bucket"), "{query}");
        let labels = query.split_once("by (").map_or("", |(_, rest)| rest.split_once(')').unwrap().0);
        for label in labels.split(", ").filter(|label| !["", "instance"].contains(label)) {
            assert!(samples(&name).contains(&format!("{label}=")), "{query}");
        }
    }
}
