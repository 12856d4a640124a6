//! Telling reasoning, content and tool calls apart in a reply as it arrives.
//!
//! A reply is cut into [`Unit`]s, and every reader takes one at a time. So the parts do not depend on how the text
//! was cut into tokens, and the time is linear. A [`Frame`] knows where in the reply it is, and hands what may be a
//! call to an [`Attempt`].

mod attempt;
mod envelope;
mod headed;
mod json;
mod plain;
mod tagged;
mod unclosed;

use std::sync::Arc;

pub(super) use self::attempt::{Attempt, CallReader, Outcome};
pub(super) use self::envelope::Envelope;
pub(super) use self::headed::{Head, Headed};
pub(crate) use self::json::close_json;
use self::plain::Plain;
pub(super) use self::tagged::Tagged;
use self::unclosed::Unclosed;
use super::{Offer, Start, Syntax};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    Reasoning(String),
    Content(String),
    /// Starts a call of the named function.
    Call(String),
    /// More of the arguments of the latest call, as JSON.
    Arguments(String),
}

impl Part {
    /// Adds this to `parts`, as more of the last one if it is of the same kind.
    pub fn append_to(self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (_, Self::Content(text) | Self::Arguments(text)) if text.is_empty() => {}
            (Some(Self::Reasoning(last)), Self::Reasoning(text))
            | (Some(Self::Content(last)), Self::Content(text))
            | (Some(Self::Arguments(last)), Self::Arguments(text)) => last.push_str(&text),
            (_, part) => parts.push(part),
        }
    }
}

/// What a reply may hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct Expect {
    pub start: Start,
    pub calls: Option<Calls>,
    /// The start of a forced call, with which the prompt ends.
    pub opening: String,
}

