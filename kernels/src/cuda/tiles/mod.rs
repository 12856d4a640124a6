//! Which kernel runs an operation, and with what tiles: plain functions of the shape and the card.

mod gemm;

pub use self::gemm::{FP8_LEAST_TOKENS, Gemm, NARROWEST_TILE, Tiled, WIDEST_TILE};
use super::card::Card;
use super::format::Format;
use super::matrix::Shape;
use crate::{Code, Heads, Options, Routing};

/// The most tokens that the GEMV kernel takes.
pub const GEMV_MOST_TOKENS: usize = 16;
/// What a kernel that streams weights leaves of an SM's shared memory, for attention to start beside it.
const SPARED_SHARED_BYTES: usize = 27 << 10;
/// Splits that may not depend on the batch are a compromise between one long sequence and a prompt of short ones.
const MOST_FIXED_SPLITS: usize = 8;
const MOST_CLUSTER_BLOCKS: usize = 8;
/// What one block of `route` takes.
const MOST_ROUTED_TOKENS: usize = 64;

/// The card, and what may be used of it.
#[derive(Clone)]
pub struct Target {
    pub sms: usize,
    /// The most shared memory that a block can have.
    shared_bytes: usize,
    /// The most that a block which streams weights takes.
    streaming_bytes: usize,
    /// The least that it takes. Under dependent launch the card puts a second block on any SM with room, even while
    /// others have none, and the launch takes up to twice as long; so a block claims over half of an SM.
    claimed_bytes: usize,
    /// Whether a kernel may start while the one before it runs.
    pub dependent_launch: bool,
    /// Whether wgmma and bulk copies may be used.
    pub hopper: bool,
    pub deterministic: bool,
    fp8_activations: bool,
}

/// The macros of `gemv.cu`.
#[derive(Debug)]
pub struct Gemv {
    pub tokens: usize,
    pub tiles: usize,
    pub split: usize,
    pub depth: usize,
    pub window_steps: usize,
    pub in_digits: bool,
    pub shared_bytes: usize,
}

/// The macros of the two prefill attention kernels.
pub struct Prefill {
    pub keys: usize,
    pub stages: usize,
    pub query_buffers: usize,
    pub shared_bytes: usize,
}

/// The most tokens that get the same kernels and tiles as `tokens`, and the same graph. Padding costs time, and each
/// bucket costs some at start-up.
pub fn bucket(tokens: usize) -> usize {
    match tokens {
        1..=16 => tokens.next_power_of_two(),
        17..=256 => tokens.next_multiple_of(8),
        _ => tokens.next_multiple_of(32),
    }
}

/// Fewer buckets, for a pass that has a graph for each pair of them.
pub fn coarse_bucket(tokens: usize) -> usize {
    if tokens <= 16 { bucket(tokens) } else { tokens.next_multiple_of(32) }
}

/// Whether the GEMV keeps its inputs in digits, and the bytes that a step of them takes.
fn gemv_inputs(format: Format, tokens: usize) -> (bool, usize) {
    let in_digits = format.code == Some(Code::Int4) && format.has_one_scale_for(128) && tokens == 1;
    (in_digits, if in_digits { 400 } else { 2 * tokens * format.step_columns() })
}

/// The query rows of a prefill tile, each a head of a token.
pub fn query_tile_rows(heads: Heads) -> usize {
    128 / heads.size.div_ceil(256)
}

/// The blocks of decode attention that cover a token's heads.
pub fn head_blocks(heads: Heads) -> usize {
    heads.kv * (heads.query / heads.kv).div_ceil(8)
}

/// How decode attention is spread over the card.
pub struct KvSplit {
    pub warps: usize,
    /// The blocks that share a split's pages.
    pub cluster: usize,
    /// The most splits that the step's tasks can have in all.
    pub capacity: usize,
    /// The splits to aim for over all tasks; `None` if a task's splits may not depend on the others.
    wanted: Option<usize>,
    /// The warps that take a page together.
    team: usize,
}

