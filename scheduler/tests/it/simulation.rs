//! A step loop and a device, with a toy model whose next token depends on every token before it.

use std::collections::{HashMap, HashSet, VecDeque};

use warpline_scheduler::{
    Limits, PAGE_TOKENS, PageId, Prompt, Scheduler, SequenceId, StepPlan, Terms, Verdict, Window,
};

/// Stands for the keys and values of a position: a digest of all tokens up to it.
fn digest(before: u64, token: u32) -> u64 {
    (before ^ u64::from(token + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)
}

fn next_token(digest: u64) -> u32 {
    (digest % 5) as u32
}

pub fn terms(priority: i64, siblings_before: usize, salt: u128) -> Terms {
    let mut terms = Terms::default();
    (terms.priority, terms.siblings_before, terms.salt) = (priority, siblings_before, salt);
    terms
}

pub struct Request {
    priority: i64,
    /// More than its length if it was preempted and lost something.
    pub tokens_run: usize,
    pub id: SequenceId,
    pub prompt: Prompt,
    /// The prompt and the longest reply, as the model gives them without a scheduler.
    pub truth: Vec<u32>,
    digests: Vec<u64>,
    /// The length at which it meets a stop token.
    pub stop_at: Option<usize>,
    /// The position that the next pick must be about.
    pub next_position: usize,
    pub cached_tokens: Option<usize>,
    pub paused: bool,
    /// It may then have got in without running.
    was_paused: bool,
    pub ended: bool,
}

struct Step {
    /// For each pick, the digest that it was made from.
    picks: Vec<u64>,
    /// Each page that it touches, with its group.
    pages: Vec<(SequenceId, (usize, PageId))>,
}

pub struct Simulation {
    pub scheduler: Scheduler<usize>,
    pub requests: Vec<Request>,
    pub tokens_run: usize,
    pub drafts_accepted: usize,
    pub ended_in_flight: usize,
    limits: Limits,
    /// How far back each group sees.
    windows: Vec<usize>,
    memory: HashMap<((usize, PageId), usize), u64>,
    /// With the tokens in its log.
    states: HashMap<PageId, (u64, Vec<u32>)>,
    in_flight: VecDeque<Step>,
}

impl Simulation {
    pub fn new(limits: Limits) -> Self {
        Self::with_groups(limits, &[], 0)
    }

    pub fn with_groups(limits: Limits, windows: &[Window], state_slots: usize) -> Self {
        Self {
            scheduler: Scheduler::with_groups(limits, windows, state_slots),
            states: HashMap::new(),
            windows: [usize::MAX].into_iter().chain(windows.iter().map(|window| window.tokens)).collect(),
            requests: Vec::new(),
            tokens_run: 0,
            drafts_accepted: 0,
            ended_in_flight: 0,
            limits,
            memory: HashMap::new(),
            in_flight: VecDeque::new(),
        }
    }

    /// Returns the request's index.
    pub fn add(&mut self, prompt: Prompt) -> usize {
        self.add_on(Terms::default(), prompt)
    }

    pub fn add_on(&mut self, terms: Terms, prompt: Prompt) -> usize {
        let (mut truth, mut digests) = (prompt.tokens.clone(), Vec::new());
        for position in 0..prompt.tokens.len() + prompt.max_tokens {
            let before = digests.last().copied().unwrap_or(0);
            if position == truth.len() {
                truth.push(next_token(before));
            }
            digests.push(digest(before, truth[position]));
        }
        let next_position = if prompt.scored { 1 } else { prompt.tokens.len() };
        let id = self.scheduler.add_on(terms, prompt.clone(), self.requests.len());
        let request = Request {
            priority: terms.priority,
            tokens_run: 0,
            id,
            prompt,
            truth,
            digests,
            stop_at: None,
            next_position,
            cached_tokens: None,
            paused: false,
            was_paused: false,
            ended: false,
        };
        self.requests.push(request);
        self.requests.len() - 1
    }

    pub fn cancel(&mut self, index: usize) {
        let was_live = !std::mem::replace(&mut self.requests[index].ended, true);
        assert_eq!(self.scheduler.cancel(self.requests[index].id), was_live.then_some(index));
        self.scheduler.audit();
    }

    pub fn set_paused(&mut self, index: usize, paused: bool) {
        let request = &mut self.requests[index];
        if !request.ended {
            request.paused = paused;
            request.was_paused |= paused;
            self.scheduler.set_paused(request.id, paused);
        }
    }

    /// Queues a step if one can be planned, then collects all but that one.
    pub fn step(&mut self) -> Option<StepPlan> {
        let plan = self.scheduler.schedule();
        if let Some(plan) = &plan {
            self.execute(plan);
        }
        self.scheduler.audit();
        self.collect_until(usize::from(plan.is_some()));
        plan
    }

    /// Steps until every request has ended, and checks that nothing is left.
    pub fn finish(&mut self) {
        (0..self.requests.len()).for_each(|index| self.set_paused(index, false));
        let mut stalls = 0;
        while !self.scheduler.is_idle() {
            stalls = if self.step().is_some() { 0 } else { stalls + 1 };
            assert!(stalls < 2, "with nothing in flight, somebody runs");
            assert!(self.tokens_run < 1_000_000, "every request ends");
        }
        assert!(self.requests.iter().all(|request| request.ended));
        assert_eq!(self.scheduler.pages_in_use(), 0);
    }

    pub fn collect_until(&mut self, in_flight: usize) {
        while self.in_flight.len() > in_flight {
            let step = self.in_flight.pop_front().unwrap();
            let ended = self.scheduler.complete(|&mut index, pick| {
                let request = &mut self.requests[index];
                assert!(!request.ended);
                assert_eq!(pick.position, request.next_position, "each position is picked once, in order");
                assert_eq!(step.picks[pick.number], request.digests[pick.position - 1], "a pick saw the right tokens");
                request.next_position += 1;
                self.drafts_accepted += usize::from(pick.drafts_before.is_some_and(|drafts| drafts > 0));
                if request.stop_at == Some(request.next_position) {
                    return Verdict::Finish;
                }
                Verdict::Continue(next_token(step.picks[pick.number]))
            });
            for index in ended {
                let request = &mut self.requests[index];
                assert_eq!(request.next_position, request.stop_at.unwrap_or(request.truth.len()));
                request.ended = true;
                let mut touched = self.in_flight.iter().flat_map(|step| &step.pages);
                self.ended_in_flight += usize::from(touched.any(|&(id, _)| id == request.id));
            }
            self.scheduler.audit();
        }
    }

    fn execute(&mut self, plan: &StepPlan) {
        let tokens: usize = plan.entries.iter().map(|entry| entry.positions.len()).sum();
        assert!(tokens <= self.limits.step_tokens && plan.entries.len() <= self.limits.sequences);
        self.tokens_run += tokens;
        for &(id, cached_tokens) in &plan.started {
            let request = &mut self.requests[*self.scheduler.job_mut(id).unwrap()];
            assert_eq!(request.cached_tokens.replace(cached_tokens), None, "a request starts once");
        }
        let unstarted = self
            .requests
            .iter()
            .filter(|request| request.cached_tokens.is_none() && !request.ended && !request.was_paused);
        let best_waiting = unstarted.map(|request| request.priority).min().unwrap_or(i64::MAX);
        for &(id, _) in &plan.started {
            let priority = self.requests[*self.scheduler.job_mut(id).unwrap()].priority;
            assert!(priority <= best_waiting, "nobody starts while a better priority waits");
        }
        let ids: HashSet<_> = plan.entries.iter().map(|entry| entry.id).collect();
        assert_eq!(ids.len(), plan.entries.len(), "a sequence has one entry");

        let mut step = Step { picks: Vec::new(), pages: Vec::new() };
        let (mut lone_writes, mut slots_read, mut slots_written) = (Vec::new(), HashSet::new(), HashSet::new());
        for entry in &plan.entries {
            let (inputs, &index) = self.scheduler.inputs(entry);
            self.requests[index].tokens_run += entry.positions.len();
            let request = &self.requests[index];
            let picked = entry.picked.map(|pick| next_token(self.in_flight.back().unwrap().picks[pick]));
            let run: Vec<u32> = inputs.known.iter().chain(&picked).chain(inputs.drafts).copied().collect();
            assert!(!request.paused);
            assert_eq!(run.len(), entry.positions.len());
            assert!(entry.positions.end < request.truth.len(), "no step runs past the length limit");
            assert!(run.len() == 1 || !request.prompt.by_token);
            assert!(entry.drafts == 0 || entry.picks.len() == run.len());
            assert_eq!(entry.picks.start, step.picks.len());

            if let Some(used) = self.scheduler.state_use(entry) {
                let (kept, log) = used.from.map_or_else(Default::default, |slot| self.states[&slot].clone());
                let (redone, settled) = (&log[..used.redone], run.len() - used.logged);
                let after = |count: usize| redone.iter().chain(&run[..count]).copied().fold(kept, digest);
                let before = entry.positions.start.checked_sub(1).map_or(0, |last| request.digests[last]);
                assert_eq!(after(0), before, "a state is the prefix's");
                assert!(used.redone + used.logged == 0 || run.len() == 1 + entry.drafts, "a long run has no log");
                assert!(settled > 0 || used.from == Some(used.to), "a state that is not written is in its place");
                slots_read.extend(used.from.filter(|&slot| slot != used.to));
                assert!(used.saves.len() <= 3 && used.saves.is_sorted_by_key(|save| save.0));
                for &(position, slot) in used.saves {
                    assert!(entry.positions.contains(&(position - 1)), "a snapshot is within its run");
                    assert!(slots_written.insert(slot), "a slot has one writer");
                    self.states.insert(slot, (after(position - entry.positions.start), Vec::new()));
                }
                assert!(slots_written.insert(used.to), "a slot has one writer");
                let own = if settled == 0 {
                    (kept, [redone, &run].concat())
                } else {
                    (after(settled), run[settled..].to_vec())
                };
                self.states.insert(used.to, own);
                assert!(slots_read.is_disjoint(&slots_written), "a step reads no snapshot that it writes");
            }
            let groups = [inputs.pages].into_iter().chain(self.scheduler.window_pages(entry));
            for (group, pages) in groups.enumerate() {
                let first_seen = (entry.positions.start + 1).saturating_sub(self.windows[group]);
                let slot = |position: usize| {
                    ((group, pages[position / PAGE_TOKENS - first_seen / PAGE_TOKENS]), position % PAGE_TOKENS)
                };
                for position in first_seen..entry.positions.start {
                    assert_eq!(
                        self.memory[&slot(position)],
                        request.digests[position],
                        "a page holds the sequence's own prefix"
                    );
                    assert!(
                        !lone_writes.contains(&slot(position)),
                        "a step of lone tokens does not read its own writes"
                    );
                }
                let mut state = entry.positions.start.checked_sub(1).map_or(0, |last| request.digests[last]);
                for (position, &token) in entry.positions.clone().zip(&run) {
                    let mut touched = self.in_flight.iter().chain(Some(&step)).flat_map(|step| &step.pages);
                    assert!(
                        !touched.any(|&(id, page)| page == slot(position).0 && id != entry.id),
                        "a page has one writer"
                    );
                    state = digest(state, token);
                    self.memory.insert(slot(position), state);
                    lone_writes.extend((tokens == plan.entries.len()).then(|| slot(position)));
                    step.picks
                        .extend((group == 0 && position + entry.picks.len() >= entry.positions.end).then_some(state));
                }
                assert_eq!(pages.iter().collect::<HashSet<_>>().len(), pages.len(), "a run's pages differ");
                step.pages.extend(pages.iter().map(|&page| (entry.id, (group, page))));
            }
        }
        assert!(step.picks.len() <= self.limits.step_picks);
        self.in_flight.push_back(step);
    }
}
