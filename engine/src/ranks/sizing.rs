//! How large steps and weights may be: arithmetic on the flags and on free memory.

use warpline_kernels::{Heads, Limits, Memory, PAGE_TOKENS};

use super::layout::Seat;
use crate::{Config, Error, Result, Speculate};

pub(super) const GIB: usize = 1 << 30;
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

pub(super) fn allowance(config: &Config, seat: Seat, memory: Memory) -> usize {
    let share = if seat.card.is_some() { config.gpu_memory_utilization } else { 1.0 };
    (memory.total_bytes as f64 * share) as usize
}

/// A number of bytes, for a message.
pub(super) fn size(bytes: usize) -> String {
    let mib = bytes as f64 / f64::from(1 << 20);
    if bytes < GIB { format!("{mib:.1} MiB") } else { format!("{:.1} GiB", mib / 1024.0) }
}
