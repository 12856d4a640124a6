//! Weights as a checkpoint hands them to a backend.

use std::ops::Range;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::Blocks;

/// The rows that one tensor contributes to a matrix. Rows are outputs, columns are inputs.
pub struct Part<'a> {
    pub weights: Weights<'a>,
    /// One value per row.
    pub bias: Option<Vec<f32>>,
}

/// A [`Part`] in any format.
#[non_exhaustive]
pub enum AnyPart<'a> {
    Weights(Part<'a>),
    /// With a bias for each row.
    Blocks(Blocks<'a>, Option<Vec<f32>>),
    /// Quantized weights that leave their `codes` empty, and the bias.
    Lent(Quantized, Lent<'a>, Option<Vec<f32>>),
}

/// Codes of a byte each, where a checkpoint has them.
#[derive(Clone, Copy)]
pub struct Lent<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) stride: usize,
}

impl<'a> Lent<'a> {
    /// Rows start at the first of `bytes`, and `stride` apart.
    pub fn new(bytes: &'a [u8], stride: usize) -> Self {
        Self { bytes, stride }
    }

    pub(crate) fn fill(self, empty: &Quantized) -> Weights<'static> {
        let rows = self.bytes.chunks(self.stride).take(empty.rows);
        let codes = rows.map(|row| &row[..empty.group_of_column.len()]).collect::<Vec<_>>().concat();
        Weights::Quantized(Quantized { codes, ..empty.clone() })
    }
}

impl AnyPart<'_> {
    pub(crate) fn rows(&self) -> usize {
        match self {
            Self::Weights(part) => part.weights.rows(),
            Self::Blocks(blocks, _) => blocks.rows,
            Self::Lent(codes, ..) => codes.rows,
        }
    }

    pub(crate) fn columns(&self) -> usize {
        match self {
            Self::Weights(part) => part.weights.columns(),
            Self::Blocks(blocks, _) => blocks.columns(),
            Self::Lent(codes, ..) => codes.group_of_column.len(),
        }
    }

    pub(crate) fn bias(&self) -> Option<&[f32]> {
        let (Self::Weights(Part { bias, .. }) | Self::Blocks(_, bias) | Self::Lent(.., bias)) = self;
        bias.as_deref()
    }
}

impl<'a> Part<'a> {
    /// Only the ways between `load_matrix` and `load_matrix_as` pay for a copy.
    pub(crate) fn copy(&self) -> Self {
        let weights = match &self.weights {
            Weights::Dense(dense) => Weights::Dense(dense.clone()),
            Weights::Quantized(codes) => Weights::Quantized(codes.clone()),
        };
        Self { weights, bias: self.bias.clone() }
    }

    pub(crate) fn to_any(&self) -> AnyPart<'a> {
        AnyPart::Weights(self.copy())
    }
}

/// How the parts of a matrix combine. They have equal numbers of columns, but need not share a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stacking {
    /// The outputs of the parts, one after the other.
    Rows,
    /// Two parts of equal height, gate and up: the output is `silu(gate x) * (up x)`.
    SwiGlu,
}

impl Stacking {
    /// Asserts that the parts fit together, and returns their number of columns.
    pub(crate) fn check(self, parts: &[AnyPart]) -> usize {
        let (rows, columns) = (parts[0].rows(), parts[0].columns());
        for part in parts {
            assert_eq!(part.columns(), columns, "the parts of a matrix are equally wide");
            assert!(part.bias().is_none_or(|bias| bias.len() == part.rows()), "a bias has a value per row");
        }
        assert!(self == Self::Rows || (parts.len() == 2 && parts[1].rows() == rows), "gate and up are a pair");
        columns
    }
}

/// The values of a [`Part`].
pub enum Weights<'a> {
    Dense(Dense<'a>),
    /// Loaded exactly as they are.
    Quantized(Quantized),
}

impl Weights<'_> {
    /// Outputs.
    pub fn rows(&self) -> usize {
        match self {
            Self::Dense(dense) => dense.rows,
            Self::Quantized(quantized) => quantized.rows,
        }
    }

    /// Inputs.
    pub fn columns(&self) -> usize {
        match self {
            Self::Dense(dense) => dense.columns.len(),
            Self::Quantized(quantized) => quantized.group_of_column.len(),
        }
    }
}

/// Floating-point weights: some columns of `rows` whole rows.
///
/// Scales are chosen on whole rows before the columns are cut out, so the ranks of a split model hold the very
/// codes that one rank would.
#[derive(Clone)]
pub struct Dense<'a> {
    pub values: Values<'a>,
    pub rows: usize,
    /// The length of a whole row.
    pub width: usize,
    pub columns: Range<usize>,
    /// Quantize while loading.
    pub quant: Option<Quant>,
}

/// Where dense weights come from.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    /// Row-major and little-endian, at any alignment.
    Stored { dtype: Dtype, bytes: &'a [u8] },
    /// Made on the device: bf16 values, uniform around zero, a function of seed, row and column alone.
    Random { seed: u64, deviation: f32, first_row: usize },
}

/// A floating-point type of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    /// Bytes in one value.
    pub fn size(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Widens little-endian values.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Bf16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect(),
            Self::F32 => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        }
    }
}

/// A quantization done while loading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quant {
    /// Symmetric, one scale per row.
    Int8,
    /// e4m3, one scale per row.
    Fp8,
    /// A scale and a zero point for every `group` columns: a multiple of 32 that divides the width.
    Int4 { group: usize },
}

/// What a quantized weight's byte means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// `(code - zero) * scale`, with the code in 0..=15 and the zero in 0..=16.
    Int4,
    /// `code * scale`, with the code in two's complement.
    Int8,
    /// `code * scale`, with the code in e4m3.
    Fp8,
}

/// Quantized weights, unpacked: one form for every published scheme.
#[derive(Clone, Debug)]
pub struct Quantized {
    pub code: Code,
    pub rows: usize,
    /// `[rows, columns]`, one byte per weight.
    pub codes: Vec<u8>,
    /// The group of each column, below `groups`. Any assignment is allowed; aligned runs of 32 are fastest.
    pub group_of_column: Vec<u32>,
    pub groups: usize,
    /// `[rows, groups]`.
    pub scales: Vec<f32>,
    /// `[rows, groups]` for [`Code::Int4`], otherwise empty.
    pub zeros: Vec<u8>,
}
