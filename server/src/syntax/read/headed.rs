//! Calls whose name stands before the object of their arguments.

use super::attempt::{CallReader, Found, Step};
use super::json::Object;
use super::{Marks, Unit};
use crate::syntax::is_name_char;

pub(in crate::syntax) struct Head {
    /// What comes before the name.
    pub prefix: &'static str,
    /// What may come between the name and the arguments. The first comes last, and a word may follow the others.
    pub marks: &'static [&'static str],
    /// The marks that quote a string which has no escapes.
    pub quote: &'static [&'static str],
}

enum State {
    Name(String),
    Between,
    Arguments(Object),
}

pub(in crate::syntax) struct Headed {
    head: &'static Head,
    state: State,
}

impl Headed {
    pub fn new(head: &'static Head) -> Self {
        Self { head, state: State::Name(String::new()) }
    }

    /// For a call whose name has been read.
    pub fn named(head: &'static Head) -> Self {
        Self { head, state: State::Arguments(Object::new(head.quote)) }
    }
}

impl CallReader for Headed {
    fn marks(&self) -> Marks {
        [if matches!(self.state, State::Arguments(_)) { self.head.quote } else { self.head.marks }, &[]]
    }

    fn read(&mut self, unit: Unit, found: &mut Found) -> Step {
        let Head { prefix, marks, quote } = self.head;
        match (&mut self.state, unit) {
            (State::Name(name), _) if name.is_empty() && unit.is_space() => {}
            (State::Name(name), Unit::Char(char)) if is_name_char(char) => name.push(char),
            (State::Name(name), _) => {
                let is_head_over = unit.is_space() || matches!(unit, Unit::Char('{') | Unit::Mark(_));
                if !is_head_over || !found.name(name.strip_prefix(prefix).unwrap_or(name)) {
                    return Step::Bad;
                }
                self.state = State::Between;
                return self.read(unit, found);
            }
            (State::Between, Unit::Char('{')) => {
                self.state = State::Arguments(Object::new(quote));
                return self.read(unit, found);
            }
            (State::Between, Unit::Mark(mark)) if marks.first() == Some(&mark) => {
                self.state = State::Arguments(Object::new(quote));
            }
            (State::Between, Unit::Mark(mark)) if marks.contains(&mark) => {}
            (State::Between, Unit::Char(char)) if char.is_whitespace() || is_name_char(char) && !marks.is_empty() => {}
            (State::Between, _) => return Step::Bad,
            (State::Arguments(object), _) => {
                let step = object.read(unit, found.arguments());
                if matches!(step, Step::Done | Step::Past) {
                    found.end();
                }
                return step;
            }
        }
        Step::More
    }

    fn finish(&mut self, is_cut: bool, found: &mut Found) -> bool {
        let State::Arguments(object) = &self.state else { return false };
        let is_whole = !is_cut && !object.has_begun();
        found.arguments().push_str(&if is_whole { "{}".into() } else { object.rest() });
        if is_whole {
            found.end();
        }
        is_whole
    }
}
