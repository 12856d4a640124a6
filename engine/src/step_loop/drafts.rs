//! When a step verifies drafts.

use warpline_scheduler::SequenceId;

use super::StepLoop;
use crate::Result;
use crate::grammar::Constraint;
use crate::ngram::draft_limit;

impl StepLoop {
    /// A step with drafts can overlap neither the step before it nor the one after, so the loop falls behind the
    /// device only when the tokens that it already has promise a draft.
    pub(super) fn propose_drafts(&mut self) -> Result<()> {
        let mut drafts = self.drafts();
        if !drafts.is_empty() && self.scheduler.steps_in_flight() > 0 {
            self.collect_until(0)?;
            drafts = self.drafts();
        }
        drafts.into_iter().for_each(|(id, draft)| self.scheduler.propose(id, draft));
        Ok(())
    }

    /// The running sequences' drafts, if together they could at least double the step's tokens.
    fn drafts(&mut self) -> Vec<(SequenceId, Vec<u32>)> {
        let running = self.scheduler.running();
        let limit = draft_limit(running);
        let mut drafts = Vec::new();
        if limit > 0 {
            self.scheduler.each_decoding(|id, job, tokens| {
                // Each drafted token needs a mask of its own.
                let is_costly = job.constraint.as_ref().is_some_and(Constraint::is_costly) || job.is_near_budget();
                let draft = job.drafter.as_mut().filter(|_| !is_costly).map(|drafter| drafter.draft(tokens, limit));
                drafts.extend(draft.filter(|draft| !draft.is_empty()).map(|draft| (id, draft)));
            });
        }
        if drafts.iter().map(|(_, draft)| draft.len()).sum::<usize>() < running {
            drafts.clear();
        }
        drafts
    }
}
