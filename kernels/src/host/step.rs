//! A step as the host keeps it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Rows;
use super::cache::Place;
use crate::{CacheGroup, Picked, Sequence, Work};

#[derive(Default)]
pub struct Step {
    pub(super) work: Work,
    /// The groups after the first.
    pub(super) windows: Vec<CacheGroup>,
    /// The tokens of the latest picks, which a main step shares with those that draft.
    pub(super) picked: Arc<Mutex<Vec<u32>>>,
    /// The positions of each sequence that have picks.
    pub(super) pick_positions: Vec<Range<usize>>,
    /// Each with the experts that had been read by then.
    pub(super) results: VecDeque<(Vec<Picked>, u64)>,
    pub(super) experts_read: AtomicU64,
    pub(super) experts_collected: u64,
}

impl Step {
    pub(super) fn load(&mut self, work: Work) {
        self.work = work;
        self.pick_positions.clear();
        let (picked, mut cuts) = (self.picked().clone(), self.work.drafting.cuts.iter());
        for sequence in &mut self.work.batch.sequences {
            let wrong = sequence.picks.first().and_then(|_| cuts.next()).map_or(0, |cut| {
                let right = cut.drafts.iter().zip(&picked[cut.first_pick..]).take_while(|(draft, pick)| draft == pick);
                cut.drafts.len() - right.count()
            });
            self.pick_positions.push(sequence.first_picked() - wrong..sequence.end() - wrong);
            sequence.start -= if sequence.tokens.len() == 1 { wrong } else { 0 };
        }
    }

    pub(super) fn store_picks(&self, first: usize, results: &[Picked]) {
        let mut picked = self.picked();
        let length = picked.len().max(first + results.len());
        picked.resize(length, 0);
        picked[first..].iter_mut().zip(results).for_each(|(to, result)| *to = result.token.unwrap_or(0));
    }

    pub(super) fn picked(&self) -> MutexGuard<'_, Vec<u32>> {
        self.picked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Those of the tokens' rows that have a pick.
    pub(super) fn rows_of_picks(&self, all: &Rows) -> Rows {
        let (mut picks, mut rows) = (Rows::new(all.width), all.iter());
        for (sequence, picked) in self.work.batch.sequences.iter().zip(&self.pick_positions) {
            let own = (sequence.start..sequence.end()).zip(&mut rows);
            own.filter(|(position, _)| picked.contains(position)).for_each(|(_, row)| picks.values.extend(row));
        }
        picks
    }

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
