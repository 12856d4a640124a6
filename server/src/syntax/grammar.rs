//! Lark grammars for a whole reply: its reasoning, and then an answer or calls in the model's own syntax.

use std::fmt::Write;

use serde_json::Value;

use super::{Arguments, Convention, Start, Syntax, Thinking, Unmarked};

/// A weak model that must call a tool would otherwise go on calling until the context is full.
const MAX_CALLS: usize = 16;
/// The engine refuses a longer grammar, so no more of it is worked out.
const MAX_BYTES: usize = 1 << 20;
/// `GAP` is bounded, so that a model that favours whitespace still gets to its answer.
const TERMINALS: &str = "TEXT: /(?s:.+)/\nSPACE: /\\s+/\nGAP: /[ \\n]{1,4}/\n";
/// An opening object, up to the value of a `name` that comes before any other object.
const BARE_HEAD: &str = r#"/\s*\{[^{}]*"name"\s*:\s*"/"#;

/// What a reply may be.
pub(crate) struct Goal<'a> {
    pub start: Start,
    /// Whether reasoning may come first.
    pub may_think: bool,
    pub answer: Answer,
    /// What it may call in place of an answer, or after one that is free text.
    pub functions: Vec<Function<'a>>,
    pub parallel: bool,
    pub opened: Opened,
}

pub(crate) enum Answer {
    /// It must call.
    None,
    Text,
    /// A Lark expression.
    Rule(String),
}

pub(crate) struct Function<'a> {
    pub name: &'a str,
    /// `None` leaves the arguments free.
    pub schema: Option<&'a Value>,
}

/// How much of a forced call the prompt has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opened {
    Nothing,
    UpToName,
    UpToArguments,
}

pub(crate) fn write(syntax: &Syntax, goal: &Goal) -> String {
    let mut writer = Writer { syntax, source: TERMINALS.into(), rules: 0 };
    let arguments: Vec<_> = goal.functions.iter().map(|function| writer.arguments(function)).collect();
    match syntax.calls.headers.as_ref().filter(|_| goal.start != Start::Answer) {
        Some(headers) => (headers.write_reply)(&mut writer, goal, &arguments),
        None => writer.reply(goal, &arguments),
    }
    writer.source
}

/// A regular expression as it stands between Lark's slashes. `\d` and `\w` are ASCII, as in JSON Schema's dialect.
pub(crate) fn regex_source(pattern: &str) -> String {
    let (mut source, mut chars) = (String::new(), pattern.chars());
    while let Some(char) = chars.next() {
        let escaped = if char == '\\' { chars.next() } else { None };
        match (char, escaped) {
            (_, Some('d')) => source += "[0-9]",
            (_, Some('w')) => source += "[0-9a-zA-Z_]",
            ('\n', _) | (_, Some('\n')) => source += "\\n",
            ('/', _) => source += "\\/",
            _ => source.extend([char].into_iter().chain(escaped)),
        }
    }
    source
}

/// A pattern less any `^` at its start and `$` at its end.
pub(crate) fn unanchored(pattern: &str) -> &str {
    let pattern = pattern.strip_prefix('^').unwrap_or(pattern);
    pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\')).unwrap_or(pattern)
}

pub(super) struct Writer<'a> {
    pub syntax: &'a Syntax,
    source: String,
    rules: usize,
}

