//! A response's output items, and the events that announce them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use warpline_engine::Scores;

use super::tools::FreeText;
use crate::error::ApiError;
use crate::model::Model;
use crate::prompt::Tools;
use crate::reply::logprobs::Entries;
use crate::reply::{Delta, Events, Finish, Format, Usage, to_json};
use crate::routes::envelope::{With, with};
use crate::syntax::Part;

/// The fields of a request that its response says back, as text.
pub(super) type Repeated = BTreeMap<&'static str, Box<RawValue>>;

pub(crate) struct ResponseFormat {
    model: Arc<Model>,
    /// The response object, less what is repeated and its output.
    response: Value,
    repeated: Repeated,
    /// How the client knows each function, by the model's name for it.
    callees: BTreeMap<String, Callee>,
    free_text: FreeText,
    /// The items that have ended, each with its status.
    output: Vec<(Item, &'static str)>,
    open: Option<Item>,
    /// The scores of tokens whose text has not been sent.
    unsent: Vec<(u32, Scores)>,
    finish: Option<Finish>,
    is_stream: bool,
    sequence_number: Cell<usize>,
}

/// An output item.
struct Item {
    kind: Kind,
    id: String,
    text: String,
    scored: Vec<(u32, Scores)>,
}

impl Item {
    fn has_part(&self) -> bool {
        !matches!(self.kind, Kind::Call { .. })
    }
}

#[derive(PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call { callee: Callee, call_id: String },
}

#[derive(Clone, PartialEq)]
pub(super) struct Callee {
    name: String,
    namespace: Option<String>,
    is_custom: bool,
}

impl Callee {
    pub fn all(tools: &Tools) -> BTreeMap<String, Self> {
        let callees = tools.offered().iter().map(|tool| {
            let (namespace, name) = tool.origin.clone().unzip();
            (tool.name.clone(), Self { name: name.unwrap_or(tool.name.clone()), namespace, is_custom: tool.is_custom })
        });
        callees.collect()
    }

    /// The type of its items, and the key of what the model passes it.
    fn spelling(&self) -> (&'static str, &'static str) {
        if self.is_custom { ("custom_tool_call", "input") } else { ("function_call", "arguments") }
    }
}

impl Kind {
    /// What the names of this item's `delta` and `done` events start with.
    fn event(&self) -> &'static str {
        match self {
            Self::Reasoning => "reasoning_text",
            Self::Message => "output_text",
            Self::Call { callee, .. } if callee.is_custom => "custom_tool_call_input",
            Self::Call { .. } => "function_call_arguments",
        }
    }
}

impl ResponseFormat {
    pub(super) fn new(
        model: Arc<Model>,
        repeated: Repeated,
        callees: BTreeMap<String, Callee>,
        is_stream: bool,
    ) -> Self {
        let response = json!({
            "id": crate::new_id("resp_"),
            "object": "response",
            "created_at": crate::unix_seconds(),
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "model": model.name,
            "usage": null,
            "previous_response_id": null,
            "store": false,
        });
        let (output, unsent, sequence_number, free_text) = Default::default();
        Self {
            model,
            response,
            repeated,
            callees,
            free_text,
            output,
            open: None,
            unsent,
            finish: None,
            is_stream,
            sequence_number,
        }
    }

    fn send(&self, name: &str, event: impl Serialize, events: &mut Events) {
        if self.is_stream {
            let (name, number) =
                (format!("response.{name}"), self.sequence_number.replace(self.sequence_number.get() + 1));
            events.named(&name, &with(with(event, "type", [&name]), "sequence_number", [number]));
        }
    }

    /// Sends an event about the text or arguments of `item`.
    fn send_about(&self, item: &Item, name: &str, event: impl Serialize, events: &mut Events) {
        let event = with(with(event, "item_id", [&item.id]), "output_index", [self.output.len()]);
        self.send(name, with(event, "content_index", item.has_part().then_some(0)), events);
    }

