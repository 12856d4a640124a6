//! The kernel, tile and ring of a tiled product.

use std::ops::RangeInclusive;

use super::{Target, bucket};
use crate::Code;
use crate::cuda::matrix::Shape;
use crate::quantize::SCALE_BLOCK;

/// In tokens.
pub const NARROWEST_TILE: usize = 16;
pub const WIDEST_TILE: usize = 256;
/// Below this many multiplications, quantizing the inputs takes longer than the FP8 tensor cores save.
const FP8_LEAST_PRODUCTS: usize = 1 << 30;
/// With fewer, a product waits for its weights either way.
pub const FP8_LEAST_TOKENS: usize = 65;
/// Up to this width, scaling a stage's sums costs less than scaling its weights.
const MOST_EXACT_TOKENS: usize = 64;
/// With no more columns than this, a ring has nothing to hide.
const MOST_WMMA_COLUMNS: usize = 256;
const MOST_STAGES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiled {
    Wgmma,
    Mma,
    Wmma,
}

/// A tiled product.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub kernel: Tiled,
    /// The tile's height.
    pub rows: usize,
    /// The tile's width.
    pub tokens: usize,
    pub splits: usize,
    /// Whether the inputs are quantized for the FP8 tensor cores.
    pub fp8_input: bool,
    /// By how many tokens at a time a tile narrows to those that it has.
    pub width_step: usize,
    /// Whether all the product's tokens would fit one tile. Long stages then gain more than a cluster does.
    pub is_short: bool,
}

/// The macros of `gemm_wgmma.cu` and `gemm_mma.cu` that a [`Gemm`] leaves open.
pub struct Ring {
    pub stages: usize,
    pub stage_columns: usize,
    pub cluster: usize,
    pub scales_sums: bool,
    pub shared_bytes: usize,
}

impl Tiled {
    /// wgmma takes any multiple of eight, but each is another kernel to compile.
    fn widths(self) -> &'static [usize] {
        match self {
            Self::Wgmma => &[16, 32, 64, 96, 128, 192, 256],
            Self::Mma => &[16, 32, 64, 128],
            Self::Wmma => &[64],
        }
    }
}

impl Gemm {
    /// A warp's tiles of 16 rows in `gemm_mma`, and its tokens. In the largest tile, no two warps unpack the same rows.
    pub fn warp_share(self, shape: Shape) -> (usize, usize) {
        match self.rows * self.tokens > 128 * 128 {
            true if self.unpacks(shape) => (2, self.tokens),
            true => (4, 64),
            false => (2, self.tokens.min(64)),
        }
    }

    fn unpacks(self, shape: Shape) -> bool {
        shape.format.code.is_some() && !self.fp8_input
    }

    /// Whether each group's FP8 products take a scale, and so need registers beside the sums.
    fn is_scaled(self, shape: Shape) -> bool {
        self.fp8_input && shape.format.group.is_some()
    }

    /// A block's threads in `gemm_wgmma`. The loading warps come as a whole warpgroup where they must lend registers.
    pub fn wgmma_threads(self) -> usize {
        let lends = match self.rows {
            128 => self.tokens > 128,
            192 => self.tokens > 96,
            _ => self.tokens > 40,
        };
        2 * self.rows + if lends { 128 } else { 64 }
    }

    /// A block's warps in `gemm_mma`.
    pub fn warps(self, shape: Shape) -> usize {
        let (tiles, tokens) = self.warp_share(shape);
        self.rows / 16 / tiles * self.tokens / tokens
    }

    /// The bytes of so many columns of the tile's inputs, weights and scales.
    fn stage_bytes(self, Shape { format, .. }: Shape, columns: usize) -> usize {
        let scales = |group| self.rows * columns.div_ceil(group) + if self.fp8_input { self.tokens } else { 0 };
        self.tokens * columns * if self.fp8_input { 1 } else { 2 }
            + self.rows * columns * format.bits() / 8
            + format.group.map_or(0, |group| format.scale_bytes() * scales(group))
    }
}

