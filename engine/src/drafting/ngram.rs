//! Drafts from the context: where the latest tokens repeat earlier ones, guess that what followed then follows now.

use std::collections::HashMap;

use warpline_scheduler::{Scheduler, SequenceId};

use super::Drafter;
use crate::job::Job;

/// The most tokens in a step with drafts. Up to about here a step costs little more than reading the weights.
const MAX_STEP_TOKENS: usize = 64;
/// Above this many sequences, drafts cost the others more than they can gain.
const MAX_SEQUENCES: usize = 16;
/// The shortest repeat that is worth a draft.
const MIN_MATCH: usize = 3;
/// Repeats are measured up to this length, and no run of misses makes the drafter ask for more.
const MAX_MATCH: usize = 24;
/// How much longer a repeat must be after each draft that missed at once.
const BACK_OFF: usize = 2;
/// How many earlier occurrences are compared, latest first.
const CANDIDATES: usize = 16;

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

/// An index of one sequence's tokens, which is empty until a draft is asked for.
pub(crate) struct Repeats {
    /// For each run of tokens, the latest position that it comes just before.
    latest: HashMap<[u32; MIN_MATCH], u32>,
    /// For each position, the previous one that comes after the same run.
    previous: Vec<Option<u32>>,
    /// The shortest repeat that gets a draft.
    required_match: usize,
}

impl Repeats {
    pub fn new() -> Self {
        Self { latest: HashMap::new(), previous: Vec::new(), required_match: MIN_MATCH }
    }

    /// At most `limit` tokens that may follow `tokens`, which only ever grow. A short repeat gets a short draft.
    fn draft(&mut self, tokens: &[u32], limit: usize) -> Vec<u32> {
        self.index(tokens);
        let previous = |&position: &usize| self.previous[position].map(|earlier| earlier as usize);
        let earlier = std::iter::successors(previous(&tokens.len()), previous);
        let match_before = |position: usize| {
            let pairs = tokens[..position].iter().rev().zip(tokens.iter().rev());
            pairs.take(MAX_MATCH).take_while(|(then, now)| then == now).count()
        };
        match earlier.take(CANDIDATES).map(|position| (match_before(position), position)).max() {
            // A repeat that runs into the present is a loop, and goes round again.
            Some((length, position)) if length >= self.required_match => {
                tokens[position..].iter().copied().cycle().take(limit.min(length + 1)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Learns from each pick of a drafted step that counted. A draft is a miss until its first token proves right.
    fn record(&mut self, drafts_right: usize) {
        self.required_match = match drafts_right {
            0 => MAX_MATCH.min(self.required_match + BACK_OFF),
            _ => MIN_MATCH.max(self.required_match - BACK_OFF),
        };
    }

    fn index(&mut self, tokens: &[u32]) {
        for position in self.previous.len()..=tokens.len() {
            let run = tokens[..position].last_chunk();
            self.previous.push(run.and_then(|&run| self.latest.insert(run, position as u32)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(tokens: &[u32]) -> Vec<u32> {
        Repeats::new().draft(tokens, 7)
    }

    #[test]
    fn drafts_what_followed_the_longest_repeat() {
        assert_eq!(draft(&[9, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 0, 9, 1, 2, 3]), [4, 5, 6, 7, 8]);
        assert_eq!(draft(&[1, 2, 1, 2, 1]), [2, 1, 2, 1]);
        assert!(draft(&[1, 2, 3, 4, 2, 3]).is_empty());
    }

    #[test]
    fn backs_off_after_a_miss_and_recovers_after_a_hit() {
        let tokens = [1, 2, 3, 4, 1, 2, 3];
        let mut drafter = Repeats::new();
        drafter.record(0);
        assert!(drafter.draft(&tokens, 2).is_empty());
        (0..3).for_each(|right| drafter.record(right));
        assert_eq!(drafter.draft(&tokens, 2), [4, 1]);
    }

    #[test]
    fn large_batches_draft_less_and_then_not_at_all() {
        assert_eq!([1, 8, 16, 17].map(|sequences| Ngram { longest: 7 }.limit(sequences)), [7, 7, 3, 0]);
    }
}
