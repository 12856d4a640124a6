//! How large the KV cache is, and how its memory is divided among its groups.

use serde::{Deserialize, Serialize};
use warpline_kernels::{Limits, Memory, PAGE_TOKENS};
use warpline_scheduler::Window;

use super::layout::Seat;
use super::sizing::{GIB, allowance, size};
use crate::{Config, Error, Result};

/// Kept free on a GPU for each rank's graphs, kernels and NCCL buffers.
const GPU_RESERVE_BYTES: usize = GIB;
/// What measuring the read ceiling allocates.
const CEILING_BYTES: usize = 2 * GIB;
/// The CPU's cache, unless the flags ask for more.
const CPU_CACHE_BYTES: usize = 2 * GIB;

/// A sequence's own state, and the snapshots that it leaves.
const SLOTS_PER_SEQUENCE: usize = 4;
/// What a window lends to each sequence for its chunks of a prompt.
const LENT_TOKENS: usize = 512;

/// What a page of each group costs, and how many the steps can use. Pages are listed by group.
pub(super) struct Demand {
    limits: Limits,
    /// Of the group that keeps every position.
    page_bytes: usize,
    /// The tokens of each window, and the bytes of its page.
    windows: Vec<(usize, usize)>,
    /// Of a recurrent state; zero if the model has none.
    slot_bytes: usize,
}

/// What a rank is to allocate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Allotment {
    /// Of each cache group.
    pub pages: Vec<usize>,
    /// For recurrent states: more than the sequences that may run, or none.
    pub slots: usize,
}

impl Demand {
    pub fn new(limits: Limits, page_bytes: usize, windows: Vec<(usize, usize)>, slot_bytes: usize) -> Self {
        // A page without layers still holds its tokens.
        Self { limits, page_bytes: page_bytes.max(4 * PAGE_TOKENS), windows, slot_bytes }
    }

    fn context_pages(&self) -> usize {
        self.limits.context_tokens.div_ceil(PAGE_TOKENS)
    }

    fn bytes(&self, pages: &[usize]) -> usize {
        let costs = [self.page_bytes].into_iter().chain(self.windows.iter().map(|&(_, bytes)| bytes));
        costs.zip(pages).fold(0, |sum, (bytes, pages)| sum.saturating_add(pages.saturating_mul(bytes)))
    }

    /// `first` pages, and in each window what `sequences` use, with `spare` more. No window needs more than `first`.
    fn beside(&self, first: usize, sequences: usize, spare: usize) -> Vec<usize> {
        let window = |&(tokens, _): &(usize, usize)| (sequences * Window::pages_seen(tokens) + spare).min(first);
        [first].into_iter().chain(self.windows.iter().map(window)).collect()
    }

    /// `first` pages, and windows for one sequence.
    fn least(&self, first: usize) -> Vec<usize> {
        self.beside(first, 1, 0)
    }

    /// `first` pages, and windows for as many sequences and chunks as a step can have.
    fn ample(&self, first: usize) -> Vec<usize> {
        let Limits { sequences, tokens, .. } = self.limits;
        self.beside(first, sequences, tokens.min(sequences * LENT_TOKENS) / PAGE_TOKENS)
    }

    /// The largest count for which `pages` fit in `bytes`.
    fn largest(&self, bytes: usize, pages: impl Fn(usize) -> Vec<usize>) -> usize {
        let bits = (0..u32::BITS).rev().map(|bit| 1 << bit);
        bits.fold(0, |count, bit| if self.bytes(&pages(count + bit)) <= bytes { count + bit } else { count })
    }

    /// Divides `bytes`, or takes more if the first group is to have at least `least_first` pages.
    ///
    /// The first group gets what ample windows leave, and no less than a context if that takes half the bytes or less.
    /// The windows get the rest, which keeps more prefixes within reach.
    fn divide(&self, bytes: usize, least_first: usize) -> Vec<usize> {
        let context =
            self.context_pages().min(bytes / 2 / self.page_bytes).min(self.largest(bytes, |first| self.least(first)));
        let first = self.largest(bytes, |first| self.ample(first)).max(context);
        let first = first.min(self.limits.sequences * self.context_pages()).max(least_first);
        self.beside(first, 1, self.largest(bytes, |spare| self.beside(first, 1, spare)))
    }
}

