//! `/v1/responses`. Nothing is stored: a client sends the output items of earlier turns back as input.

mod lark;
mod output;
mod tools;

use std::sync::Arc;

use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use warpline_engine::{MAX_TOP_LOGPROBS, Request};

use self::output::{Callee, Repeated, ResponseFormat};
use super::answer::Job;
use crate::error::Result;
use crate::field::Field;
use crate::json::Allowance;
use crate::lanes::Turn;
use crate::media;
use crate::model::Model;
use crate::prompt::{AnswerFormat, Call, Conversation, Dialect, EFFORTS, Message, Role, Tools, Wishes, text_content};
use crate::sampling::{self, Settings};

const DIALECT: Dialect = Dialect { param: "input", tools: tools::parse, messages, wishes };
const STATELESS: &str = "nothing is stored here, so send the earlier items in `input`";

/// A request for a response whose every field has been checked.
#[derive(Debug)]
pub(super) struct ResponseRequest {
    conversation: Conversation,
    settings: Settings,
    stream: bool,
    repeated: Repeated,
}

impl ResponseRequest {
    pub fn parse(request: &Field, vocabulary: usize) -> Result<Self> {
        request.refuse(&[
            ("previous_response_id", STATELESS),
            ("conversation", STATELESS),
            ("background", "use `stream`"),
            ("prompt", "send its text in `instructions`"),
            ("context_management", "shorten `input` before sending it"),
        ])?;
        request.get("truncation").one_of(&["disabled"])?;
        request.get("n").count(1..=1)?;
        let included =
            request.get("include").list(usize::MAX, |name| name.required(Field::string))?.unwrap_or_default();
        let top = request.get("top_logprobs").count(0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
        let own = Request {
            max_tokens: request.get("max_output_tokens").count(1..=usize::MAX)?,
            logprobs: (top > 0 || included.contains(&"message.output_text.logprobs")).then_some(top),
            ..Request::default()
        };
        let settings = sampling::parse(request, vocabulary, own)?;
        let conversation = Conversation::parse(request, &DIALECT)?;
        Ok(Self { conversation, settings, stream: request.get("stream").flag()?, repeated: repeated(request) })
    }
}

fn wishes(request: &Field) -> Result<Wishes> {
    let (text, reasoning) = (request.get("text"), request.get("reasoning"));
    text.object().and(reasoning.object())?;
    let format = AnswerFormat::typed(&text.get("format"), "text.format")?;
    Ok(Wishes { format, effort: reasoning.get("effort").one_of(&EFFORTS)?, ..Wishes::default() })
}

fn messages(request: &Field, tools: &Tools, allowance: &mut Allowance) -> Result<Vec<Message>> {
    let input = request.get("input");
    let mut turns: Vec<Message> = Vec::new();
    if let Some(Value::String(text)) = input.value() {
        turns.push(Message::new(Role::User, text));
    } else {
        media::refuse(&input)?;
        // The reasoning, text and calls of one turn are separate items.
        let items = input.required(|input| input.list(Message::MAX_COUNT, |field| item(field, tools, allowance)))?;
        for item in items.into_iter().flatten() {
            match turns.last_mut() {
                Some(turn)
                    if turn.role == Role::Assistant && item.role == Role::Assistant && item.reasoning.is_none() =>
                {
                    turn.absorb(item);
                }
                _ => turns.push(item),
            }
        }
    }
    if let Some(instructions) = request.get("instructions").string()? {
        turns.insert(0, Message::new(Role::System, instructions));
    }
    Ok(turns)
}

/// `None` for an offer of tools, and for the work of a tool that is left out.
fn item(item: &Field, tools: &Tools, allowance: &mut Allowance) -> Result<Option<Message>> {
    const KINDS: [&str; 6] = [
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ];
    item.required(Field::object)?;
    if tools::is_offer(item) || tools::is_hosted(item) {
        return media::refuse(&item.get("output")).map(|()| None);
    }
    media::refuse(item)?;
    let (assistant, call_id) = (Message::new(Role::Assistant, ""), item.get("call_id"));
    let calling = |call: Call| {
        let name = tools.shown_name(item.get("namespace").string()?, &call.name);
        Ok(Message { calls: vec![Call { name, ..call }], ..assistant.clone() })
    };
    let message = match item.get("type").one_of(&KINDS)? {
        Some("reasoning") => {
            let text = |key| text_content(&item.get(key)).map(|text| text.filter(|text| !text.is_empty()));
            Ok(Message { reasoning: text("content")?.or(text("summary")?), ..assistant.clone() })
        }
        Some("function_call") => calling(Call::parse(&call_id, item, "arguments", allowance)?),
        Some("custom_tool_call") => {
            calling(Call::new(&call_id, item, json!({tools::INPUT: item.get("input").required(Field::string)?}))?)
        }
        Some("function_call_output" | "custom_tool_call_output") => Ok(Message {
            call_id: call_id.string()?.map(str::to_owned),
            ..Message::new(Role::Tool, item.get("output").required(text_content)?)
        }),
        _ => Ok(Message::new(Role::parse(&item.get("role"))?, item.get("content").required(text_content)?)),
    };
    message.map(Some)
}

/// The fields that a response says back.
fn repeated(request: &Field) -> Repeated {
    let text =
        |(key, default)| (key, to_raw_value(request.get(key).value().unwrap_or(&default)).expect("a value is JSON"));
    Repeated::from(
        [
            ("instructions", Value::Null),
            ("max_output_tokens", Value::Null),
            ("metadata", json!({})),
            ("parallel_tool_calls", true.into()),
            ("reasoning", Value::Null),
            ("temperature", 1.0.into()),
            ("text", json!({"format": {"type": "text"}})),
            ("tool_choice", "auto".into()),
            ("tools", json!([])),
            ("top_p", 1.0.into()),
            ("truncation", "disabled".into()),
        ]
        .map(text),
    )
}

pub(super) fn prepare(request: ResponseRequest, model: &Arc<Model>, turn: &Turn) -> Result<Job<ResponseFormat>> {
    let ResponseRequest { conversation, settings, stream, repeated } = request;
    let callees = Callee::all(&conversation.tools);
    let (prompt, guidance) = model.prompter.prompt(conversation, turn)?;
    Ok(Job {
        model: model.clone(),
        settings,
        prompts: vec![prompt],
        n: 1,
        guidance,
        stream,
        format: ResponseFormat::new(model.clone(), repeated, callees, stream),
    })
}
