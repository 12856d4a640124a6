//! One sequence's progress.

use std::ops::Range;

use crate::cache::{Cache, Holding};
use crate::pages::Prefix;
use crate::waiting::Rank;
use crate::{Entry, Pick, Verdict};

/// The start of a sequence.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// At least one.
    pub tokens: Vec<u32>,
    /// The most tokens to choose after it.
    pub max_tokens: usize,
    /// Make a pick for each of its tokens after the first. The prefix cache cannot supply those.
    pub scored: bool,
    /// Run one token a step, and none from the prefix cache.
    pub by_token: bool,
}

impl Prompt {
    /// Whether there is a token to choose or to score.
    pub fn has_work(&self) -> bool {
        self.max_tokens > 0 || (self.scored && self.tokens.len() > 1)
    }
}

pub(crate) struct Sequence<T> {
    pub job: T,
    pub salt: u128,
    pub rank: Rank,
    /// The prompt, and what completed steps chose.
    pub tokens: Vec<u32>,
    pub prompt_tokens: usize,
    /// Guesses at the tokens after those.
    pub draft: Vec<u32>,
    /// The positions that will ever run: all but that of the last token allowed, which is only chosen.
    pub max_positions: usize,
    /// The positions that the pages hold once the steps in flight are done.
    pub computed: usize,
    /// The first position whose logits no step has been asked for.
    pub next_pick: usize,
    /// The number of its last pick in the latest step that it was in.
    pub last_pick: usize,
    pub steps_in_flight: u8,
    /// Whether the step being planned still holds back a token and a pick for it.
    pub is_due: bool,
    pub by_token: bool,
    pub started: bool,
    pub paused: bool,
    /// Nothing while it waits.
    pub held: Holding,
    /// How many of its pages the prefix cache has been told of, and the prefix that they hold.
    pub published: (usize, Prefix),
    /// The available pages that it needed in each group when it last failed to get in.
    pub pages_awaited: Vec<usize>,
}

impl<T> Sequence<T> {
    pub fn new(prompt: Prompt, salt: u128, rank: Rank, job: T) -> Self {
        Self {
            job,
            salt,
            rank,
            draft: Vec::new(),
            max_positions: prompt.tokens.len() + prompt.max_tokens - 1,
            computed: 0,
            next_pick: if prompt.scored { 0 } else { prompt.tokens.len() - 1 },
            last_pick: 0,
            steps_in_flight: 0,
            is_due: false,
            by_token: prompt.by_token,
            started: false,
            paused: false,
            held: Holding::default(),
            prompt_tokens: prompt.tokens.len(),
            published: (0, Prefix::Empty(salt)),
            pages_awaited: Vec::new(),
            tokens: prompt.tokens,
        }
    }

    /// The positions that can run now, drafts aside. The last may be that of a token still being picked.
    pub fn ready(&self) -> Range<usize> {
        self.computed..self.tokens.len().max(self.computed + 1).min(self.max_positions)
    }

    /// The tokens that the prefix cache may supply.
    pub fn skippable(&self) -> &[u32] {
        &self.tokens[..if self.by_token { 0 } else { self.next_pick }]
    }

    /// Whether nothing is left to run but its latest token.
    pub fn is_decoding(&self) -> bool {
        self.computed + 1 >= self.tokens.len()
    }

    /// Whether the steps in flight leave it only a token to run, with room for a draft after it.
    pub fn may_have_drafts(&self) -> bool {
        self.computed >= self.tokens.len() && self.tokens.len() + 1 < self.max_positions && !self.by_token
    }

    /// Takes the results of its entry in a completed step, and says whether it goes on.
    pub fn record(&mut self, entry: &Entry, mut judge: impl FnMut(&mut T, Pick) -> Verdict) -> bool {
        self.steps_in_flight -= 1;
        let mut drafts = self.draft.drain(..);
        for pick @ Pick { position, .. } in entry.each_pick() {
            let Verdict::Continue(token) = judge(&mut self.job, pick) else { return false };
            if position == self.max_positions {
                return false;
            }
            if position == self.tokens.len() {
                self.tokens.push(token);
            }
            if drafts.next().is_some_and(|draft| draft != token) {
                (self.computed, self.next_pick) = (position, position);
                break;
            }
        }
        if let Some(state) = self.held.state.as_mut().filter(|_| entry.drafts > 0) {
            state.accept(self.computed - (entry.positions.end - entry.drafts));
        }
        true
    }

    /// Tells the prefix cache of each page that is full of known tokens.
    pub fn publish(&mut self, cache: &mut Cache) {
        let (count, prefix) = &mut self.published;
        let full = self.tokens[..self.computed.min(self.tokens.len())].as_chunks().0;
        while let Some(&tokens) = full.get(*count) {
            *prefix = cache.publish(&mut self.held, *count, (*prefix, tokens));
            *count += 1;
        }
    }
}
