//! A step's work beyond its [`Batch`]: windows, recurrent states and drafts. Each type here can grow.

use serde::{Deserialize, Serialize};

use crate::{Batch, Heads, PAGE_TOKENS};

/// The most tokens in a draft, and in the log of a recurrent state.
pub const MOST_DRAFTS: usize = 7;

/// Layers that keep their keys and values alike, and so share pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheGroup {
    pub heads: Heads,
    /// Only the pages of this many positions, a token's own included, are kept.
    pub window: Option<usize>,
}

impl CacheGroup {
    pub fn new(heads: Heads, window: Option<usize>) -> Self {
        Self { heads, window }
    }

    /// The first of a sequence's pages that the token at `position` sees.
    pub fn first_page(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }
}

/// A batch, with its pages in every cache group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Work {
    /// Its pages are those of the first group, which keeps everything.
    pub batch: Batch,
    /// For each further group and each sequence, the pages from the [first](CacheGroup::first_page) that it sees.
    pub windows: Vec<Vec<Vec<u32>>>,
    /// For each sequence, if the model has recurrent layers.
    pub states: Vec<StateRun>,
    pub drafting: Drafting,
}

/// What sets the work of a [draft step](crate::Backend::new_draft_step) apart.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Drafting {
    /// The number by which a [`Token::Picked`](crate::Token::Picked) names its first pick. The main step's limit of
    /// picks comes before it, and [`MOST_DRAFTS`] times that may follow.
    pub first_pick: usize,
    /// Its picks take the noise of the positions this much later.
    pub lead: usize,
    /// One for each pick, of which a sequence has at most one.
    pub cuts: Vec<Cut>,
}

/// The drafts that the main step is verifying for a sequence.
///
/// The sequence's run is written as if all were right. For each one from the first wrong one on, the device moves its
/// pick back by a token, or the whole run by a position if it is a single token.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cut {
    /// The pick that the first draft must equal.
    pub first_pick: usize,
    pub drafts: Vec<u32>,
}

impl Cut {
    pub fn new(first_pick: usize, drafts: Vec<u32>) -> Self {
        Self { first_pick, drafts }
    }
}

/// The slots of recurrent state that a sequence's run of tokens reads and writes. No other run of the step uses a slot
/// that it writes.
///
/// A state cannot be cut back, so a slot has a log of tokens beside it that have not changed it yet. They are drafts,
/// or wait to be written together with later ones. Only a run of up to a token and its drafts may use the log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StateRun {
    /// The state before its first token; zeros without it.
    pub from: Option<u32>,
    /// Gets the state after the last token that is not logged. May be `from`.
    pub to: u32,
    /// Up to three further slots, each with the position before which it gets the state, in order.
    pub saves: Vec<(usize, u32)>,
    /// How many tokens in the log of `from` come between its state and the run.
    pub redone: usize,
    /// How many of the run's last tokens start a new log. If that is all of them, `to` must be `from`: its state then
    /// stays as it is, and they follow the redone ones.
    pub logged: usize,
}

impl StateRun {
    pub fn new(from: Option<u32>, to: u32) -> Self {
        Self { from, to, ..Self::default() }
    }

    /// Where in the log the logged tokens of a run of `tokens` start.
    pub(crate) fn first_entry(&self, tokens: usize) -> usize {
        let first = if self.logged == tokens { self.redone } else { 0 };
        let has_state = self.logged < tokens || self.logged == tokens && self.from == Some(self.to);
        assert!(has_state && self.redone.max(first + self.logged) <= MOST_DRAFTS, "a run fits its log");
        first
    }
}

impl Work {
    pub(crate) fn pages(&self, group: usize, sequence: usize) -> &[u32] {
        match group {
            0 => &self.batch.sequences[sequence].pages,
            _ => &self.windows[group - 1][sequence],
        }
    }
}

impl From<Batch> for Work {
    fn from(batch: Batch) -> Self {
        Self { batch, ..Self::default() }
    }
}
