//! The memory that one answer takes before it is sent.

use axum::body::Bytes;
use axum::http::StatusCode;

use crate::budget::{Budget, Share};
use crate::error::{ApiError, Result};

/// About a million tokens with their own logprobs, or 100,000 with 20 alternatives each.
const MAX_BYTES: usize = 160 << 20;

/// What an answer keeps, together with the JSON that it will become.
pub(crate) struct Kept {
    bytes: usize,
    share: Share,
}

impl Kept {
    pub fn new(budget: &Budget) -> Result<Self> {
        Ok(Self { bytes: 0, share: budget.share(0)? })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.replace(0, bytes)
    }

    /// For a part that took `before` bytes, and now takes `after`.
    pub fn replace(&mut self, before: usize, after: usize) -> Result<()> {
        self.bytes = self.bytes + after - before;
        check_size(self.bytes)?;
        self.share.resize(self.bytes)
    }

    /// The answer as it is sent, which is then all that is kept.
    pub fn into_json(self, json: Vec<u8>) -> Result<Bytes> {
        self.share.attach(json)
    }
}

pub(crate) fn check_size(bytes: usize) -> Result<()> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let advice = "ask for fewer replies, tokens or logprobs, or stream a chat or a completion";
    let message = format!("the answer would take over {} MiB; {advice}", MAX_BYTES >> 20);
    Err(ApiError::new(StatusCode::BAD_REQUEST, "answer_too_large", message))
}