impl Expect {
    /// Roughly the memory that all its clones hold together.
    pub fn size_bytes(&self) -> usize {
        self.calls.iter().flat_map(|calls| &*calls.offers).map(Offer::size_bytes).sum()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Calls {
    pub offers: Arc<[Offer]>,
    pub parallel: bool,
    /// Whether a call is reported from its name on, and not only once it is whole.
    pub is_eager: bool,
    /// Whether a grammar allows nothing but calls.
    pub is_forced: bool,
    /// Whether a call may follow text. An answer in a format has none in it.
    pub may_follow_text: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Unit {
    Char(char),
    /// A special token of the syntax, or text that spells a mark which the reader was looking for.
    Mark(&'static str),
}

impl Unit {
    pub fn text(self, buffer: &mut [u8; 4]) -> &str {
        match self {
            Self::Char(char) => char.encode_utf8(buffer),
            Self::Mark(mark) => mark,
        }
    }

    pub fn is_space(self) -> bool {
        matches!(self, Self::Char(char) if char.is_whitespace())
    }

    fn add_to(self, text: &mut String) {
        text.push_str(self.text(&mut [0; 4]));
    }
}

/// The marks that a reader looks for next. An empty one is never found.
pub(super) type Marks = [&'static [&'static str]; 2];

/// The reader of a whole reply.
pub(super) trait Frame: Send {
    fn marks(&self) -> Marks;
    /// False means that it has only moved on, and is to be given the same text again.
    fn read(&mut self, unit: Unit, out: &mut Output) -> bool;
    fn finish(&mut self, is_cut: bool, out: &mut Output);
    fn is_thinking(&self) -> bool;
    /// Whether the start of a mark at the very end of the reply is no text.
    fn drops_cut_marks(&self) -> bool;
    fn held_bytes(&self) -> usize;
    /// Whether the reply is content only, or may still prove so.
    fn is_plain(&self, _out: &Output) -> bool {
        false
    }
}

/// What has been read.
pub(super) struct Output {
    parts: Vec<Part>,
    calls: Option<Calls>,
    call_count: usize,
    /// The calls that have been reported, and whose arguments are not complete.
    open_calls: usize,
}

impl Output {
    pub fn say(&mut self, kind: fn(String) -> Part, text: &str) {
        if !text.is_empty() {
            kind(text.to_owned()).append_to(&mut self.parts);
        }
    }
}

pub(crate) struct Parser {
    syntax: Arc<Syntax>,
    /// `None` for text that is never split.
    frame: Option<Box<dyn Frame>>,
    out: Output,
    /// Text that may be the start of a mark.
    held: String,
    /// `None` unless the reply may yet end in its reasoning with a call.
    unclosed: Option<Unclosed>,
    /// Whether special tokens come as text, like any other.
    are_specials_spelled: bool,
}

impl Parser {
    pub fn new(syntax: Arc<Syntax>, Expect { start, calls, opening }: Expect, are_specials_spelled: bool) -> Self {
        let frame = (start != Start::Verbatim).then(|| match &syntax.calls.headers {
            Some(headers) => (headers.frame)(start),
            None => Box::new(Plain::new(&syntax, start)),
        });
        let may_slip = matches!(start, Start::Fresh | Start::Thinking) && !syntax.has_headers();
        let unclosed = calls.as_ref().filter(|calls| may_slip && calls.may_follow_text).map(|_| Unclosed::default());
        let out = Output { parts: Vec::new(), calls, call_count: 0, open_calls: 0 };
        let mut parser = Self { syntax, frame, out, held: opening, unclosed, are_specials_spelled: true };
        parser.scan(false);
        Self { are_specials_spelled, ..parser }
    }

    /// Whether there are calls, and none of them is cut short.
    pub fn has_whole_calls(&self) -> bool {
        self.out.call_count > 0 && self.out.open_calls == 0
    }

    pub fn is_thinking(&self) -> bool {
        self.frame.as_ref().is_some_and(|frame| frame.is_thinking())
    }

    pub fn held_bytes(&self) -> usize {
        self.frame.as_ref().map_or(0, |frame| frame.held_bytes())
            + self.unclosed.as_ref().map_or(0, Unclosed::held_bytes)
    }

    /// Takes a token, and the text that came with it. That of a special token lies before it.
    pub fn push(&mut self, id: u32, text: String) -> Vec<Part> {
        let Some(frame) = &self.frame else { return vec![Part::Content(text)] };
        let special = self.syntax.specials.iter().find(|(special, _)| *special == id && !self.are_specials_spelled);
        let special = special.map(|&(_, mark)| mark);
        // A token without text still makes a part, so that a client can time every token of a plain reply.
        if text.is_empty() && special.is_none() && frame.is_plain(&self.out) {
            return vec![Part::Content(text)];
        }
        self.held.push_str(&text);
        self.scan(special.is_some());
        if let (Some(mark), Some(frame)) = (special, &mut self.frame) {
            while !frame.read(Unit::Mark(mark), &mut self.out) {}
        }
        match (self.is_thinking(), &mut self.unclosed) {
            (true, Some(unclosed)) => unclosed.push(&text, special.and(Some(id))),
            (false, Some(unclosed)) => *unclosed = Unclosed::default(),
            (_, None) => {}
        }
        std::mem::take(&mut self.out.parts)
    }

    /// Takes the last of the text, and settles what is left. A reply `is_cut` unless the model ended it.
    pub fn finish(&mut self, text: &str, is_cut: bool) -> Vec<Part> {
        self.held.push_str(text);
        self.scan(false);
        if self.frame.as_ref().is_some_and(|frame| frame.drops_cut_marks()) {
            self.held.clear();
        }
        self.scan(true);
        match &mut self.frame {
            Some(frame) => frame.finish(is_cut, &mut self.out),
            None => self.out.say(Part::Content, text),
        }
        if let Some((mut unclosed, calls)) = self.unclosed.take().zip(self.out.calls.as_ref())
            && !is_cut
            && self.is_thinking()
        {
            unclosed.push(text, None);
            let parts = unclosed.last_calls(self.syntax.clone(), calls, self.are_specials_spelled);
            self.out.call_count += parts.iter().filter(|part| matches!(part, Part::Call(_))).count();
            self.out.parts.extend(parts);
        }
        std::mem::take(&mut self.out.parts)
    }

    /// Reads the held text, up to what may be the start of a mark unless no more can follow.
    fn scan(&mut self, is_complete: bool) {
        let Some(frame) = &mut self.frame else { return };
        let is_exact = self.syntax.calls.is_exact && !self.are_specials_spelled;
        let mut rest = &self.held[..];
        while let Some(char) = rest.chars().next() {
            let is_spelled =
                |mark: &&str| mark.starts_with(char) && !(is_exact && self.syntax.special_id(mark).is_some());
            let mut marks = frame.marks().into_iter().flatten().copied().filter(is_spelled);
            if !is_complete && marks.clone().any(|mark| mark.len() > rest.len() && mark.starts_with(rest)) {
                break;
            }
            let unit = marks.find(|mark| rest.starts_with(mark)).map_or(Unit::Char(char), Unit::Mark);
            if frame.read(unit, &mut self.out) {
                rest = &rest[unit.text(&mut [0; 4]).len()..];
            }
        }
        self.held.drain(..self.held.len() - rest.len());
    }
}
