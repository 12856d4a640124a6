//! What happens to the arguments of a command that loads a model before clap parses them.
//!
//! Flags come from the command line and from a [`config`] file. Those in [`vllm`]'s spelling become our own or are
//! refused, and of two that set the same thing the later counts.

mod config;
mod flag;
#[cfg(test)]
mod tests;
mod vllm;

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgAction, Command};

use self::flag::{Flag, MODEL, Value, own};

/// Once MODEL is known, the words in a row after one of these are all its values.
const LISTS: [&str; 3] = ["--api-key", "--served-model-name", "--limit-mm-per-prompt"];

/// `arguments`, which start with the program's name, in the spelling that `root` defines.
pub fn in_own_words(mut root: Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    root.build();
    let found = (1..).zip(arguments.iter().skip(1)).find_map(|(at, word)| Some((at, root.find_subcommand(word)?)));
    let Some((at, command)) = found.filter(|(_, command)| own(command, "--config").is_some()) else {
        return Ok(arguments);
    };
    let mut reader = Reader { command, flags: Vec::new(), refusals: Vec::new() };
    let Some(mut positionals) = reader.read_words(&arguments[at + 1..]) else { return Ok(arguments) };
    if let Some(file) = reader.take("--config") {
        reader.read_file(Path::new(&file), !positionals.is_empty())?;
    }
    ensure!(reader.refusals.is_empty(), "{}", reader.refusals.join("\n  "));

    if let Some(model) = reader.take(MODEL) {
        ensure!(positionals.is_empty(), "the model is given twice; a key or a name must follow its own flag");
        positionals.push(model);
    }
    if let Some(revision) = reader.take("--revision") {
        let model = positionals.first_mut().context("--revision needs MODEL")?;
        let names = "--served-model-name";
        if own(command, names).is_some() && reader.flags.iter().all(|flag| flag.name != names) {
            reader.flags.push(Flag::new(names, Value::Text(model.clone())));
        }
        vllm::add_revision(model, &revision)?;
    }

    arguments.truncate(at + 1);
    arguments.extend(reader.flags.into_iter().filter_map(|Flag { name, value }| match value {
        Value::Text(text) => Some([name.into(), text].join(OsStr::new("="))),
        Value::On => Some(name.into()),
        Value::Unset => None,
    }));
    Ok(arguments.into_iter().chain(["--".into()]).chain(positionals).collect())
}

struct Reader<'a> {
    command: &'a Command,
    /// In our spelling.
    flags: Vec<Flag>,
    /// All are told at once, so that a long line is mended in one go.
    refusals: Vec<String>,
}

