//! The tensors of each published scheme, unpacked to one byte per weight without any rounding.
//!
//! With `N` outputs, `K` inputs and `G` groups, and eight 4-bit values to an I32, lowest bits first:
//!
//! ```text
//!                     codes                     zero points                  scales                groups
//! AWQ                 qweight [K, N/8]          qzeros [G, N/8]              scales [G, N]
//! GPTQ                qweight [K/8, N]          qzeros [G, N/8]              scales [G, N]         g_idx [K]
//! compressed-tensors  weight_packed [N, K/8]    weight_zero_point [N/8, G]   weight_scale [N, G]   weight_g_idx [K]
//! FP8                 weight [N, K]                                          weight_scale or weight_scale_inv
//! ```

use std::ops::Range;

use safetensors::Dtype as Stored;
use warpline_kernels::{AnyPart, Code, Lent, Part, Quantized, Weights};

use super::format::{Format, GptqZeros, Method};
use super::safetensors::{Tensor, Tensors};
use crate::Result;
use crate::shard::Rectangle;
use crate::spec::{EMBEDDING, HEAD};

/// The place in an AWQ word of each of eight successive outputs.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

impl Format {
    /// Whether this layer is quantized. The others are plain.
    pub fn packs(&self, tensors: &Tensors, part: &Rectangle) -> bool {
        let layer = Layer { tensors, part, tiles: &self.tiles };
        let is_plain = layer.find("weight").is_some_and(|weight| weight.float_type().is_ok());
        let has_scales = ["scales", "weight_scale", "weight_scale_inv"].iter().any(|name| layer.find(name).is_some());
        // A table is seldom quantized, so a missing one is reported under its plain name.
        !self.is_fp4() && (has_scales || !(is_plain || [HEAD, EMBEDDING].contains(&part.name.as_str())))
    }

    /// A rank's part of a quantized layer.
    pub fn unpack<'a>(&self, tensors: &'a Tensors, part: &Rectangle, bias: Option<Vec<f32>>) -> Result<AnyPart<'a>> {
        let layer = Layer { tensors, part, tiles: &self.tiles };
        let codes = match self.method {
            Method::Awq => layer.awq(),
            Method::Gptq { zeros, desc_act } => layer.gptq(zeros, desc_act),
            Method::CompressedTensors { int4: true, zero_points, .. } if layer.find("weight").is_none() => {
                layer.compressed_int4(zero_points.unwrap_or_else(|| layer.find("weight_zero_point").is_some()))
            }
            Method::CompressedTensors { .. } | Method::Fp8 | Method::Mxfp4 | Method::ModelOpt { .. } => {
                return layer.fp8(bias);
            }
        };
        Ok(AnyPart::Weights(Part { weights: Weights::Quantized(codes?), bias }))
    }
}

/// The tensors of one linear layer, and the rectangle that is wanted of them.
struct Layer<'a, 'p> {
    tensors: &'a Tensors,
    part: &'p Rectangle,
    tiles: &'p [[usize; 2]],
}

