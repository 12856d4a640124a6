//! Calls whose keys and values stand between tags. A value has no quotes, so its type comes from the schema.

use std::collections::HashSet;
use std::mem::{replace, take};

use serde_json::Value;

use super::attempt::{CallReader, Found, Step};
use super::json::{Json, Object, escape};
use super::{Envelope, Marks, Unit};
use crate::syntax::offer::Types;
use crate::syntax::{Tags, is_name_char};

enum State {
    Start,
    Name,
    /// Before the first key.
    Named,
    Key,
    BeforeValue,
    Value,
    /// After what ends the value if another key or the call's end comes next, and is more of it otherwise.
    Closed,
    /// The same after a call's end in a value that was not closed.
    Ended,
    /// The same in a key.
    NextKey,
    /// The arguments are JSON after all.
    Object(Object),
    /// All of the call is.
    Envelope(Envelope),
}

pub(in crate::syntax) struct Tagged {
    tags: &'static Tags,
    state: State,
    /// The name or the key that is being read.
    word: String,
    keys: HashSet<String>,
    types: Types,
    /// The value so far, unless it can only be a string and so has been passed on.
    value: String,
    is_value_new: bool,
    /// Text that may be the end of the value.
    held: String,
}

impl Tagged {
    /// Unless `has_marker`, the function's tag has been read.
    pub fn new(tags: &'static Tags, has_marker: bool) -> Self {
        let (word, keys, value, is_value_new, held) = Default::default();
        let state = if has_marker { State::Start } else { State::Name };
        Self { tags, state, word, keys, types: Types::STRING, value, is_value_new, held }
    }

    fn begin_value(&mut self, found: &mut Found) {
        let key = take(&mut self.word).trim().trim_matches('"').to_owned();
        self.types = found.offer().types(&key);
        let before = if self.keys.is_empty() { "{" } else { ", " };
        let quote = if self.types == Types::STRING { "\"" } else { "" };
        found.arguments().push_str(&format!("{before}{}: {quote}", Value::from(&*key)));
        self.keys.insert(key);
        self.is_value_new = true;
        self.state = if self.tags.value.is_empty() { State::Value } else { State::BeforeValue };
    }

    /// The held text was part of the value.
    fn release(&mut self, found: &mut Found) {
        let text = take(&mut self.held);
        if self.types == Types::STRING {
            escape(&text, found.arguments())
        } else {
            self.value += &text
        }
        self.state = State::Value;
    }

    fn end_value(&mut self, found: &mut Found) {
        self.held.clear();
        let text = take(&mut self.value);
        let json = match self.types {
            Types::STRING => "\"".to_owned(),
            types => {
                Json::mend(&text).filter(|json| types.takes(json)).unwrap_or_else(|| Value::from(text).to_string())
            }
        };
        found.arguments().push_str(&json);
    }

    fn end_call(&mut self, found: &mut Found) -> Step {
        if self.keys.is_empty() {
            found.arguments().push('{');
        } else {
            self.end_value(found);
        }
        found.arguments().push('}');
        found.end();
        Step::Done
    }

    fn read_value(&mut self, unit: Unit, found: &mut Found) {
        let Tags { key, value_end, end, pad, .. } = *self.tags;
        let is_pad = !pad.is_empty() && unit.text(&mut [0; 4]) == pad;
        let is_new = replace(&mut self.is_value_new, false);
        // A model may forget to close a value, but then the next tag still starts a line.
        let may_slip = !pad.is_empty() && (is_new || self.held == pad) && !found.offer().is_enforced;
        match unit {
            _ if is_pad && is_new => return,
            _ if is_pad => self.release(found),
            Unit::Mark(mark) if mark == value_end => self.state = State::Closed,
            Unit::Mark(mark) if mark == key && may_slip => self.state = State::NextKey,
            Unit::Mark(mark) if mark == end && may_slip => self.state = State::Ended,
            _ => {
                unit.add_to(&mut self.held);
                return self.release(found);
            }
        }
        unit.add_to(&mut self.held);
    }
}

impl CallReader for Tagged {
    fn marks(&self) -> Marks {
        match &self.state {
            State::Envelope(envelope) => envelope.marks(),
            State::Object(_) => [&[], &[]],
            _ => [self.tags.all, &[]],
        }
    }

    fn read(&mut self, unit: Unit, found: &mut Found) -> Step {
        let Tags { function, key, key_end, value, end, .. } = *self.tags;
        let is = |mark| unit == Unit::Mark(mark);
        let next = match (&mut self.state, unit) {
            (State::Envelope(envelope), _) => return envelope.read(unit, found),
            (State::Object(object), _) => {
                let step = object.read(unit, found.arguments());
                if step == Step::Done {
                    found.end();
                }
                return step;
            }
            (State::Start | State::Named | State::BeforeValue, _) if unit.is_space() => return Step::More,
            (State::Start, Unit::Char('{' | '[' | '`')) => {
                State::Envelope(Envelope::marked(std::slice::from_ref(&self.tags.outer_end)))
            }
            (State::Start, _) if function.is_empty() => State::Name,
            (State::Start, _) if is(function) => {
                self.state = State::Name;
                return Step::More;
            }
            (State::Name, Unit::Char('"')) => return Step::More,
            (State::Name, Unit::Char(char)) if is_name_char(char) => {
                self.word.push(char);
                return Step::More;
            }
            (State::Name, Unit::Mark(_) | Unit::Char('{' | ' ' | '\n')) if found.name(&take(&mut self.word)) => {
                State::Named
            }
            (State::Named, _) if is(key_end) => return Step::More,
            (State::Named, Unit::Char('{')) => State::Object(Object::new(&[])),
            (State::Named | State::Closed, _) if is(key) => {
                if !self.keys.is_empty() {
                    self.end_value(found);
                }
                self.state = State::Key;
                return Step::More;
            }
            (State::Named | State::Closed, _) if is(end) => return self.end_call(found),
            (State::Named | State::Closed | State::Ended, _) if is(self.tags.outer_end) => return self.end_call(found),
            (State::Key, _) if is(key_end) => {
                self.begin_value(found);
                return Step::More;
            }
            (State::NextKey, _) if is(key_end) && found.offer().has(&self.word) && !self.keys.contains(&self.word) => {
                self.end_value(found);
                State::Key
            }
            (State::Key | State::NextKey, Unit::Char(char)) if char != '\n' => {
                self.held.extend(matches!(self.state, State::NextKey).then_some(char));
                self.word.push(char);
                return Step::More;
            }
            (State::BeforeValue, _) if is(value) => {
                self.state = State::Value;
                return Step::More;
            }
            (State::Value, _) => {
                self.read_value(unit, found);
                return Step::More;
            }
            (State::Closed | State::Ended, _) if unit.is_space() => {
                unit.add_to(&mut self.held);
                return Step::More;
            }
            (State::Closed | State::Ended | State::NextKey, _) => {
                // A last line break may still be the one before the true end.
                let pad = self.tags.pad;
                let kept = if self.held.ends_with(pad) { pad } else { "" };
                self.held.truncate(self.held.len() - kept.len());
                self.release(found);
                self.held += kept;
                self.word.clear();
                State::Value
            }
            _ => return Step::Bad,
        };
        self.state = next;
        self.read(unit, found)
    }

    fn finish(&mut self, is_cut: bool, found: &mut Found) -> bool {
        match &mut self.state {
            State::Envelope(envelope) => envelope.finish(is_cut, found),
            State::Closed | State::Ended if !is_cut => self.end_call(found) == Step::Done,
            _ => false,
        }
    }
}
