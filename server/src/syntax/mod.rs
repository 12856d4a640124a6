//! How each family of models thinks and calls.
//!
//! A family is a file with its [`Convention`]. `read` tells the parts of a reply apart, and `grammar` makes a model
//! keep to a syntax. Nothing here knows of requests or templates, beyond the text that gives a family away.

mod gemma;
mod glm;
pub(crate) mod grammar;
mod harmony;
mod hermes;
mod llama;
mod mistral;
mod offer;
mod phi;
mod read;
#[cfg(test)]
mod tests;
mod values;
mod xml;

use std::sync::Arc;

use warpline_engine::Tokenizer;

use self::grammar::{Goal, Writer};
pub(crate) use self::offer::{Offer, is_name_char};
use self::read::{CallReader, Frame};
pub(crate) use self::read::{Calls, Expect, Parser, Part, close_json};

/// In the order in which they are tried on a template.
const CONVENTIONS: [&Convention; 9] = [
    &harmony::HARMONY,
    &gemma::GEMMA,
    &mistral::MISTRAL_ARGS,
    &mistral::MISTRAL,
    &xml::XML,
    &glm::GLM,
    &hermes::HERMES,
    &llama::LLAMA3,
    &phi::PHI,
];
const THINKINGS: [&Thinking; 4] = [&harmony::ANALYSIS, &gemma::THOUGHT, &mistral::THINK, &hermes::THINK];

/// Calls are written as `marker lead CALL (separator CALL)* closing`, where a call is `NAME after_name gap ARGUMENTS`.
pub(crate) struct Convention {
    /// What `--tool-call-parser` calls it. The log uses the first.
    pub names: &'static [&'static str],
    /// Whether a template's source is of this family.
    is_in: fn(&str) -> bool,
    marker: &'static str,
    lead: &'static str,
    after_name: &'static str,
    gap: &'static str,
    separator: &'static str,
    closing: &'static str,
    arguments: Arguments,
    /// What starts a call in a reply: the marker, and whatever models write in its place.
    openers: &'static [&'static str],
    /// What is dropped after a call. The first ends it.
    after_call: &'static [&'static str],
    unmarked: Unmarked,
    /// The texts in its calls that a tokenizer may have special tokens for.
    tokens: &'static [&'static str],
    /// Whether only such a token counts, and ordinary text that spells it does not.
    pub is_exact: bool,
    /// Reads what follows this opener.
    reader: fn(&str) -> Box<dyn CallReader>,
    /// Whether its templates refuse a call's id that is not nine letters and digits.
    pub has_short_ids: bool,
    headers: Option<Headers>,
}

#[derive(Clone, Copy)]
enum Arguments {
    Json,
    /// Each key and each value between tags.
    Tagged(&'static Tags),
    /// Like JSON, with bare keys, and strings that lie unescaped between two of this mark.
    Quoted(&'static str),
}

/// A call is `function NAME (key KEY key_end value pad VALUE pad value_end)* end`. Some tags may be empty.
struct Tags {
    function: &'static str,
    key: &'static str,
    key_end: &'static str,
    value: &'static str,
    value_end: &'static str,
    end: &'static str,
    /// What lies around the call ends with this.
    outer_end: &'static str,
    pad: &'static str,
    all: &'static [&'static str],
}

/// A reply that is a row of messages, each with a header.
struct Headers {
    /// What ends a header.
    end: &'static str,
    frame: fn(Start) -> Box<dyn Frame>,
    /// Writes the rules of a whole reply, given those of each function's arguments.
    write_reply: fn(&mut Writer, &Goal, &[String]),
}

/// Where the prompt leaves the model.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Start {
    /// Before any reasoning.
    Fresh,
    /// In its reasoning.
    Thinking,
    /// After any reasoning.
    Answer,
    /// In text that is never split.
    #[default]
    Verbatim,
}

/// Where a call's JSON counts as a call with no marker before it.
#[derive(Clone, Copy, PartialEq)]
enum Unmarked {
    Never,
    /// At the start of the answer, or after another call.
    First,
    /// If the answer has nothing else.
    Alone,
}

/// Reasoning is written as `opening label TEXT closing`.
pub(crate) struct Thinking {
    /// What `--reasoning-parser` calls it. The log uses the first.
    pub names: &'static [&'static str],
    pub opening: &'static str,
    label: &'static str,
    pub closing: &'static str,
    /// How a prompt ends reasoning that its template opened.
    pub skipped: &'static str,
    /// The only levels of effort that the model knows, if its template would pass on any word.
    pub efforts: Option<&'static [&'static str]>,
}

impl Convention {
    /// The text before the first call's name.
    pub fn opening(&self) -> String {
        format!("{}{}", self.marker, self.lead)
    }

    /// The text before the arguments of a first call.
    pub fn opening_of(&self, name: &str) -> String {
        self.opening() + name + self.after_name
    }

    /// A call with its arguments as JSON, which every family's reader takes.
    pub fn write(&self, name: &str, arguments: &dyn std::fmt::Display) -> String {
        format!("{}{}{arguments}{}", self.opening_of(name), self.gap, self.closing)
    }
}

