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

    /// Makes the folder of the commit that `revision` now stands for.
    pub fn add_snapshot(&self, revision: &str, commit: &str) -> io::Result<()> {
        fs::create_dir_all(self.snapshot(commit))?;
        self.set_commit_of(revision, commit)
    }

    /// The names of a snapshot's files, at any depth.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(self.snapshot(commit).join(&folder)).into_iter().flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name + "/")
                } else {
                    files.push(name)
                }
            }
        }
        files
    }

    /// Where Hugging Face's tools note, by an empty file, that a commit lacks a file.
    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    pub fn note_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        fs::write(with_parent(self.absence(commit, file))?, "")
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
