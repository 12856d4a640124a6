//! What a caller asks for, and the checks that it must pass.

use warpline_kernels::MAX_TOP_LOGPROBS;

use crate::{Error, Grammar, Info, Result};

/// The most stop strings in a request.
pub const MAX_STOP_STRINGS: usize = 64;
/// The longest stop string.
pub const MAX_STOP_BYTES: usize = 4096;
/// The most entries in [`SamplingParams::logit_bias`], and in [`Request::stop_token_ids`].
pub const MAX_TOKEN_LIST: usize = 1024;

/// One prompt and how to continue it.
#[derive(Clone, Debug)]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<u32>,
    /// The most tokens in the reply; by default the rest of the context. `Some(0)` only scores the prompt.
    pub max_tokens: Option<usize>,
    /// Stop tokens are banned, and stop strings ignored, in this many tokens at the start of the reply.
    pub min_tokens: usize,
    /// How tokens are chosen.
    pub sampling: SamplingParams,
    /// The reply ends before the first of these strings.
    pub stop: Vec<String>,
    /// The reply ends with any of these tokens, which adds no text.
    pub stop_token_ids: Vec<u32>,
    /// Go on past the model's own stop tokens. Has no effect under a grammar.
    pub ignore_eos: bool,
    /// Score each token of the reply, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Score each token of the prompt after the first, with this many alternatives.
    pub prompt_logprobs: Option<usize>,
    /// Feed the prompt a token a step, as replies are, to check the decode kernels.
    pub prefill_by_token: bool,
    /// Leave special tokens out of the text. On by default.
    pub skip_special_tokens: bool,
    /// The reply must match this, and ends when it is complete.
    pub grammar: Option<Grammar>,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            prompt: Vec::new(),
            max_tokens: None,
            min_tokens: 0,
            sampling: SamplingParams::default(),
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            logprobs: None,
            prompt_logprobs: None,
            prefill_by_token: false,
            skip_special_tokens: true,
            grammar: None,
        }
    }
}

/// How a token is chosen: penalties, bias, temperature, then min-p, top-k and top-p. The default is greedy.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    /// From 0, which takes the most probable token, to 2.
    pub temperature: f32,
    /// Keep the most probable tokens that together have this probability.
    pub top_p: f32,
    /// Keep this many tokens. Zero keeps all.
    pub top_k: Option<u32>,
    /// Keep tokens with at least this share of the best one's probability.
    pub min_p: f32,
    /// Makes the reply repeatable. By default each request draws its own.
    pub seed: Option<u64>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply.
    pub repetition_penalty: f32,
    /// Taken from a token's logit for each time it is in the reply; -2 to 2.
    pub frequency_penalty: f32,
    /// Taken from a token's logit if it is in the reply; -2 to 2.
    pub presence_penalty: f32,
    /// Added to the logits of these tokens; -100 to 100. Of two entries for a token the later counts.
    pub logit_bias: Vec<(u32, f32)>,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            top_k: None,
            min_p: 0.0,
            seed: None,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
        }
    }
}

impl Request {
    /// Refuses a prompt that cannot be continued as asked, and returns the most tokens that its reply may have.
    pub(crate) fn validate_prompt(&self, prompt: &[u32], info: &Info) -> Result<usize> {
        if prompt.is_empty() {
            return Err(Error::invalid("prompt", "the prompt is empty: give at least one token"));
        }
        let reply_tokens = self.max_tokens.unwrap_or(self.min_tokens.max(1));
        let (prompt_tokens, max_model_len) = (prompt.len(), info.max_model_len);
        if prompt_tokens.saturating_add(reply_tokens) > max_model_len {
            return Err(Error::ContextLength { prompt_tokens, reply_tokens, max_model_len });
        }
        let max_tokens = self.max_tokens.unwrap_or(max_model_len - prompt_tokens);
        at_most("min_tokens", self.min_tokens, max_tokens, "tokens (max_tokens)")?;
        in_vocabulary("prompt", prompt.iter().copied(), info)?;
        Ok(max_tokens)
    }

    pub(crate) fn validate_settings(&self, info: &Info) -> Result<()> {
        in_vocabulary("stop_token_ids", self.stop_token_ids.iter().copied(), info)?;
        at_most("stop_token_ids", self.stop_token_ids.len(), MAX_TOKEN_LIST, "entries")?;
        at_most("stop", self.stop.len(), MAX_STOP_STRINGS, "strings")?;
        at_most("stop", self.stop.iter().map(String::len).max().unwrap_or(0), MAX_STOP_BYTES, "bytes in a string")?;
        at_most("logprobs", self.logprobs.unwrap_or(0), MAX_TOP_LOGPROBS, "alternatives")?;
        at_most("prompt_logprobs", self.prompt_logprobs.unwrap_or(0), MAX_TOP_LOGPROBS, "alternatives")?;
        self.sampling.validate(info)
    }
}

impl SamplingParams {
    fn validate(&self, info: &Info) -> Result<()> {
        within("temperature", self.temperature, 0.0, 2.0)?;
        within("top_p", self.top_p, 0.0, 1.0)?;
        within("min_p", self.min_p, 0.0, 1.0)?;
        within("repetition_penalty", self.repetition_penalty, 0.01, 100.0)?;
        within("frequency_penalty", self.frequency_penalty, -2.0, 2.0)?;
        within("presence_penalty", self.presence_penalty, -2.0, 2.0)?;
        at_most("logit_bias", self.logit_bias.len(), MAX_TOKEN_LIST, "entries")?;
        in_vocabulary("logit_bias", self.logit_bias.iter().map(|&(id, _)| id), info)?;
        self.logit_bias.iter().try_for_each(|&(_, bias)| within("logit_bias", bias, -100.0, 100.0))
    }
}

fn within(param: &'static str, value: f32, low: f32, high: f32) -> Result<()> {
    if (low..=high).contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(param, format!("{param} must be between {low} and {high}, not {value}")))
}

fn at_most(param: &'static str, count: usize, limit: usize, unit: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::invalid(param, format!("{param} allows at most {limit} {unit}, not {count}")))
}

fn in_vocabulary(param: &'static str, mut ids: impl Iterator<Item = u32>, info: &Info) -> Result<()> {
    let Some(id) = ids.find(|&id| id as usize >= info.vocabulary) else { return Ok(()) };
    let last = info.vocabulary - 1;
    Err(Error::invalid(param, format!("token id {id} in {param} is outside the vocabulary, which has ids 0 to {last}")))
}
