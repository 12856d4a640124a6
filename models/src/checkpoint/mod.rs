//! Finding a model and opening its files.

mod hub;
pub(crate) mod random;
mod tensors;

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub(crate) use tensors::{Tensor, Tensors};

use crate::json::JsonFile;
use crate::{Config, Error, Progress, Result, Tokenizer};

/// A model whose config was checked and whose weight files are mapped, but not yet read.
pub struct Checkpoint {
    config: Config,
    source: Source,
}

/// Where the weights come from.
pub(crate) enum Source {
    Files { folder: PathBuf, tensors: Tensors },
    Random,
}

impl Checkpoint {
    /// Opens a folder, a hub id (`org/name[@revision]`, downloaded unless it is cached) or `random:SHAPE`.
    pub fn open(model: &str, progress: &dyn Progress) -> Result<Self> {
        if let Some(shape) = model.strip_prefix("random:") {
            return Self::with_random_weights(&random::config(shape)?);
        }
        let path = Path::new(model);
        let folder = if path.is_dir() {
            path.to_owned()
        } else if path.exists() {
            return Err(Error::in_file(path, "this is a file; give the folder with config.json and the safetensors"));
        } else {
            hub::Hub::from_environment().fetch(model, progress)?
        };
        let config = Config::read(&folder)?;
        Ok(Self { config, source: Source::Files { tensors: Tensors::open(&folder)?, folder } })
    }

    /// Seeded random weights in the shape that the text of a `config.json` describes.
    pub fn random(config_json: &str) -> Result<Self> {
        Self::with_random_weights(&JsonFile::parse(Path::new("config.json"), config_json)?)
    }

    fn with_random_weights(file: &JsonFile) -> Result<Self> {
        let mut config = Config::parse(&file.fields())?;
        if let Some(format) = config.format.take() {
            tracing::warn!("random weights are not in the config's {} format; use --quant", format.name());
        }
        Ok(Self { config, source: Source::Random })
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether the weights are random, and so good only for measuring.
    pub fn is_random(&self) -> bool {
        matches!(self.source, Source::Random)
    }

    /// The folder that holds the files, in the hub's cache or elsewhere.
    pub fn folder(&self) -> Option<&Path> {
        match &self.source {
            Source::Files { folder, .. } => Some(folder),
            Source::Random => None,
        }
    }

    /// A digest of the config and of a sample of every tensor. Copies of a model agree on it wherever they lie.
    pub fn identity(&self) -> String {
        let mut digest = Sha256::new_with_prefix(format!("{:?}", self.config));
        if let Source::Files { tensors, .. } = &self.source {
            tensors.sample_into(&mut digest);
        }
        digest.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The checkpoint's tokenizer, with its own chat template or the one in the given file.
    pub fn tokenizer(&self, chat_template: Option<&Path>) -> Result<Tokenizer> {
        match self.folder() {
            Some(folder) => Tokenizer::read(folder, chat_template),
            None => Tokenizer::of_bytes(self.config.vocabulary, chat_template),
        }
    }

    pub(crate) fn source(&self) -> &Source {
        &self.source
    }
}
