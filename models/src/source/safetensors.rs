//! The safetensors files of a folder, mapped into memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use safetensors::tensor::TensorInfo;
use safetensors::{Dtype as Stored, SafeTensorError, SafeTensors};
use sha2::{Digest, Sha256};
use warpline_kernels::Dtype;

use super::mapped::MappedFile;
use super::towers::is_tower;
use crate::json::{Fields, JsonFile};
use crate::{Error, Result};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// The names of a folder's weight files, if it says what they are. As in transformers, a single file wins.
/// Shards that hold only towers are left out.
pub(crate) fn weight_files(folder: &Path) -> Result<Option<BTreeSet<String>>> {
    if folder.join(SINGLE_FILE).symlink_metadata().is_ok() {
        let beside = companions(folder).into_iter().filter(|name| folder.join(name).exists());
        return Ok(Some(beside.chain([SINGLE_FILE.to_owned()]).collect()));
    }
    listed_shards(folder)
}

/// The other shards of an index that lists the single file too, as llm-compressor's does when it adds an MTP layer.
/// Beside a single file, any other index is a leftover, and need not even be valid.
pub(crate) fn companions(folder: &Path) -> BTreeSet<String> {
    let mut listed = listed_shards(folder).ok().flatten().unwrap_or_default();
    if listed.remove(SINGLE_FILE) { listed } else { BTreeSet::new() }
}

fn listed_shards(folder: &Path) -> Result<Option<BTreeSet<String>>> {
    let Some(index) = JsonFile::read(&folder.join(INDEX_FILE))? else { return Ok(None) };
    let map = index.fields().require("weight_map", Fields::object)?;
    let file_of = |tensor| {
        let name = map.require(tensor, Fields::text)?;
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        inside.then(|| name.to_owned()).ok_or_else(|| map.refuse(tensor, "a shard must lie inside the model's folder"))
    };
    map.keys().filter(|tensor| !is_tower(tensor)).map(file_of).collect::<Result<_>>().map(Some)
}

/// The modules that lie around a text model's layers and its head. Which, and how often, depends on the wrapper and on
/// the version of transformers that saved it.
const ENCLOSING: [&str; 2] = ["model", "language_model"];
/// How the names of a text model start without a wrapper.
const BARE: [&str; 2] = ["model.", "lm_head"];

/// Every tensor of a checkpoint, by the name that it would have without a wrapper.
pub(crate) struct Tensors {
    folder: PathBuf,
    /// What stands for each of [`BARE`].
    naming: [String; 2],
    /// Starts of names that lie outside the text model, and what stands for each.
    renamed: Vec<(String, &'static str)>,
    /// Each with the place where its data starts.
    files: Vec<(MappedFile, usize)>,
    /// The index of the file, and the place in it.
    entries: BTreeMap<String, (usize, TensorInfo)>,
}

impl Tensors {
    pub fn open(folder: &Path, renamed: Vec<(String, &'static str)>) -> Result<Self> {
        let names = weight_files(folder)?.ok_or_else(|| no_weights(folder))?;
        let mut tensors = Self {
            folder: folder.to_owned(),
            naming: BARE.map(String::from),
            renamed,
            files: Vec::new(),
            entries: BTreeMap::new(),
        };
        for name in names {
            tensors.add_file(folder.join(name))?;
        }
        let head = [tensors.around("lm_head.").unwrap_or_default(), BARE[1]].concat();
        tensors.naming = [tensors.around("layers.").unwrap_or(BARE[0]).to_owned(), head];
        Ok(tensors)
    }

    /// The shortest path of [`ENCLOSING`] modules that leads to `module`.
    fn around(&self, module: &str) -> Option<&str> {
        let paths = self.entries.keys().filter_map(|name| Some(name.split_once(module)?.0));
        paths
            .filter(|path| path.split_terminator('.').all(|outer| ENCLOSING.contains(&outer)))
            .min_by_key(|path| path.len())
    }

    fn stored_name(&self, name: &str) -> String {
        let rename = |(plain, stored): (&str, &str)| Some(format!("{stored}{}", name.strip_prefix(plain)?));
        let renamed = self.renamed.iter().map(|(plain, stored)| (&**plain, *stored));
        let naming = BARE.into_iter().zip(self.naming.iter().map(String::as_str));
        renamed.chain(naming).find_map(rename).unwrap_or_else(|| name.to_owned())
    }

    fn starting_with(&self, prefix: String) -> impl Iterator<Item = Tensor<'_>> {
        let entries = self.entries.range(prefix.clone()..).take_while(move |(name, _)| name.starts_with(&prefix));
        entries.map(|entry| self.view(entry))
    }

    fn add_file(&mut self, path: PathBuf) -> Result<()> {
        let file = MappedFile::open(path, &format!("this shard is missing, though {INDEX_FILE} names it"))?;
        let MappedFile { path, map } = &file;
        let (header_bytes, header) = SafeTensors::read_metadata(map).map_err(|error| {
            let cause = match error {
                _ if map.is_empty() => "the file is empty".to_owned(),
                SafeTensorError::HeaderTooSmall
                | SafeTensorError::InvalidHeaderLength
                | SafeTensorError::MetadataIncompleteBuffer => {
                    format!("the file is cut short or damaged: its {} bytes are not what its header says", map.len())
                }
                error => format!("this is not a valid safetensors file ({error})"),
            };
            Error::damaged(path, cause)
        })?;
        for (name, info) in header.tensors() {
            self.entries.insert(name, (self.files.len(), info.clone()));
        }
        self.files.push((file, size_of::<u64>() + header_bytes));
        Ok(())
    }

