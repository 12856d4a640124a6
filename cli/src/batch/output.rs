//! The results of a batch. A row's `id` holds the digest of its line, so the file itself says what it answers.

use std::collections::HashSet;
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use super::input::Label;
use crate::lines::BYTE_ORDER_MARK;
use crate::text_file::cannot_read;

const ID_PREFIX: &str = "batch_req_";

pub struct Output {
    path: PathBuf,
    file: File,
    pub errors: usize,
    pub first_error: Option<String>,
}

/// What matters of a row from an earlier run.
#[derive(Deserialize)]
struct Row {
    id: String,
    error: Option<Value>,
}

impl Output {
    /// Takes the digests of the rows that are there out of `missing`. Changes nothing unless all were in it.
    pub fn open(path: &Path, missing: &mut HashSet<u128>) -> Result<Self> {
        let file = OpenOptions::new().append(true).create(true).open(path).with_context(|| cannot_write(path))?;
        let mut output = Self { path: path.to_owned(), file, errors: 0, first_error: None };
        if output.file.metadata()?.is_file() {
            // Some network file systems have no locks, and that need not stop a batch.
            if let Err(TryLockError::WouldBlock) = output.file.try_lock() {
                bail!("another run is writing {}", path.display());
            }
            output.resume(missing)?;
        }
        Ok(output)
    }

    fn resume(&mut self, missing: &mut HashSet<u128>) -> Result<()> {
        let path = self.path.clone();
        let mut reader = BufReader::new(File::open(&path).with_context(|| cannot_read(&path))?);
        let (mut line, mut number, mut length) = (Vec::new(), 0, 0);
        while reader.read_until(b'\n', &mut line).with_context(|| cannot_read(&path))? > 0 {
            number += 1;
            let is_ended = line.ends_with(b"\n");
            match serde_json::from_slice::<Row>(line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line)) {
                Ok(row) if digest_in(&row.id).is_some_and(|digest| missing.remove(&digest)) => {
                    row.error.inspect(|error| self.count(error));
                }
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(_) if !is_ended && starts_as_row(&line) => {
                    return self.file.set_len(length).with_context(|| cannot_write(&path));
                }
                _ => bail!(
                    "{} is left as it is: its line {number} is not a result of this input and model\n  \
                     name another output; or, if you changed a request, delete its row from this one",
                    path.display()
                ),
            }
            if !is_ended {
                return self.file.write_all(b"\n").with_context(|| cannot_write(&path));
            }
            length += line.len() as u64;
            line.clear();
        }
        Ok(())
    }

    /// Writes what a route answered.
    pub fn answer(&mut self, label: &Label, status: u16, body: &[u8]) -> Result<()> {
        let mut error = Value::Null;
        if status != 200 {
            let cause = &serde_json::from_slice::<Value>(body)?["error"];
            let code = cause["code"].as_str().or(cause["type"].as_str());
            error = error_of(label, code.unwrap_or_default(), cause["message"].as_str().unwrap_or_default());
        }
        let start = format!(r#"{{"status_code":{status},"request_id":"req_{:032x}","body":"#, label.digest);
        self.write(label, &[start.as_bytes(), body, b"}"].concat(), &error)
    }

    /// Writes why a line is no request.
    pub fn refuse(&mut self, label: &Label, cause: &str) -> Result<()> {
        self.write(label, b"null", &error_of(label, "invalid_line", cause))
    }

    /// One write for each row, so that an interruption loses none that has finished.
    fn write(&mut self, Label { custom_id, digest, .. }: &Label, response: &[u8], error: &Value) -> Result<()> {
        let start = format!(r#"{{"id":"{ID_PREFIX}{digest:032x}","custom_id":{custom_id},"response":"#);
        let row = [start.as_bytes(), response, format!(",\"error\":{error}}}\n").as_bytes()].concat();
        if !error.is_null() {
            self.count(error);
        }
        self.file.write_all(&row).with_context(|| cannot_write(&self.path))
    }

    fn count(&mut self, error: &Value) {
        self.errors += 1;
        self.first_error
            .get_or_insert_with(|| error["message"].as_str().unwrap_or_default().chars().take(300).collect());
    }
}

fn error_of(label: &Label, code: &str, cause: &str) -> Value {
    json!({"code": code, "message": format!("line {}: {cause}", label.line)})
}

fn digest_in(id: &str) -> Option<u128> {
    u128::from_str_radix(id.strip_prefix(ID_PREFIX)?, 16).ok()
}

fn starts_as_row(line: &[u8]) -> bool {
    format!(r#"{{"id":"{ID_PREFIX}"#).bytes().zip(line).all(|(expected, &byte)| byte == expected)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
