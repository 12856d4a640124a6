//! Trying a schema's `patternProperties` on its names.
//!
//! llguidance does that with no limit on its fuel, and nested counted repeats make a short name cost gigabytes.

use std::collections::BTreeSet;

use llguidance::derivre::RegexBuilder;
use llguidance::regex_to_lark;
use serde_json::Value;

/// For all the schemas of a grammar: about 0.2 s.
const FUEL: u64 = 2_000_000;
/// llguidance's own limit on making a pattern's automaton.
const START_FUEL: u64 = 10_000;

/// Every pattern and every name in a schema. A reference may make a schema of any part, so all parts count.
#[derive(Default)]
pub(super) struct Keys {
    patterns: BTreeSet<String>,
    names: BTreeSet<String>,
}

impl Keys {
    /// `None` if there are no patterns.
    pub fn of(schema: &Value) -> Option<Self> {
        let mut keys = Self::default();
        keys.gather(schema);
        Some(keys).filter(|keys| !keys.patterns.is_empty())
    }

    fn gather(&mut self, value: &Value) {
        let required = value["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        self.names.extend(required.map(str::to_owned));
        self.patterns.extend(value["patternProperties"].as_object().into_iter().flat_map(|all| all.keys().cloned()));
        value.as_array().into_iter().flatten().for_each(|item| self.gather(item));
        for (name, member) in value.as_object().into_iter().flatten() {
            self.names.insert(name.clone());
            self.gather(member);
        }
    }
}

/// Names the pattern at which the fuel runs out. One that does not compile is left for llguidance to name.
pub(super) fn try_out(schemas: &[Keys]) -> Result<(), String> {
    let mut spent = 0;
    for Keys { patterns, names } in schemas {
        for pattern in patterns {
            let mut builder = RegexBuilder::new();
            let expression = builder.mk_regex_for_serach(&regex_to_lark(pattern, "dw"));
            let Ok(mut regex) = expression.and_then(|found| builder.to_regex_limited(found, START_FUEL)) else {
                continue;
            };
            for name in names {
                let mut state = regex.initial_state();
                for byte in name.bytes() {
                    (state, spent) = (regex.transition(state, byte), spent + 1);
                    if spent + regex.cost() > FUEL {
                        return Err(format!(
                            "a pattern needs too many states to be tried on the names of properties: {pattern}"
                        ));
                    }
                    if state.is_dead() {
                        break;
                    }
                }
            }
            spent += regex.cost();
        }
    }
    Ok(())
}
