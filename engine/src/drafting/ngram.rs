//! Drafts from the context: where the latest tokens repeat earlier ones, guess that what followed then follows now.

use warpline_scheduler::{Scheduler, SequenceId};

use super::Drafter;
use crate::job::Job;

/// The most tokens in a step with drafts. Up to about here a step costs little more than reading the weights.
const MAX_STEP_TOKENS: usize = 64;
/// Above this many sequences, drafts cost the others more than they can gain.
const MAX_SEQUENCES: usize = 16;

/// Its drafts come from the host, so a step with them can overlap neither the step before it nor the one after. The
/// loop falls behind the device only when the tokens that it already has promise a draft.
pub(super) struct Ngram {
    pub longest: usize,
}

impl Drafter for Ngram {
    fn has_drafts(&mut self, scheduler: &mut Scheduler<Job>) -> bool {
        !self.drafts(scheduler).is_empty()
    }

    fn propose(&mut self, scheduler: &mut Scheduler<Job>) {
        self.drafts(scheduler).into_iter().for_each(|(id, draft)| scheduler.propose(id, draft));
    }

    fn record(&mut self, job: &mut Job, drafts_right: usize) {
        job.repeats.record(drafts_right);
    }
}

impl Ngram {
    /// The running sequences' drafts, if together they could at least double the step's tokens.
    fn drafts(&self, scheduler: &mut Scheduler<Job>) -> Vec<(SequenceId, Vec<u32>)> {
        let (running, mut drafts) = (scheduler.running(), Vec::new());
        let limit = self.limit(running);
        if limit > 0 {
            scheduler.each_decoding(|id, job, tokens| {
                let draft = job.takes_drafts().then(|| job.repeats.draft(tokens, limit));
                drafts.extend(draft.filter(|draft| !draft.is_empty()).map(|draft| (id, draft)));
            });
        }
        if drafts.iter().map(|(_, draft)| draft.len()).sum::<usize>() < running {
            drafts.clear();
        }
        drafts
    }

    /// The most tokens that each of `sequences` running together may draft.
    fn limit(&self, sequences: usize) -> usize {
        match sequences {
            1..=MAX_SEQUENCES => self.longest.min(MAX_STEP_TOKENS / sequences - 1),
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_batches_draft_less_and_then_not_at_all() {
        assert_eq!([1, 8, 16, 17].map(|sequences| Ngram { longest: 7 }.limit(sequences)), [7, 7, 3, 0]);
    }
}