/// The bytes that a rank has for its cache.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Room {
    /// What it takes when the flags ask for nothing.
    pub usual_bytes: usize,
    pub most_bytes: usize,
    pub seat: Seat,
}

impl Room {
    /// From the device's memory `before` loading, and `now` that every rank on it has loaded.
    pub fn new(config: &Config, seat: Seat, before: Memory, now: Memory, demand: &Demand) -> Self {
        let share = |bytes: usize| bytes / seat.sharers;
        if seat.card.is_none() {
            let usual_bytes = share(CPU_CACHE_BYTES.min(now.free_bytes / 2));
            return Self { usual_bytes, most_bytes: share(now.free_bytes / 10 * 9), seat };
        }
        let used = before.free_bytes.saturating_sub(now.free_bytes);
        let allowed = allowance(config, seat, now).saturating_sub(used);
        let reserve = GPU_RESERVE_BYTES.min(now.total_bytes / 8) * seat.sharers;
        let leaving = |spare: usize| share(allowed.min(now.free_bytes.saturating_sub(reserve + spare)));
        let (most_bytes, sparing_bytes) = (leaving(0), leaving(CEILING_BYTES));
        let can_spare = sparing_bytes >= demand.bytes(&demand.least(demand.context_pages()));
        Self { usual_bytes: if can_spare { sparing_bytes } else { most_bytes }, most_bytes, seat }
    }

    /// The room that two ranks both have.
    pub fn least(self, other: Self) -> Self {
        let tighter = if other.most_bytes < self.most_bytes { other } else { self };
        Self { usual_bytes: self.usual_bytes.min(other.usual_bytes), ..tighter }
    }

    /// Recurrent states take up to half the room, or what `--kv-cache-tokens` leaves, and pages the rest.
    pub fn allot(&self, config: &Config, demand: &Demand) -> Result<Allotment> {
        let (slot_bytes, sequences) = (demand.slot_bytes, demand.limits.sequences);
        let asked = config.kv_cache_tokens.or(config.max_model_len).map(|tokens| tokens.div_ceil(PAGE_TOKENS));
        let left = self.usual_bytes.saturating_sub(demand.bytes(&demand.least(asked.unwrap_or(1))));
        let bytes = if config.kv_cache_tokens.is_some() { left } else { left.min(self.usual_bytes / 2) };
        let least = 1 + if config.max_num_seqs.is_some() { sequences } else { 1 };
        let most = if config.no_prefix_cache { sequences + 1 } else { SLOTS_PER_SEQUENCE * (sequences + 4) };
        let slots = bytes.checked_div(slot_bytes).map_or(0, |fitting| fitting.clamp(least, most));
        let Some(most_bytes) = self.most_bytes.checked_sub(slots * slot_bytes) else {
            let fewer = match (self.most_bytes / 2 / slot_bytes).saturating_sub(1) {
                0 => String::new(),
                fitting => format!("--max-num-seqs {fitting}, or "),
            };
            return Err(Error::Config(format!(
                "the recurrent states do not fit {}\n  {slots} states need {}; {} is left after weights\n  \
                 try {fewer}smaller weights (--quant, --tp)",
                self.seat.place(),
                size(slots * slot_bytes),
                size(self.most_bytes),
            )));
        };
        let rest = Self { usual_bytes: self.usual_bytes.saturating_sub(slots * slot_bytes), most_bytes, ..*self };
        Ok(Allotment { pages: rest.pages(config, demand)?, slots })
    }

