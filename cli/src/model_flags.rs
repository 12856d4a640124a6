//! The flags of every command that loads a model.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use warpline_engine::{
    Config, DeviceChoice, DraftWith, Engine, Extras, KvDtype, OtherCard, RankOptions, Scheme, Secret, Speculate,
};

use crate::loading;
use crate::values::{address, positive, share};

/// What `serve` and `chat` load when no model is named.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// Where and how a model runs.
#[derive(clap::Args)]
#[command(next_help_heading = "Model and device")]
pub struct ModelFlags {
    /// Read more flags from this YAML file, as `name: value`; the command line wins
    // `arguments` has put its flags in its place before this is parsed.
    #[arg(long = "config", value_name = "FILE")]
    _config: Option<PathBuf>,
    /// Where to run; auto takes a GPU if one works, and cuda never falls back to the CPU
    #[arg(long, value_enum, default_value_t = DeviceFlag::Auto)]
    device: DeviceFlag,
    /// The GPUs to use, such as 0,1; naming one twice shares it between ranks, for testing
    #[arg(long, value_name = "ORDINALS", value_delimiter = ',')]
    devices: Option<Vec<usize>>,
    /// Split the model over N GPUs, or N processes on the CPU [default: as many as --devices names, or 1]
    #[arg(long, visible_alias = "tensor-parallel-size", value_name = "N", value_parser = positive)]
    tp: Option<usize>,
    /// Threads of the CPU backend [default: one for each core]
    #[arg(long, value_name = "N", value_parser = positive)]
    threads: Option<usize>,
    /// Quantize the weights while they load; a quantized checkpoint needs no flag. nvfp4 and q4_k_m are for random: models
    #[arg(long, value_enum, default_value_t = QuantFlag::None)]
    quant: QuantFlag,
    /// Weights that share a scale under --quant int4 [default: 128, else 64 or 32, whichever divides the width]
    #[arg(long, value_name = "N", value_parser = positive)]
    group_size: Option<usize>,
    /// Quantize the output head too
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = HeadFlag::None)]
    quant_head: HeadFlag,
    /// The most tokens in a prompt and its reply [default: the model's context, fitted to the KV cache]
    #[arg(long, value_name = "TOKENS", value_parser = positive)]
    max_model_len: Option<usize>,
    /// The most sequences in a step [default: 256 on a GPU, 64 on the CPU]
    #[arg(long, value_name = "N", value_parser = positive)]
    max_num_seqs: Option<usize>,
    /// The most tokens in a step; a longer prompt is read in chunks [default: 2304 on a GPU, 320 on the CPU]
    #[arg(long, value_name = "TOKENS", value_parser = positive)]
    max_num_batched_tokens: Option<usize>,
    /// The size of the KV cache [default: from free memory]
    #[arg(long, value_name = "TOKENS", value_parser = positive)]
    kv_cache_tokens: Option<usize>,
    /// The share of each GPU's memory that weights and KV cache may fill
    #[arg(long, value_name = "SHARE", default_value_t = Config::default().gpu_memory_utilization, value_parser = share)]
    gpu_memory_utilization: f64,
    /// How keys and values are stored; auto is bf16, and fp8 holds twice the tokens
    #[arg(long, value_name = "DTYPE", value_enum, default_value_t = KvDtypeFlag::Auto)]
    kv_cache_dtype: KvDtypeFlag,
    /// Draft tokens and verify them in one step: from the context, by the checkpoint's MTP layer, or by --draft-model
    #[arg(long, value_name = "METHOD", value_enum, default_value_t = SpeculateFlag::Off)]
    speculate: SpeculateFlag,
    /// A smaller model of the same vocabulary, for --speculate draft
    #[arg(long, value_name = "MODEL", required_if_eq("speculate", "draft"))]
    draft_model: Option<String>,
    /// The longest draft, of which up to 7 tokens count [default: 4, and 7 for ngram]
    #[arg(long, value_name = "N", value_parser = positive)]
    num_speculative_tokens: Option<usize>,
    /// Make a request's output bit-identical whatever else is in its batch
    #[arg(long)]
    deterministic: bool,
    /// Do not reuse the KV of prompts seen before
    #[arg(long)]
    no_prefix_cache: bool,
    /// Launch each kernel of each step instead of replaying CUDA graphs
    #[arg(long)]
    no_graphs: bool,
    /// Use only the kernels that every supported card has
    #[arg(long)]
    portable_kernels: bool,
    /// For testing, on Hopper: use the kernels and tiles that this card would get
    #[arg(long, value_name = "CARD", value_enum)]
    as_card: Option<CardFlag>,
    /// With FP8 weights, keep the activations of large steps in bf16: closer results, slower prefill
    #[arg(long)]
    no_fp8_activations: bool,
    /// A Jinja chat template to use instead of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    ranks: RankFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks under --tp")]
struct RankFlags {
    /// Wait here for ranks on other machines, each a `warpline worker --join`
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    listen: Option<String>,
    #[command(flatten)]
    secret: SecretFlag,
    /// With --listen, the ranks on this machine [default: as many as --devices names, or 1]
    #[arg(long, value_name = "N", value_parser = positive, requires = "listen")]
    local_ranks: Option<usize>,
    /// How long a rank may stay silent, or hold a step up, before it counts as lost; a single GPU too
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    #[arg(default_value_t = RankOptions::default().timeout.as_secs() as usize)]
    rank_timeout: usize,
    /// How long to wait for the other ranks to join, to load, and to warm up
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    #[arg(default_value_t = RankOptions::default().start_timeout.as_secs() as usize)]
    rank_start_timeout: usize,
}

