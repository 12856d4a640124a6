//! From a conversation to the tokens that the engine continues, and the grammar that it must follow.

mod constraint;
mod convention;
mod grammar;
mod messages;
mod template;
mod tools;

use serde_json::{Map, Value};
use warpline_engine::{ModelError, Pieces, Tokenizer};

pub(crate) use self::constraint::{Checked, Constraint};
pub(crate) use self::convention::Convention;
#[cfg(test)]
pub(crate) use self::convention::{HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS};
pub(crate) use self::grammar::AnswerFormat;
pub(crate) use self::messages::{Call, Message, Role, text_content};
pub(crate) use self::template::Template;
pub(crate) use self::tools::{Choice, Tools, is_name_char};
use crate::app::Model;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::json::{Allowance, text_bytes, too_many};
use crate::lanes::Turn;
use crate::reply::{Calls, Expect, THINK, THINK_END};

/// A conversation is copied several times on its way through a template, so it may hold less than a body.
const MAX_VALUES: usize = 1 << 19;
const MAX_TEXT_BYTES: usize = 8 << 20;
/// The fields besides the turns that go to the template or a grammar, or that a response repeats.
const COPIED: [&str; 7] =
    ["tools", "tool_choice", "chat_template_kwargs", "response_format", "text", "reasoning", "metadata"];

/// Which route's spelling of tools and formats a request has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    Chat,
    Responses,
}

#[derive(Debug)]
pub(crate) struct Conversation {
    messages: Vec<Message>,
    tools: Tools,
    format: Option<AnswerFormat>,
    kwargs: Map<String, Value>,
    add_generation_prompt: bool,
    /// The field that holds the messages.
    param: &'static str,
}

pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    pub constraint: Option<Checked>,
    pub expect: Expect,
}

impl Conversation {
    /// Reads the turns with `read_messages`, and the fields that go with them.
    pub fn parse(
        request: &Field,
        read_messages: fn(&Field, &mut Allowance) -> Result<Vec<Message>>,
        dialect: Dialect,
    ) -> Result<Self> {
        request.refuse(&[
            ("chat_template", "start the server with --chat-template"),
            ("continue_final_message", "use /v1/completions"),
        ])?;
        let (text, reasoning) = (request.get("text"), request.get("reasoning"));
        let (param, format, effort) = match dialect {
            Dialect::Chat => ("messages", request.get("response_format"), request.get("reasoning_effort")),
            Dialect::Responses => {
                text.object().and(reasoning.object())?;
                ("input", text.get("format"), reasoning.get("effort"))
            }
        };
        let mut allowance = Allowance::new(MAX_VALUES);
        let too_many =
            |key| request.get(key).invalid(format!("is too large: the conversation {}", too_many(MAX_VALUES)));
        for key in COPIED.into_iter().chain([param]) {
            request.get(key).value().into_iter().for_each(|value| allowance.take(value));
            if allowance.is_spent() {
                return Err(too_many(key));
            }
        }
        // The arguments of earlier calls are JSON inside JSON.
        let messages = read_messages(request, &mut allowance)?;
        if allowance.is_spent() {
            return Err(too_many(param));
        }
        if messages.is_empty() {
            return Err(request.get(param).invalid("must hold at least one message"));
        }
        let others = COPIED.into_iter().filter_map(|key| request.get(key).value()).map(text_bytes);
        if messages.iter().map(Message::text_bytes).chain(others).sum::<usize>() > MAX_TEXT_BYTES {
            let message =
                format!("a context holds at most {} MiB of text, with its tools: shorten it", MAX_TEXT_BYTES >> 20);
            return Err(ApiError::context_length(message).at(param));
        }
        let mut kwargs = request.get("chat_template_kwargs").object()?.cloned().unwrap_or_default();
        if let Some(effort) = effort.one_of(&["none", "minimal", "low", "medium", "high", "xhigh", "max"])? {
            kwargs.entry("reasoning_effort").or_insert(effort.into());
            kwargs.entry("enable_thinking").or_insert((effort != "none").into());
        }
        Ok(Self {
            messages,
            tools: Tools::parse(request, dialect)?,
            format: AnswerFormat::parse(&format, dialect)?,
            kwargs,
            add_generation_prompt: request.get("add_generation_prompt").boolean()?.unwrap_or(true),
            param,
        })
    }

