//! Tokens and their scores as the API spells them.

use std::fmt::Write;

use serde::Serialize;
use warpline_engine::{Scores, Tokenizer};

/// JSON has no infinity; this is OpenAI's stand-in.
const IMPOSSIBLE: f32 = -9999.0;

/// A token's entry in a chat or a response.
#[derive(Serialize)]
pub(crate) struct Entry<'a> {
    token: String,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

pub(crate) fn entries<'a>(tokenizer: &'a Tokenizer, scored: &[(u32, Scores)]) -> Vec<Entry<'a>> {
    let entry = |id, logprob, top_logprobs| {
        let bytes = tokenizer.token_bytes(id);
        Entry { token: token_text(bytes), logprob: finite(logprob), bytes, top_logprobs }
    };
    let top = |scores: &Scores| scores.top.iter().map(|&(id, logprob)| entry(id, logprob, None)).collect();
    scored.iter().map(|(id, scores)| entry(*id, scores.logprob, Some(top(scores)))).collect()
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
