//! `warpline run`.

use anyhow::{Context, Result};
use serde_json::json;
use warpline_engine::{FinishReason, Request};

use crate::model_flags::ModelFlags;
use crate::reply::{self, Reply};
use crate::sampling_flags::SamplingFlags;
use crate::terminal;
use crate::values::positive;

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id, a folder, a GGUF file, or random:SHAPE
    model: String,
    /// What to reply to
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// The most tokens in the reply [default: to the end of the context]
    #[arg(long, value_name = "N", value_parser = positive)]
    max_tokens: Option<usize>,
    /// Print {"prompt_tokens", "tokens", "text", "finish_reason"} when the reply is complete
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

pub fn run(args: Args) -> Result<()> {
    let engine = args.flags.load(&args.model)?;
    let prompt = if args.raw {
        engine.tokenizer().encode(&args.prompt, true)?
    } else {
        reply::chat_prompt(&engine, args.system.as_deref(), &[reply::message("user", &args.prompt)])?
    };
    let (max_tokens, sampling) = (args.max_tokens, args.sampling.params(0.0));
    let mut generation =
        engine.submit(Request { prompt: prompt.clone(), max_tokens, sampling, ..Request::default() })?;

    let mut reply = Reply::default();
    while let Some(event) = generation.blocking_next() {
        let text = reply.record(event)?;
        if !args.json {
            terminal::print(&text)?;
        }
    }
    let finish_reason = match reply.finish_reason.context("the engine stopped before the reply was complete")? {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
    };
    if args.json {
        terminal::print_json(&json!({
            "prompt_tokens": prompt, "tokens": reply.tokens, "text": reply.text, "finish_reason": finish_reason,
        }))
    } else {
        terminal::print("\n")
    }
}
