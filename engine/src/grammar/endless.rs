//! Finding the parts of a grammar that no finite text matches, such as an object that requires one of its own kind.

use std::collections::{HashMap, HashSet};

use llguidance::earley::CGrammar;

/// The number of rules, unless a reply could get to a place from which it can never finish. Takes time in proportion
/// to the grammar.
pub(super) fn rules_if_finite(grammar: &CGrammar) -> Option<usize> {
    // For each rule, its symbol and how many of its parts are not yet known to finish.
    let mut rules = Vec::new();
    // For each symbol that can be reached, the rules that it is a part of.
    let mut uses = HashMap::from([(grammar.start(), Vec::new())]);
    let (mut unvisited, mut finishing) = (vec![grammar.start()], Vec::new());
    while let Some(symbol) = unvisited.pop() {
        let data = grammar.sym_data(symbol);
        if data.is_terminal || data.is_nullable || !data.cond_nullable.is_empty() {
            finishing.push(symbol);
        }
        for &rule in &data.rules {
            let parts = grammar.rule_rhs(rule).0;
            for &part in parts {
                unvisited.extend((!uses.contains_key(&part)).then_some(part));
                uses.entry(part).or_default().push(rules.len());
            }
            rules.push((symbol, parts.len()));
        }
    }

    let mut known = HashSet::new();
    while let Some(symbol) = finishing.pop() {
        if known.insert(symbol) {
            for &rule in &uses[&symbol] {
                let (whole, unknown_parts) = &mut rules[rule];
                *unknown_parts -= 1;
                finishing.extend((*unknown_parts == 0).then_some(*whole));
            }
        }
    }
    (known.len() == uses.len()).then_some(rules.len())
}
