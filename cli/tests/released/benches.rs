//! `warpline-benches`. [`crate::commands`] has the JSON of its reports.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value, json};
use warpline_benches::serve::{Load, Percentiles, Prompts, Summary};
use warpline_benches::{
    Bandwidth, Error, KernelRate, KernelReport, KernelShare, Kind, Measurement, Method, Profile, Report, Result,
    Skipped, Workload, html,
};
use warpline_engine::{Config, Engine, KernelTime, NoProgress, SamplingParams, Timing};

use crate::support::assert_has;

const _: () = {
    literal! { Workload { name: String, kind: Kind, batch: usize, prompt_tokens: usize, tokens: usize } }
    literal! { Method { repeats: usize, sampling: SamplingParams, speculates: bool, profile: bool } }
    literal! { Report {
        device: String, model: String, quant: String, tp: usize, device_count: usize, ceiling_gb_s: f64,
        datasheet_gb_s: Option<f64>, start_to_ready_s: f64, random_weights: bool, notes: Vec<String>,
        version: &'static str, results: Vec<Measurement>, skipped: Vec<Skipped>,
    } }
    literal! { Measurement {
        workload: Workload, value: f64, unit: &'static str, runs: Vec<f64>, bandwidth: Option<Bandwidth>,
        all_reduces: Option<usize>, all_reduce_us: Option<f64>, profile: Option<Profile>,
    } }
    literal! { Bandwidth {
        step_us: f64, step_bytes: u64, gb_s: f64, bandwidth_utilization: f64, datasheet_utilization: Option<f64>,
    } }
    literal! { Skipped { name: String, reason: String } }
    literal! { Profile {
        sequences: usize, new_tokens: usize, context_tokens: usize, microseconds: f64, kernels: Vec<KernelShare>,
    } }
    literal! { KernelShare { time: KernelTime, share_of_step: f64, gb_s: f64, tflop_s: f64, share_of_ceiling: f64 } }
    literal! { KernelReport { ceiling_gb_s: f64, results: Vec<KernelRate> } }
    literal! { KernelRate { timing: Timing, gb_s: f64, share_of_ceiling: f64, tflop_s: f64 } }
    literal! { Load {
        url: String, api_key: Option<String>, model: Option<String>, requests: usize, concurrency: Option<usize>,
        requests_per_s: Option<f64>, prompts: Prompts, prompt_tokens: usize, tokens: usize,
        fields: Map<String, Value>, timeout: Duration, seed: Option<u64>,
    } }
    literal! { Summary {
        model: String, completed: usize, failed: usize, errors: BTreeMap<String, usize>, duration_s: f64,
        prompt_tokens: usize, output_tokens: usize, chunks: usize, requests_per_s: f64, output_tokens_per_s: f64,
        first_token_ms: Option<Percentiles>, between_tokens_ms: Option<Percentiles>,
        whole_reply_ms: Option<Percentiles>,
    } }
    literal! { Percentiles { mean: f64, p50: f64, p90: f64, p99: f64, max: f64 } }

    variants! { Kind { Decode, FirstToken, Throughput } }
    variants! { Prompts { TokenIds, Text, Chat } }
    variants! { Error { Engine(cause: warpline_engine::Error), Failed(why: String) } }

    implements!([Clone + Debug + Serialize] for Report, Measurement, Bandwidth, Skipped, Profile, KernelShare);
    implements!([Clone + Debug + Eq + Serialize + FromStr<Err = String>] for Workload);
    implements!([Debug + Serialize] for KernelReport, KernelRate, Summary, Percentiles);
    implements!([Copy + Debug + Eq] for Kind, Prompts);
    implements!([Clone + Debug] for Method, Load);
    implements!([Display] for Measurement, Skipped, KernelReport, Summary);
    implements!([Default] for Report);
    implements!([std::error::Error + From<warpline_engine::Error> + Send + Sync] for Error);

    let _: fn(&Engine, &Config, &Method, Duration) -> std::result::Result<Report, Error> = Report::begin;
    let _: fn(usize, Option<&str>) -> Result<KernelReport> = KernelReport::measure;
    let _: fn(&Load) -> Result<Summary> = Load::run;
};

#[test]
fn a_workload_s_name_says_what_it_is() {
    for (name, shape, unit) in [
        ("decode_b8", (Kind::Decode, 8, 128, 256), "tokens/s"),
        ("decode_b2_long", (Kind::Decode, 2, 8192, 256), "tokens/s"),
        ("ttft_64", (Kind::FirstToken, 1, 64, 1), "ms"),
        ("throughput", (Kind::Throughput, 256, 512, 256), "tokens/s"),
    ] {
        let workload: Workload = name.parse().unwrap();
        assert_eq!((workload.kind, workload.batch, workload.prompt_tokens, workload.tokens), shape);
        assert_eq!(workload.unit(), unit);
    }
    assert!(Workload::defaults(false).iter().any(|workload| workload.name == "decode_b1"));
}

#[test]
fn a_report_takes_a_measurement_and_becomes_a_page() {
    let engine = Engine::load(&crate::engine::config("llama"), &NoProgress).unwrap();
    let method = Method { repeats: 1, sampling: SamplingParams::default(), speculates: false, profile: false };
    let mut report =
        Report { model: "tiny-llama".into(), tp: 1, device_count: 1, ceiling_gb_s: 10.0, ..Report::default() };
    let workload = "decode_b1".parse::<Workload>().unwrap().resized(Some(8), Some(4));
    assert!(report.measure(&engine, workload, &method).unwrap().contains("decode_b1"));
    assert!(report.results[0].value > 0.0 && report.results[0].workload.tokens == 4);
    assert!(report.heading().contains("tiny-llama") && html::page(&report).contains("decode_b1"));
}

#[test]
fn a_report_of_kernels_has_its_fields() {
    let shape = [("tokens", 1)].into();
    let timing = Timing { kernel: "k".into(), path: "p".into(), shape, microseconds: 1.0, bytes: 2, flops: 3 };
    let results = vec![KernelRate { timing, gb_s: 4.0, share_of_ceiling: 0.5, tflop_s: 6.0 }];
    let report = json!(KernelReport { ceiling_gb_s: 8.0, results });
    assert_has(&report, "ceiling_gb_s");
    assert_has(
        &report["results"][0],
        "kernel path shape/tokens microseconds bytes flops gb_s share_of_ceiling tflop_s",
    );
}
