//! What the step loop tells a caller.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// What happens to a request: `Started`, `PromptScores` if it asked, its `Token`s, then `Finished`. `Failed` may
/// come at any point, and is then the last.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue.
    Started {
        /// The tokens of the prompt that the prefix cache supplied.
        cached_tokens: usize,
        /// How long it waited.
        queued: Duration,
    },
    /// The scores of every token of the prompt after the first.
    PromptScores(Vec<Scores>),
    /// A token of the reply. A stop token is one too, and has no text of its own.
    Token {
        /// The token.
        id: u32,
        /// The text that is now certain: whole characters, and nothing that may be the start of a stop string.
        text: String,
        /// If [`Request::logprobs`](crate::Request::logprobs) asked.
        scores: Option<Scores>,
    },
    /// The reply is complete.
    Finished {
        /// Why it ended.
        reason: FinishReason,
        /// The text that was held back until now.
        text: String,
        /// The number of `Token` events.
        completion_tokens: usize,
    },
    /// The request cannot go on, for this reason.
    Failed(String),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// A stop token, a stop string, or the end of the grammar.
    Stop,
    /// `max_tokens`, or the end of the context.
    Length,
}

/// The model's own log-probabilities at one position, before penalties, masks and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    /// Of the token that stands there.
    pub logprob: f32,
    /// The most probable tokens, best first.
    pub top: Vec<(u32, f32)>,
}

/// An [`Event`] as the step loop sends it, before its text is made.
pub(crate) enum Message {
    Plain(Event),
    Token {
        id: u32,
        scores: Option<Scores>,
        has_text: bool,
        /// The bytes at the end of the text so far that belong, or may belong, to a stop string.
        held_bytes: usize,
    },
    Finished {
        reason: FinishReason,
        completion_tokens: usize,
        /// The bytes to cut from the end of the text, from the start of a stop string on.
        cut_bytes: usize,
    },
}

impl Message {
    fn size_bytes(&self) -> usize {
        let top_bytes = |scores: &Scores| size_of_val(&scores.top[..]);
        size_of::<Self>()
            + match self {
                Self::Token { scores: Some(scores), .. } => top_bytes(scores),
                Self::Plain(Event::PromptScores(all)) => {
                    size_of_val(&all[..]) + all.iter().map(top_bytes).sum::<usize>()
                }
                _ => 0,
            }
    }
}

/// The memory in the messages that the replies of one submission have sent, and that nobody has read.
#[derive(Default)]
pub(crate) struct Unread(AtomicUsize);

impl Unread {
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub fn add(&self, message: &Message) {
        self.0.fetch_add(message.size_bytes(), Ordering::Relaxed);
    }

    pub fn remove(&self, message: &Message) {
        self.0.fetch_sub(message.size_bytes(), Ordering::Relaxed);
    }
}
