//! Plain requests for a repository's files.
//!
//! They are not left to `hf-hub`, which cannot resume a download or do without Xet, caches a file before it can be
//! checked, and hides the header that says when a rate limit ends.

use std::io::Read;
use std::thread::sleep;
use std::time::Duration;

use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde_json::Value;

use super::failure::Failure;
use super::id::ModelId;
use super::settings::{HUB, Settings};
use crate::Error;

const MOST_REDIRECTS: usize = 10;
const MOST_LISTING_BYTES: u64 = 32 << 20;
/// Few, since the usual cause is a machine with no network.
const MOST_RETRIES: u32 = 3;
/// The hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(310);

/// One repository on the hub or on a mirror.
pub(super) struct Remote<'a> {
    pub settings: &'a Settings,
    pub id: &'a ModelId<'a>,
    endpoint: Url,
    client: Client,
}

/// What the hub says of a file.
pub(super) struct Listing {
    pub commit: String,
    /// Names the file's bytes.
    pub etag: String,
    pub bytes: Option<u64>,
    xet_hash: Option<String>,
}

impl Listing {
    pub fn is_on_xet(&self) -> bool {
        self.xet_hash.is_some()
    }

    /// The ETag of a file in large-file storage is its SHA-256, unless a mirror passes on that of Xet's gateway.
    pub fn sha256(&self) -> Option<&str> {
        let is_digest = self.etag.len() == 64 && self.etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        (is_digest && self.xet_hash.as_ref() != Some(&self.etag)).then_some(&self.etag)
    }
}

impl<'a> Remote<'a> {
    pub fn new(settings: &'a Settings, id: &'a ModelId) -> crate::Result<Self> {
        if let Some(token) = &settings.token
            && !token.secret.bytes().all(|byte| byte.is_ascii_graphic())
        {
            let origin = &token.origin;
            return Err(Error::Checkpoint(format!("the token in {origin} has a space or a stray character in it")));
        }
        let unusable = |why: String| Error::Checkpoint(format!("cannot use HF_ENDPOINT {}: {why}", settings.endpoint));
        let endpoint = Url::parse(&settings.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| unusable(format!("expected a URL such as {HUB}")))?;
        // The timeout is for each read, not for a whole file.
        let client = Client::builder().timeout(settings.patience).redirect(Policy::none());
        let client = client.user_agent(concat!("warpline/", env!("CARGO_PKG_VERSION"))).build();
        Ok(Self { settings, id, endpoint, client: client.map_err(|error| unusable(error.to_string()))? })
    }

    /// `None` if the hub has no such file.
    pub fn describe(&self, revision: &str, file: &str) -> Result<Option<Listing>, Failure> {
        self.with_retries(|| self.describe_once(revision, file))
    }

    /// The commit of the model's revision, and the names of its files.
    pub fn list(&self) -> Result<(String, Vec<String>), Failure> {
        let mut url = self.endpoint.clone();
        let segments =
            ["api", "models"].into_iter().chain(self.id.repository.split('/')).chain(["revision", self.id.revision]);
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        let text = self.with_retries(|| {
            let response = self.follow(Method::GET, url.clone(), 0, |_| true)?;
            if !self.is_found(&response)? {
                return Err(Failure::NotFound);
            }
            let mut text = Vec::new();
            response.take(MOST_LISTING_BYTES).read_to_end(&mut text).map_err(|error| Failure::of_connection(&error))?;
            Ok(text)
        })?;
        let listing: Value = serde_json::from_slice(&text).unwrap_or_default();
        let commit =
            listing["sha"].as_str().filter(|sha| !sha.is_empty() && sha.chars().all(|c| c.is_ascii_alphanumeric()));
        let (Some(commit), Some(files)) = (commit, listing["siblings"].as_array()) else {
            return Err(Failure::NotAHub("its answer has no list of the model's files, as a hub's would".into()));
        };
        // They become names in the cache.
        let is_inside = |name: &&str| {
            !name.split('/').any(|part| ["", ".", ".."].contains(&part)) && !name.contains(char::is_control)
        };
        let names = files.iter().filter_map(|file| file["rfilename"].as_str()).filter(is_inside);
        Ok((commit.to_owned(), names.map(str::to_owned).collect()))
    }

    fn with_retries<T>(&self, ask: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
        let mut retries = 0;
        loop {
            match ask() {
                Err(Failure::Network(_)) if retries < MOST_RETRIES => sleep(self.pause(retries)),
                outcome => return outcome,
            }
            retries += 1;
        }
    }

    /// The file's bytes from `start` on, or all of them if the status is not 206.
    pub fn open(&self, commit: &str, file: &str, start: u64) -> Result<Response, Failure> {
        self.follow(Method::GET, self.url(commit, file), start, |_| true)
    }

    pub fn pause(&self, retries: u32) -> Duration {
        self.settings.first_pause * (1 << retries)
    }

