//! Several replies under one request's settings.

use sha2::{Digest, Sha256};

use crate::{Reasoning, Request};

/// A [`Request`] and how it is served, for [`Engine::submit_with`](crate::Engine::submit_with).
///
/// Its replies share one copy of their stop strings, biases and grammar, and each takes what it needs of its own only
/// when it leaves the queue. There they take turns with the replies of other submissions.
///
/// ```
/// # use warpline_engine::{Request, Submission};
/// let request = Request { prompt: vec![1, 2, 3], ..Request::default() };
/// let submission = Submission::new(request).replies(4).cache_salt(b"a secret of one tenant");
/// ```
#[derive(Clone, Debug)]
pub struct Submission {
    /// Its prompt has moved to `prompts`.
    pub(crate) request: Request,
    pub(crate) prompts: Vec<Vec<u32>>,
    pub(crate) replies: usize,
    pub(crate) salt: u128,
    pub(crate) priority: i64,
    pub(crate) max_unread_bytes: usize,
    pub(crate) reasoning: Option<Reasoning>,
    pub(crate) markers: Vec<u32>,
}

impl Submission {
    /// One reply to the request's prompt.
    pub fn new(mut request: Request) -> Self {
        let prompts = vec![std::mem::take(&mut request.prompt)];
        Self {
            request,
            prompts,
            replies: 1,
            salt: 0,
            priority: 0,
            max_unread_bytes: usize::MAX,
            reasoning: None,
            markers: Vec::new(),
        }
    }

    /// Replies to each of these, in place of the request's prompt.
    pub fn prompts(self, prompts: Vec<Vec<u32>>) -> Self {
        Self { prompts, ..self }
    }

    /// This many replies to each prompt. The first has the request's seed, and the others have seeds made from it.
    pub fn replies(self, replies: usize) -> Self {
        Self { replies, ..self }
    }

    /// Shares cached prefixes only with submissions that have the same salt.
    pub fn cache_salt(self, salt: &[u8]) -> Self {
        let half = *Sha256::digest(salt).first_chunk().expect("a digest has 32 bytes");
        Self { salt: u128::from_le_bytes(half), ..self }
    }

    /// Lower goes first, and is preempted last. The default is 0.
    pub fn priority(self, priority: i64) -> Self {
        Self { priority, ..self }
    }

    /// Keeps stop strings to the answer that follows the reasoning, and the reasoning to its budget.
    pub fn reasoning(self, reasoning: Reasoning) -> Self {
        Self { reasoning: Some(reasoning), ..self }
    }

    /// Special tokens that part a reply. No stop string runs across one, so its event has all the text before it.
    pub fn markers(self, markers: Vec<u32>) -> Self {
        Self { markers, ..self }
    }

    /// Fails the replies once their events that nobody has read take more memory than this.
    pub fn max_unread_bytes(self, max_unread_bytes: usize) -> Self {
        Self { max_unread_bytes, ..self }
    }
}
