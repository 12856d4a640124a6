//! The header of one GGUF file. No count in it is trusted: nothing is allocated before its bytes were seen.
//!
//! ```text
//! "GGUF"  version u32  tensors u64  keys u64
//! each key     name  type u32  value                      a list: type u32, count u64, values
//! each tensor  name  rank u32  sizes u64..  type u32  offset u64        a text: length u64, bytes
//! ```
//!
//! `gguf-rs-lib`, which the tests write files with, cannot read them for us: it refuses the hyphen in gpt-oss's keys.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::{Map, Value};

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";

// Each is far beyond any real file, and together they bound the memory that a header can take.
const MOST_HEADER_BYTES: usize = 128 << 20;
const MOST_KEYS: u64 = 1 << 10;
const MOST_TENSORS: u64 = 1 << 16;
const MOST_ITEMS: u64 = 1 << 21;
/// Longer lists are the tokenizer's, and are not copied among the keys.
const MOST_COPIED_ITEMS: usize = 1 << 10;

const TEXT: u32 = 8;
const LIST: u32 = 9;

pub(super) enum Fault {
    Cut,
    /// With the cause.
    Damaged(String),
    Unsupported(String),
}

pub(super) struct Header {
    pub keys: Map<String, Value>,
    pub lists: BTreeMap<String, List>,
    pub tensors: Vec<Entry>,
    pub bytes: usize,
}

pub(super) struct Entry {
    pub name: String,
    /// With the inputs last, as in safetensors.
    pub shape: Vec<usize>,
    pub kind: u32,
    /// From the first multiple of the alignment after the header.
    pub offset: usize,
}

/// A list that is left in the file.
#[derive(Clone, Copy)]
pub(super) struct List {
    kind: u32,
    count: usize,
    start: usize,
}

impl List {
    pub fn texts(self, file: &[u8]) -> Option<Vec<Cow<'_, str>>> {
        let mut reader = Reader { file, at: self.start };
        (0..self.count).map(|_| (self.kind == TEXT).then(|| reader.text().ok())?).collect()
    }

    pub fn numbers(self, file: &[u8]) -> Option<Vec<f64>> {
        let mut reader = Reader { file, at: self.start };
        (0..self.count).map(|_| reader.value(self.kind).ok()?.as_f64()).collect()
    }
}

impl Header {
    pub fn read(file: &[u8]) -> Result<Self, Fault> {
        match Self::parse(Reader { file: &file[..file.len().min(MOST_HEADER_BYTES)], at: 0 }) {
            Err(Fault::Cut) if file.len() > MOST_HEADER_BYTES => {
                Err(Fault::Damaged(format!("its header claims to be over {} MiB long", MOST_HEADER_BYTES >> 20)))
            }
            outcome => outcome,
        }
    }

    fn parse(mut reader: Reader) -> Result<Self, Fault> {
        if reader.array()? != *MAGIC {
            return Err(Fault::Damaged("this is not a GGUF file".into()));
        }
        match reader.u32()? {
            2 | 3 => {}
            swapped if matches!(swapped.swap_bytes(), 2 | 3) => {
                return Err(Fault::Unsupported("this GGUF file is big-endian; use a little-endian one".into()));
            }
            other => {
                return Err(Fault::Unsupported(format!("this is GGUF version {other}; only 2 and 3 are supported")));
            }
        }
        let (tensor_count, key_count) = (reader.count(MOST_TENSORS, "tensors")?, reader.count(MOST_KEYS, "keys")?);
        let (mut keys, mut lists) = (Map::new(), BTreeMap::new());
        for _ in 0..key_count {
            let key = reader.name()?;
            let value = reader.of_key().map_err(|fault| match fault {
                Fault::Damaged(why) => Fault::Damaged(format!("at `{key}`, {why}")),
                other => other,
            });
            let (value, list) = value?;
            lists.extend(list.map(|list| (key.clone(), list)));
            if keys.insert(key.clone(), value).is_some() {
                return Err(Fault::Damaged(format!("it has two keys `{key}`")));
            }
        }
        let tensors = (0..tensor_count).map(|_| reader.entry()).collect::<Result<_, _>>()?;
        Ok(Self { keys, lists, tensors, bytes: reader.at })
    }
}

struct Reader<'a> {
    file: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, bytes: usize) -> Result<&'a [u8], Fault> {
        let taken = self.file[self.at..].get(..bytes).ok_or(Fault::Cut)?;
        self.at += bytes;
        Ok(taken)
    }

    fn array<const BYTES: usize>(&mut self) -> Result<[u8; BYTES], Fault> {
        self.take(BYTES)?.first_chunk().copied().ok_or(Fault::Cut)
    }

    fn u32(&mut self) -> Result<u32, Fault> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize, Fault> {
        self.array().map(|bytes| u64::from_le_bytes(bytes) as usize)
    }

    fn count(&mut self, most: u64, of: &str) -> Result<usize, Fault> {
        match self.size()? {
            count if count as u64 <= most => Ok(count),
            count => Err(Fault::Damaged(format!("its header claims {count} {of}, and the limit is {most}"))),
        }
    }

    /// Some vocabularies have tokens that are not UTF-8. No text can spell them.
    fn text(&mut self) -> Result<Cow<'a, str>, Fault> {
        let length = self.size()?;
        self.take(length).map(String::from_utf8_lossy)
    }

    /// Fit to be shown in a message.
    fn name(&mut self) -> Result<String, Fault> {
        let length = self.count(256, "bytes for a name")?;
        Ok(String::from_utf8_lossy(self.take(length)?).replace(char::is_control, "?"))
    }

    fn value(&mut self, kind: u32) -> Result<Value, Fault> {
        let float = |value: f64| if value.is_finite() { value.into() } else { value.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => float(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            TEXT => self.text()?.into(),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => float(f64::from_le_bytes(self.array()?)),
            _ => return Err(Fault::Damaged(format!("a value cannot be of type {kind}"))),
        })
    }

    fn of_key(&mut self) -> Result<(Value, Option<List>), Fault> {
        let kind = self.u32()?;
        if kind != LIST {
            return Ok((self.value(kind)?, None));
        }
        let list = List { kind: self.u32()?, count: self.count(MOST_ITEMS, "values")?, start: self.at };
        if list.count <= MOST_COPIED_ITEMS {
            return Ok(((0..list.count).map(|_| self.value(list.kind)).collect::<Result<_, _>>()?, Some(list)));
        }
        for _ in 0..list.count {
            if list.kind == TEXT {
                self.size().and_then(|length| self.take(length)).map(drop)
            } else {
                self.value(list.kind).map(drop)
            }?;
        }
        Ok((format!("a list of {} values", list.count).into(), Some(list)))
    }

    fn entry(&mut self) -> Result<Entry, Fault> {
        let (name, rank) = (self.name()?, self.u32()?);
        if rank > 4 {
            return Err(Fault::Damaged(format!("tensor {name} claims {rank} dimensions")));
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(Entry { name, shape, kind: self.u32()?, offset: self.size()? })
    }
}
