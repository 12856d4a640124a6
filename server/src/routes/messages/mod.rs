//! Anthropic's `/v1/messages`, and its `count_tokens`.

mod output;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use warpline_engine::Request;

use self::output::{Limit, MessageFormat};
use super::answer::Job;
use super::tokenize::MAX_TOKENS;
use crate::app::App;
use crate::error::Result;
use crate::field::Field;
use crate::json::Allowance;
use crate::lanes::Turn;
use crate::media;
use crate::model::Model;
use crate::prompt::{
    AnswerFormat, Call, Choice, Conversation, Dialect, EFFORTS, MAX_TOOLS, Message, Role, Strictness, Tool, Tools,
    Wishes,
};
use crate::reply::{json_response, to_json};
use crate::sampling::{self, Settings};

const DIALECT: Dialect = Dialect { param: "messages", tools, messages, wishes };
/// Claude Code opens its system prompt with such a line. It is not for the model, and it differs between requests.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
/// What the `type` of a tool that only Anthropic can run starts with.
const HOSTED: [&str; 6] = ["web_search", "web_fetch", "code_execution", "tool_search_tool", "mcp_toolset", "advisor"];

/// A request for a message whose every field has been checked.
#[derive(Debug)]
pub(super) struct MessageRequest {
    conversation: Conversation,
    settings: Settings,
    stream: bool,
}

impl MessageRequest {
    pub fn parse(request: &Field, vocabulary: usize) -> Result<Self> {
        request.refuse(&[("mcp_servers", "offer their functions in `tools`"), ("container", "no code is run here")])?;
        request.get("n").count(1..=1)?;
        let stream = request.get("stream").flag()?;
        let least = if stream { 1 } else { 0 };
        let max_tokens = request.get("max_tokens").required(|limit| limit.count(least..=usize::MAX))?;
        let mut settings =
            sampling::parse(request, vocabulary, Request { max_tokens: Some(max_tokens), ..Request::default() })?;
        settings.request.stop.extend(sampling::stop(&request.get("stop_sequences"))?);
        Ok(Self { conversation: Conversation::parse(request, &DIALECT)?, settings, stream })
    }
}

fn wishes(request: &Field) -> Result<Wishes> {
    let (thinking, config) = (request.get("thinking"), request.get("output_config"));
    config.object()?;
    let kind = |_| thinking.get("type").required(|kind| kind.one_of(&["enabled", "adaptive", "disabled"]));
    let thinks = thinking.object()?.map(kind).transpose()?.map(|kind| kind != "disabled");
    let older = AnswerFormat::typed(&request.get("output_format"), "output_format")?;
    let format = AnswerFormat::typed(&config.get("format"), "output_config.format")?;
    if older.is_some() && format.is_some() {
        return Err(request.get("output_format").invalid("cannot go with `output_config.format`"));
    }
    Ok(Wishes {
        format: format.or(older),
        effort: config.get("effort").one_of(&EFFORTS)?.filter(|_| thinks == Some(true)),
        thinks,
        budget_tokens: thinking.get("budget_tokens").count(0..=usize::MAX)?,
        is_anthropic: true,
    })
}

fn tools(request: &Field) -> Result<Tools> {
    let read = |tool: &Field| {
        tool.required(Field::object)?;
        if tool.get("type").string()?.is_some_and(|kind| HOSTED.iter().any(|start| kind.starts_with(start))) {
            return Ok(None);
        }
        tool.get("type").one_of(&["custom"])?;
        Tool::parse(tool, "input_schema", Strictness::Loose).map(Some)
    };
    let list = request.get("tools").list(MAX_TOOLS, read)?.into_iter().flatten().flatten();
    let (mut tools, choice) = (Tools::new(request, list.collect())?, request.get("tool_choice"));
    if choice.object()?.is_none() {
        return Ok(tools);
    }
    tools.parallel &= !choice.get("disable_parallel_tool_use").flag()?;
    match choice.get("type").required(|kind| kind.one_of(&["auto", "any", "tool", "none"]))? {
        "tool" => {
            tools.choice =
                Choice::Named(tools.known_name(&choice, None, choice.get("name").required(Field::string)?)?);
            Ok(tools)
        }
        "any" => tools.in_mode(&choice, "required"),
        mode => tools.in_mode(&choice, mode),
    }
}

