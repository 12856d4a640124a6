//! The tables that tell the recurrent layers' kernels where each sequence's tokens and states are.

use std::cell::Cell;

use super::arguments::{Chunk, Run};
use super::tables::{Words, is_tasks};
use super::tiles::Target;
use crate::{Batch, Limits, StateRun};

/// `CHUNK_TOKENS` in `cuda/delta.cuh`.
const CHUNK_TOKENS: usize = 32;

/// A table of the loaded step.
#[derive(Clone, Copy, Default)]
pub struct Listed {
    pub at: usize,
    pub count: usize,
}

#[derive(Default)]
pub struct RunTables {
    /// The runs that go token by token, padded to a count that the step's shape decides.
    pub short: Listed,
    pub long: Listed,
    pub chunks: Listed,
    /// One more than the highest slot that the batch names.
    pub slot_limit: usize,
    /// The slots of the states that the step last ran on.
    pub slots: Cell<usize>,
}

impl RunTables {
    /// The most bytes that they take.
    pub fn most_bytes(limits: &Limits) -> usize {
        let chunks = limits.tokens / CHUNK_TOKENS + Run::default().ends.len() * limits.sequences;
        2 * limits.sequences * size_of::<Run>() + chunks * size_of::<Chunk>()
    }

    /// Fills the short runs that were reserved, and adds the long ones and their chunks.
    pub fn write(&mut self, words: &mut Words, target: &Target, batch: &Batch, states: &[StateRun]) {
        assert_eq!(states.len(), batch.sequences.len(), "each sequence has a state");
        let (mut short, mut long, mut chunks, mut first_row) = (Vec::new(), Vec::new(), Vec::new(), 0);
        self.slot_limit = 0;
        for (sequence, state) in batch.sequences.iter().zip(states) {
            let tokens = sequence.tokens.len() as i32;
            assert!(state.redone + state.logged == 0 || is_tasks(sequence, target), "only a short run uses the log");
            assert!(state.redone == 0 || state.from.is_some(), "a log lies in a slot");
            let mut run = Run {
                first_row,
                tokens,
                from: state.from.map_or(-1, |slot| slot as i32),
                redone: state.redone as i32,
                to: state.to as i32,
                settled: tokens - state.logged as i32,
                first_entry: state.first_entry(sequence.tokens.len()) as i32,
                ..Run::default()
            };
            let is_within = |&(position, _): &(usize, u32)| (sequence.start + 1..=sequence.end()).contains(&position);
            assert!(state.saves.iter().all(is_within), "a state is saved within its run");
            let mut start = 0;
            for (index, &(position, slot)) in
                state.saves.iter().chain([&(sequence.end() - state.logged, state.to)]).enumerate()
            {
                let end = (position - sequence.start) as i32;
                (run.ends[index], run.slots[index]) = (end, slot as i32);
                self.slot_limit = self.slot_limit.max(slot.max(state.from.unwrap_or(0)) as usize + 1);
                let chunk =
                    |start| Chunk { run: long.len() as i32, start, tokens: (end - start).min(CHUNK_TOKENS as i32) };
                chunks.extend((start..end).step_by(CHUNK_TOKENS).filter(|_| !is_tasks(sequence, target)).map(chunk));
                start = end;
            }
            if is_tasks(sequence, target) { &mut short } else { &mut long }.push(run);
            first_row += tokens;
        }
        words.table(self.short.at, self.short.count)[..short.len()].copy_from_slice(&short);
        self.long = Listed { at: words.push(&long), count: long.len() };
        self.chunks = Listed { at: words.push(&chunks), count: chunks.len() };
    }
}
