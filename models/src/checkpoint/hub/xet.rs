//! The hub's faster protocol, which fetches a file's chunks side by side. `hf-hub` speaks it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFResult};

use super::remote::Remote;

/// Downloads a file to `to`, which appears only if all went well. `reached` is told the bytes so far.
pub(super) fn download(
    remote: &Remote,
    commit: &str,
    file: &str,
    to: &Path,
    mut reached: impl FnMut(u64),
) -> Result<(), String> {
    let Remote { settings, id, .. } = remote;
    let mut client = HFClient::builder().endpoint(&settings.endpoint).cache_dir(staging(to));
    if let Some(token) = &settings.token {
        client = client.token(&token.secret);
    }
    let (owner, name) = hf_hub::split_id(id.repository);
    let repository = client.build().map_err(|error| error.to_string())?.model(owner, name);

    // The client has no timeout. It gets a runtime of its own, whose end stops all of its tasks.
    let runtime = tokio::runtime::Runtime::new().map_err(|error| error.to_string())?;
    let (sender, updates) = mpsc::channel();
    let (commit, file) = (commit.to_owned(), file.to_owned());
    runtime.spawn(async move {
        let request = repository.download_file().filename(file).revision(commit).progress(Updates(sender.clone()));
        sender.send(Update::Done(request.send().await)).ok();
    });

    // It reports ten times a second even when nothing moves, so only a higher count is a sign of life.
    let (mut furthest, mut deadline) = (0, Instant::now() + settings.patience);
    let outcome = loop {
        match updates.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Update::Done(outcome)) => break outcome.map_err(|error| error.to_string()),
            Ok(Update::Reached(bytes)) if bytes > furthest => {
                (furthest, deadline) = (bytes, Instant::now() + settings.patience);
                reached(bytes);
            }
            Ok(Update::Reached(_)) => {}
            Err(RecvTimeoutError::Timeout) => {
                break Err(format!("nothing arrived for {} s", settings.patience.as_secs()));
            }
            Err(RecvTimeoutError::Disconnected) => break Err("the client stopped".to_owned()),
        }
    };
    runtime.shutdown_timeout(Duration::from_secs(1));
    let moved = |link: PathBuf| link.canonicalize().and_then(|blob| fs::rename(blob, to));
    let outcome = outcome.and_then(|link| moved(link).map_err(|error| error.to_string()));
    discard_remains(to);
    outcome
}

/// Deletes what a download to `to` left behind. Xet's client cannot go on from it.
pub(super) fn discard_remains(to: &Path) {
    fs::remove_dir_all(staging(to)).ok();
}

/// A cache for this one file, since the client would put it in the real one unchecked.
fn staging(to: &Path) -> PathBuf {
    to.with_extension("xet")
}

enum Update {
    Reached(u64),
    Done(HFResult<PathBuf>),
}

struct Updates(Sender<Update>);

impl ProgressHandler for Updates {
    fn on_progress(&self, event: &ProgressEvent) {
        let bytes = match event {
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => *bytes_completed,
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            _ => return,
        };
        self.0.send(Update::Reached(bytes)).ok();
    }
}
