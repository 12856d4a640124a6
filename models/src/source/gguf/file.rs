//! The GGUF container: keys and tensors, in one file or in several parts.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::header::{Entry, Fault, Header, List};
use super::kind::Kind;
use crate::json::{Fields, JsonFile};
use crate::source::mapped::MappedFile;
use crate::{Error, Result};

pub(crate) struct File {
    first: Arc<MappedFile>,
    lists: BTreeMap<String, List>,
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
        let header = Header::read(&file.map).map_err(|fault| match fault {
            Fault::Cut => cut("inside its header"),
            Fault::Damaged(cause) => Error::damaged(path, cause),
            Fault::Unsupported(cause) => Error::in_file(path, cause),
        })?;
        let keys = JsonFile::of(path, header.keys, BTreeMap::new());
        let alignment = keys.fields().integer("general.alignment", 1..=1 << 30)?.unwrap_or(32);
        let data_start = header.bytes.next_multiple_of(alignment);

        let mut tensors = BTreeMap::new();
        for Entry { name, shape, kind, offset } in header.tensors {
            let kind = Kind::of(kind).map_err(|why| Error::in_file(path, format!("tensor {name} {why}")))?;
            let damaged = |why: String| Error::damaged(path, format!("tensor {name} {why}"));
            let bytes = kind.bytes(&shape).ok_or_else(|| damaged(format!("cannot be {kind} of shape {shape:?}")))?;
            let start = data_start.saturating_add(offset);
            let end = start.checked_add(bytes).filter(|&end| end <= length);
            let span = start..end.ok_or_else(|| cut(&format!("before tensor {name} does")))?;
            if !offset.is_multiple_of(alignment) || tensors.contains_key(&name) {
                return Err(damaged(format!("is listed twice, or does not start at a multiple of {alignment}")));
            }
            tensors.insert(name.clone(), Tensor { name, kind, shape, file: file.clone(), span });
        }
        let mut in_order: Vec<_> = tensors.values().collect();
        in_order.sort_by_key(|tensor| tensor.span.start);
        if let Some([first, second]) =
            in_order.array_windows().find(|[first, second]| first.span.end > second.span.start)
        {
            return Err(Error::damaged(path, format!("tensors {} and {} overlap", first.name, second.name)));
        }
        Ok(Self { first: file, lists: header.lists, keys, tensors })
    }

    /// Of the first part.
    pub fn path(&self) -> &Path {
        self.keys.path()
    }

    pub fn keys(&self) -> Fields<'_> {
        self.keys.fields()
    }

    pub fn texts(&self, key: &str) -> Result<Vec<Cow<'_, str>>> {
        let texts = self.lists.get(key).and_then(|list| list.texts(&self.first.map));
        texts.ok_or_else(|| self.keys().refuse(key, "expected a list of strings"))
    }

    /// A number for each of `count` tokens; zeros if there is no such key.
    pub fn numbers(&self, key: &str, count: usize) -> Result<Vec<f64>> {
        let numbers = match self.lists.get(key) {
            Some(list) => list.numbers(&self.first.map).filter(|numbers| numbers.len() >= count),
            None => (!self.keys().has(key)).then(|| vec![0.0; count]),
        };
        numbers.ok_or_else(|| self.keys().refuse(key, format!("expected a number for each of {count} tokens")))
    }

    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let missing = || Error::in_file(self.path(), format!("tensor {name} is missing; the file's keys call for it"));
        self.find(name).ok_or_else(missing)
    }
}

impl Tensor {
    pub fn bytes(&self) -> &[u8] {
        &self.file.map[self.span.clone()]
    }

    /// An error that names the file and the tensor, then says `what` is wrong with it.
    pub fn refuse(&self, what: impl Display) -> Error {
        Error::in_file(&self.file.path, format!("tensor {} {what}", self.name))
    }

    /// Converters drop dimensions of one, so they do not count.
    pub fn shaped(&self, shape: &[usize]) -> Result<&Self> {
        let counts = |size: &&usize| **size != 1;
        if self.shape.iter().filter(counts).eq(shape.iter().filter(counts)) && self.kind.bytes(shape).is_some() {
            return Ok(self);
        }
        let shape: Vec<_> = shape.iter().filter(counts).collect();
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
