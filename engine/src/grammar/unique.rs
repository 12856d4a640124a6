//! `uniqueItems`, which llguidance lacks, as a list of the arrays that have no item twice.

use serde_json::{Map, Value, json};

use super::expansion::Budget;

/// Every order of five values, or every subset of nine.
const MAX_ARRAYS: usize = 512;

/// What an item of the list costs besides its text, as text.
const ITEM_BYTES: usize = 32;

/// A rule that keeps the `items` of `array` distinct, if they come from a short enough list.
pub(super) fn rule(
    array: &Map<String, Value>,
    items: Option<&Value>,
    budget: &mut Budget,
) -> Result<Option<Value>, String> {
    let longest = array.get("maxItems").and_then(Value::as_u64).map_or(usize::MAX, |count| count as usize);
    if longest <= 1 {
        return Ok(Some(true.into()));
    }
    let items = items.filter(|_| !array.contains_key("prefixItems"));
    let Some(listed) = items.and_then(values).filter(|listed| listed.len() < MAX_ARRAYS) else { return Ok(None) };
    let value_bytes = listed.iter().map(|value| value.to_string().len()).max().unwrap_or(0);
    budget.spend_on_text(listed.len() * (listed.len() + value_bytes) + MAX_ARRAYS)?;
    let is_same = |a: &Value, b: &Value| a == b || a.is_number() && a.as_f64() == b.as_f64();
    let is_first = |index: &usize| !listed[..*index].iter().any(|earlier| is_same(earlier, &listed[*index]));
    let distinct: Vec<_> = (0..listed.len()).filter(is_first).map(|index| &listed[index]).collect();

    // A set loses nothing by having its items in the order of the list.
    let Some(picks) = [true, false].into_iter().find_map(|any_order| picks(distinct.len(), longest, any_order)) else {
        return Ok(None);
    };
    budget.spend_on_text(picks.iter().map(Vec::len).sum::<usize>() * (ITEM_BYTES + value_bytes))?;
    let arrays = picks.iter().map(|pick| pick.iter().map(|&index| distinct[index].clone()).collect::<Value>());
    Ok(Some(json!({"enum": arrays.collect::<Value>()})))
}

fn values(items: &Value) -> Option<Vec<Value>> {
    match items {
        _ if items["type"] == "boolean" => Some(vec![false.into(), true.into()]),
        _ => items["enum"].as_array().filter(|listed| listed.len() < MAX_ARRAYS).cloned(),
    }
}

/// The lists of up to `longest` different numbers below `count`, unless there are too many.
fn picks(count: usize, longest: usize, any_order: bool) -> Option<Vec<Vec<usize>>> {
    let (mut picks, mut next) = (vec![Vec::new()], 0);
    while let Some(pick) = picks.get(next).filter(|pick| pick.len() < longest).cloned() {
        let first = pick.last().filter(|_| !any_order).map_or(0, |last| last + 1);
        picks.extend((first..count).filter(|index| !pick.contains(index)).map(|index| [&pick[..], &[index]].concat()));
        if picks.len() > MAX_ARRAYS {
            return None;
        }
        next += 1;
    }
    Some(picks)
}
