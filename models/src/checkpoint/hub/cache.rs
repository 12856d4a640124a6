//! The cache on disk: `models--owner--name/{refs,snapshots,blobs}`, with locks under `.locks`.
//!
//! A blob holds a file's bytes and is named for its ETag. A snapshot is a commit's folder of links to blobs.

use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use super::id::ModelId;

/// One repository's part of the cache.
pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(folder: &Path, id: &ModelId) -> Self {
        Self { root: folder.join(id.folder_name()), locks: folder.join(".locks").join(id.folder_name()) }
    }

    /// What a branch or tag last stood for. Any other revision is taken to be a commit.
    pub fn commit_of(&self, revision: &str) -> String {
        fs::read_to_string(self.root.join("refs").join(revision)).as_deref().unwrap_or(revision).trim().to_owned()
    }

    pub fn set_commit_of(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit_of(revision) == commit {
            return Ok(());
        }
        fs::write(with_parent(self.root.join("refs").join(revision))?, commit)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// Waits until no other process is fetching this blob. Hugging Face's tools take the same lock.
    pub fn lock_blob(&self, etag: &str, file: &str) -> io::Result<(File, PathBuf)> {
        let lock = File::create(with_parent(self.locks.join(format!("{etag}.lock")))?)?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process that is downloading {file}");
            lock.lock()?;
        }
        Ok((lock, with_parent(self.root.join("blobs").join(etag))?))
    }

    /// The link is relative, so that the cache can be moved.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let link = with_parent(self.snapshot(commit).join(file))?;
        if link.exists() {
            return Ok(());
        }
        // It may lead to a blob that was deleted.
        fs::remove_file(&link).ok();
        let depth = Path::new(file).components().filter(|part| matches!(part, Component::Normal(_))).count();
        std::os::unix::fs::symlink(format!("{}blobs/{etag}", "../".repeat(depth + 1)), link)
    }
}

fn with_parent(path: PathBuf) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
}
