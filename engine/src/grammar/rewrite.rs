//! Restating the parts of a JSON schema that llguidance refuses or enforces too loosely.
//!
//! Whatever fits the new schema fits the old one. Most of the cases are what Pydantic and zod write.

use serde_json::{Map, Value, json};

use super::expansion::Budget;
use super::unique;

type Schema = Map<String, Value>;

/// llguidance works out ranges in 64-bit integers.
const LARGEST_BOUND: f64 = 9e18;

const ENFORCED_FORMATS: [&str; 7] = ["duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"];
/// llguidance's own dates and times allow the year 0, February 29 in any year, and second 60 in any minute.
const DATE: &str = concat!(
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-",
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)";

/// zod's pattern for an address, and one without look-ahead, which also keeps a label from ending in a hyphen.
const EMAIL: [&str; 2] = [
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?\.)+[A-Za-z]{2,}$",
];

/// Rewrites one schema, but not those inside it. `root` is the one that its references point into.
pub(super) fn rewrite(schema: &mut Schema, root: &Value, budget: &mut Budget) -> Result<(), String> {
    drop_unenforceable_options(schema, root, budget)?;
    match schema.get("uniqueItems") {
        Some(Value::Bool(false)) => drop(schema.shift_remove("uniqueItems")),
        Some(_) => {
            if let Some(rule) = unique_rule(schema, root, budget)? {
                replace(schema, "uniqueItems", rule);
            }
        }
        None => {}
    }
    if schema.get("not").is_some_and(allows_anything) {
        replace(schema, "not", false.into());
    }
    if let Some(names) = schema.get("propertyNames").and_then(|names| resolve(names, root)) {
        // Any number of objects may refer to the same names, and each gets a copy.
        budget.spend_on_text(names.to_string().len())?;
        if let Some(keys) = key_rule(names) {
            replace(schema, "propertyNames", keys);
        }
    }
    rewrite_format(schema);
    tighten_bounds(schema);
    Ok(())
}

/// An option of `anyOf` that cannot be enforced is left out while another remains, as for Pydantic's `Decimal`.
fn drop_unenforceable_options(schema: &mut Schema, root: &Value, budget: &mut Budget) -> Result<(), String> {
    let Some(Value::Array(options)) = schema.get_mut("anyOf") else { return Ok(()) };
    let mut verdicts = Vec::new();
    for option in &*options {
        verdicts.push(can_enforce(resolve(option, root).unwrap_or(option), root, budget)?);
    }
    if verdicts.contains(&true) {
        let mut verdicts = verdicts.into_iter();
        options.retain(|_| verdicts.next() == Some(true));
    }
    Ok(())
}

/// Judges by the keywords of `schema`, and those of its items and properties.
fn can_enforce(schema: &Value, root: &Value, budget: &mut Budget) -> Result<bool, String> {
    let Some(keywords) = schema.as_object() else { return Ok(true) };
    let texts =
        ["format", "pattern"].into_iter().filter_map(|key| Some((key.into(), keywords.get(key)?.as_str()?.into())));
    let mut string: Schema = texts.collect();
    budget.spend_on_text(16 + string.values().filter_map(Value::as_str).map(str::len).sum::<usize>())?;
    rewrite_format(&mut string);
    let text = |key| string.get(key).and_then(Value::as_str);
    let is_refused = text("pattern").is_some_and(looks_around)
        || text("format").is_some_and(|format| !ENFORCED_FORMATS.contains(&format))
        || ["if", "contains"].into_iter().any(|keyword| keywords.contains_key(keyword))
        || keywords.get("not").is_some_and(|rule| !allows_anything(rule))
        || schema["uniqueItems"] == true && unique_rule(keywords, root, budget)?.is_none();
    for part in schema["properties"].as_object().into_iter().flat_map(Map::values).chain(keywords.get("items")) {
        if is_refused || !can_enforce(part, root, budget)? {
            return Ok(false);
        }
    }
    Ok(!is_refused)
}

fn unique_rule(array: &Schema, root: &Value, budget: &mut Budget) -> Result<Option<Value>, String> {
    unique::rule(array, array.get("items").and_then(|items| resolve(items, root)), budget)
}

