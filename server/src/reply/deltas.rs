//! The engine's events for all of a request's choices, as one stream of what is new.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use axum::http::StatusCode;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt};
use warpline_engine::{Event, FinishReason, MAX_TOP_LOGPROBS, Reasoning, Scores, Submission};

use super::Format;
use super::kept::Kept;
use crate::app::{App, Phase};
use crate::budget::Share;
use crate::error::{ApiError, Result};
use crate::json::escaped_bytes;
use crate::model::Model;
use crate::sampling::Settings;
use crate::syntax::{Expect, Parser, Part, Start};

/// Of events that the engine holds for a client that reads too slowly: about a million tokens without logprobs.
const MAX_UNREAD_BYTES: usize = 64 << 20;
/// The scores of a prompt come as one event, with at most this much for each token.
const PROMPT_SCORE_BYTES: usize = 40 + 8 * MAX_TOP_LOGPROBS;
/// Of a call's JSON as values, less its name and arguments.
const CALL_BYTES: usize = 1024;

/// What one choice has added.
#[derive(Debug, Default)]
pub(crate) struct Delta {
    pub choice: usize,
    /// Of the prompt's tokens after the first, in a choice's first delta, if they were asked for.
    pub prompt_scores: Vec<Scores>,
    pub parts: Vec<Part>,
    pub token_ids: Vec<u32>,
    /// The new tokens, if their scores were asked for.
    pub scored: Vec<(u32, Scores)>,
    /// Whether its token is part of the reasoning or of its marks.
    pub is_reasoning: bool,
    pub finish: Option<Finish>,
    /// The stop string that it finished with.
    pub stop_string: Option<String>,
    /// Of the whole request, so far.
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Finish {
    Stop,
    Length,
    ToolCalls,
}

/// Each prompt counts once, however many replies it has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
}

impl Delta {
    pub fn new(choice: usize) -> Self {
        Self { choice, ..Self::default() }
    }

    /// The length of its text as JSON.
    pub fn text_bytes(&self) -> usize {
        let bytes = |part: &Part| match part {
            Part::Reasoning(text) | Part::Content(text) | Part::Arguments(text) => escaped_bytes(text.as_bytes()),
            Part::Call(name) => CALL_BYTES + name.len(),
        };
        self.parts.iter().map(bytes).sum()
    }

    pub fn append(&mut self, later: Self) {
        self.prompt_scores.extend(later.prompt_scores);
        self.token_ids.extend(later.token_ids);
        self.scored.extend(later.scored);
        (self.finish, self.stop_string) = (later.finish, later.stop_string);
        later.parts.into_iter().for_each(|part| part.append_to(&mut self.parts));
    }
}

/// The replies that a request asks for, and the memory that it has been given.
pub(crate) struct Replies {
    pub settings: Settings,
    pub prompts: Vec<Vec<u32>>,
    pub n: usize,
    pub expect: Expect,
    pub reasoning: Option<Reasoning>,
    /// Whether a space that the tokenizer puts before a text's first word is dropped.
    pub starts_text: bool,
    pub share: Share,
    pub kept: Kept,
}

/// Ends when every choice has finished, or with an error. Dropping it cancels the choices and logs the outcome.
pub(crate) struct Deltas {
    pub kept: Kept,
    _share: Share,
    app: Arc<App>,
    model: Arc<Model>,
    events: SelectAll<BoxStream<'static, (usize, Event, Option<String>)>>,
    stopped: BoxFuture<'static, ()>,
    choices: Vec<Choice>,
    n: usize,
    unfinished: usize,
    has_grammar: bool,
    usage: Usage,
    arrived: Instant,
    first_token_ms: Option<u64>,
    failure: Option<&'static str>,
    span: tracing::Span,
}

struct Choice {
    parser: Parser,
    /// Whether no text has come yet, and the first may have a space of the tokenizer's before it.
    is_at_start: bool,
    prompt_scores: Vec<Scores>,
    latest_token: Option<Instant>,
}

