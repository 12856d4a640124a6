//! Trying a schema's patterns before a reply meets them.
//!
//! llguidance builds a pattern's automaton as text arrives. One such as `.*[a-m].{30}z`, which has a billion states,
//! therefore compiles at once and fails only partway through a reply.

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use serde_json::Value;

use super::cursor::Cursor;

const TOKENS: u64 = 48;
/// Patterns that are left when this much work is done go untried.
const BUDGET_NANOSECONDS: u64 = 300_000_000;
/// What compiling one pattern is reckoned to cost.
const COMPILE_NANOSECONDS: u64 = 1_000_000;

/// Writes a random text under each schema of a string, and names the first pattern at which llguidance gives up.
pub(super) fn rehearse(factory: &ParserFactory, strings: &[Value]) -> Result<(), String> {
    let mut nanoseconds = 0;
    for string in strings {
        nanoseconds += COMPILE_NANOSECONDS;
        if nanoseconds > BUDGET_NANOSECONDS {
            break;
        }
        // The whole schema has compiled, so a string that does not is one that no reply can reach.
        let Ok(parser) = factory.create_parser(TopLevelGrammar::from_json_schema(string.clone())) else { continue };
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
