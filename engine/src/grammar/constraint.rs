//! One reply's place in its grammar, and the masks that follow from it.

use std::sync::Arc;

use super::cursor::Cursor;
use super::lexers::{Lease, Lexers};

/// Most masks take microseconds, and the last few of a bounded string up to 2 ms with a large vocabulary.
const COSTLY_NANOSECONDS: u64 = 1_000_000;
/// About how many masks the average of their cost covers.
const AVERAGED_MASKS: u64 = 8;

/// A bit for each token, as in [`Mask::allowed`](warpline_kernels::Mask::allowed).
type Allowed = Vec<u32>;

pub(crate) struct Constraint {
    lexers: Arc<Lexers>,
    /// Taken for the first mask, so that a reply that waits holds nothing.
    lease: Option<Box<Lease>>,
    /// The masks that were made and not yet taken.
    made: Option<Result<Vec<Allowed>, String>>,
    mean_nanoseconds: u64,
}

impl Constraint {
    pub fn new(lexers: Arc<Lexers>) -> Self {
        Self { lexers, lease: None, made: None, mean_nanoseconds: 0 }
    }

    /// Takes a token that the latest mask allowed.
    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        self.lease.as_mut().expect("a token follows its mask").advance(token).map_err(gave_up)
    }

    /// Whether nothing can follow.
    pub fn is_complete(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.cursor.is_complete())
    }

    /// Whether its latest masks took longer than a step can hide.
    pub fn is_costly(&self) -> bool {
        self.mean_nanoseconds > COSTLY_NANOSECONDS
    }

    /// Not while masks are costly, nor when the next one was made aside, before there were drafts.
    pub fn takes_drafts(&self) -> bool {
        !self.is_costly() && self.made.is_none()
    }

    /// Makes the masks for the next token and for those after each draft, unless masks are waiting to be taken.
    pub fn make_masks(&mut self, drafts: &[u32]) {
        if self.made.is_none() {
            self.made = Some(self.masks(drafts));
        }
    }

    pub fn take_masks(&mut self) -> Result<Vec<Allowed>, String> {
        self.made.take().expect("masks are made before they are taken")
    }

    /// They end at a draft that cannot be right or that would end the reply, since no pick after that counts.
    fn masks(&mut self, drafts: &[u32]) -> Result<Vec<Allowed>, String> {
        let lexers = &self.lexers;
        let lease = self.lease.get_or_insert_with(|| Box::new(Lease::new(lexers.clone())));
        lease.settle().map_err(gave_up)?;
        let mut masks = vec![allowed(&mut lease.cursor, lexers)?];
        let nanoseconds = lease.cursor.last_mask_nanoseconds();
        self.mean_nanoseconds = (self.mean_nanoseconds * (AVERAGED_MASKS - 1) + nanoseconds) / AVERAGED_MASKS;
        if drafts.is_empty() {
            return Ok(masks);
        }
        let mut ahead = lease.cursor.clone();
        for &draft in drafts {
            let is_allowed = masks[masks.len() - 1][draft as usize / 32] >> (draft % 32) & 1 == 1;
            if !is_allowed
                || lexers.stop_tokens.contains(&draft)
                || ahead.advance(draft).is_err()
                || ahead.is_complete()
            {
                break;
            }
            let Ok(mask) = allowed(&mut ahead, lexers) else {
                // This allows nothing, so the reply fails only if that draft proves right.
                masks.push(vec![0; masks[0].len()]);
                lease.renew_copy().map_err(gave_up)?;
                break;
            };
            masks.push(mask);
        }
        Ok(masks)
    }
}

/// The tokens that may come next, with the stop tokens wherever the grammar may end.
fn allowed(cursor: &mut Cursor, Lexers { stop_tokens, vocabulary, .. }: &Lexers) -> Result<Allowed, String> {
    let mut allowed = cursor.mask().map_err(gave_up)?;
    let end = *vocabulary as u32;
    if allowed.len() != vocabulary + 1 {
        return Err("the grammar was compiled for another model".into());
    }
    if allowed.is_allowed(end) {
        allowed.disallow_token(end);
        stop_tokens.iter().for_each(|&token| allowed.allow_token(token));
    }
    Ok(allowed.as_slice()[..vocabulary.div_ceil(32)].to_vec())
}

fn gave_up(error: String) -> String {
    format!("the grammar cannot be enforced any further: {}", super::brief(&error))
}

#[cfg(test)]
mod tests {
    use llguidance::ParserFactory;
    use llguidance::api::TopLevelGrammar;
    use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

    use super::*;
    use crate::grammar::{Compiled, Grammar};

    #[test]
    fn a_wrong_draft_that_leads_nowhere_or_costs_too_much_does_not_fail_the_reply() {
        let long = "a".repeat(200);
        let words = ["a", "b", "c", &long, ""].map(|word| word.as_bytes().to_vec());
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(5, 4), &words)));
        let mut factory = ParserFactory::new_simple(&tokens).unwrap();
        factory.limits_mut().step_lexer_fuel = 100;
        for pattern in ["ac|bz", "ac|b[ab]{300}"] {
            let grammar = TopLevelGrammar::from_lark(format!("start: /{pattern}/"));
            let start = Cursor::new(factory.create_parser(grammar).unwrap());
            let grammar = Grammar(Arc::new(Compiled { start, lexer_bytes: 0, rules: 1 }));
            let mut constraint = Constraint::new(grammar.lexers(Arc::default(), 4));
            assert_eq!(constraint.masks(&[1, 2]), Ok(vec![vec![0b011], vec![0]]), "{pattern}");
            constraint.advance(0).unwrap();
            assert_eq!(constraint.masks(&[]), Ok(vec![vec![0b100]]), "{pattern}");
        }
    }
}
