//! `warpline serve`: the HTTP server.

use std::time::Duration;

use warpline_engine::Config;
use warpline_server::{Options, Server};

use crate::loading;
use crate::model_flags::{DEFAULT_MODEL, ModelFlags};
use crate::model_options::OptionFlags;
use crate::values::seconds;

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id, a folder, a GGUF file, or random:SHAPE
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// The address to listen on; 0.0.0.0 lets other machines connect
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The bearer token that every route but /health, /ping and /metrics asks for; repeat it for more keys
    #[arg(long, value_name = "KEY", env = "WARPLINE_API_KEY", hide_env_values = true, value_parser = api_key)]
    api_key: Vec<String>,
    /// The most replies that may wait; a request that would make more gets 429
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
    /// Send a call that the model chose to make as it is written, and not only once it is whole
    #[arg(long)]
    stream_tool_calls: bool,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = Config { max_queue: Some(args.max_queue), ..args.flags.config(&args.model)? };
    let extras = args.flags.extras()?;
    let (model_name, mut options) = args.options.for_model(&args.model);
    options.stream_tool_calls = args.stream_tool_calls;
    if args.api_key.is_empty() && std::env::var_os("VLLM_API_KEY").is_some() {
        tracing::warn!("VLLM_API_KEY is not read, so this server asks for no key; set WARPLINE_API_KEY");
    }
    let settings = Options {
        host: args.host,
        port: args.port,
        model_name,
        api_key: None,
        allowed_origins: args.allowed_origins,
        read_timeout: args.read_timeout,
        stream_keep_alive: args.stream_keep_alive,
        drain_timeout: args.drain_timeout,
    };
    let server = Server::listen_with(settings, args.api_key)?;
    let Some(engine) = server.load(move || loading::load(&config, &extras)) else {
        // SAFETY: `_exit` has no precondition. Unlike `exit`, it does not tear down libraries that the loader is in.
        unsafe { libc::_exit(0) }
    };
    Ok(server.serve_with(engine?, options)?)
}

/// An empty key is most likely an unset variable, and must not leave the server open.
fn api_key(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|key| !key.is_empty()).ok_or("the key is empty: give one, or leave it unset")
}
