//! What Gated DeltaNet's arithmetic is given.

use std::ops::Range;

use super::rows::{Norm, Rows};
use crate::{DELTA_TAPS, Heads};

/// A layer's constants, and a step's inputs to it.
pub struct Layer<'a> {
    pub heads: Heads,
    pub taps: &'a [f32],
    pub decays: &'a [f32],
    pub norm: &'a Norm,
    pub projected: &'a Rows,
    pub gates: &'a Rows,
}

/// One value head over consecutive tokens of a sequence.
pub struct Recurrence<'a> {
    pub(super) layer: &'a Layer<'a>,
    pub(super) head: usize,
    pub(super) rows: Range<usize>,
    /// `[key][value]`.
    pub(super) matrix: &'a mut [f32],
    /// For each of [`Layer::channels`], the convolution's last inputs, oldest first.
    pub(super) inputs: &'a mut [[f32; DELTA_TAPS - 1]],
    /// A head's values for each token.
    pub(super) out: &'a mut [f32],
}

impl Layer<'_> {
    /// The channels of a value head's query, key and value.
    pub fn channels(&self, head: usize) -> impl Iterator<Item = usize> {
        let Heads { query: values, kv: keys, size } = self.heads;
        let key_head = head / (values / keys);
        [key_head, keys + key_head, 2 * keys + head].into_iter().flat_map(move |index| index * size..(index + 1) * size)
    }

    pub fn z(&self, row: usize, head: usize) -> &[f32] {
        &self.projected.row(row)[self.heads.size * (2 * self.heads.kv + self.heads.query + head)..][..self.heads.size]
    }

    /// A head's rate of decay, `a` with its bias, and `b`.
    pub fn gates(&self, row: usize, head: usize) -> [f32; 3] {
        let (gates, second) = (self.gates.row(row), self.heads.query + head);
        [self.decays[head], gates[head] + self.decays[second], gates[second]]
    }
}