impl Writer<'_> {
    fn reply(&mut self, goal: &Goal, arguments: &[String]) {
        let Thinking { opening, closing, .. } = self.syntax.thinking;
        let body = self.body(goal, arguments);
        let body = self.rule(&body);
        let is_free = matches!(goal.answer, Answer::Text);
        let mut thinking = || match self.up_to("TEXT", closing) {
            closed if is_free => format!("TEXT? | {closed} {body}"),
            closed => format!("{closed} GAP? {body}"),
        };
        let start = match goal.start {
            Start::Thinking if goal.may_think => thinking(),
            Start::Fresh if goal.may_think => {
                let rest = thinking();
                // Whitespace commits a reply in a format to reasoning, so only a model that is known to reason gets it.
                let opened = match (is_free, self.syntax.does_think) {
                    (true, _) => self.up_to("SPACE", opening),
                    (false, true) => self.up_to("GAP", opening),
                    (false, false) => self.literal(opening),
                };
                format!("{opened} ({rest}) | {body}")
            }
            _ => body,
        };
        self.start(&start);
    }

    /// What follows any reasoning.
    fn body(&mut self, goal: &Goal, arguments: &[String]) -> String {
        let convention = self.syntax.calls;
        let Convention { marker, lead, after_name, gap, separator, closing, .. } = convention;
        let answer = match &goal.answer {
            Answer::Rule(rule) => rule,
            _ => "TEXT?",
        };
        let [first, ..] = arguments else { return answer.into() };
        let named = goal.functions.iter().zip(arguments);
        let calls =
            named.map(|(it, rule)| format!("{} {rule}", self.literal(&format!("{}{after_name}{gap}", it.name))));
        let call = self.rule(&calls.collect::<Vec<_>>().join(" | "));
        let (next, end) = match convention.arguments {
            Arguments::Tagged(tags) if tags.pad.is_empty() => {
                (format!("{} \"\\n\"? {}", self.literal(closing), self.literal(marker)), self.literal(closing))
            }
            _ => (self.literal(separator), self.literal(closing)),
        };
        let more = if goal.parallel { format!("({next} {call}){{0,{}}}", MAX_CALLS - 1) } else { String::new() };
        let rest = self.rule(&format!("{more} {end}"));
        let opening = self.literal(&convention.opening());
        match (&goal.answer, goal.opened) {
            (_, Opened::UpToArguments) if matches!(convention.arguments, Arguments::Json) => format!("\" \"? {first}"),
            (_, Opened::UpToArguments) => format!("{first} {end}"),
            (_, Opened::UpToName) => format!("{call} {rest}"),
            (Answer::None, _) => format!("{opening} {call} {rest}"),
            (Answer::Rule(_), _) => format!("{answer} | {opening} {call} {rest}"),
            (Answer::Text, _) => {
                let marked = self.up_to("TEXT", marker);
                let text = self.rule(&format!("TEXT? | {marked} {} {call} {rest}", self.literal(lead)));
                if convention.unmarked != Unmarked::First {
                    return text;
                }
                // A reply's opening object is a call once it names an offered function. Any other is an answer.
                let after_quote = self.literal(&format!("{}{gap}", &after_name[1..]));
                let mut bare = Vec::new();
                for (function, rule) in goal.functions.iter().zip(arguments) {
                    let name = self.lazy_rule(&Value::from(format!("{}\"", function.name)).to_string());
                    bare.push(format!("{name} {after_quote} {rule}"));
                }
                format!("{text} | {} ({text} | ({}) {rest})", self.lazy_rule(BARE_HEAD), bare.join(" | "))
            }
        }
    }

    fn arguments(&mut self, function: &Function) -> String {
        match (self.syntax.calls.arguments, function.schema) {
            (Arguments::Json, Some(schema)) => self.rule(&format!("%json {schema}")),
            (Arguments::Json, None) => self.rule(r#"%json {"type":"object"}"#),
            (Arguments::Tagged(tags), Some(schema)) => self.tagged(tags, schema),
            (Arguments::Quoted(quote), Some(schema)) => self.quoted(quote, schema),
            (Arguments::Tagged(tags), None) => {
                let (line, value) = ("\"\\n\"?", self.up_to("TEXT", tags.value_end));
                let [key, key_end, start] = [tags.key, tags.key_end, tags.value].map(|tag| self.literal(tag));
                let gap = if start.is_empty() { "" } else { line };
                self.rule(&format!("{line} ({key} /[^<>\\n]{{1,128}}/ {key_end} {gap} {start} {value} {line})*"))
            }
            (Arguments::Quoted(quote), None) => {
                let text = format!("{} {}", self.literal(quote), self.up_to("TEXT", quote));
                let value = format!("rule_{}", self.rules + 2);
                let member = format!("(/[\\w.$-]{{1,128}}/ | {text}) \":\" {value}");
                let object = self.rule(&format!("\"{{\" ({member} (\",\" {member})*)? \"}}\""));
                let word = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/";
                self.rule(&format!("{text} | {word} | {object} | \"[\" ({value} (\",\" {value})*)? \"]\""));
                object
            }
        }
    }

    pub fn is_full(&self) -> bool {
        self.source.len() > MAX_BYTES
    }

    fn define(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        self.rules += 1;
        let name = format!("{prefix}_{}", self.rules);
        let _ = writeln!(self.source, "{name}{attributes}: {body}");
        name
    }

    pub fn start(&mut self, body: &str) {
        let _ = writeln!(self.source, "start: {body}");
    }

    /// Adds a rule, and returns its name.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// A rule that ends as soon as it can.
    pub fn lazy_rule(&mut self, body: &str) -> String {
        self.define("rule", "[lazy]", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.define("TERMINAL", "", body)
    }

    /// A rule for any text of the terminal `before`, and the first `mark` after it.
    pub fn up_to(&mut self, before: &str, mark: &str) -> String {
        let body = format!("{before}? {}", self.literal(mark));
        if self.syntax.special_id(mark).is_some() { self.rule(&body) } else { self.lazy_rule(&body) }
    }

    /// `text` as Lark, in which a mark that is a special token can only be named by its id.
    pub fn literal(&self, text: &str) -> String {
        for (id, mark) in &self.syntax.specials {
            if let Some((before, after)) = text.split_once(mark) {
                return format!("{} <[{id}]> {}", self.literal(before), self.literal(after)).trim().to_owned();
            }
        }
        if text.is_empty() { String::new() } else { Value::from(text).to_string() }
    }
}
