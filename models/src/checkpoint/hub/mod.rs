//! Models on the Hugging Face hub, kept in the cache that other tools use too.

mod cache;
pub(crate) mod towers;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use super::tensors::{INDEX_FILE, SINGLE_FILE, weight_files};
use crate::text::{CONFIG_FILE, TEMPLATE_FILE, TOKENIZER_FILE, TOKENS_FILE, TOOL_TEMPLATE_FILE};
use crate::{Config, Error, Progress, Result};

/// Smaller files come and go too quickly for a progress bar.
const REPORTED_BYTES: u64 = 4 << 20;

/// Where models come from and where they are kept. The client finds the token by itself.
pub(super) struct Hub {
    endpoint: String,
    cache: PathBuf,
    offline: bool,
    /// How long a download may make no progress.
    patience: Duration,
}

/// `owner/name@revision`.
struct ModelId<'a> {
    repository: &'a str,
    revision: &'a str,
}

impl<'a> ModelId<'a> {
    fn parse(model: &'a str) -> Option<Self> {
        let (repository, revision) = model.split_once('@').unwrap_or((model, "main"));
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
        };
        let (owner, name) = repository.split_once('/')?;
        [owner, name].into_iter().chain(revision.split('/')).all(is_name).then_some(Self { repository, revision })
    }

    /// What the cache calls the repository.
    fn folder_name(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }
}

impl Hub {
    pub fn from_environment() -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let is_on = |value: String| ["1", "on", "true", "yes"].contains(&value.to_ascii_lowercase().as_str());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse().ok()).unwrap_or(60u32);
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: cache::locate(variable, &std::env::home_dir().unwrap_or_else(std::env::temp_dir)),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            patience: Duration::from_secs(seconds.into()),
        }
    }

    /// The model's folder in the cache. The network is used only if something is missing from it.
    pub fn fetch(&self, model: &str, progress: &dyn Progress) -> Result<PathBuf> {
        let id = ModelId::parse(model).ok_or_else(|| {
            Error::Checkpoint(format!(
                "there is no folder {model:?}, and that is not a hub id\n  \
                 a model is a folder, `org/name[@revision]` or `random:SHAPE`"
            ))
        })?;
        match self.cached(&id) {
            Some(folder) if self.offline || folder.join(CONFIG_FILE).exists() => Ok(folder),
            // Another tool may have fetched only some files, or the model may have no such file.
            Some(folder) => Ok(self.download(&id, progress).unwrap_or(folder)),
            None if self.offline => Err(Error::Checkpoint(format!(
                "{model} is not a folder and is not complete in the cache at {}, and HF_HUB_OFFLINE is set\n  \
                 unset it to download the model",
                self.cache.display()
            ))),
            None => {
                let _turn = self.wait_for_turn(&id);
                self.cached(&id).map_or_else(|| self.download(&id, progress), Ok)
            }
        }
    }

    /// The weights come last, so a folder that has them has the rest, and an unsupported model costs no time.
    fn download(&self, id: &ModelId, progress: &dyn Progress) -> Result<PathBuf> {
        let client = HFClient::builder().endpoint(&self.endpoint).cache_dir(&self.cache).build_sync();
        let client =
            client.map_err(|error| Error::Checkpoint(format!("cannot use HF_ENDPOINT {}: {error}", self.endpoint)))?;
        let (owner, name) = hf_hub::split_id(id.repository);
        let repository = client.model(owner, name);
        let get = |revision: &str, file: &str| self.download_file(&repository, id, revision, file, progress);

        let config = get(id.revision, "config.json")?.ok_or_else(|| not_found(id))?;
        let folder = config.parent().unwrap_or(&self.cache);
        // The folder is named for the commit, which keeps the other files from a branch that moves meanwhile.
        let commit = folder.file_name().unwrap_or_default().to_string_lossy();
        Config::read(folder)?;
        let lacks = |what: &str| Error::Checkpoint(format!("{} has no {what}", id.repository));
        get(&commit, TOKENIZER_FILE)?
            .ok_or_else(|| lacks("tokenizer.json; other forms of tokenizer are not supported"))?;
        for optional in [CONFIG_FILE, TOKENS_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE, "generation_config.json"] {
            get(&commit, optional)?;
        }
        if get(&commit, SINGLE_FILE)?.is_none() {
            let no_weights = "model.safetensors and no index of shards; only safetensors weights are supported";
            get(&commit, INDEX_FILE)?.ok_or_else(|| lacks(no_weights))?;
            for shard in weight_files(folder)?.unwrap_or_default() {
                get(&commit, &shard)?.ok_or_else(|| lacks(&format!("{shard}, though {INDEX_FILE} names it")))?;
            }
        }
        Ok(folder.to_owned())
    }

    /// `None` if the hub has no such file.
    fn download_file(
        &self,
        repository: &HFRepositorySync<RepoTypeModel>,
        id: &ModelId,
        revision: &str,
        file: &str,
        progress: &dyn Progress,
    ) -> Result<Option<PathBuf>> {
        // The client has no timeouts, so it works on a thread that can be left behind.
        let (sender, updates) = mpsc::channel();
        let (repository, revision, name) = (repository.clone(), revision.to_owned(), file.to_owned());
        std::thread::spawn(move || {
            loop {
                let request = repository.download_file().filename(&name).revision(&revision);
                match request.progress(Updates(sender.clone())).send() {
                    Err(HFError::CacheLockTimeout { .. }) if sender.send(Update::Locked).is_ok() => {}
                    result => break sender.send(Update::Done(result)).ok(),
                }
            }
        });

        let (mut total, mut done) = (0, 0);
        let mut shown = false;
        let result = loop {
            match updates.recv_timeout(self.patience) {
                Ok(Update::Total(bytes)) => total = bytes,
                Ok(Update::Reached(bytes)) if total >= REPORTED_BYTES && bytes > done => {
                    if !std::mem::replace(&mut shown, true) {
                        progress.start(&format!("Downloading {file}"), total);
                    }
                    progress.advance(bytes - std::mem::replace(&mut done, bytes));
                }
                Ok(Update::Reached(_)) => {}
                Ok(Update::Locked) => tracing::info!("waiting for another process that is downloading {file}"),
                Ok(Update::Done(result)) => break result,
                Err(RecvTimeoutError::Timeout) => {
                    break Err(HFError::Other(format!("nothing arrived for {} s", self.patience.as_secs())));
                }
                Err(RecvTimeoutError::Disconnected) => break Err(HFError::Other("the client stopped".to_owned())),
            }
        };
        if shown {
            progress.finish();
        }
        match result.and_then(|path| check_size(path, total)) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => {
                self.discard_unfinished(id);
                Err(self.explain(id, file, total > 0, &error))
            }
        }
    }

    fn explain(&self, id: &ModelId, file: &str, started: bool, error: &HFError) -> Error {
        let (model, endpoint, cache) = (id.repository, &self.endpoint, self.cache.display());
        let causes = || std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        let cause = causes().last().map(ToString::to_string).unwrap_or_default();
        Error::Checkpoint(match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context }
                if context.error_code.as_deref() == Some("GatedRepo") =>
            {
                format!(
                    "{model} is gated\n  \
                     accept its terms at {endpoint}/{model}, and set HF_TOKEN to a token of that account"
                )
            }
            // The hub does not tell strangers a private model from one that does not exist.
            HFError::AuthRequired { .. }
            | HFError::Forbidden { .. }
            | HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. } => return not_found(id),
            HFError::RateLimited { .. } => format!("{endpoint} is limiting requests\n  wait a little, or set HF_TOKEN"),
            HFError::Io(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => format!(
                "the cache at {cache} is full, so {file} of {model} does not fit\n  \
                 free some space, or set HF_HOME to a folder on a larger disk"
            ),
            HFError::Io(_) => {
                format!("cannot write to the cache at {cache}: {cause}\n  set HF_HOME to a folder that is writable")
            }
            _ if started => format!(
                "the download of {file} of {model} was interrupted: {cause}\n  \
                 run the command again; the files that are complete are kept in {cache}"
            ),
            _ => format!(
                "cannot download {model} from {endpoint}: {cause}\n  \
                 check the network, HTTPS_PROXY and HF_ENDPOINT, or give a folder that holds the model"
            ),
        })
    }
}

