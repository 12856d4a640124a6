//! Which kernel runs an operation, and with what tiles: plain functions of the shape and the card.

use super::driver::Card;
use super::matrix::Shape;
use super::sources::WGMMA_WIDTHS;
use super::tune;
use crate::{Code, Heads, Options};

/// The most tokens that the GEMV kernel takes.
pub const GEMV_MOST_TOKENS: usize = 16;
/// A tiled product's choices change only at multiples of this many tokens.
pub const TOKEN_GRAIN: usize = 32;
pub const TILE_ROWS: usize = 128;

/// The card, and what may be used of it.
#[derive(Clone)]
pub struct Target {
    pub sms: usize,
    pub shared_bytes: usize,
    /// Whether wgmma and bulk copies may be used.
    pub hopper: bool,
    pub deterministic: bool,
}

/// The macros of `gemv.cu`.
#[derive(Debug)]
pub struct Gemv {
    pub tokens: usize,
    pub tiles: usize,
    pub split: usize,
    pub depth: usize,
    pub ahead: usize,
    pub ring: usize,
    pub window_steps: usize,
    pub blocks_per_sm: usize,
    pub shared_bytes: usize,
}

/// A tiled product.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// The tile's width.
    pub tokens: usize,
    pub splits: usize,
    /// Whether the inputs are quantized for the FP8 tensor cores.
    pub fp8_input: bool,
}

/// The macros of `gemm_wgmma.cu` that a [`Gemm`] leaves open.
pub struct Ring {
    pub stages: usize,
    pub stage_columns: usize,
    pub cluster: usize,
    pub blocks_per_sm: usize,
    pub shared_bytes: usize,
}

/// How decode attention is spread over the card.
pub struct KvSplit {
    pub warps: usize,
    /// The most splits of one token's pages.
    pub most: usize,
    /// A split is not worth its merge below this many pages.
    pub least_pages: usize,
    /// The blocks to aim for, over all tokens and heads; `None` if splits may not depend on the batch.
    pub blocks: Option<usize>,
}

impl Target {
    pub fn new(card: &Card, options: Options) -> Self {
        let hopper = card.capability == 90 && !options.portable;
        Self { sms: card.sms, shared_bytes: card.shared_bytes, hopper, deterministic: options.deterministic }
    }

    /// Whether a step of this many tokens uses the GEMV kernel. It sums in another order than the tiled kernels.
    pub fn uses_gemv(&self, tokens: usize) -> bool {
        !self.deterministic && tokens <= tune::get("gemv_most", GEMV_MOST_TOKENS)
    }

    /// One wave of blocks of about 16 warps, so that the next kernel's blocks fit beside them.
    pub fn gemv(&self, shape: Shape, tokens: usize) -> Gemv {
        let knob = |name, default| tune::of(shape, name, default);
        let warps = knob("warps", 16);
        let ring_kind = knob("ring", 1 + usize::from(self.hopper));
        let ring = ring_kind > 0;
        let tokens = tokens.next_power_of_two();
        let window_bytes = knob("window", if ring && tokens > 1 && tokens <= 8 { 16 } else { 32 }) << 10;
        let steps = shape.columns / shape.format.step_columns();
        let step_bytes = 2 * tokens * shape.format.step_columns();

        let tiles = match (shape.rows / 16).div_ceil(self.sms * knob("waves", 1)) {
            one_wave @ ..=16 => one_wave,
            _ => 4,
        };
        let tiles = knob("tiles", tiles);
        let split = (warps / tiles).min(steps).min(window_bytes / step_bytes).max(1);
        let whole = steps.next_multiple_of(split);
        let window_steps =
            if steps * step_bytes <= window_bytes { whole } else { window_bytes / step_bytes / split * split };
        let windows = steps.div_ceil(window_steps).min(2);
        let shared_bytes = windows * window_steps * step_bytes + (tiles * split + 1) * tokens * 64;
        let slot_bytes = 1032 + shape.format.group.map_or(0, |group| 64 * shape.format.step_columns().div_ceil(group));
        let budget = (knob("budget", 113) << 10).min(self.shared_bytes);
        let depth = match ring {
            true => (budget.saturating_sub(shared_bytes) / (tiles * split * slot_bytes)).clamp(2, 8),
            false => {
                if shape.format.group.is_some() || tokens > 1 {
                    3
                } else {
                    4
                }
            }
        };
        let depth = knob("depth", depth).min(steps.div_ceil(split));
        let shared_bytes = shared_bytes + usize::from(ring) * depth * tiles * split * slot_bytes + 16;
        Gemv {
            ring: ring_kind,
            tokens,
            tiles,
            split,
            depth,
            ahead: knob("ahead", 0),
            window_steps,
            blocks_per_sm: knob("blocks", 2),
            shared_bytes,
        }
    }

