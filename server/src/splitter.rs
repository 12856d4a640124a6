//! A reply's reasoning and its answer, for a caller that has no server.

use std::sync::Arc;

use warpline_engine::{Event, FinishReason, Tokenizer};

use crate::syntax::{Expect, Parser, Part, Syntax};

/// More than the opening of any reasoning has.
const TAIL_TOKENS: usize = 32;

/// Tells the reasoning of a chat's reply from its answer, in the syntax of the model's chat template.
pub struct Splitter(Parser);

impl Splitter {
    /// For the reply to `prompt`, with special tokens left out of its text.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Self {
        let syntax = Arc::new(Syntax::find(tokenizer, None, None));
        let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
        let tail: Vec<_> = tail.iter().flat_map(|&id| tokenizer.token_bytes(id)).copied().collect();
        let expect = Expect { start: syntax.start_after(&String::from_utf8_lossy(&tail)), ..Expect::default() };
        Self(Parser::new(syntax, expect, false))
    }

    /// What an event adds to the reasoning, and to the answer.
    pub fn split(&mut self, event: &Event) -> (String, String) {
        let parts = match event {
            Event::Token { id, text, .. } => self.0.push(*id, text.clone()),
            Event::Finished { reason, text, .. } => self.0.finish(text, *reason == FinishReason::Length),
            _ => Vec::new(),
        };
        let (mut reasoning, mut answer) = (String::new(), String::new());
        for part in parts {
            match part {
                Part::Reasoning(text) => reasoning += &text,
                Part::Content(text) | Part::Call(text) | Part::Arguments(text) => answer += &text,
            }
        }
        (reasoning, answer)
    }
}
