//! From a prepared request to its answer, whole or streamed.

mod deltas;
pub(crate) mod logprobs;
mod scanner;
mod stream;

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Serialize;

use self::deltas::Deltas;
pub(crate) use self::deltas::{Delta, Finish, Usage};
pub(crate) use self::scanner::{Calls, Expect, Part, THINK, THINK_END};
pub(crate) use self::stream::Events;
use crate::app::{App, Model};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::prompt::Constraint;
use crate::sampling::Settings;

/// With more tokens than these, submitting a request or writing an answer's scores is large work.
const SMALL_PROMPT_TOKENS: usize = 1 << 16;
const SMALL_ANSWER_TOKENS: usize = 4096;

/// A request that is ready for the engine, but for its grammar.
pub(crate) struct Job<F> {
    pub model: Arc<Model>,
    pub settings: Settings,
    pub prompts: Vec<Vec<u32>>,
    /// The replies to each prompt.
    pub n: usize,
    pub constraint: Option<Constraint>,
    pub expect: Expect,
    pub stream: bool,
    pub format: F,
}

/// How one route writes its answers.
pub(crate) trait Format: Send + 'static {
    /// The JSON of an answer that is not streamed, from everything that each choice produced.
    fn whole(self, choices: Vec<Delta>, usage: Usage) -> Vec<u8>;
    fn open_stream(&mut self, _events: &mut Events) {}
    fn stream(&mut self, delta: Delta, events: &mut Events);
    fn close_stream(&mut self, usage: Usage, events: &mut Events);
    fn fail_stream(&mut self, error: &ApiError, events: &mut Events) {
        events.data(&error.body());
        events.done();
    }
}

/// Whatever can be refused is refused before the first byte of the answer, so a stream gets a status too.
pub(crate) async fn answer<F: Format>(
    app: Arc<App>,
    body: Body,
    prepare: fn(&Arc<Model>, &Field) -> Result<Job<F>>,
) -> Result<Response> {
    let arrived = Instant::now();
    let Job { model, mut settings, prompts, n, constraint, expect, stream, format } = app.read(body, prepare).await?;
    let mut choices: Vec<_> = (0..prompts.len() * n).map(Delta::new).collect();
    let prompt_tokens = prompts.iter().map(Vec::len).sum::<usize>() * n;
    let lane = if constraint.is_some() { &app.grammars } else { app.lane(prompt_tokens > SMALL_PROMPT_TOKENS) };
    let own_app = app.clone();
    let submit = move || {
        if let Some(constraint) = constraint {
            settings.request.grammar = Some(constraint.compile(&model.engine)?);
        }
        Deltas::submit(own_app, model, settings, prompts, n, &expect, arrived)
    };
    let mut deltas = lane.run(submit).await?;
    if stream {
        return Ok(stream::respond(deltas, format, app.options.stream_keep_alive));
    }

    while let Some(delta) = deltas.next().await.transpose()? {
        choices[delta.choice].append(delta);
    }
    let scored: usize = choices.iter().map(|choice| choice.prompt_scores.len() + choice.scored.len()).sum();
    let lane = app.lane(scored > SMALL_ANSWER_TOKENS);
    let usage = deltas.usage();
    Ok(json_response(lane.run(move || Ok(format.whole(choices, usage))).await?))
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("answers have only string keys")
}

pub(crate) fn json_response(json: Vec<u8>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}
