//! Calls at the end of reasoning that the model never closed, as Qwen3.5 writes them now and then.
//!
//! Reasoning may speak of calls too, so this is settled only when the model ends the reply.

use std::sync::Arc;

use super::{Calls, Expect, Parser, Part, Start};
use crate::syntax::Syntax;

/// Reasoning that is still open.
#[derive(Default)]
pub(super) struct Unclosed {
    text: String,
    /// Each special token of the syntax, and how much of the text lies before it.
    specials: Vec<(u32, usize)>,
}

impl Unclosed {
    pub fn push(&mut self, text: &str, special: Option<u32>) {
        self.text += text;
        self.specials.extend(special.map(|id| (id, self.text.len())));
    }

    pub fn held_bytes(&self) -> usize {
        self.text.len() + size_of_val(&self.specials[..])
    }

    /// The whole calls that it ends with. No grammar has shaped them, so none may be of a strict function.
    pub fn last_calls(&self, syntax: Arc<Syntax>, calls: &Calls, are_specials_spelled: bool) -> Vec<Part> {
        let expect = Expect {
            start: Start::Answer,
            calls: Some(Calls { is_eager: false, ..calls.clone() }),
            opening: String::new(),
        };
        let (mut parser, mut parts, mut start) = (Parser::new(syntax, expect, are_specials_spelled), Vec::new(), 0);
        for &(id, end) in &self.specials {
            parts.extend(parser.push(id, self.text[std::mem::replace(&mut start, end)..end].to_owned()));
        }
        parts.extend(parser.finish(&self.text[start..], false));
        let is_text = |part: &Part| matches!(part, Part::Content(text) if !text.trim().is_empty());
        parts.drain(..parts.iter().rposition(is_text).map_or(0, |last| last + 1));
        parts.retain(|part| !matches!(part, Part::Content(_)));
        let is_called = |name: &String| parts.contains(&Part::Call(name.clone()));
        if calls.offers.iter().any(|offer| offer.is_strict && is_called(&offer.name)) { Vec::new() } else { parts }
    }
}
