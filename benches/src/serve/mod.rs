//! Loading any OpenAI-style server with streamed requests.

mod stream;
mod summary;

use std::error::Error as _;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use reqwest::{Client, Method, RequestBuilder, Response, Url};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use self::stream::Stream;
pub use self::summary::{Percentiles, Summary};
use crate::{Error, Result};

/// Common words, each one token in most vocabularies.
const WORDS: [&str; 24] = [
    "the", "of", "and", "to", "in", "is", "it", "that", "was", "for", "on", "are", "with", "as", "they", "be", "at",
    "one", "have", "this", "from", "or", "had", "by",
];

/// The requests to send, and when.
#[derive(Clone, Debug)]
pub struct Load {
    /// The server's address, with or without `/v1`.
    pub url: String,
    pub api_key: Option<String>,
    /// By default the first that the server lists.
    pub model: Option<String>,
    pub requests: usize,
    /// The most requests in flight.
    pub concurrency: Option<usize>,
    /// Requests arrive at random with this mean rate. Without it all arrive at the start.
    pub requests_per_s: Option<f64>,
    pub prompts: Prompts,
    pub prompt_tokens: usize,
    /// The length of each reply.
    pub tokens: usize,
    /// More fields for each request's body, such as `temperature`.
    pub fields: Map<String, Value>,
    /// How long the server may stay silent before a request fails.
    pub timeout: Duration,
    /// Repeats the prompts and arrivals, which a server's prefix cache will notice.
    pub seed: Option<u64>,
}

/// How prompts are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prompts {
    /// Token ids to `/v1/completions`, which gives exact lengths.
    TokenIds,
    /// Words to `/v1/completions`.
    Text,
    /// Words to `/v1/chat/completions`.
    Chat,
}

/// A complete reply.
struct Reply {
    sent: Instant,
    arrivals: Vec<Instant>,
    ended: Instant,
    prompt_tokens: usize,
    output_tokens: usize,
}

impl Load {
    /// Sends every request and waits for its reply. A request that fails is counted, and stops no other.
    pub fn run(&self) -> Result<Summary> {
        let runtime = tokio::runtime::Runtime::new().map_err(|error| format!("cannot start threads: {error}"));
        runtime.and_then(|runtime| runtime.block_on(self.send_all())).map_err(Error::Failed)
    }

    async fn send_all(&self) -> std::result::Result<Summary, String> {
        let builder = Client::builder().no_proxy().connect_timeout(self.timeout).read_timeout(self.timeout);
        let client = builder.build().map_err(describe)?;
        let base = api_base(&self.url)?;
        let route = |method, path: &str| {
            let request = client.request(method, format!("{base}/{path}"));
            if let Some(key) = &self.api_key { request.bearer_auth(key) } else { request }
        };
        let model = match &self.model {
            Some(model) => model.clone(),
            None => first_model(route(Method::GET, "models")).await.map_err(|error| {
                format!("cannot ask the server for its model: {error}\n  check --url and --api-key, or give --model")
            })?,
        };

        let mut rng = self.seed.map_or_else(StdRng::from_os_rng, StdRng::seed_from_u64);
        let path = if self.prompts == Prompts::Chat { "chat/completions" } else { "completions" };
        let requests: Vec<_> =
            (0..self.requests).map(|_| route(Method::POST, path).json(&self.body(&model, &mut rng))).collect();

        let places = Arc::new(Semaphore::new(self.concurrency.unwrap_or(self.requests)));
        let start = Instant::now();
        let (mut arrival, mut tasks) = (start, Vec::new());
        for request in requests {
            if let Some(rate) = self.requests_per_s {
                tokio::time::sleep_until(arrival.into()).await;
                arrival += poisson_gap(rate, &mut rng);
            }
            let place = places.clone().acquire_owned().await.expect("the semaphore is never closed");
            let prompt_tokens = self.prompt_tokens;
            tasks.push(tokio::spawn(async move {
                let _place = place;
                follow(request, prompt_tokens).await
            }));
        }
        let mut outcomes = Vec::new();
        for task in tasks {
            outcomes.push(task.await.map_err(|error| error.to_string())?);
        }
        Ok(Summary::new(model, outcomes, start.elapsed()))
    }

