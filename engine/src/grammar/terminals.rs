//! How long a Lark grammar's terminals are once written out.
//!
//! llguidance copies a terminal into each one that names it, so forty short lines can stand for a terabyte.

use std::collections::HashMap;

/// A chain of terminals that is longer than this counts as endless.
const MAX_DEPTH: usize = 200;

#[derive(Default)]
pub(super) struct Terminals<'a> {
    /// The tokens of each. Those of nested grammars that share a name count together.
    bodies: HashMap<&'a str, Vec<&'a str>>,
    /// The one that is being defined.
    latest: Option<&'a str>,
}

impl<'a> Terminals<'a> {
    /// Takes the grammar's next token, which `rest` follows.
    pub fn read(&mut self, token: &'a str, rest: &str) {
        if token.trim().is_empty() || token.starts_with('#') || token.starts_with("//") {
            return;
        }
        let is_name = token.starts_with(|char: char| char.is_ascii_alphabetic() || char == '_');
        if is_name && rest.trim_start().starts_with(':') {
            self.latest = Some(token).filter(|name| !name.contains(char::is_lowercase));
        } else if let Some(name) = self.latest {
            self.bodies.entry(name).or_default().push(token);
        }
    }

    pub fn written_out_bytes(&self) -> usize {
        let mut known = HashMap::new();
        self.bodies.keys().map(|name| self.bytes(name, &mut known, 0)).fold(0, usize::saturating_add)
    }

    fn bytes(&self, token: &'a str, known: &mut HashMap<&'a str, usize>, depth: usize) -> usize {
        let Some(body) = self.bodies.get(token) else { return token.len() };
        if let Some(&bytes) = known.get(token) {
            return bytes;
        }
        if depth == MAX_DEPTH {
            return usize::MAX;
        }
        // llguidance names a terminal that contains itself.
        known.insert(token, 0);
        let bytes = body.iter().map(|token| self.bytes(token, known, depth + 1)).fold(0, usize::saturating_add);
        known.insert(token, bytes);
        bytes
    }
}
