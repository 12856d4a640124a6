//! Weights in the blocks that GGUF and NVFP4 checkpoints are published in.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use half::f16;

use crate::numerics::{hash, random_weight, widen_fp8};

/// Blocks are cut, and unpacked, in runs of this many columns.
pub(crate) const RUN: usize = 32;

/// What IQ4's nibbles stand for.
const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const TWICE_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The e2m1 code of an unpacked FP4 value, which is twice its own.
pub(crate) fn e2m1(twice: i8) -> u8 {
    const CODES: [u8; 256] = {
        let (mut codes, mut code) = ([0; 256], 16);
        while code > 0 {
            code -= 1;
            codes[TWICE_E2M1[code] as u8 as usize] = code as u8;
        }
        codes
    };
    CODES[usize::from(twice as u8)]
}

/// The layout of a block. All but NVFP4 are ggml's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "these are the published names")]
pub enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    /// An e4m3 scale, then 16 values in e2m1: neighbours share a byte, the first in its low half.
    NVFP4,
}

impl BlockType {
    /// Weights in one block.
    pub fn weights(self) -> usize {
        match self {
            Self::NVFP4 => 16,
            Self::Q2_K | Self::Q3_K | Self::Q4_K | Self::Q5_K | Self::Q6_K | Self::IQ4_XS => 256,
            _ => 32,
        }
    }

    /// Bytes in one block.
    pub fn bytes(self) -> usize {
        match self {
            Self::Q4_0 | Self::IQ4_NL => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q2_K => 84,
            Self::Q3_K => 110,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
            Self::IQ4_XS => 136,
            Self::MXFP4 => 17,
            Self::NVFP4 => 9,
        }
    }

    /// The bytes of a row of `width` weights.
    pub fn row_bytes(self, width: usize) -> usize {
        width / self.weights() * self.bytes()
    }

    /// Unpacks run `r` of the block that `b` starts with, or two blocks of NVFP4.
    #[inline(always)]
    fn unpack(self, b: &[u8], r: usize, codes: &mut [i8; RUN]) -> Factors {
        #[inline(always)]
        fn fill(codes: &mut [i8; RUN], code: impl Fn(usize) -> i8) {
            *codes = std::array::from_fn(code);
        }
        let half = |at: usize| f16::from_le_bytes([b[at], b[at + 1]]).to_f32();
        let bits = |at: usize, shift: usize, count: u32| (b[at] >> shift & ((1 << count) - 1)) as i8;
        // Sixteen bytes from `at` hold a run: its first half in their low nibbles.
        let nibble = |at: usize, i: usize| bits(at + i % 16, i / 16 * 4, 4);
        let fifth = |at: usize, i: usize| bits(at + i / 8, i % 8, 1) << 4;
        // In the K types, 32 bytes hold a field of as many runs as fit.
        let field = |at: usize, count: usize, i: usize| bits(at + r * count / 8 * RUN + i, r * count % 8, count as u32);
        let six_bits = |at: usize, shift: usize| match r {
            ..4 => f32::from(bits(at + r, 0, 6)),
            _ => f32::from(bits(8 + r, shift, 4) | bits(at + r - 4, 6, 2) << 4),
        };
        let groups = [2 * r, 2 * r + 1];
        match self {
            Self::Q4_0 => fill(codes, |i| nibble(2, i) - 8),
            Self::Q4_1 => fill(codes, |i| nibble(4, i)),
            Self::Q5_0 => fill(codes, |i| (nibble(6, i) | fifth(2, i)) - 16),
            Self::Q5_1 => fill(codes, |i| nibble(8, i) | fifth(4, i)),
            Self::Q8_0 => fill(codes, |i| b[2 + i] as i8),
            Self::Q2_K => fill(codes, |i| field(16, 2, i)),
            Self::Q3_K => fill(codes, |i| (field(32, 2, i) | field(0, 1, i) << 2) - 4),
            Self::Q4_K => fill(codes, |i| field(16, 4, i)),
            Self::Q5_K => fill(codes, |i| field(48, 4, i) | field(16, 1, i) << 4),
            Self::Q6_K => {
                fill(codes, |i| (bits(r / 4 * 64 + r % 2 * RUN + i, r % 4 / 2 * 4, 4) | field(128, 2, i) << 4) - 32)
            }
            Self::IQ4_NL => fill(codes, |i| IQ4[nibble(2, i) as usize]),
            Self::IQ4_XS => fill(codes, |i| IQ4[nibble(8 + 16 * r, i) as usize]),
            Self::MXFP4 => fill(codes, |i| TWICE_E2M1[nibble(1, i) as usize]),
            Self::NVFP4 => fill(codes, |i| TWICE_E2M1[bits(1 + i / 16 + i / 2, i % 2 * 4, 4) as usize]),
        }
        let steps = match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::IQ4_NL => [[1.0, 0.0]; 2],
            Self::Q4_1 | Self::Q5_1 => [[1.0, -1.0]; 2],
            Self::Q2_K => groups.map(|g| [bits(g, 0, 4), bits(g, 4, 4)].map(f32::from)),
            Self::Q3_K => groups.map(|g| {
                let scale = bits(96 + g % 8, g / 8 * 4, 4) | bits(104 + g % 4, g / 4 * 2, 2) << 4;
                [f32::from(scale - 32), 0.0]
            }),
            Self::Q4_K | Self::Q5_K => [[six_bits(4, 0), six_bits(8, 4)]; 2],
            Self::Q6_K => groups.map(|g| [f32::from(b[192 + g] as i8), 0.0]),
            Self::IQ4_XS => {
                let scale = bits(4 + r / 2, r % 2 * 4, 4) | bits(2 + r / 4, r % 4 * 2, 2) << 4;
                [[f32::from(scale - 32), 0.0]; 2]
            }
            Self::MXFP4 => [[f64::from_bits((u64::from(b[0]) + 1023 - 128) << 52) as f32, 0.0]; 2],
            Self::NVFP4 => [b[0], b[9]].map(|scale| [widen_fp8(scale) / 2.0, 0.0]),
        };
        let units = match self.units_at() {
            Some(at) => [half(at), if self.has_minimums() { half(at + 2) } else { 0.0 }],
            None => [1.0, 0.0],
        };
        Factors { units, steps }
    }

    /// Where a block has its f16 unit of scales, which that of any minimums follows.
    fn units_at(self) -> Option<usize> {
        match self {
            Self::MXFP4 | Self::NVFP4 => None,
            Self::Q2_K => Some(80),
            Self::Q3_K => Some(108),
            Self::Q6_K => Some(208),
            _ => Some(0),
        }
    }

    /// With them codes start at zero; without, they are signed.
    pub(crate) fn has_minimums(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q2_K | Self::Q4_K | Self::Q5_K)
    }

    /// Of an unpacked code.
    pub(crate) fn code_bits(self) -> usize {
        match self {
            Self::Q2_K => 2,
            Self::Q3_K => 3,
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K | Self::MXFP4 | Self::NVFP4 => 5,
            Self::Q6_K => 6,
            Self::Q8_0 | Self::IQ4_NL | Self::IQ4_XS => 8,
        }
    }

    /// The columns that share a scale.
    pub(crate) fn group(self) -> usize {
        if matches!(self, Self::Q2_K | Self::Q3_K | Self::Q6_K | Self::NVFP4) { 16 } else { RUN }
    }
}