/// The ways of one model.
pub(crate) struct Syntax {
    pub calls: &'static Convention,
    pub thinking: &'static Thinking,
    /// Whether the convention was found or given, and is not just the one that we teach.
    pub is_known: bool,
    /// Whether the template, or the user, says that the model reasons.
    pub does_think: bool,
    /// The same, or the vocabulary has a token for it.
    pub may_think: bool,
    /// The marks that are special tokens.
    specials: Vec<(u32, &'static str)>,
}

impl Syntax {
    /// The syntax of the tokenizer's chat template, but for what the parsers' names say.
    pub fn find(tokenizer: &Tokenizer, call_parser: Option<&str>, reasoning_parser: Option<&str>) -> Self {
        let source = tokenizer.template_source().unwrap_or_default();
        let named = |name| CONVENTIONS.into_iter().filter(move |convention| convention.names.contains(&name));
        let found = match call_parser {
            Some(name) => named(name).find(|convention| (convention.is_in)(source)).or(named(name).next_back()),
            None => CONVENTIONS.into_iter().find(|convention| (convention.is_in)(source)),
        };
        let given = reasoning_parser.and_then(|name| THINKINGS.into_iter().find(|way| way.names.contains(&name)));
        let is_harmony = |names: &[&str]| names[0] == harmony::NAME;
        let (found, given) =
            if found.is_some_and(|it| is_harmony(it.names)) || given.is_some_and(|it| is_harmony(it.names)) {
                (Some(&harmony::HARMONY), Some(&harmony::ANALYSIS))
            } else {
                (found, given)
            };
        let plain = || THINKINGS.into_iter().filter(|way| !is_harmony(way.names));
        let written =
            given.or_else(|| plain().find(|way| source.contains(way.opening) || source.contains(way.closing)));
        let thinking = written.or_else(|| plain().rfind(|way| tokenizer.token_id(way.opening).is_some()));
        let does_think = written.is_some() || source.contains("enable_thinking");
        let special_id = |text: &str| tokenizer.token_id(text).filter(|&id| tokenizer.is_special(id));
        Self {
            is_known: found.is_some(),
            does_think,
            may_think: does_think || thinking.is_some(),
            ..Self::new(found.unwrap_or(&hermes::HERMES), thinking.unwrap_or(&hermes::THINK), special_id)
        }
    }

    fn new(calls: &'static Convention, thinking: &'static Thinking, special_id: impl Fn(&str) -> Option<u32>) -> Self {
        let marks = calls.tokens.iter().copied().chain([thinking.opening, thinking.closing]);
        let specials = marks.filter_map(|mark| Some((special_id(mark)?, mark))).collect();
        Self { calls, thinking, is_known: true, does_think: true, may_think: true, specials }
    }

    /// The names that `--tool-call-parser` takes.
    pub fn call_parsers() -> Vec<&'static str> {
        let mut names: Vec<_> = CONVENTIONS.into_iter().flat_map(|convention| convention.names).copied().collect();
        names.dedup();
        names
    }

    /// The names that `--reasoning-parser` takes.
    pub fn reasoning_parsers() -> Vec<&'static str> {
        THINKINGS.into_iter().flat_map(|way| way.names).copied().collect()
    }

    /// Whether a reply is a row of messages, each with a header, and not reasoning followed by an answer.
    pub fn has_headers(&self) -> bool {
        self.calls.headers.is_some()
    }

    /// Whether a call of `name` is found in a prompt, as far as a prompt shows it.
    pub fn finds_call(self: &Arc<Self>, name: &str, prompt: &str) -> bool {
        let offers = [Offer::new(name, &serde_json::Value::Null, false, false)].into();
        let calls = Calls { offers, parallel: true, is_eager: false, is_forced: false, may_follow_text: true };
        let expect = Expect { start: Start::Answer, calls: Some(calls), opening: String::new() };
        let parts = Parser::new(self.clone(), expect, true).finish(prompt, false);
        self.has_headers() || self.calls.unmarked == Unmarked::First || parts.contains(&Part::Call(name.into()))
    }

    /// The ids of the special tokens that mean something in a reply.
    pub fn marker_ids(&self) -> Vec<u32> {
        self.specials.iter().map(|&(id, _)| id).collect()
    }

    /// Where a reply starts after this prompt.
    pub fn start_after(&self, prompt: &str) -> Start {
        let prompt = prompt.trim_end();
        let before_label = prompt.strip_suffix(self.thinking.label).unwrap_or(prompt);
        if before_label.ends_with(self.thinking.opening) { Start::Thinking } else { Start::Fresh }
    }

    /// What the engine must know of reasoning that may come at this start.
    pub fn reasoning(&self, start: Start) -> warpline_engine::Reasoning {
        let mut reasoning = warpline_engine::Reasoning::default();
        (reasoning.opening, reasoning.closing) = (self.thinking.opening.into(), self.thinking.closing.into());
        (reasoning.is_open, reasoning.is_likely) = (start == Start::Thinking, self.does_think);
        reasoning.header_end = self.calls.headers.as_ref().map_or("", |headers| headers.end).into();
        reasoning
    }

    /// What ends reasoning whose budget is spent.
    pub fn forced_closing(&self) -> &'static str {
        if self.has_headers() { self.thinking.skipped } else { self.thinking.closing }
    }

    fn special_id(&self, mark: &str) -> Option<u32> {
        self.specials.iter().find(|(_, text)| *text == mark).map(|&(id, _)| id)
    }
}
