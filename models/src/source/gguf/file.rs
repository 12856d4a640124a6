//! The GGUF container: keys and tensors, in one file or in several parts.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{GGUFHeader, Metadata, MetadataValue, TensorInfo};
use serde_json::Value;

use super::kind::Kind;
use crate::json::{Fields, JsonFile};
use crate::source::mapped::MappedFile;
use crate::{Error, Result};

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
/// Longer lists are the tokenizer's, and are not copied among the [keys](File::keys).
const MOST_LISTED: usize = 1 << 10;

pub(crate) struct File {
    metadata: Metadata,
    keys: JsonFile,
    pub(super) tensors: BTreeMap<String, Tensor>,
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// With the inputs last, as in safetensors.
    pub shape: Vec<usize>,
    pub(super) file: Arc<MappedFile>,
    pub(super) span: Range<usize>,
}

/// The names of all `count` parts of a split file, if `first` is named as the first of them.
pub(crate) fn part_names(first: &str, count: usize) -> Option<impl Iterator<Item = String>> {
    let stem = first.strip_suffix(&format!("-00001-of-{count:05}.gguf"))?;
    Some((1..=count).map(move |part| format!("{stem}-{part:05}-of-{count:05}.gguf")))
}

impl File {
    pub fn open(path: &Path) -> Result<Self> {
        let mut whole = Self::open_part(path, "no such file")?;
        let keys = whole.keys.fields();
        let count = keys.integer("split.count", 0..=u16::MAX.into())?.unwrap_or(1);
        if count <= 1 {
            return Ok(whole);
        }
        let first =
            format!("give the first of the model's {count} parts, whose name ends in -00001-of-{count:05}.gguf");
        let names = path.file_name().and_then(|name| part_names(name.to_str()?, count));
        for (index, name) in names.ok_or_else(|| Error::in_file(path, first))?.enumerate().skip(1) {
            let missing = format!("this part is missing; all {count} must lie in one folder");
            let mut part = Self::open_part(&path.with_file_name(name), &missing)?;
            part.keys().integer("split.no", index..=index)?;
            whole.tensors.append(&mut part.tensors);
        }
        keys.integer("split.no", 0..=0)?;
        keys.integer("split.tensors.count", whole.tensors.len()..=whole.tensors.len())?;
        Ok(whole)
    }

    fn open_part(path: &Path, missing: &str) -> Result<Self> {
        let file = Arc::new(MappedFile::open(path.to_owned(), missing)?);
        let length = file.map.len();
        let cut = |end: &str| Error::damaged(path, format!("the file is cut short: its {length} bytes end {end}"));
        let invalid = |error| match error {
            GGUFError::Io(_) | GGUFError::UnexpectedEof => cut("inside its header"),
            GGUFError::InvalidMagic { .. } => Error::damaged(path, "this is not a GGUF file"),
            GGUFError::UnsupportedVersion(version) if version.swap_bytes() < 256 => {
                Error::in_file(path, "this GGUF file is big-endian; use a little-endian one")
            }
            GGUFError::UnsupportedVersion(version) => {
                Error::in_file(path, format!("this is GGUF version {version}; versions 2 and 3 are supported"))
            }
            error => Error::damaged(path, format!("this is not a valid GGUF file ({})", printable(error))),
        };
        let (start, mut rest) = file.map.split_first_chunk::<24>().ok_or_else(|| cut("inside its header"))?;
        // The third version added only the choice of byte order.
        let mut start = *start;
        start[4] += u8::from(start[4..8] == [2, 0, 0, 0]);
        let header = GGUFHeader::read_from(&mut &start[..]).map_err(invalid)?;
        header.validate_comprehensive().map_err(invalid)?;
        let metadata = Metadata::read_from(&mut rest, header.metadata_kv_count).map_err(invalid)?;
        let infos = (0..header.tensor_count).map(|_| read_info(&mut rest)).collect::<Option<Vec<_>>>();
        let infos = infos.ok_or_else(|| Error::damaged(path, "its list of tensors is cut short or damaged"))?;
        let data_start = (length - rest.len()).next_multiple_of(metadata.tensor_alignment().map_err(invalid)?);

        let mut tensors = BTreeMap::new();
        for TensorInfo { name, dimensions, tensor_type, offset, .. } in infos {
            let (shown, shape) =
                (printable(&name), dimensions.iter().rev().map(|&size| size as usize).collect::<Vec<_>>());
            let kind = Kind::of(tensor_type).map_err(|why| Error::in_file(path, format!("tensor {shown} {why}")))?;
            let misshapen = || Error::damaged(path, format!("tensor {shown} cannot be {kind} of shape {shape:?}"));
            let (start, bytes) =
                (data_start.saturating_add(offset as usize), kind.bytes(&shape).ok_or_else(misshapen)?);
            let end = start.checked_add(bytes).filter(|&end| end <= length);
            let span = start..end.ok_or_else(|| cut(&format!("before tensor {shown} does")))?;
            if tensors.insert(name.clone(), Tensor { name, kind, shape, file: file.clone(), span }).is_some() {
                return Err(Error::damaged(path, format!("there are two tensors {shown}")));
            }
        }
        let mut in_order: Vec<_> = tensors.values().collect();
        in_order.sort_by_key(|tensor| tensor.span.start);
        if let Some([first, second]) =
            in_order.array_windows().find(|[first, second]| first.span.end > second.span.start)
        {
            let (first, second) = (printable(&first.name), printable(&second.name));
            return Err(Error::damaged(path, format!("tensors {first} and {second} overlap")));
        }
        let keys = metadata.iter().map(|(key, value)| (key.clone(), to_json(value, true))).collect();
        Ok(Self { keys: JsonFile::of(path, keys, BTreeMap::new()), metadata, tensors })
    }