fn messages(request: &Field, _: &Tools, allowance: &mut Allowance) -> Result<Vec<Message>> {
    let mut turns: Vec<Message> = Vec::new();
    let system = texts(&request.get("system"))?.into_iter().map(|text| match text.starts_with(BILLING_LINE) {
        true => text.split_once('\n').map_or("", |(_, rest)| rest),
        false => text,
    });
    let system = system.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n");

    let mut read = |message: &Field| {
        message.required(Field::object)?;
        media::refuse(message)?;
        message.get("role").one_of(&["user", "assistant", "system"])?;
        let (role, content) = (Role::parse(&message.get("role"))?, message.get("content"));
        let blocks = match content.value() {
            Some(Value::String(text)) => vec![Message::new(role, text)],
            _ => content.required(|content| content.list(Message::MAX_COUNT, |it| block(it, role, allowance)))?,
        };
        // Blocks are parts of one turn, and so are messages of one role in a row.
        for block in blocks {
            match turns.last_mut() {
                Some(last) if last.role == block.role && block.role != Role::Tool => last.absorb(block),
                _ => turns.push(block),
            }
        }
        Ok(())
    };
    request.get("messages").required(|messages| messages.list(Message::MAX_COUNT, &mut read))?;
    if turns.len() > Message::MAX_COUNT {
        return Err(request.get("messages").invalid(format!("has over {} turns and results", Message::MAX_COUNT)));
    }
    if !system.is_empty() && !turns.is_empty() {
        turns.insert(0, Message::new(Role::System, system));
    }
    Ok(turns)
}

fn block(block: &Field, role: Role, allowance: &mut Allowance) -> Result<Message> {
    block.required(Field::object)?;
    media::refuse(block)?;
    let empty = Message::new(role, "");
    // The calls of tools that only Anthropic runs, and their results, stand in the assistant's turn.
    let is_hosted = |kind: &str| kind.ends_with("_tool_use") || kind.ends_with("_tool_result");
    if role == Role::Assistant && block.get("type").string()?.is_some_and(is_hosted) {
        return Ok(empty);
    }
    let kinds: &[_] = match role {
        Role::Assistant => &["text", "thinking", "redacted_thinking", "tool_use"],
        _ => &["text", "tool_result"],
    };
    Ok(match block.get("type").required(|kind| kind.one_of(kinds))? {
        "text" => Message::new(role, block.get("text").required(Field::string)?),
        "thinking" => Message { reasoning: Some(block.get("thinking").required(Field::string)?.into()), ..empty },
        "tool_use" => Message { calls: vec![Call::parse(&block.get("id"), block, "input", allowance)?], ..empty },
        "tool_result" => {
            let text = texts(&block.get("content"))?.join("\n");
            let has_failed = block.get("is_error").flag()? || block.get("status").string()? == Some("failed");
            let is_untold = has_failed && !text.starts_with("Error");
            Message {
                call_id: Some(block.get("tool_use_id").required(Field::string)?.into()),
                ..Message::new(Role::Tool, if is_untold { format!("Error: {text}") } else { text })
            }
        }
        _ => empty,
    })
}

/// A string, or the texts of blocks.
fn texts<'v>(content: &Field<'v, '_>) -> Result<Vec<&'v str>> {
    if let Some(Value::String(text)) = content.value() {
        return Ok(vec![text]);
    }
    let read = |block: &Field<'v, '_>| {
        block.required(Field::object)?;
        media::refuse(block)?;
        let kind = block.get("type").required(|kind| kind.one_of(&["text", "tool_reference"]))?;
        block.get(if kind == "text" { kind } else { "tool_name" }).required(Field::string)
    };
    media::refuse(content)?;
    Ok(content.list(Message::MAX_COUNT, read)?.unwrap_or_default())
}

pub(super) fn prepare(request: MessageRequest, model: &Arc<Model>, turn: &Turn) -> Result<Job<MessageFormat>> {
    let MessageRequest { conversation, mut settings, stream } = request;
    let (prompt, guidance) = model.prompter.prompt(conversation, turn)?;
    // Agents ask for as many tokens as Anthropic's models can write, whatever room there is.
    let room = model.engine.info().max_model_len.saturating_sub(prompt.len()).max(1);
    let (limit, max_tokens) = match settings.request.max_tokens {
        // The engine would not run a prompt that has no reply.
        Some(0) => (Limit::Nothing, 1),
        Some(asked) if asked <= room => (Limit::Asked, asked),
        _ => (Limit::Context, room),
    };
    settings.request.max_tokens = Some(max_tokens);
    let format = MessageFormat::new(model, stream, limit);
    Ok(Job { model: model.clone(), settings, prompts: vec![prompt], n: 1, guidance, stream, format })
}

pub(super) async fn count_tokens(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    let parse = |request: &Field, _| Conversation::parse(request, &DIALECT);
    let count = |conversation: Conversation, model: &Arc<Model>, turn: &Turn| {
        Ok(to_json(&json!({"input_tokens": model.prompter.encode(conversation, MAX_TOKENS, turn)?.len()})))
    };
    Ok(json_response(app.read(body, parse, count).await?.into()))
}
