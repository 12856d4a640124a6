//! Who runs in each step.

use std::collections::VecDeque;

use crate::cache::{Cache, Holding};
use crate::sequence::Sequence;
use crate::states::States;
use crate::table::Table;
use crate::waiting::{Rank, Waiting};
use crate::{Entry, Inputs, PAGE_TOKENS, PageId, Pick, Prompt, SequenceId, StateUse, StepPlan, Terms, Verdict, Window};

/// What the device can hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Pages in the KV cache.
    pub pages: usize,
    /// Sequences that run at once.
    pub sequences: usize,
    /// Tokens in a step.
    pub step_tokens: usize,
    /// Picks (rows of logits) in a step.
    pub step_picks: usize,
    /// Whether sequences share the pages of equal prefixes.
    pub prefix_cache: bool,
}

/// Decides who runs, and owns the pages. Each sequence carries a `T` for the caller.
///
/// Sequences are ranked by priority, then by arrival, except that requests with many sequences take turns with the
/// others (see [`Terms`]). They start in that order, once there are pages for the whole prompt. Every running sequence
/// gets a token in every step, and what is left of the budget goes by rank. When pages run out the last in rank is
/// preempted: it keeps its rank, waits, then recomputes what the prefix cache has lost. So the first in rank always
/// advances, and only a better priority can starve anybody. A step's cost does not depend on how many wait.
///
/// A prompt that needs more than a whole step lends up to half of what it would get to prompts that have at most half
/// as much left to read, shortest first. Prompts of one length therefore never pass each other, and a prompt that is
/// passed in the queue is passed only until those being read are done.
///
/// In a [`Window`] a sequence claims only a window's worth of pages. A chunk borrows more for its step, as far as
/// they are available, and pages are given back only behind tokens that a completed step has accepted.
///
/// A page can be shared as soon as the chunk that fills it is planned, so prompts that arrive together pay for a
/// common prefix once. The device must therefore store a step's keys and values before it attends to them, unless
/// every entry of the step has a single token.
pub struct Scheduler<T> {
    limits: Limits,
    sequences: Table<Sequence<T>>,
    /// In order.
    running: Vec<Rank>,
    waiting: Waiting,
    /// The latest turn in which a sequence has started.
    turn: u64,
    cache: Cache,
    in_flight: VecDeque<Flight>,
    preemptions: u64,
    deferred_tokens: usize,
}

/// A step that was planned and is not yet complete.
struct Flight {
    entries: Vec<Entry>,
    /// The pages of sequences that have ended, which this step may still touch.
    orphans: Vec<Holding>,
}

/// What a step can still take.
#[derive(Clone, Copy)]
struct Budget {
    tokens: usize,
    picks: usize,
}

impl<T> Scheduler<T> {
    /// A scheduler with every page free.
    pub fn new(limits: Limits) -> Self {
        Self::with_groups(limits, &[], 0)
    }

    /// The same for a cache with further groups of pages, beside the one of `limits` that keeps every position,
    /// and with no slots of recurrent state or at least two.
    pub fn with_groups(limits: Limits, windows: &[Window], state_slots: usize) -> Self {
        let sequences = limits.sequences.min(limits.step_tokens).min(limits.step_picks);
        assert!(sequences > 0, "a step holds at least one sequence");
        Self {
            limits: Limits { sequences, ..limits },
            sequences: Table::new(),
            running: Vec::new(),
            waiting: Waiting::default(),
            turn: 0,
            cache: Cache::new(limits.pages, windows, state_slots),
            in_flight: VecDeque::new(),
            preemptions: 0,
            deferred_tokens: 0,
        }
    }

    /// Has up to so many decoded tokens wait in the log of a recurrent state, which is then written once for them all.
    /// That pays only in a batch.
    pub fn defer_states(&mut self, tokens: usize) {
        self.deferred_tokens = tokens;
    }

    /// Queues a sequence. It must [have work](Prompt::has_work), and fit the cache alone at its longest.
    pub fn add(&mut self, prompt: Prompt, job: T) -> SequenceId {
        self.add_on(Terms::default(), prompt, job)
    }