impl Deltas {
    pub fn submit(app: Arc<App>, model: Arc<Model>, replies: Replies, arrived: Instant) -> Result<Self> {
        let Replies { settings, prompts, n, expect, reasoning, starts_text, share, mut kept } = replies;
        let Settings { mut request, cache_salt, priority } = settings;
        request.sampling.seed = request.sampling.seed.or_else(|| model.next_seed());
        let stops: Arc<[String]> = request.stop.clone().into();
        let prompt_tokens = prompts.iter().map(Vec::len).sum();
        let (skips_special, has_grammar) = (request.skip_special_tokens, request.grammar.is_some());
        let scored_tokens = request.prompt_logprobs.and(prompts.iter().map(Vec::len).max()).unwrap_or(0);
        let max_unread_bytes = MAX_UNREAD_BYTES + scored_tokens * PROMPT_SCORE_BYTES;
        let mut submission =
            Submission::new(request).priority(priority).prompts(prompts).replies(n).max_unread_bytes(max_unread_bytes);
        if let Some(salt) = cache_salt {
            submission = submission.cache_salt(salt.as_bytes());
        }
        if let Some(reasoning) = reasoning {
            submission = submission.reasoning(reasoning);
        }
        if expect.start != Start::Verbatim {
            submission = submission.markers(model.prompter.syntax.marker_ids());
        }
        let generations = model.engine.submit_with(submission)?;
        let choice = |_| Choice {
            parser: Parser::new(model.prompter.syntax.clone(), expect.clone(), !skips_special),
            is_at_start: starts_text,
            prompt_scores: Vec::new(),
            latest_token: None,
        };
        let choices: Vec<_> = (0..generations.len()).map(choice).collect();
        kept.add(choices.iter().map(|choice| choice.parser.held_bytes()).sum())?;
        let events = generations.into_iter().enumerate().map(|(index, mut generation)| {
            let stops = stops.clone();
            let next = move |context: &mut Context| {
                let event = std::task::ready!(generation.poll_next(context));
                let cut = generation.cut_bytes();
                let found = stops.iter().filter(|stop| cut.starts_with(stop.as_bytes())).min_by_key(|stop| stop.len());
                Poll::Ready(event.map(|event| (index, event, found.cloned())))
            };
            stream::poll_fn(next).boxed()
        });
        Ok(Self {
            kept,
            _share: share,
            events: events.collect(),
            stopped: app.reached(Phase::Stopped).boxed(),
            unfinished: choices.len(),
            usage: Usage { prompt_tokens, ..Usage::default() },
            first_token_ms: None,
            failure: None,
            span: tracing::Span::current(),
            app,
            model,
            choices,
            n,
            has_grammar,
            arrived,
        })
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    fn take(&mut self, index: usize, event: Event, stop_string: Option<String>) -> Result<Option<Delta>> {
        let (choice, metrics) = (&mut self.choices[index], &self.app.metrics);
        let (mut delta, held_bytes) = (Delta::new(index), choice.parser.held_bytes());
        match event {
            Event::Started { cached_tokens, queued } => {
                metrics.queue_time.record(queued);
                self.usage.cached_tokens += if index.is_multiple_of(self.n) { cached_tokens } else { 0 };
                return Ok(None);
            }
            Event::PromptScores(scores) => {
                choice.prompt_scores.extend(scores);
                return Ok(None);
            }
            Event::Token { id, mut text, scores } => {
                let now = Instant::now();
                match choice.latest_token.replace(now) {
                    Some(latest) => metrics.time_between_tokens.record(now - latest),
                    None => metrics.time_to_first_token.record(now - self.arrived),
                }
                self.first_token_ms.get_or_insert_with(|| (now - self.arrived).as_millis() as u64);

                let tokenizer = self.model.engine.tokenizer();
                if choice.is_at_start && !(text.is_empty() && tokenizer.is_special(id)) {
                    // SentencePiece's decoder drops the space of a text's first word, and byte-level ones do not.
                    let is_dropped = text.starts_with(' ')
                        && tokenizer.decode(&[id], false).is_ok_and(|alone| !alone.starts_with(' '));
                    text.drain(..usize::from(is_dropped));
                    choice.is_at_start = false;
                }
                let was_thinking = choice.parser.is_thinking();
                delta.parts = choice.parser.push(id, text);
                delta.is_reasoning = was_thinking || choice.parser.is_thinking();
                delta.token_ids.push(id);
                delta.scored.extend(scores.map(|scores| (id, scores)));
                self.usage.completion_tokens += 1;
                self.usage.reasoning_tokens += usize::from(delta.is_reasoning);
            }
            Event::Finished { reason, text, .. } => {
                delta.parts = choice.parser.finish(&text, reason == FinishReason::Length || stop_string.is_some());
                delta.stop_string = stop_string;
                let (finish, label) = match reason {
                    FinishReason::Length => (Finish::Length, "length"),
                    FinishReason::Stop if choice.parser.has_whole_calls() => (Finish::ToolCalls, "tool_calls"),
                    FinishReason::Stop => (Finish::Stop, "stop"),
                };
                delta.finish = Some(finish);
                metrics.finished(label).increment(1);
                metrics.request_duration.record(self.arrived.elapsed());
                self.unfinished -= 1;
            }
            Event::Failed(cause) => return Err(self.error(cause)),
        }
        self.kept.replace(held_bytes, choice.parser.held_bytes())?;
        delta.prompt_scores = std::mem::take(&mut choice.prompt_scores);
        Ok(Some(Delta { usage: self.usage, ..delta }))
    }

    /// A reply can fail alone. Under a grammar that is the request's doing, and sending it again will not help.
    fn error(&self, cause: String) -> ApiError {
        match self.model.engine.failure() {
            Some(_) => ApiError::engine_failed(StatusCode::INTERNAL_SERVER_ERROR, &cause),
            None if self.has_grammar => ApiError::new(StatusCode::BAD_REQUEST, "reply_failed", cause),
            None => ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "reply_failed", cause),
        }
    }

