//! Timing a workload through the engine's public API.

use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use warpline_engine::{Engine, Event, Generation, Request, SamplingParams};

use crate::{Error, Kind, Result, Workload};

/// A warm-up has the workload's batch, but at most this many prompt tokens in all, and this many in a reply.
const WARM_UP_PROMPT_TOKENS: usize = 2048;
const WARM_UP_REPLY_TOKENS: usize = 8;

/// How workloads are run.
#[derive(Clone, Debug)]
pub struct Method {
    /// Timed runs of each workload, at least one. Their median is reported.
    pub repeats: usize,
    pub sampling: SamplingParams,
    /// Whether the engine drafts tokens, so that a step is no longer one token for each request.
    pub speculates: bool,
    /// Whether to time the kernels of each workload's step as well.
    pub profile: bool,
}

/// A workload's timed runs.
pub(crate) struct Runs {
    pub figures: Vec<f64>,
    /// The routed experts that a decode step read.
    pub experts: f64,
    /// In a run, on average.
    pub drafts: f64,
    pub accepted_drafts: f64,
}

/// They follow a warm-up.
pub(crate) fn runs(engine: &Engine, workload: &Workload, method: &Method) -> Result<Runs> {
    let mut rng = StdRng::seed_from_u64(0);
    let vocabulary = engine.info().vocabulary as u32;
    let mut seconds = |prompt_tokens: usize, reply_tokens: usize| {
        let requests = (0..workload.batch).map(|_| Request {
            prompt: (0..prompt_tokens).map(|_| rng.random_range(0..vocabulary)).collect(),
            max_tokens: Some(reply_tokens),
            ignore_eos: true,
            sampling: method.sampling.clone(),
            ..Request::default()
        });
        time_batch(engine, requests.collect(), reply_tokens)
    };

    let (prompt_tokens, reply_tokens) = (workload.prompt_tokens, workload.reply_tokens());
    seconds(prompt_tokens.min(WARM_UP_PROMPT_TOKENS.div_ceil(workload.batch)), reply_tokens.min(WARM_UP_REPLY_TOKENS))?;

    let timed_tokens = (workload.batch * workload.tokens) as f64;
    let (mut experts, before) = (0.0, engine.stats());
    let run = |_| {
        let Seconds { first, whole, experts_read } = seconds(prompt_tokens, reply_tokens)?;
        Ok(match workload.kind {
            // A run that stops at the first token cannot be slower than this one was to reach it, except by noise,
            // which would inflate the figure of a short run or turn it negative.
            Kind::Decode => {
                let prompts = seconds(prompt_tokens, 1)?;
                experts += experts_read.saturating_sub(prompts.experts_read) as f64 / workload.tokens as f64;
                timed_tokens / (whole - prompts.whole.min(first))
            }
            Kind::FirstToken => whole * 1e3,
            Kind::Throughput => timed_tokens / whole,
        })
    };
    let figures = (0..method.repeats).map(run).collect::<Result<_>>()?;
    let (after, repeats) = (engine.stats(), method.repeats as f64);
    Ok(Runs {
        figures,
        experts: experts / repeats,
        drafts: (after.draft_tokens - before.draft_tokens) as f64 / repeats,
        accepted_drafts: (after.accepted_draft_tokens - before.accepted_draft_tokens) as f64 / repeats,
    })
}

/// From submitting a batch until the last request has its first token, and until every reply is whole.
struct Seconds {
    first: f64,
    whole: f64,
    /// In that time.
    experts_read: u64,
}

fn time_batch(engine: &Engine, requests: Vec<Request>, reply_tokens: usize) -> Result<Seconds> {
    let (start, mut first, read_before) = (Instant::now(), None, engine.experts_read());
    let mut unfinished = engine.submit_all(requests)?;
    // Waiting on one request wakes this thread once a step, not once a token. Emptying the others' queues then,
    // while the next step runs, leaves nothing to read when the last one ends.
    while let Some(last) = unfinished.last_mut() {
        let event = last.blocking_next().ok_or_else(|| Error::Failed("the engine stopped during a run".into()))?;
        if matches!(event, Event::Token { .. }) {
            first.get_or_insert_with(|| start.elapsed());
        }
        if is_finished(event, reply_tokens)? {
            unfinished.pop();
        }
        for index in (0..unfinished.len()).rev() {
            if drain(&mut unfinished[index], reply_tokens)? {
                unfinished.remove(index);
            }
        }
    }
    Ok(Seconds {
        first: first.unwrap_or_default().as_secs_f64(),
        whole: start.elapsed().as_secs_f64(),
        experts_read: engine.experts_read() - read_before,
    })
}

/// Reads the events that are ready, and says whether the reply is complete.
fn drain(generation: &mut Generation, reply_tokens: usize) -> Result<bool> {
    while let Some(event) = generation.try_next() {
        if is_finished(event, reply_tokens)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_finished(event: Event, reply_tokens: usize) -> Result<bool> {
    match event {
        Event::Finished { completion_tokens, .. } if completion_tokens == reply_tokens => Ok(true),
        Event::Finished { completion_tokens, .. } => {
            Err(Error::Failed(format!("a reply ended after {completion_tokens} of its {reply_tokens} tokens")))
        }
        Event::Failed(message) => Err(Error::Failed(message)),
        _ => Ok(false),
    }
}
