//! `/v1/chat/completions`.

mod output;

use std::sync::Arc;

use warpline_engine::{MAX_TOP_LOGPROBS, Request};

use self::output::ChatFormat;
use super::answer::Job;
use super::envelope::{Delivery, Envelope};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::json::Allowance;
use crate::lanes::Turn;
use crate::media;
use crate::model::Model;
use crate::prompt::{
    Call, Conversation, Dialect, EFFORTS, MAX_TOOLS, Message, Role, Strictness, Tool, Tools, Wishes, read_content,
    text_content,
};
use crate::sampling::{self, Settings};

pub(super) const DIALECT: Dialect = Dialect { param: "messages", tools, messages, wishes };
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

fn wishes(request: &Field) -> Result<Wishes> {
    Ok(Wishes { effort: request.get("reasoning_effort").one_of(&EFFORTS)?, ..Wishes::default() })
}

fn tools(request: &Field) -> Result<Tools> {
    let read = |tool: &Field| Tool::parse(&Tool::function(tool, true)?, "parameters", Strictness::Loose);
    Tools::new(request, request.get("tools").list(MAX_TOOLS, read)?.unwrap_or_default())?
        .choose(request, true, |_| false)
}

fn messages(request: &Field, _: &Tools, allowance: &mut Allowance) -> Result<Vec<Message>> {
    request.get("messages").required(|messages| messages.list(Message::MAX_COUNT, |it| message(it, allowance)))
}

fn message(message: &Field, allowance: &mut Allowance) -> Result<Message> {
    message.required(Field::object)?;
    message.refuse(&[("function_call", "use `tool_calls`")])?;
    media::refuse(message).and(media::refuse_audio(message))?;
    let role = Role::parse(&message.get("role"))?;
    let text = |key| message.get(key).string().map(|text| text.map(str::to_owned));
    let read_call = |call: &Field| {
        call.required(Field::object)?;
        call.get("type").one_of(&["function"])?;
        Call::parse(&call.get("id"), &call.get("function"), "arguments", allowance)
    };
    let calls = message.get("tool_calls").list(Message::MAX_COUNT, read_call)?.unwrap_or_default();
    if !calls.is_empty() && role != Role::Assistant {
        return Err(message.get("tool_calls").invalid("belongs in an assistant's turn"));
    }
    let mut thoughts = Vec::new();
    let content = match role {
        Role::Assistant => {
            read_content(&message.get("content"), Some(&mut thoughts))?.or(text("refusal")?).unwrap_or_default()
        }
        _ => message.get("content").required(text_content)?,
    };
    let reasoning = text("reasoning_content")?.or(text("reasoning")?).or(text("thinking")?);
    let reasoning = reasoning.or((!thoughts.is_empty()).then(|| thoughts.join("\n")));
    Ok(Message { role, content, name: text("name")?, reasoning, calls, call_id: text("tool_call_id")? })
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
        format: ChatFormat::new(envelope, n),
    })
}
