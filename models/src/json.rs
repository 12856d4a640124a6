//! Reading a checkpoint's small files, with errors that name the file, the key and the value.

use std::collections::BTreeMap;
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

/// What Python writes for numbers that JSON has no word for.
const NON_FINITE: [&str; 3] = ["Infinity", "-Infinity", "NaN"];
/// The only key of the object that transformers 5 writes in place of such a word.
const NON_FINITE_KEY: &str = "__float__";

/// Gives Python's bare words the form that is valid JSON. They then matter only to whoever asks for their key.
fn wrap_non_finite(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let (mut copied, mut is_in_string, mut is_escaped) = (0, false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            b'I' | b'-' | b'N' if !is_in_string && at >= copied => {
                if let Some(word) = NON_FINITE.into_iter().find(|word| text[at..].starts_with(word)) {
                    json += &format!(r#"{}{{"{NON_FINITE_KEY}":"{word}"}}"#, &text[copied..at]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
    }
    json + &text[copied..]
}

fn non_finite(value: &Value) -> Option<&'static str> {
    NON_FINITE.into_iter().find(|word| value[NON_FINITE_KEY] == *word)
}

/// A file that holds a JSON object.
pub(crate) struct JsonFile {
    path: PathBuf,
    object: Map<String, Value>,
    /// What the file calls the keys, if the object was translated from it.
    origins: BTreeMap<String, String>,
}

impl JsonFile {
    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        read_text(path)?.map(|text| Self::parse(path, &text)).transpose()
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        match serde_json::from_str(&wrap_non_finite(text)) {
            Ok(object) => Ok(Self::of(path, object, BTreeMap::new())),
            Err(error) => Err(Error::in_file(path, format!("this is not a valid JSON object: {error}"))),
        }
    }

    pub fn of(path: &Path, object: Map<String, Value>, origins: BTreeMap<String, String>) -> Self {
        Self { path: path.to_owned(), object, origins }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields { file: self, prefix: String::new(), object: &self.object, defaults: None }
    }
}

/// An object somewhere in a [`JsonFile`]. The getters treat null as absent.
#[derive(Clone)]
pub(crate) struct Fields<'a> {
    file: &'a JsonFile,
    prefix: String,
    object: &'a Map<String, Value>,
    defaults: Option<&'a Value>,
}

impl<'a> Fields<'a> {
    /// The same object, in which a key that is missing has its value in `defaults`.
    pub fn with_defaults(self, defaults: &'a Value) -> Self {
        Self { defaults: Some(defaults), ..self }
    }

    fn find(&self, key: &str) -> Option<&'a Value> {
        self.object.get(key).or_else(|| self.defaults?.get(key))
    }

    /// Whether the key is there, even as null.
    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.object.keys().map(String::as_str)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.find(key).filter(|value| !value.is_null())
    }

    /// An error that shows the value of `key`, then `why`.
    pub fn refuse(&self, key: &str, why: impl Display) -> Error {
        let show = |value: &Value| non_finite(value).map_or_else(|| value.to_string(), str::to_owned);
        let mut value = self.find(key).map_or("missing".to_owned(), show);
        if let Some((cut, _)) = value.char_indices().nth(120) {
            value.replace_range(cut.., "...");
        }
        let key = format!("{}{}", self.prefix, key.escape_debug());
        Error::in_file(&self.file.path, format!("`{}` is {value}; {why}", self.file.origins.get(&key).unwrap_or(&key)))
    }

    /// Unwraps what a getter returned for `key`.
    pub fn require<T>(&self, key: &str, getter: impl FnOnce(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?.ok_or_else(|| self.refuse(key, "it is required"))
    }

    pub fn typed<T>(&self, key: &str, kind: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let read = |value| non_finite(value).is_none().then(|| convert(value)).flatten();
        self.get(key).map(|value| read(value).ok_or_else(|| self.refuse(key, format!("expected {kind}")))).transpose()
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
        let nested = |object| Self {
            file: self.file,
            prefix: format!("{}{}.", self.prefix, key.escape_debug()),
            object,
            defaults: None,
        };
        Ok(self.typed(key, "an object", Value::as_object)?.map(nested))
    }
}

/// `4` and `4.0` are the same number.
pub(crate) fn whole(value: &Value) -> Option<usize> {
    value.as_f64().filter(|x| *x >= 0.0 && x.fract() == 0.0).map(|x| x as usize)
}