/// Whether a pattern has look-around, a word boundary or a back-reference.
fn looks_around(pattern: &str) -> bool {
    let mut chars = pattern.chars();
    while let Some(char) = chars.next() {
        let is_found = match char {
            '\\' => matches!(chars.next(), Some('b' | 'B' | '1'..='9')),
            '(' => ["?=", "?!", "?<=", "?<!"].into_iter().any(|start| chars.as_str().starts_with(start)),
            _ => false,
        };
        if is_found {
            return true;
        }
    }
    false
}

fn allows_anything(schema: &Value) -> bool {
    *schema == true || *schema == json!({})
}

/// Drops `keyword`, and requires `rule` in its place.
fn replace(schema: &mut Schema, keyword: &str, rule: Value) {
    schema.shift_remove(keyword);
    if !allows_anything(&rule)
        && let Value::Array(rules) = schema.entry("allOf").or_insert(json!([]))
    {
        rules.push(rule);
    }
}

/// The schema itself, or the one that it only refers to.
fn resolve<'a>(schema: &'a Value, root: &'a Value) -> Option<&'a Value> {
    match schema.get("$ref").filter(|_| schema.as_object().is_some_and(|schema| schema.len() == 1)) {
        Some(reference) => root.pointer(reference.as_str()?.strip_prefix('#')?),
        None => Some(schema),
    }
}

/// What a `propertyNames` of any string, of a list or of a pattern asks of its object.
fn key_rule(names: &Value) -> Option<Value> {
    let constrains = |(keyword, value): &(&String, &Value)| match keyword.as_str() {
        "type" => *value != "string",
        keyword => !["title", "description"].contains(&keyword),
    };
    let rules: Vec<_> = names.as_object()?.iter().filter(constrains).collect();
    match rules[..] {
        [] => Some(true.into()),
        [(keyword, Value::String(pattern))] if keyword == "pattern" => {
            Some(json!({"patternProperties": {pattern: true}, "additionalProperties": false}))
        }
        [(keyword, Value::Array(keys))] if keyword == "enum" => {
            let keys: Value = keys.iter().filter_map(Value::as_str).map(|key| (key, true)).collect();
            Some(json!({"properties": keys, "additionalProperties": false}))
        }
        _ => None,
    }
}

fn rewrite_format(schema: &mut Schema) {
    if schema.get("pattern").is_some_and(|pattern| pattern == EMAIL[0]) {
        schema["pattern"] = EMAIL[1].into();
    }
    let Some(format) = schema.get("format").and_then(Value::as_str) else { return };
    let pattern = |pattern: &str| json!({"pattern": format!("^{pattern}$")});
    let rule = match format {
        "date" => pattern(DATE),
        "time" => pattern(TIME),
        "date-time" => pattern(&format!("{DATE}[Tt]{TIME}")),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            pattern(&"H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}".replace('H', "[0-9a-fA-F]").replace('V', &format[4..]))
        }
        "url" | "uri-reference" | "iri" | "iri-reference" => json!({"format": "uri"}),
        "binary" | "password" | "path" => true.into(),
        // zod names its own checks, such as `cuid` and `starts_with`, and spells each out as a pattern.
        _ if schema.contains_key("pattern") && !ENFORCED_FORMATS.contains(&format) => true.into(),
        _ => return,
    };
    replace(schema, "format", rule);
}

fn tighten_bounds(schema: &mut Schema) {
    let bounds = [("minimum", 1.0), ("exclusiveMinimum", 1.0), ("maximum", -1.0), ("exclusiveMaximum", -1.0)];
    for (keyword, inward) in bounds {
        let Some(size) = schema.get(keyword).and_then(Value::as_f64).map(|bound| bound * inward) else { continue };
        if size < -LARGEST_BOUND {
            schema[keyword] = (-inward * LARGEST_BOUND).into();
        }
        // llguidance lets a whole exclusive bound itself through when the other bound is less than 1 further from
        // zero, as in `0 < x <= 0.5`. A bound that is a hair further from zero is enforced.
        if keyword.starts_with("exclusive") && size >= 0.0 && size.fract() == 0.0 && size.next_up().fract() != 0.0 {
            schema[keyword] = (inward * size.next_up().max(1e-15)).into();
        }
    }
}
