//! Quantizing on the host, and putting any grouping of columns into the regular form that kernels read.

use std::borrow::Cow;

use crate::numerics::{FP8_MAX, narrow_to_fp4, narrow_to_fp8, random_weight, round_to_bf16, widen_fp4, widen_fp8};
use crate::{Code, Dense, MatrixForm, Quant, Quantized, Values, Weights};

/// The group sizes that kernels handle, best first.
pub const GROUP_SIZES: [usize; 3] = [128, 64, 32];

/// The rows and columns that share a scale, for FP8 in blocks.
pub const SCALE_BLOCK: usize = 128;

/// In [`Grouping::order`], a stored column that meets a zero.
pub const NO_COLUMN: u32 = u32::MAX;

impl Dense<'_> {
    /// One whole row, before any column is cut or any value quantized.
    pub(crate) fn whole_row(&self, row: usize) -> Vec<f32> {
        match self.values {
            Values::Stored { dtype, bytes } => {
                let row_bytes = self.width * dtype.size();
                dtype.decode(&bytes[row * row_bytes..][..row_bytes])
            }
            Values::Random { seed, deviation, first_row } => {
                let first = (first_row + row) * self.width;
                (first..first + self.width).map(|index| random_weight(seed, index as u64, deviation)).collect()
            }
        }
    }

    /// Rounds to the nearest code. `cuda/pack.cu` gives the same codes.
    fn quantize(&self, quant: Quant, fp4: bool) -> Quantized {
        let group = if let Quant::Int4 { group } = quant { group } else { self.width };
        let mut out = Quantized {
            code: quant.code(),
            rows: self.rows,
            codes: Vec::with_capacity(self.rows * self.columns.len()),
            group_of_column: self.columns.clone().map(|column| (column / group) as u32).collect(),
            groups: self.width.div_ceil(group),
            scales: Vec::new(),
            zeros: Vec::new(),
        };
        let mut codes = Vec::new();
        for row in 0..self.rows {
            codes.clear();
            for values in self.whole_row(row).chunks(group) {
                let low = values.iter().copied().fold(0.0, f32::min);
                let high = values.iter().copied().fold(0.0, f32::max);
                let scale = match quant {
                    Quant::Int8 => high.max(-low) / 127.0,
                    Quant::Fp8 => high.max(-low) / FP8_MAX,
                    // The next power of two.
                    Quant::Int4 { .. } if fp4 => {
                        f32::from_bits(((high.max(-low) / 6.0).to_bits() + 0x7f_ffff) & 0x7f80_0000)
                    }
                    // A scale that bf16 holds exactly saves the GPU an instruction per pair of weights.
                    Quant::Int4 { .. } => round_to_bf16((high - low) / 15.0),
                };
                let scale = usable(scale, values.iter());
                let scaled = values.iter().map(|value| value / scale);
                match quant {
                    Quant::Int8 => codes.extend(scaled.map(|value| value.round_ties_even() as i8 as u8)),
                    Quant::Fp8 => codes.extend(scaled.map(narrow_to_fp8)),
                    Quant::Int4 { .. } if fp4 => {
                        codes.extend(scaled.map(narrow_to_fp4));
                        out.zeros.push(0);
                    }
                    Quant::Int4 { .. } => {
                        let zero = (-low / scale).round_ties_even().min(15.0);
                        codes.extend(scaled.map(|value| (value.round_ties_even() + zero).clamp(0.0, 15.0) as u8));
                        out.zeros.push(zero as u8);
                    }
                }
                out.scales.push(scale);
            }
            out.codes.extend_from_slice(&codes[self.columns.clone()]);
        }
        out
    }

    /// The same to FP8 with a scale for each block, which is a bf16 as in published checkpoints.
    pub(crate) fn quantize_in_blocks(&self) -> Quantized {
        let groups = self.width.div_ceil(SCALE_BLOCK);
        let (mut codes, mut scales) = (Vec::with_capacity(self.rows * self.columns.len()), Vec::new());
        for first in (0..self.rows).step_by(SCALE_BLOCK) {
            let rows: Vec<_> = (first..self.rows.min(first + SCALE_BLOCK)).map(|row| self.whole_row(row)).collect();
            let scale = |group: usize| {
                let block = rows.iter().flat_map(|row| row[group * SCALE_BLOCK..].iter().take(SCALE_BLOCK));
                usable(round_to_bf16(block.clone().fold(0.0, |most, value| value.abs().max(most)) / FP8_MAX), block)
            };
            let band: Vec<f32> = (0..groups).map(scale).collect();
            for row in &rows {
                codes
                    .extend(self.columns.clone().map(|column| narrow_to_fp8(row[column] / band[column / SCALE_BLOCK])));
                scales.extend(&band);
            }
        }
        let group_of_column = self.columns.clone().map(|column| (column / SCALE_BLOCK) as u32).collect();
        Quantized { code: Code::Fp8, rows: self.rows, codes, group_of_column, groups, scales, zeros: Vec::new() }
    }
}

fn usable<'a>(scale: f32, mut values: impl Iterator<Item = &'a f32>) -> f32 {
    match scale {
        // No code stands for such a weight, so the scale carries it into the results.
        _ if !values.all(|value| value.is_finite()) => f32::NAN,
        f32::MIN_POSITIVE.. => scale,
        _ => 1.0,
    }
}

impl Quant {
    /// The codes that this quantization produces.
    pub(crate) fn code(self) -> Code {
        match self {
            Self::Int8 => Code::Int8,
            Self::Fp8 => Code::Fp8,
            Self::Int4 { .. } => Code::Int4,
        }
    }
}

