//! How large steps and the KV cache are: arithmetic on the flags and on free memory.

use serde::{Deserialize, Serialize};
use warpline_kernels::{Heads, Limits, Memory, PAGE_TOKENS};

use super::layout::Seat;
use crate::{Config, Error, Result, Speculate};

const GIB: usize = 1 << 30;
/// Kept free on a GPU for each rank's graphs, kernels and NCCL buffers.
const GPU_RESERVE_BYTES: usize = GIB;
/// What measuring the read ceiling allocates.
const CEILING_BYTES: usize = 2 * GIB;
/// The CPU's cache, unless the flags ask for more.
const CPU_CACHE_BYTES: usize = 2 * GIB;

const MOST_SEQUENCES: usize = 4096;
const MOST_STEP_TOKENS: usize = 65_536;

/// The largest step, with a context of at most `longest_context` tokens that is `model_context` by default.
pub(super) fn limits(
    config: &Config,
    on_gpu: bool,
    (model_context, longest_context): (usize, usize),
    vocabulary: usize,
    heads: Heads,
) -> Result<Limits> {
    let within = |flag: &str, value: Option<usize>, most: usize, why: &str| match value {
        Some(value) if !(1..=most).contains(&value) => {
            Err(Error::Config(format!("{flag} must be from 1 to {most}{why}, not {value}")))
        }
        _ => Ok(value),
    };
    let sequences = within("--max-num-seqs", config.max_num_seqs, MOST_SEQUENCES, "")?;
    let tokens = within("--max-num-batched-tokens", config.max_num_batched_tokens, MOST_STEP_TOKENS, "")?;
    let context = within("--max-model-len", config.max_model_len, longest_context, ", the model's context")?;
    let least_pages = context.unwrap_or(1).div_ceil(PAGE_TOKENS);
    if let Some(tokens) = config.kv_cache_tokens.filter(|tokens| tokens.div_ceil(PAGE_TOKENS) < least_pages) {
        return Err(Error::Config(format!(
            "a KV cache of {tokens} tokens cannot hold one sequence of {}\n  \
             raise --kv-cache-tokens, or leave --max-model-len out to have the context fitted to the cache",
            context.unwrap_or(1)
        )));
    }

    // A step holds a whole chunk of a prompt beside a token of every running sequence.
    let (usual_sequences, chunk_tokens) = if on_gpu { (256, 2048) } else { (64, 256) };
    let sequences = sequences.unwrap_or(usual_sequences);
    let picks = sequences.max(usual_sequences);
    let tokens = tokens.unwrap_or(chunk_tokens + picks);
    Ok(Limits {
        tokens,
        sequences: sequences.min(tokens),
        picks: picks.min(tokens),
        context_tokens: context.unwrap_or(model_context),
        vocabulary,
        heads,
        drafts: config.speculate != Speculate::Off,
    })
}

/// The most bytes of weights that a rank could hold, from its device's memory before loading.
pub(super) fn weight_room(config: &Config, seat: Seat, memory: Memory) -> usize {
    // Other ranks on the device may be loading already, so only the total is divided.
    memory.free_bytes.min(allowance(config, seat, memory) / seat.sharers)
}

fn allowance(config: &Config, seat: Seat, memory: Memory) -> usize {
    let share = if seat.card.is_some() { config.gpu_memory_utilization } else { 1.0 };
    (memory.total_bytes as f64 * share) as usize
}

/// The pages that a rank has memory for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Room {
    /// What it takes when the flags ask for nothing.
    pub usual_pages: usize,
    pub most_pages: usize,
    pub page_bytes: usize,
    pub seat: Seat,
}

impl Room {
    /// From the device's memory `before` loading, and `now` that every rank on it has loaded.
    pub fn new(config: &Config, seat: Seat, before: Memory, now: Memory, limits: &Limits, page_bytes: usize) -> Self {
        let pages = |bytes: usize| bytes / seat.sharers / page_bytes;
        if seat.card.is_none() {
            let usual_pages = pages(CPU_CACHE_BYTES.min(now.free_bytes / 2));
            return Self { usual_pages, most_pages: pages(now.free_bytes / 10 * 9), page_bytes, seat };
        }
        let used = before.free_bytes.saturating_sub(now.free_bytes);
        let allowed = allowance(config, seat, now).saturating_sub(used);
        let reserve = GPU_RESERVE_BYTES.min(now.total_bytes / 8) * seat.sharers;
        let leaving = |spare: usize| pages(allowed.min(now.free_bytes.saturating_sub(reserve + spare)));
        let (most_pages, sparing_pages) = (leaving(0), leaving(CEILING_BYTES));
        let can_spare = sparing_pages >= limits.context_tokens.div_ceil(PAGE_TOKENS);
        Self { usual_pages: if can_spare { sparing_pages } else { most_pages }, most_pages, page_bytes, seat }
    }

    /// The room that two ranks both have.
    pub fn least(self, other: Self) -> Self {
        let tighter = if other.most_pages < self.most_pages { other } else { self };
        Self { usual_pages: self.usual_pages.min(other.usual_pages), ..tighter }
    }

