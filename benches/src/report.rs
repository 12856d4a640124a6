//! The results of `warpline bench`, in the shape of its JSON.

use std::time::Duration;

use serde::Serialize;
use warpline_engine::{Config, Engine, Info};

use crate::statistics::median;
use crate::{Kind, Method, Profile, Result, Workload, measure};

/// One run of the benchmark on one model and device.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// The card's or the processor's name.
    pub device: String,
    pub model: String,
    pub quant: String,
    pub tp: usize,
    /// The devices whose bandwidth the ranks share.
    pub device_count: usize,
    /// One device's read bandwidth, measured in this run.
    pub ceiling_gb_s: f64,
    pub datasheet_gb_s: Option<f64>,
    pub start_to_ready_s: f64,
    pub random_weights: bool,
    /// What a reader must know before quoting the figures.
    pub notes: Vec<String>,
    pub version: &'static str,
    pub results: Vec<Measurement>,
    pub skipped: Vec<Skipped>,
}

/// A workload's figure.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    #[serde(flatten)]
    pub workload: Workload,
    /// The median of `runs`.
    pub value: f64,
    pub unit: &'static str,
    pub runs: Vec<f64>,
    /// For a decode without speculation.
    #[serde(flatten)]
    pub bandwidth: Option<Bandwidth>,
    /// The all-reduces in a step, and their time in all, when there are several ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub all_reduces: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub all_reduce_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

/// How close a decode step comes to the speed of its bytes.
#[derive(Clone, Debug, Serialize)]
pub struct Bandwidth {
    pub step_us: f64,
    /// The weights, less the input embedding table and the experts that no token chose, and the batch's mean live KV.
    pub step_bytes: u64,
    pub gb_s: f64,
    /// As a share of the measured ceiling.
    pub bandwidth_utilization: f64,
    pub datasheet_utilization: Option<f64>,
}

/// A workload that has no figure.
#[derive(Clone, Debug, Serialize)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

impl Measurement {
    /// The mean number of different routed experts that a layer used in a decode step: what its other bytes leave.
    fn experts_per_layer(&self, info: &Info) -> Option<f64> {
        let ((layers, bytes), step_bytes) = (info.experts()?, self.bandwidth.as_ref()?.step_bytes);
        Some((step_bytes - self.workload.fixed_step_bytes(info)) as f64 / (layers * bytes) as f64)
    }
}

impl Report {
    /// Measures the device's ceiling, for an engine that was loaded from `config` in `start_to_ready`.
    pub fn begin(engine: &Engine, config: &Config, method: &Method, start_to_ready: Duration) -> Result<Self> {
        let info = engine.info();
        let named = config.devices.as_deref().unwrap_or_default();
        let repeated = (0..named.len()).filter(|&index| named[..index].contains(&named[index])).count();
        let is_split = info.tp > 1 && !config.ranks.shard_alone;
        let notes = [
            (info.is_random, "The weights are random, in a real model's shape: they measure speed and nothing else."),
            (repeated > 0, "Ranks share a card, which tests results: this is not the speed of several cards."),
            (info.tp > 1 && !is_split, "Only rank 0's shard ran, with no all-reduce: this is not a whole model."),
            (method.sampling.temperature > 0.0, "Tokens were sampled, not chosen greedily."),
            (method.speculates, "Speculation was on, and its gain on random prompts says little about real text."),
        ];
        Ok(Self {
            device: info.device.name.clone(),
            model: info.model.clone(),
            quant: info.quant.clone(),
            tp: info.tp,
            // A shard that runs alone reads its own share of the bytes, so it counts as all the shards' devices.
            device_count: if is_split && !info.device.is_gpu { 1 } else { info.tp.saturating_sub(repeated).max(1) },
            ceiling_gb_s: engine.read_ceiling_gb_s()?,
            datasheet_gb_s: info.device.datasheet_gb_s,
            start_to_ready_s: start_to_ready.as_secs_f64(),
            random_weights: info.is_random,
            notes: notes.iter().filter(|(applies, _)| *applies).map(|&(_, note)| note.to_owned()).collect(),
            version: env!("CARGO_PKG_VERSION"),
            results: Vec::new(),
            skipped: Vec::new(),
        })
    }

    /// Times `workload`, or finds why it cannot run. Adds the outcome to the report, and returns it as text.
    pub fn measure(&mut self, engine: &Engine, workload: Workload, method: &Method) -> Result<String> {
        if let Some(reason) = workload.obstacle(engine.info()) {
            return Ok(self.skip(workload, reason));
        }
        let measure::Runs { figures: runs, experts, .. } = measure::runs(engine, &workload, method)?;
        let value = median(&runs);

        let wants_profile = method.profile || self.tp > 1;
        let profile = if wants_profile { Profile::measure(engine, &workload, self.ceiling_gb_s)? } else { None };
        let (all_reduces, all_reduce_us) = profile.as_ref().filter(|_| self.tp > 1).map(Profile::all_reduces).unzip();
        let measurement = Measurement {
            value,
            unit: workload.unit(),
            runs,
            bandwidth: (workload.kind == Kind::Decode && !method.speculates).then(|| {
                let expert_bytes = engine.info().experts().map_or(0.0, |(_, bytes)| experts * bytes as f64);
                self.bandwidth(
                    workload.fixed_step_bytes(engine.info()) + expert_bytes as u64,
                    workload.batch as f64 / value,
                )
            }),
            all_reduces,
            all_reduce_us,
            profile: profile.filter(|_| method.profile),
            workload,
        };
        let mut text = measurement.to_string();
        if let Some(experts) = measurement.experts_per_layer(engine.info()) {
            text.insert_str(text.find('\n').map_or(0, |end| end + 1), &format!("    {experts:.1} experts a layer\n"));
        }
        self.results.push(measurement);
        Ok(text)
    }

    /// The report as JSON, where a decode result on a mixture of experts also has `experts_per_layer`.
    pub fn to_json(&self, info: &Info) -> serde_json::Value {
        let mut json = serde_json::json!(self);
        for (index, measurement) in self.results.iter().enumerate() {
            if let Some(experts) = measurement.experts_per_layer(info) {
                json["results"][index]["experts_per_layer"] = experts.into();
            }
        }
        json
    }

    fn skip(&mut self, workload: Workload, reason: String) -> String {
        let skipped = Skipped { name: workload.name, reason };
        let text = skipped.to_string();
        self.skipped.push(skipped);
        text
    }

    fn bandwidth(&self, step_bytes: u64, step_seconds: f64) -> Bandwidth {
        let gb_s = step_bytes as f64 / step_seconds / 1e9;
        let share_of = |device_gb_s: f64| gb_s / (device_gb_s * self.device_count as f64);
        Bandwidth {
            step_us: step_seconds * 1e6,
            step_bytes,
            gb_s,
            bandwidth_utilization: share_of(self.ceiling_gb_s),
            datasheet_utilization: self.datasheet_gb_s.map(share_of),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utilization_is_over_all_devices() {
        let report =
            Report { device_count: 2, ceiling_gb_s: 3000.0, datasheet_gb_s: Some(4000.0), ..Report::default() };
        let bandwidth = report.bandwidth(1_500_000_000_000, 0.5);
        assert_eq!((bandwidth.bandwidth_utilization, bandwidth.datasheet_utilization), (0.5, Some(0.375)));
    }
}
