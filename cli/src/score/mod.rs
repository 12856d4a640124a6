//! `warpline score`.

mod input;

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use warpline_engine::{Engine, Event, Generation, Request};

use self::input::Sample;
use crate::model_flags::ModelFlags;
use crate::terminal;

#[derive(clap::Args)]
#[command(after_help = r#"Each line of stdin is {"text": "…"} or {"tokens": [ids]}."#)]
pub struct Args {
    /// A Hugging Face id, a folder, a GGUF file, or random:SHAPE
    model: String,
    /// Print {"tokens", "logprobs", "argmax"} for each line instead of the perplexity
    #[arg(long)]
    json: bool,
    /// Feed the lines as one batch, a token a step, through the decode path
    #[arg(long)]
    decode: bool,
    #[command(flatten)]
    flags: ModelFlags,
}

/// A line's result. The last two have an entry for each token after the first.
#[derive(Serialize)]
struct Scored {
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    argmax: Vec<u32>,
}

pub fn run(args: Args) -> Result<()> {
    if io::stdin().is_terminal() {
        terminal::note(r#"reading JSON lines such as {"text": "Hello there"}; Ctrl-D ends them"#);
    }
    let samples = input::parse(io::stdin())?;

    let engine = args.flags.load(&args.model)?;
    let lines = samples
        .into_iter()
        .map(|(number, sample)| tokenize(&engine, sample).with_context(|| format!("line {number}")))
        .collect::<Result<Vec<_>>>()?;
    let requests = lines.iter().map(|tokens| Request {
        prompt: tokens.clone(),
        max_tokens: Some(0),
        prompt_logprobs: Some(1),
        prefill_by_token: args.decode,
        ..Request::default()
    });
    let generations = engine.submit_all(requests.collect())?;

    let (mut nats, mut count) = (0.0, 0);
    for (tokens, generation) in lines.into_iter().zip(generations) {
        let scored = collect(tokens, generation)?;
        nats -= scored.logprobs.iter().copied().map(f64::from).sum::<f64>();
        count += scored.logprobs.len();
        if args.json {
            terminal::print_json(&scored)?;
        }
    }
    if args.json {
        return Ok(());
    }
    ensure!(count > 0, "there is no perplexity: a line's first token is not scored, and no line has a second");
    let mean = nats / count as f64;
    terminal::print(&format!("perplexity {:.4} over {count} tokens ({mean:.4} nats a token)\n", mean.exp()))
}

/// The sample's tokens, checked here because the engine's refusal of a batch would not name the line.
fn tokenize(engine: &Engine, sample: Sample) -> Result<Vec<u32>> {
    let tokens = match sample {
        Sample::Text(text) => engine.tokenizer().encode(&text, true)?,
        Sample::Tokens(tokens) => tokens,
    };
    let (context, vocabulary) = (engine.info().max_model_len, engine.info().vocabulary);
    ensure!(!tokens.is_empty(), "there are no tokens to score; remove the line");
    ensure!(tokens.len() <= context, "{} tokens do not fit the context of {context}; split the line", tokens.len());
    if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
        bail!("token id {id} is outside the model's vocabulary of {vocabulary}");
    }
    Ok(tokens)
}

fn collect(tokens: Vec<u32>, mut generation: Generation) -> Result<Scored> {
    let mut scored = Scored { tokens, logprobs: Vec::new(), argmax: Vec::new() };
    while let Some(event) = generation.blocking_next() {
        match event {
            Event::PromptScores(scores) => {
                scored.logprobs.extend(scores.iter().map(|scores| scores.logprob));
                scored.argmax.extend(scores.iter().filter_map(|scores| scores.top.first()).map(|&(id, _)| id));
            }
            Event::Finished { .. } => return Ok(scored),
            Event::Failed(message) => bail!(message),
            Event::Started { .. } | Event::Token { .. } => {}
        }
    }
    bail!("the engine stopped before every line was scored")
}
