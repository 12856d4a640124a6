//! Calls that are JSON objects with a name and arguments: one, or a list of them, and perhaps in a code fence.

use std::mem::take;

use super::attempt::{CallReader, Found, Step};
use super::json::{Json, Object};
use super::{Marks, Unit};

const FENCE: &str = "```";

enum State {
    /// Before a call, or between two.
    Outside,
    /// In the name of a fence's language.
    Language,
    /// In a call, before a key or its end.
    Between,
    Key(Json),
    Name(Json),
    Arguments(Object),
    Other(Json),
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Marked,
    /// Without a marker, only a name that comes first tells a call from an answer in time to enforce its schema.
    First,
    /// It is a call only if nothing else follows.
    Alone,
}

pub(in crate::syntax) struct Envelope {
    place: Place,
    /// What ends the calls, even if a bracket around them is missing.
    closers: &'static [&'static str],
    state: State,
    in_list: bool,
    in_fence: bool,
    has_called: bool,
    has_name: bool,
    has_arguments: bool,
    /// The key or the value that is being read.
    text: String,
    /// Arguments that came before the name.
    early: String,
}

impl Envelope {
    pub fn marked(closers: &'static [&'static str]) -> Self {
        let (in_list, in_fence, has_called, has_name, has_arguments, text, early) = Default::default();
        let (place, state) = (Place::Marked, State::Outside);
        Self { place, closers, state, in_list, in_fence, has_called, has_name, has_arguments, text, early }
    }

    /// After a marker that includes the list's bracket.
    pub fn in_list() -> Self {
        Self { in_list: true, ..Self::marked(&[]) }
    }

    pub(super) fn first() -> Self {
        Self { place: Place::First, ..Self::marked(&[]) }
    }

    pub(super) fn alone() -> Self {
        Self { place: Place::Alone, ..Self::marked(&[]) }
    }

    fn is_whole(&self) -> bool {
        match self.state {
            State::Outside => self.has_called,
            State::Between => self.has_name && self.has_arguments,
            _ => false,
        }
    }

    /// After the end of a call, a list or a fence.
    fn closed(&self) -> Step {
        if self.in_list || self.in_fence || self.place == Place::Alone { Step::More } else { Step::Done }
    }

    fn outside(&mut self, unit: Unit) -> Step {
        match unit {
            Unit::Mark(FENCE) | Unit::Char('`') if self.in_list => return Step::Bad,
            Unit::Mark(FENCE) if !self.in_fence => (self.in_fence, self.state) = (true, State::Language),
            Unit::Mark(FENCE) if self.has_called => {
                self.in_fence = false;
                return self.closed();
            }
            Unit::Char('[') if !self.in_list && !self.has_called => self.in_list = true,
            Unit::Char(']') if self.in_list && self.has_called => {
                self.in_list = false;
                return self.closed();
            }
            Unit::Char(',') if self.has_called => {}
            Unit::Char('{') => (self.has_name, self.has_arguments, self.state) = (false, false, State::Between),
            _ => return Step::Bad,
        }
        Step::More
    }

    fn end_call(&mut self, found: &mut Found) -> Step {
        if !self.has_name || !self.has_arguments && self.place == Place::Alone {
            return Step::Bad;
        }
        if !self.has_arguments {
            found.arguments().push_str("{}");
            found.end();
        }
        (self.has_called, self.state) = (true, State::Outside);
        self.closed()
    }

    /// What follows the key or the value that has just been read.
    fn after_token(&mut self, found: &mut Found) -> Option<State> {
        let text = take(&mut self.text);
        let string = || serde_json::from_str::<String>(&text).ok();
        match self.state {
            State::Key(_) => {
                return match &string()?[..] {
                    "name" => (!self.has_name).then(|| State::Name(Json::default())),
                    "arguments" | "parameters" | "args" => {
                        let is_in_time = self.has_name || self.place != Place::First;
                        (!self.has_arguments && is_in_time).then(|| State::Arguments(Object::new(&[])))
                    }
                    _ => Some(State::Other(Json::default())),
                };
            }
            State::Name(_) => self.has_name = found.name(&string()?).then_some(true)?,
            State::Arguments(_) => self.has_arguments = true,
            _ if self.place == Place::First && !self.has_name && text.contains('{') => return None,
            _ => return Some(State::Between),
        }
        if self.has_name && self.has_arguments {
            found.arguments().push_str(&take(&mut self.early));
            found.end();
        }
        Some(State::Between)
    }
}

impl CallReader for Envelope {
    fn marks(&self) -> Marks {
        match self.state {
            State::Outside => [self.closers, &[FENCE]],
            State::Between => [self.closers, &[]],
            _ => [&[], &[]],
        }
    }

    fn read(&mut self, unit: Unit, found: &mut Found) -> Step {
        let step = match (&mut self.state, unit) {
            (State::Outside | State::Between, _) if unit.is_space() => return Step::More,
            (State::Outside | State::Between, Unit::Mark(mark)) if self.closers.contains(&mark) => {
                return if self.is_whole() { Step::Past } else { Step::Bad };
            }
            (State::Outside, _) => return self.outside(unit),
            (State::Language, Unit::Char('a'..='z' | 'A'..='Z' | '_')) | (State::Between, Unit::Char(',')) => {
                return Step::More;
            }
            (State::Between, Unit::Char('}')) => return self.end_call(found),
            // A grammar would not have seen a call begin here.
            (State::Between, _) if self.place == Place::First && !self.has_name && unit != Unit::Char('"') => Step::Bad,
            (State::Language | State::Between, _) => {
                self.state =
                    if matches!(self.state, State::Language) { State::Outside } else { State::Key(Json::key()) };
                return self.read(unit, found);
            }
            (State::Key(json) | State::Name(json) | State::Other(json), _) => json.read(unit, &mut self.text),
            (State::Arguments(object), _) if self.has_name => object.read(unit, found.arguments()),
            (State::Arguments(object), _) => object.read(unit, &mut self.early),
        };
        if matches!(step, Step::More | Step::Bad) {
            return step;
        }
        let Some(state) = self.after_token(found) else { return Step::Bad };
        self.state = state;
        if step == Step::Past { self.read(unit, found) } else { Step::More }
    }

    fn finish(&mut self, is_cut: bool, found: &mut Found) -> bool {
        if let (State::Arguments(object), true) = (&self.state, self.has_name) {
            found.arguments().push_str(&object.rest());
        }
        !is_cut && self.is_whole()
    }
}
