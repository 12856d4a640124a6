//! Loading a model while the user watches.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use warpline_engine::{Config, Engine, Extras, Progress};

/// Loads the model with progress bars, and logs which device it runs on and why.
pub fn load(config: &Config, extras: &Extras) -> anyhow::Result<Engine> {
    let started = Instant::now();
    let bars = Bars(Mutex::new(ProgressBar::hidden()));
    let engine = Engine::load_with(config, extras, &bars);
    bars.finish();
    let engine = engine?;
    let info = engine.info();
    let kind = if info.device.is_gpu { "cuda" } else { "cpu" };
    tracing::info!("running on {kind} ({}): {}", info.device.name, info.device_reason);
    tracing::info!(
        "loaded {} in {:.1} s: a context of {} tokens, a KV cache of {}",
        info.model,
        started.elapsed().as_secs_f64(),
        info.max_model_len,
        info.kv_cache_tokens
    );
    if info.is_random {
        tracing::warn!("the weights are random: this model is for measuring, and its output means nothing");
    }
    Ok(engine)
}

/// One bar at a time on stderr.
struct Bars(Mutex<ProgressBar>);

impl Bars {
    fn current(&self) -> MutexGuard<'_, ProgressBar> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Bars {
    fn start(&self, label: &str, total_bytes: u64) {
        self.finish();
        let style = ProgressStyle::with_template("{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}")
            .expect("the template is valid")
            .progress_chars("=> ");
        let label = label.replace(char::is_control, "?");
        let bar = ProgressBar::new(total_bytes).with_style(style).with_message(label.clone());
        if bar.is_hidden() {
            tracing::info!("{label} ({})", indicatif::HumanBytes(total_bytes));
        } else {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        *self.current() = bar;
    }

    fn advance(&self, bytes: u64) {
        self.current().inc(bytes);
    }

    fn finish(&self) {
        self.current().finish_and_clear();
    }
}
