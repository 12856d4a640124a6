//! The JSON lines that `score` reads.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::lines::{Lines, json_fault};
use crate::text_file;

const FORMAT: &str = r#"each line must be one object, {"text": "…"} or {"tokens": [ids]}"#;

/// What a line asks to have scored.
#[derive(Debug, PartialEq)]
pub enum Sample {
    Text(String),
    Tokens(Vec<u32>),
}

/// The samples in `input`, each with its line number. Blank lines and unknown fields are passed over.
pub fn parse(input: impl Read) -> Result<Vec<(usize, Sample)>> {
    let mut samples = Vec::new();
    for line in Lines::new(text_file::decoded(input)) {
        let (number, line) = line.context("cannot read stdin")?;
        samples.push((number, parse_line(&line).with_context(|| format!("line {number}"))?));
    }
    ensure!(!samples.is_empty(), "stdin holds nothing to score; {FORMAT}");
    Ok(samples)
}

fn parse_line(line: &[u8]) -> Result<Sample> {
    let line = str::from_utf8(line).ok().context("not valid UTF-8; save the file as UTF-8")?;
    let value: Value =
        serde_json::from_str(line).or_else(|error| bail!("not JSON ({}); {FORMAT}", json_fault(&error)))?;
    match (&value["tokens"], &value["text"]) {
        (Value::Array(ids), _) => ids.iter().map(token_id).collect::<Result<_>>().map(Sample::Tokens),
        (Value::Null, Value::String(text)) => Ok(Sample::Text(text.clone())),
        (Value::Null, Value::Null) => bail!(r#"there is no "text" and no "tokens"; {FORMAT}"#),
        (Value::Null, _) => bail!(r#""text" must be a string"#),
        _ => bail!(r#""tokens" must be a list of token ids"#),
    }
}

fn token_id(value: &Value) -> Result<u32> {
    // Data frames write whole numbers as 5.0.
    let id = value.as_f64().filter(|&number| f64::from(number as u32) == number);
    id.map(|number| number as u32).with_context(|| format!("{:.40} is not a token id", value.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_read_alike_however_they_were_saved() {
        let plain = "{\"text\": \"é\"}\n\n{\"id\": 7, \"text\": \"x\", \"tokens\": [1, 2.0]}";
        let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect();
        for input in [
            plain.as_bytes().to_vec(),
            format!("\u{feff}{plain}\n \n").into_bytes(),
            plain.replace('\n', "\r\n").into_bytes(),
            plain.replace('\n', "\r").into_bytes(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            assert_eq!(parse(&input[..]).unwrap(), [(1, Sample::Text("é".into())), (3, Sample::Tokens(vec![1, 2]))]);
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for (line, expected) in [
            (&b"hello"[..], "line 2: not JSON (expected value at column 1)"),
            (b"[1, 2]", r#"line 2: there is no "text""#),
            (br#"{"text": 5}"#, r#"line 2: "text" must be a string"#),
            (br#"{"tokens": "1 2"}"#, r#"line 2: "tokens" must be a list"#),
            (br#"{"tokens": [1, -100]}"#, "line 2: -100 is not a token id"),
            (br#"{"tokens": [1.5]}"#, "line 2: 1.5 is not a token id"),
            (br#"{"tokens": [4294967296]}"#, "line 2: 4294967296 is not a token id"),
            (b"{\"text\": \"caf\xe9\"}", "line 2: not valid UTF-8"),
        ] {
            let error = format!("{:#}", parse(&[b"{\"text\": \"a\"}\n", line].concat()[..]).unwrap_err());
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
