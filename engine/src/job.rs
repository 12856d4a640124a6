//! The step loop's end of a request: how its tokens are picked, and when it stops.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;
use warpline_kernels::{Pick, Picked, Sampling};
use warpline_models::Tokenizer;
use warpline_scheduler::{Prompt, Terms, Verdict};

use crate::drafting::Repeats;
use crate::event::{Message, Unread};
use crate::grammar::{Constraint, Lexers};
use crate::queue::Ticket;
use crate::reasoning::Course;
use crate::text::{Scan, StopStrings};
use crate::{Event, FinishReason, Info, SamplingParams, Scores, Submission};

/// Dividing logits by less than this could overflow, and picks what greedy does anyway.
const MIN_TEMPERATURE: f32 = 1e-5;
/// Between the seeds of the replies to one prompt.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// What ties a job to its caller.
pub(crate) struct Caller {
    pub ticket: Ticket,
    pub messages: UnboundedSender<Message>,
}

/// What the replies of one submission have in common.
pub(crate) struct Rules {
    salt: u128,
    priority: i64,
    pub unread: Arc<Unread>,
    max_unread_bytes: usize,
    submitted: Instant,
    min_tokens: usize,
    /// All but the seed and the prompt's length.
    sampling: Arc<Sampling>,
    seed: Option<u64>,
    /// For the prompt's tokens, if they are scored.
    scoring: Option<Arc<Sampling>>,
    by_token: bool,
    stop_tokens: Arc<[u32]>,
    stop_strings: StopStrings,
    reasoning: Option<Course>,
    markers: Vec<u32>,
    skip_special_tokens: bool,
    lexers: Option<Arc<Lexers>>,
}

impl Rules {
    pub fn new(submission: &Submission, info: &Info) -> Self {
        let request = &submission.request;
        let obeys_eos = !request.ignore_eos || request.grammar.is_some();
        let eos = info.eos_token_ids.iter().filter(|_| obeys_eos);
        let stop_tokens: Arc<[u32]> = request.stop_token_ids.iter().chain(eos).copied().collect();
        let scoring = |top| Arc::new(Sampling { logprobs: Some(top), ..Sampling::default() });
        Self {
            salt: submission.salt,
            priority: submission.priority,
            unread: Arc::default(),
            max_unread_bytes: submission.max_unread_bytes,
            submitted: Instant::now(),
            min_tokens: request.min_tokens,
            sampling: Arc::new(Sampling { logprobs: request.logprobs, ..sampling(&request.sampling, info) }),
            seed: request.sampling.seed,
            scoring: request.prompt_logprobs.map(scoring),
            by_token: request.prefill_by_token,
            lexers: request.grammar.as_ref().map(|grammar| grammar.lexers(stop_tokens.clone(), info.vocabulary)),
            stop_tokens,
            stop_strings: StopStrings::new(&request.stop),
            reasoning: submission.reasoning.as_ref().map(Course::new),
            markers: submission.markers.clone(),
            skip_special_tokens: request.skip_special_tokens,
        }
    }

    pub fn terms(&self, siblings_before: usize) -> Terms {
        let mut terms = Terms::default();
        (terms.salt, terms.priority, terms.siblings_before) = (self.salt, self.priority, siblings_before);
        terms
    }
}

/// One validated reply. Until it starts it holds little but a share of its [`Rules`].
pub(crate) struct Job {
    pub caller: Caller,
    pub rules: Arc<Rules>,
    pub prompt_tokens: usize,
    pub constraint: Option<Constraint>,
    pub repeats: Repeats,
    /// Which of its prompt's replies it is.
    reply: usize,
    generated: usize,
    sampling: Arc<Sampling>,
    /// `sampling` with the stop tokens banned, for the first `min_tokens`.
    early_sampling: Option<Arc<Sampling>>,
    prompt_scores: Vec<Scores>,
    stop_strings: StopStrings,
    reasoning: Option<Course>,
    /// Its last message, once it has stopped or failed.
    ending: Option<Message>,
}

impl Job {
    pub fn new(
        rules: &Arc<Rules>,
        tokens: Vec<u32>,
        max_tokens: usize,
        reply: usize,
        caller: Caller,
    ) -> (Prompt, Self) {
        let job = Self {
            caller,
            rules: rules.clone(),
            prompt_tokens: tokens.len(),
            constraint: rules.lexers.clone().map(Constraint::new),
            repeats: Repeats::new(),
            reply,
            generated: 0,
            sampling: rules.sampling.clone(),
            early_sampling: None,
            prompt_scores: Vec::new(),
            stop_strings: rules.stop_strings.clone(),
            reasoning: rules.reasoning.clone(),
            ending: None,
        };
        (Prompt { tokens, max_tokens, scored: rules.scoring.is_some(), by_token: rules.by_token }, job)
    }

