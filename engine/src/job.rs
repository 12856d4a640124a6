//! The step loop's end of a request: how its tokens are picked, and when it stops.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;
use warpline_kernels::{Pick, Picked, Sampling};
use warpline_models::Tokenizer;
use warpline_scheduler::{Prompt, Verdict};

use crate::generation::Message;
use crate::grammar::Constraint;
use crate::ngram::Drafter;
use crate::status::Ticket;
use crate::text::{Scan, StopStrings};
use crate::{Event, FinishReason, Info, Request, SamplingParams, Scores};

/// Dividing logits by less than this could overflow, and picks what greedy does anyway.
const MIN_TEMPERATURE: f32 = 1e-5;

/// What ties a job to its caller.
pub(crate) struct Caller {
    pub key: u64,
    pub messages: UnboundedSender<Message>,
    pub _ticket: Ticket,
}

/// A validated request, built on the caller's thread.
pub(crate) struct Job {
    pub caller: Caller,
    pub prompt_tokens: usize,
    pub constraint: Option<Constraint>,
    pub drafter: Option<Drafter>,
    submitted: Instant,
    min_tokens: usize,
    generated: usize,
    sampling: Arc<Sampling>,
    /// `sampling` with the stop tokens banned, for the first `min_tokens`.
    early_sampling: Arc<Sampling>,
    /// For the prompt's tokens, if they are scored.
    scoring: Option<Arc<Sampling>>,
    prompt_scores: Vec<Scores>,
    stop_tokens: Vec<u32>,
    stop_strings: StopStrings,
    skip_special_tokens: bool,
    /// Its last message, once it has stopped or failed.
    ending: Option<Message>,
}

impl Job {
    pub fn new(request: Request, max_tokens: usize, info: &Info, drafts: bool, caller: Caller) -> (Prompt, Self) {
        let prompt_tokens = request.prompt.len();
        let mut stop_tokens = request.stop_token_ids;
        if !request.ignore_eos || request.grammar.is_some() {
            stop_tokens.extend(&info.eos_token_ids);
        }
        let sampling = Sampling { prompt_tokens, logprobs: request.logprobs, ..sampling(&request.sampling, info) };
        let bans = stop_tokens.iter().map(|&id| (id, f32::NEG_INFINITY));
        let early_bias = last_of_each(sampling.bias.iter().copied().chain(bans));
        let job = Self {
            caller,
            prompt_tokens,
            constraint: request.grammar.map(|grammar| grammar.start(stop_tokens.clone(), info.vocabulary)),
            drafter: drafts.then(|| Drafter::new(&request.prompt)),
            submitted: Instant::now(),
            min_tokens: request.min_tokens,
            generated: 0,
            early_sampling: Arc::new(Sampling { bias: early_bias, ..sampling.clone() }),
            sampling: Arc::new(sampling),
            scoring: request
                .prompt_logprobs
                .map(|top| Arc::new(Sampling { logprobs: Some(top), ..Sampling::default() })),
            prompt_scores: Vec::new(),
            stop_tokens,
            stop_strings: StopStrings::new(request.stop),
            skip_special_tokens: request.skip_special_tokens,
            ending: None,
        };
        let scored = job.scoring.is_some();
        (Prompt { tokens: request.prompt, max_tokens, scored, by_token: request.prefill_by_token }, job)
    }

    /// Tells the caller that the wait is over.
    pub fn start(&self, cached_tokens: usize) {
        self.send(Message::Plain(Event::Started { cached_tokens, queued: self.submitted.elapsed() }));
        if self.scoring.is_some() && self.prompt_tokens == 1 {
            self.send(Message::Plain(Event::PromptScores(Vec::new())));
        }
    }

    /// How to score or choose the token at `position`.
    pub fn pick(&self, position: usize, history: &[u32]) -> Pick {
        let (sampling, target) = match &self.scoring {
            Some(scoring) if position < self.prompt_tokens => (scoring, Some(history[position])),
            _ if position < self.prompt_tokens + self.min_tokens => (&self.early_sampling, None),
            _ => (&self.sampling, None),
        };
        Pick { sampling: sampling.clone(), target }
    }

