//! Telling reasoning, content and tool calls apart in a reply as it arrives.
//!
//! The parts do not depend on how the text was cut into pieces: whatever could be the start of a marker is held
//! back until that is settled.

use std::sync::Arc;

use crate::nesting::Nesting;
use crate::prompt::{Convention, is_name_char};

pub(crate) const THINK: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    Reasoning(String),
    Content(String),
    /// Starts a call of the named function.
    Call(String),
    /// More of the arguments of the latest call.
    Arguments(String),
}

impl Part {
    /// Adds this to `parts`, as more of the last one if it is of the same kind.
    pub fn append_to(self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (_, Self::Content(text)) if text.is_empty() => {}
            (Some(Self::Reasoning(last)), Self::Reasoning(text))
            | (Some(Self::Content(last)), Self::Content(text))
            | (Some(Self::Arguments(last)), Self::Arguments(text)) => last.push_str(&text),
            (_, part) => parts.push(part),
        }
    }
}

/// What a reply may hold.
#[derive(Clone, Debug, Default)]
pub(crate) enum Expect {
    /// Content only.
    #[default]
    Verbatim,
    /// Reasoning, which the prompt may have opened, then content and perhaps calls.
    Free { is_thinking: bool, calls: Option<Calls> },
    /// Calls from the very start, or else content only.
    CallsOrVerbatim(Calls),
    /// Calls that a grammar shapes. The prompt ends just before the name, or just after it if it is given.
    Forced { convention: &'static Convention, name: Option<String> },
}

/// The calls that a model may choose to make.
#[derive(Clone, Debug)]
pub(crate) struct Calls {
    pub convention: &'static Convention,
    pub names: Arc<[String]>,
    pub parallel: bool,
}

#[derive(Debug)]
enum State {
    /// Only whitespace so far.
    Start,
    Thinking,
    /// Where a call needs no marker, in a convention that allows that.
    Opening,
    Text,
    Verbatim,
    /// The held text may be a call: a marker up to `marker_end`, then a call whose JSON was followed up to `scanned`.
    Candidate {
        marker_end: usize,
        scanned: usize,
        nesting: Nesting,
    },
    AfterCall,
    ForcedName,
    ForcedBeforeArguments,
    ForcedArguments(Nesting),
    ForcedBetween,
}

pub(crate) struct Scanner {
    state: State,
    calls: Option<Calls>,
    /// Whether text, once begun, runs to the end with no call in it.
    text_is_verbatim: bool,
    held: String,
    /// Whether whitespace is dropped here, because it only follows a marker.
    trims: bool,
    has_called: bool,
    parts: Vec<Part>,
}

impl Scanner {
    pub fn new(expect: Expect) -> Self {
        let text_is_verbatim = !matches!(expect, Expect::Free { calls: Some(_), .. });
        let (state, calls, held) = match expect {
            Expect::Verbatim => (State::Verbatim, None, None),
            Expect::Free { is_thinking: true, calls } => (State::Thinking, calls, None),
            Expect::Free { is_thinking: false, calls } => (State::Start, calls, None),
            Expect::CallsOrVerbatim(calls) => (State::Opening, Some(calls), None),
            Expect::Forced { convention, name } => {
                let calls = Calls { convention, names: Arc::default(), parallel: true };
                (State::ForcedName, Some(calls), name.map(|name| name + convention.after_name))
            }
        };
        let (held, trims) = (held.unwrap_or_default(), matches!(state, State::Thinking));
        Self { state, calls, text_is_verbatim, held, trims, has_called: false, parts: Vec::new() }
    }

    /// Whether there are calls, and none of them is cut short.
    pub fn has_whole_calls(&self) -> bool {
        self.has_called && !matches!(self.state, State::ForcedBeforeArguments | State::ForcedArguments(_))
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thinking)
    }

    pub fn held_bytes(&self) -> usize {
        self.held.len()
    }

    /// Whether this text of a special token, which replies otherwise leave out, means something here.
    pub fn wants(&self, special: &str) -> bool {
        match self.state {
            State::Start if special == THINK => true,
            State::Thinking => special == THINK_END,
            State::Verbatim => false,
            _ => self.convention().is_some_and(|convention| convention.markers().any(|marker| marker == special)),
        }
    }

    pub fn push(&mut self, text: String) -> Vec<Part> {
        // A token without text still makes a part, so that a client can time every token of a plain reply.
        let is_plain_start = matches!(self.state, State::Start) && self.calls.is_none() && text.is_empty();
        if is_plain_start || matches!(self.state, State::Verbatim) && !self.trims {
            return vec![Part::Content(text)];
        }
        // More whitespace settles nothing, and looking through a long run of it again would cost its square.
        let is_more_space = self.held.ends_with(char::is_whitespace) && text.trim().is_empty();
        self.held.push_str(&text);
        if is_more_space { Vec::new() } else { self.scan(false) }
    }

    /// Takes the last of the text, and gives up on whatever is still unsettled.
    pub fn finish(&mut self, text: &str) -> Vec<Part> {
        self.held.push_str(text);
        self.scan(true)
    }

    fn scan(&mut self, is_end: bool) -> Vec<Part> {
        loop {
            if self.trims {
                self.take(self.leading_space());
                self.trims = self.held.is_empty();
            }
            match self.step(is_end) {
                Some(state) => self.state = state,
                None => return std::mem::take(&mut self.parts),
            }
        }
    }

