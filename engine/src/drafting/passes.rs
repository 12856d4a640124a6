//! Drafts that the device makes, in passes that are queued right behind a step's picks.
//!
//! The first pass goes on from the picks, and each later one from the pass before. The host does not know yet how many
//! of the step's own drafts were right, so it writes the passes as if all were, and the device cuts them back. While
//! they run, the host records the step and queues the next, which takes the drafts from the device unseen.

use std::sync::Arc;
use std::time::Instant;

use warpline_kernels::{Cut, Limits, Pick, Sampling, Sequence, Token, Work};
use warpline_scheduler::{Entry, Scheduler, SequenceId, StepPlan};

use super::Drafter;
use super::pace::Pace;
use crate::executor::Executor;
use crate::job::Job;
use crate::{Extras, Result};

/// Beyond this many sequences a step is bound by its arithmetic, and drafts only add to that.
const MOST_SEQUENCES: usize = 64;

/// What the first pass must hold, after main steps within `limits`.
pub(crate) fn first_pass_limits(limits: &Limits) -> Limits {
    Limits { picks: limits.sequences.min(MOST_SEQUENCES), ..*limits }
}

/// What differs between an MTP layer and a draft model.
pub(super) trait Follower {
    /// How far ahead of its position the token lies that it reads there.
    const LEAD: usize;
    /// Its run in the first pass, if any. It can draft if that ends with the entry's last pick.
    fn follow(&mut self, run: &Run, tokens_left: usize) -> Option<Sequence>;
    /// Makes the main model's way of choosing its own.
    fn adapt(&self, sampling: &mut Sampling);
}

/// An entry of the main step.
pub(super) struct Run<'a> {
    pub entry: &'a Entry,
    /// The tokens that the host knows. None if the sequence has ended.
    pub history: &'a [u32],
    pub pages: &'a [u32],
    /// Whether it is to have a draft. Its pages then reach that far.
    pub drafts: bool,
}

impl Run<'_> {
    /// The token at `position`, if all of the entry's drafts are right.
    pub fn token(&self, position: usize) -> Option<Token> {
        let picked = || self.entry.each_pick().find(|pick| pick.position == position);
        let known = self.history.get(position).map(|&id| Token::Known(id));
        known.or_else(|| Some(Token::Picked(picked()?.number as u32)))
    }
}

pub(super) struct Passes<F> {
    follower: F,
    pace: Pace,
    limits: Limits,
    /// How many passes are queued, and whose drafts they make.
    queued: (usize, Vec<SequenceId>),
    /// The most drafts that a sequence has in the step in flight.
    verifying: usize,
}

impl<F: Follower> Passes<F> {
    pub fn new(follower: F, extras: &Extras, limits: &Limits) -> Self {
        let pace = Pace::new(extras.longest_draft(), extras.fixed_drafts);
        Self { follower, pace, limits: *limits, queued: Default::default(), verifying: 0 }
    }

    /// The number by which a [`Token::Picked`] names a pick of a pass.
    fn place(&self, pass: usize, pick: usize) -> usize {
        (1 + pass) * self.limits.picks + pick
    }

    fn length(&mut self, plan: &StepPlan, running: usize) -> usize {
        let room = if running > MOST_SEQUENCES { 0 } else { (self.limits.picks / running.max(1)).saturating_sub(1) };
        let only_decodes = plan.entries.iter().all(|entry| entry.positions.len() == 1 + entry.drafts);
        self.pace.next(Instant::now(), only_decodes.then_some(plan.entries.len()), room)
    }

    /// For the token at `position`, by the request's own settings.
    fn pick(&self, job: &Job, position: usize) -> Pick {
        let mut sampling = Sampling { logprobs: None, ..Sampling::clone(&job.pick(position, &[]).sampling) };
        self.follower.adapt(&mut sampling);
        Pick { sampling: Arc::new(sampling), target: None }
    }
}

impl<F: Follower> Drafter for Passes<F> {
    fn has_drafts(&mut self, _: &mut Scheduler<Job>) -> bool {
        !self.queued.1.is_empty()
    }