impl Target {
    pub fn new(card: &Card, options: Options) -> Self {
        let hopper = card.capability == 90 && !options.portable;
        let dependent_launch = card.capability >= 90 && !options.portable;
        let has_fp8 = card.capability >= 89 && !options.portable;
        let fp8_activations = has_fp8 && !options.deterministic && !options.no_fp8_activations;
        Self {
            sms: card.sms,
            shared_bytes: card.shared_bytes,
            streaming_bytes: card.shared_bytes - if dependent_launch { SPARED_SHARED_BYTES } else { 0 },
            claimed_bytes: if dependent_launch { card.shared_bytes / 2 + 1024 } else { 0 },
            dependent_launch,
            hopper,
            deterministic: options.deterministic,
            fp8_activations,
        }
    }

    /// Whether a step of this many tokens uses the GEMV kernel. It sums in another order than the tiled kernels.
    pub fn uses_gemv(&self, tokens: usize) -> bool {
        !self.deterministic && tokens <= if self.hopper { 8 } else { GEMV_MOST_TOKENS }
    }

    /// The tokens that each block takes, if a matrix is so small that the GEMV can read it once for each group of them.
    /// A tiled product would need a second launch, for its splits.
    pub fn gemv_group(&self, shape: Shape, tokens: usize) -> Option<usize> {
        const MOST_BLOCK_BYTES: usize = 256 << 10;
        [8, GEMV_MOST_TOKENS].into_iter().filter(|_| !self.deterministic).find(|&group| {
            shape.rows / 16 * bucket(tokens).div_ceil(group) <= self.sms
                && 2 * shape.columns * (group + shape.format.bits()) <= MOST_BLOCK_BYTES
        })
    }

    /// As few waves of one block per SM as the matrix needs. Where many warps with large records leave the inputs too
    /// little shared memory, their windows shrink.
    pub fn gemv(&self, shape: Shape, tokens: usize) -> Gemv {
        let mut plans =
            (1..=4).rev().map(|quarters| self.gemv_with(shape, tokens, self.streaming_bytes * quarters / 4));
        plans.find(|plan| plan.shared_bytes <= self.shared_bytes).expect("the narrowest windows fit any card")
    }

    /// The inputs get up to half of `input_budget`.
    fn gemv_with(&self, shape: Shape, tokens: usize, input_budget: usize) -> Gemv {
        let (format, tokens) = (shape.format, tokens.next_power_of_two());
        let steps = shape.columns / format.step_columns();
        let (in_digits, step_bytes) = gemv_inputs(format, tokens);
        let fits_whole = steps * step_bytes <= input_budget / 3;
        let window_bytes = if fits_whole { input_budget / 3 } else { (input_budget / 4).clamp(step_bytes, 32 << 10) };

        let waves = (shape.rows / 16).div_ceil(16 * self.sms);
        let tiles = (shape.rows / 16).div_ceil(self.sms * waves);
        // About sixteen warps, and no fewer than twelve.
        let split = (16 / tiles).max(12_usize.div_ceil(tiles)).min(steps).min(window_bytes / step_bytes).max(1);
        let window_steps =
            if fits_whole { steps.next_multiple_of(split) } else { window_bytes / step_bytes / split * split };
        let fixed_bytes =
            steps.div_ceil(window_steps).min(2) * window_steps * step_bytes + (tiles * split + 1) * tokens * 64;

        // Inputs arrive after all that was prefetched, so the more work a kilobyte takes, the less to prefetch.
        let wanted_depth = match format.bits() {
            4 if !in_digits => 3,
            4 => (steps / split / 2).clamp(4, 8),
            8 => 4,
            _ => 10,
        };
        let ring_bytes = tiles * split * format.slot_bytes();
        let fitting = self.streaming_bytes.saturating_sub(fixed_bytes) / ring_bytes;
        let depth = fitting.clamp(1, wanted_depth).min(steps.div_ceil(split));
        let shared_bytes = (fixed_bytes + depth * ring_bytes).max(self.claimed_bytes);
        Gemv { tokens, tiles, split, depth, window_steps, in_digits, shared_bytes }
    }

