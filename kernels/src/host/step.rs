//! A step as the host keeps it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;

use super::cache::Place;
use crate::{CacheGroup, Picked, Sequence, Work};

#[derive(Default)]
pub struct Step {
    pub(super) work: Work,
    /// The groups after the first.
    pub(super) windows: Vec<CacheGroup>,
    /// The tokens of the last step's picks.
    pub(super) picked: Vec<u32>,
    /// Each with the experts that had been read by then.
    pub(super) results: VecDeque<(Vec<Picked>, u64)>,
    pub(super) experts_read: AtomicU64,
    pub(super) experts_collected: u64,
}

impl Step {
    /// Each token's sequence and position.
    pub(super) fn tokens(&self) -> impl Iterator<Item = (&Sequence, usize)> {
        let sequences = self.work.batch.sequences.iter();
        sequences.flat_map(|sequence| (sequence.start..sequence.end()).map(move |position| (sequence, position)))
    }

    /// Each token's place in a layer of a group's cache, and its position.
    pub(super) fn places(&self, group: usize, layer: usize) -> impl Iterator<Item = (Place<'_>, usize)> {
        self.work.batch.sequences.iter().enumerate().flat_map(move |(index, sequence)| {
            let first_page = group.checked_sub(1).map_or(0, |window| self.windows[window].first_page(sequence.start));
            let place = Place { pages: self.work.pages(group, index), first_page, layer };
            (sequence.start..sequence.end()).map(move |position| (place, position))
        })
    }
}