    /// Gets ready for its first pick, and tells the caller that the wait is over.
    pub fn start(&mut self, cached_tokens: usize) {
        let rules = &self.rules;
        let sampling = Arc::make_mut(&mut self.sampling);
        sampling.prompt_tokens = self.prompt_tokens;
        if sampling.temperature > 0.0 {
            let offset = SEED_STRIDE.wrapping_mul(self.reply as u64);
            sampling.seed = rules.seed.map_or_else(rand::random, |seed| seed.wrapping_add(offset));
        }
        if rules.min_tokens > 0 {
            let bans = rules.stop_tokens.iter().map(|&id| (id, f32::NEG_INFINITY));
            let bias = last_of_each(sampling.bias.iter().copied().chain(bans));
            self.early_sampling = Some(Arc::new(Sampling { bias, ..sampling.clone() }));
        }
        self.send(Message::Plain(Event::Started { cached_tokens, queued: rules.submitted.elapsed() }));
        if rules.scoring.is_some() && self.prompt_tokens == 1 {
            self.send(Message::Plain(Event::PromptScores(Vec::new())));
        }
    }

    /// How to score or choose the token at `position`.
    pub fn pick(&self, position: usize, history: &[u32]) -> Pick {
        let (sampling, target) = match (&self.rules.scoring, &self.early_sampling) {
            (Some(scoring), _) if position < self.prompt_tokens => (scoring, Some(history[position])),
            (_, Some(early)) if position < self.prompt_tokens + self.rules.min_tokens => (early, None),
            _ => (&self.sampling, None),
        };
        Pick { sampling: sampling.clone(), target }
    }

    /// Takes the result of the pick for `position`, and passes it on to the caller.
    pub fn record(&mut self, position: usize, picked: &mut Picked, tokenizer: &Tokenizer) -> Verdict {
        if self.rules.unread.bytes() > self.rules.max_unread_bytes {
            self.fail("too much of the reply is waiting to be read: read it as it comes".into());
        }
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

    /// Whether its reasoning may have to be closed within the next steps, which then need masks.
    pub fn is_near_budget(&self) -> bool {
        self.reasoning.as_ref().is_some_and(Course::is_near_budget)
    }

    /// Each drafted token needs a mask of its own, and only the first can close its reasoning.
    pub fn takes_drafts(&self) -> bool {
        self.constraint.as_ref().is_none_or(Constraint::takes_drafts) && !self.is_near_budget()
    }

    /// Narrows the mask of its next token to the one that closes its reasoning, if that is due and allowed.
    pub fn close_reasoning(&self, allowed: &mut [u32]) {
        let Some(token) = self.reasoning.as_ref().and_then(Course::forced_token) else { return };
        let (word, bit) = (token as usize / 32, 1 << (token % 32));
        if allowed.get(word).is_some_and(|word| word & bit != 0) {
            allowed.fill(0);
            allowed[word] = bit;
        }
    }

    /// Makes its next pick its last, unless it has ended already.
    pub fn fail(&mut self, message: String) {
        self.ending.get_or_insert(Message::Plain(Event::Failed(message)));
    }

    /// Gives up everything but its last message, and the way to send it. A job that did not stop ran out of length.
    pub fn end(self) -> (UnboundedSender<Message>, Message) {
        let length = self.finished(FinishReason::Length, 0);
        let message = self.ending.unwrap_or(length);
        self.rules.unread.add(&message);
        (self.caller.messages, message)
    }

    fn extend_reply(&mut self, id: u32, scores: Option<Scores>, tokenizer: &Tokenizer) {
        self.generated += 1;
        let is_stop_token = self.rules.stop_tokens.contains(&id);
        let has_text = !(is_stop_token || self.rules.skip_special_tokens && tokenizer.is_special(id));
        let bytes = tokenizer.token_bytes(id);
        let before_answer = self.reasoning.as_mut().map_or(0, |course| course.advance(id, bytes));
        if before_answer > 0 || !has_text && self.rules.markers.contains(&id) {
            self.stop_strings.restart();
        }
        let bytes = if has_text && !self.stop_strings.is_empty() { &bytes[before_answer..] } else { &[] };
        let Scan { stopped, held_bytes } = self.stop_strings.scan(bytes, self.generated > self.rules.min_tokens);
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
        self.rules.unread.add(&message);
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
            ..Sampling::default()
        }
    };
    // Finite, so that a grammar which allows nothing else still gets a token.
    let suppressed = info.suppressed_tokens.iter().map(|&id| (id, -1e9));
    Sampling {
        repetition_penalty: params.repetition_penalty,
        frequency_penalty: params.frequency_penalty,
        presence_penalty: params.presence_penalty,
        bias: last_of_each(suppressed.chain(params.logit_bias.iter().copied())),
        ..choice
    }
}

fn last_of_each(bias: impl Iterator<Item = (u32, f32)>) -> Vec<(u32, f32)> {
    let mut by_id = BTreeMap::new();
    by_id.extend(bias);
    by_id.into_iter().collect()
}
