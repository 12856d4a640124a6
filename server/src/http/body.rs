//! Receiving a request's body and parsing it, within limits of size and time.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::budget::{Budget, Share};
use crate::error::{ApiError, Result};
use crate::json::{Allowance, too_many};

const MAX_BYTES: usize = 32 << 20;
/// Two million token ids and the rest of a request, which take 150 MB.
const MAX_VALUES: usize = 2_100_000;
/// A body may outlast the read timeout for as long as it keeps up this rate.
const MIN_BYTES_PER_SECOND: f64 = 32_768.0;

/// A body, with its share of the memory that all of them may take.
pub(crate) struct Received {
    pub bytes: Vec<u8>,
    share: Share,
}

pub(crate) async fn receive(body: Body, read_timeout: Duration, budget: &Budget) -> Result<Received> {
    let too_large = || {
        let message = format!("the request body is over the limit of {} MiB", MAX_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    };
    if body.size_hint().lower() > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let mut chunks = body.into_data_stream();
    let mut received = Received { bytes: Vec::new(), share: budget.share(0)? };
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
        received.share.resize(received.bytes.len() + chunk.len())?;
        received.bytes.extend_from_slice(&chunk);
        let earned = Duration::from_secs_f64(chunk.len() as f64 / MIN_BYTES_PER_SECOND);
        deadline = (deadline + earned).min(Instant::now() + read_timeout);
    }
}

/// Parses a JSON object.
pub(crate) fn parse(bytes: &[u8]) -> Result<Value> {
    let mut allowance = Allowance::new(MAX_VALUES);
    match allowance.parse(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(malformed("must be a JSON object".into())),
        Err(_) if allowance.is_spent() => {
            Err(malformed(format!("{}; split it into several requests", too_many(MAX_VALUES))))
        }
        Err(error) if error.is_data() => Err(malformed(error.to_string())),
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
        let budget = Budget::new(300, 100, "full");
        let send = |bytes| receive(vec![b' '; bytes].into(), Duration::from_secs(60), &budget);
        let first = send(300).await.unwrap();
        assert_eq!(send(200).await.err().unwrap().status, StatusCode::TOO_MANY_REQUESTS);
        assert!(send(100).await.is_ok());
        drop(first);
        assert!(send(200).await.is_ok());
    }
}
