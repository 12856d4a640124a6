//! One expert's matrix, out of a tensor that holds them all.
//!
//! With `E` experts of `N` outputs and `K` inputs, where the gate and up of one stack count as `2N`:
//!
//! ```text
//! plain, in halves    NAME [E, N, K]
//! plain, alternating  NAME [E, K, N]                                           NAME_bias [E, N]
//! MXFP4               NAME_blocks [E, N, K/32, 16]   NAME_scales [E, N, K/32]   NAME_bias [E, N]
//! ```

use std::sync::OnceLock;

use safetensors::Dtype as Stored;
use warpline_kernels::{Code, Quantized, Values};

use super::safetensors::{Tensor, Tensors};
use super::unpack::gather;
use crate::Result;
use crate::shard::{InStack, Rectangle};

/// The columns that share an MXFP4 scale.
pub(crate) const FP4_GROUP: usize = 32;

/// Of an MXFP4 scale, biased by 127: the most that the GPU's unpacking holds. gpt-oss-20b reaches it.
const LARGEST_EXPONENT: u8 = 136;

pub(super) fn check_fp4_scales<'a>(exponents: impl Iterator<Item = &'a u8>) -> std::result::Result<(), String> {
    match exponents.max() {
        Some(&exponent) if exponent > LARGEST_EXPONENT => {
            let [found, most] = [exponent - 127, LARGEST_EXPONENT - 127];
            Err(format!("holds a scale of 2^{found}, and only those up to 2^{most} are supported"))
        }
        _ => Ok(()),
    }
}

pub(super) struct Stack<'a, 'p> {
    tensors: &'a Tensors,
    part: &'p Rectangle,
    place: &'p InStack,
}

impl<'a, 'p> Stack<'a, 'p> {
    /// `None` if the checkpoint has the part by itself.
    pub fn of(tensors: &'a Tensors, part: &'p Rectangle) -> Option<Self> {
        let stack = Self { tensors, part, place: part.stacked.as_ref()? };
        (stack.place.alternating || tensors.find(&stack.place.name).is_some()).then_some(stack)
    }

    fn get(&self, suffix: &str, shape: &[usize]) -> Result<Tensor<'a>> {
        self.tensors.get(&format!("{}{suffix}", self.place.name))?.shaped(&[&[self.place.experts], shape].concat())
    }

    /// The outputs of one expert in the stack.
    fn height(&self) -> usize {
        self.part.shape[0] * if self.place.half.is_some() { 2 } else { 1 }
    }

    /// Where a row of the part is among those.
    fn row(&self, row: usize) -> usize {
        match self.place.half {
            Some(half) if self.place.alternating => 2 * row + half,
            half => half.unwrap_or(0) * self.part.shape[0] + row,
        }
    }

    /// The part's whole rows. If they must be rearranged, `spare` keeps them.
    pub fn plain(&self, spare: &'a OnceLock<Vec<u8>>) -> Result<Values<'a>> {
        let (height, width, rows) = (self.height(), self.part.shape[1], &self.part.rows);
        let tensor = self.get("", &if self.place.alternating { [width, height] } else { [height, width] })?;
        let dtype = tensor.float_type()?;
        let (size, row_bytes) = (dtype.size(), width * dtype.size());
        let own = &tensor.bytes()[self.place.expert * height * row_bytes..];
        let bytes = if self.place.alternating {
            let byte = |row, at: usize| own[(at / size * height + self.row(row)) * size + at % size];
            spare.get_or_init(|| gather(rows, &(0..row_bytes), byte))
        } else {
            &own[self.row(rows.start) * row_bytes..][..rows.len() * row_bytes]
        };
        Ok(Values::Stored { dtype, bytes })
    }

    pub fn fp4(&self) -> Result<Quantized> {
        let (Rectangle { rows, columns, shape, .. }, height) = (self.part, self.height());
        let groups = shape[1].div_ceil(FP4_GROUP);
        let codes = self.get("_blocks", &[height, groups, FP4_GROUP / 2])?.typed(Stored::U8)?.bytes();
        let scales = self.get("_scales", &[height, groups])?.typed(Stored::U8)?;
        let first_group = |row: usize| (self.place.expert * height + self.row(row)) * groups;
        let used = columns.start / FP4_GROUP..columns.end.div_ceil(FP4_GROUP);
        let exponents = gather(rows, &used, |row, group| scales.bytes()[first_group(row) + group]);
        check_fp4_scales(exponents.iter()).map_err(|reason| scales.refuse(reason))?;
        Ok(Quantized {
            code: Code::Int4,
            rows: rows.len(),
            codes: gather(rows, columns, |row, column| {
                codes[first_group(row) * FP4_GROUP / 2 + column / 2] >> (column % 2 * 4) & 15
            }),
            group_of_column: columns.clone().map(|column| (column / FP4_GROUP - used.start) as u32).collect(),
            groups: used.len(),
            scales: exponents.iter().map(|&exponent| f32::from_bits(u32::from(exponent) << 23)).collect(),
            zeros: vec![0; exponents.len()],
        })
    }

    pub fn bias(&self) -> Result<Vec<f32>> {
        let first = self.place.expert * self.height();
        let own = self.get("_bias", &[self.height()])?.floats_in(first..first + self.height())?;
        Ok(self.part.rows.clone().map(|row| own[self.row(row)]).collect())
    }
}
