//! Where weights come from: a named tensor's slice, in its stored format. Only this module knows a file format.

mod format;
pub(crate) mod gguf;
mod mapped;
mod nvfp4;
mod random;
pub(crate) mod safetensors;
mod stacks;
mod towers;
mod unpack;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use sha2::Sha256;
use warpline_kernels::{AnyPart, BlockType, Blocks, Dense, Part, Quant, Values, Weights};

pub(crate) use self::format::{Format, MODEL_OPT_FILE};
use self::gguf::{Gguf, Kind};
pub(crate) use self::random::Recipe;
use self::safetensors::Tensors;
pub(crate) use self::stacks::FP4_GROUP;
use self::stacks::Stack;
use crate::shard::Rectangle;
use crate::spec::Spec;
use crate::{Error, Result};

pub(crate) enum Source {
    Safetensors {
        folder: PathBuf,
        tensors: Tensors,
    },
    Gguf(Box<Gguf>),
    Random(Option<Recipe>),
    /// Not downloaded yet, and never loaded.
    Absent,
}

impl Source {
    pub fn open(folder: PathBuf, spec: &Spec) -> Result<Self> {
        let renamed = spec.mtp.iter().flat_map(|mtp| mtp.renamed.clone()).collect();
        Ok(Self::Safetensors { tensors: Tensors::open(&folder, renamed)?, folder })
    }

