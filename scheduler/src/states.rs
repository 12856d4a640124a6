//! Recurrent state: a slot for each running sequence, and the other slots for snapshots.
//!
//! A state cannot be cut back, so a prefix can be reused only from a snapshot at its very end. Snapshots are taken at
//! the ends of pages and found by those pages' keys; one that nobody uses is cached, and evicted like a page. A
//! sequence leaves up to three:
//!
//! - where its prompt was seen to part from another, as after a shared system message;
//! - a page before its prompt's end, since a chat's next turn rewrites the reply's header and reasoning;
//! - at its latest full page, which moves along with it. It serves the other replies to the prompt, a return from
//!   preemption, and a next turn that keeps the reply.
//!
//! A sequence's own slot also has a log of tokens that have not changed its state yet: drafts, which may be wrong, and
//! decoded tokens whose writing is put off. Its next step redoes those that stand.

use std::ops::Range;

use crate::pages::{Key, Pages};
use crate::{PAGE_TOKENS, PageId};

/// Nearer to another snapshot than this, one where prompts part saves too little.
const LEAST_GAIN_TOKENS: usize = 3 * PAGE_TOKENS;
/// In a smaller batch a step waits for the latency of redoing tokens, not for the bytes of states.
const LEAST_DEFERRING: usize = 4;
/// In one this large, sequences take turns to write, so that one's writes overlap another's arithmetic.
const LEAST_STAGGERED: usize = 32;

/// A sequence's slots.
#[derive(Clone)]
pub(crate) struct HeldState {
    own: PageId,
    /// Where the sequence starts, and the snapshot there until its first step is complete.
    start: (usize, Option<PageId>),
    /// The positions of the snapshots that stay.
    lasting: [usize; 2],
    /// The snapshot that moves.
    latest: Option<(PageId, Key)>,
    /// What the steps in flight save, in order of position.
    saves: Vec<(usize, PageId)>,
    /// The tokens that the run planned last redoes, and logs.
    log: (usize, usize),
    /// The tokens in the log that the next run must redo.
    standing: usize,
}

/// The slots of recurrent state that an [`Entry`](crate::Entry) reads and writes.
#[derive(Debug)]
#[non_exhaustive]
pub struct StateUse<'a> {
    /// The state before its first position; zeros without it.
    pub from: Option<PageId>,
    /// Gets the state after its last position that is not logged.
    pub to: PageId,
    /// Up to three slots that get the state before a position, in order.
    pub saves: &'a [(usize, PageId)],
    /// The tokens in the log of `from` that lie between its state and the first position.
    pub redone: usize,
    /// The last positions, which start a new log. If that is all of them, they follow the redone ones instead.
    pub logged: usize,
}

impl HeldState {
    pub fn slots(&self) -> impl Iterator<Item = PageId> {
        [self.own].into_iter().chain(self.start.1).chain(self.saves.iter().map(|&(_, slot)| slot))
    }

    /// For the run of `positions` that was planned last.
    pub fn used_by(&self, positions: &Range<usize>) -> StateUse<'_> {
        let from = if positions.start == self.start.0 { self.start.1 } else { Some(self.own) };
        let earlier = self.saves.partition_point(|&(position, _)| position <= positions.start);
        StateUse { from, to: self.own, saves: &self.saves[earlier..], redone: self.log.0, logged: self.log.1 }
    }

    /// Decides what a run from `position` logs: its `drafts`, or else its one token while fewer than `most_deferred` wait.
    pub fn plan_log(&mut self, position: usize, drafts: usize, most_deferred: usize, batch: usize) {
        let is_turn = batch >= LEAST_STAGGERED && (position + self.own.0 as usize).is_multiple_of(most_deferred + 1);
        let may_wait = batch >= LEAST_DEFERRING && !is_turn && self.standing < most_deferred;
        let defers = drafts == 0 && may_wait && position > self.start.0;
        self.log = (self.standing, drafts + usize::from(defers));
        self.standing = if defers { self.standing + 1 } else { 0 };
    }

    /// Notes how many drafts of the run that was planned last were right.
    pub fn accept(&mut self, drafts: usize) {
        self.standing = drafts;
    }
}

pub(crate) struct States {
    pub slots: Pages,
    /// The snapshots that the step being planned writes, and so cannot read.
    fresh: Vec<PageId>,
}

impl States {
    pub fn new(slots: usize) -> Self {
        assert!(slots >= 2, "a sequence has room for its state beside a snapshot");
        Self { slots: Pages::new(slots), fresh: Vec::new() }
    }

    pub fn begin_step(&mut self) {
        self.fresh.clear();
    }

    /// Whether a sequence can start in this step, from a snapshot or from nothing.
    pub fn admit(&self, snapshot: Option<PageId>) -> bool {
        let unused = snapshot.is_some_and(|slot| !self.slots.is_in_use(slot));
        self.slots.available() > usize::from(unused) && !snapshot.is_some_and(|slot| self.fresh.contains(&slot))
    }

    /// For a sequence that starts at `position`, although the pages had its tokens up to `parting`.
    pub fn hold(
        &mut self,
        snapshot: Option<PageId>,
        position: usize,
        parting: usize,
        prompt_tokens: usize,
    ) -> HeldState {
        snapshot.inspect(|&slot| self.slots.share(slot));
        let before_header = (prompt_tokens / PAGE_TOKENS).saturating_sub(1) * PAGE_TOKENS;
        let lasting = [if parting >= position + LEAST_GAIN_TOKENS { parting } else { 0 }, before_header];
        HeldState {
            own: self.slots.allocate(),
            start: (position, snapshot),
            lasting,
            latest: None,
            saves: Vec::new(),
            log: (0, 0),
            standing: 0,
        }
    }

    /// Takes slots, while there are any, for the snapshots that a run of `positions` passes.
    pub fn plan_saves(&mut self, held: &mut HeldState, positions: &Range<usize>) {
        for position in held.lasting.into_iter().chain([positions.end / PAGE_TOKENS * PAGE_TOKENS]) {
            let passed = positions.start < position && position <= positions.end;
            if let Err(place) = held.saves.binary_search_by_key(&position, |&(position, _)| position)
                && passed
                && self.slots.available() > 0
            {
                held.saves.insert(place, (position, self.slots.allocate()));
            }
        }
    }

    /// Lets others find the snapshot before `position`, if one was planned. Its page holds `key`.
    pub fn publish(&mut self, held: &mut HeldState, position: usize, key: Key) {
        let Some(&(_, slot)) = held.saves.iter().find(|save| save.0 == position) else { return };
        if !held.lasting.contains(&position) {
            // Another's snapshot of the same prefix may be one that stays.
            if self.slots.find(&key).is_some() {
                return;
            }
            held.latest.replace((slot, key)).inspect(|(slot, key)| self.slots.forget(*slot, key));
        }
        self.slots.publish(slot, key);
        self.fresh.push(slot);
    }

    /// Gives back what only the steps up to `position` used.
    pub fn release_behind(&mut self, held: &mut HeldState, position: usize) {
        let done = held.saves.partition_point(|save| save.0 <= position);
        for slot in held.start.1.take().into_iter().chain(held.saves.drain(..done).map(|(_, slot)| slot)) {
            self.slots.release(&[slot]);
        }
    }

    pub fn release(&mut self, held: &HeldState) {
        held.slots().for_each(|slot| self.slots.release(&[slot]));
    }
}
