//! A chat's choices, as messages or as the chunks of a stream.

use serde::Serialize;
use serde_json::{Value, json};
use warpline_engine::Scores;

use crate::reply::logprobs::Entries;
use crate::reply::{Delta, Events, Finish, Format, Usage};
use crate::routes::envelope::Envelope;
use crate::syntax::Part;

pub(crate) struct ChatFormat {
    envelope: Envelope,
    sent: Vec<Sent>,
}

/// What the stream has said of one choice.
#[derive(Clone, Default)]
struct Sent {
    role: bool,
    calls: usize,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<Finish>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Said {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Entries<'a>,
    refusal: (),
}

impl ChatFormat {
    pub(super) fn new(envelope: Envelope, n: usize) -> Self {
        Self { envelope, sent: vec![Sent::default(); n] }
    }

    fn entries<'a>(&'a self, scored: &'a [(u32, Scores)]) -> Entries<'a> {
        Entries { tokenizer: self.envelope.model.engine.tokenizer(), scored }
    }

    /// `said` with the tokens and the finish of `delta`.
    fn choice<'a>(&'a self, said: Said, delta: &'a Delta) -> Choice<'a> {
        let Delta { choice: index, scored, token_ids, finish, .. } = delta;
        Choice {
            index: *index,
            said,
            logprobs: (!scored.is_empty()).then(|| Logprobs { content: self.entries(scored), refusal: () }),
            finish_reason: *finish,
            token_ids: self.envelope.delivery.has_token_ids.then_some(token_ids),
        }
    }

    fn send(&mut self, change: Value, delta: &Delta, events: &mut Events) {
        self.envelope.chunk(self.choice(Said::Delta(change), delta), delta.usage, events);
        self.envelope.prompt_token_ids = None;
    }
}

impl Format for ChatFormat {
    fn opening_bytes(&self) -> usize {
        self.envelope.delivery.id_bytes(self.envelope.prompt_token_ids.as_ref().map_or(0, Vec::len))
    }

    fn kept_bytes(&self, delta: &Delta) -> usize {
        let delivery = self.envelope.delivery;
        if delivery.stream {
            return 0;
        }
        2 * delta.text_bytes() + self.entries(&delta.scored).size_bytes() + delivery.id_bytes(delta.token_ids.len())
    }

    fn whole(self, mut choices: Vec<Delta>, usage: Usage) -> Vec<u8> {
        let choices =
            choices.iter_mut().map(|all| self.choice(Said::Message(message(std::mem::take(&mut all.parts))), all));
        self.envelope.whole(choices, usage)
    }

    fn stream(
        &mut self,
        Delta { choice: index, parts, scored, token_ids, finish, usage, .. }: Delta,
        events: &mut Events,
    ) {
        let sent = &mut self.sent[index];
        let mut changes: Vec<_> = parts.into_iter().map(|part| change(part, &mut sent.calls)).collect();
        if changes.is_empty() && (!scored.is_empty() || self.envelope.delivery.has_token_ids && !token_ids.is_empty()) {
            changes.push(json!({}));
        }
        // The role waits for the first token, since load testers take the first chunk's time as that token's.
        let mut role = None;
        if !std::mem::replace(&mut sent.role, true) {
            match changes.first_mut() {
                Some(call) if sent.calls > 0 => call["role"] = "assistant".into(),
                Some(text) if text["content"].is_string() => role = Some(json!({"role": "assistant", "content": ""})),
                _ => role = Some(json!({"role": "assistant"})),
            }
        }
        let bare = || Delta { usage, ..Delta::new(index) };
        let mut tokens = Delta { scored, token_ids, ..bare() };
        role.into_iter().for_each(|role| self.send(role, &bare(), events));
        changes.into_iter().for_each(|change| self.send(change, &std::mem::replace(&mut tokens, bare()), events));
        if finish.is_some() {
            self.send(json!({}), &Delta { finish, ..bare() }, events);
        }
    }

    fn close_stream(&mut self, usage: Usage, events: &mut Events) {
        self.envelope.close(usage, events);
    }
}

fn new_call(name: String) -> Value {
    json!({"id": crate::new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}})
}

/// The `delta` of a chunk, for a choice that has begun this many calls.
fn change(part: Part, calls: &mut usize) -> Value {
    let mut call = match part {
        Part::Reasoning(text) => return json!({"reasoning_content": text}),
        Part::Content(text) => return json!({"content": text}),
        Part::Arguments(text) => json!({"function": {"arguments": text}}),
        Part::Call(name) => {
            *calls += 1;
            new_call(name)
        }
    };
    call["index"] = (*calls - 1).into();
    json!({"tool_calls": [call]})
}

fn message(parts: Vec<Part>) -> Value {
    let mut message = json!({"role": "assistant", "content": null, "refusal": null});
    let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
    for part in parts {
        match part {
            Part::Reasoning(text) => reasoning += &text,
            Part::Content(text) => content += &text,
            Part::Call(name) => calls.push(new_call(name)),
            Part::Arguments(text) => {
                calls.last_mut().expect("arguments follow a call")["function"]["arguments"] = text.into()
            }
        }
    }
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !content.is_empty() || calls.is_empty() {
        message["content"] = content.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}
