//! JSON within an allowance of memory, which its length in bytes says little about.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 100;

// What each part of a value takes besides its text, in units of 72 bytes.
const SCALAR: usize = 1;
const STRING: usize = 2;
const CONTAINER: usize = 6;

/// How many more values may be held, where a string or a key counts as two, and an array or an object as six.
pub(crate) struct Allowance(Option<usize>);

impl Allowance {
    pub fn new(values: usize) -> Self {
        Self(Some(values))
    }

    /// Whether more was taken than there was.
    pub fn is_spent(&self) -> bool {
        self.0.is_none()
    }

    /// Takes what a copy of `value` would need.
    pub fn take(&mut self, value: &Value) {
        match value {
            Value::String(_) => self.spend(STRING),
            Value::Array(items) => {
                self.spend(CONTAINER);
                items.iter().for_each(|item| self.take(item));
            }
            Value::Object(members) => {
                self.spend(CONTAINER + STRING * members.len());
                members.values().for_each(|member| self.take(member));
            }
            _ => self.spend(SCALAR),
        }
    }

    /// Parses until the allowance is spent, which is then an error.
    pub fn parse(&mut self, bytes: &[u8]) -> serde_json::Result<Value> {
        let mut deserializer = serde_json::Deserializer::from_slice(bytes);
        let value = Reader { allowance: self, depth: 0 }.deserialize(&mut deserializer)?;
        deserializer.end().map(|()| value)
    }

    fn spend(&mut self, values: usize) {
        self.0 = self.0.and_then(|left| left.checked_sub(values));
    }
}

/// What is wrong with something that has spent an allowance of `values`.
pub(crate) fn too_many(values: usize) -> String {
    format!(
        "holds more than {values} values, where a string or key counts as {STRING} and an array or object as {CONTAINER}"
    )
}

/// The bytes in all strings and keys.
pub(crate) fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(members) => members.iter().map(|(key, member)| key.len() + text_bytes(member)).sum(),
        _ => 0,
    }
}

/// About the length of these bytes as a JSON string.
pub(crate) fn escaped_bytes(text: &[u8]) -> usize {
    let escaped = |byte: &u8| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..b' ' => 6,
        _ => 1,
    };
    text.iter().map(escaped).sum()
}

struct Reader<'a> {
    allowance: &'a mut Allowance,
    depth: usize,
}

impl Reader<'_> {
    fn spend<E: de::Error>(&mut self, values: usize) -> Result<(), E> {
        self.allowance.spend(values);
        if self.allowance.is_spent() { Err(E::custom("too many values")) } else { Ok(()) }
    }

    fn scalar<E: de::Error>(mut self, value: impl Into<Value>) -> Result<Value, E> {
        self.spend(SCALAR).map(|()| value.into())
    }

    fn open<E: de::Error>(&mut self) -> Result<(), E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format_args!("is nested more than {MAX_DEPTH} levels deep")));
        }
        self.spend(CONTAINER)
    }

    fn inner(&mut self) -> Reader<'_> {
        Reader { allowance: self.allowance, depth: self.depth + 1 }
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        self.scalar(())
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<Value, E> {
        self.scalar(flag)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Value, E> {
        self.scalar(number)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Value, E> {
        self.scalar(number)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value, E> {
        self.scalar(number)
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<Value, E> {
        self.spend(STRING).map(|()| text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut access: A) -> Result<Value, A::Error> {
        self.open()?;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self.inner())? {
            items.push(item);
        }
        items.shrink_to_fit();
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut access: A) -> Result<Value, A::Error> {
        self.open()?;
        let mut members = Map::new();
        while let Some(key) = access.next_key()? {
            self.spend(STRING)?;
            members.insert(key, access.next_value_seed(self.inner())?);
        }
        Ok(members.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsing_and_copying_take_the_same() {
        let text = br#"{"a": [1, -2, 0.5, null, true, "b"], "$serde_json::private::RawValue": "[1]"}"#;
        let value = Allowance::new(25).parse(text).unwrap();
        for (values, is_spent) in [(25, false), (24, true)] {
            let (mut parsing, mut copying) = (Allowance::new(values), Allowance::new(values));
            copying.take(&value);
            assert_eq!(
                (parsing.parse(text).is_err(), parsing.is_spent(), copying.is_spent()),
                (is_spent, is_spent, is_spent)
            );
        }
    }

    #[test]
    fn a_string_is_never_parsed_as_json_of_its_own() {
        let value = Allowance::new(99).parse(br#"{"$serde_json::private::RawValue": "[1]"}"#).unwrap();
        assert_eq!(value["$serde_json::private::RawValue"], "[1]");
    }
}
