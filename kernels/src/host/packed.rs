//! The CPU's weights: kept in the checkpoint's precision or as packed codes, and widened a few rows at a time.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::simd::{Isa, Kernel, Weight, dots};
use crate::numerics::{widen_bf16, widen_fp4, widen_fp8};
use crate::quantize::Settled;
use crate::{Code, Dense, Dtype, Quantized, Values, Weights};

/// Rows that one call of `dots` takes; matrices are padded to a multiple.
pub const TILE_ROWS: usize = 4;
/// With four rows, three tokens fill the sixteen vector registers of AVX2.
const TILE_TOKENS: usize = 3;
/// Rows are padded to a multiple of this, the columns of one int4 block.
const BLOCK_COLUMNS: usize = 32;

pub struct Packed {
    /// Stored columns in a row.
    pub stride: usize,
    /// The input that each stored column meets, if they were reordered.
    pub order: Option<Vec<u32>>,
    values: Stored,
}

enum Stored {
    Bf16(Vec<u16>),
    F16(Vec<f16>),
    F32(Vec<f32>),
    /// In an int4 block, byte `i` holds columns `i` and `i + 16`, so that each half widens with one mask.
    Codes {
        code: Code,
        fp4: bool,
        bytes: Vec<u8>,
        run: usize,
        scales: Vec<f32>,
        zeros: Vec<u8>,
    },
}

impl Packed {
    pub fn new(weights: &Weights, fp4: bool) -> Self {
        match weights.settle() {
            Settled::Dense(dense) => Self::from_dense(dense),
            Settled::Quantized(quantized) => Self::from_codes(&quantized, fp4),
        }
    }

    fn from_dense(dense: &Dense) -> Self {
        fn narrow<T: Clone + Default>(dense: &Dense, stride: usize, convert: impl Fn(f32) -> T) -> Vec<T> {
            let mut out = vec![T::default(); dense.rows.next_multiple_of(TILE_ROWS) * stride];
            for (row, stored) in out.chunks_mut(stride).take(dense.rows).enumerate() {
                let values = dense.whole_row(row);
                stored.iter_mut().zip(&values[dense.columns.clone()]).for_each(|(to, &from)| *to = convert(from));
            }
            out
        }
        let stride = dense.columns.len().next_multiple_of(BLOCK_COLUMNS);
        let values = match dense.values {
            Values::Stored { dtype: Dtype::F32, .. } => Stored::F32(narrow(dense, stride, |value| value)),
            Values::Stored { dtype: Dtype::F16, .. } => Stored::F16(narrow(dense, stride, f16::from_f32)),
            _ => Stored::Bf16(narrow(dense, stride, |value| (value.to_bits() >> 16) as u16)),
        };
        Self { stride, order: None, values }
    }

    fn from_codes(quantized: &Quantized, fp4: bool) -> Self {
        let grouping = quantized.grouping();
        let stride = grouping.runs.len() * grouping.size;
        let (mut bytes, mut scales, mut zeros) = (Vec::new(), Vec::new(), Vec::new());
        for row in (0..quantized.rows.next_multiple_of(TILE_ROWS)).map(|row| row.min(quantized.rows - 1)) {
            let mut codes = quantized.ordered_row(row, &grouping).into_owned();
            codes.resize(stride, 0);
            if quantized.code == Code::Int4 {
                let blocks = codes.chunks(BLOCK_COLUMNS);
                bytes.extend(blocks.flat_map(|block| (0..16).map(|i| block[i] | block[i + 16] << 4)));
            } else {
                bytes.extend(codes);
            }
            for (scale, zero) in quantized.run_scales(row, &grouping.runs) {
                scales.push(scale);
                zeros.push(zero);
            }
        }
        bytes.shrink_to_fit();
        let values = Stored::Codes { code: quantized.code, fp4, bytes, run: grouping.size, scales, zeros };
        Self { stride, order: grouping.order, values }
    }

    pub fn bytes(&self) -> usize {
        match &self.values {
            Stored::Bf16(values) => size_of_val(&values[..]),
            Stored::F16(values) => size_of_val(&values[..]),
            Stored::F32(values) => size_of_val(&values[..]),
            Stored::Codes { bytes, scales, zeros, .. } => bytes.len() + size_of_val(&scales[..]) + zeros.len(),
        }
    }

