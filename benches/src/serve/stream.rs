//! Following one streamed reply.

use std::time::Instant;

use serde::Deserialize;
use serde::de::IgnoredAny;

/// No server sends a line this long for one token.
const MAX_LINE_BYTES: usize = 1 << 20;

/// When a reply's tokens came, from its server-sent events.
#[derive(Default)]
pub(super) struct Stream {
    /// The start of a line whose end has not come.
    pending: Vec<u8>,
    /// When each chunk that held a token came.
    pub arrivals: Vec<Instant>,
    pub usage: Option<Usage>,
    /// Whether a finish reason or `[DONE]` came.
    pub is_complete: bool,
}

#[derive(Deserialize)]
pub(super) struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

/// Only the fields that timing needs: the parser skips the others without copying them.
#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    delta: Option<Delta>,
    finish_reason: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Delta {
    role: Option<IgnoredAny>,
    content: Option<String>,
    reasoning_content: Option<String>,
}

impl Choice {
    /// A token may add no text, but an empty chunk that opens or closes the reply is not one.
    fn holds_token(&self) -> bool {
        let delta = self.delta.as_ref();
        let text =
            self.text.as_ref().or(delta.and_then(|delta| delta.content.as_ref().or(delta.reasoning_content.as_ref())));
        let is_frame = self.finish_reason.is_some() || delta.is_some_and(|delta| delta.role.is_some());
        text.is_some_and(|text| !text.is_empty() || !is_frame)
    }
}

impl Stream {
    /// Takes in bytes that came at `now`, cut anywhere.
    pub fn feed(&mut self, bytes: &[u8], now: Instant) -> Result<(), String> {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(bytes);
        let whole = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for line in pending[..whole].split(|&byte| byte == b'\n') {
            if let Some(data) = line.strip_prefix(b"data:") {
                self.record(data.trim_ascii(), now)?;
            }
        }
        pending.drain(..whole);
        self.pending = pending;
        if self.pending.len() > MAX_LINE_BYTES { Err("the reply is not a stream of events".into()) } else { Ok(()) }
    }

    fn record(&mut self, data: &[u8], now: Instant) -> Result<(), String> {
        if data == b"[DONE]" {
            self.is_complete = true;
            return Ok(());
        }
        let chunk: Chunk = serde_json::from_slice(data).map_err(|error| format!("a chunk is not OpenAI's: {error}"))?;
        if let Some(error) = chunk.error {
            return Err(format!("the stream ended with an error: {:.300}", error.to_string()));
        }
        if let Some(choice) = chunk.choices.iter().flatten().next() {
            self.is_complete |= choice.finish_reason.is_some();
            if choice.holds_token() {
                self.arrivals.push(now);
            }
        }
        self.usage = chunk.usage.or(self.usage.take());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_counted_wherever_the_bytes_are_cut() {
        let events = concat!(
            ": keep-alive\n\n",
            "data: {\"choices\": [{\"delta\": {\"role\": \"assistant\", \"content\": \"\"}}]}\n\n",
            "data:{\"choices\": [{\"delta\": {\"content\": \"é\"}, \"finish_reason\": null}]}\r\n\r\n",
            "data: {\"choices\": [{\"text\": \"\"}]}\n\n",
            "data: {\"choices\": [{\"text\": \"\", \"finish_reason\": \"length\"}]}\n\n",
            "data: {\"choices\": [], \"usage\": {\"prompt_tokens\": 5, \"completion_tokens\": 3}}\n\n",
            "data: [DONE]\n\n",
        );
        for size in 1..events.len() {
            let mut stream = Stream::default();
            events.as_bytes().chunks(size).for_each(|bytes| stream.feed(bytes, Instant::now()).unwrap());
            assert_eq!((stream.arrivals.len(), stream.usage.unwrap().completion_tokens), (2, 3));
            assert!(stream.is_complete);
        }
    }

    #[test]
    fn an_error_event_fails_the_reply() {
        let fed = Stream::default().feed(b"data: {\"error\": {\"message\": \"rank 1 was lost\"}}\n\n", Instant::now());
        assert!(fed.unwrap_err().contains("rank 1 was lost"));
    }
}
