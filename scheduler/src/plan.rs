//! One step's work, as plain data.

use std::ops::Range;

use crate::{PageId, SequenceId};

/// Who runs in a step.
#[derive(Clone, Debug, Default)]
pub struct StepPlan {
    /// At least one. Picks are numbered across them, in order.
    pub entries: Vec<Entry>,
    /// The sequences that run for the first time, each with the prompt tokens that the prefix cache supplied.
    pub started: Vec<(SequenceId, usize)>,
}

/// A run of one sequence's positions: a prefill chunk, one decode token, or a token and its drafts.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Whose run it is.
    pub id: SequenceId,
    /// The positions whose keys and values the step computes.
    pub positions: Range<usize>,
    /// If its only token is still being chosen, the pick of the step just before that chooses it.
    pub picked: Option<usize>,
    /// How many of the last positions hold drafts.
    pub drafts: usize,
    /// The step's picks that the last `picks.len()` positions make.
    pub picks: Range<usize>,
}

impl Entry {
    /// Its picks, in order.
    pub fn each_pick(&self) -> impl Iterator<Item = Pick> {
        self.picks.clone().enumerate().map(|(index, number)| Pick {
            number,
            position: self.positions.end + 1 - self.picks.len() + index,
            drafts_before: (self.drafts > 0).then_some(index),
        })
    }
}

/// One row of logits.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    /// Its number in the step.
    pub number: usize,
    /// The position of the token that it scores or chooses.
    pub position: usize,
    /// In an entry with drafts, how many of them must be right for it to count.
    pub drafts_before: Option<usize>,
}

/// What a device needs to run an [`Entry`].
#[derive(Debug)]
pub struct Inputs<'a> {
    /// The whole prompt, and what completed steps chose.
    pub history: &'a [u32],
    /// The part of that history which the entry runs.
    pub known: &'a [u32],
    /// Guesses at the tokens after those, which the step verifies.
    pub drafts: &'a [u32],
    /// The pages of every position up to the entry's last.
    pub pages: &'a [PageId],
}

/// What a pick means for its sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The sequence goes on with this token. Within the prompt, the prompt's own stands.
    Continue(u32),
    /// The sequence ends here.
    Finish,
}
