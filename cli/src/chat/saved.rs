//! A conversation in a file, as the `messages` of OpenAI's chat completions.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::reply::message;
use crate::text_file;

const FORMAT: &str =
    r#"it must hold a list like [{"role": "user", "content": "…"}], or an object with that as "messages""#;

pub fn write(file: &str, system: Option<&str>, messages: &[Value]) -> Result<()> {
    let all = Value::from_iter(system.map(|text| message("system", text)).iter().chain(messages).cloned());
    fs::write(path(file)?, format!("{all:#}\n")).with_context(|| format!("cannot write {file}"))
}

/// The system message, and the others.
pub fn read(file: &str) -> Result<(Option<String>, Vec<Value>)> {
    let text = text_file::read(&path(file)?)?;
    let json: Value = serde_json::from_str(&text).with_context(|| format!("{file} is not one JSON value"))?;
    let list = json.get("messages").unwrap_or(&json).as_array().with_context(|| format!("{file}: {FORMAT}"))?;
    let (mut system, mut messages) = (Vec::new(), Vec::new());
    for (number, saved) in (1..).zip(list) {
        let at = || format!("message {number} of {file}");
        match (saved["role"].as_str().unwrap_or_default(), content(saved).with_context(at)?) {
            ("system" | "developer", text) if messages.is_empty() => system.push(text),
            (role @ ("user" | "assistant"), text) => messages.push(message(role, &text)),
            _ => bail!(r#"{}: "role" must be "user" or "assistant", or at the start "system""#, at()),
        }
    }
    Ok(((!system.is_empty()).then(|| system.join("\n\n")), messages))
}

fn content(message: &Value) -> Result<String> {
    ensure!(message["tool_calls"][0].is_null(), "it calls a tool, and this chat has none");
    let text = match &message["content"] {
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>().map(|texts| texts.join("\n"))
        }
        other => other.as_str().map(str::to_owned),
    };
    text.context(r#""content" must be a string, or parts that are all text"#)
}

/// No shell has read the line, so quotes around the name and a leading `~` are taken care of here.
fn path(file: &str) -> Result<PathBuf> {
    let file = file.trim_matches(['"', '\'']);
    ensure!(!file.is_empty(), "name a file after the command, such as chat.json");
    Ok(file.strip_prefix("~/").zip(env::home_dir()).map_or_else(|| file.into(), |(rest, home)| home.join(rest)))
}
