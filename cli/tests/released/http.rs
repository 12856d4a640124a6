//! The routes, their fields and the metrics, as `warpline serve` has them.

use std::thread;
use std::time::{Duration, Instant};

use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::commands::CPU;
use crate::support::{Golden, PATIENCE, Running, assert_has, warpline};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const ENVELOPE: &str = "id:string object:string created:number model:string choices:array";
const USAGE: &str = "prompt_tokens:number completion_tokens:number total_tokens:number \
                     prompt_tokens_details/cached_tokens:number completion_tokens_details/reasoning_tokens:number";

struct Served {
    process: Running,
    url: String,
    client: Client,
}

impl Served {
    fn start(model: &str) -> Self {
        let mut command = warpline(&format!(
            "serve @{model} {CPU} --served-model-name org/m --max-queue 64 --read-timeout 300 \
             --allowed-origins http://a.example,http://b.example --stream-keep-alive 0.5 --drain-timeout 300"
        ));
        let (process, url) = Running::serve(command.env("WARPLINE_API_KEY", "key"));
        Self { process, url, client: Client::builder().no_proxy().timeout(PATIENCE).build().unwrap() }
    }

    fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.url))
    }

    /// Sends the members of all `parts` as one object, which must be accepted.
    #[track_caller]
    fn post(&self, path: &str, parts: &[&Value]) -> Response {
        let members = parts.iter().flat_map(|part| part.as_object().unwrap().clone());
        let body = Value::Object(members.collect());
        let response = self.client.post(format!("{}{path}", self.url)).bearer_auth("key").json(&body).send().unwrap();
        assert_eq!(response.status(), 200, "{body} got {:?}", response.text());
        response
    }

    #[track_caller]
    fn ask(&self, path: &str, parts: &[&Value]) -> Value {
        self.post(path, parts).json().unwrap()
    }

    #[track_caller]
    fn stream(&self, path: &str, parts: &[&Value]) -> Vec<Value> {
        let response = self.post(path, &[parts, &[&json!({"stream": true})]].concat());
        assert!(response.headers()["content-type"].to_str().unwrap().starts_with("text/event-stream"));
        let text = response.text().unwrap();
        assert!(if path == RESPONSES { text.contains("event: response.") } else { text.ends_with("data: [DONE]\n\n") });
        let data = text.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|data| *data != "[DONE]");
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }
}

/// What all three generating routes take. The bias leaves only token 64, which is `a`.
fn sampling() -> Value {
    json!({
        "model": "org/m", "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1,
        "presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "logit_bias": {"64": 100},
        "min_tokens": 1, "stop": ["never"], "stop_token_ids": [3], "ignore_eos": true, "skip_special_tokens": false,
        "user": "u", "safety_identifier": "s", "prompt_cache_key": "k", "service_tier": "auto", "metadata": {"a": "b"},
        "store": false, "a_field_of_another_server": 1,
    })
}

fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "Hello"}]})
}

/// Has a single instance, so that even random weights complete it.
fn schema() -> Value {
    json!({"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"], "additionalProperties": false})
}

#[track_caller]
fn assert_fits_schema(text: &Value) {
    assert_eq!(serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap(), json!({"n": 1}));
}

/// The first of `events` that has something at `pointer`.
#[track_caller]
fn first_with<'a>(events: &'a [Value], pointer: &str) -> &'a Value {
    let mut found = events.iter().filter_map(|event| event.pointer(pointer));
    found.find(|value| !value.is_null()).unwrap_or_else(|| panic!("there is no {pointer} in {events:?}"))
}

