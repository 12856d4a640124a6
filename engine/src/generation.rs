//! The caller's end of a request.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::task::{Context, Poll};

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::mpsc::error::TryRecvError;
use warpline_models::Tokenizer;

use crate::event::{Event, Message, Unread};
use crate::status::Status;
use crate::step_loop::Command;
use crate::text::TextStream;

/// The events of one request. Dropping it cancels the request.
///
/// Events wait until they are read, so a slow reader holds up nobody. The texts of all events, joined, are what the
/// reply adds to its prompt: a leading space is kept.
pub struct Generation {
    pub(crate) key: u64,
    pub(crate) messages: UnboundedReceiver<Message>,
    pub(crate) unread: Arc<Unread>,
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

    /// After [`Event::Finished`], the bytes that were cut from the reply. They start with the stop string that ended
    /// it, and are empty if none did.
    pub fn cut_bytes(&self) -> &[u8] {
        if self.ended { self.text.pending() } else { &[] }
    }

    /// No message means that the step loop is gone.
    fn event(&mut self, message: Option<Message>) -> Event {
        let event = match message.inspect(|message| self.unread.remove(message)) {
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
