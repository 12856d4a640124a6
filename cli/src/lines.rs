//! Splitting a user's text into lines, however its system ends them.

use std::io::{self, BufRead};

/// Files that were joined keep theirs, so any line may start with one.
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Each line that is not blank, with its number, and without its ending or a byte-order mark.
pub struct Lines<R> {
    reader: R,
    max_bytes: usize,
    number: usize,
    /// A line is given at its CR, since a pipe may have nothing more to read yet.
    follows_cr: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self::cut_at(reader, usize::MAX)
    }

    /// Gives only the first `max_bytes` of a longer line, even if they are blank.
    pub fn cut_at(reader: R, max_bytes: usize) -> Self {
        Self { reader, max_bytes, number: 0, follows_cr: false }
    }

    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.follows_cr && self.reader.fill_buf()?.starts_with(b"\n") {
            self.reader.consume(1);
        }
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok(Some(line).filter(|line| !line.is_empty()));
            }
            let length = buffer.iter().position(|byte| b"\r\n".contains(byte)).unwrap_or(buffer.len());
            line.extend_from_slice(&buffer[..length.min(self.max_bytes - line.len())]);
            let ending = buffer.get(length).copied();
            self.reader.consume(length + usize::from(ending.is_some()));
            if let Some(ending) = ending {
                self.follows_cr = ending == b'\r';
                return Ok(Some(line));
            }
        }
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = io::Result<(usize, Vec<u8>)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let mut line = match self.read_line() {
                Ok(line) => line?,
                Err(error) => return Some(Err(error)),
            };
            self.number += 1;
            if line.len() == self.max_bytes {
                return Some(Ok((self.number, line)));
            }
            let marks = line.chunks(BYTE_ORDER_MARK.len()).take_while(|&chunk| chunk == BYTE_ORDER_MARK).count();
            line.drain(..marks * BYTE_ORDER_MARK.len());
            if !str::from_utf8(&line).is_ok_and(|text| text.trim().is_empty()) {
                return Some(Ok((self.number, line)));
            }
        }
    }
}

/// Why a line is not JSON. The parser saw that line alone, so its own line number is left out.
pub fn json_fault(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn lines_are_the_same_wherever_a_read_ends() {
        let text = "a\r\n\r\n\u{feff}b\r \nmuch too long\r\n c";
        for capacity in 1..=text.len() {
            let lines = Lines::cut_at(BufReader::with_capacity(capacity, text.as_bytes()), 8).map(Result::unwrap);
            let expected = [(1, "a"), (3, "b"), (5, "much too"), (6, " c")].map(|(at, line)| (at, Vec::from(line)));
            assert_eq!(lines.collect::<Vec<_>>(), expected, "{capacity}");
        }
    }
}
