//! The memory that the replies of one submission spend on their grammar.
//!
//! A reply with a lexer of its own never waits for another's mask. But a large grammar's lexer has megabytes, and any
//! lexer grows, so once the copies have used up their allowance the other replies share one.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::Grammar;
use super::cursor::Cursor;

/// Replies start with copies up to half of this, and give them up when they have grown past it.
const COPIES_BYTES: usize = 48 << 20;
/// For the shared lexer, and what the parsers keep of an ambiguous grammar. Beyond it a reply fails.
const SHARED_BYTES: usize = 96 << 20;
const ITEM_BYTES: usize = 16;
/// What plain JSON needs. That much grows only in step with the KV cache.
const FREE_ITEMS_A_TOKEN: usize = 32;

pub(crate) struct Lexers {
    grammar: Grammar,
    pub(super) stop_tokens: Arc<[u32]>,
    pub(super) vocabulary: usize,
    /// At the grammar's start.
    shared: OnceLock<Cursor>,
    copies_bytes: AtomicUsize,
    items_bytes: AtomicUsize,
}

impl Lexers {
    pub(super) fn new(grammar: Grammar, stop_tokens: Arc<[u32]>, vocabulary: usize) -> Self {
        let (copies_bytes, items_bytes) = Default::default();
        Self { grammar, stop_tokens, vocabulary, shared: OnceLock::new(), copies_bytes, items_bytes }
    }

    fn share(&self) -> Cursor {
        self.shared.get_or_init(|| self.grammar.0.start.with_own_lexer()).clone()
    }
}

/// One reply's cursor, and its part of the memory.
pub(super) struct Lease {
    pub cursor: Cursor,
    lexers: Arc<Lexers>,
    /// While the lexer is its own: that lexer's size, and the reply so far.
    copy: Option<(usize, Vec<u32>)>,
    items_bytes: usize,
}

impl Lease {
    pub fn new(lexers: Arc<Lexers>) -> Self {
        let (start, bytes) = (&lexers.grammar.0.start, lexers.grammar.0.lexer_bytes);
        let add = |total: usize| Some(total + bytes).filter(|&total| total <= COPIES_BYTES / 2);
        let has_room = lexers.copies_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        let cursor = if has_room { start.with_own_lexer() } else { lexers.share() };
        Self { cursor, lexers, copy: has_room.then(|| (bytes, Vec::new())), items_bytes: 0 }
    }

    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        let bytes = self.cursor.advance(token)?.saturating_sub(FREE_ITEMS_A_TOKEN) * ITEM_BYTES;
        self.items_bytes += bytes;
        self.lexers.items_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.copy.iter_mut().for_each(|(_, tokens)| tokens.push(token));
        Ok(())
    }

    /// Accounts for what the lexer has grown by, before the next mask makes it grow again.
    pub fn settle(&mut self) -> Result<(), String> {
        let mut shared_bytes = self.cursor.lexer_bytes()?;
        if let Some((bytes, _)) = &mut self.copy {
            let growth = std::mem::take(&mut shared_bytes).saturating_sub(*bytes);
            *bytes += growth;
            if self.lexers.copies_bytes.fetch_add(growth, Ordering::Relaxed) + growth > COPIES_BYTES {
                self.cursor = replay(self.lexers.share(), &self.give_up_copy())?;
            }
        }
        if shared_bytes + self.lexers.items_bytes.load(Ordering::Relaxed) > SHARED_BYTES {
            return Err(format!(
                "following it takes over {} MiB; simplify its patterns and options",
                SHARED_BYTES >> 20
            ));
        }
        Ok(())
    }

    /// A lexer that has run out of fuel stays broken, even if that was on the way to a wrong draft.
    pub fn renew_copy(&mut self) -> Result<(), String> {
        if let Some((_, tokens)) = &self.copy {
            self.cursor = replay(self.lexers.grammar.0.start.with_own_lexer(), tokens)?;
        }
        Ok(())
    }

    fn give_up_copy(&mut self) -> Vec<u32> {
        let (bytes, tokens) = self.copy.take().unwrap_or_default();
        self.lexers.copies_bytes.fetch_sub(bytes, Ordering::Relaxed);
        tokens
    }
}

fn replay(mut cursor: Cursor, tokens: &[u32]) -> Result<Cursor, String> {
    tokens.iter().try_for_each(|&token| cursor.advance(token).map(drop)).map(|()| cursor)
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.give_up_copy();
        self.lexers.items_bytes.fetch_sub(self.items_bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use llguidance::ParserFactory;
    use llguidance::api::TopLevelGrammar;
    use llguidance::toktrie::ApproximateTokEnv;

    use super::*;
    use crate::grammar::Compiled;

    /// For a grammar whose lexer is taken to have `lexer_bytes`.
    fn lexers(lexer_bytes: usize) -> Arc<Lexers> {
        let factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        let parser = factory.create_parser(TopLevelGrammar::from_lark("start: /ab|cd/ /[0-9]/".into())).unwrap();
        Grammar(Arc::new(Compiled { start: Cursor::new(parser), lexer_bytes, rules: 1 })).lexers(Arc::default(), 256)
    }

    fn next_bytes(lease: &mut Lease) -> Vec<u8> {
        lease.settle().unwrap();
        lease.cursor.mask().unwrap().iter().map(|token| token as u8).collect()
    }

    #[test]
    fn replies_keep_their_places_whether_they_share_from_the_start_or_come_to() {
        let lexers = lexers(COPIES_BYTES / 2);
        let (mut first, mut second) = (Lease::new(lexers.clone()), Lease::new(lexers.clone()));
        assert!(first.copy.is_some() && second.copy.is_none());
        first.advance(b'a'.into()).unwrap();
        second.advance(b'c'.into()).unwrap();
        lexers.copies_bytes.fetch_add(COPIES_BYTES, Ordering::Relaxed);
        assert_eq!([next_bytes(&mut first), next_bytes(&mut second)], [b"b", b"d"]);
        assert!(first.copy.is_none());
        drop((first, second));
        assert_eq!(lexers.copies_bytes.load(Ordering::Relaxed), COPIES_BYTES);
    }

    #[test]
    fn a_reply_fails_when_what_is_shared_is_too_large() {
        let lexers = lexers(COPIES_BYTES);
        lexers.items_bytes.store(SHARED_BYTES, Ordering::Relaxed);
        assert!(Lease::new(lexers).settle().unwrap_err().contains("96 MiB"));
    }
}
