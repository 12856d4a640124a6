//! From a conversation to the tokens that the engine continues, and the grammar that it must follow.

mod constraint;
mod format;
mod history;
mod messages;
mod prompter;
mod template;
mod tools;

use serde_json::{Map, Value};

pub(crate) use self::constraint::{Checked, Constraint};
pub(crate) use self::format::AnswerFormat;
pub(crate) use self::messages::{Call, Message, Role, read_content, text_content};
pub(crate) use self::prompter::{Guidance, Prompter, encode_text};
pub(crate) use self::template::EFFORTS;
pub(crate) use self::tools::{Choice, MAX_TOOLS, Strictness, Tool, Tools};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::json::{Allowance, text_bytes, too_many};

/// A conversation is copied several times on its way through a template, so it may hold less than a body.
const MAX_VALUES: usize = 1 << 19;
const MAX_TEXT_BYTES: usize = 8 << 20;
/// The fields besides the turns that go to the template or a grammar, or that a response repeats.
const COPIED: [&str; 7] =
    ["tools", "tool_choice", "chat_template_kwargs", "response_format", "text", "reasoning", "metadata"];

/// How one route spells a conversation.
pub(crate) struct Dialect {
    /// The field that holds the turns.
    pub param: &'static str,
    pub tools: fn(&Field) -> Result<Tools>,
    pub messages: fn(&Field, &Tools, &mut Allowance) -> Result<Vec<Message>>,
    pub wishes: fn(&Field) -> Result<Wishes>,
}

/// What a request asks of the reply, in fields of the route's own.
#[derive(Default)]
pub(crate) struct Wishes {
    pub format: Option<AnswerFormat>,
    pub effort: Option<&'static str>,
    pub thinks: Option<bool>,
    pub budget_tokens: Option<usize>,
    /// Whether Anthropic's habits hold: no reasoning unless asked, an assistant's last turn is continued, and calls
    /// are reported as they are written.
    pub is_anthropic: bool,
}

#[derive(Debug)]
pub(crate) struct Conversation {
    messages: Vec<Message>,
    pub tools: Tools,
    format: Option<AnswerFormat>,
    kwargs: Map<String, Value>,
    budget_tokens: Option<usize>,
    add_generation_prompt: bool,
    /// Whether the model goes on from the last turn.
    continues: bool,
    is_anthropic: bool,
    /// The field that holds the messages.
    param: &'static str,
}

impl Conversation {
    pub fn parse(request: &Field, dialect: &Dialect) -> Result<Self> {
        request.refuse(&[("chat_template", "start the server with --chat-template")])?;
        let param = dialect.param;
        let mut allowance = Allowance::new(MAX_VALUES);
        let too_many =
            |key| request.get(key).invalid(format!("is too large: the conversation {}", too_many(MAX_VALUES)));
        for key in COPIED.into_iter().chain(["system", param]) {
            request.get(key).value().into_iter().for_each(|value| allowance.take(value));
            if allowance.is_spent() {
                return Err(too_many(key));
            }
        }
        let tools = (dialect.tools)(request)?;
        // The arguments of earlier calls are JSON inside JSON.
        let messages = (dialect.messages)(request, &tools, &mut allowance)?;
        if allowance.is_spent() {
            return Err(too_many(param));
        }
        let last = messages.last().ok_or_else(|| request.get(param).invalid("must hold at least one message"))?;
        let others = COPIED.into_iter().filter_map(|key| request.get(key).value()).map(text_bytes);
        // Tools may come among the turns too.
        let offered: usize = tools.offered().iter().map(|tool| text_bytes(&tool.definition)).sum();
        if messages.iter().map(Message::text_bytes).sum::<usize>() + offered.max(others.sum()) > MAX_TEXT_BYTES {
            let message =
                format!("a context holds at most {} MiB of text, with its tools: shorten it", MAX_TEXT_BYTES >> 20);
            return Err(ApiError::context_length(message).at(param));
        }

        let Wishes { format, effort, thinks, budget_tokens, is_anthropic } = (dialect.wishes)(request)?;
        let mut kwargs = request.get("chat_template_kwargs").object()?.cloned().unwrap_or_default();
        let thinks = request.get("enable_thinking").boolean()?.or(thinks).or(effort.map(|effort| effort != "none"));
        for (key, value) in
            [("reasoning_effort", effort.map(Value::from)), ("enable_thinking", thinks.map(Value::from))]
        {
            value.map(|value| kwargs.entry(key).or_insert(value));
        }

        let (field, add_generation_prompt) =
            (request.get("continue_final_message"), request.get("add_generation_prompt").boolean()?);
        let can_continue = last.role == Role::Assistant && last.calls.is_empty();
        let is_forced = tools.is_forced();
        let continues = field.boolean()?.unwrap_or(is_anthropic && can_continue && !is_forced);
        if continues && (!can_continue || is_forced || add_generation_prompt == Some(true)) {
            let rest = "and goes with neither `add_generation_prompt` nor a forced call";
            return Err(field.invalid(format!("needs a last turn that is an assistant's text, {rest}")));
        }
        Ok(Self {
            messages,
            tools,
            format: AnswerFormat::parse(request, format)?,
            kwargs,
            budget_tokens: request.get("thinking_token_budget").count(0..=usize::MAX)?.or(budget_tokens),
            add_generation_prompt: add_generation_prompt.unwrap_or(!continues),
            continues,
            is_anthropic,
            param,
        })
    }
}
