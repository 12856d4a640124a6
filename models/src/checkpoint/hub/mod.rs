//! Models on the Hugging Face hub, kept in the cache that other tools use too.
//!
//! This file says which files make up a model, and [`gguf`] which of a repository's GGUF files. [`transfer`] brings one of them into the [`cache`], by [`xet`] or by
//! the plain requests of [`remote`].

mod cache;
mod failure;
mod gguf;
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

use super::{Check, Model, Preview};
use crate::source::safetensors::{INDEX_FILE, SINGLE_FILE, companions, weight_files};
use crate::source::{MODEL_OPT_FILE, Source};
use crate::text::{
    CONFIG_FILE, PROCESSOR_TEMPLATE_FILE, TEMPLATE_FILE, TOKENIZER_FILE, TOKENS_FILE, TOOL_TEMPLATE_FILE,
};
use crate::{Error, Progress, Result};

const SAFETENSORS: [&str; 2] = [SINGLE_FILE, INDEX_FILE];

/// Where models come from and where they are kept.
pub(super) struct Hub(Settings);

impl Hub {
    pub fn from_environment() -> Self {
        let home = std::env::home_dir().unwrap_or_else(std::env::temp_dir);
        Self(Settings::read(|name| std::env::var(name).ok(), &home))
    }

    /// The model's folder in the cache, or its GGUF file there. The network is used only if something is missing from it.
    pub fn fetch(&self, model: &str, progress: &dyn Progress, check: Check) -> Result<PathBuf> {
        let id = ModelId::parse(model).ok_or_else(|| {
            Error::Checkpoint(format!(
                "there is no folder {model:?}, and that is not a hub id\n  \
                 a model is a folder, a GGUF file, `org/name[:TYPE][@revision]` or `random:SHAPE`"
            ))
        })?;
        gguf::refuse_unsupported(&id)?;
        let cache = Cache::new(&self.0.cache, &id);
        // The clients run async runtimes of their own, which a thread of the caller's runtime would not allow.
        let download = || {
            let outcome =
                std::thread::scope(|scope| scope.spawn(|| self.download(&id, &cache, progress, check)).join());
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        };
        let folder = complete_snapshot(&cache, &id).filter(|_| id.kind.is_none());
        let lacks_safetensors = || SAFETENSORS.iter().all(|file| cache.is_absent(&cache.commit_of(id.revision), file));
        if folder.is_none()
            && (id.kind.is_some() || self.0.offline || lacks_safetensors())
            && let Some(file) = gguf::cached(&cache, &id)
        {
            return Ok(file);
        }
        match folder {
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
        if id.kind.is_some() {
            let (commit, files) = remote.list().map_err(|failure| failure.explain(&self.0, id, "the list of files"))?;
            return gguf::download(&remote, cache, &commit, &files, progress, check);
        }
        // A repository of GGUF files may have some of the small files too.
        let or_gguf = |error: Error| match remote.list() {
            Ok((commit, files)) if gguf::are_all(&files) => {
                SAFETENSORS.iter().try_for_each(|file| cache.note_absent(&commit, file)).ok();
                gguf::download(&remote, cache, &commit, &files, progress, check)
            }
            _ => Err(error),
        };
        let get = |revision: &str, file: &str| {
            transfer::fetch(&remote, cache, revision, file, progress)
                .map_err(|failure| failure.explain(&self.0, id, file))
        };

        // Asking for the others by commit keeps them from a branch that moves meanwhile.
        let Some(commit) = get(id.revision, "config.json")? else { return or_gguf(not_found(id)) };
        let folder = cache.snapshot(&commit);
        let read_settings = || crate::config::Settings::read(&folder);
        if let Err(error) = read_settings() {
            return or_gguf(error);
        }
        let lacks = |what: &str| Error::Checkpoint(format!("{} has no {what}", id.repository));
        if get(&commit, TOKENIZER_FILE)?.is_none() {
            return or_gguf(lacks("tokenizer.json; other forms of tokenizer are not supported"));
        }
        let templates = [TEMPLATE_FILE, TOOL_TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE];
        for optional in
            [CONFIG_FILE, TOKENS_FILE, "generation_config.json", MODEL_OPT_FILE].into_iter().chain(templates)
        {
            get(&commit, optional)?;
        }
        // One of those may be all that says how the weights are quantized.
        let preview = |settings| check(Preview::Config(&Model { settings, source: Source::Absent }));
        if let Err(error) = read_settings().and_then(|settings| preview(settings).map_err(Error::Options)) {
            return or_gguf(error);
        }
        let has_index = get(&commit, INDEX_FILE)?.is_some();
        for shard in companions(&folder) {
            get(&commit, &shard)?;
        }
        if get(&commit, SINGLE_FILE)?.is_none() {
            let no_weights =
                "model.safetensors and no index of shards; only safetensors and GGUF weights are supported";
            if !has_index {
                return or_gguf(lacks(no_weights));
            }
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