    /// Uses up what it can of the held text. Returns the next state, or `None` to wait for more.
    fn step(&mut self, is_end: bool) -> Option<State> {
        match self.state {
            State::Start => Some(if self.skip(THINK, is_end)? { State::Thinking } else { State::Opening }),
            State::Thinking => {
                self.emit_until(THINK_END, Part::Reasoning, is_end)?;
                self.skip(THINK_END, is_end)?;
                Some(State::Opening)
            }
            State::Opening => {
                let Some(convention) = self.convention() else { return Some(State::Verbatim) };
                let is_bare = convention.allows_bare && (self.has_called || !self.text_is_verbatim);
                if self.is_next(convention.marker, is_end)? {
                    Some(self.candidate(convention.marker))
                } else if is_bare && self.is_next("{", is_end)? {
                    Some(self.candidate(""))
                } else {
                    Some(self.text_state())
                }
            }
            State::Text => {
                let marker = self.convention()?.marker;
                self.emit_until(marker, Part::Content, is_end)?;
                Some(self.candidate(marker))
            }
            State::Verbatim => {
                self.emit(self.held.len(), Part::Content);
                None
            }
            State::Candidate { .. } => self.settle_candidate(is_end),
            State::AfterCall => {
                let closing = self.convention()?.after_call;
                if is_end && closing.starts_with(self.held.trim_start()) {
                    self.held.clear();
                }
                self.skip(closing, is_end)?;
                self.trims = true;
                Some(State::Opening)
            }
            State::ForcedName => {
                let name = self.take(self.held.find(|char| !is_name_char(char))?);
                self.parts.push(Part::Call(name));
                self.has_called = true;
                Some(State::ForcedBeforeArguments)
            }
            State::ForcedBeforeArguments => {
                self.take(self.held.find('{')?);
                Some(State::ForcedArguments(Nesting::default()))
            }
            State::ForcedArguments(ref mut nesting) => {
                let end = nesting.find_end(&self.held);
                self.emit(end.unwrap_or(self.held.len()), Part::Arguments);
                end.map(|_| State::ForcedBetween)
            }
            State::ForcedBetween => {
                let before_name = self.convention()?.before_name();
                self.take(self.held.find(before_name)? + before_name.len());
                Some(State::ForcedName)
            }
        }
    }

    fn convention(&self) -> Option<&'static Convention> {
        self.calls.as_ref().map(|calls| calls.convention)
    }

    fn text_state(&self) -> State {
        if self.text_is_verbatim { State::Verbatim } else { State::Text }
    }

    fn candidate(&self, marker: &str) -> State {
        let marker_end = self.leading_space() + marker.len();
        State::Candidate { marker_end, scanned: marker_end, nesting: Nesting::default() }
    }

    /// A call is reported only once it is whole and well formed; anything else is given back as content.
    fn settle_candidate(&mut self, is_end: bool) -> Option<State> {
        let State::Candidate { marker_end, ref mut scanned, ref mut nesting } = self.state else { return None };
        let offered = self.calls.as_ref()?;
        let start = marker_end + offered.convention.json_start(&self.held[marker_end..]);
        let json = &self.held[start..];
        let end = if json.starts_with(['{', '[']) {
            let from = std::mem::replace(scanned, self.held.len()).max(start);
            nesting.find_end(&self.held[from..]).map(|length| from + length)
        } else {
            (!json.is_empty()).then_some(marker_end)
        };
        let end = end.or(is_end.then_some(self.held.len()))?;

        // Without a marker, only a name that comes first tells a call from an answer in time to enforce its schema.
        let is_announced = !self.held[..marker_end].trim().is_empty()
            || json.split(['{', '}']).nth(1).is_some_and(|head| head.contains("\"name\""));
        let calls = offered.convention.read(&self.held[marker_end..end]).filter(|_| is_announced);
        let Some(calls) = calls.filter(|calls| calls.iter().all(|(name, _)| offered.names.contains(name))) else {
            self.emit(end, Part::Content);
            return Some(self.text_state());
        };
        for (name, arguments) in calls {
            if offered.parallel || !self.has_called {
                self.parts.extend([Part::Call(name), Part::Arguments(arguments)]);
            }
            self.has_called = true;
        }
        self.take(end);
        Some(State::AfterCall)
    }

    /// Emits the text before `marker`, less the whitespace in front of it. Returns `Some` if the marker is there.
    fn emit_until(&mut self, marker: &str, part: fn(String) -> Part, is_end: bool) -> Option<()> {
        let found = self.held.find(marker);
        let unsettled = (1..marker.len()).rev().find(|&length| self.held.ends_with(&marker[..length])).unwrap_or(0);
        let end = match found {
            None if is_end => self.held.len(),
            _ => self.held[..found.unwrap_or(self.held.len() - unsettled)].trim_end().len(),
        };
        self.emit(end, part);
        found.map(drop)
    }

    /// Whether `marker` comes next, after any whitespace; `None` if it is too early to say.
    fn is_next(&self, marker: &str, is_end: bool) -> Option<bool> {
        let rest = self.held.trim_start();
        let is_there = rest.starts_with(marker);
        (is_there || is_end || !marker.starts_with(rest)).then_some(is_there)
    }

    /// Drops `marker` and the whitespace around it if it comes next.
    fn skip(&mut self, marker: &str, is_end: bool) -> Option<bool> {
        let is_there = self.is_next(marker, is_end)?;
        if is_there {
            self.take(self.leading_space() + marker.len());
            self.trims = true;
        }
        Some(is_there)
    }

    fn leading_space(&self) -> usize {
        self.held.len() - self.held.trim_start().len()
    }

    fn take(&mut self, bytes: usize) -> String {
        self.held.drain(..bytes).collect()
    }

    fn emit(&mut self, bytes: usize, part: fn(String) -> Part) {
        if bytes > 0 {
            let text = self.take(bytes);
            self.parts.push(part(text));
        }
    }
}

#[cfg(test)]
mod tests;
