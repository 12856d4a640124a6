//! What can go wrong with a model.

use std::fmt::Display;
use std::path::Path;

/// The result of reading or loading a model.
pub type Result<T> = std::result::Result<T, Error>;

/// A refusal. Every message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model cannot be found, is damaged, or is of a kind that is not supported.
    #[error("{0}")]
    Checkpoint(String),
    /// The model is sound, but cannot be split or quantized as asked.
    #[error("{0}")]
    Options(String),
    /// A text or a chat cannot be turned into tokens, or tokens into text.
    #[error("{0}")]
    Prompt(String),
    /// The device refused the weights.
    #[error(transparent)]
    Backend(#[from] warpline_kernels::Error),
}

impl Error {
    pub(crate) fn in_file(path: &Path, cause: impl Display) -> Self {
        Self::Checkpoint(format!("{}: {cause}", path.display()))
    }

    /// The hub's cache links to its files, and a link that is deleted comes back with the same damage.
    pub(crate) fn damaged(path: &Path, cause: impl Display) -> Self {
        let target = path.is_symlink().then(|| path.canonicalize().ok()).flatten();
        let file = target.map_or("it".to_owned(), |target| target.display().to_string());
        Self::in_file(path, format!("{cause}\n  delete {file} and download it again"))
    }
}
