//! Where weights come from: a named tensor's slice, in its stored format. Only this module knows a file format.

mod format;
mod random;
pub(crate) mod safetensors;
mod stacks;
mod towers;
mod unpack;

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use sha2::Sha256;
use warpline_kernels::{Dense, Quant, Values, Weights};

pub(crate) use self::format::Format;
use self::safetensors::Tensors;
pub(crate) use self::stacks::FP4_GROUP;
use self::stacks::Stack;
use crate::Result;
use crate::shard::Rectangle;

pub(crate) enum Source {
    Safetensors {
        folder: PathBuf,
        tensors: Tensors,
    },
    Random,
    /// Not downloaded yet, and never loaded.
    Absent,
}

impl Source {
    pub fn open(folder: PathBuf) -> Result<Self> {
        Ok(Self::Safetensors { tensors: Tensors::open(&folder)?, folder })
    }

    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Safetensors { folder, .. } => Some(folder),
            Self::Random | Self::Absent => None,
        }
    }

    fn tensors(&self) -> Option<&Tensors> {
        match self {
            Self::Safetensors { tensors, .. } => Some(tensors),
            Self::Random | Self::Absent => None,
        }
    }

    /// A part of a matrix: as it was published in `format`, or else to be quantized by `quant`. `spare` keeps weights
    /// that had to be rearranged.
    pub fn weights<'a>(
        &'a self,
        part: &Rectangle,
        format: Option<&Format>,
        quant: Option<Quant>,
        spare: &'a OnceLock<Vec<u8>>,
    ) -> Result<Weights<'a>> {
        let values = match self.tensors().map(|tensors| (tensors, Stack::of(tensors, part), format)) {
            None => random::matrix(part),
            Some((_, Some(stack), Some(format))) if format.is_fp4() => return stack.fp4().map(Weights::Quantized),
            Some((_, Some(stack), _)) => stack.plain(spare)?,
            Some((tensors, None, Some(format))) if format.packs(tensors, part) => {
                return format.unpack(tensors, part).map(Weights::Quantized);
            }
            Some((tensors, None, _)) => stored_rows(tensors, part)?,
        };
        let (rows, columns) = (part.rows.len(), part.columns.clone());
        Ok(Weights::Dense(Dense { values, rows, width: part.shape[1], columns, quant }))
    }

    /// Whether the checkpoint has a part in `format`, and not plain.
    pub fn is_packed(&self, part: &Rectangle, format: &Format) -> bool {
        self.tensors().is_some_and(|tensors| {
            Stack::of(tensors, part).map_or_else(|| format.packs(tensors, part), |_| format.is_fp4())
        })
    }

    /// The bias of a part's rows.
    pub fn bias(&self, part: &Rectangle) -> Result<Vec<f32>> {
        match self.tensors().and_then(|tensors| Stack::of(tensors, part)) {
            Some(stack) => stack.bias(),
            None => Ok(self.vector(&format!("{}.bias", part.name), &part.shape[..1], 0.0)?[part.rows.clone()].to_vec()),
        }
    }

    /// A small tensor, by its whole name. A random one has its values around `centre`.
    pub fn vector(&self, name: &str, shape: &[usize], centre: f32) -> Result<Vec<f32>> {
        match self.tensors() {
            Some(tensors) => tensors.get(name)?.shaped(shape)?.floats(),
            None => Ok(random::vector(name, shape.iter().product(), centre)),
        }
    }

    /// The names under which to load two matrices that a config ties. As in transformers, either name will do for
    /// both, and two that differ are not tied after all.
    pub fn tie<'a>(&self, table: &'a str, head: &'a str) -> (&'a str, Option<&'a str>) {
        match [table, head].map(|name| self.tensors()?.find(&format!("{name}.weight"))) {
            [None, Some(_)] => (head, None),
            [Some(first), Some(second)] if !first.equals(&second) => (table, Some(head)),
            _ => (table, None),
        }
    }

    /// Whether two such matrices differ in their first values, which is quick to tell.
    pub fn may_be_untied(&self, table: &str, head: &str) -> bool {
        let start = |name| self.tensors()?.find(&format!("{name}.weight"))?.bytes().first_chunk::<256>();
        start(table).zip(start(head)).is_some_and(|(table, head)| table != head)
    }

    /// Gives back the host memory of a matrix that was loaded.
    pub fn release(&self, name: &str) {
        self.tensors().inspect(|tensors| tensors.release(name));
    }

    pub fn sample_into(&self, digest: &mut Sha256) {
        self.tensors().inspect(|tensors| tensors.sample_into(digest));
    }
}

/// The threads that may unpack weights. Asking reads files, and is done once.
pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// The part's rows, where they lie in the mapped file.
fn stored_rows<'a>(tensors: &'a Tensors, part: &Rectangle) -> Result<Values<'a>> {
    let tensor = tensors.get(&format!("{}.weight", part.name))?.shaped(&part.shape)?;
    let dtype = tensor.float_type()?;
    let row_bytes = part.shape[1] * dtype.size();
    let range = part.rows.start * row_bytes..part.rows.end * row_bytes;
    if part.columns.len() == part.shape[1] {
        tensor.prefetch(range.clone());
    }
    Ok(Values::Stored { dtype, bytes: &tensor.bytes()[range] })
}