    /// The size of the cache. It holds one whole context if `--max-model-len` was given, and at least a page.
    pub fn pages(&self, config: &Config, limits: &Limits) -> Result<usize> {
        let context_pages = limits.context_tokens.div_ceil(PAGE_TOKENS);
        let least_pages = if config.max_model_len.is_some() { context_pages } else { 1 };
        let (pages, flag) = match config.kv_cache_tokens {
            Some(tokens) => (tokens.div_ceil(PAGE_TOKENS), "--kv-cache-tokens"),
            None => (self.usual_pages.min(limits.sequences * context_pages).max(least_pages), "--max-model-len"),
        };
        if pages <= self.most_pages {
            return Ok(pages);
        }
        let fewer_tokens = match self.most_pages {
            0 => String::new(),
            most => format!("{flag} {}, --kv-cache-dtype fp8, ", most * PAGE_TOKENS),
        };
        let more_memory = if self.seat.card.is_some() { "a higher --gpu-memory-utilization, " } else { "" };
        Err(Error::Config(format!(
            "the KV cache does not fit {}\n  {} tokens need {}; {} is left after weights\n  \
             try {fewer_tokens}{more_memory}or smaller weights (--quant, --tp)",
            self.seat.place(),
            pages.saturating_mul(PAGE_TOKENS),
            size(pages.saturating_mul(self.page_bytes)),
            size(self.most_pages * self.page_bytes),
        )))
    }
}

/// A number of bytes, for a message.
pub(super) fn size(bytes: usize) -> String {
    let mib = bytes as f64 / f64::from(1 << 20);
    if bytes < GIB { format!("{mib:.1} MiB") } else { format!("{:.1} GiB", mib / 1024.0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The page of Llama-3.1-8B: 8,192 tokens take 1 GiB.
    const PAGE_BYTES: usize = 2 << 20;
    const GPU: Seat = Seat { card: Some(1), sharers: 1, threads: 1 };
    const CPU: Seat = Seat { card: None, ..GPU };

    fn step(config: &Config, seat: Seat) -> Result<Limits> {
        limits(config, seat.card.is_some(), (32_768, 32_768), 1000, Heads { query: 32, kv: 8, size: 128 })
    }

    /// The cache's GiB on a device of 80, with `before` and `now` free.
    fn cache_gib(config: Config, seat: Seat, before: usize, now: usize) -> Result<f64> {
        let memory = |free| Memory { free_bytes: free * GIB, total_bytes: 80 * GIB };
        let limits = step(&config, seat)?;
        let room = Room::new(&config, seat, memory(before), memory(now), &limits, PAGE_BYTES);
        Ok((room.pages(&config, &limits)? * PAGE_BYTES) as f64 / GIB as f64)
    }

    fn flags(max_num_seqs: Option<usize>, max_model_len: Option<usize>, kv_cache_tokens: Option<usize>) -> Config {
        Config { max_num_seqs, max_model_len, kv_cache_tokens, ..Config::default() }
    }

    #[test]
    fn a_gpu_step_holds_a_long_prompt_beside_every_sequence() {
        let shape = |config| step(&config, GPU).map(|limits| (limits.tokens, limits.sequences, limits.picks)).unwrap();
        assert_eq!(shape(Config::default()), (2304, 256, 256));
        assert_eq!(shape(flags(Some(4), None, None)), (2304, 4, 256));
        assert_eq!(shape(flags(Some(1000), None, None)), (3048, 1000, 1000));
        assert_eq!(shape(Config { max_num_batched_tokens: Some(10), ..Config::default() }), (10, 10, 10));
    }

    #[test]
    fn the_cache_is_sized_from_what_is_left() {
        for (case, config, seat, before, now, gib) in [
            ("90% of the card, less the weights", Config::default(), GPU, 80, 64, 56.0),
            ("another program holds half", Config::default(), GPU, 40, 24, 21.0),
            ("the context comes before the ceiling's buffer", Config::default(), GPU, 22, 6, 5.0),
            ("less than a context", Config::default(), GPU, 19, 3, 2.0),
            ("two ranks on the card", Config::default(), Seat { sharers: 2, ..GPU }, 80, 64, 28.0),
            ("no more than the sequences can fill", flags(Some(2), Some(8192), None), GPU, 80, 64, 2.0),
            ("as asked", flags(None, None, Some(4096)), GPU, 80, 64, 0.5),
            ("modest on the CPU", Config::default(), CPU, 80, 64, 2.0),
            ("unless a longer context is asked for", flags(None, Some(32_768), None), CPU, 80, 64, 4.0),
        ] {
            assert_eq!(cache_gib(config, seat, before, now).unwrap(), gib, "{case}");
        }
    }

    #[test]
    fn a_refusal_gives_the_amounts_and_the_fix() {
        for (config, now, says) in [
            (flags(None, Some(32_768), None), 3, "on GPU 1\n  32768 tokens need 4.0 GiB; 2.0 GiB is left"),
            (flags(None, Some(32_768), None), 3, "try --max-model-len 16384,"),
            (flags(None, None, Some(usize::MAX)), 3, "try --kv-cache-tokens 16384,"),
            (Config::default(), 1, "try a higher --gpu-memory-utilization"),
            (flags(None, Some(100), Some(64)), 9, "cannot hold one sequence of 100"),
            (flags(None, None, Some(0)), 9, "raise --kv-cache-tokens"),
            (flags(None, Some(40_000), None), 9, "from 1 to 32768, the model's context"),
            (flags(Some(0), None, None), 9, "--max-num-seqs must be"),
        ] {
            let message = cache_gib(config, GPU, 20, now).unwrap_err().to_string();
            assert!(message.contains(says), "{message}");
        }
    }
}
