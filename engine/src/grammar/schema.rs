//! Checks a JSON schema's size, and sets how it is enforced.

use serde_json::{Map, Value, json};

use super::definitions::Definitions;
use super::expansion::{Budget, reckon};
use super::keys::Keys;
use super::rewrite::rewrite;

const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_SCHEMA_DEPTH: usize = 64;
const MAX_LARK_BYTES: usize = 1 << 20;
/// Of the `$id`s around any part, which are copied into each of its references.
const MAX_BASE_BYTES: usize = 2048;
/// serde_json parses the text under a key that starts like this as JSON of its own, which nothing here has checked.
const RESERVED_KEY: &str = "\"$serde_json::private::";
// Compiling time grows with the square of each of these counts, or faster.
const MAX_PROPERTIES: usize = 5000;
const MAX_PATTERN_PROPERTIES: usize = 64;
/// In one object. With some 500, llguidance gives up at the first key of a reply.
const MAX_OPTIONAL_PROPERTIES: usize = 400;
/// More than there is time to rehearse.
const MAX_NOTED_PATTERNS: usize = 300;

/// What may stand between two JSON tokens. It is bounded, so a model that favours whitespace still gets to the end.
const WHITESPACE: &str = r" |\n[ \t]{0,20}";

/// What is learnt of a grammar's schemas as they are prepared.
#[derive(Default)]
pub(super) struct Survey {
    /// A schema of a string for each pattern.
    pub strings: Vec<Value>,
    pub keys: Vec<Keys>,
    pub budget: Budget,
}

/// The schema as llguidance is to see it. Its own options for llguidance, which could relax it, are replaced.
pub(super) fn prepare(given: &Value, Survey { strings, keys, budget }: &mut Survey) -> Result<Value, String> {
    if is_deeper_than(given, MAX_SCHEMA_DEPTH) {
        return Err(format!("it nests more than {MAX_SCHEMA_DEPTH} levels deep; move parts of it into $defs"));
    }
    let text = given.to_string();
    at_most(text.len(), MAX_SCHEMA_BYTES, "bytes")?;
    at_most(base_bytes(given), MAX_BASE_BYTES, "bytes of `$id` around one part")?;
    if text.contains(RESERVED_KEY) {
        return Err(format!("no string in it may start with {RESERVED_KEY}\""));
    }
    budget.spend_on_text(text.len())?;
    let mut schema = match given {
        Value::Object(_) => given.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err("a schema must be a JSON object".into()),
    };
    let (mut properties, mut patterns, mut optional, noted) = (0, 0, 0, strings.len());
    each_subschema(&mut schema, &mut |part| {
        let count = |key| part.get(key).and_then(Value::as_object).map_or(0, Map::len);
        let required = part.get("required").and_then(Value::as_array).map_or(0, Vec::len);
        properties += count("properties").max(required);
        patterns += count("patternProperties");
        optional = count("properties").saturating_sub(required).max(optional);
        // A rewrite may copy keys or a pattern from elsewhere, and the copies are counted in their turn.
        if properties <= MAX_PROPERTIES && patterns <= MAX_PATTERN_PROPERTIES {
            rewrite(part, given, budget)?;
        }
        note_patterns(part, strings);
        Ok(())
    })?;
    at_most(properties, MAX_PROPERTIES, "properties")?;
    at_most(patterns, MAX_PATTERN_PROPERTIES, "patternProperties")?;
    at_most(optional, MAX_OPTIONAL_PROPERTIES, "optional properties in one object")?;
    schema.as_object_mut().and_then(|schema| schema.shift_remove("x-guidance"));
    // Each pattern is compiled once more to be rehearsed, even if nothing refers to it.
    strings[noted..].iter().chain([&schema]).try_for_each(|schema| reckon(schema, budget))?;
    keys.extend(Keys::of(&schema));
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(schema)
}

/// Visits a schema, or a list of them, and every schema inside.
fn each_subschema(
    value: &mut Value,
    visit: &mut impl FnMut(&mut Map<String, Value>) -> Result<(), String>,
) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|item| each_subschema(item, visit)),
        Value::Object(schema) => {
            visit(schema)?;
            schema.iter_mut().try_for_each(|(keyword, value)| match (keyword.as_str(), value) {
                ("const" | "enum" | "default" | "examples", _) => Ok(()),
                ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                    named.values_mut().try_for_each(|value| each_subschema(value, visit))
                }
                (_, value) => each_subschema(value, visit),
            })
        }
        _ => Ok(()),
    }
}