impl Target {
    /// WMMA has the lower rate, so it takes only products that are over in one wave. Its bits need not be `gemm_mma`'s.
    fn tiled_kernel(&self, shape: Shape, tokens: usize) -> Tiled {
        let is_brief = shape.columns <= MOST_WMMA_COLUMNS && shape.rows / 128 * tokens.div_ceil(64) <= self.sms;
        match self.hopper {
            true => Tiled::Wgmma,
            false if is_brief && !self.deterministic => Tiled::Wmma,
            false => Tiled::Mma,
        }
    }

    /// The height and width of tiles for experts that get `rows` rows among them: wide enough that most experts need one.
    /// `has_fp8` says that the inputs are at hand in e4m3.
    pub fn routed_tile(&self, shape: Shape, rows: usize, experts: usize, has_fp8: bool) -> Gemm {
        let (mean, kernel) = (rows.div_ceil(experts), if self.hopper { Tiled::Wgmma } else { Tiled::Mma });
        let at_least = |least| kernel.widths().iter().copied().find(|&width| width >= least);
        let fitted = at_least(mean + 2 * mean.isqrt()).unwrap_or(128);
        // Wide tiles are bound by arithmetic, so each narrows to its expert's tokens.
        let (tokens, width_step) = match self.hopper && fitted > 64 {
            true => (at_least((mean * 3 / 2).max(128)).unwrap_or(WIDEST_TILE), 32),
            false => (fitted, fitted),
        };
        let is_tall = self.hopper && tokens <= 64 && shape.rows.is_multiple_of(256);
        let is_large = tokens >= FP8_LEAST_TOKENS && rows * shape.rows * shape.columns >= FP8_LEAST_PRODUCTS;
        let fp8_input = has_fp8 && is_large && self.takes_fp8_rows(shape);
        Gemm {
            kernel,
            rows: if is_tall { 256 } else { 128 },
            tokens,
            splits: 1,
            fp8_input,
            width_step,
            is_short: false,
        }
    }

    /// Whether a large product takes its inputs in e4m3, with one scale for each token.
    pub fn takes_fp8_rows(&self, Shape { format, .. }: Shape) -> bool {
        self.fp8_activations && format.code == Some(Code::Fp8) && format.group.is_none()
    }

    /// The rows that give every SM one tile, if the matrix has just a few more. Those take a launch of their own, split
    /// finely, rather than a second wave that leaves most of the card idle.
    pub fn whole_wave_rows(&self, shape: Shape, tokens: usize) -> Option<usize> {
        let is_narrow = self.hopper && !self.deterministic && !self.uses_gemv(tokens) && tokens <= 64;
        let waves = [128, 256].map(|height| height * self.sms);
        waves.into_iter().find(|&rows| is_narrow && (rows + 1..=rows + rows / 16).contains(&shape.rows))
    }

    /// The tile and split of K that a rough model of the card finds fastest. `summed_anyway` says that the result
    /// goes to a kernel that can add up splits at no cost of a launch.
    pub fn gemm(&self, shape: Shape, tokens: usize, summed_anyway: bool) -> Gemm {
        let mut splits = 1..=(shape.columns / 256).clamp(1, 16);
        if self.deterministic {
            // The splits fix the order of summation, so they are those that suit decoding, whatever the step.
            let fixed = self.gemm_among(shape, 64, splits, summed_anyway).splits;
            splits = fixed..=fixed;
        }
        self.gemm_among(shape, tokens, splits, summed_anyway)
    }

    /// The same, with one of these numbers of `splits`.
    pub fn gemm_among(&self, shape: Shape, tokens: usize, splits: RangeInclusive<usize>, summed_anyway: bool) -> Gemm {
        let tokens = bucket(tokens).max(NARROWEST_TILE);
        let suits_fp8 = shape.format.code == Some(Code::Fp8) && matches!(shape.format.group, None | Some(SCALE_BLOCK));
        let fp8_input = self.fp8_activations
            && suits_fp8
            && tokens >= FP8_LEAST_TOKENS
            && tokens * shape.rows * shape.columns >= FP8_LEAST_PRODUCTS;
        let tiles = self.tiles(shape, tokens, fp8_input);
        let candidates = splits.flat_map(|splits| tiles.iter().map(move |&tile| Gemm { splits, ..tile }));
        let cycles = |gemm: &Gemm| self.gemm_cycles(shape, tokens, *gemm, summed_anyway) as u64;
        candidates.min_by_key(cycles).expect("there is a candidate")
    }

