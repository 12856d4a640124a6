//! Rendering and tokenizing a conversation for one model, and saying what its reply may hold.

use std::sync::Arc;

use serde_json::{Map, Value};
use warpline_engine::{Chat, Engine, ModelError, Pieces, Reasoning, Tokenizer};

use super::template::Template;
use super::{Checked, Choice, Constraint, Conversation, history};
use crate::error::{ApiError, Result};
use crate::json::text_bytes;
use crate::lanes::Turn;
use crate::options::ModelOptions;
use crate::syntax::grammar::Opened;
use crate::syntax::{Calls, Expect, Start, Syntax};

/// In the message of a template that gave up over the size of a value. No other form of it would fit a context.
const TOO_LARGE: &str = "too large";
/// Shows where a template has put the end of a turn that is to be continued.
const TURN_END: &str = "WARPLINE0CONTINUES0HERE";

pub(crate) struct Prompter {
    engine: Engine,
    pub syntax: Arc<Syntax>,
    template: Template,
    /// Variables for the template, under a request's own.
    kwargs: Map<String, Value>,
    /// Whether a call that the model chose to make is sent as it is written.
    streams_calls: bool,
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

impl Prompter {
    /// Finds the model's syntax and tries its template, and logs what it learns.
    pub fn new(engine: Engine, options: &ModelOptions) -> Self {
        let tokenizer = engine.tokenizer();
        let syntax =
            Arc::new(Syntax::find(tokenizer, options.call_parser.as_deref(), options.reasoning_parser.as_deref()));
        let template = Template::probe(tokenizer, &syntax);
        let reasoning = if syntax.may_think { syntax.thinking.names[0] } else { "none" };
        tracing::info!(calls = syntax.calls.names[0], reasoning, "the model's syntax");
        let is_misread = template.sample_call(tokenizer, "f").is_some_and(|text| !syntax.finds_call("f", &text));
        if options.call_parser.is_none() && (is_misread || template.has_tools() && !syntax.is_known) {
            tracing::warn!(
                "the chat template has tools in a syntax that is not known, so its calls may come back as text; \
                 name one with --tool-call-parser"
            );
        }
        let (kwargs, streams_calls) = (options.template_kwargs.clone(), options.stream_tool_calls);
        Self { engine, syntax, template, kwargs, streams_calls }
    }

    /// The conversation's tokens, unless they are clearly more than `limit`.
    pub fn encode(&self, mut conversation: Conversation, limit: usize, turn: &Turn) -> Result<Vec<u32>> {
        self.add_defaults(&mut conversation);
        tokenize(self.render(&mut conversation, turn)?, limit, conversation.param, turn)
    }

    fn add_defaults(&self, conversation: &mut Conversation) {
        for (key, value) in &self.kwargs {
            conversation.kwargs.entry(key).or_insert_with(|| value.clone());
        }
        if conversation.is_anthropic {
            conversation.kwargs.entry("enable_thinking").or_insert(false.into());
        }
    }

    /// Takes the messages and the template's variables out of the conversation.
    fn render(&self, conversation: &mut Conversation, turn: &Turn) -> Result<Pieces<'_>> {
        let (mut messages, kwargs) =
            (std::mem::take(&mut conversation.messages), std::mem::take(&mut conversation.kwargs));
        if let Some(last) = messages.last_mut().filter(|_| conversation.continues) {
            last.content.extend([TURN_END, " "]);
        }
        // A template may write a variable such as `eos_token` in every turn.
        let variable_bytes: usize = kwargs.values().filter_map(Value::as_str).map(str::len).sum();
        let mut chat = Chat { kwargs, add_generation_prompt: conversation.add_generation_prompt, ..Chat::default() };
        let mut render = |template: &Template, messages| {
            template.fill(&mut chat, messages, &conversation.tools);
            turn.claim(chat.messages.iter().map(|message| text_bytes(message) + variable_bytes).sum())?;
            Ok::<_, ApiError>(self.engine.tokenizer().encode_chat_in_pieces(&chat).map_err(invalid(conversation.param)))
        };
        // A template may refuse what no probe foresaw, and an agent would send that again with every request.
        let plain = self.template.plainest();
        let spare =
            plain.as_ref().filter(|_| !conversation.tools.offered().is_empty() || history::has_calls(&messages));
        let spare = spare.map(|template| (template, messages.clone()));
        let mut pieces = match (render(&self.template, messages)?, spare) {
            (Err(error), Some((template, messages))) if !error.message.contains(TOO_LARGE) => {
                render(template, messages)?.map_err(|_| error)?
            }
            (pieces, _) => pieces?,
        };
        if conversation.continues {
            let dropped = || {
                ApiError::invalid(conversation.param, "the chat template leaves out the turn that is to be continued")
            };
            let (kept, rest) = pieces.text().rsplit_once(TURN_END).ok_or_else(dropped)?;
            // A template that trims a turn has trained the model on turns that are trimmed.
            pieces.truncate(if rest.starts_with(' ') { kept } else { kept.trim_end() }.len());
        }
        Ok(pieces)
    }