    fn body(&self, model: &str, rng: &mut StdRng) -> Map<String, Value> {
        let mut words =
            || (0..self.prompt_tokens).filter_map(|_| WORDS.choose(rng).copied()).collect::<Vec<_>>().join(" ");
        let prompt = match self.prompts {
            Prompts::Text => ("prompt", json!(words())),
            Prompts::Chat => ("messages", json!([{"role": "user", "content": words()}])),
            // Every vocabulary has these ids, and which ones a prompt holds does not change its cost.
            Prompts::TokenIds => ("prompt", (0..self.prompt_tokens).map(|_| rng.random_range(32..256)).collect()),
        };
        let fields = [
            ("model", json!(model)),
            prompt,
            ("max_tokens", json!(self.tokens)),
            ("ignore_eos", json!(true)),
            ("stream", json!(true)),
            ("stream_options", json!({"include_usage": true})),
        ];
        fields.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(self.fields.clone()).collect()
    }
}

/// The wait until the next arrival of a Poisson process.
fn poisson_gap(requests_per_s: f64, rng: &mut StdRng) -> Duration {
    Duration::from_secs_f64((1.0 - rng.random::<f64>()).ln().abs() / requests_per_s)
}

/// The address under which the routes lie, from that of the server or of any route.
fn api_base(url: &str) -> std::result::Result<String, String> {
    let whole = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let parsed = Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let parsed = parsed.ok_or("--url is not an HTTP address such as http://127.0.0.1:8000")?;
    let routes = ["/", "/completions", "/chat", "/v1"];
    Ok(format!("{}/v1", routes.iter().fold(parsed.as_str(), |url, end| url.trim_end_matches(end))))
}

async fn first_model(request: RequestBuilder) -> std::result::Result<String, String> {
    let list: Value = send(request).await?.json().await.map_err(describe)?;
    Ok(list["data"][0]["id"].as_str().ok_or("/v1/models lists none")?.to_owned())
}

async fn follow(request: RequestBuilder, prompt_tokens: usize) -> std::result::Result<Reply, String> {
    let sent = Instant::now();
    let mut response = send(request).await?;
    let mut stream = Stream::default();
    while let Some(bytes) = response.chunk().await.map_err(describe)? {
        stream.feed(&bytes, Instant::now())?;
    }
    if !stream.is_complete {
        return Err("the reply ended with no finish reason and no [DONE]".into());
    }
    let counted = (prompt_tokens, stream.arrivals.len());
    let (prompt_tokens, output_tokens) =
        stream.usage.map_or(counted, |usage| (usage.prompt_tokens, usage.completion_tokens));
    Ok(Reply { sent, arrivals: stream.arrivals, ended: Instant::now(), prompt_tokens, output_tokens })
}

/// The response if it is a success, and otherwise what the server said.
async fn send(request: RequestBuilder) -> std::result::Result<Response, String> {
    let response = request.send().await.map_err(describe)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response.text().await.unwrap_or_default();
    let error: Value = serde_json::from_str(&body).unwrap_or_default();
    Err(format!("{status}: {:.300}", error["error"]["message"].as_str().unwrap_or(body.trim())))
}

/// reqwest keeps the useful part, such as "Connection refused", in the innermost cause.
fn describe(error: reqwest::Error) -> String {
    let innermost = std::iter::successors(error.source(), |&cause| cause.source()).last().map(ToString::to_string);
    innermost.unwrap_or_else(|| error.without_url().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_route_names_its_server() {
        for url in ["host:8000", "http://host:8000/", "http://host:8000/v1/", "http://host:8000/v1/chat/completions"] {
            assert_eq!(api_base(url).unwrap(), "http://host:8000/v1");
        }
        assert_eq!(api_base("https://host/team/v1").unwrap(), "https://host/team/v1");
        assert!(api_base("ftp://host").is_err());
    }

    #[test]
    fn arrivals_are_exponential_with_the_rate_asked_for() {
        let mut rng = StdRng::seed_from_u64(1);
        let gaps: Vec<_> = (0..10_000).map(|_| poisson_gap(50.0, &mut rng).as_secs_f64()).collect();
        // Four standard errors of each estimate.
        assert!((gaps.iter().sum::<f64>() - 200.0).abs() < 8.0);
        assert!(gaps.iter().filter(|&&gap| gap > 0.02).count().abs_diff(3679) < 193);
    }
}