    /// Queues a sequence on other terms than the default.
    pub fn add_on(&mut self, terms: Terms, prompt: Prompt, job: T) -> SequenceId {
        assert!(!prompt.tokens.is_empty() && prompt.has_work(), "a sequence has a pick to make");
        let (priority, turn) = (terms.priority, self.turn + 1 + terms.siblings_before as u64);
        let id = self.sequences.insert(|id| Sequence::new(prompt, terms.salt, Rank { priority, turn, id }, job));
        let sequence = &self.sequences[id];
        assert!(self.cache.fits(sequence.max_positions), "a sequence fits the cache alone");
        // A long chat's next turn is short. One lookup for each request keeps a large one from holding up a step.
        let looked_up = if terms.siblings_before == 0 { sequence.skippable() } else { &[] };
        self.waiting.insert(sequence.rank, sequence.tokens.len() - self.cache.find(terms.salt, looked_up).tokens);
        id
    }

    /// Ends a sequence, if it has not ended. Its pages return when no step in flight uses them.
    pub fn cancel(&mut self, id: SequenceId) -> Option<T> {
        let sequence = self.sequences.remove(id)?;
        if let Ok(index) = self.running.binary_search(&sequence.rank) {
            self.running.remove(index);
        } else {
            self.waiting.remove(sequence.rank);
        }
        match self.in_flight.back_mut() {
            Some(flight) if sequence.steps_in_flight > 0 => flight.orphans.push(sequence.held),
            _ => self.cache.release(&sequence.held),
        }
        Some(sequence.job)
    }

    /// Leaves a live sequence out of the steps to come, or lets it back in. It keeps its place and its pages.
    pub fn set_paused(&mut self, id: SequenceId, paused: bool) {
        self.sequences[id].paused = paused;
    }

    /// Shows each sequence that has reached its latest token and is not paused, with its job and its tokens so far.
    pub fn each_decoding(&mut self, mut visit: impl FnMut(SequenceId, &mut T, &[u32])) {
        for &Rank { id, .. } in &self.running {
            let sequence = &mut self.sequences[id];
            if sequence.is_decoding() && !sequence.paused {
                visit(id, &mut sequence.job, &sequence.tokens);
            }
        }
    }

    /// Has the next step verify as much of `draft` as its budget allows. No step may be in flight.
    pub fn propose(&mut self, id: SequenceId, draft: Vec<u32>) {
        let sequence = &mut self.sequences[id];
        assert!(self.in_flight.is_empty() && sequence.is_decoding(), "a draft follows the latest token");
        sequence.draft = draft;
    }

    /// The part of its draft that the step in flight verifies, to be filled in if it was proposed unseen.
    pub fn draft_mut(&mut self, id: SequenceId) -> &mut [u32] {
        self.sequences.get_mut(id).map_or(&mut [], |sequence| &mut sequence.draft)
    }

    /// Gives a running sequence the first group's pages for so many `positions`, for whoever drafts to write beyond its
    /// tokens. Gives nothing if there is no room for that, or if a draft would come after its last token.
    pub fn reserve(&mut self, id: SequenceId, positions: usize) -> Option<&[PageId]> {
        let sequence = self.sequences.get_mut(id).filter(|sequence| sequence.may_have_drafts())?;
        self.cache.reserve(&mut sequence.held, positions)
    }