    fn propose(&mut self, scheduler: &mut Scheduler<Job>) {
        let ((passes, drafted), mut picks) = (&self.queued, Vec::new());
        scheduler.each_decoding(|id, job, _| {
            picks.extend(
                drafted.iter().position(|&own| own == id).filter(|_| job.takes_drafts()).map(|pick| (id, pick)),
            );
        });
        for (id, pick) in picks {
            scheduler.propose(id, (0..*passes).map(|pass| self.place(pass, pick) as u32).collect());
        }
    }

    fn token(&self, draft: u32) -> Token {
        Token::Picked(draft)
    }

    fn reveal(&mut self, scheduler: &mut Scheduler<Job>, executor: &mut dyn Executor) -> Result<()> {
        let (passes, drafted) = std::mem::take(&mut self.queued);
        let results = if passes > 0 { executor.collect_drafts()? } else { Vec::new() };
        for (pick, id) in drafted.into_iter().enumerate() {
            for (draft, picked) in scheduler.draft_mut(id).iter_mut().zip(&results) {
                *draft = picked[pick].token.unwrap_or(0);
            }
        }
        Ok(())
    }

    fn follow(
        &mut self,
        (plan, work): (&StepPlan, &Work),
        scheduler: &mut Scheduler<Job>,
        executor: &mut dyn Executor,
    ) -> Result<()> {
        self.verifying = plan.entries.iter().map(|entry| entry.drafts).max().unwrap_or(0);
        let length = self.length(plan, scheduler.running());
        let (mut passes, mut drafted) = (vec![Work::default(); length.max(1)], Vec::new());
        let mut tokens_left = self.limits.tokens;
        for (entry, main) in plan.entries.iter().zip(&work.batch.sequences) {
            let (is_live, end) = (scheduler.job_mut(entry.id).map(|job| job.takes_drafts()), entry.positions.end);
            let wants = is_live == Some(true) && length > 0 && end + length <= self.limits.context_tokens;
            let reserved = wants.then(|| scheduler.reserve(entry.id, end + length)).flatten();
            let reserved: Option<Vec<_>> = reserved.map(|pages| pages.iter().map(|page| page.0).collect());
            let inputs = is_live.map(|_| scheduler.inputs(entry));
            let run = Run {
                entry,
                history: inputs.as_ref().map_or(&[], |(inputs, _)| inputs.history),
                pages: reserved.as_ref().unwrap_or(&main.pages),
                drafts: reserved.is_some(),
            };
            let Some(mut first) = self.follower.follow(&run, tokens_left) else { continue };
            tokens_left -= first.tokens.len();
            if let Some((inputs, job)) = inputs.as_ref().filter(|_| run.drafts && first.end() + F::LEAD == end + 1) {
                let cut = Cut::new(entry.picks.end - 1 - entry.drafts, inputs.drafts.to_vec());
                first.picks.push(self.pick(job, end + 1));
                for (pass, work) in passes.iter_mut().enumerate().skip(1) {
                    let tokens = vec![Token::Picked(self.place(pass - 1, drafted.len()) as u32)];
                    let (start, pages, picks) = (first.end() - 1 + pass, first.pages.clone(), first.picks.clone());
                    work.batch.sequences.push(Sequence { start, tokens, pages, picks });
                }
                passes.iter_mut().for_each(|work| work.drafting.cuts.push(cut.clone()));
                drafted.push(entry.id);
            }
            passes[0].batch.sequences.push(first);
        }

        passes.retain(|work| !work.batch.sequences.is_empty());
        for (pass, work) in passes.iter_mut().enumerate() {
            (work.drafting.first_pick, work.drafting.lead) = (self.place(pass, 0), F::LEAD);
        }
        self.queued = (passes.len(), drafted);
        if passes.is_empty() { Ok(()) } else { executor.draft(passes) }
    }

    fn record(&mut self, _: &mut Job, drafts_right: usize) {
        self.pace.record(drafts_right > 0, drafts_right < self.verifying);
    }
}
