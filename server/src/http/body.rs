//! Receiving a request's body and parsing it, within limits of size and time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::error::{ApiError, Result};

const MAX_BYTES: usize = 32 << 20;
/// A larger body draws on the budget, and waits in a lane of its own.
const SMALL_BYTES: usize = 128 << 10;
pub(crate) const BUDGET_BYTES: usize = 1 << 30;
const MAX_DEPTH: usize = 100;
/// A parsed value takes some 70 bytes, however short its text.
const MAX_VALUES: usize = 1 << 21;
/// A body may outlast the read timeout for as long as it keeps up this rate.
const MIN_BYTES_PER_SECOND: f64 = 32_768.0;

/// A body, with its share of the memory that all large ones may take.
#[derive(Default)]
pub(crate) struct Received {
    pub bytes: Vec<u8>,
    share: Option<OwnedSemaphorePermit>,
}

impl Received {
    pub fn is_large(&self) -> bool {
        self.share.is_some()
    }

    fn push(&mut self, chunk: &[u8], budget: &Arc<Semaphore>) -> Result<()> {
        if self.bytes.len() + chunk.len() > SMALL_BYTES {
            let mut share = budget.clone().try_acquire_many_owned(chunk.len() as u32).map_err(|_| {
                let message = "too many large requests are arriving at once; retry shortly";
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_large_bodies", message)
            })?;
            self.share.take().into_iter().for_each(|earlier| share.merge(earlier));
            self.share = Some(share);
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

/// `budget` has a permit for each of [`BUDGET_BYTES`].
pub(crate) async fn receive(body: Body, read_timeout: Duration, budget: &Arc<Semaphore>) -> Result<Received> {
    let too_large = || {
        let message = format!("the request body is over the limit of {} MiB", MAX_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    };
    if body.size_hint().lower() > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let mut chunks = body.into_data_stream();
    let mut received = Received::default();
    let mut deadline = Instant::now() + read_timeout;
    loop {
        let chunk = match timeout_at(deadline, chunks.next()).await {
            Ok(Some(Ok(chunk))) => chunk,
            Ok(Some(Err(error))) => return Err(malformed(format!("could not be read: {error}"))),
            Ok(None) => return Ok(received),
            Err(_) => {
                let message = format!("the request body stalled after {} bytes; send it again", received.bytes.len());
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message));
            }
        };
        if received.bytes.len() + chunk.len() > MAX_BYTES {
            return Err(too_large());
        }
        received.push(&chunk, budget)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn large_bodies_share_a_budget_that_small_ones_do_not_need() {
        let budget = Arc::new(Semaphore::new(3 * SMALL_BYTES));
        let send = |bytes| receive(vec![b' '; bytes].into(), Duration::from_secs(60), &budget);
        let first = send(3 * SMALL_BYTES).await.unwrap();
        assert_eq!(send(2 * SMALL_BYTES).await.err().unwrap().status, StatusCode::TOO_MANY_REQUESTS);
        assert!(!send(SMALL_BYTES).await.unwrap().is_large());
        drop(first);
        assert!(send(2 * SMALL_BYTES).await.unwrap().is_large());
    }
}
