//! Sequences' ids, and the table that they index.

use std::ops::{Index, IndexMut};

/// Names a sequence. Ids are ordered by arrival and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId {
    arrival: u64,
    slot: usize,
}

/// The live sequences, found without hashing.
pub(crate) struct Table<T> {
    slots: Vec<Option<(SequenceId, T)>>,
    vacant: Vec<usize>,
    arrivals: u64,
}

impl<T> Table<T> {
    pub fn new() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), arrivals: 0 }
    }

    pub fn insert(&mut self, sequence: impl FnOnce(SequenceId) -> T) -> SequenceId {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.arrivals += 1;
        let id = SequenceId { arrival: self.arrivals, slot };
        self.slots[slot] = Some((id, sequence(id)));
        id
    }

    pub fn remove(&mut self, id: SequenceId) -> Option<T> {
        let (_, sequence) = self.slots[id.slot].take_if(|(holder, _)| *holder == id)?;
        self.vacant.push(id.slot);
        Some(sequence)
    }

    pub fn get_mut(&mut self, id: SequenceId) -> Option<&mut T> {
        self.slots[id.slot].as_mut().filter(|(holder, _)| *holder == id).map(|(_, sequence)| sequence)
    }
}

impl<T> Index<SequenceId> for Table<T> {
    type Output = T;

    fn index(&self, id: SequenceId) -> &T {
        &self.slots[id.slot].as_ref().filter(|(holder, _)| *holder == id).expect("the sequence is live").1
    }
}

impl<T> IndexMut<SequenceId> for Table<T> {
    fn index_mut(&mut self, id: SequenceId) -> &mut T {
        self.get_mut(id).expect("the sequence is live")
    }
}
