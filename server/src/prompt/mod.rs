//! From a conversation to the tokens that the engine continues, and the grammar that it must follow.

mod constraint;
mod format;
mod history;
mod messages;
mod template;
mod tools;

use std::sync::Arc;

use serde_json::{Map, Value};
use warpline_engine::{Chat, ModelError, Pieces, Reasoning, Tokenizer};

pub(crate) use self::constraint::{Checked, Constraint};
pub(crate) use self::format::{AnswerFormat, unanchored};
pub(crate) use self::messages::{Call, Message, Role, text_content};
pub(crate) use self::template::{EFFORTS, Template};
pub(crate) use self::tools::{Choice, MAX_TOOLS, Strictness, Tool, Tools};
use crate::app::Model;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::json::{Allowance, text_bytes, too_many};
use crate::lanes::Turn;
use crate::syntax::grammar::Opened;
use crate::syntax::{Calls, Expect, Start};

/// A conversation is copied several times on its way through a template, so it may hold less than a body.
const MAX_VALUES: usize = 1 << 19;
const MAX_TEXT_BYTES: usize = 8 << 20;
/// The fields besides the turns that go to the template or a grammar, or that a response repeats.
const COPIED: [&str; 7] =
    ["tools", "tool_choice", "chat_template_kwargs", "response_format", "text", "reasoning", "metadata"];
/// In the message of a template that gave up over the size of a value. No other form of it would fit a context.
const TOO_LARGE: &str = "too large";
/// Shows where a template has put the end of a turn that is to be continued.
const TURN_END: &str = "WARPLINE0CONTINUES0HERE";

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

/// What the engine and the reader of its replies must know, besides the prompt.
#[derive(Default)]
pub(crate) struct Guidance {
    pub constraint: Option<Checked>,
    pub expect: Expect,
    pub reasoning: Option<Reasoning>,
    /// Whether a space that the tokenizer puts before a text's first word is dropped.
    pub starts_text: bool,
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
        let is_forced = matches!(tools.choice, Choice::Required | Choice::Named(_));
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

    /// The conversation's tokens, unless they are clearly more than `limit`.
    pub fn encode(mut self, model: &Model, limit: usize, turn: &Turn) -> Result<Vec<u32>> {
        self.add_defaults(model);
        tokenize(self.render(model, turn)?, limit, self.param, turn)
    }

    fn add_defaults(&mut self, model: &Model) {
        for (key, value) in &model.options.template_kwargs {
            self.kwargs.entry(key).or_insert_with(|| value.clone());
        }
        if self.is_anthropic {
            self.kwargs.entry("enable_thinking").or_insert(false.into());
        }
    }

