//! Reading a checkpoint's small files, with errors that name the file, the key and the value.

use std::fmt::Display;
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{Error, Result};

/// Refuses what `git clone` leaves in place of a large file when Git LFS is not installed.
pub(crate) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version ") && bytes.len() < 1024 {
        return Err(Error::in_file(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok(())
}

/// The text of a file without its byte order mark, or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    let bytes = match std::fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        Err(error) => return Err(Error::in_file(path, format!("cannot be read: {error}"))),
    };
    refuse_lfs_pointer(path, &bytes)?;
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        _ => Err(Error::in_file(path, "this is not UTF-8 text; save it as UTF-8")),
    }
}

/// A file that holds a JSON object.
pub(crate) struct JsonFile {
    path: PathBuf,
    object: Map<String, Value>,
}

impl JsonFile {
    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        read_text(path)?.map(|text| Self::parse(path, &text)).transpose()
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        match serde_json::from_str(text) {
            Ok(object) => Ok(Self { path: path.to_owned(), object }),
            Err(error) => Err(Error::in_file(path, format!("this is not a valid JSON object: {error}"))),
        }
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields { path: &self.path, prefix: String::new(), object: &self.object }
    }
}

/// An object somewhere in a [`JsonFile`]. The getters treat null as absent.
#[derive(Clone)]
pub(crate) struct Fields<'a> {
    path: &'a Path,
    prefix: String,
    object: &'a Map<String, Value>,
}

impl<'a> Fields<'a> {
    /// Whether the key is there, even as null.
    pub fn has(&self, key: &str) -> bool {
        self.object.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.object.keys().map(String::as_str)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.object.get(key).filter(|value| !value.is_null())
    }

    /// An error that shows the value of `key`, then `why`.
    pub fn refuse(&self, key: &str, why: impl Display) -> Error {
        let mut value = self.object.get(key).map_or("missing".to_owned(), Value::to_string);
        if let Some((cut, _)) = value.char_indices().nth(120) {
            value.replace_range(cut.., "...");
        }
        Error::in_file(self.path, format!("`{}{}` is {value}; {why}", self.prefix, key.escape_debug()))
    }

    /// Unwraps what a getter returned for `key`.
    pub fn require<T>(&self, key: &str, getter: impl FnOnce(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?.ok_or_else(|| self.refuse(key, "it is required"))
    }

    pub fn typed<T>(&self, key: &str, kind: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.get(key)
            .map(|value| convert(value).ok_or_else(|| self.refuse(key, format!("expected {kind}"))))
            .transpose()
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    /// A number that is zero or more, and that an f32 can hold.
    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number from 0 to 1e30", |value| value.as_f64().filter(|x| (0.0..=1e30).contains(x)))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number from 1e-30 to 1e30", |value| value.as_f64().filter(|x| (1e-30..=1e30).contains(x)))
    }

    pub fn integer(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let kind = format!("a whole number from {} to {}", range.start(), range.end());
        self.typed(key, &kind, |value| whole(value).filter(|x| range.contains(x)))
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let nested =
            |object| Self { path: self.path, prefix: format!("{}{}.", self.prefix, key.escape_debug()), object };
        Ok(self.typed(key, "an object", Value::as_object)?.map(nested))
    }
}

/// `4` and `4.0` are the same number.
pub(crate) fn whole(value: &Value) -> Option<usize> {
    value.as_f64().filter(|x| *x >= 0.0 && x.fract() == 0.0).map(|x| x as usize)
}