    /// The conversation's tokens, unless they are clearly more than `limit`.
    pub fn encode(mut self, model: &Model, limit: usize, turn: &Turn) -> Result<Vec<u32>> {
        tokenize(self.render(model, turn)?, limit, self.param, turn)
    }

    /// Takes the messages and the template's variables out of the conversation.
    fn render<'m>(&mut self, model: &'m Model, turn: &Turn) -> Result<Pieces<'m>> {
        let mut chat = model.template.chat(std::mem::take(&mut self.messages), &self.tools);
        (chat.kwargs, chat.add_generation_prompt) = (std::mem::take(&mut self.kwargs), self.add_generation_prompt);
        // A template may write a variable such as `eos_token` in every turn.
        let variable_bytes: usize = chat.kwargs.values().filter_map(Value::as_str).map(str::len).sum();
        turn.claim(chat.messages.iter().map(|message| text_bytes(message) + variable_bytes).sum())?;
        model.engine.tokenizer().encode_chat_in_pieces(&chat).map_err(invalid(self.param))
    }

    pub fn prompt(mut self, model: &Model, turn: &Turn) -> Result<Prompt> {
        let (tokenizer, convention) = (model.engine.tokenizer(), model.template.convention);
        let pieces = self.render(model, turn)?;
        let is_thinking = pieces.text().trim_end().ends_with(THINK);
        let mut tokens = tokenize(pieces, model.engine.info().max_model_len, self.param, turn)?;
        let writer = grammar::Writer { tokenizer, convention, tools: &self.tools };
        let names = self.tools.offered().iter().map(|tool| tool.name.clone()).collect();
        let calls = Calls { convention, names, parallel: self.tools.parallel };

        // The start of a forced call goes into the prompt: the model then writes the rest as it was trained to.
        let (opening, constraint, expect) = match (&self.tools.choice, &self.format) {
            (Choice::Named(name), _) => {
                let opening = convention.opening() + name + convention.after_name;
                (opening, writer.arguments_of(name), Expect::Forced { convention, name: Some(name.clone()) })
            }
            (Choice::Required, _) => (convention.opening(), writer.calls(), Expect::Forced { convention, name: None }),
            (Choice::Auto, Some(format)) => (String::new(), writer.calls_or(format), Expect::CallsOrVerbatim(calls)),
            (Choice::None, Some(format)) => (String::new(), format.constraint(), Expect::Verbatim),
            (choice, None) => {
                let is_strict = self.tools.offered().iter().any(|tool| tool.strict);
                let constraint = is_strict.then(|| writer.calls_or_text(is_thinking).check()).transpose()?;
                let calls = (*choice == Choice::Auto).then_some(calls);
                return Ok(Prompt { tokens, constraint, expect: Expect::Free { is_thinking, calls } });
            }
        };
        let opening = if is_thinking { format!("\n{THINK_END}\n\n{opening}") } else { opening };
        if !opening.is_empty() {
            tokens.extend(encode_text(tokenizer, opening, false, usize::MAX, turn)?);
        }
        Ok(Prompt { tokens, constraint: Some(constraint.check()?), expect })
    }
}

/// The tokens of plain text, unless they are clearly more than `limit`.
pub(crate) fn encode_text(
    tokenizer: &Tokenizer,
    text: String,
    add_special: bool,
    limit: usize,
    turn: &Turn,
) -> Result<Vec<u32>> {
    tokenize(tokenizer.encode_in_pieces(text, add_special).map_err(invalid("prompt"))?, limit, "prompt", turn)
}

/// Tokenizing megabytes takes seconds, so it stops as soon as the answer is clear or the client has left.
fn tokenize(mut pieces: Pieces, limit: usize, param: &'static str, turn: &Turn) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    while !pieces.is_over() {
        if tokens.len() > limit {
            let message = format!("the maximum context length is {limit} tokens, and the prompt has more: shorten it");
            return Err(ApiError::context_length(message).at(param));
        }
        turn.claim(pieces.text().len())?;
        tokens.extend(pieces.next().transpose().map_err(invalid(param))?.into_iter().flatten());
    }
    Ok(tokens)
}

fn invalid(param: &'static str) -> impl Fn(ModelError) -> ApiError {
    move |error| ApiError::invalid(param, error.to_string())
}
