//! What `/metrics` reports.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use metrics::{Counter, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};
use warpline_engine::{Engine, PAGE_TOKENS, Stats};

const METADATA: Metadata = Metadata::new("warpline", Level::INFO, None);
const UPKEEP: Duration = Duration::from_secs(1);
const BUCKET_SECONDS: [f64; 18] =
    [0.0005, 0.001, 0.002, 0.004, 0.007, 0.01, 0.02, 0.04, 0.07, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
const DURATION: &str = "warpline_request_duration_seconds";
const DURATION_BUCKET_SECONDS: [f64; 15] =
    [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 400.0, 1200.0];
const FINISHED: &str = "warpline_requests_finished_total";

pub(crate) struct Metrics {
    recorder: PrometheusRecorder,
    ceiling_bytes_per_second: OnceLock<Option<f64>>,
    was_scraped: AtomicBool,
    pub queue_time: Histogram,
    pub time_to_first_token: Histogram,
    pub time_between_tokens: Histogram,
    pub request_duration: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS).and_then(|builder| {
            builder.set_buckets_for_metric(Matcher::Full(DURATION.into()), &DURATION_BUCKET_SECONDS)
        });
        let recorder = builder.expect("there are buckets").build_recorder();
        let histogram = |name: &'static str, help: &'static str| {
            recorder.describe_histogram(name.into(), None, help.into());
            recorder.register_histogram(&Key::from_static_name(name), &METADATA)
        };
        recorder.describe_counter("warpline_http_responses_total".into(), None, "Responses begun".into());
        recorder.describe_counter(FINISHED.into(), None, "Replies that have ended".into());
        let metrics = Self {
            request_duration: histogram(DURATION, "From arrival to a reply's last token"),
            queue_time: histogram("warpline_queue_time_seconds", "From submission to the first step"),
            time_to_first_token: histogram("warpline_time_to_first_token_seconds", "From arrival to the first token"),
            time_between_tokens: histogram("warpline_time_between_tokens_seconds", "From one token to the next"),
            ceiling_bytes_per_second: OnceLock::new(),
            was_scraped: AtomicBool::new(false),
            recorder,
        };
        metrics.set_utilization(0.0);
        // A rate needs a counter's zero.
        for reason in ["stop", "length", "tool_calls", "abort", "error"] {
            metrics.finished(reason).increment(0);
        }
        metrics
    }

    pub fn finished(&self, reason: &'static str) -> Counter {
        self.recorder.register_counter(&Key::from_parts(FINISHED, vec![Label::new("reason", reason)]), &METADATA)
    }

    /// The cache's labels are those that Kubernetes' inference gateway reads.
    pub fn describe_model(&self, name: &str, engine: &Engine) {
        let pages = engine.info().kv_cache_tokens / PAGE_TOKENS;
        let cache =
            vec![Label::new("block_size", PAGE_TOKENS.to_string()), Label::new("num_gpu_blocks", pages.to_string())];
        for (name, help, labels) in [
            ("warpline_model_info", "The model that is served", vec![Label::new("model_name", name.to_owned())]),
            ("warpline_cache_config_info", "The KV cache's tokens in a page, and its pages", cache),
        ] {
            self.recorder.describe_gauge(name.into(), None, help.into());
            self.recorder.register_gauge(&Key::from_parts(name, labels), &METADATA).set(1.0);
        }
    }

    /// Only the first call measures. That takes the engine a moment on a GPU, and a second on the CPU.
    pub fn measure_ceiling(&self, engine: &Engine) -> Option<f64> {
        *self.ceiling_bytes_per_second.get_or_init(|| {
            let gb_s = engine.read_ceiling_gb_s().inspect_err(|error| tracing::warn!("no bandwidth ceiling: {error}"));
            let ceiling = gb_s.ok()? * 1e9;
            self.gauge("warpline_bandwidth_ceiling_bytes_per_second", "One device's measured read bandwidth", ceiling);
            Some(ceiling)
        })
    }

    pub fn count_response(&self, route: String, status: u16) {
        let labels = vec![Label::new("route", route), Label::new("status", status.to_string())];
        let key = Key::from_parts("warpline_http_responses_total", labels);
        self.recorder.register_counter(&key, &METADATA).increment(1);
    }

    pub fn render(&self, engine: Option<&Engine>) -> String {
        self.was_scraped.store(true, Ordering::Relaxed);
        if let Some(engine) = engine {
            self.copy(&engine.stats(), engine.info().kv_cache_tokens);
            self.gauge("warpline_kv_cache_usage_ratio", "Share of the KV cache that is in use", engine.cache_usage());
        }
        self.recorder.handle().render()
    }

    fn copy(&self, stats: &Stats, kv_cache_tokens: usize) {
        for (name, help, value) in [
            ("warpline_requests_running", "Replies that hold pages", stats.running),
            ("warpline_requests_waiting", "Replies that are queued or preempted", stats.waiting),
            ("warpline_kv_pages_in_use", "Pages of live requests, not cached ones", stats.kv_pages_in_use),
            ("warpline_kv_cache_tokens", "Tokens that the KV cache holds", kv_cache_tokens),
        ] {
            self.gauge(name, help, value as f64);
        }
        for (name, help, value) in [
            ("warpline_prompt_tokens_total", "Tokens in prompts", stats.prompt_tokens),
            ("warpline_generation_tokens_total", "Tokens in replies", stats.generated_tokens),
            ("warpline_prefix_cache_hit_tokens_total", "Prompt tokens from the prefix cache", stats.cached_tokens),
            ("warpline_preemptions_total", "Times that a request gave up its pages", stats.preemptions),
            ("warpline_costly_masks_total", "Grammar masks that a reply sat out steps for", stats.costly_masks),
            ("warpline_draft_tokens_total", "Tokens drafted", stats.draft_tokens),
            ("warpline_accepted_draft_tokens_total", "Drafted tokens that were right", stats.accepted_draft_tokens),
            ("warpline_steps_total", "Steps run", stats.steps),
            ("warpline_draft_steps_total", "Steps that verified drafts", stats.draft_steps),
            ("warpline_bytes_moved_total", "Weights and KV that the steps had to read", stats.bytes_moved),
        ] {
            self.recorder.describe_counter(name.into(), None, help.into());
            self.recorder.register_counter(&Key::from_static_name(name), &METADATA).absolute(value);
        }
    }

    fn set_utilization(&self, share: f64) {
        self.gauge("warpline_bandwidth_utilization", "Share of the ceiling that the latest steps reached", share);
    }

    fn gauge(&self, name: &'static str, help: &'static str, value: f64) {
        self.recorder.describe_gauge(name.into(), None, help.into());
        self.recorder.register_gauge(&Key::from_static_name(name), &METADATA).set(value);
    }
}