    /// Those that are worth weighing for a bucket of `tokens`.
    fn tiles(&self, shape: Shape, tokens: usize, fp8_input: bool) -> Vec<Gemm> {
        let (kernel, is_short) = (self.tiled_kernel(shape, tokens), tokens <= WIDEST_TILE);
        let tile = |rows, tokens| Gemm { kernel, rows, tokens, splits: 1, fp8_input, width_step: tokens, is_short };
        let heights = [128, 256].into_iter().filter(|&rows| shape.rows.is_multiple_of(rows));
        let usual = heights.flat_map(|rows| kernel.widths().iter().map(move |&width| tile(rows, width)));
        let suits_wgmma = |tile: &Gemm| tile.tokens < tokens && (tile.rows == 128 || tile.tokens <= 64);
        let usual = usual.filter(|tile| tile.tokens >= tokens.min(32) && (!self.hopper || suits_wgmma(tile)));
        // These hold all the tokens exactly, and their heights need not divide the rows.
        let exact = [128, 192, 256].into_iter().filter(|&rows| self.hopper && is_short && rows <= shape.rows);
        usual.chain(exact.map(|rows| tile(rows, tokens))).filter(|&tile| self.can_run(shape, tile)).collect()
    }

    fn can_run(&self, shape: Shape, tile: Gemm) -> bool {
        let is_scaled = tile.is_scaled(shape);
        match (tile.kernel, tile.rows) {
            (Tiled::Wgmma, 128) => true,
            (Tiled::Wgmma, _) if is_scaled => tile.tokens <= 64,
            (Tiled::Wgmma, 192) => tile.tokens <= 160,
            (Tiled::Wgmma, _) => tile.tokens <= 104,
            (Tiled::Mma, 128) => self.ring(shape, tile).stages >= 2,
            (Tiled::Mma, _) => self.ring(shape, tile).stages >= 3 && !(is_scaled && tile.tokens > 64),
            (Tiled::Wmma, rows) => rows == 128,
        }
    }

    /// The rates are per SM and cycle, fitted on Hopper; what matters is their ratios, which other cards roughly share.
    fn gemm_cycles(&self, shape: Shape, tokens: usize, gemm: Gemm, summed_anyway: bool) -> f64 {
        const FLOPS: f64 = 4096.0;
        const L2_BYTES: f64 = 42.0;
        const MEMORY_BYTES: f64 = 16.0;
        // Unpacking is bound by latency, so twice the rows, on twice the warps, take less than twice as long.
        const UNPACKING: f64 = 8.3;
        const LAUNCH_CYCLES: f64 = 2500.0;
        const CROWDING_CYCLES: f64 = 1000.0;
        let (height, width, sms) = (gemm.rows as f64, gemm.tokens as f64, self.sms as f64);
        let (input_bytes, is_mma) = (if gemm.fp8_input { 1.0 } else { 2.0 }, gemm.kernel == Tiled::Mma);

        // A tile's cycles per column are mostly those of its slowest stage.
        let arithmetic = height * width * input_bytes / FLOPS * if is_mma { 1.55 } else { 1.0 };
        let unpacking = match gemm.unpacks(shape) {
            true if is_mma => height * width / gemm.warp_share(shape).1 as f64 / 50.0,
            true => height.powf(0.8) / UNPACKING,
            false => 0.0,
        };
        // The choices time no worse if wide tiles count as pairs even where `ring` gives them no cluster.
        let shared_by = if gemm.tokens > 64 && gemm.rows == 128 && !is_mma { 2.0 } else { 1.0 };
        let loading = (height * shape.format.bits() as f64 / 8.0 + width * input_bytes / shared_by) / L2_BYTES;
        let column = (arithmetic.powi(2) + unpacking.powi(2)).sqrt().max(loading) + 0.1 * (loading + arithmetic);
        let unit = shape.format.unit_columns();
        let tile =
            ((shape.columns / unit).div_ceil(gemm.splits) * unit) as f64 * column + 500.0 + height * width / 16.0;
        let blocks = shape.rows.div_ceil(gemm.rows) * tokens.div_ceil(gemm.tokens) * gemm.splits;
        // Four warps alone on an SM leave it waiting.
        let idles = is_mma && gemm.warps(shape) == 4 && (blocks <= self.sms || !self.holds_two(shape, gemm));
        let computing = blocks.div_ceil(self.sms) as f64 * (tile * if idles { 1.5 } else { 1.0 });
        let reading = shape.bytes() as f64 / (MEMORY_BYTES * sms);

        let traffic = (8 * gemm.splits * tokens * shape.rows) as f64 / (0.5 * L2_BYTES * sms);
        let summing = match gemm.splits {
            1 => 0.0,
            _ if !summed_anyway => traffic + LAUNCH_CYCLES,
            // A tall tile leaves the next kernel no registers to start in, which shows in a short step.
            _ if self.hopper && gemm.rows > 128 && tokens <= 64 => traffic + CROWDING_CYCLES,
            _ => traffic,
        };
        computing.max(reading) + 0.3 * computing.min(reading) + summing
    }

