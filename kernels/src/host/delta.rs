//! A layer of Gated DeltaNet on the host: the way of each sequence's state through its slots.

use std::collections::BTreeSet;
use std::ops::Range;

use super::arithmetic::Arithmetic;
use super::recurrence::{Layer, Recurrence};
use super::rows::Rows;
use super::step::Step;
use crate::{DELTA_TAPS, Heads, MOST_DRAFTS};

/// A slot has the heads' states, and then the log: each token's projections and gates.
pub fn slot_widths(heads: Heads) -> [usize; 2] {
    let Heads { query: values, size, .. } = heads;
    [values * size * (size + 3 * (DELTA_TAPS - 1)), MOST_DRAFTS * (heads.qkv_width() + values * (size + 2))]
}

impl Layer<'_> {
    pub fn run(&self, arithmetic: &mut impl Arithmetic, step: &Step, states: &mut Rows, out: &mut Rows) {
        let Heads { query: values, kv: keys, size } = self.heads;
        let widths = (self.projected.width, self.gates.width, out.width);
        assert_eq!(widths, (2 * (keys + values) * size, 2 * values, values * size), "buffers fit the heads");
        assert_eq!(step.work.states.len(), step.work.batch.sequences.len(), "each sequence has a state");
        out.reset(self.projected.count());
        let (mut first_row, [state_width, _]) = (0, slot_widths(self.heads));
        for (sequence, run) in step.work.batch.sequences.iter().zip(&step.work.states) {
            let (own, row_of) = (run.to as usize, |position| first_row + position - sequence.start);
            states.copy_row(run.from.map(|slot| slot as usize), own);
            // The logged tokens run on the slot's own state, which is then put back.
            let settled = sequence.end() - run.logged;
            let mut kept = (settled == sequence.start).then(|| states.row(own)[..state_width].to_vec());
            self.redo(arithmetic, run.redone, states.row_mut(own));

            let ends: BTreeSet<_> = run.saves.iter().map(|save| save.0).chain([settled, sequence.end()]).collect();
            let mut position = sequence.start;
            for end in ends.into_iter().filter(|&end| end > sequence.start) {
                self.advance(arithmetic, row_of(position)..row_of(end), &mut states.row_mut(own)[..state_width], out);
                let saves = run.saves.iter().filter(|save| save.0 == end);
                saves.for_each(|&(_, slot)| states.copy_row(Some(own), slot as usize));
                if end == settled && run.logged > 0 {
                    kept = Some(states.row(own)[..state_width].to_vec());
                }
                position = end;
            }

            if let Some(kept) = kept {
                let (state, log) = states.row_mut(own).split_at_mut(state_width);
                state.copy_from_slice(&kept);
                let entries = log.chunks_mut(log.len() / MOST_DRAFTS).skip(run.first_entry(sequence.tokens.len()));
                for (entry, row) in entries.zip(row_of(settled)..row_of(position)) {
                    entry.copy_from_slice(&[self.projected.row(row), self.gates.row(row)].concat());
                }
            }
            first_row += sequence.tokens.len();
        }
    }

    /// Takes a slot's state through the first `tokens` of its log.
    fn redo(&self, arithmetic: &mut impl Arithmetic, tokens: usize, slot: &mut [f32]) {
        let (state, log) = slot.split_at_mut(slot_widths(self.heads)[0]);
        let (mut projected, mut gates) = (Rows::new(self.projected.width), Rows::new(self.gates.width));
        for entry in log.chunks(log.len() / MOST_DRAFTS).take(tokens) {
            projected.values.extend(&entry[..projected.width]);
            gates.values.extend(&entry[projected.width..]);
        }
        if tokens > 0 {
            let mut unused = Rows::new(self.heads.query * self.heads.size);
            unused.reset(tokens);
            Layer { projected: &projected, gates: &gates, ..*self }.advance(arithmetic, 0..tokens, state, &mut unused);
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
