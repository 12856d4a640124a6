//! From a prepared request to its answer, whole or streamed.

mod deltas;
mod kept;
pub(crate) mod logprobs;
mod stream;

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use warpline_engine::Grammar;

pub(crate) use self::deltas::{Delta, Finish, Usage};
use self::deltas::{Deltas, Replies};
use self::kept::Kept;
pub(crate) use self::kept::check_size;
pub(crate) use self::stream::Events;
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::lanes::Turn;
use crate::model::Model;
use crate::prompt::{Checked, Guidance};
use crate::sampling::Settings;

/// Copying or writing this many bytes takes about as long as tokenizing one.
pub(crate) const BYTES_A_COST: usize = 16;

/// A request that is ready for the engine, but for its grammar.
pub(crate) struct Job<F> {
    pub model: Arc<Model>,
    pub settings: Settings,
    pub prompts: Vec<Vec<u32>>,
    /// The replies to each prompt.
    pub n: usize,
    pub guidance: Guidance,
    pub stream: bool,
    pub format: F,
}

/// How one route writes its answers.
pub(crate) trait Format: Send + 'static {
    /// The memory that the answer takes before any token comes, as it is kept and as JSON.
    fn opening_bytes(&self) -> usize {
        0
    }
    /// The same for what `delta` adds, unless it is sent and forgotten.
    fn kept_bytes(&self, delta: &Delta) -> usize;
    /// Takes a delta of an answer that is not streamed.
    fn gather(&mut self, delta: Delta, choices: &mut [Delta]) {
        choices[delta.choice].append(delta);
    }
    /// The JSON of such an answer, from what was gathered.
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
pub(crate) async fn answer<P: 'static, F: Format>(
    app: Arc<App>,
    body: Body,
    parse: fn(&Field, usize) -> Result<P>,
    prepare: fn(P, &Arc<Model>, &Turn) -> Result<Job<F>>,
) -> Result<Response> {
    let arrived = Instant::now();
    let Job { model, mut settings, prompts, n, mut guidance, stream, mut format } =
        app.read(body, parse, prepare).await?;
    let mut kept = Kept::new(&app.answers)?;
    kept.add(format.opening_bytes())?;

    // Each reply has its prompt to itself.
    let prompt_bytes = prompts.iter().map(|prompt| size_of_val(&prompt[..])).sum::<usize>() * n;
    let request_bytes = prompt_bytes + settings.size_bytes() + guidance.expect.size_bytes();
    let constraint = guidance.constraint.take();
    let mut share = app.requests.share(request_bytes + constraint.as_ref().map_or(0, Checked::size_bytes))?;
    if let Some(constraint) = constraint {
        let grammar = constraint.compile(model.engine.clone(), &app.grammars).await?;
        share.resize(request_bytes + grammar.as_ref().map_or(0, Grammar::size_bytes))?;
        settings.request.grammar = grammar;
    }
    let mut choices: Vec<_> = (0..prompts.len() * n).map(Delta::new).collect();
    let replies = Replies { settings, prompts, n, guidance, share, kept };
    let own_app = app.clone();
    let submit = move |_: &Turn| Deltas::submit(own_app, model, replies, arrived);
    let mut deltas = app.text.run(request_bytes / BYTES_A_COST, submit).await?;
    if stream {
        return Ok(stream::respond(deltas, format, app.options.stream_keep_alive));
    }

    while let Some(delta) = deltas.next_for(&mut format).await.transpose()? {
        format.gather(delta, &mut choices);
    }
    let (usage, kept) = (deltas.usage(), std::mem::replace(&mut deltas.kept, Kept::new(&app.answers)?));
    let cost = kept.bytes() / BYTES_A_COST;
    app.text.run(cost, move |_| kept.into_json(format.whole(choices, usage))).await.map(json_response)
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("answers have only string keys")
}

pub(crate) fn json_response(json: Bytes) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}
