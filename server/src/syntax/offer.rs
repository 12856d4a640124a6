//! What the reader of a reply knows of a function that was offered.

use std::collections::HashMap;

use serde_json::Value;

use super::values::{Form, resolve};

/// Of the references and options that are followed to find one parameter's types.
const MAX_STEPS: usize = 32;

#[derive(Debug)]
pub(crate) struct Offer {
    pub name: String,
    /// A call counts only where a grammar has held it to its schema.
    pub(super) is_strict: bool,
    /// Whether a grammar shapes its calls, so that they have no slips.
    pub(super) is_enforced: bool,
    parameters: HashMap<String, Types>,
}

/// The JSON types that a parameter may have, as bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Types(u8);

impl Types {
    const NAMES: [&str; 6] = ["string", "null", "boolean", "number", "array", "object"];
    const ANY: Self = Self(0b11_1111);
    pub const STRING: Self = Self(1);
    /// A grammar has it written as JSON, even if it is a string.
    const QUOTED: u8 = 1 << 6;

    fn named(name: &str) -> u8 {
        let name = if name == "integer" { "number" } else { name };
        Self::NAMES.iter().position(|known| *known == name).map_or(Self::ANY.0, |bit| 1 << bit)
    }

    /// The type of the JSON text that starts with this character.
    fn starting(first: Option<char>) -> u8 {
        Self::named(match first {
            Some('"') => "string",
            Some('n') => "null",
            Some('t' | 'f') => "boolean",
            Some('[') => "array",
            Some('{') => "object",
            _ => "number",
        })
    }

    fn of(schema: &Value, root: &Value, steps: &mut usize) -> u8 {
        let Some(left) = steps.checked_sub(1) else { return Self::ANY.0 };
        *steps = left;
        let Some(schema) = resolve(schema, root) else { return Self::ANY.0 };
        let of_value = |value: &Value| match value {
            Value::String(_) => Self::STRING.0,
            Value::Array(_) => Self::named("array"),
            Value::Object(_) => Self::named("object"),
            _ => Self::starting(value.to_string().chars().next()),
        };
        let list = |key| schema[key].as_array().into_iter().flatten().take(MAX_STEPS);
        let names = list("type").chain([&schema["type"]]).filter_map(Value::as_str).map(Self::named);
        let values = list("enum").chain(schema.get("const")).map(of_value);
        let options = list("anyOf").chain(list("oneOf")).chain(list("allOf")).map(|it| Self::of(it, root, steps));
        let union = |a, b| a | b;
        names.reduce(union).or_else(|| values.chain(options).reduce(union)).unwrap_or(Self::ANY.0)
    }

    /// Whether a value whose text is the valid JSON `json` means that, and not the text itself.
    pub fn takes(self, json: &str) -> bool {
        let kind = Self::starting(json.chars().next());
        self.0 & Self::STRING.0 == 0 || self.0 & if kind == Self::STRING.0 { Self::QUOTED } else { kind } != 0
    }
}

impl Offer {
    pub fn new(name: &str, schema: &Value, is_strict: bool, is_enforced: bool) -> Self {
        let types = |parameter| {
            let is_quoted = is_enforced && matches!(Form::of(parameter, schema), Form::Json);
            Types(Types::of(parameter, schema, &mut { MAX_STEPS }) | if is_quoted { Types::QUOTED } else { 0 })
        };
        let properties = schema["properties"].as_object().into_iter().flatten();
        let parameters = properties.map(|(key, parameter)| (key.clone(), types(parameter))).collect();
        Self { name: name.to_owned(), is_strict, is_enforced, parameters }
    }

    /// Roughly the memory that it holds.
    pub fn size_bytes(&self) -> usize {
        self.parameters.keys().map(|key| 64 + key.len()).sum()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.parameters.contains_key(key)
    }

    pub(super) fn types(&self, key: &str) -> Types {
        self.parameters.get(key).copied().unwrap_or(Types::ANY)
    }
}

pub(crate) fn is_name_char(char: char) -> bool {
    char.is_ascii_alphanumeric() || "_-.:/".contains(char)
}