    /// Takes the result of the pick for `position`, and passes it on to the caller.
    pub fn record(&mut self, position: usize, picked: &mut Picked, tokenizer: &Tokenizer) -> Verdict {
        let Some(token) = picked.token.filter(|_| self.ending.is_none()) else {
            self.fail("no token can come next: the model's logits are not numbers, or every token is banned".into());
            return Verdict::Finish;
        };
        let scores = picked.logprob.map(|logprob| Scores { logprob, top: std::mem::take(&mut picked.top) });
        if position < self.prompt_tokens {
            self.prompt_scores.extend(scores);
            if position + 1 == self.prompt_tokens {
                let scores = std::mem::take(&mut self.prompt_scores);
                self.send(Message::Plain(Event::PromptScores(scores)));
            }
        } else {
            self.extend_reply(token, scores, tokenizer);
        }
        if self.ending.is_some() { Verdict::Finish } else { Verdict::Continue(token) }
    }

    /// Makes its next pick its last, unless it has ended already.
    pub fn fail(&mut self, message: String) {
        self.ending.get_or_insert(Message::Plain(Event::Failed(message)));
    }

    /// Gives up everything but its last message, and the way to send it. A job that did not stop ran out of length.
    pub fn end(self) -> (UnboundedSender<Message>, Message) {
        let length = self.finished(FinishReason::Length, 0);
        (self.caller.messages, self.ending.unwrap_or(length))
    }

    fn extend_reply(&mut self, id: u32, scores: Option<Scores>, tokenizer: &Tokenizer) {
        self.generated += 1;
        let is_stop_token = self.stop_tokens.contains(&id);
        let has_text = !(is_stop_token || self.skip_special_tokens && tokenizer.is_special(id));
        let bytes = if has_text && !self.stop_strings.is_empty() { tokenizer.token_bytes(id) } else { &[] };
        let Scan { stopped, held_bytes } = self.stop_strings.scan(bytes, self.generated > self.min_tokens);
        self.send(Message::Token { id, scores, has_text, held_bytes });

        if stopped || is_stop_token {
            self.ending = Some(self.finished(FinishReason::Stop, if stopped { held_bytes } else { 0 }));
        } else if let Some(constraint) = &mut self.constraint {
            match constraint.advance(id) {
                Ok(()) if constraint.is_complete() => self.ending = Some(self.finished(FinishReason::Stop, 0)),
                Ok(()) => {}
                Err(message) => self.fail(message),
            }
        }
    }

    fn finished(&self, reason: FinishReason, cut_bytes: usize) -> Message {
        Message::Finished { reason, completion_tokens: self.generated, cut_bytes }
    }

    fn send(&self, message: Message) {
        // If the caller has left, its cancellation is on the way.
        self.caller.messages.send(message).ok();
    }
}

/// The caller's settings, with those that change nothing taken out, so that the device can skip them.
fn sampling(params: &SamplingParams, info: &Info) -> Sampling {
    let is_greedy = params.temperature < MIN_TEMPERATURE || params.top_p == 0.0;
    let choice = if is_greedy {
        Sampling::default()
    } else {
        Sampling {
            temperature: params.temperature,
            top_k: params.top_k.filter(|&count| count > 0 && (count as usize) < info.vocabulary),
            top_p: params.top_p,
            min_p: params.min_p,
            seed: params.seed.unwrap_or_else(rand::random),
            ..Sampling::default()
        }
    };
    Sampling {
        repetition_penalty: params.repetition_penalty,
        frequency_penalty: params.frequency_penalty,
        presence_penalty: params.presence_penalty,
        bias: last_of_each(params.logit_bias.iter().copied()),
        ..choice
    }
}

fn last_of_each(bias: impl Iterator<Item = (u32, f32)>) -> Vec<(u32, f32)> {
    let mut by_id = BTreeMap::new();
    by_id.extend(bias);
    by_id.into_iter().collect()
}