#[test]
fn the_small_routes_answer_and_sigterm_ends_the_server() {
    let mut served = Served::start("qwen2");
    let health = served.get("/health").header("x-request-id", "mine").header("origin", "http://b.example");
    let health = health.send().unwrap();
    assert_eq!(health.headers()["x-request-id"], "mine");
    assert_eq!(health.headers()["access-control-allow-origin"], "http://b.example");
    assert_eq!(health.json::<Value>().unwrap()["status"], "ok");

    let get = |path| served.get(path).bearer_auth("key").send().unwrap().json::<Value>().unwrap();
    let list = get("/v1/models");
    assert_eq!(list["object"], "list");
    for model in [&list["data"][0], &get("/v1/models/org/m")] {
        assert_eq!(json!([model["id"], model["object"], model["max_model_len"]]), json!(["org/m", "model", 2048]));
        assert_has(model, "created:number owned_by:string");
    }
    let locked = served.get("/v1/models").send().unwrap();
    assert_eq!(locked.status(), 401);
    assert_has(&locked.json().unwrap(), "error/message:string error/type:string error/param error/code:string");

    let text = served.ask("/tokenize", &[&json!({"prompt": "a<|im_end|>", "add_special_tokens": false})]);
    assert_eq!(json!([text["tokens"], text["count"], text["max_model_len"]]), json!([[64, 379], 2, 2048]));
    let chat = served.ask("/tokenize", &[&hello(), &json!({"add_generation_prompt": false})]);
    let prompt = served.ask("/detokenize", &[&json!({"tokens": chat["tokens"]})]);
    assert_eq!(prompt["prompt"], "<|im_start|>user\nHello<|im_end|>\n");

    // SAFETY: the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(served.process.child.id() as i32, libc::SIGTERM) }, 0);
    assert!(served.process.child.wait().unwrap().success());
}

#[test]
fn completions_continue_and_score_prompts() {
    let served = Served::start("llama");
    let request = json!({"prompt": ["Hi", "Ho"], "n": 2, "best_of": 2, "max_tokens": 3, "add_special_tokens": false});
    let answer = served.ask(COMPLETIONS, &[&sampling(), &request]);
    assert_has(&answer, ENVELOPE);
    assert_has(&answer["usage"], USAGE);
    let last = &answer["choices"][3];
    assert_eq!(json!([last["index"], last["text"], last["finish_reason"]]), json!([3, "aaa", "length"]));
    assert_eq!(answer["object"], "text_completion");

    let golden = Golden::of("llama");
    let request = json!({"prompt": golden.tokens, "echo": true, "logprobs": 2, "max_tokens": 0});
    let logprobs = &served.ask(COMPLETIONS, &[&request])["choices"][0]["logprobs"];
    assert_has(logprobs, "tokens/47:string token_logprobs/0:null top_logprobs/1:object text_offset/47:number");
    let scores = &logprobs["token_logprobs"].as_array().unwrap()[1..];
    golden.assert_matches(scores.iter().map(|score| score.as_f64().unwrap() as f32));

    let request = json!({"prompt": golden.tokens, "stream_options": {"include_usage": true}});
    let chunks = served.stream(COMPLETIONS, &[&sampling(), &request]);
    let text: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["text"].as_str()).collect();
    assert_eq!(text, "a".repeat(16));
    assert_eq!(first_with(&chunks, "/usage")["prompt_tokens_details"]["cached_tokens"], 32);

    let request = json!({"prompt": "Hi", "max_tokens": 1, "response_format": {"type": "json_object"}, "seed": 1});
    assert!(served.ask(COMPLETIONS, &[&request])["choices"][0]["text"].as_str().unwrap().starts_with('{'));
}

#[test]
fn chats_take_every_kind_of_message() {
    let served = Served::start("qwen3");
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let request = json!({
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "developer", "content": "Be kind."},
            {"role": "user", "name": "u", "content": [{"type": "text", "text": "Hello"}]},
            {"role": "assistant", "content": null, "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "42"},
        ],
        "n": 2, "max_tokens": 9, "max_completion_tokens": 3, "logprobs": true, "top_logprobs": 2,
        "modalities": ["text"], "response_format": {"type": "text"}, "reasoning_effort": "none",
        "chat_template_kwargs": {"unused": 1}, "add_generation_prompt": true,
    });
    let answer = served.ask(CHAT, &[&sampling(), &request]);
    assert_has(&answer, ENVELOPE);
    assert_has(&answer["usage"], USAGE);
    assert_eq!(answer["object"], "chat.completion");
    let choice = &answer["choices"][1];
    assert_has(choice, "index:number message/refusal logprobs/refusal");
    let said = json!([choice["message"]["role"], choice["message"]["content"], choice["finish_reason"]]);
    assert_eq!(said, json!(["assistant", "aaa", "length"]));
    for entry in ["/logprobs/content/2", "/logprobs/content/2/top_logprobs/1"] {
        assert_has(choice.pointer(entry).unwrap(), "token:string logprob:number bytes:array");
    }

    let request = json!({"max_tokens": 3, "stream_options": {"include_usage": true}});
    let chunks = served.stream(CHAT, &[&sampling(), &hello(), &request]);
    chunks.iter().for_each(|chunk| assert_has(chunk, ENVELOPE));
    assert_eq!(chunks[0]["object"], "chat.completion.chunk");
    assert_eq!(first_with(&chunks, "/choices/0/delta/role"), "assistant");
    assert_eq!(first_with(&chunks, "/choices/0/finish_reason"), "length");
    let text: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect();
    assert_eq!(text, "aaa");
    assert_has(first_with(&chunks, "/usage"), USAGE);
}

