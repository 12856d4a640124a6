//! The caller's end of a request.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::mpsc::error::TryRecvError;
use warpline_models::Tokenizer;

use crate::status::Status;
use crate::step_loop::Command;
use crate::text::TextStream;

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

/// The events of one request. Dropping it cancels the request.
///
/// Events wait until they are read, so a slow reader holds up nobody. The texts of all events, joined, are what the
/// reply adds to its prompt: a leading space is kept.
pub struct Generation {
    pub(crate) key: u64,
    pub(crate) messages: UnboundedReceiver<Message>,
    pub(crate) commands: Sender<Command>,
    pub(crate) status: Arc<Status>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) text: TextStream,
    pub(crate) ended: bool,
}

impl Generation {
    /// The next event, or `None` after the last. Cancel-safe.
    pub async fn next(&mut self) -> Option<Event> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// [`next`](Self::next), for use in a `Stream`.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        if self.ended {
            return Poll::Ready(None);
        }
        self.messages.poll_recv(context).map(|message| Some(self.event(message)))
    }

    /// The next event, if there is one already.
    pub fn try_next(&mut self) -> Option<Event> {
        match self.messages.try_recv() {
            Err(TryRecvError::Empty) => None,
            message => (!self.ended).then(|| self.event(message.ok())),
        }
    }

    /// Waits for the next event, or gives `None` after the last. Panics if called from async code.
    pub fn blocking_next(&mut self) -> Option<Event> {
        if self.ended {
            return None;
        }
        let message = self.messages.blocking_recv();
        Some(self.event(message))
    }

    /// No message means that the step loop is gone.
    fn event(&mut self, message: Option<Message>) -> Event {
        let event = match message {
            None => Event::Failed(self.status.why_gone()),
            Some(Message::Plain(event)) => event,
            Some(Message::Token { id, scores, has_text, held_bytes }) => {
                let bytes = if has_text { self.tokenizer.token_bytes(id) } else { &[] };
                Event::Token { id, text: self.text.push(bytes, held_bytes), scores }
            }
            Some(Message::Finished { reason, completion_tokens, cut_bytes }) => {
                Event::Finished { reason, text: self.text.finish(cut_bytes), completion_tokens }
            }
        };
        self.ended = matches!(event, Event::Finished { .. } | Event::Failed(_));
        event
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.ended {
            // A step loop that is gone has nothing to cancel.
            self.commands.send(Command::Cancel(self.key)).ok();
        }
    }
}

impl std::fmt::Debug for Generation {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Generation").field("ended", &self.ended).finish_non_exhaustive()
    }
}