    /// The tile and split of K that a rough model of the card finds fastest. `summed_anyway` says that the result
    /// goes to a kernel that can add up splits at no cost of a launch.
    pub fn gemm(&self, shape: Shape, tokens: usize, summed_anyway: bool) -> Gemm {
        let tokens = tokens.next_multiple_of(TOKEN_GRAIN);
        let per_row_fp8 = shape.format.code == Some(Code::Fp8) && shape.format.group.is_none();
        let fp8_input = self.hopper && !self.deterministic && per_row_fp8 && tokens > tune::get("fp8_above", 64);
        let widths: &[usize] = if self.hopper { &WGMMA_WIDTHS } else { &[64, 128] };
        let best = |tokens: usize, splits: std::ops::RangeInclusive<usize>| {
            let candidates =
                splits.flat_map(|splits| widths.iter().map(move |&tokens| Gemm { tokens, splits, fp8_input }));
            let cycles = |gemm: &Gemm| self.gemm_cycles(shape, tokens, *gemm, summed_anyway) as u64;
            candidates.min_by_key(cycles).expect("there is a candidate")
        };
        let any_splits = 1..=(shape.columns / 256).clamp(1, 16);
        if self.deterministic {
            // The splits fix the order of summation, so they are those that suit decoding, whatever the step.
            let splits = best(64, any_splits).splits;
            return best(tokens, splits..=splits);
        }
        let gemm = best(tokens, any_splits);
        Gemm { tokens: tune::of(shape, "bn", gemm.tokens), splits: tune::of(shape, "splits", gemm.splits), fp8_input }
    }

    /// The rates are an H100's; what matters is their ratios, which other cards roughly share.
    fn gemm_cycles(&self, shape: Shape, tokens: usize, gemm: Gemm, summed_anyway: bool) -> f64 {
        const SM_FLOPS: f64 = 4096.0;
        const SM_L2_BYTES: f64 = 48.0;
        const SM_MEMORY_BYTES: f64 = 13.0;
        const UNPACK_CYCLES: f64 = 3.0;
        const LAUNCH_CYCLES: f64 = 3000.0;
        let (width, sms) = (gemm.tokens as f64, self.sms as f64);
        let input_bytes = if gemm.fp8_input { 1.0 } else { 2.0 };
        let weight_bytes = (TILE_ROWS * shape.format.bits() / 8) as f64;

        let arithmetic = TILE_ROWS as f64 * width * input_bytes / SM_FLOPS;
        let unpacking = if shape.format.code.is_some() && !gemm.fp8_input { UNPACK_CYCLES } else { 0.0 };
        let loading = (weight_bytes + width * input_bytes * if gemm.tokens > 64 { 0.5 } else { 1.0 }) / SM_L2_BYTES;
        let column = arithmetic.max(unpacking).max(loading) + 0.1 * (loading + unpacking);
        let unit = shape.format.unit_columns();
        let tile = ((shape.columns / unit).div_ceil(gemm.splits) * unit) as f64 * column + 500.0 + 8.0 * width;
        let waves = (shape.rows / TILE_ROWS * tokens.div_ceil(gemm.tokens) * gemm.splits).div_ceil(self.sms);
        let (computing, reading) = (waves as f64 * tile, shape.bytes() as f64 / (SM_MEMORY_BYTES * sms));

        let summing = match gemm.splits {
            1 => 0.0,
            splits => {
                let traffic = (8 * splits * tokens * shape.rows) as f64 / (0.5 * SM_L2_BYTES * sms);
                traffic + if summed_anyway { 0.0 } else { LAUNCH_CYCLES }
            }
        };
        computing.max(reading) + 0.3 * computing.min(reading) + summing
    }

    pub fn ring(&self, shape: Shape, gemm: Gemm) -> Ring {
        let knob = |name, default| tune::of(shape, name, default);
        let narrow = gemm.tokens <= 64;
        let stage_columns = match shape.format.code {
            None => 64,
            Some(Code::Int8 | Code::Fp8) if !narrow && !gemm.fp8_input => 64,
            Some(_) => 128,
        };
        let input_bytes = gemm.tokens * stage_columns * if gemm.fp8_input { 1 } else { 2 };
        let scale_bytes = shape.format.group.map_or(0, |group| 4 * TILE_ROWS * stage_columns.div_ceil(group));
        let stage_bytes = input_bytes + TILE_ROWS * stage_columns * shape.format.bits() / 8 + scale_bytes + 16;
        let fixed_bytes = (8 << 10) + 512;
        // A narrow tile leaves half the SM to the next kernel, whose weights then arrive while this one ends.
        let blocks_per_sm = if narrow { knob("half", 2) } else { 1 };
        let budget = (self.shared_bytes + 1024) / blocks_per_sm - 1024;
        let stages = ((budget - fixed_bytes) / stage_bytes).min(knob("stages", 16));
        let paired = knob("cluster", (!narrow).into()) == 1 && shape.rows.is_multiple_of(2 * TILE_ROWS);
        Ring {
            stages,
            stage_columns,
            cluster: 1 + usize::from(paired),
            blocks_per_sm,
            shared_bytes: fixed_bytes + stages * stage_bytes,
        }
    }

    /// For a step with `tasks` tokens to attend one by one.
    pub fn kv_split(&self, heads: Heads, tasks: usize) -> KvSplit {
        if self.deterministic {
            return KvSplit { warps: 4, most: 8, least_pages: 16, blocks: None };
        }
        let unsplit_blocks = tasks.max(1) * heads.kv;
        let warps = tune::get("awarps", if unsplit_blocks <= self.sms { 8 } else { 4 });
        let blocks = self.sms * tune::get("ablocks", if warps == 8 { 1 } else { 4 });
        let most = tune::get("amost", blocks.div_ceil(unsplit_blocks).clamp(2, 32));
        KvSplit { warps, most, least_pages: tune::get("apages", 16), blocks: Some(blocks) }
    }
}

impl KvSplit {
    /// The splits for a token that sees `pages` pages, in a step whose blocks have `all_pages` to read.
    pub fn splits(&self, pages: usize, all_pages: usize) -> usize {
        let share = self.blocks.map_or(0, |blocks| all_pages.div_ceil(blocks)).max(self.least_pages);
        ((pages + share / 2) / share).clamp(1, self.most)
    }
}