/// The scale and the minimum of each half of a run, as multiples of its block's units.
#[derive(Clone, Copy)]
pub(crate) struct Factors {
    pub units: [f32; 2],
    pub steps: [[f32; 2]; 2],
}

impl Factors {
    /// A weight is `code * scale - minimum`, times the tensor's factor.
    pub fn of_half(self, half: usize) -> [f32; 2] {
        [0, 1].map(|which| self.units[which] * self.steps[half][which])
    }
}

/// Some columns of whole rows of blocks. They are loaded without rounding.
pub struct Blocks<'a> {
    pub(crate) kind: BlockType,
    pub(crate) bytes: Cow<'a, [u8]>,
    pub(crate) rows: usize,
    /// The length of a whole row.
    pub(crate) width: usize,
    /// The columns, in the order that inputs meet them.
    pub(crate) kept: Vec<Range<usize>>,
    /// Multiplies every weight.
    pub(crate) factor: f32,
}

impl<'a> Blocks<'a> {
    /// Kept columns start and end at multiples of this.
    pub const CUT: usize = RUN;

    /// The `kept` columns, in that order, of the rows in `bytes`, each `width` weights long, times `factor`.
    pub fn new(kind: BlockType, bytes: Cow<'a, [u8]>, width: usize, kept: Vec<Range<usize>>, factor: f32) -> Self {
        let is_whole = width.is_multiple_of(kind.weights()) && bytes.len().is_multiple_of(kind.row_bytes(width));
        assert!(is_whole, "blocks come in whole rows");
        let is_runs = |range: &Range<usize>| (range.start | range.end).is_multiple_of(RUN) && range.end <= width;
        assert!(kept.iter().all(is_runs), "blocks are cut between runs");
        Self { kind, rows: bytes.len() / kind.row_bytes(width), bytes, width, kept, factor }
    }

    pub(crate) fn columns(&self) -> usize {
        self.kept.iter().map(Range::len).sum()
    }

    /// The most columns, up to a K type's block, at whose multiples all cuts lie.
    pub(crate) fn cut_columns(&self) -> usize {
        1 << self.kept.iter().fold(256, |bits, columns| bits | columns.start | columns.end).trailing_zeros()
    }