impl<'a> Layer<'a, '_> {
    fn awq(&self) -> Result<Quantized> {
        let [outputs, inputs] = self.part.shape;
        let codes = self.words("qweight", [inputs, outputs.div_ceil(8)])?;
        let scales = self.scales(self.get("scales")?, true, None)?;
        let zeros = self.words("qzeros", [scales.groups, outputs.div_ceil(8)])?;
        let at = |words: &Words, line, row: usize| words.nibble(line, row / 8, AWQ_PLACES[row % 8]);
        Ok(self.int4(&scales, |row, column| at(&codes, column, row), |row, group| at(&zeros, group, row)))
    }

    fn gptq(&self, stored: GptqZeros, desc_act: bool) -> Result<Quantized> {
        let [outputs, inputs] = self.part.shape;
        let codes = self.words("qweight", [inputs.div_ceil(8), outputs])?;
        let order = if desc_act { Some(self.get("g_idx")?) } else { self.find("g_idx") };
        let scales = self.scales(self.get("scales")?, true, order)?;
        let zeros = self.words("qzeros", [scales.groups, outputs.div_ceil(8)])?;
        let Some(bytes) = true_zeros(zeros.bytes, stored) else {
            return Err(self.get("qzeros")?.refuse(
                "has a zero point of 0, and it is not known how this version of GPTQModel stores the one beside it; \
                 save the model with the format gptq_v2",
            ));
        };
        let zeros = Words { bytes: bytes.as_flattened(), ..zeros };
        let zero = |row: usize, group| zeros.nibble(group, row / 8, row % 8);
        Ok(self.int4(&scales, |row, column| codes.nibble(column / 8, row, column % 8), zero))
    }

    fn compressed_int4(&self, zero_points: bool) -> Result<Quantized> {
        let [outputs, inputs] = self.part.shape;
        let codes = self.words("weight_packed", [outputs, inputs.div_ceil(8)])?;
        // An order that was never filled in is all -1.
        let order = self.find("weight_g_idx").filter(|order| order.bytes().iter().any(|&byte| byte != 0xff));
        let scales = self.scales(self.get("weight_scale")?, false, order)?;
        let zeros = zero_points.then(|| self.words("weight_zero_point", [outputs.div_ceil(8), scales.groups]));
        let zeros = zeros.transpose()?;
        let zero = |row: usize, group| zeros.as_ref().map_or(8, |zeros| zeros.nibble(row / 8, group, row % 8));
        Ok(self.int4(&scales, |row, column| codes.nibble(row, column / 8, column % 8), zero))
    }

    fn fp8(&self, bias: Option<Vec<f32>>) -> Result<AnyPart<'a>> {
        let Rectangle { shape, rows, columns, .. } = self.part;
        let codes = self.get("weight")?.typed(Stored::F8_E4M3)?.shaped(shape)?;
        codes.prefetch(rows.start * shape[1]..rows.end * shape[1]);
        let lent = Lent::new(&codes.bytes()[rows.start * shape[1] + columns.start..], shape[1]);
        // In spite of its name, `weight_scale_inv` multiplies too.
        let scales = self.find("weight_scale_inv").map_or_else(|| self.get("weight_scale"), Ok)?;
        Ok(AnyPart::Lent(
            self.assemble(Code::Fp8, Vec::new(), &self.scales(scales, false, None)?, Vec::new()),
            lent,
            bias,
        ))
    }

    fn int4(
        &self,
        scales: &Scales,
        code: impl Fn(usize, usize) -> u8 + Sync,
        zero: impl Fn(usize, usize) -> u8 + Sync,
    ) -> Quantized {
        let Rectangle { rows, columns, .. } = self.part;
        self.assemble(Code::Int4, gather(rows, columns, code), scales, gather(rows, &scales.used_groups, zero))
    }

    fn assemble(&self, code: Code, codes: Vec<u8>, scales: &Scales, zeros: Vec<u8>) -> Quantized {
        let Rectangle { rows, columns, .. } = self.part;
        let first_group = scales.used_groups.start;
        Quantized {
            code,
            rows: rows.len(),
            codes,
            group_of_column: scales.group_of_column[columns.clone()].iter().map(|g| (g - first_group) as u32).collect(),
            groups: scales.used_groups.len(),
            scales: gather(rows, &scales.used_groups, |row, group| scales.at(row, group)),
            zeros,
        }
    }

    /// `tensor` has a scale for each tile, with groups first if it is `transposed`. `order` gives each column's group.
    fn scales(&self, tensor: Tensor, transposed: bool, order: Option<Tensor>) -> Result<Scales> {
        let [outputs, inputs] = self.part.shape;
        let grid = |tile: &[usize; 2]| {
            let (bands, groups) = (outputs.div_ceil(tile[0]), inputs.div_ceil(tile[1]));
            if transposed { [groups, bands] } else { [bands, groups] }
        };
        let stored = match *tensor.shape() {
            [] => Some([1, 1]),
            [length] => Some([length, 1]),
            [height, width] | [height, 1, width, 1] => Some([height, width]),
            _ => None,
        };
        let Some(tile) = self.tiles.iter().find(|tile| Some(grid(tile)) == stored) else {
            let shapes: Vec<_> = self.tiles.iter().map(|tile| format!("{:?}", grid(tile))).collect();
            let (shape, implied) = (tensor.shape(), shapes.join(" or "));
            return Err(tensor.refuse(format!("has shape {shape:?}, but config.json implies {implied}")));
        };
        let (bands, groups) = (outputs.div_ceil(tile[0]), inputs.div_ceil(tile[1]));
        let group_of_column = match order {
            Some(order) => listed_groups(order, inputs, groups)?,
            None => (0..inputs).map(|column| column / tile[1]).collect(),
        };
        let used = group_of_column[self.part.columns.clone()].iter().copied();
        Ok(Scales {
            values: tensor.floats()?,
            band_rows: tile[0],
            strides: if transposed { [1, bands] } else { [groups, 1] },
            groups,
            used_groups: used.clone().min().unwrap_or(0)..used.max().map_or(0, |last| last + 1),
            group_of_column,
        })
    }

    fn words(&self, name: &str, shape: [usize; 2]) -> Result<Words<'a>> {
        Ok(Words { bytes: self.get(name)?.typed(Stored::I32)?.shaped(&shape)?.bytes(), width: shape[1] })
    }

    fn find(&self, name: &str) -> Option<Tensor<'a>> {
        self.tensors.find(&format!("{}.{name}", self.part.name))
    }

    fn get(&self, name: &str) -> Result<Tensor<'a>> {
        self.tensors.get(&format!("{}.{name}", self.part.name))
    }
}

