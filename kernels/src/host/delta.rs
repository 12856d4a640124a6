//! A layer of Gated DeltaNet on the host: the way of each sequence's state through its slots.

use std::ops::Range;

use super::arithmetic::Arithmetic;
use super::rows::{Norm, Rows};
use super::step::Step;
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

    pub fn run(&self, arithmetic: &mut impl Arithmetic, step: &Step, states: &mut Rows, out: &mut Rows) {
        let Heads { query: values, kv: keys, size } = self.heads;
        let widths = (self.projected.width, self.gates.width, out.width);
        assert_eq!(widths, (2 * (keys + values) * size, 2 * values, values * size), "buffers fit the heads");
        assert_eq!(step.work.states.len(), step.work.batch.sequences.len(), "each sequence has a state");
        out.reset(self.projected.count());
        let mut first_row = 0;
        for (sequence, run) in step.work.batch.sequences.iter().zip(&step.work.states) {
            states.copy_row(run.from.map(|slot| slot as usize), run.to as usize);
            let mut position = sequence.start;
            for &(end, slot) in run.saves.iter().chain([&(sequence.end(), run.to)]) {
                let rows = first_row..first_row + end - position;
                (first_row, position) = (rows.end, end);
                if !rows.is_empty() {
                    self.advance(
                        arithmetic,
                        rows,
                        states.iter_mut().nth(run.to as usize).expect("it was written"),
                        out,
                    );
                }
                states.copy_row(Some(run.to as usize), slot as usize);
            }
        }
    }

    fn advance(&self, arithmetic: &mut impl Arithmetic, rows: Range<usize>, state: &mut [f32], out: &mut Rows) {
        let Heads { query: values, size, .. } = self.heads;
        let mut by_head = vec![0.0; values * rows.len() * size];
        let heads = state.chunks_mut(state.len() / values).zip(by_head.chunks_mut(rows.len() * size));
        arithmetic.recur(&mut heads.enumerate().map(|(head, (state, out))| {
            let (matrix, inputs) = state.split_at_mut(size * size);
            Recurrence { layer: self, head, rows: rows.clone(), matrix, inputs: inputs.as_chunks_mut().0, out }
        }));
        for (index, result) in by_head.chunks(size).enumerate() {
            let (head, row) = (index / rows.len(), rows.start + index % rows.len());
            out.values[(row * values + head) * size..][..size].copy_from_slice(result);
        }
    }
}