    /// The most tokens in a visit to an expert, unless the step is better sorted into tiles.
    pub fn visit_tokens(&self, routing: Routing, tokens: usize) -> Option<usize> {
        let tokens = tokens.next_power_of_two();
        let mean = (tokens * routing.chosen.max(1)).div_ceil(routing.experts.max(1));
        let are_few = tokens <= MOST_ROUTED_TOKENS && mean <= if self.hopper { 4 } else { 16 };
        let width = if mean > 1 { 8 } else { 4 };
        (self.uses_gemv(tokens) || are_few && !self.deterministic).then_some(tokens.min(width))
    }

    /// For one expert's matrix, in a launch of about `visits` visits of up to `tokens` tokens. Blocks are small and come
    /// and go, several to an SM.
    pub fn routed_gemv(&self, shape: Shape, tokens: usize, visits: usize) -> Gemv {
        const WARPS: usize = 8;
        const WINDOW_BYTES: usize = 16 << 10;
        let format = shape.format;
        let (steps, (in_digits, step_bytes)) = (shape.columns / format.step_columns(), gemv_inputs(format, tokens));
        // Enough warps to fill the card, and none so long at work that the last run alone.
        let to_fill = (16 * self.sms).div_ceil(visits * shape.rows / 16);
        let wanted_split = to_fill.max(steps.div_ceil(4 * tokens.max(4))).next_power_of_two();
        let split = wanted_split.min(WARPS).min(1 << steps.div_ceil(2).ilog2()).min(WINDOW_BYTES / step_bytes);
        let fits_whole = steps * step_bytes <= 2 * WINDOW_BYTES;
        let window_steps =
            if fits_whole { steps.next_multiple_of(split) } else { WINDOW_BYTES / step_bytes / split * split };
        let fixed_bytes = steps.div_ceil(window_steps).min(2) * window_steps * step_bytes + (WARPS + 1) * tokens * 64;
        let ring_bytes = WARPS * format.slot_bytes();
        let depth = steps.div_ceil(split).min(4).min((self.shared_bytes - fixed_bytes) / ring_bytes);
        let shared_bytes = fixed_bytes + depth * ring_bytes;
        Gemv { tokens, tiles: WARPS / split, split, depth, window_steps, in_digits, shared_bytes }
    }

    /// The blocks that share each of `picks` rows of logits. Their number fixes the order of the sums.
    pub fn sampler_blocks(&self, picks: usize, vocabulary: usize) -> usize {
        const LEAST_BLOCK_TOKENS: usize = 8192;
        // Clusters do not pack onto all of the SMs.
        self.cluster_within((self.sms * 3 / 4 / picks.max(1)).min(vocabulary / LEAST_BLOCK_TOKENS))
    }

    /// The size of a cluster that shares one sum, where there is work and room for so many `blocks`.
    fn cluster_within(&self, blocks: usize) -> usize {
        let most = if self.hopper && !self.deterministic { MOST_CLUSTER_BLOCKS } else { 1 };
        1 << blocks.clamp(1, most).ilog2()
    }

    /// For heads that are padded to `cached_size`. The wider a head, the fewer keys fit at a time.
    pub fn prefill(&self, heads: Heads, cached_size: usize) -> Prefill {
        let (row_bytes, width) = (2 * cached_size, heads.size.max(128));
        if !self.hopper {
            let keys = 8192 / width;
            let score_bytes = 1024 * if width > 256 { keys / 2 } else { 1 };
            return Prefill { keys, stages: 2, query_buffers: 0, shared_bytes: 4 * keys * row_bytes + score_bytes };
        }
        let (keys, stages, query_buffers) =
            (16_384 / width, if heads.size == 64 { 4 } else { 2 }, if width > 128 { 1 } else { 2 });
        let shared_bytes = (query_buffers * query_tile_rows(heads) + 2 * stages * keys) * row_bytes + 32 * stages;
        Prefill { keys, stages, query_buffers, shared_bytes }
    }

