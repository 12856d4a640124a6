//! The workloads and their names.

use std::str::FromStr;

use serde::Serialize;
use warpline_engine::Info;

/// A batch of random prompts, and which part of its time counts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Workload {
    pub name: String,
    #[serde(skip)]
    pub kind: Kind,
    /// Requests that are submitted together.
    pub batch: usize,
    pub prompt_tokens: usize,
    /// The timed tokens of each reply.
    pub tokens: usize,
}

/// What a workload's figure is, where `t(n)` is the wall time for the batch to produce `n` tokens each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `batch * tokens / (t(tokens + 1) - t(1))`, in tokens/s.
    Decode,
    /// `t(1)`, in ms.
    FirstToken,
    /// `batch * tokens / t(tokens)`, in tokens/s.
    Throughput,
}

impl FromStr for Workload {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let count = |digits: &str| digits.parse::<u32>().ok().filter(|&count| count > 0).map(|count| count as usize);
        let shape = if let Some(batch) = name.strip_prefix("decode_b") {
            let (batch, prompt_tokens) = batch.strip_suffix("_long").map_or((batch, 128), |batch| (batch, 8192));
            count(batch).map(|batch| (Kind::Decode, batch, prompt_tokens, 256))
        } else if let Some(length) = name.strip_prefix("ttft_") {
            count(length).map(|prompt_tokens| (Kind::FirstToken, 1, prompt_tokens, 1))
        } else {
            (name == "throughput").then_some((Kind::Throughput, 256, 512, 256))
        };
        let (kind, batch, prompt_tokens, tokens) = shape.ok_or(
            "expected decode_bN or decode_bN_long for a batch of N, ttft_N for a prompt of N tokens, or throughput",
        )?;
        Ok(Self { name: name.to_owned(), kind, batch, prompt_tokens, tokens })
    }
}

impl Workload {
    /// What runs when none is named: the whole table on a GPU, and a few short ones on a CPU.
    pub fn defaults(is_gpu: bool) -> Vec<Self> {
        let named = |name: &str| name.parse::<Self>().expect("the default workloads have valid names");
        if is_gpu {
            ["decode_b1", "decode_b8", "decode_b64", "decode_b256", "decode_b1_long", "ttft_2048", "throughput"]
                .map(named)
                .into()
        } else {
            ["decode_b1", "decode_b8", "ttft_256"].map(|name| named(name).resized(None, Some(32))).into()
        }
    }

    /// The same with other lengths. A first-token workload keeps its own, since its name states them.
    pub fn resized(self, prompt_tokens: Option<usize>, tokens: Option<usize>) -> Self {
        if self.kind == Kind::FirstToken {
            return self;
        }
        Self {
            prompt_tokens: prompt_tokens.unwrap_or(self.prompt_tokens),
            tokens: tokens.unwrap_or(self.tokens),
            ..self
        }
    }

    /// The unit of its figure.
    pub fn unit(&self) -> &'static str {
        if self.kind == Kind::FirstToken { "ms" } else { "tokens/s" }
    }

    /// The length of each reply.
    pub(crate) fn reply_tokens(&self) -> usize {
        self.tokens + usize::from(self.kind == Kind::Decode)
    }

    /// The positions that a sequence has in the middle of its timed decode steps.
    pub(crate) fn mean_context_tokens(&self) -> usize {
        self.prompt_tokens + self.tokens.div_ceil(2)
    }

    /// What a decode step moves, beside any routed experts.
    pub(crate) fn fixed_step_bytes(&self, info: &Info) -> u64 {
        let context = self.mean_context_tokens();
        (info.step_weight_bytes + self.batch * info.kv_bytes_read(context.saturating_sub(1)..context)) as u64
    }

    /// Why the engine could not run the whole batch at once, if it could not.
    pub(crate) fn obstacle(&self, info: &Info) -> Option<String> {
        let (batch, length) = (self.batch, self.prompt_tokens + self.reply_tokens());
        let kv_tokens = batch.saturating_mul(length.next_multiple_of(warpline_engine::PAGE_TOKENS));
        if length > info.max_model_len {
            let fix = if info.is_random { format!("; try --max-model-len {length}") } else { String::new() };
            Some(format!("it needs a context of {length} tokens, and the model has {}{fix}", info.max_model_len))
        } else if batch > info.max_num_seqs {
            Some(format!("{} sequences may run at once; try --max-num-seqs {batch}", info.max_num_seqs))
        } else if !info.cache_holds(batch, length) {
            let (held, short) = (info.kv_cache_tokens, kv_tokens > info.kv_cache_tokens);
            let holds = if short {
                format!("the KV cache holds {held} tokens")
            } else {
                "the KV cache's windows are too few".into()
            };
            Some(format!("{holds}; try --kv-cache-tokens {kv_tokens}"))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_give_shapes() {
        let shape = |name: &str| {
            let workload = name.parse::<Workload>().ok()?;
            Some((workload.kind, workload.batch, workload.prompt_tokens, workload.reply_tokens()))
        };
        assert_eq!(shape("decode_b17"), Some((Kind::Decode, 17, 128, 257)));
        assert_eq!(shape("decode_b1_long"), Some((Kind::Decode, 1, 8192, 257)));
        assert_eq!(shape("ttft_2048"), Some((Kind::FirstToken, 1, 2048, 1)));
        assert_eq!(shape("throughput"), Some((Kind::Throughput, 256, 512, 256)));
        for name in ["", "decode", "decode_b0", "decode_b1_short", "ttft_", "ttft_99999999999"] {
            assert_eq!(shape(name), None, "{name}");
        }
    }
}