impl Reader<'_> {
    /// Gives the words that belong to no flag, unless they name a further command.
    fn read_words(&mut self, words: &[OsString]) -> Option<Vec<OsString>> {
        let (mut words, mut positionals) = (words.iter().peekable(), Vec::new());
        while let Some(word) = words.next() {
            if word == "--" {
                positionals.extend(words.by_ref().cloned());
            } else if !is_flag(word) {
                if positionals.is_empty() && self.command.find_subcommand(word).is_some() {
                    return None;
                }
                positionals.push(word.clone());
            } else {
                let has_model = !positionals.is_empty() || self.flags.iter().any(|flag| flag.name == MODEL);
                let read = self.read_flag(word, &mut words, has_model);
                self.refusals.extend(read.err().map(|error| error.to_string()));
            }
        }
        Some(positionals)
    }

    fn read_flag<'w>(
        &mut self,
        word: &OsStr,
        rest: &mut Peekable<impl Iterator<Item = &'w OsString>>,
        has_model: bool,
    ) -> Result<()> {
        let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().unwrap_or_default().to_string_lossy().replace('_', "-");
        if !self.takes_value(&name)? {
            ensure!(parts.next().is_none(), "{name} takes no value");
            return self.set(&name, Value::On);
        }
        let takes_any = own(self.command, &name).is_some_and(Arg::is_allow_hyphen_values_set);
        let value = parts.next().or_else(|| Some(rest.next_if(|word| takes_any || !is_flag(word))?));
        self.set(&name, Value::Text(value.with_context(|| format!("{name} needs a value"))?.to_owned()))?;
        while let Some(more) = rest.next_if(|word| has_model && LISTS.contains(&&*name) && !is_flag(word)) {
            self.set(&name, Value::Text(more.clone()))?;
        }
        Ok(())
    }

    /// Adds the file's flags that the command line has not set.
    fn read_file(&mut self, path: &Path, has_model: bool) -> Result<()> {
        let mut file = Reader { command: self.command, flags: Vec::new(), refusals: Vec::new() };
        for (key, values) in config::read(path)? {
            let name = format!("--{}", key.trim_start_matches('-').replace('_', "-"));
            let read = file.read_entry(&name, values);
            self.refusals.extend(read.err().map(|error| format!("{}: {error}", path.display())));
        }
        let is_set = |name: &str| has_model && name == MODEL || self.flags.iter().any(|flag| flag.name == name);
        file.flags.retain(|flag| !is_set(&flag.name));
        self.flags.extend(file.flags);
        Ok(())
    }

    fn read_entry(&mut self, name: &str, values: Vec<String>) -> Result<()> {
        ensure!(name != "--config", "one file cannot name another");
        let is_on = |text: &str| ["true", "yes", "on"].contains(&&*text.to_lowercase());
        let is_off = |text: &str| ["false", "no", "off"].contains(&&*text.to_lowercase());
        match (self.takes_value(name), &values[..]) {
            (Ok(true), _) => {}
            (Ok(false), [text]) if is_on(text) => return self.set(name, Value::On),
            (Ok(false), [text]) if is_off(text) => {
                return vllm::opposite(name).map_or(Ok(()), |name| self.set(&name, Value::On));
            }
            (Ok(false), _) => bail!("{name} must be true or false"),
            (Err(_), [text]) if is_off(text) && vllm::refusal(name).is_some() => return Ok(()),
            (Err(error), _) => return Err(error),
        }
        // An empty key is most likely an unset variable, and must not leave the server open.
        ensure!(!values.is_empty() || name != "--api-key", "{name} needs a value");
        ensure!(values.len() < 2 || self.is_list(name), "{name} takes one value, not a list");
        values.into_iter().try_for_each(|value| self.set(name, Value::Text(value.into())))
    }

    /// Refuses a flag that the command does not take.
    fn takes_value(&self, name: &str) -> Result<bool> {
        if let Some(arg) = own(self.command, name) {
            return Ok(arg.get_action().takes_values());
        }
        if let Some(takes_value) = vllm::takes_value(self.command, name) {
            return Ok(takes_value);
        }
        if let Some(advice) = vllm::refusal(name) {
            bail!("vLLM's {name} is not supported: {advice}");
        }
        let longs = self.command.get_arguments().filter_map(Arg::get_long_and_visible_aliases).flatten();
        let slips = longs.map(|long| (strsim::osa_distance(name.trim_start_matches('-'), long), long));
        let is_cut = |long: &str| name.len() > 6 && format!("--{long}").starts_with(name);
        match slips.filter(|&(slips, long)| slips <= (long.len() / 4).min(2) || is_cut(long)).min() {
            Some((_, long)) => bail!("there is no flag {name}; did you mean --{long}?"),
            None => {
                bail!("there is no flag {name}; leave it out, or see `warpline {} --help`", self.command.get_name())
            }
        }
    }

    fn set(&mut self, name: &str, value: Value) -> Result<()> {
        for mut flag in vllm::translate(self.command, Flag::new(name, value))? {
            if let Some(long) = own(self.command, &flag.name).and_then(Arg::get_long) {
                flag.name = format!("--{long}");
            }
            if !self.is_list(&flag.name) {
                self.flags.retain(|earlier| earlier.name != flag.name);
            }
            self.flags.push(flag);
        }
        Ok(())
    }

    fn is_list(&self, name: &str) -> bool {
        own(self.command, name).is_some_and(|arg| matches!(arg.get_action(), ArgAction::Append))
    }

    fn take(&mut self, name: &str) -> Option<OsString> {
        let index = self.flags.iter().position(|flag| flag.name == name)?;
        if let Value::Text(text) = self.flags.remove(index).value { Some(text) } else { None }
    }
}

fn is_flag(word: &OsStr) -> bool {
    matches!(word.as_bytes(), [b'-', second, ..] if !second.is_ascii_digit() && *second != b'.')
}
