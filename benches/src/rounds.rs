//! What a round of speculation costs and gives, beside a plain step of the same engine.

use std::fmt;

use serde::Serialize;
use warpline_engine::Engine;

use crate::statistics::median;
use crate::{Method, Result, Workload, measure};

/// A round drafts and verifies once.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Rounds {
    /// Of plain decoding, with all work on drafts paused.
    pub step_us: f64,
    pub round_us: f64,
    /// For each request.
    pub drafts_per_round: f64,
    pub tokens_per_round: f64,
}

impl Rounds {
    /// Times a decode `workload` without drafts and with them.
    pub fn measure(engine: &Engine, workload: &Workload, method: &Method) -> Result<Self> {
        engine.pause_drafts(true);
        let plain = measure::runs(engine, workload, method);
        engine.pause_drafts(false);
        let (plain, drafting) = (plain?, measure::runs(engine, workload, method)?);
        let microseconds = |speeds: &[f64]| 1e6 * workload.batch as f64 / median(speeds);
        let tokens = (workload.batch * workload.tokens) as f64;
        let rounds = tokens - drafting.accepted_drafts;
        Ok(Self {
            step_us: microseconds(&plain.figures),
            round_us: microseconds(&drafting.figures) * tokens / rounds,
            drafts_per_round: drafting.drafts / rounds,
            tokens_per_round: tokens / rounds,
        })
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { step_us, round_us, drafts_per_round, tokens_per_round } = self;
        writeln!(
            formatter,
            "    a round takes {round_us:.0} µs, {:.2} times a plain step, and gives {tokens_per_round:.2} tokens for \
             {drafts_per_round:.2} drafts",
            round_us / step_us
        )
    }
}