    pub fn prompt(&self, mut conversation: Conversation, turn: &Turn) -> Result<(Vec<u32>, Guidance)> {
        let (tokenizer, syntax) = (self.engine.tokenizer(), &self.syntax);
        self.add_defaults(&mut conversation);
        let effort = conversation.kwargs.get("reasoning_effort").map(|effort| effort != "none");
        let asks_thinking = conversation.kwargs.get("enable_thinking").and_then(Value::as_bool).or(effort);
        let asks_thinking = asks_thinking.or(conversation.budget_tokens.map(|_| true));
        let begun =
            conversation.messages.last().map(|last| last.content.trim_start()).filter(|_| conversation.continues);
        let begun = begun.filter(|text| !text.is_empty() || syntax.has_headers()).map(|text| {
            let is_open = text.starts_with(syntax.thinking.opening) && !text.contains(syntax.thinking.closing);
            if is_open { Start::Thinking } else { Start::Answer }
        });
        let pieces = self.render(&mut conversation, turn)?;
        let mut start = begun.unwrap_or_else(|| syntax.start_after(pieces.text()));
        let mut tokens = tokenize(pieces, self.engine.info().max_model_len, conversation.param, turn)?;

        let is_forced = conversation.tools.is_forced();
        let is_free = !is_forced && conversation.format.is_none();
        let may_think = is_free || asks_thinking.unwrap_or(syntax.has_headers()) && syntax.may_think;
        let (mut added, mut opening, mut opened) = (String::new(), String::new(), Opened::Nothing);
        if !may_think && !syntax.has_headers() {
            // The start of a forced call goes into the prompt: the model then writes the rest as it was trained to.
            (opening, opened) = match &conversation.tools.choice {
                Choice::Named(name) => (syntax.calls.opening_of(name), Opened::UpToArguments),
                Choice::Required => (syntax.calls.opening(), Opened::UpToName),
                _ => (opening, opened),
            };
            added = format!("{}{opening}", if start == Start::Thinking { syntax.thinking.skipped } else { "" });
            start = if conversation.tools.choice == Choice::None { Start::Verbatim } else { Start::Answer };
        } else if syntax.has_headers() && start == Start::Answer {
            conversation.tools.choice = Choice::None;
        }
        let encode = |text: String| encode_text(tokenizer, text, false, usize::MAX, turn);
        if !added.is_empty() {
            tokens.extend(encode(added)?);
        }

        let mut reasoning = matches!(start, Start::Fresh | Start::Thinking).then(|| syntax.reasoning(start));
        if let Some(reasoning) = reasoning.as_mut().filter(|_| conversation.budget_tokens.is_some()) {
            reasoning.budget_tokens = conversation.budget_tokens;
            reasoning.closing_tokens = encode(syntax.forced_closing().into())?;
        }
        let constraint =
            Constraint::of_reply(syntax, &conversation.tools, conversation.format, (start, may_think, opened));
        let calls = (conversation.tools.choice != Choice::None).then(|| Calls {
            offers: Arc::from(constraint.offers(&conversation.tools)),
            parallel: conversation.tools.parallel,
            is_eager: is_forced || conversation.is_anthropic || self.streams_calls,
            is_forced,
            may_follow_text: is_free,
        });
        let (expect, starts_text) = (Expect { start, calls, opening }, is_free && !conversation.continues);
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
