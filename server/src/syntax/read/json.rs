//! JSON as models write it, turned into valid JSON a character at a time.
//!
//! Valid JSON passes unchanged. The slips that are mended have only one meaning: a comma before a closing bracket,
//! single quotes, bare keys, Python's `True`, `False` and `None`, and line breaks or lone backslashes in a string.

use std::mem::take;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::Unit;
use super::attempt::Step;

const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy, Default, PartialEq)]
enum Next {
    #[default]
    Value,
    Key,
    Colon,
    Comma,
}

#[derive(Default)]
pub(super) struct Json {
    /// The brackets that will close what is open.
    open: Vec<char>,
    next: Next,
    may_close: bool,
    /// What will end the string that is being read.
    quote: Option<Unit>,
    /// The escape or the bare word that is being read.
    word: String,
    /// Whitespace and any comma since the latest token.
    gap: String,
    /// The marks that quote a string which has no escapes.
    raw_quotes: &'static [&'static str],
}

impl Json {
    pub fn with_quotes(raw_quotes: &'static [&'static str]) -> Self {
        Self { raw_quotes, ..Self::default() }
    }

    /// Reads a key and its colon, and writes the key.
    pub fn key() -> Self {
        Self { next: Next::Key, ..Self::default() }
    }

    /// The valid form of a whole text.
    pub fn mend(text: &str) -> Option<String> {
        let (mut json, mut mended, mut chars) = (Self::default(), String::new(), text.trim().chars().chain([' ']));
        let last = chars.by_ref().map(|char| json.read(Unit::Char(char), &mut mended)).find(|&step| step != Step::More);
        matches!((last?, chars.count()), (Step::Done, 1) | (Step::Past, 0)).then_some(mended)
    }

    /// What has been read and not written, for a text that is cut here.
    pub fn rest(&self) -> String {
        format!("{}{}", self.gap, self.word)
    }

    pub fn read(&mut self, unit: Unit, out: &mut String) -> Step {
        if let Some(quote) = self.quote {
            return self.read_string(quote, unit, out);
        }
        let is_word = |char: char| char.is_alphanumeric() || "+-._$".contains(char);
        match unit {
            Unit::Char(char) if is_word(char) && matches!(self.next, Next::Value | Next::Key) => {
                self.word.push(char);
                return Step::More;
            }
            _ if self.word.is_empty() => {}
            _ => match self.end_word(out) {
                Step::More => {}
                Step::Done => return Step::Past,
                step => return step,
            },
        }
        match (self.next, unit) {
            (_, Unit::Char(char @ (' ' | '\t' | '\r' | '\n'))) => {
                self.gap.extend((!self.open.is_empty()).then_some(char))
            }
            (Next::Value | Next::Key, _) if self.is_quote(unit) => {
                self.write("\"", out);
                self.quote = Some(unit);
            }
            (Next::Value, Unit::Char(char @ ('{' | '['))) if self.open.len() < MAX_DEPTH => {
                self.write(unit.text(&mut [0; 4]), out);
                self.open.push(if char == '{' { '}' } else { ']' });
                self.begin_item();
            }
            (Next::Colon, Unit::Char(':')) if self.open.is_empty() => return Step::Done,
            (Next::Colon, Unit::Char(':')) => {
                self.write(":", out);
                self.next = Next::Value;
            }
            (Next::Comma, Unit::Char(',')) => {
                self.gap.push(',');
                self.begin_item();
            }
            (_, Unit::Char(char)) if self.may_close && self.open.last() == Some(&char) => {
                self.gap.retain(|char| char != ',');
                self.write(unit.text(&mut [0; 4]), out);
                self.open.pop();
                self.next = Next::Value;
                return self.end_token();
            }
            _ => return Step::Bad,
        }
        Step::More
    }

    fn is_quote(&self, unit: Unit) -> bool {
        match unit {
            Unit::Char(char) => matches!(char, '"' | '\''),
            Unit::Mark(mark) => self.raw_quotes.contains(&mark),
        }
    }

    fn write(&mut self, text: &str, out: &mut String) {
        out.extend([&take(&mut self.gap), text]);
        self.may_close = false;
    }

    fn begin_item(&mut self) {
        self.next = if self.open.last() == Some(&'}') { Next::Key } else { Next::Value };
        self.may_close = true;
    }

    /// After a key or a value.
    fn end_token(&mut self) -> Step {
        self.may_close = self.next == Next::Value;
        self.next = if self.may_close { Next::Comma } else { Next::Colon };
        if self.may_close && self.open.is_empty() { Step::Done } else { Step::More }
    }

    fn end_word(&mut self, out: &mut String) -> Step {
        let word = take(&mut self.word);
        match &word[..] {
            _ if self.next == Next::Key => self.write(&Value::from(word).to_string(), out),
            "True" | "False" => self.write(&word.to_lowercase(), out),
            "None" => self.write("null", out),
            _ if serde_json::from_str::<IgnoredAny>(&word).is_ok() => self.write(&word, out),
            _ => return Step::Bad,
        }
        self.end_token()
    }

    fn read_string(&mut self, quote: Unit, unit: Unit, out: &mut String) -> Step {
        if !self.word.is_empty() {
            match (self.word.len(), unit) {
                (1, Unit::Char('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't'))
                | (5, Unit::Char('0'..='9' | 'a'..='f' | 'A'..='F')) => {
                    out.extend([&take(&mut self.word), unit.text(&mut [0; 4])]);
                }
                (1, Unit::Char('u')) | (2.., Unit::Char('0'..='9' | 'a'..='f' | 'A'..='F')) => {
                    unit.add_to(&mut self.word)
                }
                (1, Unit::Char('\'')) => {
                    self.word.clear();
                    out.push('\'');
                }
                _ => {
                    escape(&take(&mut self.word), out);
                    return self.read_string(quote, unit, out);
                }
            }
        } else if unit == quote {
            out.push('"');
            self.quote = None;
            return self.end_token();
        } else if unit == Unit::Char('\\') && matches!(quote, Unit::Char(_)) {
            self.word.push('\\');
        } else {
            escape(unit.text(&mut [0; 4]), out);
        }
        Step::More
    }
}

/// Adds `text` to a JSON string.
pub(super) fn escape(text: &str, out: &mut String) {
    let quoted = Value::from(text).to_string();
    out.push_str(&quoted[1..quoted.len() - 1]);
}

/// The arguments of a call: an object, which some models put inside a string, or null for none.
pub(super) struct Object {
    json: Json,
    /// The text of a value that is no object.
    other: Option<String>,
    has_begun: bool,
}

impl Object {
    pub fn new(raw_quotes: &'static [&'static str]) -> Self {
        Self { json: Json::with_quotes(raw_quotes), other: None, has_begun: false }
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn rest(&self) -> String {
        if self.other.is_some() { String::new() } else { self.json.rest() }
    }

    pub fn read(&mut self, unit: Unit, out: &mut String) -> Step {
        if !self.has_begun && !unit.is_space() {
            self.has_begun = true;
            self.other = (unit != Unit::Char('{')).then(String::new);
        }
        let Some(other) = &mut self.other else { return self.json.read(unit, out) };
        let step = self.json.read(unit, other);
        if matches!(step, Step::More | Step::Bad) {
            return step;
        }
        let object = match serde_json::from_str::<Option<String>>(other) {
            Ok(Some(text)) if !text.trim().is_empty() => Json::mend(&text).filter(|json| json.starts_with('{')),
            Ok(_) => Some("{}".into()),
            Err(_) => None,
        };
        object.map_or(Step::Bad, |object| {
            out.push_str(&object);
            step
        })
    }
}

/// An object that may be cut short, up to its last whole value and with its brackets closed.
pub(crate) fn close_json(text: &str) -> String {
    let (mut json, mut mended) = (Json::default(), String::new());
    let (mut whole_bytes, mut open) = (0, Vec::new());
    for char in text.chars().chain([' ']) {
        let step = json.read(Unit::Char(char), &mut mended);
        if json.may_close && whole_bytes < mended.len() {
            whole_bytes = mended.len();
            open.clone_from(&json.open);
        }
        if step != Step::More {
            break;
        }
    }
    mended.truncate(whole_bytes);
    mended.extend(open.into_iter().rev());
    if mended.starts_with('{') { mended } else { "{}".into() }
}
