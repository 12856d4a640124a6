//! Tokens and their scores as the API spells them.

use std::fmt::Write;

use serde::{Serialize, Serializer};
use warpline_engine::{Scores, Tokenizer};

use crate::json::escaped_bytes;

/// JSON has no infinity; this is OpenAI's stand-in.
const IMPOSSIBLE: f32 = -9999.0;

/// What the [`Scores`] of a token take in memory, less their alternatives.
pub(crate) const SCORES_BYTES: usize = 64;

/// Tokens' entries in a chat or a response. Each becomes JSON as it is made, since a value would be many times larger.
#[derive(Clone, Copy)]
pub(crate) struct Entries<'a> {
    pub tokenizer: &'a Tokenizer,
    pub scored: &'a [(u32, Scores)],
}

#[derive(Serialize)]
struct Entry<'a> {
    token: String,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

impl Entries<'_> {
    /// About what they take in memory and as JSON together.
    pub fn size_bytes(self) -> usize {
        size_bytes(self.tokenizer, self.scored, |token| 56 + escaped_bytes(token) + 4 * token.len())
    }
}

impl Serialize for Entries<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |id, logprob, top_logprobs| {
            let bytes = self.tokenizer.token_bytes(id);
            Entry { token: token_text(bytes), logprob: finite(logprob), bytes, top_logprobs }
        };
        let top = |scores: &Scores| scores.top.iter().map(|&(id, logprob)| entry(id, logprob, None)).collect();
        serializer.collect_seq(self.scored.iter().map(|(id, scores)| entry(*id, scores.logprob, Some(top(scores)))))
    }
}

/// What `scored` takes, if a token or an alternative with these bytes takes `entry_bytes`.
pub(crate) fn size_bytes(tokenizer: &Tokenizer, scored: &[(u32, Scores)], entry_bytes: fn(&[u8]) -> usize) -> usize {
    let ids = scored.iter().flat_map(|(id, scores)| scores.top.iter().map(|(id, _)| id).chain([id]));
    scored.len() * SCORES_BYTES + ids.map(|&id| entry_bytes(tokenizer.token_bytes(id))).sum::<usize>()
}

pub(crate) fn finite(logprob: f32) -> f32 {
    logprob.max(IMPOSSIBLE)
}

/// A token that is only part of a character is written like `bytes:\xf0\x9f`, so that no two look alike.
pub(crate) fn token_text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map(str::to_owned).unwrap_or_else(|_| {
        bytes.iter().fold("bytes:".to_owned(), |mut text, byte| {
            let _ = write!(text, "\\x{byte:02x}");
            text
        })
    })
}
