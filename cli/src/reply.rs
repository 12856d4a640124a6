//! What `run` and `chat` share: asking for a reply, and gathering it from its events.

use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use warpline_engine::{Chat, Engine, Event, FinishReason};

/// A chat message.
pub fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// The prompt that asks the model to answer `messages`.
pub fn chat_prompt(engine: &Engine, system: Option<&str>, messages: &[Value]) -> Result<Vec<u32>> {
    let messages = system.map(|text| message("system", text)).into_iter().chain(messages.iter().cloned()).collect();
    Ok(engine.tokenizer().encode_chat(&Chat { messages, add_generation_prompt: true, ..Chat::default() })?)
}

/// A reply so far.
#[derive(Default)]
pub struct Reply {
    pub tokens: Vec<u32>,
    pub text: String,
    /// Prompt tokens whose KV was already there.
    pub cached_tokens: usize,
    /// When the first and the latest token came.
    span: Option<(Instant, Instant)>,
    pub finish_reason: Option<FinishReason>,
}

impl Reply {
    /// Takes in the next event, and returns the text that it adds.
    pub fn record(&mut self, event: Event) -> Result<String> {
        let added = match event {
            Event::Started { cached_tokens, .. } => {
                self.cached_tokens = cached_tokens;
                String::new()
            }
            Event::PromptScores(_) => String::new(),
            Event::Token { id, text, .. } => {
                let now = Instant::now();
                self.span.get_or_insert((now, now)).1 = now;
                self.tokens.push(id);
                text
            }
            Event::Finished { reason, text, .. } => {
                self.finish_reason = Some(reason);
                text
            }
            Event::Failed(message) => bail!(message),
        };
        self.text += &added;
        Ok(added)
    }

    /// The decode speed, which needs two tokens.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let (first, latest) = self.span.filter(|(first, latest)| latest > first)?;
        Some((self.tokens.len() - 1) as f64 / (latest - first).as_secs_f64())
    }
}
