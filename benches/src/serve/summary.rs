//! The figures of a load test.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::Reply;
use crate::statistics::percentile;
use crate::text::{figure, row};

/// What a server did under a [`Load`](super::Load). Only complete replies count towards the rates and times.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub model: String,
    pub completed: usize,
    pub failed: usize,
    /// How often each failure happened.
    pub errors: BTreeMap<String, usize>,
    pub duration_s: f64,
    pub prompt_tokens: usize,
    /// By the server's usage, or else a token for each chunk.
    pub output_tokens: usize,
    /// Chunks that held a token. A server may join tokens, or hold back those with no text.
    pub chunks: usize,
    pub requests_per_s: f64,
    pub output_tokens_per_s: f64,
    pub first_token_ms: Option<Percentiles>,
    /// From one chunk to the next.
    pub between_tokens_ms: Option<Percentiles>,
    pub whole_reply_ms: Option<Percentiles>,
}

/// A distribution of times.
#[derive(Debug, Serialize)]
pub struct Percentiles {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Percentiles {
    /// In milliseconds, over pairs of a start and an end.
    fn of(spans: impl Iterator<Item = (Instant, Instant)>) -> Option<Self> {
        let mut times: Vec<f64> = spans.map(|(start, end)| (end - start).as_secs_f64() * 1e3).collect();
        times.sort_by(f64::total_cmp);
        let max = *times.last()?;
        let [p50, p90, p99] = [0.5, 0.9, 0.99].map(|share| percentile(&times, share));
        Some(Self { mean: times.iter().sum::<f64>() / times.len() as f64, p50, p90, p99, max })
    }
}

impl Summary {
    pub(super) fn new(model: String, outcomes: Vec<Result<Reply, String>>, duration: Duration) -> Self {
        let (mut replies, mut errors) = (Vec::new(), BTreeMap::new());
        for outcome in outcomes {
            match outcome {
                Ok(reply) => replies.push(reply),
                Err(error) => *errors.entry(error).or_default() += 1,
            }
        }
        let output_tokens: usize = replies.iter().map(|reply| reply.output_tokens).sum();
        let gaps = replies.iter().flat_map(|reply| reply.arrivals.windows(2)).map(|pair| (pair[0], pair[1]));
        Self {
            model,
            completed: replies.len(),
            failed: errors.values().sum(),
            errors,
            duration_s: duration.as_secs_f64(),
            prompt_tokens: replies.iter().map(|reply| reply.prompt_tokens).sum(),
            output_tokens,
            chunks: replies.iter().map(|reply| reply.arrivals.len()).sum(),
            requests_per_s: replies.len() as f64 / duration.as_secs_f64(),
            output_tokens_per_s: output_tokens as f64 / duration.as_secs_f64(),
            first_token_ms: Percentiles::of(
                replies.iter().filter_map(|reply| Some((reply.sent, *reply.arrivals.first()?))),
            ),
            between_tokens_ms: Percentiles::of(gaps),
            whole_reply_ms: Percentiles::of(replies.iter().map(|reply| (reply.sent, reply.ended))),
        }
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        const WIDTHS: [usize; 6] = [14, 8, 8, 8, 8, 8];
        writeln!(f, "model           {}", self.model)?;
        writeln!(
            f,
            "requests        {} complete and {} failed in {:.2} s",
            self.completed, self.failed, self.duration_s
        )?;
        writeln!(f, "tokens          {} in, {} out in {} chunks", self.prompt_tokens, self.output_tokens, self.chunks)?;
        let (tokens, requests) = (figure(self.output_tokens_per_s), figure(self.requests_per_s));
        writeln!(f, "throughput      {tokens} output tokens/s, {requests} requests/s\n")?;
        writeln!(f, "{}", row(&["ms", "mean", "p50", "p90", "p99", "max"], &WIDTHS))?;
        for (name, times) in [
            ("first token", &self.first_token_ms),
            ("between tokens", &self.between_tokens_ms),
            ("whole reply", &self.whole_reply_ms),
        ] {
            if let Some(times) = times {
                let figures = [times.mean, times.p50, times.p90, times.p99, times.max].map(figure);
                writeln!(f, "{}", row(&[&[name.to_owned()], &figures[..]].concat(), &WIDTHS))?;
            }
        }
        self.errors.iter().try_for_each(|(error, count)| writeln!(f, "{count} failed: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_come_from_complete_replies() {
        let sent = Instant::now();
        let at = |seconds| sent + Duration::from_secs(seconds);
        let reply =
            Reply { sent, arrivals: vec![at(2), at(3), at(6)], ended: at(7), prompt_tokens: 9, output_tokens: 4 };
        let summary = Summary::new(String::new(), vec![Ok(reply), Err("429".into())], Duration::from_secs(8));
        assert_eq!((summary.completed, summary.failed, summary.output_tokens_per_s), (1, 1, 0.5));
        let medians = [summary.first_token_ms, summary.between_tokens_ms, summary.whole_reply_ms];
        assert_eq!(medians.map(|times| times.unwrap().p50), [2000.0, 2000.0, 7000.0]);
    }
}
