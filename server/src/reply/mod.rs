//! From the engine's events to an answer, whole or streamed.

mod deltas;
mod kept;
pub(crate) mod logprobs;
pub(crate) mod stream;

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

pub(crate) use self::deltas::{Delta, Deltas, Finish, Replies, Usage};
pub(crate) use self::kept::{Kept, check_size};
pub(crate) use self::stream::Events;
use crate::error::ApiError;

/// How one route writes its answers.
pub(crate) trait Format: Send + 'static {
    /// The memory that the answer takes before any token comes, as it is kept and as JSON.
    fn opening_bytes(&self) -> usize {
        0
    }
    /// The same for what `delta` adds, unless it is sent and forgotten.
    fn kept_bytes(&self, delta: &Delta) -> usize;
    /// Takes a delta of an answer that is not streamed.
    fn gather(&mut self, delta: Delta, choices: &mut [Delta]) {
        choices[delta.choice].append(delta);
    }
    /// The JSON of such an answer, from what was gathered.
    fn whole(self, choices: Vec<Delta>, usage: Usage) -> Vec<u8>;
    fn open_stream(&mut self, _events: &mut Events) {}
    fn stream(&mut self, delta: Delta, events: &mut Events);
    fn close_stream(&mut self, usage: Usage, events: &mut Events);
    fn fail_stream(&mut self, error: &ApiError, events: &mut Events) {
        events.data(&error.body());
        events.done();
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("answers have only string keys")
}

pub(crate) fn json_response(json: Bytes) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}
