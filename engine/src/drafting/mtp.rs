//! Drafts by the model's own MTP layer.
//!
//! The layer reads the model's state at each position with the token after it. Those states last only until the next
//! step, so it follows every step, prompts too, whether it drafts or not. The last position of a page that the prefix
//! cache supplies was read with another sequence's next token, which can only cost a draft.

use warpline_kernels::{Sampling, Sequence, Token};

use super::passes::{Follower, Run};

pub(super) struct Mtp;

impl Follower for Mtp {
    const LEAD: usize = 1;

    fn follow(&mut self, run: &Run, _tokens_left: usize) -> Option<Sequence> {
        let positions = run.entry.positions.clone();
        let tokens = positions.clone().map(|position| run.token(position + 1).unwrap_or(Token::Known(0))).collect();
        Some(Sequence { start: positions.start, tokens, pages: run.pages.to_vec(), picks: Vec::new() })
    }

    fn adapt(&self, sampling: &mut Sampling) {
        sampling.prompt_tokens -= 1;
    }
}