#[test]
fn chats_follow_schemas_and_call_tools() {
    let served = Served::start("qwen2");
    let greedy = json!({"temperature": 0, "max_tokens": 200});
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "strict": true, "schema": schema()}});
    let answer = served.ask(CHAT, &[&hello(), &greedy, &json!({"response_format": format})]);
    assert_fits_schema(&answer["choices"][0]["message"]["content"]);
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");

    let function = json!({"name": "f", "description": "Does it.", "parameters": schema(), "strict": true});
    let tools = json!({"tools": [{"type": "function", "function": function}], "parallel_tool_calls": false});
    let named = json!({"type": "function", "function": {"name": "f"}});
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}});
    for choice in [json!("required"), named, allowed] {
        let answer = served.ask(CHAT, &[&hello(), &greedy, &tools, &json!({"tool_choice": choice})]);
        let call = &answer["choices"][0]["message"]["tool_calls"][0];
        assert_has(call, "id:string type:string function/name:string");
        assert_fits_schema(&call["function"]["arguments"]);
        assert_eq!(answer["choices"][0]["finish_reason"], "tool_calls");
    }
    for choice in ["auto", "none"] {
        let answer = served.ask(CHAT, &[&hello(), &tools, &json!({"tool_choice": choice, "max_tokens": 1})]);
        assert_eq!(answer["usage"]["completion_tokens"], 1);
    }
    let chunks = served.stream(CHAT, &[&hello(), &greedy, &tools, &json!({"tool_choice": "required"})]);
    assert_has(first_with(&chunks, "/choices/0/delta/tool_calls/0"), "index:number id:string function/name:string");
}

#[test]
fn reasoning_that_the_template_opens_is_set_apart() {
    let folder = tempfile::TempDir::new().unwrap();
    let template = folder.path().join("template.jinja");
    let source = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                  {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}";
    std::fs::write(&template, source).unwrap();
    let mut command = warpline(&format!("serve @qwen3 {CPU} --served-model-name org/m"));
    let (process, url) = Running::serve(command.arg("--chat-template").arg(template));
    let served = Served { process, url, client: Client::builder().no_proxy().timeout(PATIENCE).build().unwrap() };

    let chat = served.ask(CHAT, &[&sampling(), &hello(), &json!({"max_tokens": 3})]);
    assert_eq!(chat["choices"][0]["message"]["reasoning_content"], "aaa");
    let events = served.stream(RESPONSES, &[&sampling(), &json!({"input": "Hello", "max_output_tokens": 3})]);
    assert!(events.iter().any(|event| event["type"] == "response.reasoning_text.delta"));
    let item = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(json!([item["type"], item["content"][0]["text"]]), json!(["reasoning", "aaa"]));
}

#[test]
fn responses_take_every_kind_of_item() {
    let served = Served::start("qwen2");
    let request = json!({
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "42"},
        ],
        "instructions": "Be brief.", "max_output_tokens": 3, "top_logprobs": 1, "n": 1, "truncation": "disabled",
        "include": ["message.output_text.logprobs"], "reasoning": {"effort": "none"},
    });
    let response = served.ask(RESPONSES, &[&sampling(), &request]);
    assert_has(
        &response,
        "id:string object:string created_at:number error:null model:string previous_response_id:null store:bool \
         instructions:string max_output_tokens:number metadata:object parallel_tool_calls:bool reasoning:object \
         temperature:number text/format/type:string tool_choice tools:array top_p:number truncation:string",
    );
    assert_has(
        &response["usage"],
        "input_tokens:number output_tokens:number total_tokens:number input_tokens_details/cached_tokens:number \
         input_tokens_details/cache_write_tokens:number output_tokens_details/reasoning_tokens:number",
    );
    let message = &response["output"][0];
    assert_has(message, "id type role status content/0/type content/0/annotations content/0/logprobs/2/top_logprobs/0");
    let said = json!([response["status"], response["incomplete_details"]["reason"], message["content"][0]["text"]]);
    assert_eq!(said, json!(["incomplete", "max_output_tokens", "aaa"]));
}

