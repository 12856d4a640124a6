//! Drafts by a smaller model.
//!
//! It reads a sequence only when that is to have a draft, and then catches up on all that it has missed. So it costs
//! nothing while drafts do not pay.

use warpline_kernels::{Limits, PAGE_TOKENS, Sampling, Sequence, Token};

use super::passes::{Follower, Run};

pub(super) struct DraftModel {
    /// It may have fewer rows of padding than the main model.
    vocabulary: usize,
    is_narrower: bool,
    /// For each page, how many of its positions this model has read.
    read: Vec<u8>,
}

impl DraftModel {
    pub fn new(vocabulary: usize, main: &Limits, pages: usize) -> Self {
        Self { vocabulary, is_narrower: vocabulary < main.vocabulary, read: vec![0; pages] }
    }

    /// Forgets a page that the main model starts anew, and what was read after a draft that proved wrong.
    fn forget(&mut self, Run { entry, pages, .. }: &Run) {
        for position in entry.positions.clone().filter(|position| position.is_multiple_of(PAGE_TOKENS)) {
            self.read[pages[position / PAGE_TOKENS] as usize] = 0;
        }
        let first = &mut self.read[pages[entry.positions.start / PAGE_TOKENS] as usize];
        *first = (*first).min((entry.positions.start % PAGE_TOKENS + 1) as u8);
    }
}

impl Follower for DraftModel {
    const LEAD: usize = 0;

    fn follow(&mut self, run: &Run, tokens_left: usize) -> Option<Sequence> {
        self.forget(run);
        if !run.drafts {
            return None;
        }
        let counts = run.pages.iter().map(|&page| usize::from(self.read[page as usize]));
        let whole = counts.clone().take_while(|&count| count == PAGE_TOKENS).count();
        let start = (whole * PAGE_TOKENS + counts.skip(whole).take(1).sum::<usize>()).min(run.history.len());
        let wanted = run.entry.positions.end + 1;
        let end = if wanted - start <= tokens_left { wanted } else { (start + tokens_left).min(run.history.len()) };
        (start..end).for_each(|position| {
            self.read[run.pages[position / PAGE_TOKENS] as usize] = (position % PAGE_TOKENS + 1) as u8
        });

        let token = |position| match run.token(position).expect("the sequence is live") {
            Token::Known(id) => Token::Known(id.min(self.vocabulary as u32 - 1)),
            picked => picked,
        };
        (start < end).then(|| Sequence {
            start,
            tokens: (start..end).map(token).collect(),
            pages: run.pages.to_vec(),
            picks: Vec::new(),
        })
    }

    /// Penalties count the tokens so far, which may lie beyond a narrower vocabulary.
    fn adapt(&self, sampling: &mut Sampling) {
        if self.is_narrower {
            sampling.bias.retain(|&(token, _)| (token as usize) < self.vocabulary);
            (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty) = (1.0, 0.0, 0.0);
        }
    }
}
