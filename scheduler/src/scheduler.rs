//! Who runs in each step.

use std::collections::{BTreeSet, VecDeque};

use crate::cache::{Cache, Holding};
use crate::sequence::{Sequence, Table};
use crate::states::States;
use crate::{Entry, Inputs, PAGE_TOKENS, PageId, Pick, Prompt, SequenceId, StateUse, StepPlan, Verdict, Window};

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
/// Sequences start in order of arrival, once there are pages for the whole prompt. Every running sequence gets a
/// token in every step, and older ones get what is left of the budget first. When pages run out the youngest is
/// preempted: it waits at the head of the queue, then recomputes what the prefix cache has lost. So the oldest
/// sequence always advances, and nobody starves. A step's cost does not depend on how many wait.
///
/// In a [`Window`] a sequence claims only a window's worth of pages. A chunk borrows more for its step, as far as
/// they are available, and pages are given back only behind tokens that a completed step has accepted.
///
/// A page can be shared as soon as the chunk that fills it is planned, so prompts that arrive together pay for a
/// common prefix once. The device must therefore store a step's keys and values before it attends to them, unless
/// every entry of the step has a single token.
pub struct Scheduler<T> {
    limits: Limits,
    sequences: Table<T>,
    /// Oldest first, and all older than any that wait.
    running: Vec<SequenceId>,
    waiting: BTreeSet<SequenceId>,
    cache: Cache,
    in_flight: VecDeque<Flight>,
    preemptions: u64,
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
            waiting: BTreeSet::new(),
            cache: Cache::new(limits.pages, windows, state_slots),
            in_flight: VecDeque::new(),
            preemptions: 0,
        }
    }

    /// Queues a sequence. It must [have work](Prompt::has_work), and fit the cache alone at its longest.
    pub fn add(&mut self, prompt: Prompt, job: T) -> SequenceId {
        self.add_salted(prompt, 0, job)
    }

    /// Queues a sequence that shares pages only with those of the same `salt`. That of [`add`](Self::add) is zero.
    pub fn add_salted(&mut self, prompt: Prompt, salt: u128, job: T) -> SequenceId {
        assert!(!prompt.tokens.is_empty() && prompt.has_work(), "a sequence has a pick to make");
        let sequence = Sequence::new(prompt, salt, job);
        assert!(self.cache.fits(sequence.max_positions), "a sequence fits the cache alone");
        let id = self.sequences.insert(sequence);
        self.waiting.insert(id);
        id
    }

    /// Ends a sequence, if it has not ended. Its pages return when no step in flight uses them.
    pub fn cancel(&mut self, id: SequenceId) -> Option<T> {
        let sequence = self.sequences.remove(id)?;
        if let Ok(index) = self.running.binary_search(&id) {
            self.running.remove(index);
        } else {
            self.waiting.remove(&id);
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
        for &id in &self.running {
            let sequence = &mut self.sequences[id];
            if sequence.is_decoding() && !sequence.paused {
                visit(id, &mut sequence.job, &sequence.tokens);
            }
        }
    }

    /// Has the next step verify as much of `draft` as its budget allows. No step may be in flight, and the
    /// cache may have no recurrent state, which a wrong draft would spoil.
    pub fn propose(&mut self, id: SequenceId, draft: Vec<u32>) {
        assert!(self.cache.states.is_none(), "a draft can be taken back");
        let sequence = &mut self.sequences[id];
        assert!(self.in_flight.is_empty() && sequence.is_decoding(), "a draft follows the latest token");
        sequence.draft = draft;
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
            self.preempt_youngest();
        }
        for &id in &self.running {
            let sequence = &mut self.sequences[id];
            let ready = sequence.ready();
            self.cache.claim(&mut sequence.held, &ready);
        }

        // One token and one pick are held back for each running sequence until its turn.
        let held = self.running.len();
        let mut budget = Budget { tokens: self.limits.step_tokens - held, picks: self.limits.step_picks - held };
        for index in 0..held {
            budget = Budget { tokens: budget.tokens + 1, picks: budget.picks + 1 };
            self.plan_entry(self.running[index], &mut budget, &mut plan);
        }
        while !is_short
            && budget.tokens.min(budget.picks) > 0
            && let Some(id) = self.admit_oldest(&mut plan)
        {
            self.plan_entry(id, &mut budget, &mut plan);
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
                self.cache.release_behind(&mut sequence.held, sequence.computed.min(entry.positions.end));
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
        self.running.is_empty() && self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// Empties the prefix cache of an idle scheduler, whose pages something else has written.
    pub fn forget_pages(&mut self) {
        assert!(self.is_idle(), "no page is in use");
        self.cache.clear();
    }

    /// Panics unless every page is accounted for. Takes time in proportion to the cache.
    pub fn audit(&self) {
        let running = self.running.iter().map(|&id| &self.sequences[id].held);
        let orphans = self.in_flight.iter().flat_map(|flight| &flight.orphans);
        self.cache.audit(running.chain(orphans));
        assert!(self.running.iter().chain(self.waiting.first()).is_sorted(), "sequences run in order of arrival");
    }

    /// Whether a group lacks the pages that the running sequences need to go on.
    fn is_short(&self) -> bool {
        self.cache.groups.iter().enumerate().any(|(index, group)| {
            let running = self.running.iter().map(|&id| &self.sequences[id]);
            let short: usize =
                running.map(|sequence| group.short(&sequence.held.groups[index], &sequence.ready())).sum();
            short > group.pages.available()
        })
    }

    /// Sends the youngest running sequence back to the queue.
    fn preempt_youngest(&mut self) {
        let id = self.running.pop().expect("a sequence alone fits the cache");
        let sequence = &mut self.sequences[id];
        self.cache.release(&std::mem::take(&mut sequence.held));
        sequence.computed = 0;
        sequence.pages_awaited.clear();
        sequence.draft.clear();
        self.waiting.insert(id);
        self.preemptions += 1;
    }

    /// Gives the head of the queue the pages that it claims, if there is room.
    fn admit_oldest(&mut self, plan: &mut StepPlan) -> Option<SequenceId> {
        let id = *self.waiting.first()?;
        let (sequence, groups) = (&mut self.sequences[id], &self.cache.groups);
        let lacks =
            |awaited: &[usize]| groups.iter().zip(awaited).any(|(group, &pages)| group.pages.available() < pages);
        // A long prompt that cannot get in is not looked up again at every step.
        let has_slots = |snapshot| self.cache.states.as_ref().is_none_or(|states| states.admit(snapshot));
        if self.running.len() == self.limits.sequences || !has_slots(None) || lacks(&sequence.pages_awaited) {
            return None;
        }
        let skippable = if sequence.by_token { 0 } else { sequence.next_pick };
        let hit = self.cache.find(sequence.salt, &sequence.tokens[..skippable]);
        let ready = hit.tokens..sequence.ready().end;
        sequence.pages_awaited = groups.iter().zip(&hit.held).map(|(group, held)| group.cost(held, &ready)).collect();
        if !has_slots(hit.snapshot) || lacks(&sequence.pages_awaited) {
            return None;
        }

        sequence.computed = hit.tokens;
        sequence.published = (hit.tokens / PAGE_TOKENS, hit.prefix);
        sequence.held = self.cache.hold(hit, sequence.prompt_tokens);
        self.cache.claim(&mut sequence.held, &ready);
        if !std::mem::replace(&mut sequence.started, true) {
            plan.started.push((id, sequence.computed));
        }
        self.waiting.pop_first();
        self.running.push(id);
        Some(id)
    }

    /// Gives a sequence as much of the budget as it can use.
    fn plan_entry(&mut self, id: SequenceId, budget: &mut Budget, plan: &mut StepPlan) {
        let sequence = &mut self.sequences[id];
        let ready = sequence.ready();
        if ready.is_empty() || sequence.paused {
            return;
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
        if let Some((states, state)) = self.cache.states.as_mut().zip(sequence.held.state.as_mut())
            && self.limits.prefix_cache
        {
            states.plan_saves(state, &(ready.start..end));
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
