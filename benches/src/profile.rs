//! Where the time of one step goes.

use serde::Serialize;
use warpline_engine::{Engine, KernelTime};

use crate::{Kind, Result, Workload};

/// The forward pass of one step on rank 0, kernel by kernel.
#[derive(Clone, Debug, Serialize)]
pub struct Profile {
    pub sequences: usize,
    /// Tokens that the step computes for each sequence.
    pub new_tokens: usize,
    /// Positions that each sequence had before it.
    pub context_tokens: usize,
    /// The sum over the kernels.
    pub microseconds: f64,
    pub kernels: Vec<KernelShare>,
}

/// A kernel's time and rates.
#[derive(Clone, Debug, Serialize)]
pub struct KernelShare {
    #[serde(flatten)]
    pub time: KernelTime,
    pub share_of_step: f64,
    pub gb_s: f64,
    pub tflop_s: f64,
    /// Its GB/s as a share of the read ceiling.
    pub share_of_ceiling: f64,
}

impl Profile {
    /// Profiles the middle step of a decode, or the first chunk of a prompt. Throughput has no typical step.
    pub(crate) fn measure(engine: &Engine, workload: &Workload, ceiling_gb_s: f64) -> Result<Option<Self>> {
        let (new_tokens, context_tokens) = match workload.kind {
            Kind::Decode => (1, workload.mean_context_tokens() - 1),
            Kind::FirstToken => (workload.prompt_tokens.min(engine.info().max_num_batched_tokens), 0),
            Kind::Throughput => return Ok(None),
        };
        let sequences = workload.batch;
        let times = engine.profile(sequences, new_tokens, context_tokens)?;
        let microseconds = times.iter().map(|time| time.microseconds).sum();
        let kernels = times.into_iter().map(|time| KernelShare::new(time, microseconds, ceiling_gb_s)).collect();
        Ok(Some(Self { sequences, new_tokens, context_tokens, microseconds, kernels }))
    }

    /// The step's all-reduces: how many, and their microseconds in all.
    pub(crate) fn all_reduces(&self) -> (usize, f64) {
        let times = self.kernels.iter().map(|kernel| &kernel.time).filter(|time| time.name.starts_with("all_reduce"));
        times.fold((0, 0.0), |(count, total), time| (count + time.launches, total + time.microseconds))
    }
}

impl KernelShare {
    pub(crate) fn new(time: KernelTime, step_microseconds: f64, ceiling_gb_s: f64) -> Self {
        let ratio = |amount: f64, microseconds: f64| if microseconds > 0.0 { amount / microseconds } else { 0.0 };
        let gb_s = ratio(time.bytes as f64, time.microseconds) / 1e3;
        Self {
            share_of_step: ratio(time.microseconds, step_microseconds),
            gb_s,
            tflop_s: ratio(time.flops as f64, time.microseconds) / 1e6,
            share_of_ceiling: gb_s / ceiling_gb_s,
            time,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_come_from_totals() {
        let (bytes, flops) = (30_000_000, 4_000_000_000);
        let time = KernelTime { name: "linear".into(), launches: 2, microseconds: 20.0, bytes, flops };
        let share = KernelShare::new(time, 80.0, 3000.0);
        assert_eq!(
            (share.share_of_step, share.gb_s, share.tflop_s, share.share_of_ceiling),
            (0.25, 1500.0, 200.0, 0.5)
        );
    }
}
