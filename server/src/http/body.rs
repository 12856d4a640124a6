//! Receiving a request's body and parsing it, within limits of size and time.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::error::{ApiError, Result};

const MAX_BYTES: usize = 32 << 20;
const MAX_DEPTH: usize = 100;
/// A parsed value takes some 70 bytes, however short its text.
const MAX_VALUES: usize = 1 << 21;
/// A body may outlast the read timeout for as long as it keeps up this rate.
const MIN_BYTES_PER_SECOND: f64 = 32_768.0;

pub(crate) async fn receive(body: Body, read_timeout: Duration) -> Result<Vec<u8>> {
    let too_large = || {
        let message = format!("the request body is over the limit of {} MiB", MAX_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    };
    if body.size_hint().lower() > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut deadline = Instant::now() + read_timeout;
    loop {
        let chunk = match timeout_at(deadline, chunks.next()).await {
            Ok(Some(Ok(chunk))) => chunk,
            Ok(Some(Err(error))) => return Err(malformed(format!("could not be read: {error}"))),
            Ok(None) => return Ok(bytes),
            Err(_) => {
                let message = format!("the request body stalled after {} bytes; send it again", bytes.len());
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message));
            }
        };
        if bytes.len() + chunk.len() > MAX_BYTES {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
        let earned = Duration::from_secs_f64(chunk.len() as f64 / MIN_BYTES_PER_SECOND);
        deadline = (deadline + earned).min(Instant::now() + read_timeout);
    }
}

/// Parses a JSON object.
pub(crate) fn parse(bytes: &[u8]) -> Result<Value> {
    let mut nesting = crate::nesting::Nesting::default();
    let mut values = 0;
    for &byte in bytes {
        values += usize::from(matches!(byte, b',' | b'[' | b'{') && !nesting.is_in_string());
        if nesting.step(byte) > MAX_DEPTH {
            return Err(malformed(format!("is nested more than {MAX_DEPTH} levels deep")));
        }
        if values > MAX_VALUES {
            return Err(malformed(format!("holds more than {MAX_VALUES} values; split it into several requests")));
        }
    }
    match serde_json::from_slice(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(malformed("must be a JSON object".into())),
        Err(error) => Err(malformed(format!("is not valid JSON in UTF-8: {error}"))),
    }
}

fn malformed(problem: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", format!("the request body {problem}"))
}
