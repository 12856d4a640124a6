//! The lines of a batch, one at a time.

use std::collections::HashMap;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::lines::{Lines, json_fault};
use crate::text_file;

/// The server's limit for a body.
const MAX_LINE_BYTES: usize = 32 << 20;
const FORMAT: &str = r#"a line is {"custom_id": "…", "method": "POST", "url": "/v1/chat/completions", "body": {…}}"#;

/// What ties a result to its line.
pub struct Label {
    pub line: usize,
    /// Null if the line has none.
    pub custom_id: Value,
    /// Of the model's name and what the line says, wherever it stands and however it is spaced.
    pub digest: u128,
}

pub struct Request {
    pub url: String,
    pub body: Map<String, Value>,
}

impl Request {
    pub fn model(&self) -> Option<&str> {
        self.body.get("model").and_then(Value::as_str)
    }
}

/// Each line that is not blank, with its request or the reason why it is none.
pub struct Input {
    path: PathBuf,
    lines: Lines<Box<dyn BufRead>>,
    model: String,
    /// How often each `custom_id` has come, or each line that has none.
    seen: HashMap<u128, u32>,
}

impl Input {
    pub fn open(path: &Path, model: &str) -> Result<Self> {
        let is_file = path.metadata().with_context(|| text_file::cannot_read(path))?.is_file();
        ensure!(is_file, "{} is not a plain file, and the input is read twice", path.display());
        let lines = Lines::cut_at(Box::new(text_file::open(path)?) as Box<dyn BufRead>, MAX_LINE_BYTES + 1);
        Ok(Self { path: path.to_owned(), lines, model: model.to_owned(), seen: HashMap::new() })
    }

    fn read(&mut self, line: usize, text: &[u8]) -> (Label, Result<Request, String>) {
        let json = if text.len() > MAX_LINE_BYTES {
            Err(format!("it is over the limit of {} MiB", MAX_LINE_BYTES >> 20))
        } else {
            serde_json::from_slice::<Value>(text)
                .map_err(|error| format!("it is not JSON in UTF-8 ({}); {FORMAT}", json_fault(&error)))
        };
        let id =
            json.as_ref().ok().and_then(|json| json.get("custom_id")).filter(|id| id.is_string() || id.is_number());
        let custom_id = id.cloned().unwrap_or_default();
        let content = json.as_ref().map_or_else(|_| digest(&[text]), |json| digest(&[json.to_string().as_bytes()]));
        let count = self.seen.entry(id.map_or(content, |id| digest(&[id.to_string().as_bytes()]))).or_default();
        *count += 1;
        let digest = digest(&[&content.to_le_bytes(), &count.to_le_bytes(), self.model.as_bytes()]);
        let request = json.and_then(|json| match (&custom_id, *count) {
            (Value::Null, _) => Err(format!(r#"it has no "custom_id"; {FORMAT}"#)),
            (_, 1) => request(json),
            _ => Err(r#"an earlier line has the same "custom_id""#.to_owned()),
        });
        (Label { line, custom_id, digest }, request)
    }
}

impl Iterator for Input {
    type Item = Result<(Label, Result<Request, String>)>;

    fn next(&mut self) -> Option<Self::Item> {
        let line = self.lines.next()?.with_context(|| text_file::cannot_read(&self.path));
        Some(line.map(|(number, text)| self.read(number, &text)))
    }
}

fn request(mut json: Value) -> Result<Request, String> {
    let is_post =
        json["method"].as_str().map_or(json["method"].is_null(), |method| method.eq_ignore_ascii_case("POST"));
    match (json["url"].take(), json["body"].take()) {
        _ if !is_post => Err(r#"its "method" must be "POST""#.to_owned()),
        (Value::String(url), Value::Object(body)) => Ok(Request { url, body }),
        (Value::String(_), _) => Err(format!(r#"its "body" must be an object; {FORMAT}"#)),
        _ => Err(format!(r#"it has no "url"; {FORMAT}"#)),
    }
}

fn digest(parts: &[&[u8]]) -> u128 {
    let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    u128::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"))
}
