//! Properties of request parsing, over all generating routes.

use axum::http::StatusCode;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use super::chat::ChatRequest;
use super::completions::CompletionRequest;
use super::messages::MessageRequest;
use super::responses::ResponseRequest;
use crate::error::Result;
use crate::field::Field;
use crate::http::body;

const VOCABULARY: usize = 100;

#[derive(Clone, Copy, Debug)]
enum Route {
    Chat,
    Completions,
    Responses,
    Messages,
}

impl Route {
    /// Everything that was understood of the request, as text.
    fn parse(self, json: &Value) -> Result<String> {
        let request = Field::root(json);
        match self {
            Self::Chat => ChatRequest::parse(&request, VOCABULARY).map(|parsed| format!("{parsed:?}")),
            Self::Completions => CompletionRequest::parse(&request, VOCABULARY).map(|parsed| format!("{parsed:?}")),
            Self::Messages => MessageRequest::parse(&request, VOCABULARY).map(|parsed| format!("{parsed:?}")),
            // What a response says back is kept as it came.
            Self::Responses => ResponseRequest::parse(&request, VOCABULARY)
                .map(|parsed| format!("{parsed:?}").split_once("repeated:").unwrap().0.to_owned()),
        }
    }

    /// A valid request that uses nearly every field.
    fn example(self) -> Value {
        let mut request = json!({
            "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": -3, "n": 1, "stop": ["a"],
            "stop_token_ids": [99], "min_tokens": 1, "ignore_eos": true, "logit_bias": {"7": -100}, "stream": true,
            "presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.1, "user": "a", "store": true,
            "cache_salt": "a", "priority": -1,
        });
        let own = match self {
            Self::Chat => json!({
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"},
                    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
                    {"role": "tool", "tool_call_id": "1", "content": "4"},
                ],
                "max_completion_tokens": 5, "max_tokens": 9, "logprobs": true, "top_logprobs": 2,
                "tools": [{"type": "function", "function": {"name": "f", "strict": true}}],
                "tool_choice": {"type": "function", "function": {"name": "f"}}, "parallel_tool_calls": false,
                "response_format": {"type": "json_object"}, "stream_options": {"include_usage": true},
            }),
            Self::Completions => json!({"prompt": [[1, 2], "b"], "echo": true, "logprobs": 1, "max_tokens": 3}),
            Self::Messages => json!({
                "max_tokens": 5, "system": [{"type": "text", "text": "Be brief"}], "stop_sequences": ["b"],
                "messages": [
                    {"role": "user", "content": "Hi"},
                    {"role": "assistant", "content": [
                        {"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "1", "name": "f", "input": "{}"},
                    ]},
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "4", "is_error": true}]},
                ],
                "tools": [{"name": "f", "input_schema": {}}],
                "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
                "thinking": {"type": "enabled", "budget_tokens": 3}, "output_config": {"effort": "low"},
                "guided_choice": ["a"], "thinking_token_budget": 2, "enable_thinking": true,
            }),
            Self::Responses => json!({
                "instructions": "Be brief", "max_output_tokens": 5, "include": ["message.output_text.logprobs"],
                "input": [
                    {"role": "user", "content": "Hi"},
                    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                    {"type": "function_call_output", "call_id": "1", "output": "4"},
                ],
                "tools": [{"type": "function", "name": "f"}], "tool_choice": "required",
                "text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "low"},
            }),
        };
        request.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        request
    }
}

/// The JSON pointer of everything inside `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        Value::Object(members) => members.iter().map(|(key, member)| (key.clone(), member)).collect(),
        _ => Vec::new(),
    };
    let below = |(key, child): (String, _)| {
        pointers(child).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}

fn for_each_place(mut check: impl FnMut(Route, &Value, &str)) {
    for route in [Route::Chat, Route::Completions, Route::Responses, Route::Messages] {
        let example = route.example();
        route.parse(&example).unwrap();
        pointers(&example).iter().for_each(|pointer| check(route, &example, pointer));
    }
}

fn with(request: &Value, pointer: &str, value: Value) -> Value {
    let mut request = request.clone();
    *request.pointer_mut(pointer).unwrap() = value;
    request
}

#[test]
fn a_wrong_type_anywhere_is_refused_by_name() {
    for_each_place(|route, example, pointer| {
        let wrong = if example.pointer(pointer).unwrap().is_boolean() { json!(1) } else { json!(true) };
        let error = route.parse(&with(example, pointer, wrong)).expect_err(pointer);
        let blamed = format!("/{}", error.param.unwrap().replace(['.', '['], "/").replace(']', ""));
        assert!(blamed == pointer || blamed == "/logit_bias", "{route:?} blames {blamed} for {pointer}");
    });
}

#[test]
fn null_is_the_same_as_leaving_a_field_out() {
    for_each_place(|route, example, pointer| {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        let mut without = example.clone();
        if let Some(members) = without.pointer_mut(parent).unwrap().as_object_mut().filter(|_| parent != "/logit_bias")
        {
            members.shift_remove(key);
            let parse = |request| route.parse(request).map_err(|error| error.message);
            assert_eq!(parse(&with(example, pointer, Value::Null)), parse(&without), "{route:?} {pointer}");
        }
    });
}

#[test]
fn unknown_fields_change_nothing() {
    for_each_place(|route, example, pointer| {
        // A function's definition goes to the template as it is.
        let is_ours = !pointer.starts_with("/tools") && pointer != "/logit_bias";
        let mut request = example.clone();
        request["never_heard_of"] = json!([1]);
        if let Some(members) = request.pointer_mut(pointer).unwrap().as_object_mut().filter(|_| is_ours) {
            members.insert("never_heard_of".into(), json!({}));
        }
        assert_eq!(route.parse(&request).unwrap(), route.parse(example).unwrap());
    });
}

fn any_json() -> impl Strategy<Value = Value> {
    let edges =
        json!([null, true, 0, -1, 2, 100, 0.5, 1e308, -1e308, u64::MAX, i64::MIN, "", "function", "user", "text"]);
    let leaf = prop_oneof![
        select(edges.as_array().unwrap().clone()),
        any::<i64>().prop_map(Value::from),
        ".{0,8}".prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let key = select(&["type", "role", "content", "text", "name", "function", "7"]);
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((key, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(crate::seeded_cases(3000))]

    #[test]
    fn any_change_is_accepted_or_gets_a_400_that_names_a_field(
        route in select(&[Route::Chat, Route::Completions, Route::Responses, Route::Messages]),
        changes in prop::collection::vec((any::<Index>(), any_json()), 1..4),
    ) {
        let change = |request, (place, value): (Index, _)| {
            with(&request, place.get::<String>(&pointers(&request)), value)
        };
        if let Err(error) = route.parse(&changes.into_iter().fold(route.example(), change)) {
            prop_assert_eq!(error.status, StatusCode::BAD_REQUEST);
            prop_assert!(error.message.contains(&error.param.unwrap()));
        }
    }

    #[test]
    fn a_damaged_body_is_read_as_plain_json_would_be(damage in prop::collection::vec(any::<(Index, u8)>(), 0..3)) {
        let mut bytes = Route::Chat.example().to_string().into_bytes();
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        let plain = serde_json::from_slice::<Value>(&bytes).map_err(|_| StatusCode::BAD_REQUEST);
        prop_assert_eq!(body::parse(&bytes).map_err(|error| error.status), plain);
    }
}
