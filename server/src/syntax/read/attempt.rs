//! Text that may be a call. It is reported as one, or given back as content.

use std::sync::Arc;

use super::{Marks, Output, Part, Unit};
use crate::syntax::{Offer, Unmarked};

/// What a unit did to the thing that is being read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::syntax) enum Step {
    More,
    Done,
    /// It had ended before this unit.
    Past,
    Bad,
}

/// Reads one family's calls, from just after their marker.
pub(in crate::syntax) trait CallReader: Send {
    fn marks(&self) -> Marks;
    fn read(&mut self, unit: Unit, found: &mut Found) -> Step;
    /// At the end of the reply: whether what was read is plainly whole.
    fn finish(&mut self, is_cut: bool, found: &mut Found) -> bool;
}

enum Event {
    Name(String),
    Arguments(String),
    End,
}

/// What a [`CallReader`] has made out, and has not been reported.
pub(in crate::syntax) struct Found {
    offers: Arc<[Offer]>,
    /// Whether no grammar can have seen this call begin.
    is_unchecked: bool,
    latest: usize,
    events: Vec<Event>,
}

impl Found {
    /// Starts a call, if `name` was offered.
    pub fn name(&mut self, name: &str) -> bool {
        let find = |name: &str| self.offers.iter().position(|offer| offer.name == name);
        let index = find(name).or_else(|| find(name.strip_prefix("functions.")?));
        let Some(index) = index.filter(|&index| !(self.is_unchecked && self.offers[index].is_strict)) else {
            return false;
        };
        self.latest = index;
        self.events.push(Event::Name(self.offers[index].name.clone()));
        true
    }

    /// The function of the latest call.
    pub fn offer(&self) -> &Offer {
        &self.offers[self.latest]
    }

    /// Where more of its arguments go.
    pub fn arguments(&mut self) -> &mut String {
        if !matches!(self.events.last(), Some(Event::Arguments(_))) {
            self.events.push(Event::Arguments(String::new()));
        }
        let Some(Event::Arguments(text)) = self.events.last_mut() else { unreachable!("it was just added") };
        text
    }

    /// Its arguments are complete.
    pub fn end(&mut self) {
        self.events.push(Event::End);
    }
}

pub(in crate::syntax) enum Outcome {
    Open,
    Called {
        is_read: bool,
    },
    /// The unit was not read.
    Failed,
}

pub(in crate::syntax) struct Attempt {
    reader: Box<dyn CallReader>,
    found: Found,
    /// The text that is content if this proves to be no call.
    raw: String,
    read_bytes: usize,
    is_eager: bool,
    /// Whether a call has been reported and its arguments have not ended.
    is_in_call: bool,
    /// Whether the latest call is left out, because only one is wanted.
    is_muted: bool,
    has_reported: bool,
}

impl Attempt {
    pub fn marked(reader: Box<dyn CallReader>, raw: String, out: &Output) -> Self {
        let offers = out.calls.as_ref().map(|calls| calls.offers.clone()).unwrap_or_default();
        let found = Found { offers, is_unchecked: false, latest: 0, events: Vec::new() };
        let is_eager = out.calls.as_ref().is_some_and(|calls| calls.is_eager);
        let (is_in_call, is_muted, has_reported) = Default::default();
        Self { reader, found, read_bytes: raw.len(), raw, is_eager, is_in_call, is_muted, has_reported }
    }

    /// A call that lacks the family's marker. Grammars know only those that come [`Unmarked::First`].
    pub fn unmarked(reader: Box<dyn CallReader>, raw: String, place: Unmarked, out: &Output) -> Self {
        let mut attempt = Self::marked(reader, raw, out);
        attempt.found.is_unchecked = place != Unmarked::First;
        attempt.is_eager &= place != Unmarked::Alone;
        attempt
    }

    /// A call whose name has been read, if that was offered.
    pub fn of(name: &str, reader: Box<dyn CallReader>, out: &mut Output) -> Option<Self> {
        let mut attempt = Self::marked(reader, String::new(), out);
        attempt.found.name(name).then_some(())?;
        if attempt.is_eager {
            attempt.report(out);
        }
        Some(attempt)
    }

    pub fn marks(&self) -> Marks {
        self.reader.marks()
    }

    /// The text, and what the reader has made of it.
    pub fn held_bytes(&self) -> usize {
        2 * self.read_bytes
    }

    pub fn read(&mut self, unit: Unit, out: &mut Output) -> Outcome {
        let step = self.reader.read(unit, &mut self.found);
        if step == Step::Bad {
            self.give_up(out);
            return Outcome::Failed;
        }
        unit.add_to(&mut self.raw);
        self.read_bytes += unit.text(&mut [0; 4]).len();
        if step != Step::More || self.is_eager {
            self.report(out);
        }
        if step == Step::More { Outcome::Open } else { Outcome::Called { is_read: step == Step::Done } }
    }

    pub fn finish(&mut self, is_cut: bool, out: &mut Output) {
        if self.reader.finish(is_cut, &mut self.found) {
            return self.report(out);
        }
        if self.is_in_call {
            self.report(out);
        }
        // What a limit cuts after a call's name is the rest of its frame.
        if !(is_cut && self.has_reported) {
            self.give_up(out);
        }
    }

    fn give_up(&mut self, out: &mut Output) {
        if !out.calls.as_ref().is_some_and(|calls| calls.is_forced) {
            out.say(Part::Content, &self.raw);
        }
    }

    fn report(&mut self, out: &mut Output) {
        for event in self.found.events.drain(..) {
            match event {
                Event::Arguments(text) if text.is_empty() => continue,
                Event::Name(name) => {
                    self.is_muted = out.call_count > 0 && out.calls.as_ref().is_some_and(|calls| !calls.parallel);
                    (self.is_in_call, self.has_reported) = (true, true);
                    if !self.is_muted {
                        (out.call_count, out.open_calls) = (out.call_count + 1, out.open_calls + 1);
                        out.parts.push(Part::Call(name));
                    }
                }
                Event::Arguments(_) if self.is_muted => {}
                Event::Arguments(text) => Part::Arguments(text).append_to(&mut out.parts),
                Event::End => {
                    out.open_calls -= usize::from(!self.is_muted);
                    self.is_in_call = false;
                }
            }
            self.raw.clear();
        }
    }
}