    /// Takes the messages and the template's variables out of the conversation.
    fn render<'m>(&mut self, model: &'m Model, turn: &Turn) -> Result<Pieces<'m>> {
        let (mut messages, kwargs) = (std::mem::take(&mut self.messages), std::mem::take(&mut self.kwargs));
        if let Some(last) = messages.last_mut().filter(|_| self.continues) {
            last.content.extend([TURN_END, " "]);
        }
        // A template may write a variable such as `eos_token` in every turn.
        let variable_bytes: usize = kwargs.values().filter_map(Value::as_str).map(str::len).sum();
        let mut chat = Chat { kwargs, add_generation_prompt: self.add_generation_prompt, ..Chat::default() };
        let mut render = |template: &Template, messages| {
            template.fill(&mut chat, messages, &self.tools);
            turn.claim(chat.messages.iter().map(|message| text_bytes(message) + variable_bytes).sum())?;
            Ok::<_, ApiError>(model.engine.tokenizer().encode_chat_in_pieces(&chat).map_err(invalid(self.param)))
        };
        // A template may refuse what no probe foresaw, and an agent would send that again with every request.
        let plain = model.template.plainest();
        let spare = plain.as_ref().filter(|_| !self.tools.offered().is_empty() || history::has_calls(&messages));
        let spare = spare.map(|template| (template, messages.clone()));
        let mut pieces = match (render(&model.template, messages)?, spare) {
            (Err(error), Some((template, messages))) if !error.message.contains(TOO_LARGE) => {
                render(template, messages)?.map_err(|_| error)?
            }
            (pieces, _) => pieces?,
        };
        if self.continues {
            let dropped =
                || ApiError::invalid(self.param, "the chat template leaves out the turn that is to be continued");
            let (kept, rest) = pieces.text().rsplit_once(TURN_END).ok_or_else(dropped)?;
            // A template that trims a turn has trained the model on turns that are trimmed.
            pieces.truncate(if rest.starts_with(' ') { kept } else { kept.trim_end() }.len());
        }
        Ok(pieces)
    }

    pub fn prompt(mut self, model: &Model, turn: &Turn) -> Result<(Vec<u32>, Guidance)> {
        let (tokenizer, syntax) = (model.engine.tokenizer(), &model.syntax);
        self.add_defaults(model);
        let effort = self.kwargs.get("reasoning_effort").map(|effort| effort != "none");
        let asks_thinking = self.kwargs.get("enable_thinking").and_then(Value::as_bool).or(effort);
        let asks_thinking = asks_thinking.or(self.budget_tokens.map(|_| true));
        let begun = self.messages.last().map(|last| last.content.trim_start()).filter(|_| self.continues);
        let begun = begun.filter(|text| !text.is_empty() || syntax.has_headers()).map(|text| {
            let is_open = text.starts_with(syntax.thinking.opening) && !text.contains(syntax.thinking.closing);
            if is_open { Start::Thinking } else { Start::Answer }
        });
        let pieces = self.render(model, turn)?;
        let mut start = begun.unwrap_or_else(|| syntax.start_after(pieces.text()));
        let mut tokens = tokenize(pieces, model.engine.info().max_model_len, self.param, turn)?;

        let is_forced = matches!(self.tools.choice, Choice::Required | Choice::Named(_));
        let is_free = !is_forced && self.format.is_none();
        let may_think = is_free || asks_thinking.unwrap_or(syntax.has_headers()) && syntax.may_think;
        let (mut added, mut opening, mut opened) = (String::new(), String::new(), Opened::Nothing);
        if !may_think && !syntax.has_headers() {
            // The start of a forced call goes into the prompt: the model then writes the rest as it was trained to.
            (opening, opened) = match &self.tools.choice {
                Choice::Named(name) => (syntax.calls.opening_of(name), Opened::UpToArguments),
                Choice::Required => (syntax.calls.opening(), Opened::UpToName),
                _ => (opening, opened),
            };
            added = format!("{}{opening}", if start == Start::Thinking { syntax.thinking.skipped } else { "" });
            start = if self.tools.choice == Choice::None { Start::Verbatim } else { Start::Answer };
        } else if syntax.has_headers() && start == Start::Answer {
            self.tools.choice = Choice::None;
        }
        let encode = |text: String| encode_text(tokenizer, text, false, usize::MAX, turn);
        if !added.is_empty() {
            tokens.extend(encode(added)?);
        }

        let mut reasoning = matches!(start, Start::Fresh | Start::Thinking).then(|| syntax.reasoning(start));
        if let Some(reasoning) = reasoning.as_mut().filter(|_| self.budget_tokens.is_some()) {
            reasoning.budget_tokens = self.budget_tokens;
            reasoning.closing_tokens = encode(syntax.forced_closing().into())?;
        }
        let constraint = Constraint::of_reply(syntax, &self.tools, self.format, (start, may_think, opened));
        let calls = (self.tools.choice != Choice::None).then(|| Calls {
            offers: Arc::from(constraint.offers(&self.tools)),
            parallel: self.tools.parallel,
            is_eager: is_forced || self.is_anthropic || model.options.stream_tool_calls,
            is_forced,
            may_follow_text: is_free,
        });
        let (expect, starts_text) = (Expect { start, calls, opening }, is_free && !self.continues);
        Ok((tokens, Guidance { constraint: constraint.check()?, expect, reasoning, starts_text }))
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
