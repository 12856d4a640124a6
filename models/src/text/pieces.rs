//! Tokenizing a long text a piece at a time.
//!
//! The library takes some hundred times a text's size in memory, and cannot be stopped. So the text is cut at the ends
//! of words, where a trial shows that no token spans the cut. Each piece is tokenized behind the end of the one before,
//! whose tokens are then dropped: what a tokenizer does at the start of a text, such as adding a space, happens once.

use super::Tokenizer;
use super::guard::Prompt;
use crate::{Error, Result};

const PIECE_BYTES: usize = 32 << 10;
const MAX_PIECE_BYTES: usize = 512 << 10;
/// What a trial reads on each side of a cut. Far more than a token has.
const CONTEXT_BYTES: usize = 512;
/// So few cuts are tried in each stretch of this size that trials cost less than the text.
const STRETCH_BYTES: usize = 8 << 10;
const TRIALS_A_STRETCH: usize = 4;

/// The ids of a text, in pieces that join to those of the whole. Dropping it saves the work on the rest.
///
/// A run of about 512 KiB in which no word ends is an error, after which there are no more pieces.
pub struct Pieces<'a> {
    tokenizer: &'a Tokenizer,
    prompt: Prompt,
    /// The ids that go before the text, and after it.
    added: [Vec<u32>; 2],
    state: State,
}

enum State {
    At(usize),
    /// The latest piece ended where the text cannot be cut. It only showed whether the text is too long anyway.
    Stuck,
    Over,
}

impl<'a> Pieces<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, prompt: Prompt, added: [Vec<u32>; 2]) -> Self {
        Self { tokenizer, prompt, added, state: State::At(0) }
    }

    /// The whole text, to look at. Its ids cannot be made from it.
    pub fn text(&self) -> &str {
        &self.prompt.text
    }

    /// Keeps only the first `bytes` of the text. Panics if a piece has been taken, or inside a character.
    pub fn truncate(&mut self, bytes: usize) {
        assert!(matches!(self.state, State::At(0)), "a text is cut before it is tokenized");
        self.prompt.text.truncate(bytes);
    }

    /// Whether there is no piece left.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Over)
    }

    fn piece(&mut self, start: usize) -> Result<Vec<u32>> {
        let text = self.text();
        let limit = text.floor_char_boundary(start + MAX_PIECE_BYTES);
        let (end, next) = match self.cut_between(start + PIECE_BYTES, limit)? {
            Some(cut) => (cut, State::At(cut)),
            None if limit == text.len() => (limit, State::Over),
            None => (limit, State::Stuck),
        };
        let ids = self.ids_between(start, end)?.ok_or_else(no_cut)?;
        self.state = next;
        let [before, after] = &self.added;
        let (before, after) = (before.iter().filter(|_| start == 0), after.iter().filter(|_| self.is_over()));
        Ok(before.chain(&ids).chain(after).copied().collect())
    }

    /// The first cut that passes its trial.
    fn cut_between(&self, from: usize, to: usize) -> Result<Option<usize>> {
        let text = self.text();
        for stretch in (from..to).step_by(STRETCH_BYTES) {
            let [start, end] = [stretch, to.min(stretch + STRETCH_BYTES)].map(|at| text.floor_char_boundary(at));
            let pairs = text[start..end].chars().zip(text[start..end].char_indices().skip(1));
            let cuts = pairs.filter(|&(left, (_, right))| ends_word(left, right)).map(|(_, (at, _))| start + at);
            for cut in cuts.take(TRIALS_A_STRETCH) {
                if self.ids_between(cut, text.floor_char_boundary(cut + CONTEXT_BYTES))?.is_some() {
                    return Ok(Some(cut));
                }
            }
        }
        Ok(None)
    }

    /// `None` if that part of the text changes the tokens before it.
    fn ids_between(&self, start: usize, end: usize) -> Result<Option<Vec<u32>>> {
        let Prompt { text, guard } = &self.prompt;
        let context = text.floor_char_boundary(start.saturating_sub(CONTEXT_BYTES));
        let encode = |end| self.tokenizer.encode_prompt(&text[context..end], *guard);
        let before = if start == 0 { Vec::new() } else { encode(start)? };
        Ok(encode(end)?.strip_prefix(&before[..]).map(<[u32]>::to_vec))
    }
}

impl Iterator for Pieces<'_> {
    type Item = Result<Vec<u32>>;

    fn next(&mut self) -> Option<Self::Item> {
        match std::mem::replace(&mut self.state, State::Over) {
            State::At(start) => Some(self.piece(start)),
            State::Stuck => Some(Err(no_cut())),
            State::Over => None,
        }
    }
}

fn ends_word(left: char, right: char) -> bool {
    left.is_alphanumeric() && !right.is_alphanumeric() || !left.is_whitespace() && right.is_whitespace()
}

fn no_cut() -> Error {
    Error::Prompt(format!(
        "the text has a run of about {} KiB in which no word ends; break it up",
        MAX_PIECE_BYTES >> 10
    ))
}