    /// Whether a tensor of this whole name is there, or may yet be.
    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Safetensors { tensors, .. } => tensors.find(name).is_some(),
            Self::Gguf(gguf) => gguf.has(name),
            Self::Random(_) | Self::Absent => true,
        }
    }

    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Safetensors { folder, .. } => Some(folder),
            Self::Gguf(gguf) => gguf.file.path().parent(),
            Self::Random(_) | Self::Absent => None,
        }
    }

    fn tensors(&self) -> Option<&Tensors> {
        match self {
            Self::Safetensors { tensors, .. } => Some(tensors),
            Self::Gguf(_) | Self::Random(_) | Self::Absent => None,
        }
    }

    /// A part of a matrix: as it was published in `format`, or else to be quantized by `quant`. `spare` keeps weights
    /// that had to be rearranged.
    pub fn part<'a>(
        &'a self,
        part: &Rectangle,
        format: Option<&Format>,
        quant: Option<Quant>,
        spare: &'a OnceLock<Vec<u8>>,
    ) -> Result<AnyPart<'a>> {
        let bias = || part.bias.then(|| self.bias(part)).transpose();
        let with_bias = |weights| Ok(AnyPart::Weights(Part { weights, bias: bias()? }));
        if let Self::Gguf(gguf) = self {
            return gguf.part(part, quant, spare);
        }
        let values = match self.tensors().map(|tensors| (tensors, Stack::of(tensors, part), format)) {
            None if let Storage::Blocks(kind) = self.storage(part, format) => {
                return Ok(AnyPart::Blocks(random::blocks(part, kind)?, bias()?));
            }
            None => random::matrix(part),
            Some((tensors, _, Some(format))) if format.has_nvfp4() && nvfp4::holds(tensors, part) => {
                return Ok(AnyPart::Blocks(nvfp4::blocks(tensors, part)?, bias()?));
            }
            Some((_, Some(stack), Some(format))) if format.is_fp4() => {
                return with_bias(Weights::Quantized(stack.fp4()?));
            }
            Some((_, Some(stack), _)) => stack.plain(spare)?,
            Some((tensors, None, Some(format))) if format.packs(tensors, part) => {
                return format.unpack(tensors, part, bias()?);
            }
            Some((tensors, None, _)) => stored_rows(tensors, part)?,
        };
        let (rows, columns) = (part.rows.len(), part.columns.clone());
        with_bias(Weights::Dense(Dense { values, rows, width: part.shape[1], columns, quant }))
    }

    /// How a part is stored, which in a mixed checkpoint only its tensors tell.
    pub fn storage(&self, part: &Rectangle, format: Option<&Format>) -> Storage {
        match (self, format) {
            (Self::Gguf(gguf), _) => match gguf.kind(part) {
                Some(Kind::Blocks(kind)) => Storage::Blocks(kind),
                _ => Storage::Plain,
            },
            (Self::Safetensors { tensors, .. }, Some(format)) if Stack::of(tensors, part).is_none() => {
                match tensors.find(&format!("{}.weight", part.name)).map(|weight| weight.dtype()) {
                    _ if !format.packs(tensors, part) => Storage::Plain,
                    _ if nvfp4::holds(tensors, part) => Storage::Blocks(BlockType::NVFP4),
                    Some(::safetensors::Dtype::F8_E4M3) => Storage::Fp8,
                    _ => Storage::Packed,
                }
            }
            (Self::Absent, Some(format)) if !format.is_fp4() && !part.exact => format.usual_storage(),
            (_, Some(format)) if format.is_fp4() && part.stacked.is_some() => Storage::Packed,
            (Self::Random(Some(recipe)), _) => recipe.kind(part).map_or(Storage::Plain, Storage::Blocks),
            _ => Storage::Plain,
        }
    }

    /// The bias of a part's rows.
    fn bias(&self, part: &Rectangle) -> Result<Vec<f32>> {
        match self.tensors().and_then(|tensors| Stack::of(tensors, part)) {
            Some(stack) => stack.bias(),
            None => Ok(self.vector(&format!("{}.bias", part.name), &part.shape[..1], 0.0)?[part.rows.clone()].to_vec()),
        }
    }

    /// A small tensor, by its whole name. A random one has its values around `centre`.
    pub fn vector(&self, name: &str, shape: &[usize], centre: f32) -> Result<Vec<f32>> {
        match self {
            Self::Safetensors { tensors, .. } => tensors.get(name)?.shaped(shape)?.floats(),
            Self::Gguf(gguf) => gguf.vector(name, shape),
            Self::Random(_) | Self::Absent => Ok(random::vector(name, shape.iter().product(), centre)),
        }
    }

    /// A norm's weights, with the `offset` that its family adds to them. GGUF files have it added already.
    pub fn norm(&self, name: &str, width: usize, offset: f32) -> Result<Vec<f32>> {
        let offset = if matches!(self, Self::Gguf(_)) { 0.0 } else { offset };
        Ok(self.vector(name, &[width], 1.0 - offset)?.iter().map(|weight| offset + weight).collect())
    }

    /// The names under which to load two matrices that a config ties. As in transformers, either name will do for
    /// both, and two that differ are not tied after all.
    pub fn tie<'a>(&self, table: &'a str, head: &'a str) -> (&'a str, Option<&'a str>) {
        match [table, head].map(|name| self.tensors()?.find(&format!("{name}.weight"))) {
            _ if self.is_packed(head) => (table, Some(head)),
            [None, Some(_)] => (head, None),
            [Some(first), Some(second)] if !first.equals(&second) => (table, Some(head)),
            _ => (table, None),
        }
    }

    /// Whether two such matrices differ in their form or their first values, which is quick to tell.
    pub fn may_be_untied(&self, table: &str, head: &str) -> bool {
        let start = |name| self.tensors()?.find(&format!("{name}.weight"))?.bytes().first_chunk::<256>();
        self.is_packed(head) || start(table).zip(start(head)).is_some_and(|(table, head)| table != head)
    }

    /// Whether a matrix has codes under a name of their own, in place of its `weight`.
    fn is_packed(&self, name: &str) -> bool {
        let has = |codes| self.tensors().is_some_and(|tensors| tensors.find(&format!("{name}.{codes}")).is_some());
        has("qweight") || has("weight_packed")
    }

    /// Gives back the host memory of a matrix that was loaded.
    pub fn release(&self, part: &Rectangle) {
        match (self, &part.stacked) {
            (Self::Safetensors { tensors, .. }, stack) => {
                stack.iter().filter(|stack| stack.expert == 0).for_each(|stack| tensors.release(&stack.name));
                tensors.release(&part.name);
            }
            (Self::Gguf(gguf), _) => gguf.release(part),
            (Self::Random(_) | Self::Absent, _) => {}
        }
    }

    pub fn sample_into(&self, digest: &mut Sha256) {
        match self {
            Self::Safetensors { tensors, .. } => tensors.sample_into(digest),
            Self::Gguf(gguf) => gguf.sample_into(digest),
            Self::Random(_) | Self::Absent => {}
        }
    }
}

/// How one matrix is stored.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Storage {
    Plain,
    Fp8,
    /// In the checkpoint's [`Format`].
    Packed,
    Blocks(BlockType),
}

/// Refuses to cut a matrix of blocks anywhere but between runs of them.
fn check_cut(name: &str, kept: &[Range<usize>]) -> Result<()> {
    match kept.iter().flat_map(|run| [run.start, run.end]).find(|edge| !edge.is_multiple_of(Blocks::CUT)) {
        Some(edge) => Err(Error::Options(format!(
            "{name} is quantized in blocks, so its inputs must come in runs of {}, but one would end at {edge}\n  \
             try a smaller --tp, or the unquantized model",
            Blocks::CUT
        ))),
        None => Ok(()),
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