    fn describe_once(&self, revision: &str, file: &str) -> Result<Option<Listing>, Failure> {
        // The hub describes a large file in the answer that redirects to its storage. A mirror may redirect first.
        let mut commit = None;
        let response = self.follow(Method::HEAD, self.url(revision, file), 0, |redirect| {
            commit = header(redirect, "x-repo-commit").map(str::to_owned).or(commit.take());
            commit.is_none() || header(redirect, "x-linked-etag").is_none()
        })?;
        let (status, header) = (response.status(), |name| header(&response, name));
        if !self.is_found(&response)? {
            return Ok(None);
        }
        // Both become names in the cache.
        let name = |title: &str, value: Option<&str>| match value {
            None => Err(Failure::NotAHub(format!("its answer for {file} has no {title}, as a hub's would"))),
            Some(value) if value.contains('/') || ["", ".", ".."].contains(&value) => {
                Err(Failure::NotAHub(format!("its answer for {file} has the {title} {value:?}")))
            }
            Some(value) => Ok(value.to_owned()),
        };
        let etag = header("x-linked-etag").or(header("etag"));
        let length = header("x-linked-size").or(header("content-length").filter(|_| status.is_success()));
        Ok(Some(Listing {
            commit: name("X-Repo-Commit", header("x-repo-commit").or(commit.as_deref()))?,
            etag: name("ETag", etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')))?,
            // Some servers answer every HEAD with a length of zero.
            bytes: length.and_then(|length| length.parse().ok()).filter(|&bytes| bytes > 0),
            xet_hash: header("x-xet-hash").map(str::to_owned),
        }))
    }

    fn is_found(&self, response: &Response) -> Result<bool, Failure> {
        let status = response.status();
        match status.as_u16() {
            200..=399 => Ok(true),
            404 => Ok(false),
            401 | 403 => Err(self.why_refused(response)),
            408 | 500.. => Err(Failure::Network(format!("it answered {status}"))),
            _ => Err(Failure::NotAHub(format!("it answered {status}"))),
        }
    }

    fn why_refused(&self, response: &Response) -> Failure {
        let words = header(response, "x-error-message").unwrap_or_default();
        let code = header(response, "x-error-code").unwrap_or_default();
        let blames_token = code.is_empty() || words.contains("expired") || words.contains("credentials");
        if response.status() == StatusCode::UNAUTHORIZED && self.token_for(response.url()).is_some() && blames_token {
            Failure::TokenRefused(words.to_owned())
        } else if code == "GatedRepo" {
            Failure::Gated
        } else {
            Failure::NotFound
        }
    }

    fn url(&self, revision: &str, file: &str) -> Url {
        let mut url = self.endpoint.clone();
        let segments = self.id.repository.split('/').chain(["resolve", revision]).chain(file.split('/'));
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// The token goes to the endpoint, and to the hub itself if a mirror redirects there: never to any other host.
    fn token_for(&self, url: &Url) -> Option<&str> {
        let is_trusted = url.origin() == self.endpoint.origin() || url.origin().ascii_serialization() == HUB;
        self.settings.token.as_ref().filter(|_| is_trusted).map(|token| token.secret.as_str())
    }

    /// Follows the redirects of which `goes_on` approves.
    fn follow(
        &self,
        method: Method,
        mut url: Url,
        start: u64,
        mut goes_on: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        for _ in 0..=MOST_REDIRECTS {
            let response = self.send(&method, &url, start)?;
            if !response.status().is_redirection() || !goes_on(&response) {
                return Ok(response);
            }
            let location = header(&response, "location").and_then(|location| url.join(location).ok());
            url = location.ok_or_else(|| Failure::NotAHub(format!("it answered {}", response.status())))?;
        }
        Err(Failure::NotAHub(format!("it redirected more than {MOST_REDIRECTS} times")))
    }

    /// Sits out a rate limit.
    fn send(&self, method: &Method, url: &Url, start: u64) -> Result<Response, Failure> {
        let mut retries = 0;
        loop {
            let mut request = self.client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token_for(url) {
                request = request.bearer_auth(token);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = request.send().map_err(|error| Failure::of_connection(&error.without_url()))?;
            if response.status() != StatusCode::TOO_MANY_REQUESTS {
                return Ok(response);
            }
            let reset = limit_reset(header(&response, "ratelimit"), header(&response, "retry-after"));
            if retries == MOST_RETRIES || reset.is_some_and(|reset| reset > LONGEST_WAIT) {
                return Err(Failure::RateLimited(reset));
            }
            // The reset is in whole seconds, so it may lie a little later than it says.
            let wait = reset.unwrap_or_default() + self.pause(retries + 1);
            tracing::warn!("{} is limiting requests; waiting {} s", self.settings.endpoint, wait.as_secs());
            sleep(wait);
            retries += 1;
        }
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `RateLimit: "resolvers";r=0;t=55` has the requests that remain and the seconds until there are more.
fn limit_reset(rate_limit: Option<&str>, retry_after: Option<&str>) -> Option<Duration> {
    let parameter = |limit: &str, name| limit.split(';').find_map(|part| part.trim().strip_prefix(name)?.parse().ok());
    let spent = rate_limit.unwrap_or_default().split(',').filter(|limit| parameter(limit, "r=") == Some(0));
    let seconds = spent.filter_map(|limit| parameter(limit, "t=")).max();
    seconds.or_else(|| retry_after?.parse().ok()).map(Duration::from_secs)
}