    /// Plans the next step, which is then in flight.
    ///
    /// Gives `None` if there is nothing to run, or if a step in flight must complete first: because two are in
    /// flight, because it verifies drafts, or because somebody must be preempted.
    pub fn schedule(&mut self) -> Option<StepPlan> {
        let is_short = self.is_short();
        if let Some(flight) = self.in_flight.front()
            && (self.in_flight.len() > 1 || is_short || flight.entries.iter().any(|entry| entry.drafts > 0))
        {
            return None;
        }
        let mut plan = StepPlan { entries: Vec::with_capacity(self.running.len()), ..StepPlan::default() };
        self.cache.states.iter_mut().for_each(States::begin_step);
        while is_short && self.is_short() {
            self.preempt_last();
        }
        for rank in &self.running {
            let sequence = &mut self.sequences[rank.id];
            let ready = sequence.ready();
            self.cache.claim(&mut sequence.held, &ready);
            sequence.is_due = true;
        }

        // One token and one pick are held back for each running sequence until its turn.
        let held = self.running.len();
        let mut budget = Budget { tokens: self.limits.step_tokens - held, picks: self.limits.step_picks - held };
        // Once the head of the queue has found no room, only the short prompts behind it may still get in.
        let (mut head, mut has_lent) = (self.waiting.first().filter(|_| !is_short), false);
        for index in 0.. {
            if let Some(rank) = head.take_if(|head| self.running.get(index).is_none_or(|running| *head < *running))
                && self.admit(rank, usize::MAX, &mut budget, &mut plan)
            {
                head = self.waiting.first();
            }
            let Some(&rank) = self.running.get(index) else { break };
            if !has_lent && self.is_long(rank.id) {
                self.lend(index, !is_short, &mut budget, &mut plan);
                (head, has_lent) = (head.and(self.waiting.first()), true);
            }
            self.plan_entry(rank.id, &mut budget, &mut plan);
        }

        if plan.entries.is_empty() {
            return None;
        }
        self.in_flight.push_back(Flight { entries: plan.entries.clone(), orphans: Vec::new() });
        Some(plan)
    }

    /// The tokens and pages of an entry of the plan just made, and its job.
    pub fn inputs(&self, entry: &Entry) -> (Inputs<'_>, &T) {
        let sequence = &self.sequences[entry.id];
        let end = entry.positions.end - entry.drafts - usize::from(entry.picked.is_some());
        let inputs = Inputs {
            history: &sequence.tokens,
            known: &sequence.tokens[entry.positions.start..end],
            drafts: &sequence.draft,
            pages: self.cache.groups[0].seen(&sequence.held.groups[0], &entry.positions),
        };
        (inputs, &sequence.job)
    }

    /// The pages of such an entry in each window, from the first that its first token sees.
    pub fn window_pages(&self, entry: &Entry) -> impl Iterator<Item = &[PageId]> {
        let groups = self.cache.groups.iter().zip(&self.sequences[entry.id].held.groups).skip(1);
        groups.map(|(group, held)| group.seen(held, &entry.positions))
    }