/// The secret that rank 0 and its workers share.
#[derive(clap::Args)]
pub struct SecretFlag {
    /// What a worker must know to join; prefer the variable, since other users can see a command line
    #[arg(long = "rank-secret", value_name = "SECRET", env = "WARPLINE_RANK_SECRET", hide_env_values = true)]
    pub secret: Option<Secret>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceFlag {
    Auto,
    Cpu,
    #[value(alias = "gpu")]
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum QuantFlag {
    None,
    Int8,
    Int4,
    Fp8,
    Fp8Block,
    Nvfp4,
    #[value(name = "q4_k_m", alias = "Q4_K_M")]
    Q4KM,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvDtypeFlag {
    Auto,
    Fp8,
}

#[derive(Clone, Copy, ValueEnum)]
enum SpeculateFlag {
    Off,
    Ngram,
    Mtp,
    Draft,
}

#[derive(Clone, Copy, ValueEnum)]
enum HeadFlag {
    None,
    Int8,
    Fp8,
}

#[derive(Clone, Copy, ValueEnum)]
enum CardFlag {
    A100,
    Rtx3090,
    Rtx4090,
    Rtx5090,
    Spark,
}

impl ModelFlags {
    /// Loads `model` as these flags say.
    pub fn load(&self, model: &str) -> anyhow::Result<Engine> {
        loading::load(&self.config(model)?, &self.extras()?)
    }

    /// The engine's settings beyond its [configuration](Self::config).
    pub fn extras(&self) -> anyhow::Result<Extras> {
        let mut extras = Extras::default();
        extras.draft_with = match (self.speculate, &self.draft_model) {
            (SpeculateFlag::Draft, Some(model)) => Some(DraftWith::Model(model.clone())),
            (_, Some(_)) => anyhow::bail!("--draft-model needs --speculate draft"),
            (SpeculateFlag::Mtp, _) => Some(DraftWith::Mtp),
            _ => None,
        };
        if self.num_speculative_tokens.is_some() && matches!(self.speculate, SpeculateFlag::Off) {
            tracing::warn!("--num-speculative-tokens does nothing without --speculate");
        }
        extras.draft_tokens = self.num_speculative_tokens;
        extras.quant_head = match self.quant_head {
            HeadFlag::None => None,
            HeadFlag::Int8 => Some(Scheme::Int8),
            HeadFlag::Fp8 => Some(Scheme::Fp8),
        };
        extras.as_card = self.as_card.map(|card| match card {
            CardFlag::A100 => OtherCard::A100,
            CardFlag::Rtx3090 => OtherCard::Rtx3090,
            CardFlag::Rtx4090 => OtherCard::Rtx4090,
            CardFlag::Rtx5090 => OtherCard::Rtx5090,
            CardFlag::Spark => OtherCard::Spark,
        });
        Ok(extras)
    }

    /// The engine's configuration for `model`.
    pub fn config(&self, model: &str) -> anyhow::Result<Config> {
        let format = match self.quant {
            QuantFlag::Nvfp4 => Some("nvfp4"),
            QuantFlag::Q4KM => Some("q4_k_m"),
            _ => None,
        };
        if let Some(format) = format.filter(|_| !model.starts_with("random:")) {
            anyhow::bail!(
                "--quant {format} is only for `random:` models\n  \
                 a checkpoint that was published in that format needs no flag; to round another, try --quant int4"
            );
        }
        Ok(Config {
            model: format.map_or(model.to_owned(), |format| format!("{model}:{format}")),
            device: match self.device {
                DeviceFlag::Auto => DeviceChoice::Auto,
                DeviceFlag::Cpu => DeviceChoice::Cpu,
                DeviceFlag::Cuda => DeviceChoice::Cuda,
            },
            devices: self.devices.clone(),
            tp: self.tp.or(self.devices.as_ref().map(Vec::len)).unwrap_or(1),
            threads: self.threads,
            quant: match self.quant {
                QuantFlag::None | QuantFlag::Nvfp4 | QuantFlag::Q4KM => None,
                QuantFlag::Int8 => Some(Scheme::Int8),
                QuantFlag::Int4 => Some(Scheme::Int4),
                QuantFlag::Fp8 | QuantFlag::Fp8Block => Some(Scheme::Fp8),
            },
            group_size: self.group_size.or(matches!(self.quant, QuantFlag::Fp8Block).then_some(128)),
            max_model_len: self.max_model_len,
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            kv_cache_tokens: self.kv_cache_tokens,
            gpu_memory_utilization: self.gpu_memory_utilization,
            kv_cache_dtype: match self.kv_cache_dtype {
                KvDtypeFlag::Auto => KvDtype::Bf16,
                KvDtypeFlag::Fp8 => KvDtype::Fp8,
            },
            speculate: match self.speculate {
                SpeculateFlag::Off | SpeculateFlag::Mtp | SpeculateFlag::Draft => Speculate::Off,
                SpeculateFlag::Ngram => Speculate::Ngram,
            },
            deterministic: self.deterministic,
            no_prefix_cache: self.no_prefix_cache,
            no_graphs: self.no_graphs,
            portable_kernels: self.portable_kernels,
            no_fp8_activations: self.no_fp8_activations,
            chat_template: self.chat_template.clone(),
            max_queue: None,
            ranks: self.ranks.options(),
        })
    }
}

impl RankFlags {
    fn options(&self) -> RankOptions {
        let default = RankOptions::default();
        RankOptions {
            listen: self.listen.clone(),
            secret: self.secret.secret.clone(),
            local_ranks: self.local_ranks,
            timeout: Duration::from_secs(self.rank_timeout as u64),
            start_timeout: Duration::from_secs(self.rank_start_timeout as u64),
            worker_program: env::current_exe().unwrap_or(default.worker_program),
            ..default
        }
    }
}