    pub fn find(&self, name: &str) -> Option<Tensor<'_>> {
        self.entries.get_key_value(&self.stored_name(name)).map(|entry| self.view(entry))
    }

    pub fn get(&self, name: &str) -> Result<Tensor<'_>> {
        let missing = || {
            Error::in_file(
                &self.folder,
                format!("tensor {} is missing; config.json calls for it", self.stored_name(name)),
            )
        };
        self.find(name).ok_or_else(missing)
    }

    /// Gives back the pages of the tensors whose names start with `prefix`.
    pub fn release(&self, prefix: &str) {
        self.starting_with(self.stored_name(prefix)).for_each(|tensor| tensor.release(0..tensor.bytes().len()));
    }

    /// Hashes every tensor's name, type and shape, and a few bytes from its middle. Towers, which one copy of a
    /// model may lack, are left out.
    pub fn sample_into(&self, digest: &mut Sha256) {
        for tensor in self.naming.iter().flat_map(|prefix| self.starting_with(prefix.clone())) {
            let bytes = tensor.bytes();
            let sample = bytes.len() / 2..bytes.len().min(bytes.len() / 2 + 256);
            digest.update(format!("{} {:?} {:?}", tensor.name, tensor.dtype(), tensor.shape()));
            digest.update(&bytes[sample]);
            tensor.release(0..bytes.len());
        }
    }

    fn view<'a>(&'a self, (name, (file, info)): (&'a String, &'a (usize, TensorInfo))) -> Tensor<'a> {
        let (file, data_start) = &self.files[*file];
        Tensor { name, info, file, offset: data_start + info.data_offsets.0 }
    }
}

fn no_weights(folder: &Path) -> Error {
    let names = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let is_weights =
        |name: &String| [".bin", ".pth", ".pt", ".gguf", ".safetensors"].iter().any(|end| name.ends_with(end));
    let other = names.filter_map(|name| name.into_string().ok()).filter(is_weights).min();
    let advice = match other {
        Some(name) if name.ends_with(".safetensors") => format!("{name} alone does not say what makes up the model"),
        Some(name) if name.ends_with(".gguf") => format!("to run {name}, give its own path"),
        Some(name) => format!("{name} is not supported: save the model as safetensors with transformers"),
        None => "download the weights into it".to_owned(),
    };
    Error::in_file(folder, format!("there is no {SINGLE_FILE} and no {INDEX_FILE}; {advice}"))
}

/// A tensor in a mapped file.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    name: &'a str,
    info: &'a TensorInfo,
    file: &'a MappedFile,
    offset: usize,
}

impl<'a> Tensor<'a> {
    pub fn dtype(&self) -> Stored {
        self.info.dtype
    }

    pub fn shape(&self) -> &'a [usize] {
        &self.info.shape
    }

    pub fn bytes(&self) -> &'a [u8] {
        &self.file.map[self.offset..][..self.info.data_offsets.1 - self.info.data_offsets.0]
    }

    /// An error that names the file and the tensor, then says `what` is wrong with it.
    pub fn refuse(&self, what: impl Display) -> Error {
        Error::in_file(&self.file.path, format!("tensor {} {what}", self.name))
    }

    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape {
            return Ok(self);
        }
        Err(self.refuse(format!("has shape {:?}, but config.json implies {shape:?}", self.shape())))
    }

    pub fn typed(self, dtype: Stored) -> Result<Self> {
        if self.dtype() == dtype {
            return Ok(self);
        }
        Err(self.refuse(format!("has type {:?}, but config.json implies {dtype:?}", self.dtype())))
    }

    pub fn float_type(&self) -> Result<Dtype> {
        match self.dtype() {
            Stored::BF16 => Ok(Dtype::Bf16),
            Stored::F16 => Ok(Dtype::F16),
            Stored::F32 => Ok(Dtype::F32),
            other => Err(self.refuse(format!("has type {other:?}, but config.json implies BF16, F16 or F32"))),
        }
    }

    /// The values of a small tensor.
    pub fn floats(&self) -> Result<Vec<f32>> {
        self.floats_in(0..self.shape().iter().product())
    }

    pub fn floats_in(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let dtype = self.float_type()?;
        let values = dtype.decode(&self.bytes()[range.start * dtype.size()..range.end * dtype.size()]);
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(self.refuse(format!("holds {value}; the checkpoint is damaged"))),
            None => Ok(values),
        }
    }

    /// Compares a piece at a time, so that neither tensor is ever in memory as a whole.
    pub fn equals(&self, other: &Self) -> bool {
        const PIECE_BYTES: usize = 16 << 20;
        let length = self.bytes().len();
        let same_piece = |start: usize| {
            let piece = start..length.min(start + PIECE_BYTES);
            let same = self.bytes()[piece.clone()] == other.bytes()[piece.clone()];
            self.release(piece.clone());
            other.release(piece);
            same
        };
        (self.dtype(), self.shape()) == (other.dtype(), other.shape())
            && (0..length).step_by(PIECE_BYTES).all(same_piece)
    }

    pub fn prefetch(&self, bytes: Range<usize>) {
        self.file.prefetch(self.offset + bytes.start..self.offset + bytes.end);
    }

    fn release(&self, bytes: Range<usize>) {
        self.file.release(self.offset + bytes.start..self.offset + bytes.end);
    }
}