/// GPTQ's words of zero points, with the one that was subtracted put back.
fn true_zeros(bytes: &[u8], stored: GptqZeros) -> Option<Vec<[u8; 4]>> {
    const ONES: u32 = 0x1111_1111;
    let restore = |&word: &[u8; 4]| {
        let word = u32::from_le_bytes(word);
        let with_carries = word.wrapping_add(ONES);
        // Without its top bit, no value carries into the next.
        let without_carries = ((word & 0x7777_7777) + ONES) ^ (word & 0x8888_8888);
        match stored {
            GptqZeros::Plain => Some(word),
            GptqZeros::EachLessOne => Some(without_carries),
            GptqZeros::WordLessOnes => Some(with_carries),
            GptqZeros::Unsure => (with_carries == without_carries).then_some(with_carries),
        }
    };
    bytes.as_chunks().0.iter().map(|word| restore(word).map(u32::to_le_bytes)).collect()
}

fn listed_groups(order: Tensor, inputs: usize, groups: usize) -> Result<Vec<usize>> {
    let words = order.typed(Stored::I32)?.shaped(&[inputs])?.bytes().as_chunks().0;
    let checked = |&word: &[u8; 4]| {
        let group = i32::from_le_bytes(word);
        let outside = || order.refuse(format!("names group {group}, but there are {groups}"));
        usize::try_from(group).ok().filter(|&group| group < groups).ok_or_else(outside)
    };
    words.iter().map(checked).collect()
}

/// The scales of a whole layer.
struct Scales {
    values: Vec<f32>,
    /// Rows that share their scales.
    band_rows: usize,
    /// From one band to the next, and from one group to the next.
    strides: [usize; 2],
    groups: usize,
    group_of_column: Vec<usize>,
    /// Spans the groups of the columns that are wanted.
    used_groups: Range<usize>,
}

impl Scales {
    fn at(&self, row: usize, group: usize) -> f32 {
        self.values[row / self.band_rows * self.strides[0] + group * self.strides[1]]
    }
}

/// A matrix of little-endian 32-bit words.
struct Words<'a> {
    bytes: &'a [u8],
    width: usize,
}

impl Words<'_> {
    #[inline]
    fn nibble(&self, line: usize, word: usize, place: usize) -> u8 {
        (self.bytes[(line * self.width + word) * 4 + place / 2] >> (place % 2 * 4)) & 0xf
    }
}

/// Rows that are filled together. Most layouts are transposed, and reading them in tiles keeps to the cache.
const BAND_ROWS: usize = 32;
const TILE_COLUMNS: usize = 16;

/// `value(row, column)` over a rectangle, row-major.
pub(super) fn gather<T: Clone + Default + Send>(
    rows: &Range<usize>,
    columns: &Range<usize>,
    value: impl Fn(usize, usize) -> T + Sync,
) -> Vec<T> {
    let width = columns.len();
    in_parallel(rows, width, |first_row, band| {
        for start in (0..width).step_by(TILE_COLUMNS) {
            for (row, out) in (first_row..).zip(band.chunks_exact_mut(width)) {
                for (column, out) in (columns.start + start..).zip(&mut out[start..width.min(start + TILE_COLUMNS)]) {
                    *out = value(row, column);
                }
            }
        }
    })
}

/// A row-major matrix, from `fill(first_row, band)` on every core.
pub(super) fn in_parallel<T: Clone + Default + Send>(
    rows: &Range<usize>,
    width: usize,
    fill: impl Fn(usize, &mut [T]) + Sync,
) -> Vec<T> {
    const VALUES_WORTH_A_THREAD: usize = 1 << 21;
    let mut matrix = vec![T::default(); rows.len() * width];
    let threads = super::cores().min(matrix.len().div_ceil(VALUES_WORTH_A_THREAD));
    let thread_rows = rows.len().div_ceil(threads).next_multiple_of(BAND_ROWS);
    std::thread::scope(|scope| {
        for (first_row, share) in rows.clone().step_by(thread_rows).zip(matrix.chunks_mut(thread_rows * width)) {
            let bands = (first_row..).step_by(BAND_ROWS).zip(share.chunks_mut(BAND_ROWS * width));
            let work = || bands.for_each(|(first_row, band)| fill(first_row, band));
            if threads == 1 { work() } else { drop(scope.spawn(work)) }
        }
    });
    matrix
}