    /// For a step with `tasks` tokens to attend one by one.
    pub fn kv_split(&self, heads: Heads, tasks: usize) -> KvSplit {
        let team = heads.size.div_ceil(128);
        if self.deterministic {
            return KvSplit { warps: 4, cluster: 1, capacity: tasks * MOST_FIXED_SPLITS, wanted: None, team };
        }
        let cluster = self.cluster_within(self.sms / (bucket(tasks.max(1)) * head_blocks(heads)));
        let warps = if cluster == 1 && tasks * heads.kv <= self.sms { 8 } else { 4 };
        // An SM holds sixteen warps of this kernel, but clusters do not pack onto all of the SMs.
        let wanted = (self.sms * if cluster == 1 { 16 } else { 12 } / warps).div_ceil(heads.kv) / cluster;
        KvSplit { warps, cluster, capacity: if tasks == 0 { 0 } else { tasks + wanted }, wanted: Some(wanted), team }
    }
}

impl KvSplit {
    /// The splits for a token that sees `pages` pages, in a step whose tasks see `all_pages`.
    pub fn splits(&self, pages: usize, all_pages: usize) -> usize {
        // Two blocks of a cluster have the warps of a large block.
        let [pages, all_pages] = [pages, all_pages].map(|pages| pages * self.team / self.cluster.div_ceil(2));
        // A merge takes about as long as a block needs for sixteen pages of narrow heads, and longer with every split.
        match self.wanted {
            _ if pages <= 16 => 1,
            None => pages.div_ceil(16).min(MOST_FIXED_SPLITS),
            Some(wanted) => {
                let share = all_pages.div_ceil(wanted).max(pages.isqrt()).max(8);
                ((pages + share / 2) / share).max(1)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BlockType::*;
    use crate::Blocks;
    use crate::Code::{Fp8, Int4};
    use crate::cuda::format::Record;
    use crate::cuda::records::format_of;
    use crate::cuda::tests::{CARDS, card};

    const SIZES: [(usize, usize); 7] =
        [(128, 128), (640, 640), (19_072, 3584), (3584, 18_944), (57_344, 8192), (8192, 28_672), (152_064, 896)];

    /// With an RTX 3090, 4080 and 4090, and a GB10.
    fn targets() -> impl Iterator<Item = Target> {
        let more = [(86, 82), (89, 76), (89, 128), (121, 48)].map(|(capability, sms)| (capability, sms, 99 << 10));
        let on_card = |figures| crate::selftest::paths().map(|(_, options)| Target::new(&card(figures), options));
        CARDS.into_iter().chain(more).flat_map(on_card)
    }

    fn formats() -> Vec<Format> {
        let plain = Format { code: None, group: None, fine_scales: false, fp4: false, record: None };
        let own = [(Fp8, None), (Fp8, Some(32)), (Fp8, Some(128)), (Int4, Some(32)), (Int4, Some(128))];
        let kinds = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, NVFP4];
        let cut = |kind, at| format_of(&Blocks::random(kind, 0, 1.0, 0..1, 512, vec![0..at, at..512]));
        let mut formats = vec![plain, Record::WIDEST.format()];
        formats.extend(own.map(|(code, group)| Format { code: Some(code), group, ..plain }));
        formats.extend(kinds.into_iter().flat_map(|kind| [cut(kind, 128), cut(kind, 32)]));
        formats
    }

    /// Every format at each size, on every card.
    fn for_each_shape(sizes: &[(usize, usize)], check: impl Fn(&Target, Shape)) {
        let formats = formats();
        for target in targets() {
            for &format in &formats {
                sizes.iter().for_each(|&(rows, columns)| check(&target, Shape { format, rows, columns }));
            }
        }
    }

    #[test]
    fn every_gemv_fits_its_card() {
        let heights = (128..=65_536).step_by(640).chain([262_144]);
        let sizes: Vec<_> =
            heights.flat_map(|rows| [128, 896, 2560, 4096, 28_672].map(|width| (rows, width))).chain(SIZES).collect();
        for_each_shape(&sizes, |target, shape| {
            let routed =
                [(1, 8), (4, 64), (8, 8), (8, 512)].map(|(tokens, all)| target.routed_gemv(shape, tokens, all));
            for plan in [1, 2, 4, 8, GEMV_MOST_TOKENS].map(|tokens| target.gemv(shape, tokens)).iter().chain(&routed) {
                let fits = plan.shared_bytes <= target.shared_bytes && plan.tiles * plan.split <= 32 && plan.depth > 0;
                assert!(fits && plan.window_steps > 0, "{shape:?} {plan:?}");
                assert!(plan.window_steps.is_multiple_of(plan.split), "{shape:?} {plan:?}");
            }
        });
    }

    #[test]
    fn every_tile_fits_its_card() {
        for_each_shape(&SIZES, |target, shape| {
            for tokens in [1, 20, 33, 70, 96, 100, 136, 256, 300, 2304] {
                let (dense, routed) =
                    (target.gemm(shape, tokens, false), target.routed_tile(shape, 8 * tokens, 32, true));
                assert!(dense.splits * shape.format.unit_columns() <= shape.columns);
                assert!(!target.deterministic || dense.splits == target.gemm(shape, 1, false).splits);
                for gemm in [dense, routed] {
                    let overlaps =
                        gemm.kernel == Tiled::Wgmma && gemm.rows <= shape.rows && target.ring(shape, gemm).cluster == 1;
                    assert!(shape.rows.is_multiple_of(gemm.rows) || overlaps, "{shape:?} {gemm:?}");
                    if gemm.kernel != Tiled::Wmma {
                        let ring = target.ring(shape, gemm);
                        assert!(ring.stages >= 2 && ring.shared_bytes <= target.shared_bytes, "{shape:?} {gemm:?}");
                    }
                }
            }
        });
    }

    /// Only a bucket's last count is compiled for at start-up.
    #[test]
    fn a_bucket_has_one_set_of_choices() {
        let shape = Shape { format: formats()[0], rows: 6144, columns: 4096 };
        let small = Shape { rows: 384, ..shape };
        for (target, tokens) in targets().flat_map(|target| (1..300).map(move |tokens| (target.clone(), tokens))) {
            let choices = |tokens| {
                format!(
                    "{:?}",
                    (target.uses_gemv(tokens), target.gemm(shape, tokens, true), target.gemv_group(small, tokens))
                )
            };
            assert_eq!(choices(tokens), choices(bucket(tokens)));
            assert!(tokens <= bucket(tokens) && bucket(coarse_bucket(tokens)) == coarse_bucket(tokens));
        }
    }

    #[test]
    fn splits_fit_their_launch_and_go_to_the_long_sequences() {
        let heads = [Heads { query: 32, kv: 8, size: 128 }, Heads { query: 16, kv: 1, size: 512 }];
        for (target, heads) in targets().flat_map(|target| heads.map(|heads| (target.clone(), heads))) {
            assert!(target.prefill(heads, heads.size).shared_bytes <= target.shared_bytes);
            for lengths in [
                vec![1],
                vec![8192],
                vec![67, 67, 900],
                vec![17; 256],
                vec![130; 64],
                [vec![4096], vec![10; 63]].concat(),
            ] {
                let split = target.kv_split(heads, lengths.len());
                let splits: Vec<usize> =
                    lengths.iter().map(|&pages| split.splits(pages, lengths.iter().sum())).collect();
                assert!(splits.iter().sum::<usize>() <= split.capacity, "{splits:?}");
                assert!(lengths[0] < 4096 || splits[0] * split.cluster.div_ceil(2) >= 8, "{splits:?}");
            }
        }
    }
}
