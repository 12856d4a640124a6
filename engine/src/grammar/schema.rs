//! Checks a JSON schema's size, and sets how it is enforced.

use serde_json::{Value, json};

const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_SCHEMA_DEPTH: usize = 64;
const MAX_LARK_BYTES: usize = 1 << 20;

/// What may stand between two JSON tokens. It is bounded, so a model that favours whitespace still gets to the end.
const WHITESPACE: &str = r" |\n[ \t]{0,20}";

/// The schema as llguidance is to see it. Its own options for llguidance, which could relax it, are replaced.
pub(super) fn prepare(schema: &Value) -> Result<Value, String> {
    if is_deeper_than(schema, MAX_SCHEMA_DEPTH) {
        return Err(format!("it nests more than {MAX_SCHEMA_DEPTH} levels deep; move parts of it into $defs"));
    }
    check_size(schema.to_string().len(), MAX_SCHEMA_BYTES)?;
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err("a schema must be a JSON object".into()),
    };
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(schema)
}

/// The Lark grammar with each embedded schema [prepared](prepare).
pub(super) fn prepare_lark(text: &str) -> Result<String, String> {
    check_size(text.len(), MAX_LARK_BYTES)?;
    let (mut prepared, mut rest) = (String::new(), text);
    while let Some(first) = rest.chars().next() {
        if let Some(json) = rest.strip_prefix("%json") {
            let mut values = serde_json::Deserializer::from_str(json).into_iter::<Value>();
            let schema = values.next().ok_or("%json needs a schema")?.map_err(|error| format!("%json: {error}"))?;
            prepared += &format!("%json {}", prepare(&schema)?);
            rest = &json[values.byte_offset()..];
            continue;
        }
        // Comments, strings and regular expressions are copied whole, whatever they hold.
        let length = match first {
            _ if first == '#' || rest.starts_with("//") => rest.find('\n').unwrap_or(rest.len()),
            '"' | '/' => quoted_length(rest, first),
            _ => first.len_utf8(),
        };
        prepared += &rest[..length];
        rest = &rest[length..];
    }
    Ok(prepared)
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

fn check_size(bytes: usize, limit: usize) -> Result<(), String> {
    if bytes > limit { Err(format!("it has {bytes} bytes, and at most {limit} are allowed")) } else { Ok(()) }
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
            match prepare_lark(&text) {
                Ok(prepared) if prepared == text => {}
                Ok(prepared) => prop_assert_eq!(prepare_lark(&prepared), Ok(prepared.clone())),
                Err(_) => prop_assert!(text.contains("%json")),
            }
        }
    }
}
