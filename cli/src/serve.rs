//! `warpline serve`: the HTTP server.

use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, PossibleValue, PossibleValuesParser};
use serde_json::{Map, Value};
use warpline_engine::Config;
use warpline_server::{ModelOptions, Options, Server};

use crate::model_flags::ModelFlags;

const MAX_SECONDS: f64 = 86_400.0;

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id, a folder, or random:SHAPE
    #[arg(default_value = crate::DEFAULT_MODEL)]
    model: String,
    /// The address to listen on; 0.0.0.0 lets other machines connect
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The bearer token that every route but /health and /metrics asks for
    #[arg(long, value_name = "KEY", env = "WARPLINE_API_KEY", hide_env_values = true, value_parser = api_key)]
    api_key: Option<String>,
    /// What requests call the model [default: MODEL]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Option<String>,
    /// The most requests that may wait; one more gets 429
    #[arg(long, value_name = "N", default_value_t = 4096)]
    max_queue: usize,
    /// The origins whose web pages may call the server, separated by commas; * is any [default: none]
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    allowed_origins: Vec<String>,
    /// How long a request's head may take, its body stall, or a connection sit idle
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    read_timeout: Duration,
    /// How long a stream may be silent before it gets a comment
    #[arg(long, value_name = "SECONDS", default_value = "15", value_parser = seconds)]
    stream_keep_alive: Duration,
    /// How long requests may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    drain_timeout: Duration,
    /// How the model writes calls [default: as its chat template does]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(ModelOptions::call_parsers()))]
    tool_call_parser: Option<String>,
    /// How the model marks its reasoning [default: as its chat template does]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(ModelOptions::reasoning_parsers()))]
    reasoning_parser: Option<String>,
    /// Send a call that the model chose to make as it is written, and not only once it is whole
    #[arg(long)]
    stream_tool_calls: bool,
    /// With auto, the checkpoint's sampling defaults fill what a request leaves out
    #[arg(long, value_name = "MODE", default_value = "none", value_parser = generation_configs())]
    generation_config: String,
    /// Variables for the chat template, under a request's own
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    default_chat_template_kwargs: Option<Map<String, Value>>,
    #[command(flatten)]
    flags: ModelFlags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = Config { max_queue: Some(args.max_queue), ..args.flags.config(&args.model) };
    let server = Server::listen(Options {
        host: args.host,
        port: args.port,
        model_name: args.served_model_name.unwrap_or(args.model),
        api_key: args.api_key,
        allowed_origins: args.allowed_origins,
        read_timeout: args.read_timeout,
        stream_keep_alive: args.stream_keep_alive,
        drain_timeout: args.drain_timeout,
    })?;
    let Some(engine) = server.load(move || crate::load(&config)) else {
        // SAFETY: `_exit` has no precondition. Unlike `exit`, it does not tear down libraries that the loader is in.
        unsafe { libc::_exit(0) }
    };
    let mut options = ModelOptions::default();
    (options.call_parser, options.reasoning_parser) = (args.tool_call_parser, args.reasoning_parser);
    options.stream_tool_calls = args.stream_tool_calls;
    options.use_generation_config = args.generation_config == "auto";
    options.template_kwargs = args.default_chat_template_kwargs.unwrap_or_default();
    Ok(server.serve_with(engine?, options)?)
}

/// vLLM calls its own defaults `vllm`.
fn generation_configs() -> PossibleValuesParser {
    PossibleValuesParser::new([PossibleValue::new("auto"), PossibleValue::new("none").alias("vllm")])
}

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|error| format!(r#"expected an object like {{"enable_thinking": false}}: {error}"#))
}

/// An empty key is most likely an unset variable, and must not leave the server open.
fn api_key(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|key| !key.is_empty()).ok_or("the key is empty: give one, or leave it unset")
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=MAX_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| format!("expected seconds from 0.001 to {MAX_SECONDS}"))
}
