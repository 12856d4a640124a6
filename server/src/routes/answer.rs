//! The stages that every generating route goes through, from a request's body to its answer.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::response::Response;
use warpline_engine::Grammar;

use crate::app::App;
use crate::error::Result;
use crate::field::Field;
use crate::lanes::Turn;
use crate::model::Model;
use crate::prompt::{Checked, Guidance};
use crate::reply::{self, Delta, Deltas, Format, Kept, Replies, json_response};
use crate::sampling::Settings;

/// Copying or writing this many bytes takes about as long as tokenizing one.
const BYTES_A_COST: usize = 16;

/// A request that is ready for the engine, but for its grammar.
pub(super) struct Job<F> {
    pub model: Arc<Model>,
    pub settings: Settings,
    pub prompts: Vec<Vec<u32>>,
    /// The replies to each prompt.
    pub n: usize,
    pub guidance: Guidance,
    pub stream: bool,
    pub format: F,
}

/// Whatever can be refused is refused before the first byte of the answer, so a stream gets a status too.
pub(super) async fn answer<P: 'static, F: Format>(
    app: Arc<App>,
    body: Body,
    parse: fn(&Field, usize) -> Result<P>,
    prepare: fn(P, &Arc<Model>, &Turn) -> Result<Job<F>>,
) -> Result<Response> {
    let arrived = Instant::now();
    let Job { model, mut settings, prompts, n, guidance, stream, mut format } = app.read(body, parse, prepare).await?;
    let Guidance { constraint, expect, reasoning, starts_text } = guidance;
    let mut kept = Kept::new(&app.answers)?;
    kept.add(format.opening_bytes())?;

    // Each reply has its prompt to itself.
    let prompt_bytes = prompts.iter().map(|prompt| size_of_val(&prompt[..])).sum::<usize>() * n;
    let request_bytes = prompt_bytes + settings.size_bytes() + expect.size_bytes();
    let mut share = app.requests.share(request_bytes + constraint.as_ref().map_or(0, Checked::size_bytes))?;
    if let Some(constraint) = constraint {
        let grammar = constraint.compile(model.engine.clone(), &app.grammars).await?;
        share.resize(request_bytes + grammar.as_ref().map_or(0, Grammar::size_bytes))?;
        settings.request.grammar = grammar;
    }
    let mut choices: Vec<_> = (0..prompts.len() * n).map(Delta::new).collect();
    let replies = Replies { settings, prompts, n, expect, reasoning, starts_text, share, kept };
    let own_app = app.clone();
    let submit = move |_: &Turn| Deltas::submit(own_app, model, replies, arrived);
    let mut deltas = app.text.run(request_bytes / BYTES_A_COST, submit).await?;
    if stream {
        return Ok(reply::stream::respond(deltas, format, app.options.stream_keep_alive));
    }

    while let Some(delta) = deltas.next_for(&mut format).await.transpose()? {
        format.gather(delta, &mut choices);
    }
    let (usage, kept) = (deltas.usage(), std::mem::replace(&mut deltas.kept, Kept::new(&app.answers)?));
    let cost = kept.bytes() / BYTES_A_COST;
    app.text.run(cost, move |_| kept.into_json(format.whole(choices, usage))).await.map(json_response)
}
