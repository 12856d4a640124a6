//! `warpline bench serve`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value, json};
use warpline_benches::serve::{Load, Prompts};

use super::origin::Origin;
use crate::sampling_flags::SamplingFlags;
use crate::values::{json_object, positive, within};

#[derive(clap::Args)]
#[command(after_help = "With only --url, this sends the throughput workload of `warpline bench`.")]
pub struct Args {
    /// The server, such as http://127.0.0.1:8000
    #[arg(long)]
    url: String,
    /// The key that the server asks for
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// How many requests to send
    #[arg(long, alias = "num-prompts", value_name = "N", default_value_t = 256, value_parser = positive)]
    requests: usize,
    /// The most requests in flight [default: all of them]
    #[arg(long, alias = "max-concurrency", value_name = "N", value_parser = positive)]
    concurrency: Option<usize>,
    /// Send at random times, this many a second on average [default: all at once]
    #[arg(long, alias = "request-rate", value_name = "PER_SECOND")]
    #[arg(value_parser = |text: &str| within(text, 0.001, 1e6))]
    rate: Option<f32>,
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = positive)]
    prompt_tokens: usize,
    /// The length of each reply, where the server honours ignore_eos
    #[arg(long, alias = "max-tokens", value_name = "N", default_value_t = 256, value_parser = positive)]
    tokens: usize,
    /// How prompts are sent
    #[arg(long, value_name = "FORM", value_enum, default_value_t = PromptsFlag::Ids)]
    prompts: PromptsFlag,
    /// More fields for each request, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    extra_body: Option<Map<String, Value>>,
    /// How long the server may stay silent before a request fails
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = positive)]
    timeout: usize,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum PromptsFlag {
    /// Token ids to /v1/completions, for exact lengths
    Ids,
    /// Random words to /v1/completions
    Text,
    /// Random words to /v1/chat/completions
    Chat,
}

pub fn run(args: Args) -> Result<()> {
    let SamplingFlags { temperature, top_p, top_k, min_p, seed } = args.sampling;
    let sampling = [
        ("temperature", json!(temperature.unwrap_or(0.0))),
        ("top_p", json!(top_p)),
        ("top_k", json!(top_k)),
        ("min_p", json!(min_p)),
    ];
    let given = sampling.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.into(), value));
    let load = Load {
        url: args.url,
        api_key: args.api_key,
        model: args.model,
        requests: args.requests,
        concurrency: args.concurrency,
        requests_per_s: args.rate.map(f64::from),
        prompts: match args.prompts {
            PromptsFlag::Ids => Prompts::TokenIds,
            PromptsFlag::Text => Prompts::Text,
            PromptsFlag::Chat => Prompts::Chat,
        },
        prompt_tokens: args.prompt_tokens,
        tokens: args.tokens,
        fields: given.chain(args.extra_body.unwrap_or_default()).collect(),
        timeout: Duration::from_secs(args.timeout as u64),
        seed,
    };
    warpline_server::raise_open_file_limit();
    let summary = load.run()?;
    Origin::now().print(&summary, args.json)?;
    let commonest = summary.errors.iter().max_by_key(|(_, count)| **count).map_or("", |(error, _)| error);
    ensure!(
        summary.failed == 0,
        "{} of {} requests failed, most often with: {commonest}",
        summary.failed,
        load.requests
    );
    Ok(())
}
