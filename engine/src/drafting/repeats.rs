//! Where a sequence's latest tokens repeat earlier ones, and what followed then.

use std::collections::HashMap;

/// The shortest repeat that is worth a draft.
const MIN_MATCH: usize = 3;
/// Repeats are measured up to this length, and no run of misses makes the drafter ask for more.
const MAX_MATCH: usize = 24;
/// How much longer a repeat must be after each draft that missed at once.
const BACK_OFF: usize = 2;
/// How many earlier occurrences are compared, latest first.
const CANDIDATES: usize = 16;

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
    pub fn draft(&mut self, tokens: &[u32], limit: usize) -> Vec<u32> {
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
    pub fn record(&mut self, drafts_right: usize) {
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
}
