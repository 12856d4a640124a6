//! What to load, where, and within which limits.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use warpline_kernels::cuda::OtherCard;
use warpline_kernels::{KvDtype, MOST_DRAFTS};
use warpline_models::Scheme;

use crate::RankOptions;

/// The settings of an [`Engine`](crate::Engine). Only `model` has no usable default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// A Hugging Face id (`org/name[@revision]`), a folder, or `random:SHAPE`.
    pub model: String,
    /// Where the model runs.
    pub device: DeviceChoice,
    /// Quantize the weights while they load.
    pub quant: Option<Scheme>,
    /// The inputs that share a scale under [`Scheme::Int4`].
    /// With FP8, 128 gives a scale to each 128 outputs and inputs, as `--quant fp8-block` does.
    pub group_size: Option<usize>,
    /// The number of tensor-parallel ranks.
    pub tp: usize,
    /// The card of each local rank.
    pub devices: Option<Vec<usize>>,
    /// The most tokens in a prompt and its reply. By default the model's own limit, fitted to the cache.
    pub max_model_len: Option<usize>,
    /// The most requests that run at once.
    pub max_num_seqs: Option<usize>,
    /// The most tokens in a step, and so the size of a prefill chunk.
    pub max_num_batched_tokens: Option<usize>,
    /// The size of the KV cache. By default it is sized from free memory.
    pub kv_cache_tokens: Option<usize>,
    /// The share of a card's memory that weights and cache may fill.
    pub gpu_memory_utilization: f64,
    /// How keys and values are stored.
    pub kv_cache_dtype: KvDtype,
    /// Where drafts come from.
    pub speculate: Speculate,
    /// Make a request's tokens and log-probabilities independent of its batch, bit for bit. The CPU always is.
    pub deterministic: bool,
    /// Compute every prompt in full.
    pub no_prefix_cache: bool,
    /// Launch each kernel instead of replaying CUDA graphs.
    pub no_graphs: bool,
    /// Use only the kernels that every supported card has.
    pub portable_kernels: bool,
    /// Keep activations in bf16 where FP8 weights would have them rounded to FP8.
    pub no_fp8_activations: bool,
    /// Threads of the CPU backend.
    pub threads: Option<usize>,
    /// A Jinja file that replaces the checkpoint's chat template.
    pub chat_template: Option<PathBuf>,
    /// The most requests that may wait. One more gets [`Error::QueueFull`](crate::Error::QueueFull).
    pub max_queue: Option<usize>,
    /// How ranks find and watch each other.
    pub ranks: RankOptions,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model: String::new(),
            device: DeviceChoice::Auto,
            quant: None,
            group_size: None,
            tp: 1,
            devices: None,
            max_model_len: None,
            max_num_seqs: None,
            max_num_batched_tokens: None,
            kv_cache_tokens: None,
            gpu_memory_utilization: 0.9,
            kv_cache_dtype: KvDtype::default(),
            speculate: Speculate::Off,
            deterministic: false,
            no_prefix_cache: false,
            no_graphs: false,
            portable_kernels: false,
            no_fp8_activations: false,
            threads: None,
            chat_template: None,
            max_queue: None,
            ranks: RankOptions::default(),
        }
    }
}

/// Which kind of device to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceChoice {
    /// A GPU if there is one, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// A GPU, or an error.
    Cuda,
}

/// Speculative decoding. It changes speed, never output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Speculate {
    /// One token per request and step.
    #[default]
    Off,
    /// Where the latest tokens repeat earlier ones, draft what followed them then.
    Ngram,
}

/// Further settings, for [`Engine::load_with`](crate::Engine::load_with). The default changes nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Extras {
    /// Drafts on the device, in place of [`Config::speculate`].
    pub draft_with: Option<DraftWith>,
    /// The longest draft, of which up to 7 tokens count. By default 4, and 7 for n-grams.
    pub draft_tokens: Option<usize>,
    /// Makes every draft on the device that long, whatever it gains. For measuring.
    pub fixed_drafts: bool,
    /// Quantizes the output head.
    pub quant_head: Option<Scheme>,
    /// Runs the kernels and tiles of another card. For testing.
    pub as_card: Option<OtherCard>,
}

impl Extras {
    pub(crate) fn longest_draft(&self) -> usize {
        self.draft_tokens.unwrap_or(4).clamp(1, MOST_DRAFTS)
    }
}

/// What drafts on the device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DraftWith {
    /// The checkpoint's own MTP layer.
    Mtp,
    /// A smaller model of the same vocabulary, named as [`Config::model`] is.
    Model(String),
}
