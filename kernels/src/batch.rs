//! One step's work and its results, as plain data.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 16;

/// The most alternatives that a [`Pick`] can report.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// Everything that one forward pass processes.
///
/// All of a step's keys and values are stored before any of them is attended to, except that a step in which
/// every sequence has a single token may not read what another of its sequences writes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub sequences: Vec<Sequence>,
}

impl Batch {
    /// Tokens in the step.
    pub fn token_count(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.tokens.len()).sum()
    }

    /// Picks in the step. They are numbered across sequences, in order.
    pub fn pick_count(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.picks.len()).sum()
    }
}

/// A run of consecutive tokens of one sequence: a prefill chunk, one decode token, or a token and its drafts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sequence {
    /// The position of the first token. The pages already hold every earlier position.
    pub start: usize,
    /// At least one.
    pub tokens: Vec<Token>,
    /// The pages of positions `0..start + tokens.len()`, in order.
    pub pages: Vec<u32>,
    /// What to do with the logits of the last `picks.len()` tokens.
    pub picks: Vec<Pick>,
}

impl Sequence {
    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// The position of the first token that has a pick.
    pub fn first_picked(&self) -> usize {
        self.end() - self.picks.len()
    }
}

/// An input token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Token {
    Known(u32),
    /// The result of this pick of the step just before, which the host need not have seen yet.
    Picked(u32),
}

/// A request for one row of logits to be turned into a token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pick {
    pub sampling: Arc<Sampling>,
    /// Report the log-probability of this token, not of the chosen one. Needs [`Sampling::logprobs`].
    pub target: Option<u32>,
}

/// How a token is chosen: repetition penalty, frequency and presence penalties, bias, mask, temperature, then
/// min-p, top-k and top-p, each on what the one before left. Tokens tied with the last one kept are kept.
///
/// The noise is a hash of seed, position and token, so a choice depends on nothing else in the batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Zero takes the largest logit; ties go to the lowest id.
    pub temperature: f32,
    pub top_k: Option<u32>,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    /// Applies to tokens of the prompt and of the reply. The history is read from the cache's pages.
    pub repetition_penalty: f32,
    /// Applies to tokens of the reply.
    pub frequency_penalty: f32,
    /// Applies to tokens of the reply.
    pub presence_penalty: f32,
    /// The position at which the reply starts.
    pub prompt_tokens: usize,
    /// Added to logits; negative infinity bans a token. Each id is in the vocabulary and appears once.
    pub bias: Vec<(u32, f32)>,
    /// Report the model's own log-probabilities, with this many alternatives (at most [`MAX_TOP_LOGPROBS`]).
    pub logprobs: Option<usize>,
}

impl Sampling {
    /// Whether the tokens so far affect the choice.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.frequency_penalty != 0.0 || self.presence_penalty != 0.0
    }
}

impl Default for Sampling {
    /// Greedy, with nothing reported.
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            prompt_tokens: 0,
            bias: Vec::new(),
            logprobs: None,
        }
    }
}

/// The tokens that one pick may choose: bit `id % 32` of word `id / 32`. Missing words allow nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mask {
    pub pick: usize,
    pub allowed: Vec<u32>,
}

/// The result of a [`Pick`].
#[derive(Clone, Debug, PartialEq)]
pub struct Picked {
    /// `None` if no token was possible: all were banned or masked, or the logits were not numbers.
    /// A [`Token::Picked`] that refers to such a pick reads token 0.
    pub token: Option<u32>,
    /// Of the target, or else of the chosen token, if [`Sampling::logprobs`] asked.
    pub logprob: Option<f32>,
    /// The most probable tokens, best first, with their log-probabilities.
    pub top: Vec<(u32, f32)>,
}