/// Follows the bandwidth, and folds samples into their buckets, which would otherwise pile up until a scrape.
pub(crate) async fn keep_up(metrics: Arc<Metrics>, engine: Engine) {
    let (mut before, mut bytes_per_second) = (Stats::default(), 0.0);
    loop {
        tokio::time::sleep(UPKEEP).await;
        let now = engine.stats();
        let busy_seconds = now.busy.saturating_sub(before.busy).as_secs_f64();
        if busy_seconds > 0.0 {
            bytes_per_second = (now.bytes_moved - before.bytes_moved) as f64 / engine.info().tp as f64 / busy_seconds;
        }
        before = now;
        let (metrics, engine) = (metrics.clone(), engine.clone());
        let upkeep = tokio::task::spawn_blocking(move || {
            metrics.recorder.handle().run_upkeep();
            // The CPU's ceiling is costly to measure, so that waits until someone looks and nothing runs.
            let may_measure = metrics.was_scraped.load(Ordering::Relaxed) && busy_seconds == 0.0 && now.running == 0;
            if (may_measure || metrics.ceiling_bytes_per_second.get().is_some())
                && let Some(ceiling) = metrics.measure_ceiling(&engine)
            {
                metrics.set_utilization(bytes_per_second / ceiling);
            }
        });
        let _ = upkeep.await;
    }
}
