//! Matrices on the device, in the layout of `cuda/matrix.cuh`.

use std::ops::Range;

use super::arguments;
use super::driver::Allocation;
use super::format::Format;
use crate::{Activation, Stacking};

/// A segment's format and padded dimensions: all that tiles are chosen from.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    pub fn code_bytes(self) -> usize {
        self.rows * self.columns * self.format.bits() / 8
    }

    pub fn group_scale_bytes(self) -> usize {
        self.format.group.map_or(0, |group| self.format.scale_bytes() * self.rows * self.columns / group)
    }

    /// What a product must read.
    pub fn bytes(self) -> usize {
        let row_scales = self.format.code.is_some() && self.format.group.is_none();
        self.code_bytes() + self.group_scale_bytes() + usize::from(row_scales) * 4 * self.rows
    }
}

/// The weights of a linear layer.
pub struct Matrix {
    /// One for all the parts if they agree in format and order of columns; otherwise one for each run of them that do.
    pub(super) segments: Vec<Segment>,
    pub(super) stacking: Stacking,
    /// If there are any, its one segment has so many equal matrices, each padded.
    pub(super) experts: usize,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
}

impl Matrix {
    /// Whether each segment can write its results in place, its padding falling on no other's.
    pub(super) fn has_segments_end_to_end(&self) -> bool {
        let is_unpadded = |segment: &Segment| segment.rows == segment.shape.rows;
        self.stacking == Stacking::Rows && self.segments.iter().rev().skip(1).all(is_unpadded)
    }

    /// The first of a stack of experts.
    pub(super) fn first_expert(&self) -> Band {
        self.segments[0].band(0..self.segments[0].shape.rows / self.experts)
    }
}

/// The value of the macro `ACTIVATION`.
pub fn activation_macro(activation: Activation) -> (&'static str, usize) {
    let value = match activation {
        Activation::Silu => 0,
        Activation::GeluTanh => 1,
        Activation::Clamped(thousandths) => thousandths.max(2) as usize,
    };
    ("ACTIVATION", value)
}

/// Rows that one launch multiplies.
pub struct Segment {
    pub shape: Shape,
    /// Before padding.
    pub rows: usize,
    /// Whether gate and up rows alternate.
    pub interleaved: bool,
    /// Of the matrix's gate, if it has one.
    pub activation: Activation,
    /// The input that each column meets, if the columns were reordered. Each expert has its own.
    pub order: Option<Allocation>,
    pub codes: Allocation,
    pub group_scales: Option<Allocation>,
    pub row_scales: Option<Allocation>,
    pub bias: Option<Allocation>,
}

/// Rows of a segment, as a launch needs them.
#[derive(Clone, Copy)]
pub struct Band {
    pub shape: Shape,
    pub interleaved: bool,
    pub activation: Activation,
    pub argument: arguments::Matrix,
}

impl Segment {
    pub fn whole(&self) -> Band {
        self.band(0..self.shape.rows)
    }

    /// Its ends are multiples of 128.
    pub fn band(&self, rows: Range<usize>) -> Band {
        let (before, shape) = (Shape { rows: rows.start, ..self.shape }, Shape { rows: rows.len(), ..self.shape });
        let after = |memory: &Option<Allocation>, bytes: usize| {
            memory.as_ref().map_or(0, |memory| memory.address + bytes as u64)
        };
        let argument = arguments::Matrix {
            codes: self.codes.address + before.code_bytes() as u64,
            group_scales: after(&self.group_scales, before.group_scale_bytes()),
            row_scales: after(&self.row_scales, 4 * before.rows),
            bias: after(&self.bias, 4 * before.rows),
            rows: shape.rows as i32,
            columns: shape.columns as i32,
        };
        Band { shape, interleaved: self.interleaved, activation: self.activation, argument }
    }
}
