//! What a rank will load, checked before any of it is read.

use warpline_kernels::{self as kernels, Limits, Memory};
use warpline_models::{self as models, Model, Quantize, Scheme, Setup, Shard};

use super::layout::Seat;
use super::sizing::{self, size};
use crate::models::Models;
use crate::{Config, Error, Result};

/// Random weights were trained to no length, so they may be timed at any.
const LONGEST_RANDOM_CONTEXT: usize = 1 << 20;
const MOST_ADVISED_RANKS: usize = 64;
/// The usual types of GGUF file, and about how many bits a weight takes in each.
const GGUF_BITS: [(&str, f64); 6] =
    [("Q8_0", 8.5), ("Q6_K", 6.6), ("Q5_K_M", 5.7), ("Q4_K_M", 4.9), ("Q3_K_M", 4.0), ("Q2_K", 3.2)];

/// A shard whose weights fit its device, and the limits of its steps.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub setup: Setup,
    pub seat: Seat,
    /// The context is not yet fitted to the cache.
    pub limits: Limits,
    pub memory_before: Memory,
}

impl Plan {
    pub fn new(config: &Config, shard: Shard, seat: Seat, memory: Memory, models: &Models) -> Result<Self> {
        let mut plan = Self::alone(config, shard, seat, memory, &models.main)?;
        plan.setup.head = models.extras.quant_head;
        let Some(source) = models.draft_source() else { return Ok(plan) };
        plan.limits.drafts = true;
        models.draft.iter().try_for_each(|draft| draft.split(shard.ranks).map(drop))?;
        let left = sizing::weight_room(config, seat, memory).saturating_sub(source.weight_bytes(&plan.setup));
        plan.check_weights_fit(&models.main, left).map(|()| plan)
    }

    /// For a model with nothing beside it.
    pub fn alone(config: &Config, shard: Shard, seat: Seat, memory: Memory, model: &Model) -> Result<Self> {
        let heads = model.split(shard.ranks)?;
        let (context, longest) = model.context_tokens();
        let contexts = (context, if model.is_random() { LONGEST_RANDOM_CONTEXT } else { 0 }.max(longest));
        let limits = sizing::limits(config, seat.card.is_some(), contexts, model.vocabulary(), heads)?;
        let quantize = Quantize { scheme: config.quant, group_size: config.group_size };
        let mut setup = Setup::new(shard, quantize, limits.context_tokens);
        setup.kv_dtype = config.kv_cache_dtype;
        model.check(quantize)?;
        let plan = Self { setup, seat, limits, memory_before: memory };
        plan.check_weights_fit(model, sizing::weight_room(config, seat, memory)).map(|()| plan)
    }

    fn check_weights_fit(&self, model: &Model, room_bytes: usize) -> Result<()> {
        let bytes = model.weight_bytes(self.setup.shard, self.setup.quantize);
        if bytes <= room_bytes {
            return Ok(());
        }
        let mut fixes = String::new();
        for (name, scheme) in [("int8", Scheme::Int8), ("int4", Scheme::Int4)] {
            let quantize = Quantize { scheme: Some(scheme), group_size: None };
            let smaller = model.weight_bytes(self.setup.shard, quantize);
            if smaller <= room_bytes && model.check(quantize).is_ok() {
                fixes += &format!("--quant {name} ({}), ", size(smaller));
            }
        }
        // Experts in MXFP4 stay in it in every type.
        let count = model.weight_count(self.setup.shard) as f64;
        let files = GGUF_BITS.map(|(name, bits)| (name, (count * bits / 8.0) as usize));
        if let Some((name, bytes)) = files.into_iter().find(|&(_, bytes)| bytes <= room_bytes)
            && model.quant_method() != Some("mxfp4")
        {
            fixes += &format!("a GGUF file of type {name} (about {}), ", size(bytes));
        }
        let on_each = |ranks| model.weight_bytes(Shard { rank: 0, ranks }, self.setup.quantize);
        Err(too_large(self.setup.shard, self.seat, bytes, room_bytes, fixes, on_each))
    }

    /// Adds to an allocation's failure `what` was being allocated, and the `fix`.
    pub fn if_full<E: Into<Error>>(&self, what: &str, fix: &str) -> impl FnOnce(E) -> Error {
        use kernels::Error::OutOfMemory;
        move |error| match error.into() {
            Error::Device(full @ OutOfMemory { .. })
            | Error::Model(models::Error::Backend(full @ OutOfMemory { .. })) => {
                let place = self.seat.place();
                Error::Config(format!(
                    "{what} do not fit {place}\n  {full}\n  try {fix}, or smaller weights (--quant, --tp)"
                ))
            }
            other => other,
        }
    }
}

/// Adds more GPUs to the `fixes`. `on_each` gives a rank's bytes under a number of ranks, or zero if there is no such split.
pub(super) fn too_large(
    shard: Shard,
    seat: Seat,
    bytes: usize,
    room_bytes: usize,
    mut fixes: String,
    on_each: impl Fn(usize) -> usize,
) -> Error {
    if seat.card.is_some() {
        let mut splits = (shard.ranks + 1..=MOST_ADVISED_RANKS).map(|ranks| (ranks, on_each(ranks)));
        if let Some((ranks, bytes)) = splits.find(|(_, bytes)| (1..=room_bytes).contains(bytes)) {
            fixes += &format!("--tp {ranks} ({} on each GPU), ", size(bytes));
        }
        fixes += "a higher --gpu-memory-utilization, ";
    }
    Error::Config(format!(
        "the model does not fit {}\n  {} weights need {}; {} is available\n  try {fixes}{}a smaller model",
        seat.place(),
        if shard.ranks == 1 { "its" } else { "each rank's" },
        size(bytes),
        size(room_bytes),
        if fixes.is_empty() { "" } else { "or " },
    ))
}

#[cfg(test)]
mod tests {
    use warpline_models::NoProgress;

    use super::*;

    /// The refusal, if any, of Llama-3.1-70B on empty cards of 80 GiB.
    fn refusal(quant: Option<Scheme>, ranks: usize, sharers: usize) -> Option<String> {
        let model = Model::open("random:llama-3.1-70b", &NoProgress).unwrap();
        let memory = Memory { free_bytes: 79 << 30, total_bytes: 80 << 30 };
        let (config, seat) = (Config { quant, ..Config::default() }, Seat { card: Some(0), sharers, threads: 1 });
        Plan::alone(&config, Shard { rank: 0, ranks }, seat, memory, &model).err().map(|error| error.to_string())
    }

    #[test]
    fn a_model_too_large_for_its_card_is_refused_with_what_would_fit() {
        let message = refusal(None, 1, 1).unwrap();
        assert!(message.contains("on GPU 0\n  its weights need 131.4 GiB; 72.0 GiB is available"), "{message}");
        assert!(message.contains("--quant int4 (37."), "{message}");
        assert!(message.contains("a GGUF file of type Q8_0 (about 69.8 GiB)"), "{message}");
        assert!(message.contains("--tp 2 (65.7 GiB on each GPU)"), "{message}");
        assert_eq!(refusal(Some(Scheme::Int4), 1, 1), None);
        assert_eq!(refusal(None, 2, 1), None);
        assert!(refusal(None, 2, 2).unwrap().contains("each rank's weights need 65.7 GiB; 36.0 GiB"));
    }
}
