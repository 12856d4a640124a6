//! A reply that is any reasoning, and then text with calls in it.

use std::slice;

use super::{Attempt, Envelope, Frame, Marks, Outcome, Output, Part, Start, Unit};
use crate::syntax::{Convention, Syntax, Thinking, Unmarked};

enum State {
    /// Only whitespace so far.
    Fresh,
    /// Just after the opening of the reasoning.
    Label,
    Thinking,
    /// Where a call may need no marker.
    Opening,
    Text,
    /// In text that runs to the end.
    Verbatim,
    Call(Attempt),
    AfterCall,
}

pub(super) struct Plain {
    calls: &'static Convention,
    thinking: &'static Thinking,
    state: State,
    /// Whitespace that is dropped if a mark comes next.
    space: String,
    /// Whether whitespace is dropped here, because it only follows a mark.
    trims: bool,
}

impl Plain {
    pub fn new(syntax: &Syntax, start: Start) -> Self {
        let state = match start {
            Start::Fresh => State::Fresh,
            Start::Thinking => State::Thinking,
            Start::Answer | Start::Verbatim => State::Opening,
        };
        let trims = start == Start::Thinking;
        Self { calls: syntax.calls, thinking: syntax.thinking, state, space: String::new(), trims }
    }

    /// Goes on after a mark, which takes the whitespace around it along.
    fn pass_mark(&mut self, state: State) {
        self.space.clear();
        (self.state, self.trims) = (state, true);
    }

    fn say(&mut self, kind: fn(String) -> Part, unit: Unit, out: &mut Output) {
        unit.add_to(&mut self.space);
        out.say(kind, &self.space);
        self.space.clear();
        self.trims = false;
    }

    fn text_state(out: &Output) -> State {
        if out.calls.as_ref().is_some_and(|calls| calls.may_follow_text) { State::Text } else { State::Verbatim }
    }

    /// The attempt at a call that starts with `unit` and no marker, if one may.
    fn unmarked(&mut self, unit: Unit, out: &Output) -> Option<Attempt> {
        let is_free = out.calls.as_ref()?.may_follow_text;
        let reader = match (self.calls.unmarked, unit) {
            (Unmarked::First, Unit::Char('{')) if is_free || out.call_count > 0 => Envelope::first(),
            (Unmarked::Alone, Unit::Char('{' | '[' | '`')) if is_free && out.call_count == 0 => Envelope::alone(),
            _ => return None,
        };
        Some(Attempt::unmarked(Box::new(reader), std::mem::take(&mut self.space), self.calls.unmarked, out))
    }
}

impl Frame for Plain {
    fn marks(&self) -> Marks {
        let Thinking { opening, label, closing, .. } = self.thinking;
        let marks = match &self.state {
            State::Fresh => slice::from_ref(opening),
            State::Label => slice::from_ref(label),
            State::Thinking => slice::from_ref(closing),
            State::Opening | State::Text => self.calls.openers,
            State::Verbatim => &[],
            State::Call(attempt) => return attempt.marks(),
            State::AfterCall => self.calls.after_call,
        };
        [marks, &[]]
    }

    fn read(&mut self, unit: Unit, out: &mut Output) -> bool {
        let is = |mark| unit == Unit::Mark(mark);
        let next = match (&mut self.state, unit) {
            (State::Call(attempt), _) => match attempt.read(unit, out) {
                Outcome::Open => return true,
                Outcome::Called { is_read } => {
                    self.pass_mark(State::AfterCall);
                    return is_read;
                }
                Outcome::Failed => {
                    self.trims = false;
                    Self::text_state(out)
                }
            },
            _ if self.trims && unit.is_space() => return true,
            (State::Opening, _) if out.calls.is_none() => State::Verbatim,
            (State::Fresh | State::Thinking | State::Opening | State::Text, _) if unit.is_space() => {
                unit.add_to(&mut self.space);
                return true;
            }
            (State::Fresh, _) if is(self.thinking.opening) => {
                self.pass_mark(State::Label);
                return true;
            }
            (State::Fresh, _) if out.calls.is_none() => State::Verbatim,
            (State::Fresh, _) => State::Opening,
            (State::Label, _) => {
                self.state = State::Thinking;
                return is(self.thinking.label);
            }
            (State::Thinking, _) if is(self.thinking.closing) => {
                self.pass_mark(if out.calls.is_some() { State::Opening } else { State::Verbatim });
                return true;
            }
            (State::Thinking | State::Verbatim, Unit::Mark(_)) => return true,
            (State::Thinking, _) => {
                self.say(Part::Reasoning, unit, out);
                return true;
            }
            (State::Opening | State::Text, Unit::Mark(mark)) if self.calls.openers.contains(&mark) => {
                let (reader, raw) = ((self.calls.reader)(mark), std::mem::take(&mut self.space) + mark);
                self.state = State::Call(match mark == self.calls.marker {
                    true => Attempt::marked(reader, raw, out),
                    false => Attempt::unmarked(reader, raw, Unmarked::Never, out),
                });
                return true;
            }
            (State::Opening, _) => self.unmarked(unit, out).map_or_else(|| Self::text_state(out), State::Call),
            (State::Text, Unit::Mark(mark)) if !self.calls.tokens.contains(&mark) => return true,
            (State::Text | State::Verbatim, _) => {
                self.say(Part::Content, unit, out);
                return true;
            }
            (State::AfterCall, Unit::Mark(mark)) if self.calls.after_call.contains(&mark) => {
                self.pass_mark(if mark == self.calls.after_call[0] { State::Opening } else { State::AfterCall });
                return true;
            }
            (State::AfterCall, _) => State::Opening,
        };
        self.state = next;
        false
    }

    fn finish(&mut self, is_cut: bool, out: &mut Output) {
        match &mut self.state {
            State::Call(attempt) => attempt.finish(is_cut, out),
            State::Thinking => out.say(Part::Reasoning, &self.space),
            _ => out.say(Part::Content, &self.space),
        }
        // The start of a call that a grammar forced is nothing that the model said.
        if out.calls.as_ref().is_some_and(|calls| calls.is_forced) {
            out.parts.retain(|part| !matches!(part, Part::Content(_)));
        }
    }

    fn is_thinking(&self) -> bool {
        matches!(self.state, State::Label | State::Thinking)
    }

    fn drops_cut_marks(&self) -> bool {
        matches!(self.state, State::AfterCall | State::Label)
    }

    fn held_bytes(&self) -> usize {
        self.space.len() + if let State::Call(attempt) = &self.state { attempt.held_bytes() } else { 0 }
    }

    fn is_plain(&self, out: &Output) -> bool {
        match self.state {
            State::Fresh | State::Opening => out.calls.is_none(),
            State::Verbatim => !self.trims,
            _ => false,
        }
    }
}
