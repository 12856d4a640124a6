//! The cache on disk: `models--owner--name/{refs,snapshots,blobs}`, with locks under `.locks`.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Hub, ModelId};
use crate::checkpoint::tensors::weight_files;
use crate::text::TOKENIZER_FILE;

/// Where Hugging Face's Python tools keep the cache, given the environment's variables that are not empty.
pub(super) fn locate(variable: impl Fn(&str) -> Option<String>, home: &Path) -> PathBuf {
    let places = [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
    ];
    let named = places.into_iter().find_map(|(name, below)| Some(Path::new(&variable(name)?).join(below)));
    let path = named.unwrap_or_else(|| "~/.cache/huggingface/hub".into());
    path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home.join(rest))
}

impl Hub {
    /// Keeps processes that start together from each downloading the model. If the cache cannot hold the lock, the
    /// download says why.
    pub(super) fn wait_for_turn(&self, id: &ModelId) -> Option<File> {
        let folder = self.locks(id);
        std::fs::create_dir_all(&folder).ok()?;
        let lock = File::create(folder.join("warpline.lock")).ok()?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process that is downloading {}", id.repository);
            lock.lock().ok()?;
        }
        Some(lock)
    }

    /// The revision's folder, if it holds all that a model cannot do without.
    pub(super) fn cached(&self, id: &ModelId) -> Option<PathBuf> {
        let root = self.cache.join(id.folder_name());
        let commit = std::fs::read_to_string(root.join("refs").join(id.revision)).unwrap_or(id.revision.to_owned());
        let folder = root.join("snapshots").join(commit.trim());
        let weights = weight_files(&folder).ok()??;
        let mut needed = weights.iter().map(String::as_str).chain(["config.json", TOKENIZER_FILE]);
        needed.all(|name| folder.join(name).exists()).then_some(folder)
    }

    /// A download is never resumed, so its remains would only keep a full disk full. Those in use are left alone.
    pub(super) fn discard_unfinished(&self, id: &ModelId) {
        let blobs = std::fs::read_dir(self.cache.join(id.folder_name()).join("blobs")).into_iter().flatten().flatten();
        for path in blobs.map(|blob| blob.path()).filter(|path| path.extension() == Some("incomplete".as_ref())) {
            let name = Path::new(path.file_name().unwrap_or_default()).with_extension("lock");
            if let Ok(lock) = File::open(self.locks(id).join(name))
                && lock.try_lock().is_ok()
            {
                std::fs::remove_file(path).ok();
            }
        }
    }

    fn locks(&self, id: &ModelId) -> PathBuf {
        self.cache.join(".locks").join(id.folder_name())
    }
}