    /// The slots of such an entry, if the cache has recurrent state.
    pub fn state_use(&self, entry: &Entry) -> Option<StateUse<'_>> {
        Some(self.sequences[entry.id].held.state.as_ref()?.used_by(&entry.positions))
    }

    /// Records the oldest step in flight, and returns the jobs of the sequences that ended with it.
    ///
    /// `judge` gets each pick that counts: not those of a sequence that has ended, nor those after a wrong draft.
    /// A sequence also ends at its length limit.
    pub fn complete(&mut self, mut judge: impl FnMut(&mut T, Pick) -> Verdict) -> Vec<T> {
        let flight = self.in_flight.pop_front().expect("a step is in flight");
        let mut ended = Vec::new();
        for entry in &flight.entries {
            let Some(sequence) = self.sequences.get_mut(entry.id) else { continue };
            let goes_on = sequence.record(entry, &mut judge);
            if self.limits.prefix_cache {
                sequence.publish(&mut self.cache);
            }
            if goes_on {
                self.cache.release_behind(
                    &mut sequence.held,
                    sequence.computed.min(entry.positions.end),
                    entry.positions.end,
                );
            } else {
                ended.extend(self.cancel(entry.id));
            }
        }
        flight.orphans.iter().for_each(|held| self.cache.release(held));
        ended
    }

    /// The job of a sequence that has not ended.
    pub fn job_mut(&mut self, id: SequenceId) -> Option<&mut T> {
        self.sequences.get_mut(id).map(|sequence| &mut sequence.job)
    }

    /// Steps that were planned and are not yet complete.
    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Sequences that hold pages.
    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// Sequences that have not started, or were preempted.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// How often a sequence has given up its pages to make room.
    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    /// Pages of all groups that are neither free nor merely cached.
    pub fn pages_in_use(&self) -> usize {
        self.pages_in_use_by_group().sum()
    }

    /// The same for the group that keeps every position, then for each window, then for the slots of state.
    pub fn pages_in_use_by_group(&self) -> impl Iterator<Item = usize> {
        self.cache.pools().map(|pages| pages.in_use())
    }

    /// Whether there is neither a sequence nor a step in flight.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.first().is_none() && self.in_flight.is_empty()
    }

    /// Empties the prefix cache of an idle scheduler, whose pages something else has written.
    pub fn forget_pages(&mut self) {
        assert!(self.is_idle(), "no page is in use");
        self.cache.clear();
    }

    /// Panics unless every page is accounted for. Takes time in proportion to the cache.
    pub fn audit(&self) {
        let running = self.running.iter().map(|rank| &self.sequences[rank.id].held);
        let orphans = self.in_flight.iter().flat_map(|flight| &flight.orphans);
        self.cache.audit(running.chain(orphans));
        assert!(self.running.is_sorted(), "sequences run in order of rank");
    }

    /// Whether a group lacks the pages that the running sequences need to go on.
    fn is_short(&self) -> bool {
        self.cache.groups.iter().enumerate().any(|(index, group)| {
            let running = self.running.iter().map(|rank| &self.sequences[rank.id]);
            let short: usize =
                running.map(|sequence| group.short(&sequence.held.groups[index], &sequence.ready())).sum();
            short > group.pages.available()
        })
    }

    /// Whether a sequence has more to read or to score than a step holds.
    fn is_long(&self, id: SequenceId) -> bool {
        let sequence = &self.sequences[id];
        let ready = sequence.ready();
        let picks = ready.end.saturating_sub(sequence.next_pick);
        (ready.len() > self.limits.step_tokens || picks > self.limits.step_picks)
            && !sequence.by_token
            && !sequence.paused
    }

    /// Spends up to half of the budget on sequences much shorter than the running one at `index`.
    fn lend(&mut self, index: usize, may_admit: bool, budget: &mut Budget, plan: &mut StepPlan) {
        let long = self.running[index];
        let most_tokens = self.sequences[long.id].ready().len() / 2;
        let kept = Budget { tokens: budget.tokens.div_ceil(2), picks: budget.picks.div_ceil(2) };
        *budget = Budget { tokens: budget.tokens / 2, picks: budget.picks / 2 };
        for later in index + 1..self.running.len() {
            let Rank { priority, id, .. } = self.running[later];
            if priority == long.priority && self.sequences[id].ready().len() <= most_tokens {
                self.plan_entry(id, budget, plan);
            }
        }
        while may_admit
            && let Some(short) = self.waiting.shortest(most_tokens).filter(|short| short.priority <= long.priority)
            && self.admit(short, most_tokens, budget, plan)
        {
            self.plan_entry(short.id, budget, plan);
        }
        *budget = Budget { tokens: budget.tokens + kept.tokens, picks: budget.picks + kept.picks };
    }

    /// Sends the running sequence that is last in rank back to the queue.
    fn preempt_last(&mut self) {
        let rank = self.running.pop().expect("a sequence alone fits the cache");
        let sequence = &mut self.sequences[rank.id];
        self.cache.release(&std::mem::take(&mut sequence.held));
        sequence.computed = 0;
        sequence.pages_awaited.clear();
        sequence.draft.clear();
        self.waiting.insert(rank, sequence.tokens.len());
        self.preemptions += 1;
    }

    /// Gives a waiting sequence the pages that it claims and holds back its token, if there is room and it has at most
    /// `most_tokens` to read.
    fn admit(&mut self, rank: Rank, most_tokens: usize, budget: &mut Budget, plan: &mut StepPlan) -> bool {
        let (sequence, groups) = (&mut self.sequences[rank.id], &self.cache.groups);
        let lacks =
            |awaited: &[usize]| groups.iter().zip(awaited).any(|(group, &pages)| group.pages.available() < pages);
        // A long prompt that cannot get in is not looked up again at every step.
        let has_slots = |snapshot| self.cache.states.as_ref().is_none_or(|states| states.admit(snapshot));
        let is_full = self.running.len() == self.limits.sequences || budget.tokens.min(budget.picks) == 0;
        if is_full || !has_slots(None) || lacks(&sequence.pages_awaited) {
            return false;
        }
        let hit = self.cache.find(sequence.salt, sequence.skippable());
        let ready = hit.tokens..sequence.ready().end;
        if ready.len() > most_tokens {
            self.waiting.insert(rank, ready.len());
            return false;
        }
        sequence.pages_awaited = groups.iter().zip(&hit.held).map(|(group, held)| group.cost(held, &ready)).collect();
        if !has_slots(hit.snapshot) || lacks(&sequence.pages_awaited) {
            return false;
        }

        sequence.computed = hit.tokens;
        sequence.published = (hit.tokens / PAGE_TOKENS, hit.prefix);
        sequence.held = self.cache.hold(hit, sequence.prompt_tokens);
        self.cache.claim(&mut sequence.held, &ready);
        if !std::mem::replace(&mut sequence.started, true) {
            plan.started.push((rank.id, sequence.computed));
        }
        sequence.is_due = true;
        *budget = Budget { tokens: budget.tokens - 1, picks: budget.picks - 1 };
        self.waiting.remove(rank);
        self.running.insert(self.running.partition_point(|&other| other < rank), rank);
        self.turn = self.turn.max(rank.turn);
        true
    }

    /// Gives a sequence as much of the budget as it can use, once in a step.
    fn plan_entry(&mut self, id: SequenceId, budget: &mut Budget, plan: &mut StepPlan) {
        let sequence = &mut self.sequences[id];
        if !std::mem::take(&mut sequence.is_due) {
            return;
        }
        *budget = Budget { tokens: budget.tokens + 1, picks: budget.picks + 1 };
        let ready = sequence.ready();
        if ready.is_empty() || sequence.paused {
            return sequence.draft.clear();
        }
        let most_tokens = if sequence.by_token { 1 } else { budget.tokens };
        let end = (ready.end + sequence.draft.len())
            .min(sequence.max_positions)
            .min(ready.start + most_tokens)
            .min(sequence.next_pick + budget.picks)
            .min(self.cache.reach(&sequence.held));
        let (drafts, picks) = (end.saturating_sub(ready.end), end.saturating_sub(sequence.next_pick));
        let first_pick = plan.entries.last().map_or(0, |entry| entry.picks.end);
        let picked = (ready.start == sequence.tokens.len()).then_some(sequence.last_pick);
        let positions = ready.start..end;
        plan.entries.push(Entry { id, positions, picked, drafts, picks: first_pick..first_pick + picks });

        self.cache.grow(&mut sequence.held, end);
        let most_deferred = if sequence.is_decoding() { self.deferred_tokens } else { 0 };
        if let Some((states, state)) = self.cache.states.as_mut().zip(sequence.held.state.as_mut()) {
            state.plan_log(ready.start, drafts, most_deferred, self.running.len());
            if self.limits.prefix_cache {
                states.plan_saves(state, &(ready.start..end));
            }
        }
        sequence.draft.truncate(drafts);
        sequence.computed = end;
        sequence.next_pick += picks;
        sequence.last_pick = (first_pick + picks).saturating_sub(1);
        sequence.steps_in_flight += 1;
        // A lone token's page must wait until the step is complete: the step may turn out to be all lone tokens.
        if self.limits.prefix_cache && end - ready.start > 1 {
            sequence.publish(&mut self.cache);
        }
        budget.tokens -= end - ready.start;
        budget.picks -= picks;
    }
}
