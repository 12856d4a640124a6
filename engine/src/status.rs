//! What an engine is, and what it is doing.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use warpline_kernels::Device;

use crate::caches::Caches;
use crate::queue::{Load, Queue};

/// What was loaded, and the limits that came of it.
#[derive(Clone, Debug)]
pub struct Info {
    /// The model as it was named.
    pub model: String,
    /// Whether the weights are random, and so only good for measuring.
    pub is_random: bool,
    /// What the first rank runs on.
    pub device: Device,
    /// Why that device was chosen.
    pub device_reason: String,
    /// The format of the weights; `none` if they are not quantized.
    pub quant: String,
    /// The number of tensor-parallel ranks.
    pub tp: usize,
    /// The most tokens in a prompt and its reply.
    pub max_model_len: usize,
    /// The most requests that run at once.
    pub max_num_seqs: usize,
    /// The most tokens in a step.
    pub max_num_batched_tokens: usize,
    /// Every token id is below this.
    pub vocabulary: usize,
    /// The tokens that end a reply.
    pub eos_token_ids: Vec<u32>,
    /// What `generation_config.json` says of sampling, by its own keys. The engine does not apply it.
    pub sampling_defaults: serde_json::Map<String, serde_json::Value>,
    /// The tokens that the KV cache holds. Layers with a window keep only the latest of each sequence.
    pub kv_cache_tokens: usize,
    /// The weights that a step reads, over all ranks, beside any routed experts.
    pub step_weight_bytes: usize,
    /// The keys and values of one token.
    pub kv_bytes_per_token: usize,
    pub(crate) suppressed_tokens: Vec<u32>,
    pub(crate) experts: (usize, usize),
    pub(crate) caches: Caches,
}

impl Info {
    /// The keys and values that a step must read for these positions of one sequence, and the recurrent state that
    /// it reads and writes.
    pub fn kv_bytes_read(&self, positions: Range<usize>) -> usize {
        self.caches.bytes_read(positions)
    }

    /// The layers that have routed experts and the bytes of one such expert, if the model has any.
    pub fn experts(&self) -> Option<(usize, usize)> {
        Some(self.experts).filter(|&(layers, _)| layers > 0)
    }

    /// Whether the KV cache has room for so many sequences of this length at once.
    pub fn cache_holds(&self, sequences: usize, tokens: usize) -> bool {
        self.caches.hold(sequences, tokens)
    }
}

/// Gauges, and counters since the engine started, as of the latest step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// Requests that hold pages.
    pub running: usize,
    /// Requests that have not started, or were preempted.
    pub waiting: usize,
    /// Pages of live requests, in all cache groups; cached pages do not count.
    pub kv_pages_in_use: usize,
    /// Steps run.
    pub steps: u64,
    /// Tokens in the prompts of the requests that started.
    pub prompt_tokens: u64,
    /// Those of them that the prefix cache supplied.
    pub cached_tokens: u64,
    /// Tokens in replies.
    pub generated_tokens: u64,
    /// Times that a request gave up its pages.
    pub preemptions: u64,
    /// Masks that were so costly that their reply sat out steps for them.
    pub costly_masks: u64,
    /// Steps that verified drafts.
    pub draft_steps: u64,
    /// Tokens drafted.
    pub draft_tokens: u64,
    /// Drafted tokens that were right.
    pub accepted_draft_tokens: u64,
    /// The least that the steps had to read: weights, and the keys and values that they attend to.
    pub bytes_moved: u64,
    /// Time with a step in flight.
    pub busy: Duration,
}

/// The state that the step loop shares with its callers.
#[derive(Default)]
pub(crate) struct Status {
    stats: Mutex<Stats>,
    pub queue: Queue,
    pub experts_read: AtomicU64,
    /// The bits of an `f64`.
    pub cache_usage: AtomicU64,
    pub drafts_paused: AtomicBool,
    pub failure: OnceLock<String>,
}

impl Status {
    pub fn stats(&self) -> Stats {
        let stats = *self.lock();
        Stats { waiting: self.queue.live().saturating_sub(stats.running), ..stats }
    }

    /// `pages` are those in use of the group that keeps every position. `started` has the keys of the replies that run
    /// for the first time.
    pub fn publish(&self, stats: Stats, pages: usize, started: &[u64]) {
        let running = Load { replies: stats.running, pages };
        self.queue.update(running, stats.waiting > 0, started);
        *self.lock() = stats;
    }

    /// Why the step loop no longer answers.
    pub fn why_gone(&self) -> String {
        self.failure.get().map_or("the engine was shut down", String::as_str).to_owned()
    }

    fn lock(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
