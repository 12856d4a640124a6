//! Models on the Hugging Face hub, kept in the cache that other tools use too.
//!
//! This file says which files make up a model. [`transfer`] brings one of them into the [`cache`], by [`xet`] or by
//! the plain requests of [`remote`].

mod cache;
mod failure;
mod id;
mod remote;
mod settings;
#[cfg(test)]
mod tests;
mod transfer;
mod xet;

use std::panic::resume_unwind;
use std::path::PathBuf;

use cache::Cache;
use failure::not_found;
use id::ModelId;
use remote::Remote;
use settings::Settings;

use super::{Check, Model};
use crate::source::Source;
use crate::source::safetensors::{INDEX_FILE, SINGLE_FILE, weight_files};
use crate::text::{CONFIG_FILE, TEMPLATE_FILE, TOKENIZER_FILE, TOKENS_FILE, TOOL_TEMPLATE_FILE};
use crate::{Error, Progress, Result};

/// Where models come from and where they are kept.
pub(super) struct Hub(Settings);

impl Hub {
    pub fn from_environment() -> Self {
        let home = std::env::home_dir().unwrap_or_else(std::env::temp_dir);
        Self(Settings::read(|name| std::env::var(name).ok(), &home))
    }

    /// The model's folder in the cache. The network is used only if something is missing from it.
    pub fn fetch(&self, model: &str, progress: &dyn Progress, check: Check) -> Result<PathBuf> {
        let id = ModelId::parse(model).ok_or_else(|| {
            Error::Checkpoint(format!(
                "there is no folder {model:?}, and that is not a hub id\n  \
                 a model is a folder, `org/name[@revision]` or `random:SHAPE`"
            ))
        })?;
        let cache = Cache::new(&self.0.cache, &id);
        // The clients run async runtimes of their own, which a thread of the caller's runtime would not allow.
        let download = || {
            let outcome =
                std::thread::scope(|scope| scope.spawn(|| self.download(&id, &cache, progress, check)).join());
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        };
        match complete_snapshot(&cache, &id) {
            Some(folder) if self.0.offline || folder.join(CONFIG_FILE).exists() => Ok(folder),
            // Another tool may have fetched only some files, or the model may have no such file.
            Some(folder) => Ok(download().unwrap_or(folder)),
            None if self.0.offline => Err(Error::Checkpoint(format!(
                "{model} is not a folder and is not complete in the cache at {}, and HF_HUB_OFFLINE is set\n  \
                 unset it to download the model",
                self.0.cache.display()
            ))),
            None => download(),
        }
    }

    /// The weights come last, so a folder that has them has the rest, and an unsupported model costs no time.
    fn download(&self, id: &ModelId, cache: &Cache, progress: &dyn Progress, check: Check) -> Result<PathBuf> {
        let remote = Remote::new(&self.0, id)?;
        let get = |revision: &str, file: &str| {
            transfer::fetch(&remote, cache, revision, file, progress)
                .map_err(|failure| failure.explain(&self.0, id, file))
        };

        // Asking for the others by commit keeps them from a branch that moves meanwhile.
        let commit = get(id.revision, "config.json")?.ok_or_else(|| not_found(id))?;
        let folder = cache.snapshot(&commit);
        let settings = crate::config::Settings::read(&folder)?;
        let lacks = |what: &str| Error::Checkpoint(format!("{} has no {what}", id.repository));
        get(&commit, TOKENIZER_FILE)?
            .ok_or_else(|| lacks("tokenizer.json; other forms of tokenizer are not supported"))?;
        for optional in [CONFIG_FILE, TOKENS_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE, "generation_config.json"] {
            get(&commit, optional)?;
        }
        check(&Model { settings, source: Source::Absent }).map_err(Error::Options)?;
        if get(&commit, SINGLE_FILE)?.is_none() {
            let no_weights = "model.safetensors and no index of shards; only safetensors weights are supported";
            get(&commit, INDEX_FILE)?.ok_or_else(|| lacks(no_weights))?;
            for shard in weight_files(&folder)?.unwrap_or_default() {
                get(&commit, &shard)?.ok_or_else(|| lacks(&format!("{shard}, though {INDEX_FILE} names it")))?;
            }
        }
        Ok(folder)
    }
}

/// The revision's folder, if it holds all that a model cannot do without.
fn complete_snapshot(cache: &Cache, id: &ModelId) -> Option<PathBuf> {
    let folder = cache.snapshot(&cache.commit_of(id.revision));
    let weights = weight_files(&folder).ok()??;
    let mut needed = weights.iter().map(String::as_str).chain(["config.json", TOKENIZER_FILE]);
    needed.all(|name| folder.join(name).exists()).then_some(folder)
}
