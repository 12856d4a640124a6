//! When and how a report was made.

use std::fmt::{self, Display};

use anyhow::Result;
use chrono::{SecondsFormat, Utc};
use serde::Serialize;

use crate::terminal;

/// Reports get passed around, so the values of these are left out.
const SECRET_FLAGS: [&str; 2] = ["--api-key", "--rank-secret"];
const HIDDEN: &str = "HIDDEN";

#[derive(Serialize)]
pub struct Origin {
    date: String,
    command: String,
}

#[derive(Serialize)]
struct Dated<'a, R> {
    #[serde(flatten)]
    report: R,
    #[serde(flatten)]
    origin: &'a Origin,
}

impl Origin {
    pub fn now() -> Self {
        let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
        Self { date: Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true), command: command(words) }
    }

    /// The report's fields, then `date` and `command`.
    pub fn beside(&self, report: impl Serialize) -> impl Serialize {
        Dated { report, origin: self }
    }

    pub fn print(&self, report: &(impl Serialize + Display), as_json: bool) -> Result<()> {
        if as_json { terminal::print_json(&self.beside(report)) } else { terminal::print(&format!("{self}\n{report}")) }
    }
}

impl Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.date, self.command)
    }
}

fn command(words: impl Iterator<Item = String>) -> String {
    let is_secret = |flag: &str| SECRET_FLAGS.contains(&&*flag.replace('_', "-"));
    let (mut line, mut follows_secret_flag) = ("warpline".to_owned(), false);
    for word in words {
        let password = word.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1)));
        let shown = match (word.split_once('='), password) {
            _ if follows_secret_flag => HIDDEN.to_owned(),
            (Some((flag, _)), _) if is_secret(flag) => format!("{flag} {HIDDEN}"),
            (_, Some((scheme, host))) => quoted(&format!("{scheme}://{HIDDEN}@{host}")),
            _ => quoted(&word),
        };
        follows_secret_flag = is_secret(&word);
        line = format!("{line} {shown}");
    }
    line
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).expect("an argument has no NUL").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_can_be_pasted_and_holds_no_secret() {
        let words =
            ["bench", "my model", "--api-key", "s3", "--rank_secret=s3", "--url", "http://me:s3@host", "--json"];
        assert_eq!(
            command(words.into_iter().map(String::from)),
            "warpline bench 'my model' --api-key HIDDEN --rank_secret HIDDEN --url http://HIDDEN@host --json"
        );
    }
}
