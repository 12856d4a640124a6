//! Who goes first, and those who have yet to get in.

use std::collections::{BTreeMap, BTreeSet};

use crate::SequenceId;

/// On what terms a sequence is served. The default is that of [`Scheduler::add`](crate::Scheduler::add).
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Terms {
    /// It shares pages only with sequences of the same salt.
    pub salt: u128,
    /// Lower goes first, and is preempted last.
    pub priority: i64,
    /// How many sequences of the same request were added before it. Requests take turns to start a sequence.
    pub siblings_before: usize,
}

/// A sequence's place in the order of service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub priority: i64,
    /// A request's sequences have successive turns, from the first that has not begun when it arrives.
    pub turn: u64,
    pub id: SequenceId,
}

/// The sequences that hold no pages, each with the tokens that it is expected to read.
#[derive(Default)]
pub(crate) struct Waiting {
    by_rank: BTreeMap<Rank, usize>,
    by_length: BTreeSet<(i64, usize, Rank)>,
}

impl Waiting {
    pub fn insert(&mut self, rank: Rank, unread_tokens: usize) {
        self.remove(rank);
        self.by_rank.insert(rank, unread_tokens);
        self.by_length.insert((rank.priority, unread_tokens, rank));
    }

    pub fn remove(&mut self, rank: Rank) {
        if let Some(unread_tokens) = self.by_rank.remove(&rank) {
            self.by_length.remove(&(rank.priority, unread_tokens, rank));
        }
    }

    pub fn first(&self) -> Option<Rank> {
        self.by_rank.first_key_value().map(|(&rank, _)| rank)
    }

    /// Of those with the first one's priority, the one with least to read, if that is at most `most_tokens`.
    pub fn shortest(&self, most_tokens: usize) -> Option<Rank> {
        self.by_length.first().filter(|&&(_, tokens, _)| tokens <= most_tokens).map(|&(.., rank)| rank)
    }

    pub fn len(&self) -> usize {
        self.by_rank.len()
    }
}