    /// Of the first part.
    pub fn path(&self) -> &Path {
        self.keys.path()
    }

    pub fn keys(&self) -> Fields<'_> {
        self.keys.fields()
    }

    pub fn texts(&self, key: &str) -> Result<Vec<&str>> {
        self.list(key, "strings", MetadataValue::as_str)
    }

    /// Empty if there is no such key.
    pub fn numbers(&self, key: &str) -> Result<Vec<f64>> {
        if self.keys().has(key) {
            self.list(key, "numbers", |value| to_json(value, false).as_f64())
        } else {
            Ok(Vec::new())
        }
    }

    fn list<'a, T>(&'a self, key: &str, of: &str, read: impl Fn(&'a MetadataValue) -> Option<T>) -> Result<Vec<T>> {
        let items = match self.metadata.get(key) {
            Some(MetadataValue::Array(list)) => list.iter().map(read).collect(),
            _ => None,
        };
        items.ok_or_else(|| self.keys().refuse(key, format!("expected a list of {of}")))
    }

    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let missing = || Error::in_file(self.path(), format!("tensor {name} is missing; the file's keys call for it"));
        self.find(name).ok_or_else(missing)
    }
}

/// The library's own reader would refuse a type that is new to it without naming the tensor.
fn read_info(rest: &mut &[u8]) -> Option<TensorInfo> {
    let number = |rest: &mut &[u8], bytes: usize| {
        Some(rest.split_off(..bytes)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    };
    let length = number(rest, 8).filter(|&length| length <= 64)?;
    let name = String::from_utf8(rest.split_off(..length as usize)?.to_vec()).ok()?;
    let dimensions =
        (0..number(rest, 4).filter(|&count| count <= 4)?).map(|_| number(rest, 8)).collect::<Option<_>>()?;
    Some(TensorInfo::new(name, dimensions, number(rest, 4)? as u32, number(rest, 8)?))
}

fn printable(text: impl Display) -> String {
    text.to_string().chars().take(200).map(|c| if c.is_control() { '?' } else { c }).collect()
}

fn to_json(value: &MetadataValue, may_be_list: bool) -> Value {
    match value {
        MetadataValue::Bool(flag) => (*flag).into(),
        MetadataValue::String(text) => text.as_str().into(),
        MetadataValue::Array(list) if may_be_list && list.len() <= MOST_LISTED => {
            list.iter().map(|item| to_json(item, false)).collect()
        }
        MetadataValue::Array(list) => format!("a list of {} values", list.len()).into(),
        number => match number.as_f64() {
            Some(float) if !float.is_finite() => float.to_string().into(),
            Some(float) => float.into(),
            None => number.as_u64().map_or_else(|| number.as_i64().into(), Value::from),
        },
    }
}

impl Tensor {
    pub fn bytes(&self) -> &[u8] {
        &self.file.map[self.span.clone()]
    }

    /// An error that names the file and the tensor, then says `what` is wrong with it.
    pub fn refuse(&self, what: impl Display) -> Error {
        Error::in_file(&self.file.path, format!("tensor {} {what}", printable(&self.name)))
    }

    /// Converters drop dimensions of one, so they do not count.
    pub fn shaped(&self, shape: &[usize]) -> Result<&Self> {
        let counts = |size: &&usize| **size != 1;
        if self.shape.iter().filter(counts).eq(shape.iter().filter(counts)) && self.kind.bytes(shape).is_some() {
            return Ok(self);
        }
        Err(self.refuse(format!("has shape {:?}, but the file's keys imply {shape:?}", self.shape)))
    }

    /// The values of a small tensor.
    pub fn floats(&self) -> Result<Vec<f32>> {
        self.floats_in(0..self.shape.iter().product())
    }

    pub fn floats_in(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let Kind::Plain(dtype) = self.kind else {
            return Err(self.refuse(format!("has type {}, but must be F32, F16 or BF16", self.kind)));
        };
        let values = dtype.decode(&self.bytes()[range.start * dtype.size()..range.end * dtype.size()]);
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(self.refuse(format!("holds {value}; the file is damaged"))),
            None => Ok(values),
        }
    }
}