/// [`Weights`] with nothing left to do on load.
pub enum Settled<'a> {
    Dense(&'a Dense<'a>),
    Quantized(Cow<'a, Quantized>),
}

impl Weights<'_> {
    /// Their codes, if the form changes how they are quantized.
    pub(crate) fn in_form(&self, form: MatrixForm) -> Option<Quantized> {
        let Self::Dense(dense) = self else { return None };
        match dense.quant? {
            Quant::Fp8 if form.fp8_blocks => Some(dense.quantize_in_blocks()),
            quant @ Quant::Int4 { .. } if form.fp4 => Some(dense.quantize(quant, true)),
            _ => None,
        }
    }

    /// Does the quantization that was asked for, on the host.
    pub(crate) fn settle(&self) -> Settled<'_> {
        match self {
            Self::Quantized(quantized) => Settled::Quantized(Cow::Borrowed(quantized)),
            Self::Dense(dense) => match dense.quant {
                Some(quant) => Settled::Quantized(Cow::Owned(dense.quantize(quant, false))),
                None => Settled::Dense(dense),
            },
        }
    }
}

/// An arrangement of a matrix's columns in which every run of `size` has one scale.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grouping {
    /// One of [`GROUP_SIZES`].
    pub size: usize,
    /// The checkpoint's group for each run.
    pub runs: Vec<u32>,
    /// The input that each stored column meets, or `None` if the columns stay as they are.
    pub order: Option<Vec<u32>>,
}

impl Grouping {
    /// A row's codes in this order.
    pub fn arrange<'a>(&self, codes: &'a [u8]) -> Cow<'a, [u8]> {
        match &self.order {
            None => codes.into(),
            Some(order) => order.iter().map(|&column| codes.get(column as usize).copied().unwrap_or(0)).collect(),
        }
    }
}

impl Quantized {
    /// The weight that a code stands for.
    pub(crate) fn value(&self, row: usize, column: usize, fp4: bool) -> f32 {
        let code = self.codes[row * self.group_of_column.len() + column];
        let group = row * self.groups + self.group_of_column[column] as usize;
        self.scales[group]
            * match self.code {
                Code::Int4 if fp4 => widen_fp4(code),
                Code::Int4 => f32::from(code) - f32::from(self.zeros[group]),
                Code::Int8 => f32::from(code as i8),
                Code::Fp8 => widen_fp8(code),
            }
    }

    /// Leaves the columns in place if their groups come in aligned runs; otherwise sorts them by group, and
    /// pads each group to whole runs.
    pub(crate) fn grouping(&self) -> Grouping {
        let groups = &self.group_of_column;
        let in_runs = |size: &usize| groups.chunks(*size).all(|run| run.iter().all(|&group| group == run[0]));
        if let Some(size) = GROUP_SIZES.into_iter().find(in_runs) {
            return Grouping { size, runs: groups.iter().copied().step_by(size).collect(), order: None };
        }
        let mut members = vec![Vec::new(); self.groups];
        for (column, &group) in groups.iter().enumerate() {
            members[group as usize].push(column as u32);
        }
        let fits = |size: &usize| members.iter().all(|columns| columns.len() % size == 0);
        let size = GROUP_SIZES.into_iter().find(fits).unwrap_or(32);
        let (mut runs, mut order) = (Vec::new(), Vec::new());
        for (group, columns) in members.iter().enumerate() {
            order.extend(columns);
            order.resize(order.len().next_multiple_of(size), NO_COLUMN);
            runs.resize(order.len() / size, group as u32);
        }
        Grouping { size, runs, order: Some(order) }
    }

    /// One row's codes in the grouping's order.
    pub(crate) fn ordered_row(&self, row: usize, grouping: &Grouping) -> Cow<'_, [u8]> {
        let columns = self.group_of_column.len();
        grouping.arrange(&self.codes[row * columns..][..columns])
    }

    /// The scale and zero point of each of a row's runs.
    pub(crate) fn run_scales<'a>(&'a self, row: usize, runs: &'a [u32]) -> impl Iterator<Item = (f32, u8)> + 'a {
        runs.iter().map(move |&group| {
            let at = row * self.groups + group as usize;
            (self.scales[at], self.zeros.get(at).copied().unwrap_or(0))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    fn round_trip(row: [f32; 32], quant: Quant) -> Vec<f32> {
        let values = Values::Stored { dtype: Dtype::F32, bytes: bytemuck::cast_slice(&row) };
        let quantized = Dense { values, rows: 1, width: 32, columns: 0..32, quant: None }.quantize(quant, false);
        (0..32).map(|column| quantized.value(0, column, false)).collect()
    }

    const SCHEMES: [Quant; 3] = [Quant::Int8, Quant::Fp8, Quant::Int4 { group: 32 }];

    #[test]
    fn a_weight_moves_by_at_most_half_a_step() {
        let row: [f32; 32] = std::array::from_fn(|column| column as f32 * 0.1 - 1.0);
        for (quant, step) in SCHEMES.into_iter().zip([2.1 / 127.0, 2.1 / 14.0, 3.1 / 15.0]) {
            for (after, before) in round_trip(row, quant).into_iter().zip(row) {
                assert!((after - before).abs() <= 0.51 * step, "{quant:?} turns {before} into {after}");
            }
            assert_eq!(round_trip([0.0; 32], quant), [0.0; 32]);
        }
    }

    #[test]
    fn a_weight_that_is_not_finite_stays_so() {
        for (quant, bad) in SCHEMES.into_iter().flat_map(|quant| [(quant, f32::NAN), (quant, f32::INFINITY)]) {
            let mut row = [1.0; 32];
            row[3] = bad;
            assert!(round_trip(row, quant)[3].is_nan(), "{quant:?} hides {bad}");
        }
    }
}