    fn poll_delta(&mut self, context: &mut Context) -> Poll<Result<Delta>> {
        while let Poll::Ready(event) = self.events.poll_next_unpin(context) {
            let (index, event, stop_string) =
                event.unwrap_or((0, Event::Failed("it left a reply unfinished".into()), None));
            if let Some(delta) = self.take(index, event, stop_string).transpose() {
                return Poll::Ready(delta);
            }
        }
        // An engine whose GPU has hung cannot end its replies itself.
        let stopped = self.stopped.poll_unpin(context);
        stopped
            .map(|()| Err(self.model.engine.failure().map_or_else(ApiError::shutting_down, |cause| self.error(cause))))
    }

    /// The next delta, once there is memory for what `format` keeps of it. Cancel-safe.
    pub fn next_for<F: Format>(&mut self, format: &mut F) -> impl Future<Output = Option<Result<Delta>>> {
        poll_fn(move |context| {
            if self.unfinished == 0 || self.failure.is_some() {
                return Poll::Ready(None);
            }
            self.poll_delta(context).map(|delta| {
                let delta = delta.and_then(|delta| self.kept.add(format.kept_bytes(&delta)).map(|()| delta));
                if let Err(error) = &delta {
                    self.failure = Some(error.code.unwrap_or("failed"));
                    self.events.clear();
                }
                Some(delta)
            })
        })
    }
}

impl Drop for Deltas {
    fn drop(&mut self) {
        let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = self.usage;
        let outcome = self.failure.unwrap_or(if self.unfinished == 0 { "finished" } else { "client_left" });
        let (first_token_ms, ms) = (self.first_token_ms, self.arrived.elapsed().as_millis() as u64);
        self.app
            .metrics
            .finished(if self.failure.is_some() { "error" } else { "abort" })
            .increment(self.unfinished as u64);
        let _request = self.span.enter();
        tracing::info!(outcome, prompt_tokens, cached_tokens, completion_tokens, first_token_ms, ms, "replied");
    }
}