    /// The pages of each group. They hold one whole context if `--max-model-len` was given, and at least a page.
    fn pages(&self, config: &Config, demand: &Demand) -> Result<Vec<usize>> {
        let least_first = if config.max_model_len.is_some() { demand.context_pages() } else { 1 };
        let (pages, flag) = match config.kv_cache_tokens {
            Some(tokens) => {
                // Windows shrink to what is left before the flag is refused.
                let ample = demand.ample(tokens.div_ceil(PAGE_TOKENS));
                let spare = demand.largest(self.most_bytes, |spare| demand.beside(ample[0], 1, spare));
                let fitting = demand.beside(ample[0], 1, spare).into_iter().zip(ample);
                (fitting.map(|(fitting, ample)| fitting.min(ample)).collect(), "--kv-cache-tokens")
            }
            None => (demand.divide(self.usual_bytes, least_first), "--max-model-len"),
        };
        if demand.bytes(&pages) <= self.most_bytes {
            return Ok(pages);
        }
        let fewer_tokens = match demand.largest(self.most_bytes, |first| demand.least(first)) {
            0 => String::new(),
            most => format!("{flag} {}, --kv-cache-dtype fp8, ", most * PAGE_TOKENS),
        };
        let more_memory = if self.seat.card.is_some() { "a higher --gpu-memory-utilization, " } else { "" };
        Err(Error::Config(format!(
            "the KV cache does not fit {}\n  {} tokens need {}; {} is left after weights\n  \
             try {fewer_tokens}{more_memory}or smaller weights (--quant, --tp)",
            self.seat.place(),
            pages[0].saturating_mul(PAGE_TOKENS),
            size(demand.bytes(&pages)),
            size(self.most_bytes),
        )))
    }
}

#[cfg(test)]
mod tests {
    use warpline_kernels::Heads;

    use super::*;
    use crate::ranks::sizing::limits;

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
        let demand = Demand::new(step(&config, seat)?, PAGE_BYTES, Vec::new(), 0);
        let room = Room::new(&config, seat, memory(before), memory(now), &demand);
        Ok((room.pages(&config, &demand)?[0] * PAGE_BYTES) as f64 / GIB as f64)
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

    /// The pages of Gemma 4 31B's two groups in this many GiB, and the GiB that they take.
    fn gemma_pages(config: Config, gib: usize) -> (Vec<usize>, f64) {
        let demand = Demand::new(step(&config, GPU).unwrap(), 10 << 17, vec![(1024, 50 << 18)], 0);
        let pages = Room { usual_bytes: gib * GIB, most_bytes: gib * GIB, seat: GPU }.pages(&config, &demand).unwrap();
        (pages.clone(), demand.bytes(&pages) as f64 / GIB as f64)
    }

    #[test]
    fn windows_share_the_budget() {
        for (case, config, gib, pages) in [
            ("short sequences need both alike", Config::default(), 55, [4096, 4096]),
            ("a context comes first", Config::default(), 10, [2048, 614]),
            ("but within half", Config::default(), 4, [1638, 163]),
            ("unless it is asked for", flags(None, Some(32_768), None), 4, [2048, 122]),
            ("few sequences need few windows", flags(Some(2), None, None), 7, [3794, 194]),
            ("windows follow the flag", flags(Some(1), None, Some(32_768)), 50, [2048, 97]),
            ("as far as they fit", flags(None, None, Some(32_768)), 5, [2048, 204]),
        ] {
            assert_eq!(gemma_pages(config, gib).0, pages, "{case}");
        }
        assert!(gemma_pages(flags(Some(1), None, Some(32_768)), 50).1 < 4.0);
    }

    #[test]
    fn states_take_half_the_room_unless_more_sequences_are_asked_for() {
        let allot = |config: Config| {
            let demand = Demand::new(step(&config, GPU).unwrap(), 1 << 20, Vec::new(), GIB / 8);
            let allotment = Room { usual_bytes: 4 * GIB, most_bytes: 5 * GIB, seat: GPU }.allot(&config, &demand);
            allotment.map(|allotment| (allotment.slots, allotment.pages[0])).map_err(|error| error.to_string())
        };
        assert_eq!(allot(Config::default()), Ok((16, 2048)));
        assert_eq!(allot(flags(Some(23), None, None)), Ok((24, 1024)));
        assert_eq!(allot(flags(None, None, Some(16_384))), Ok((24, 1024)));
        assert_eq!(allot(Config { no_prefix_cache: true, ..flags(Some(3), None, None) }), Ok((4, 3584)));
        let message = allot(flags(Some(64), None, None)).unwrap_err();
        assert!(message.contains("65 states need 8.1 GiB; 5.0 GiB is left") && message.contains("--max-num-seqs 19"));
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