#[test]
fn responses_stream_text_and_calls() {
    let served = Served::start("qwen2");
    let greedy = json!({"input": "Hello", "temperature": 0, "max_output_tokens": 200});
    let event = |events: &[Value], name: &str| {
        let found = events.iter().find(|event| event["type"] == format!("response.{name}"));
        found.unwrap_or_else(|| panic!("there is no {name} in {events:?}")).clone()
    };

    let format = json!({"text": {"format": {"type": "json_schema", "name": "s", "schema": schema()}}});
    let events = served.stream(RESPONSES, &[&greedy, &format]);
    events.iter().for_each(|event| assert_has(event, "sequence_number:number"));
    for (name, fields) in [
        ("created", "response/id"),
        ("in_progress", "response/id"),
        ("output_item.added", "output_index item/id"),
        ("content_part.added", "item_id output_index content_index part/type"),
        ("output_text.delta", "item_id output_index content_index delta logprobs"),
        ("output_text.done", "item_id output_index content_index text logprobs"),
        ("content_part.done", "item_id output_index content_index part/text"),
        ("output_item.done", "output_index item/status"),
        ("completed", "response/completed_at response/usage/total_tokens"),
    ] {
        assert_has(&event(&events, name), fields);
    }
    assert_fits_schema(&event(&events, "output_text.done")["text"]);

    let tools = json!({
        "tools": [{"type": "function", "name": "f", "parameters": schema()}],
        "tool_choice": {"type": "function", "name": "f"},
    });
    let events = served.stream(RESPONSES, &[&greedy, &tools]);
    assert_has(&event(&events, "function_call_arguments.delta"), "item_id output_index delta");
    assert_fits_schema(&event(&events, "function_call_arguments.done")["arguments"]);
    assert_has(&event(&events, "completed")["response"]["output"][0], "id type call_id name arguments status");
}

#[test]
fn every_metric_is_there_with_its_kind() {
    let served = Served::start("llama");
    served.ask(COMPLETIONS, &[&sampling(), &json!({"prompt": [1, 2], "max_tokens": 3})]);
    // The CPU's ceiling is measured some time after a scrape.
    let deadline = Instant::now() + PATIENCE;
    let text = loop {
        let text = served.get("/metrics").send().unwrap().text().unwrap();
        if text.contains("warpline_bandwidth_ceiling_bytes_per_second") || Instant::now() > deadline {
            break text;
        }
        thread::sleep(Duration::from_millis(100));
    };
    let gauges = "requests_running requests_waiting kv_pages_in_use kv_cache_tokens bandwidth_utilization \
                  bandwidth_ceiling_bytes_per_second";
    let counters = "prompt_tokens_total generation_tokens_total prefix_cache_hit_tokens_total preemptions_total \
                    steps_total draft_tokens_total accepted_draft_tokens_total draft_steps_total costly_masks_total \
                    http_responses_total bytes_moved_total";
    let histograms = "queue_time_seconds time_to_first_token_seconds time_between_tokens_seconds";
    for (kind, names) in [("gauge", gauges), ("counter", counters), ("histogram", histograms)] {
        for name in names.split_whitespace() {
            assert!(text.contains(&format!("# TYPE warpline_{name} {kind}\n")), "there is no {name} in {text}");
        }
    }
    for (name, labels, value) in [
        ("prompt_tokens_total", &[][..], " 2"),
        ("generation_tokens_total", &[], " 3"),
        ("kv_cache_tokens", &[], " 2048"),
        ("http_responses_total", &[r#"route="/v1/completions""#, r#"status="200""#], " 1"),
    ] {
        let mut samples = text.lines().filter(|line| line.starts_with(&format!("warpline_{name}")));
        let is_it = |line: &str| line.ends_with(value) && labels.iter().all(|label| line.contains(label));
        assert!(samples.any(is_it), "{name} is not{value} in {text}");
    }
}
