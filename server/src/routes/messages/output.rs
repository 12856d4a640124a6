//! A message's content blocks, and the events that announce them.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::model::Model;
use crate::reply::{Delta, Events, Finish, Format, Usage, to_json};
use crate::routes::envelope::with;
use crate::syntax::{Part, close_json};

/// What ends a reply that the model does not.
#[derive(PartialEq)]
pub(super) enum Limit {
    Asked,
    Context,
    /// The request only fills the prefix cache, and its one token is dropped.
    Nothing,
}

pub(crate) struct MessageFormat {
    /// The message, less its content.
    message: Value,
    is_stream: bool,
    limit: Limit,
    has_started: bool,
    /// The blocks that the stream has begun, and the type of the one that is open.
    blocks: usize,
    open: Option<&'static str>,
}

impl MessageFormat {
    pub(super) fn new(model: &Model, is_stream: bool, limit: Limit) -> Self {
        let message = json!({
            "id": crate::new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "stop_reason": null,
            "stop_sequence": null,
        });
        Self { message, is_stream, limit, has_started: false, blocks: 0, open: None }
    }

    fn note_finish(&mut self, Delta { finish, stop_string, .. }: &Delta) {
        let Some(finish) = finish else { return };
        let stop_string = stop_string.as_deref().filter(|_| *finish == Finish::Stop);
        self.message["stop_sequence"] = stop_string.into();
        self.message["stop_reason"] = match finish {
            Finish::Length if self.limit == Limit::Context => "model_context_window_exceeded",
            Finish::Length => "max_tokens",
            Finish::ToolCalls => "tool_use",
            Finish::Stop if stop_string.is_some() => "stop_sequence",
            Finish::Stop => "end_turn",
        }
        .into();
    }

    fn begin(&mut self, kind: &'static str, block: Value, events: &mut Events) {
        self.end(events);
        send("content_block_start", json!({"index": self.blocks, "content_block": block}), events);
        (self.blocks, self.open) = (self.blocks + 1, Some(kind));
    }

    fn end(&mut self, events: &mut Events) {
        if self.open.take().is_some() {
            send("content_block_stop", json!({"index": self.blocks - 1}), events);
        }
    }
}

fn send(name: &str, event: Value, events: &mut Events) {
    events.named(name, &with(event, "type", [name]));
}

fn text_block(kind: &str, text: String) -> Value {
    let mut block = Value::from_iter([("type", Value::from(kind)), (kind, text.into())]);
    if kind == "thinking" {
        block["signature"] = "".into();
    }
    block
}

/// It has no `input` yet.
fn call_block(name: &str) -> Value {
    json!({"type": "tool_use", "id": crate::new_id("toolu_"), "name": name})
}

/// Anthropic's `input_tokens` leaves out what the cache supplied.
fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    })
}

impl Format for MessageFormat {
    fn kept_bytes(&self, delta: &Delta) -> usize {
        if self.is_stream { 0 } else { 3 * delta.text_bytes() }
    }

    fn whole(mut self, mut choices: Vec<Delta>, mut usage: Usage) -> Vec<u8> {
        let mut all = choices.remove(0);
        if self.limit == Limit::Nothing {
            all = Delta { finish: Some(Finish::Length), ..Delta::default() };
            (usage.completion_tokens, usage.reasoning_tokens) = (0, 0);
        }
        self.note_finish(&all);
        self.message["usage"] = usage_json(usage);
        let (mut content, mut parts) = (Vec::new(), all.parts.into_iter().peekable());
        while let Some(part) = parts.next() {
            content.push(match part {
                Part::Reasoning(text) => with(text_block("thinking", text), "input", None),
                Part::Content(text) | Part::Arguments(text) => with(text_block("text", text), "input", None),
                Part::Call(name) => {
                    let input = match parts.next_if(|next| matches!(next, Part::Arguments(_))) {
                        Some(Part::Arguments(text)) => close_json(&text),
                        _ => "{}".into(),
                    };
                    with(call_block(&name), "input", Some(RawValue::from_string(input).expect("closed JSON is valid")))
                }
            });
        }
        to_json(&with(&self.message, "content", [content]))
    }

    fn stream(&mut self, delta: Delta, events: &mut Events) {
        // The start waits for the first token, since only then is it known what the cache supplied.
        if !std::mem::replace(&mut self.has_started, true) {
            let mut message = self.message.clone();
            (message["content"], message["usage"]) = (json!([]), usage_json(delta.usage));
            send("message_start", json!({"message": message}), events);
        }
        self.note_finish(&delta);
        for part in delta.parts {
            let (kind, change) = match part {
                Part::Content(text) if text.is_empty() => continue,
                Part::Content(text) => ("text", json!({"type": "text_delta", "text": text})),
                Part::Reasoning(text) => ("thinking", json!({"type": "thinking_delta", "thinking": text})),
                Part::Arguments(text) => ("tool_use", json!({"type": "input_json_delta", "partial_json": text})),
                Part::Call(name) => {
                    let mut block = call_block(&name);
                    block["input"] = json!({});
                    self.begin("tool_use", block, events);
                    continue;
                }
            };
            if self.open != Some(kind) {
                self.begin(kind, text_block(kind, String::new()), events);
            }
            send("content_block_delta", json!({"index": self.blocks - 1, "delta": change}), events);
        }
    }

    fn close_stream(&mut self, usage: Usage, events: &mut Events) {
        self.end(events);
        let stop = Value::from_iter(["stop_reason", "stop_sequence"].map(|key| (key, self.message[key].take())));
        send("message_delta", json!({"delta": stop, "usage": usage_json(usage)}), events);
        send("message_stop", json!({}), events);
    }

    fn fail_stream(&mut self, error: &ApiError, events: &mut Events) {
        events.named("error", &error.anthropic_body());
    }
}
