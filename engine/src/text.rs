//! From the bytes of tokens to the text of a reply.
//!
//! The step loop scans the bytes with [`StopStrings`], at a constant cost per byte and string, so that a reply ends
//! on time even if nobody reads it. The reader's thread makes the text, with [`TextStream`].

use std::sync::Arc;

/// Finds the first place where a stream of bytes completes one of some strings. Clones share the strings' tables.
#[derive(Clone)]
pub(crate) struct StopStrings {
    patterns: Arc<[Pattern]>,
    /// For each string, how much of it the stream ends with.
    matched: Vec<usize>,
}

/// What the latest bytes did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scan {
    /// Whether they completed a string.
    pub stopped: bool,
    /// How far before the end of the stream that string starts, or else the longest one that may yet be completed.
    pub held_bytes: usize,
}

/// A Knuth-Morris-Pratt matcher.
struct Pattern {
    bytes: Vec<u8>,
    /// For each prefix, the length of the longest shorter prefix that it ends with.
    borders: Vec<usize>,
}

impl Pattern {
    fn new(text: &str) -> Self {
        let mut pattern = Self { bytes: text.into(), borders: vec![0, 0] };
        for index in 1..pattern.bytes.len() {
            pattern.borders.push(pattern.after(pattern.borders[index], pattern.bytes[index]));
        }
        pattern
    }

    fn after(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.bytes.get(matched) != Some(&byte) {
            matched = self.borders[matched];
        }
        matched + usize::from(self.bytes[matched] == byte)
    }
}

impl StopStrings {
    /// Empty strings are left out.
    pub fn new(strings: &[String]) -> Self {
        let patterns: Arc<[_]> =
            strings.iter().filter(|text| !text.is_empty()).map(|text| Pattern::new(text)).collect();
        Self { matched: vec![0; patterns.len()], patterns }
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Forgets the bytes so far.
    pub fn restart(&mut self) {
        self.matched.fill(0);
    }

    /// Takes the next bytes. Unless `may_stop`, a string that they complete is passed over.
    pub fn scan(&mut self, bytes: &[u8], may_stop: bool) -> Scan {
        for (index, &byte) in bytes.iter().enumerate() {
            let mut longest = 0;
            for (pattern, matched) in self.patterns.iter().zip(&mut self.matched) {
                *matched = pattern.after(*matched, byte);
                if *matched == pattern.bytes.len() {
                    longest = longest.max(*matched);
                    *matched = pattern.borders[*matched];
                }
            }
            if may_stop && longest > 0 {
                return Scan { stopped: true, held_bytes: longest + (bytes.len() - 1 - index) };
            }
        }
        Scan { stopped: false, held_bytes: self.matched.iter().copied().max().unwrap_or(0) }
    }
}

/// Turns bytes into pieces of text that join to what `String::from_utf8_lossy` gives for the whole.
#[derive(Default)]
pub(crate) struct TextStream {
    pending: Vec<u8>,
}

impl TextStream {
    /// Takes `bytes`, and gives all but the last `held_bytes` so far and an unfinished character before them.
    pub fn push(&mut self, bytes: &[u8], held_bytes: usize) -> String {
        self.pending.extend_from_slice(bytes);
        let free = &self.pending[..self.pending.len() - held_bytes];
        let tail = free.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let end = free.len() - if is_unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&free[..end]).into_owned();
        self.pending.drain(..end);
        text
    }

    /// Gives what is left, less its last `cut_bytes`.
    pub fn finish(&mut self, cut_bytes: usize) -> String {
        let kept: Vec<_> = self.pending.drain(..self.pending.len() - cut_bytes).collect();
        String::from_utf8_lossy(&kept).into_owned()
    }

    /// The bytes that have not been given.
    pub fn pending(&self) -> &[u8] {
        &self.pending
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The pieces of a reply made of `tokens`, and whether a stop string ended it.
    fn stream(tokens: &[impl AsRef<[u8]>], stops: &[impl ToString], min_tokens: usize) -> (Vec<String>, bool) {
        let mut stops = StopStrings::new(&stops.iter().map(ToString::to_string).collect::<Vec<_>>());
        let (mut text, mut pieces) = (TextStream::default(), Vec::new());
        for (index, token) in tokens.iter().enumerate() {
            let scan = stops.scan(token.as_ref(), index >= min_tokens);
            pieces.push(text.push(token.as_ref(), scan.held_bytes));
            if scan.stopped {
                pieces.push(text.finish(scan.held_bytes));
                return (pieces, true);
            }
        }
        pieces.push(text.finish(0));
        (pieces, false)
    }

    #[test]
    fn the_start_of_a_stop_string_is_never_sent() {
        let (pieces, stopped) = stream(&["a", " b", " c", " d", " e"], &["c d"], 0);
        assert!(stopped);
        assert_eq!(pieces, ["a", " b", " ", "", ""]);
    }

    #[test]
    fn a_false_start_is_sent_as_soon_as_it_fails() {
        assert_eq!(stream(&["a c", " ", "x", " c"], &["c d"], 0).0, ["a ", "", "c x", " ", "c"]);
    }

    #[test]
    fn a_character_spread_over_tokens_arrives_whole() {
        let tokens: Vec<&[u8]> = "🌍".as_bytes().chunks(1).collect();
        assert_eq!(stream(&tokens, &[""], 0).0, ["", "", "", "🌍", ""]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn streamed_text_equals_whole_text(
            tokens in vec(vec(prop::sample::select(b"aab \xc3\xa9\xe2\x82\xac\xf0\xff".to_vec()), 0..4), 0..30),
            stops in vec("[ab é€]{1,4}", 0..4),
            min_tokens in 0..6usize,
        ) {
            let bytes = tokens.concat();
            let immune: usize = tokens.iter().take(min_tokens).map(Vec::len).sum();
            let stop_at = (immune + 1..=bytes.len()).find_map(|end| {
                let found = stops.iter().filter(|stop| bytes[..end].ends_with(stop.as_bytes()));
                found.map(|stop| end - stop.len()).min()
            });
            let (pieces, stopped) = stream(&tokens, &stops, min_tokens);
            prop_assert_eq!(stopped, stop_at.is_some());
            prop_assert_eq!(pieces.concat(), String::from_utf8_lossy(&bytes[..stop_at.unwrap_or(bytes.len())]));
        }
    }
}
