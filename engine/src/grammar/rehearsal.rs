//! Trying a schema's patterns before a reply meets them.
//!
//! llguidance builds a pattern's automaton as text arrives. One such as `.*[a-m].{30}z`, which has a billion states,
//! therefore compiles at once and fails only partway through a reply.

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use serde_json::Value;

use super::building;
use super::cursor::Cursor;

const TOKENS: u64 = 48;
/// Patterns that are left when this much work is done go untried.
const BUDGET_NANOSECONDS: u64 = 300_000_000;
/// What compiling one pattern is reckoned to cost.
const COMPILE_NANOSECONDS: u64 = 1_000_000;

/// What rehearsing this many patterns is likely to take, in the units of a [budget](super::expansion::Budget).
pub(super) fn units(patterns: usize) -> usize {
    (patterns * 2000).min(BUDGET_NANOSECONDS as usize / 2000)
}

/// Writes a random text under each schema of a string, and names the first pattern at which llguidance gives up.
pub(super) fn rehearse(factory: &ParserFactory, strings: &[Value], is_wanted: impl Fn() -> bool) -> Result<(), String> {
    let mut nanoseconds = 0;
    for string in strings {
        nanoseconds += COMPILE_NANOSECONDS;
        if nanoseconds > BUDGET_NANOSECONDS || !is_wanted() {
            break;
        }
        // The whole schema has compiled, so a string that does not is one that no reply can reach.
        let grammar = TopLevelGrammar::from_json_schema(string.clone());
        let Ok(parser) = building::parser(factory, grammar, || Ok(())) else {
            // It may have used all its fuel.
            nanoseconds += BUDGET_NANOSECONDS / 8;
            continue;
        };
        // Its lexer was started twice.
        nanoseconds += 200 * parser.parser.lexer_stats().total_fuel_spent as u64;
        if write_at_random(Cursor::new(parser), &mut nanoseconds).is_none() {
            let advice = "shorten the counted repeats that follow a `*` or `+`";
            return Err(format!("a pattern needs too many states; {advice}: {}", string["pattern"]));
        }
    }
    Ok(())
}

fn write_at_random(mut cursor: Cursor, nanoseconds: &mut u64) -> Option<()> {
    for position in 1..=TOKENS {
        if cursor.is_complete() {
            break;
        }
        let allowed = cursor.mask().ok()?;
        *nanoseconds += cursor.last_mask_nanoseconds();
        // Multiples of the golden ratio spread evenly, and give a schema the same verdict every time.
        let fraction = position.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let token = allowed.iter().nth(((fraction * allowed.num_set() as u64) >> 32) as usize)?;
        cursor.advance(token).ok()?;
    }
    Some(())
}
