//! Writing to stdout and stderr without panicking when they close, and without passing on escape sequences.

use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;

/// Nobody reads stdout any more.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub struct StdoutClosed;

/// Writes `text` to stdout at once, as [`printable`] shows it.
pub fn print(text: &str) -> Result<()> {
    write_stdout(&printable(text))
}

/// Writes `value` to stdout as one line of JSON.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    let mut line = String::new();
    // JSON must escape only the controls below U+0020, but a terminal obeys those from U+007F to U+009F too.
    for character in serde_json::to_string(value)?.chars() {
        if character.is_control() {
            line += &format!("\\u{:04x}", u32::from(character));
        } else {
            line.push(character);
        }
    }
    write_stdout(&(line + "\n"))
}

/// Writes a line to stderr, as [`printable`] shows it.
pub fn note(text: &str) {
    // There is nowhere left to report that stderr is closed.
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Writes `text` to stderr with no line break after it.
pub fn aside(text: &str) {
    let _ = write!(io::stderr(), "{}", printable(text));
}

fn write_stdout(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        written => written.context("cannot write to stdout"),
    }
}

/// Spells out every control character but newline and tab, and drops carriage returns, so that text from a model,
/// a checkpoint or a server can neither command the terminal nor overwrite what it shows.
fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\r' => {}
            '\n' | '\t' => shown.push(character),
            _ if character.is_control() => shown += &format!("\\x{:02x}", u32::from(character)),
            _ => shown.push(character),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("a\x1b]0;title\x07b\u{9b}2J\x08"), r"a\x1b]0;title\x07b\x9b2J\x08");
        assert_eq!(printable("é\t🌍\r\n"), "é\t🌍\n");
    }
}
