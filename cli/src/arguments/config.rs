//! The YAML file of `--config`.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::UserMessageFormatter;

use crate::text_file;

/// Each key, with its values as a command line would have them.
pub fn read(path: &Path) -> Result<Vec<(String, Vec<String>)>> {
    let text = text_file::read(path)?;
    // A snippet of the file could show a key.
    let options = || serde_saphyr::options! { with_snippet: false };
    let entries = serde_saphyr::from_str_with_options(&text, options()).and_then(|typed| match typed {
        None => Ok(Vec::new()),
        Some(typed) => serde_saphyr::with_deserializer_from_str_with_options(&text, options(), |yaml| {
            yaml.deserialize_map(AsWritten(typed))
        }),
    });
    let entries = entries.map_err(|error| anyhow!(error.render_with_formatter(&UserMessageFormatter)));
    entries.with_context(|| format!("{} must be YAML with a `flag: value` on each line", path.display()))
}

/// Reads the file again, knowing each value's type, so that a key `0123` or a name `1.10` stays as it was written.
struct AsWritten(Map<String, Value>);

impl<'de> Visitor<'de> for AsWritten {
    type Value = Vec<(String, Vec<String>)>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("flags and their values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            let values = match self.0.get(&key) {
                Some(Value::Null) => map.next_value().map(|IgnoredAny| Vec::new()),
                Some(object @ Value::Object(_)) => map.next_value().map(|IgnoredAny| vec![object.to_string()]),
                Some(Value::Array(_)) => map.next_value(),
                _ => map.next_value().map(|text| vec![text]),
            };
            entries.push((key, values?));
        }
        Ok(entries)
    }
}
