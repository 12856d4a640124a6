//! A place in a grammar.

use std::panic::AssertUnwindSafe;

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;

/// llguidance's parser, with its panics as errors and its costs in sight.
///
/// Its lexer is a cache that grows as masks are made. A clone shares that lexer, and takes turns at it.
#[derive(Clone)]
pub(super) struct Cursor(Box<TokenParser>);

impl Cursor {
    pub fn new(mut parser: TokenParser) -> Self {
        parser.start_without_prompt();
        Self(Box::new(parser))
    }

    pub fn with_own_lexer(&self) -> Self {
        Self(Box::new(self.0.deep_clone()))
    }

    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<SimpleVob, String> {
        catch_unwind(AssertUnwindSafe(|| self.0.compute_mask())).map_err(|error| error.to_string())
    }

    /// Takes a token, and returns the Earley items that the parser keeps for it.
    pub fn advance(&mut self, token: u32) -> Result<usize, String> {
        let before = self.0.parser_stats().all_items;
        let consume = || self.0.consume_token(token).and_then(|_| self.0.check_stop());
        catch_unwind(AssertUnwindSafe(consume)).map_err(|error| error.to_string())?;
        Ok(self.0.parser_stats().all_items - before)
    }

    /// Whether nothing can follow.
    pub fn is_complete(&self) -> bool {
        self.0.stop_reason() != StopReason::NotStopped
    }

    pub fn lexer_bytes(&self) -> Result<usize, String> {
        catch_unwind(AssertUnwindSafe(|| Ok(self.0.parser.lexer_stats().num_bytes))).map_err(|error| error.to_string())
    }

    /// Reckoned from the work done: a clock would also count the time that the thread was not running.
    pub fn last_mask_nanoseconds(&self) -> u64 {
        let work = self.0.last_step_stats();
        8 * work.trie_nodes_walked as u64 + 50 * work.all_items as u64 + 100 * work.lexer_cost
    }
}
