//! A flag on its way from the user's words to clap.

use std::ffi::OsString;

use clap::{Arg, Command};

/// Stands for the positional MODEL among the flags.
pub const MODEL: &str = "--model";

/// A flag and what it is set to.
#[derive(Debug)]
pub struct Flag {
    /// With its dashes.
    pub name: String,
    pub value: Value,
}

#[derive(Debug)]
pub enum Value {
    Text(OsString),
    On,
    /// It only undoes what came before.
    Unset,
}

impl Flag {
    pub fn new(name: &str, value: Value) -> Self {
        Self { name: name.to_owned(), value }
    }
}

/// The command's flag that is spelled `name`.
pub fn own<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| {
        let longs = arg.get_long_and_visible_aliases().unwrap_or_default().into_iter().map(|long| format!("--{long}"));
        longs.chain(arg.get_short().map(|short| format!("-{short}"))).any(|spelling| spelling == name)
    })
}
