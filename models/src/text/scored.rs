//! SentencePiece's merging by scores, as llama.cpp does it.
//!
//! A list of merges cannot stand for it: among equal scores the leftmost pair goes first, and many files have whole
//! classes of tokens with one score.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tokenizers::{Model, ModelWrapper, Token};

/// For each token, a number that orders as its score does.
pub(super) struct Scores(Vec<i64>);

impl Scores {
    pub fn new(scores: &[f64]) -> Self {
        let ordered = |score: &f64| (score.abs().to_bits() as i64) * if *score < 0.0 { -1 } else { 1 };
        Self(scores.iter().map(ordered).collect())
    }

    /// What no token of `vocabulary` spells goes by its bytes.
    pub fn tokenize(&self, vocabulary: &ModelWrapper, text: &str) -> Vec<Token> {
        // At each byte where a piece starts: where it ends, and where the one before it starts.
        let mut pieces: Vec<Option<(usize, Option<usize>)>> = vec![None; text.len() + 1];
        let mut pairs = BinaryHeap::new();
        let pair = |start: usize, end: usize| {
            Some((self.0.get(vocabulary.token_to_id(&text[start..end])? as usize)?, Reverse(start), end))
        };
        let mut before = None;
        for (start, c) in text.char_indices() {
            pieces[start] = Some((start + c.len_utf8(), before));
            pairs.extend(before.and_then(|before| pair(before, start + c.len_utf8())));
            before = Some(start);
        }
        while let Some((_, Reverse(start), end)) = pairs.pop() {
            let Some((middle, before)) = pieces[start] else { continue };
            if pieces[middle].take_if(|right| right.0 == end).is_none() {
                continue;
            }
            pieces[start] = Some((end, before));
            pairs.extend(before.and_then(|before| pair(before, end)));
            if let Some((next_end, next_before)) = &mut pieces[end] {
                *next_before = Some(start);
                pairs.extend(pair(start, *next_end));
            }
        }
        let mut ids = Vec::new();
        for piece in pieces.iter().enumerate().filter_map(|(start, piece)| Some(&text[start..piece.as_ref()?.0])) {
            match vocabulary.token_to_id(piece) {
                Some(id) => ids.push(id),
                None => ids.extend(piece.bytes().filter_map(|byte| vocabulary.token_to_id(&format!("<0x{byte:02X}>")))),
            }
        }
        ids.into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect()
    }
}