    fn send_item(&self, name: &str, item: impl Serialize, events: &mut Events) {
        self.send(name, with(json!({"output_index": self.output.len()}), "item", [item]), events);
    }

    fn entries<'a>(&'a self, scored: &'a [(u32, Scores)]) -> Entries<'a> {
        Entries { tokenizer: self.model.engine.tokenizer(), scored }
    }

    /// `object`, with the logprobs of `scored` if it is about a message.
    fn scored<'a, A>(&'a self, object: A, kind: &Kind, scored: &'a [(u32, Scores)]) -> With<A, Entries<'a>> {
        with(object, "logprobs", (*kind == Kind::Message).then(|| self.entries(scored)))
    }

    /// The one content part of an item that has one.
    fn part<'a>(&'a self, Item { kind, text, scored, .. }: &'a Item) -> impl Serialize {
        let part = match kind {
            Kind::Reasoning => json!({"type": "reasoning_text"}),
            _ => json!({"type": "output_text", "annotations": []}),
        };
        self.scored(with(part, "text", [text]), kind, scored)
    }

    fn item<'a>(&'a self, item: &'a Item, status: &str) -> impl Serialize + use<'a> {
        let mut json = match &item.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": []}),
            Kind::Message => json!({"type": "message", "role": "assistant"}),
            Kind::Call { callee, call_id } => {
                let (kind, key) = callee.spelling();
                let mut call = json!({"type": kind, "call_id": call_id, "name": callee.name, key: item.text});
                callee.namespace.iter().for_each(|namespace| call["namespace"] = namespace.as_str().into());
                call
            }
        };
        (json["id"], json["status"]) = (item.id.as_str().into(), status.into());
        let content = || Vec::from_iter((status != "in_progress").then(|| self.part(item)));
        with(json, "content", item.has_part().then(content))
    }

    fn response(&self) -> impl Serialize {
        let output: Vec<_> = self.output.iter().map(|(item, status)| self.item(item, status)).collect();
        let member = self.repeated.iter().map(|(key, text)| (*key, text)).collect();
        with(With { object: &self.response, member }, "output", [output])
    }

    fn send_response(&self, name: &str, events: &mut Events) {
        self.send(name, BTreeMap::from([("response", self.response())]), events);
    }

    fn begin(&mut self, kind: Kind, events: &mut Events) {
        self.end("completed", events);
        self.free_text = FreeText::default();
        let prefix = match &kind {
            Kind::Reasoning => "rs_",
            Kind::Message => "msg_",
            Kind::Call { callee, .. } if callee.is_custom => "ctc_",
            Kind::Call { .. } => "fc_",
        };
        let item = Item { kind, id: crate::new_id(prefix), text: String::new(), scored: Vec::new() };
        self.send_item("output_item.added", self.item(&item, "in_progress"), events);
        if item.has_part() {
            self.send_about(&item, "content_part.added", BTreeMap::from([("part", self.part(&item))]), events);
        }
        self.open = Some(item);
    }

    /// Adds to the open item, or to a new one if that is not of the `kind` given.
    fn extend(&mut self, kind: Option<Kind>, text: String, events: &mut Events) {
        if let Some(kind) = kind.filter(|kind| self.open.as_ref().is_none_or(|item| item.kind != *kind)) {
            self.begin(kind, events);
        }
        let (mut item, scored) = (self.open.take().expect("arguments follow a call"), std::mem::take(&mut self.unsent));
        let event = self.scored(BTreeMap::from([("delta", &text)]), &item.kind, &scored);
        self.send_about(&item, &format!("{}.delta", item.kind.event()), event, events);
        if item.kind == Kind::Message {
            item.scored.extend(scored);
        }
        item.text += &text;
        self.open = Some(item);
    }

    fn end(&mut self, status: &'static str, events: &mut Events) {
        let Some(item) = self.open.take() else { return };
        // A call that is sent as it is written may be stopped, or go wrong, before its arguments end.
        let is_partial = match &item.kind {
            Kind::Call { callee, .. } if callee.is_custom => !self.free_text.is_over,
            Kind::Call { .. } => serde_json::from_str::<IgnoredAny>(&item.text).is_err(),
            _ => false,
        };
        let status = if is_partial { "incomplete" } else { status };
        let done = match &item.kind {
            Kind::Call { callee, .. } => BTreeMap::from([("name", &callee.name), (callee.spelling().1, &item.text)]),
            _ => BTreeMap::from([("text", &item.text)]),
        };
        self.send_about(
            &item,
            &format!("{}.done", item.kind.event()),
            self.scored(done, &item.kind, &item.scored),
            events,
        );
        if item.has_part() {
            self.send_about(&item, "content_part.done", BTreeMap::from([("part", self.part(&item))]), events);
        }
        self.send_item("output_item.done", self.item(&item, status), events);
        self.output.push((item, status));
    }

    /// Ends the output, and sends the response with its final `status`.
    fn conclude(&mut self, status: &'static str, events: &mut Events) {
        self.end(if status == "completed" { status } else { "incomplete" }, events);
        self.response["status"] = status.into();
        self.send_response(status, events);
    }
}

