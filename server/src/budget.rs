//! Memory that all requests draw on together.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};

#[derive(Clone)]
pub(crate) struct Budget {
    bytes: Arc<Semaphore>,
    /// A share up to this size draws nothing, so large requests cannot shut out small ones.
    free_bytes: usize,
    /// Of the 429 that says that it has run out.
    code: &'static str,
}

impl Budget {
    pub fn new(bytes: usize, free_bytes: usize, code: &'static str) -> Self {
        Self { bytes: Arc::new(Semaphore::new(bytes)), free_bytes, code }
    }

    pub fn share(&self, bytes: usize) -> Result<Share> {
        let mut share = Share { budget: self.clone(), drawn: None };
        share.resize(bytes)?;
        Ok(share)
    }
}

/// What one request holds of a budget, until this is dropped.
pub(crate) struct Share {
    budget: Budget,
    drawn: Option<OwnedSemaphorePermit>,
}

impl Share {
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let wanted = if bytes > self.budget.free_bytes { bytes } else { 0 };
        let held = self.drawn.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        if wanted < held {
            self.drawn = self.drawn.as_mut().and_then(|drawn| drawn.split(wanted));
        } else if wanted > held {
            let more = u32::try_from(wanted - held).unwrap_or(u32::MAX);
            let mut drawn = self.budget.bytes.clone().try_acquire_many_owned(more).map_err(|_| {
                let message = "too many large requests are under way at once; retry shortly";
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, self.budget.code, message)
            })?;
            self.drawn.take().into_iter().for_each(|earlier| drawn.merge(earlier));
            self.drawn = Some(drawn);
        }
        Ok(())
    }

    /// Bytes to send, which keep this share for as long as their client takes to read them.
    pub fn attach(mut self, bytes: Vec<u8>) -> Result<Bytes> {
        struct Held {
            bytes: Vec<u8>,
            _share: Share,
        }
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        self.resize(bytes.len())?;
        Ok(Bytes::from_owner(Held { bytes, _share: self }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_given_back_as_it_shrinks_and_when_its_bytes_are_sent() {
        let budget = Budget::new(100, 10, "full");
        let mut first = budget.share(100).unwrap();
        assert!(budget.share(10).is_ok() && budget.share(11).is_err());
        first.resize(80).unwrap();
        assert!(budget.share(20).is_ok() && budget.share(21).is_err());
        let bytes = first.attach(vec![0; 50]).unwrap();
        assert!(budget.share(50).is_ok() && budget.share(51).is_err());
        drop(bytes);
        assert!(budget.share(100).is_ok());
    }
}