    /// Seeded weights around zero, with about this `deviation`: so many `rows` from `first_row` on.
    pub fn random(
        kind: BlockType,
        seed: u64,
        deviation: f32,
        rows: Range<usize>,
        width: usize,
        kept: Vec<Range<usize>>,
    ) -> Self {
        let (pool, size) = (kind.random_pool(), kind.row_bytes(width));
        let mut bytes = Vec::with_capacity(rows.len() * size);
        for row in rows {
            // A row is pieces of the pool, of no more than half its length.
            for (piece, done) in (0..size).step_by(pool.bytes.len() / 2).enumerate() {
                let first = hash(hash(seed, row as u64), piece as u64) as usize % (POOL_BLOCKS / 2) * kind.bytes();
                bytes.extend_from_slice(&pool.bytes[first..][..(size - done).min(pool.bytes.len() / 2)]);
            }
        }
        Self::new(kind, bytes.into(), width, kept, deviation / pool.deviation)
    }

    /// Calls `visit` with the number, codes and factors of each kept run of a row.
    #[inline(always)]
    pub(crate) fn for_each_run(&self, row: usize, mut visit: impl FnMut(usize, &[i8; RUN], Factors)) {
        let (kind, mut codes) = (self.kind, [0; RUN]);
        let blocks = &self.bytes[row * kind.row_bytes(self.width)..];
        for (index, start) in self.kept.iter().flat_map(|range| range.clone().step_by(RUN)).enumerate() {
            let factors = kind.unpack(&blocks[kind.row_bytes(start)..], start % kind.weights() / RUN, &mut codes);
            visit(index, &codes, factors);
        }
    }

    /// The kept weights, row after row.
    pub(crate) fn widen(&self) -> Vec<f32> {
        let mut out = Vec::with_capacity(self.rows * self.columns());
        for row in 0..self.rows {
            self.for_each_run(row, |_, codes, factors| {
                for (half, codes) in codes.chunks(RUN / 2).enumerate() {
                    let [scale, minimum] = factors.of_half(half);
                    out.extend(codes.iter().map(|&code| (f32::from(code) * scale - minimum) * self.factor));
                }
            });
        }
        out
    }
}

const POOL_BLOCKS: usize = 1 << 17;

/// Random blocks of one type. Making each of a large model's would take minutes.
struct Pool {
    bytes: Vec<u8>,
    deviation: f32,
}

impl BlockType {
    fn random_pool(self) -> &'static Pool {
        static POOLS: [OnceLock<Pool>; BlockType::NVFP4 as usize + 1] = [const { OnceLock::new() }; _];
        POOLS[self as usize].get_or_init(|| {
            let words = 0..(POOL_BLOCKS * self.bytes() / 8) as u64;
            let mut bytes: Vec<u8> = words.flat_map(|index| hash(1, index).to_le_bytes()).collect();
            for (index, block) in bytes.chunks_mut(self.bytes()).enumerate() {
                // Units of either sign, so that the mean is zero.
                let unit =
                    (1.0 + random_weight(2, index as u64, 0.3)).copysign(random_weight(3, index as u64, 1.0)) / 64.0;
                let centre = (1 << (self.code_bits() - 1)) as f32 * if self.weights() == RUN { -1.0 } else { 1.0 };
                let units = [unit, unit * centre].map(|unit| f16::from_f32(unit).to_le_bytes());
                match self.units_at() {
                    Some(at) if self.has_minimums() => block[at..at + 4].copy_from_slice(units.as_flattened()),
                    Some(at) => block[at..at + 2].copy_from_slice(&units[0]),
                    None if self == Self::MXFP4 => block[0] = 120 + block[0] % 3,
                    // Subnormal ones too.
                    None => block[0] %= 24,
                }
            }
            let sample =
                Blocks::new(self, bytes[..self.row_bytes(1 << 16)].into(), 1 << 16, vec![0..RUN, RUN..1 << 16], 1.0)
                    .widen();
            let deviation = (sample.iter().map(|weight| weight * weight).sum::<f32>() / sample.len() as f32).sqrt();
            Pool { bytes, deviation }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::BlockType::*;
    use super::*;
    use crate::Dtype;

    /// `scripts/fixtures/blocks.py` wrote, for each type, two rows of random blocks and then their weights.
    #[test]
    fn blocks_hold_what_the_gguf_package_reads_in_them() {
        const WIDTH: usize = 512;
        let mut rest = &include_bytes!("../../tests/fixtures/blocks.bin")[..];
        for kind in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, NVFP4] {
            let bytes = rest.split_off(..2 * kind.row_bytes(WIDTH)).unwrap();
            let weights = Dtype::F32.decode(rest.split_off(..2 * WIDTH * 4).unwrap());
            let read = |kept, factor| Blocks::new(kind, bytes.into(), WIDTH, kept, factor).widen();
            assert_eq!(read(vec![0..32, 32..WIDTH], 1.0), weights, "{kind:?}");
            let cut = weights.chunks(WIDTH).flat_map(|row| [&row[224..320], &row[32..64]].concat());
            assert_eq!(read(vec![224..320, 32..64], 0.3), cut.map(|x| x * 0.3).collect::<Vec<_>>(), "{kind:?}");
        }
        assert!(rest.is_empty());
    }
}
