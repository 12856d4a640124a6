//! Choosing one of a repository's GGUF files by its type, and fetching its parts.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::cache::Cache;
use super::id::ModelId;
use super::remote::Remote;
use super::transfer;
use crate::checkpoint::{Check, Preview};
use crate::source::gguf::{nearest_supported, part_names};
use crate::{Error, Progress, Result};

const USUAL_TYPE: &str = "Q4_K_M";

/// A file, or all the parts of a split one.
struct Candidate {
    /// In upper case, and without the part's number.
    stem: String,
    parts: Vec<String>,
}

impl Candidate {
    /// `None` for a later part, and for the towers and drafters that lie beside a model.
    fn of(file: &str) -> Option<Self> {
        let stem = file.to_ascii_uppercase().strip_suffix(".GGUF")?.to_owned();
        let name = stem.rsplit('/').next()?;
        if name.contains("MMPROJ") || name.starts_with("MTP-") || name.starts_with("IMATRIX") {
            return None;
        }
        match stem.rsplit_once("-OF-").and_then(|(start, count)| Some((start, count.parse::<u16>().ok()?))) {
            Some((start, count)) => Some(Self {
                parts: part_names(file, count.into())?.collect(),
                stem: start.strip_suffix("-00001")?.into(),
            }),
            None => Some(Self { stem, parts: vec![file.to_owned()] }),
        }
        .filter(|candidate| !candidate.parts.is_empty())
    }

    /// Q4_K is not Q4_K_M, and F16 is not BF16.
    fn is(&self, wanted: &str) -> bool {
        let wanted = wanted.to_ascii_uppercase();
        self.stem.match_indices(wanted.trim_end_matches(".GGUF")).any(|(at, found)| {
            let (before, after) = (&self.stem[..at], &self.stem[at + found.len()..]);
            !before.ends_with(char::is_alphanumeric) && !after.starts_with(|c: char| c.is_alphanumeric() || c == '_')
        })
    }

    /// The last word of the name, which is the type by custom.
    fn label(&self) -> &str {
        self.stem.rsplit(['-', '.', '/']).next().unwrap_or_default()
    }
}

/// Of several files of the type, the one with the plainest name.
fn choose(files: &[String], id: &ModelId) -> Option<Vec<String>> {
    let fitting =
        files.iter().filter_map(|file| Candidate::of(file)).filter(|file| file.is(id.kind.unwrap_or(USUAL_TYPE)));
    fitting.min_by_key(|file| (file.stem.len(), file.parts.len(), file.stem.clone())).map(|file| file.parts)
}

/// The first part, if all are in the cache.
pub(super) fn cached(cache: &Cache, id: &ModelId) -> Option<PathBuf> {
    let commit = cache.commit_of(id.revision);
    let (folder, parts) = (cache.snapshot(&commit), choose(&cache.files(&commit), id)?);
    parts.iter().all(|part| folder.join(part).exists()).then(|| folder.join(&parts[0]))
}

/// Before gigabytes are spent on it.
pub(super) fn refuse_unsupported(id: &ModelId) -> Result<()> {
    match id.kind.and_then(|kind| Some((kind, nearest_supported(kind.rsplit('-').next()?)?))) {
        Some((kind, nearest)) => Err(Error::Checkpoint(format!(
            "GGUF files of type {kind} are not supported\n  try {}:{nearest}",
            id.repository
        ))),
        None => Ok(()),
    }
}

/// Whether GGUF files are the only weights among `files`.
pub(super) fn are_all(files: &[String]) -> bool {
    files.iter().any(|file| Candidate::of(file).is_some()) && !files.iter().any(|file| file.ends_with(".safetensors"))
}

/// Fetches the chosen one of the `files` of a commit, and returns its first part.
pub(super) fn download(
    remote: &Remote,
    cache: &Cache,
    commit: &str,
    files: &[String],
    progress: &dyn Progress,
    check: Check,
) -> Result<PathBuf> {
    let id = remote.id;
    let parts = choose(files, id).ok_or_else(|| {
        let labels: BTreeSet<_> =
            files.iter().filter_map(|file| Some(Candidate::of(file)?.label().to_owned())).collect();
        let labels: Vec<_> = labels.into_iter().filter(|label| nearest_supported(label).is_none()).collect();
        let advice = match labels.first() {
            Some(first) => format!("choose one of {}, as in {}:{first}", labels.join(", "), id.repository),
            None => "it has none of a supported type; for safetensors, leave the type out".to_owned(),
        };
        Error::Checkpoint(format!(
            "{} has no GGUF file of type {}\n  {advice}",
            id.repository,
            id.kind.unwrap_or(USUAL_TYPE)
        ))
    })?;
    let lacks =
        |part: &str| Error::Checkpoint(format!("{} has no {part}, which is a part of {}", id.repository, parts[0]));
    parts.iter().find(|part| !files.contains(part)).map_or(Ok(()), |part| Err(lacks(part)))?;
    // Whatever keeps a size from being known is reported by the download.
    let bytes = |parts: &[String]| -> Option<usize> {
        parts.iter().map(|part| Some(remote.describe(commit, part).ok()??.bytes? as usize)).sum()
    };
    let all = || {
        let usable = files
            .iter()
            .filter_map(|file| Candidate::of(file))
            .filter(|file| nearest_supported(file.label()).is_none());
        usable.filter_map(|file| Some((format!("{}:{}", id.repository, file.label()), bytes(&file.parts)?))).collect()
    };
    check(Preview::Gguf(bytes(&parts).unwrap_or(0), &all)).map_err(Error::Options)?;
    tracing::info!("using {} of {}", parts[0], id.repository);
    let explain = |failure: super::failure::Failure, file| failure.explain(remote.settings, id, file);
    cache.add_snapshot(id.revision, commit).map_err(|error| explain(error.into(), &parts[0]))?;
    for part in &parts {
        transfer::fetch(remote, cache, commit, part, progress)
            .map_err(|failure| explain(failure, part))?
            .ok_or_else(|| lacks(part))?;
    }
    Ok(cache.snapshot(commit).join(&parts[0]))
}
