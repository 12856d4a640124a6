//! Why a file did not arrive, and what the user can do about it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::id::ModelId;
use super::settings::Settings;
use crate::Error;

pub(super) enum Failure {
    /// The hub does not tell strangers a private model from one that does not exist.
    NotFound,
    Gated,
    /// With the hub's own words, if it had any.
    TokenRefused(String),
    /// With the time until the limit is lifted, if the hub named it.
    RateLimited(Option<Duration>),
    /// The answer is not one that a hub gives.
    NotAHub(String),
    /// The connection or the server failed, and may do better next time.
    Network(String),
    Stalled,
    /// One of the last two, once the file's bytes were being asked for.
    Interrupted(Box<Self>),
    WrongBytes(String),
    Cache(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Cache(error)
    }
}

impl Failure {
    /// Keeps only the root cause: the outer ones may hold a signed URL.
    pub fn of_connection(error: &(dyn std::error::Error + 'static)) -> Self {
        let outer = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref).map_or(error, |inner| inner);
        if outer.downcast_ref::<reqwest::Error>().is_some_and(reqwest::Error::is_timeout) {
            return Self::Stalled;
        }
        let causes = std::iter::successors(Some(outer), |error| error.source());
        Self::Network(causes.last().map(ToString::to_string).unwrap_or_default())
    }

    pub fn is_full_disk(&self) -> bool {
        matches!(self, Self::Cache(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
    }

    pub fn explain(&self, settings: &Settings, id: &ModelId, file: &str) -> Error {
        let (model, endpoint, cache) = (id.repository, &settings.endpoint, settings.cache.display());
        let cause = |failure: &Self| match failure {
            Self::Network(cause) | Self::NotAHub(cause) => cause.clone(),
            _ => format!("nothing arrived for {} s", settings.patience.as_secs()),
        };
        Error::Checkpoint(match self {
            Self::NotFound => return not_found(id),
            Self::Gated => format!(
                "{model} is gated\n  \
                 accept its terms at {endpoint}/{model}, and set HF_TOKEN to a token of that account"
            ),
            Self::TokenRefused(words) => format!(
                "{endpoint} refused the token in {}, which has expired or is not valid{}\n  \
                 make a new one at {endpoint}/settings/tokens; a public model needs none",
                settings.token.as_ref().map_or("HF_TOKEN", |token| &token.origin),
                if words.is_empty() { String::new() } else { format!(": {words}") },
            ),
            Self::RateLimited(wait) => format!(
                "{endpoint} is limiting requests\n  try again in {}, or set HF_TOKEN for a higher limit",
                wait.map_or("a few minutes".to_owned(), |wait| format!("{} s", wait.as_secs()))
            ),
            Self::NotAHub(_) | Self::Network(_) | Self::Stalled => format!(
                "cannot download {model} from {endpoint}: {}\n  \
                 check the network, HTTPS_PROXY and HF_ENDPOINT, or give a folder that holds the model",
                cause(self)
            ),
            Self::Interrupted(failure) => format!(
                "the download of {file} of {model} was interrupted: {}\n  \
                 run the command again to go on; what has arrived is kept in {cache}",
                cause(failure)
            ),
            Self::WrongBytes(how) => format!(
                "{file} of {model} arrived damaged from {endpoint}, and was discarded: {how}\n  \
                 run the command again; if this repeats, check HTTPS_PROXY and HF_ENDPOINT"
            ),
            Self::Cache(_) if self.is_full_disk() => format!(
                "the cache at {cache} is full, so {file} of {model} does not fit\n  \
                 free some space, or set HF_HOME to a folder on a larger disk"
            ),
            Self::Cache(error) => {
                format!("cannot write to the cache at {cache}: {error}\n  set HF_HOME to a folder that is writable")
            }
        })
    }
}

pub(super) fn not_found(ModelId { repository, revision, kind }: &ModelId) -> Error {
    let sought = if kind.is_some() { "files" } else { "config.json" };
    Error::Checkpoint(format!(
        "model {repository} was not found: it is not a folder, and the hub shows no {sought} for it at revision \
         {revision}\n  check the spelling; if the model is private or gated, set HF_TOKEN to a token that may read it"
    ))
}
