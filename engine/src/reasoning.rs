//! Where a reply's reasoning ends and its answer begins, as far as the step loop must know.

use std::sync::Arc;

use crate::text::StopStrings;

/// A step and its drafts add fewer tokens than this.
const LOOKAHEAD_TOKENS: usize = 64;

/// How a model marks the reasoning at the start of a reply, for [`Submission::reasoning`](crate::Submission::reasoning).
///
/// The marks are looked for in the text of all tokens, special or not.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Reasoning {
    /// What starts it, after any whitespace.
    pub opening: String,
    /// What ends it.
    pub closing: String,
    /// Whether the prompt has started it.
    pub is_open: bool,
    /// Whether the model is known to reason, so that whitespace before the opening is no part of an answer.
    pub is_likely: bool,
    /// The end of a header that comes before the answer, or nothing.
    pub header_end: String,
    /// Reasoning that has this many tokens is ended with `closing_tokens`.
    pub budget_tokens: Option<usize>,
    /// Tokens that start with the closing.
    pub closing_tokens: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// So many bytes of the opening have come.
    Before(usize),
    Inside,
    Header,
    /// In the whitespace after the closing.
    Gap,
    Answer,
}

/// One reply's way through its reasoning.
#[derive(Clone)]
pub(crate) struct Course {
    marks: Arc<Reasoning>,
    closing: StopStrings,
    header_end: StopStrings,
    phase: Phase,
    spent_tokens: usize,
    /// How many of the closing tokens have been written.
    forced: usize,
}

impl Course {
    pub fn new(marks: &Reasoning) -> Self {
        Self {
            marks: Arc::new(marks.clone()),
            closing: StopStrings::new(std::slice::from_ref(&marks.closing)),
            header_end: StopStrings::new(std::slice::from_ref(&marks.header_end)),
            phase: if marks.is_open { Phase::Inside } else { Phase::Before(0) },
            spent_tokens: 0,
            forced: 0,
        }
    }

    /// Takes a token, and returns how many of its bytes come before the answer.
    pub fn advance(&mut self, id: u32, bytes: &[u8]) -> usize {
        self.forced += usize::from(self.forced_token() == Some(id));
        self.spent_tokens += usize::from(self.phase == Phase::Inside);
        let mut skipped = 0;
        for (index, &byte) in bytes.iter().enumerate() {
            let (next, is_answer) = self.after(byte);
            self.phase = next;
            if next == Phase::Answer && is_answer {
                break;
            }
            skipped = if is_answer { skipped } else { index + 1 };
        }
        skipped
    }

    /// The next phase, and whether `byte` counts as part of the answer.
    fn after(&mut self, byte: u8) -> (Phase, bool) {
        let (opening, has_header) = (self.marks.opening.as_bytes(), !self.header_end.is_empty());
        match self.phase {
            Phase::Before(0) if byte.is_ascii_whitespace() => (self.phase, !self.marks.is_likely),
            Phase::Before(matched) if opening[matched..] == [byte] => (Phase::Inside, false),
            Phase::Before(matched) if opening.get(matched) == Some(&byte) => (Phase::Before(matched + 1), !has_header),
            Phase::Before(_) if has_header => (Phase::Header, false),
            Phase::Inside if self.closing.scan(&[byte], true).stopped => {
                (if has_header { Phase::Header } else { Phase::Gap }, false)
            }
            Phase::Header if self.header_end.scan(&[byte], true).stopped => (Phase::Answer, false),
            Phase::Inside | Phase::Header => (self.phase, false),
            Phase::Gap if byte.is_ascii_whitespace() => (Phase::Gap, false),
            Phase::Before(_) | Phase::Gap | Phase::Answer => (Phase::Answer, true),
        }
    }

    /// The token that must come next, if the budget is spent.
    pub fn forced_token(&self) -> Option<u32> {
        let is_spent = self.phase == Phase::Inside && self.spent_tokens >= self.marks.budget_tokens?;
        self.marks.closing_tokens.get(self.forced).copied().filter(|_| is_spent || self.forced > 0)
    }

    /// Whether a token of the next steps may be forced. Each step must then know the tokens before it.
    pub fn is_near_budget(&self) -> bool {
        let is_near = |budget| self.spent_tokens + LOOKAHEAD_TOKENS >= budget;
        matches!(self.phase, Phase::Before(_) | Phase::Inside) && self.marks.budget_tokens.is_some_and(is_near)
            || self.forced_token().is_some()
    }
}