fn note_patterns(schema: &Map<String, Value>, strings: &mut Vec<Value>) {
    // A short bound, or a list of values, can make a costly pattern cheap.
    let keywords = ["pattern", "maxLength", "enum", "const"];
    let own = schema.contains_key("pattern").then(|| {
        keywords.into_iter().filter_map(|keyword| Some((keyword, schema.get(keyword)?.clone()))).collect::<Value>()
    });
    let of_keys = schema.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    for mut string in own.into_iter().chain(of_keys.map(|pattern| json!({"pattern": pattern}))) {
        string["type"] = "string".into();
        if strings.len() < MAX_NOTED_PATTERNS && !strings.contains(&string) {
            strings.push(string);
        }
    }
}

/// The Lark grammar with each embedded schema [prepared](prepare).
pub(super) fn prepare_lark(text: &str, survey: &mut Survey) -> Result<String, String> {
    at_most(text.len(), MAX_LARK_BYTES, "bytes")?;
    survey.budget.spend_on_text(text.len())?;
    let (mut prepared, mut rest, mut definitions) = (String::new(), text, Definitions::default());
    while let Some(first) = rest.chars().next() {
        if let Some(json) = rest.strip_prefix("%json") {
            let mut values = serde_json::Deserializer::from_str(json).into_iter::<Value>();
            let schema = values.next().ok_or("%json needs a schema")?.map_err(|error| format!("%json: {error}"))?;
            prepared += &format!("%json {}", prepare(&schema, survey)?);
            rest = &json[values.byte_offset()..];
            continue;
        }
        // Comments, strings and regular expressions are copied whole, whatever they hold.
        let length = match first {
            _ if first == '#' || rest.starts_with("//") => rest.find('\n').unwrap_or(rest.len()),
            '"' | '/' => quoted_length(rest, first),
            _ if is_word(first) => rest.find(|char| !is_word(char)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        if first == '/' && !rest.starts_with("//") {
            let pattern = rest[1..length].strip_suffix('/').unwrap_or_default();
            reckon(&json!({"type": "string", "pattern": pattern}), &mut survey.budget)?;
        }
        definitions.read(&rest[..length], &rest[length..]);
        prepared += &rest[..length];
        rest = &rest[length..];
    }
    definitions.charge(&mut survey.budget)?;
    Ok(prepared)
}

fn is_word(char: char) -> bool {
    char.is_ascii_alphanumeric() || matches!(char, '_' | '-')
}

/// The length of the literal that `text` starts with, up to the next `quote` that no backslash escapes.
fn quoted_length(text: &str, quote: char) -> usize {
    let mut escaped = false;
    for (index, character) in text.char_indices().skip(1) {
        if character == quote && !escaped {
            return index + 1;
        }
        escaped = character == '\\' && !escaped;
    }
    text.len()
}

fn at_most(count: usize, limit: usize, unit: &str) -> Result<(), String> {
    if count > limit { Err(format!("it has {count} {unit}, and at most {limit} are allowed")) } else { Ok(()) }
}

fn base_bytes(value: &Value) -> usize {
    let own: usize = ["$id", "id"].into_iter().filter_map(|keyword| value.get(keyword)?.as_str()).map(str::len).sum();
    let (items, fields) = (value.as_array().into_iter().flatten(), value.as_object().into_iter().flat_map(Map::values));
    own + items.chain(fields).map(base_bytes).max().unwrap_or(0)
}

fn is_deeper_than(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(|item| is_deeper_than(item, levels - 1)),
        Value::Object(fields) => levels == 0 || fields.values().any(|field| is_deeper_than(field, levels - 1)),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn preparing_lark_changes_only_its_schemas(text in r#"(%json|\{\}|true|["/\\#\n{é ]){0,12}"#) {
            match prepare_lark(&text, &mut Survey::default()) {
                Ok(prepared) if prepared == text => {}
                Ok(prepared) => prop_assert_eq!(prepare_lark(&prepared, &mut Survey::default()), Ok(prepared.clone())),
                Err(_) => prop_assert!(text.contains("%json")),
            }
        }
    }
}
