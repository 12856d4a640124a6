//! What a Lark grammar's definitions will cost llguidance, reckoned from their tokens.
//!
//! A terminal is copied into each one that names it, so forty short lines can stand for a terabyte. The time grows
//! with the square of the parts that may be left out, and exponentially with the expressions that `&` and `~` combine.

use std::collections::HashMap;

use super::expansion::Budget;

/// A chain of terminals that is longer than this counts as endless.
const MAX_DEPTH: usize = 200;

#[derive(Default)]
pub(super) struct Definitions<'a> {
    /// The tokens of each. Those of nested grammars that share a name count together.
    bodies: HashMap<&'a str, Vec<&'a str>>,
    /// The one that is being read.
    latest: &'a str,
}

/// Of a definition with its terminals written out.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    optionals: usize,
    combinations: usize,
}

impl Size {
    fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            optionals: self.optionals.saturating_add(other.optionals),
            combinations: self.combinations.saturating_add(other.combinations),
        }
    }
}

fn is_terminal(name: &str) -> bool {
    name.contains(char::is_uppercase) && !name.contains(char::is_lowercase)
}

impl<'a> Definitions<'a> {
    /// Takes the grammar's next token, which `rest` follows.
    pub fn read(&mut self, token: &'a str, rest: &str) {
        if token.trim().is_empty() || token.starts_with('#') || token.starts_with("//") {
            return;
        }
        let is_name = token.starts_with(|char: char| char.is_ascii_alphabetic() || char == '_');
        if is_name && (rest.trim_start().starts_with(':') || rest.starts_with("[lazy]")) {
            self.latest = token;
        } else {
            self.bodies.entry(self.latest).or_default().push(token);
        }
    }

    pub fn charge(&self, budget: &mut Budget) -> Result<(), String> {
        let mut known = HashMap::new();
        for name in self.bodies.keys() {
            let Size { bytes, optionals, combinations } = self.size(name, &mut known, 0);
            budget.spend_on_text(if is_terminal(name) { bytes } else { 0 })?;
            budget.spend(optionals.saturating_mul(optionals) / 16)?;
            budget.spend(if combinations == 0 { 0 } else { 8usize.saturating_pow(combinations.min(99) as u32) })?;
        }
        Ok(())
    }

    /// Any rule may prove to be empty.
    fn is_rule(&self, token: &str) -> bool {
        !is_terminal(token) && self.bodies.contains_key(token)
    }

    fn size(&self, name: &'a str, known: &mut HashMap<&'a str, Size>, depth: usize) -> Size {
        if let Some(&size) = known.get(name) {
            return size;
        }
        if depth == MAX_DEPTH {
            return Size { optionals: usize::MAX, ..Size::default() };
        }
        // llguidance names a terminal that contains itself.
        known.insert(name, Size::default());
        let of_token = |&token: &&'a str| match token {
            // A rule only points to its terminals.
            _ if is_terminal(name) && is_terminal(token) && self.bodies.contains_key(token) => {
                self.size(token, known, depth + 1)
            }
            _ => Size {
                bytes: token.len(),
                optionals: usize::from(matches!(token, "?" | "*" | "[" | "{" | "(") || self.is_rule(token)),
                combinations: usize::from(matches!(token, "&" | "~")),
            },
        };
        let size = self.bodies[name].iter().map(of_token).fold(Size::default(), Size::plus);
        known.insert(name, size);
        size
    }
}
