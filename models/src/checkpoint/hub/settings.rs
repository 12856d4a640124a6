//! The environment's variables, read as `huggingface_hub` reads them.

use std::path::{Path, PathBuf};
use std::time::Duration;

pub(super) const HUB: &str = "https://huggingface.co";

pub(super) struct Settings {
    /// With no slash at its end.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<Token>,
    pub offline: bool,
    pub uses_xet: bool,
    /// How long a download may make no progress.
    pub patience: Duration,
    /// Before a request is repeated. It doubles each time.
    pub first_pause: Duration,
}

/// Has no `Debug`, so that it cannot be logged.
pub(super) struct Token {
    pub secret: String,
    /// The variable or the file that held it.
    pub origin: String,
}

impl Settings {
    pub fn read(variable: impl Fn(&str) -> Option<String>, home: &Path) -> Self {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let is_on = |name| {
            variable(name).is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_ascii_lowercase()))
        };
        let path = |name| {
            let path = PathBuf::from(variable(name)?);
            Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home.join(rest)))
        };
        let user_cache = path("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache"));
        let hf_home = path("HF_HOME").unwrap_or_else(|| user_cache.join("huggingface"));

        let named = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().find_map(|name| Some((variable(name)?, name)));
        let token = named.and_then(|(text, name)| Token::clean(&text, name)).or_else(|| {
            let file = path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"));
            Token::clean(&std::fs::read_to_string(&file).ok()?, &file.to_string_lossy())
        });
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.trim().parse::<u32>().ok());
        Self {
            endpoint: variable("HF_ENDPOINT").as_deref().unwrap_or(HUB).trim().trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| hf_home.join("hub")),
            token: token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: is_on("HF_HUB_OFFLINE"),
            uses_xet: !is_on("HF_HUB_DISABLE_XET"),
            patience: Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(60).into()),
            first_pause: Duration::from_millis(500),
        }
    }
}

impl Token {
    fn clean(text: &str, origin: &str) -> Option<Self> {
        let secret = text.replace(['\r', '\n', '\u{feff}'], "").trim().to_owned();
        (!secret.is_empty()).then(|| Self { secret, origin: origin.to_owned() })
    }
}
