//! Reading what the user says, from a line editor or a pipe.

use std::io::{self, IsTerminal, StdinLock};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, DefaultEditor};

use crate::lines::Lines;
use crate::terminal;

/// What a line of input means.
#[derive(Debug, PartialEq)]
pub enum Line<'a> {
    Blank,
    Message(&'a str),
    /// Without a text, the chat template's own system message applies again.
    System(Option<&'a str>),
    Reset,
    Save(&'a str),
    Load(&'a str),
    Help,
    Exit,
    Unknown(&'a str),
}

impl<'a> Line<'a> {
    pub fn parse(line: &'a str) -> Self {
        let (word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        match word.strip_prefix('/') {
            _ if word.is_empty() => Self::Blank,
            Some("system") => Self::System(Some(rest.trim()).filter(|text| !text.is_empty())),
            Some("reset") => Self::Reset,
            Some("save") => Self::Save(rest.trim()),
            Some("load") => Self::Load(rest.trim()),
            Some("help" | "?") => Self::Help,
            Some("exit" | "quit") => Self::Exit,
            Some(name) if name.chars().all(char::is_alphabetic) => Self::Unknown(name),
            _ => Self::Message(line),
        }
    }
}

/// Where lines come from.
pub enum Input {
    Editor { editor: Box<DefaultEditor>, history: Option<PathBuf> },
    Pipe(Lines<StdinLock<'static>>),
}

impl Input {
    pub fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe(Lines::new(io::stdin().lock())));
        }
        // Editing on the terminal itself keeps the prompt out of a redirected stdout.
        let config = rustyline::Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let mut editor = Box::new(DefaultEditor::with_config(config).context("cannot use the terminal")?);
        let history = history_file();
        if let Some(path) = &history {
            // The first chat has no history yet.
            let _ = editor.load_history(path);
        }
        Ok(Self::Editor { editor, history })
    }

    pub fn is_interactive(&self) -> bool {
        matches!(self, Self::Editor { .. })
    }

    /// The next line without its ending, or `None` at the end of the input.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        let (editor, history) = match self {
            Self::Editor { editor, history } => (editor, history),
            Self::Pipe(lines) => return next_piped(lines),
        };
        loop {
            match editor.readline("> ") {
                Ok(line) => {
                    if let Some(Err(error)) = history.as_ref().map(|path| editor.append_history(path)) {
                        terminal::note(&format!("[the history cannot be saved: {error}]"));
                        *history = None;
                    }
                    return Ok(Some(line));
                }
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => terminal::note("[/exit or Ctrl-D leaves]"),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    terminal::note("[that was not UTF-8; check the terminal's encoding]");
                }
                Err(error) => return Err(error).context("cannot read from the terminal"),
            }
        }
    }
}

fn next_piped(lines: &mut Lines<StdinLock>) -> Result<Option<String>> {
    for line in lines {
        let (number, bytes) = line.context("cannot read stdin")?;
        match String::from_utf8(bytes) {
            // Most lines of UTF-16 are valid UTF-8 too, with a NUL beside each letter.
            Ok(text) if !text.contains('\0') => return Ok(Some(text)),
            _ => terminal::note(&format!("[not sent: line {number} is not UTF-8 text]")),
        }
    }
    Ok(None)
}

/// Where typed lines are kept between chats. An empty `WARPLINE_HISTORY` keeps none.
fn history_file() -> Option<PathBuf> {
    if let Some(path) = env::var_os("WARPLINE_HISTORY") {
        return (!path.is_empty()).then(|| path.into());
    }
    let state = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let folder = state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("warpline");
    fs::create_dir_all(&folder).ok()?;
    Some(folder.join("history"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slash_and_a_word_is_a_command() {
        for (line, meaning) in [
            ("  ", Line::Blank),
            (" /reset ", Line::Reset),
            ("/system  Be brief. ", Line::System(Some("Be brief."))),
            ("/system", Line::System(None)),
            ("/rest", Line::Unknown("rest")),
            ("/usr/bin holds what?", Line::Message("/usr/bin holds what?")),
            ("  indented /exit", Line::Message("  indented /exit")),
        ] {
            assert_eq!(Line::parse(line), meaning);
        }
    }
}