impl Format for ResponseFormat {
    /// A stream opens with two copies of the response.
    fn opening_bytes(&self) -> usize {
        let copies = if self.is_stream { 3 } else { 2 };
        copies * self.repeated.values().map(|text| text.get().len()).sum::<usize>()
    }

    /// A stream ends with four events that each have all of the last item.
    fn kept_bytes(&self, delta: &Delta) -> usize {
        let copies = if self.is_stream { 4 } else { 1 };
        (copies + 1) * delta.text_bytes() + copies * self.entries(&delta.scored).size_bytes()
    }

    /// A whole response is the one that its stream would end with.
    fn gather(&mut self, delta: Delta, _: &mut [Delta]) {
        self.stream(delta, &mut Events::default());
    }

    fn whole(mut self, _: Vec<Delta>, usage: Usage) -> Vec<u8> {
        self.close_stream(usage, &mut Events::default());
        to_json(&self.response())
    }

    fn open_stream(&mut self, events: &mut Events) {
        ["created", "in_progress"].into_iter().for_each(|name| self.send_response(name, events));
    }

    fn stream(&mut self, delta: Delta, events: &mut Events) {
        self.unsent.extend(delta.scored);
        self.finish = delta.finish;
        for part in delta.parts {
            match part {
                Part::Content(text) if text.is_empty() => {}
                Part::Content(text) => self.extend(Some(Kind::Message), text, events),
                Part::Reasoning(text) => self.extend(Some(Kind::Reasoning), text, events),
                Part::Call(name) => {
                    self.begin(
                        Kind::Call { callee: self.callees[&name].clone(), call_id: crate::new_id("call_") },
                        events,
                    );
                }
                Part::Arguments(text) => {
                    let is_custom =
                        matches!(&self.open, Some(Item { kind: Kind::Call { callee, .. }, .. }) if callee.is_custom);
                    let text = if is_custom { self.free_text.push(&text) } else { text };
                    self.extend(None, text, events);
                }
            }
        }
        if delta.is_reasoning {
            self.unsent.clear();
        }
    }

    fn close_stream(&mut self, usage: Usage, events: &mut Events) {
        if self.open.is_none() {
            self.begin(Kind::Message, events);
        }
        // A stop token, and those of a stop string, have no text to come with.
        if let Some(message) = self.open.as_mut().filter(|item| item.kind == Kind::Message) {
            message.scored.append(&mut self.unsent);
        }
        self.response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        let is_cut = self.finish == Some(Finish::Length);
        if is_cut {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            self.response["completed_at"] = crate::unix_seconds().into();
        }
        self.conclude(if is_cut { "incomplete" } else { "completed" }, events);
    }

    fn fail_stream(&mut self, error: &ApiError, events: &mut Events) {
        self.response["error"] = json!({"code": "server_error", "message": error.message});
        self.conclude("failed", events);
    }
}