    /// Fills `out` with whole stored rows, starting at `first_row`.
    #[inline(always)]
    pub fn widen(&self, first_row: usize, out: &mut [f32]) {
        let span = first_row * self.stride..first_row * self.stride + out.len();
        match &self.values {
            Stored::Bf16(values) => out.iter_mut().zip(&values[span]).for_each(|(to, &from)| *to = widen_bf16(from)),
            Stored::F16(values) => values[span].convert_to_f32_slice(out),
            Stored::F32(values) => out.copy_from_slice(&values[span]),
            Stored::Codes { code, fp4, bytes, run, scales, zeros } => {
                for (index, out) in out.as_chunks_mut::<BLOCK_COLUMNS>().0.iter_mut().enumerate() {
                    let at = span.start + index * BLOCK_COLUMNS;
                    let (scale, zero) = (scales[at >> run.ilog2()], i32::from(zeros[at >> run.ilog2()]));
                    match code {
                        Code::Int4 if *fp4 => {
                            for (i, byte) in bytes[at / 2..][..16].iter().enumerate() {
                                (out[i], out[i + 16]) = (widen_fp4(byte & 15) * scale, widen_fp4(byte >> 4) * scale);
                            }
                        }
                        Code::Int4 => {
                            let block: [u8; 16] = *bytes[at / 2..].first_chunk().expect("rows are whole blocks");
                            for i in 0..16 {
                                out[i] = ((i32::from(block[i]) & 15) - zero) as f32 * scale;
                                out[i + 16] = ((i32::from(block[i]) >> 4) - zero) as f32 * scale;
                            }
                        }
                        Code::Int8 => widen_block(&bytes[at..], out, |code| f32::from(code as i8) * scale),
                        Code::Fp8 => widen_block(&bytes[at..], out, |code| widen_fp8(code) * scale),
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn widen_block(bytes: &[u8], out: &mut [f32; BLOCK_COLUMNS], value: impl Fn(u8) -> f32) {
    let block: [u8; BLOCK_COLUMNS] = *bytes.first_chunk().expect("rows are whole blocks");
    for i in 0..BLOCK_COLUMNS {
        out[i] = value(block[i]);
    }
}

/// Some rows of a matrix times every token.
pub struct Product<'a> {
    pub matrix: &'a Packed,
    pub first_row: usize,
    /// `[tokens, stride]`.
    pub inputs: &'a [f32],
    /// `[rows, tokens]`, in whole tiles of rows.
    pub out: &'a mut [f32],
}

impl Kernel for Product<'_> {
    #[inline(always)]
    fn run(self, isa: impl Isa) {
        let stride = self.matrix.stride;
        let tokens = self.inputs.len() / stride;
        let mut widened = Vec::new();
        for (tile, out) in self.out.chunks_mut(TILE_ROWS * tokens).enumerate() {
            let row = self.first_row + tile * TILE_ROWS;
            match &self.matrix.values {
                Stored::Bf16(values) if tokens <= TILE_TOKENS => {
                    multiply_tile(isa, &values[row * stride..], self.inputs, stride, out);
                }
                _ => {
                    widened.resize(TILE_ROWS * stride, 0.0);
                    self.matrix.widen(row, &mut widened);
                    multiply_tile(isa, &widened, self.inputs, stride, out);
                }
            }
        }
    }
}

#[inline(always)]
fn multiply_tile<W: Weight>(isa: impl Isa, weights: &[W], inputs: &[f32], stride: usize, out: &mut [f32]) {
    let tokens = inputs.len() / stride;
    let rows: [&[W]; TILE_ROWS] = std::array::from_fn(|row| &weights[row * stride..][..stride]);
    let input = |token: usize| &inputs[token * stride..][..stride];
    let tiled = tokens - tokens % TILE_TOKENS;
    for token in (0..tiled).step_by(TILE_TOKENS) {
        let sums = dots(isa, rows, [input(token), input(token + 1), input(token + 2)]);
        for (row, sums) in sums.iter().enumerate() {
            out[row * tokens + token..][..TILE_TOKENS].copy_from_slice(sums);
        }
    }
    for token in tiled..tokens {
        for (row, [sum]) in dots(isa, rows, [input(token)]).into_iter().enumerate() {
            out[row * tokens + token] = sum;
        }
    }
}
