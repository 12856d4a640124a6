//! What `run` and `chat` share: the flags that shape a reply, and gathering one from its events.

use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use warpline_engine::{Chat, Engine, Event, FinishReason, SamplingParams};

use crate::model_flags::positive;

/// How tokens are drawn.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// From 0, always the likeliest token, to 2 [default: 0.6 in chat, otherwise 0]
    #[arg(long, value_name = "T", value_parser = |text: &str| within(text, 0.0, 2.0), allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// Draw from the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", value_parser = crate::model_flags::share)]
    pub top_p: Option<f64>,
    /// Draw from this many of the likeliest tokens
    #[arg(long, value_name = "K", value_parser = positive)]
    pub top_k: Option<usize>,
    /// Leave out tokens less than this share as likely as the likeliest
    #[arg(long, value_name = "P", value_parser = |text: &str| within(text, 0.0, 1.0))]
    pub min_p: Option<f32>,
    /// Make the draws repeatable
    #[arg(long)]
    pub seed: Option<u64>,
}

impl SamplingFlags {
    /// The parameters that the flags give, with `temperature` where they name none.
    pub fn params(&self, temperature: f32) -> SamplingParams {
        let default = SamplingParams::default();
        SamplingParams {
            temperature: self.temperature.unwrap_or(temperature),
            top_p: self.top_p.map_or(default.top_p, |top_p| top_p as f32),
            top_k: self.top_k.map(|top_k| top_k as u32),
            min_p: self.min_p.unwrap_or(default.min_p),
            seed: self.seed,
            ..default
        }
    }
}

/// Parses a number in a closed range.
pub fn within(text: &str, low: f32, high: f32) -> Result<f32, String> {
    let number = text.parse().ok().filter(|number| (low..=high).contains(number));
    number.ok_or_else(|| format!("expected a number from {low} to {high}"))
}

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