fn not_found(ModelId { repository, revision }: &ModelId) -> Error {
    Error::Checkpoint(format!(
        "model {repository} was not found: it is not a folder, and the hub shows no config.json for it at revision \
         {revision}\n  check the spelling; if the model is private or gated, set HF_TOKEN to a token that may read it"
    ))
}

/// The client stores whatever the server sends, even an error page, and would then take it for the file for good.
fn check_size(path: PathBuf, expected_bytes: u64) -> hf_hub::HFResult<PathBuf> {
    let bytes = path.metadata()?.len();
    if expected_bytes == 0 || bytes == expected_bytes {
        return Ok(path);
    }
    let blob = path.canonicalize()?;
    for path in [&path, &blob] {
        std::fs::remove_file(path).ok();
    }
    Err(HFError::Other(format!("{bytes} bytes arrived instead of {expected_bytes}")))
}

enum Update {
    Total(u64),
    Reached(u64),
    Locked,
    Done(hf_hub::HFResult<PathBuf>),
}

struct Updates(Sender<Update>);

impl ProgressHandler for Updates {
    fn on_progress(&self, event: &ProgressEvent) {
        let update = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => Update::Total(*total_bytes),
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                Update::Reached(*bytes_completed)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                Update::Reached(files.iter().map(|file| file.bytes_completed).sum())
            }
            _ => return,
        };
        self.0.send(update).ok();
    }
}

#[cfg(test)]
mod tests;
