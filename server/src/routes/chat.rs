//! `/v1/chat/completions`.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};
use warpline_engine::{MAX_TOP_LOGPROBS, Request, Scores};

use super::envelope::{Delivery, Envelope};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::lanes::Turn;
use crate::model::Model;
use crate::prompt::{Conversation, Dialect, EFFORTS, Message, Tools, Wishes};
use crate::reply::logprobs::Entries;
use crate::reply::{Delta, Events, Finish, Format, Job, Usage};
use crate::sampling::{self, Settings};
use crate::syntax::Part;

pub(super) const DIALECT: Dialect = Dialect {
    param: "messages",
    tools: Tools::parse_chat,
    messages: Message::parse_all,
    wishes: |request| Ok(Wishes { effort: request.get("reasoning_effort").one_of(&EFFORTS)?, ..Wishes::default() }),
};
/// Over all choices.
const MAX_PROMPT_TOKENS: usize = 1 << 25;

/// A chat request whose every field has been checked.
#[derive(Debug)]
pub(super) struct ChatRequest {
    conversation: Conversation,
    settings: Settings,
    n: usize,
    delivery: Delivery,
}

impl ChatRequest {
    pub fn parse(request: &Field, vocabulary: usize) -> Result<Self> {
        request.refuse(&[
            ("audio", "this model writes only text"),
            ("echo", "use /v1/completions"),
            ("web_search_options", "offer a search function in `tools`"),
        ])?;
        request.get("modalities").list(usize::MAX, |modality| modality.one_of(&["text"]))?;
        let limit = |key| request.get(key).count(1..=usize::MAX);
        let top = request.get("top_logprobs");
        let logprobs = match (request.get("logprobs").flag()?, top.count(0..=MAX_TOP_LOGPROBS)?.unwrap_or(0)) {
            (true, count) => Some(count),
            (false, 0) => None,
            (false, _) => return Err(top.invalid("needs `logprobs` to be true")),
        };
        let max_tokens = limit("max_completion_tokens")?.or(limit("max_tokens")?);
        Ok(Self {
            conversation: Conversation::parse(request, &DIALECT)?,
            settings: sampling::parse(request, vocabulary, Request { max_tokens, logprobs, ..Request::default() })?,
            n: sampling::parse_n(request)?,
            delivery: Delivery::parse(request)?,
        })
    }
}

pub(super) fn prepare(request: ChatRequest, model: &Arc<Model>, turn: &Turn) -> Result<Job<ChatFormat>> {
    let ChatRequest { conversation, settings, n, delivery } = request;
    let (prompt, guidance) = model.prompter.prompt(conversation, turn)?;
    if prompt.len() * n > MAX_PROMPT_TOKENS {
        return Err(ApiError::invalid(
            "n",
            format!("`n` times the prompt is over {MAX_PROMPT_TOKENS} tokens; ask for fewer"),
        ));
    }
    let object = if delivery.stream { "chat.completion.chunk" } else { "chat.completion" };
    let mut envelope = Envelope::new(model, "chatcmpl-", object, delivery);
    envelope.prompt_token_ids = delivery.has_token_ids.then(|| prompt.clone());
    Ok(Job {
        model: model.clone(),
        settings,
        prompts: vec![prompt],
        n,
        guidance,
        stream: delivery.stream,
        format: ChatFormat { envelope, sent: vec![Sent::default(); n] },
    })
}

pub(super) struct ChatFormat {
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