    pub fn ring(&self, shape: Shape, gemm: Gemm) -> Ring {
        if gemm.kernel == Tiled::Mma {
            return self.mma_ring(shape, gemm);
        }
        let (stage_bytes, fixed_bytes) = (|columns| gemm.stage_bytes(shape, columns) + 32, 68 * gemm.rows);
        let longest = if shape.format.code.is_some() { 128 } else { 64 };
        let holds_three = fixed_bytes + 3 * stage_bytes(longest) <= self.streaming_bytes;
        let streams = gemm.tokens <= 64 || gemm.rows > 128 || gemm.is_short && holds_three;
        let stage_columns = match shape.format.code {
            Some(Code::Int8 | Code::Fp8) if !streams && !gemm.fp8_input => 64,
            _ => longest,
        };
        let budget = if streams { self.streaming_bytes } else { self.shared_bytes };
        let stages = ((budget - fixed_bytes) / stage_bytes(stage_columns)).min(MOST_STAGES);
        let paired = !streams && shape.rows.is_multiple_of(2 * gemm.rows);
        let shared_bytes = (fixed_bytes + stages * stage_bytes(stage_columns)).max(self.claimed_bytes);
        let scales_sums = !self.deterministic
            && !gemm.fp8_input
            && gemm.tokens <= MOST_EXACT_TOKENS
            && shape.format.has_one_scale_for(stage_columns);
        Ring { stages, stage_columns, scales_sums, cluster: 1 + usize::from(paired), shared_bytes }
    }

    /// Narrow tiles leave room for a second block where they can. A stage is as long as leaves room for three.
    fn mma_ring(&self, shape: Shape, gemm: Gemm) -> Ring {
        let (step, is_scaled) = (shape.format.step_columns(), gemm.is_scaled(shape));
        let bytes = |columns| gemm.stage_bytes(shape, columns) + 256;
        let (shortest, half) = (if is_scaled { SCALE_BLOCK } else { step }, self.shared_bytes / 2 - 1024);
        let pairs_up = (gemm.tokens <= 32 || gemm.warps(shape) == 4) && 3 * bytes(shortest) <= half;
        let budget = if pairs_up { half } else { self.shared_bytes };
        let longest = shape.format.unit_columns();
        let stage_columns = if 3 * bytes(longest) <= budget { longest } else { shortest };
        let stages = (budget / bytes(stage_columns)).min(MOST_STAGES);
        Ring { stages, stage_columns, scales_sums: false, cluster: 1, shared_bytes: stages * bytes(stage_columns) }
    }

    fn holds_two(&self, shape: Shape, gemm: Gemm) -> bool {
        self.mma_ring(shape, gemm).shared_bytes < self.shared_bytes / 2
    }
}
