//! `warpline run-batch`.
//!
//! The input is read twice: to learn which of its lines the output answers already, and then to answer the others.
//! Only a digest of each line is kept, beside the requests that are under way.

mod input;
mod output;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use warpline_engine::Engine;
use warpline_server::Local;

use self::input::{Input, Label, Request};
use self::output::Output;
use crate::model_flags::{DEFAULT_MODEL, ModelFlags};
use crate::model_options::OptionFlags;

/// No more requests start while those under way have bodies of this size together.
const MAX_BODY_BYTES: usize = 64 << 20;
/// How often the log tells the progress, where no bar can be shown.
const LOG_EVERY: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id, a folder, a GGUF file, or random:SHAPE [default: the one that the first request names]
    model: Option<String>,
    /// JSON lines, each with a custom_id, method, url and body
    #[arg(short, long, value_name = "IN.jsonl")]
    input_file: PathBuf,
    /// Where results go as they finish; those that are there already are kept, and not made again
    #[arg(short, long, value_name = "OUT.jsonl")]
    output_file: PathBuf,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

pub fn run(args: Args) -> Result<()> {
    let first = first_request(&args.input_file)?;
    ensure!(
        args.output_file.canonicalize().ok() != Some(args.input_file.canonicalize()?),
        "{} is the input; name another file for the output",
        args.output_file.display()
    );
    let first_model = first.model().unwrap_or(DEFAULT_MODEL);
    let model = args.model.unwrap_or_else(|| first_model.to_owned());
    let (name, options) = args.options.for_model(&model);
    let lines = || Input::open(&args.input_file, &name);
    let is_served = |asked: &str| asked == name || options.other_names.iter().any(|other| other == asked);
    let (mut missing, mut is_any_served) = (HashSet::new(), false);
    for line in lines()? {
        let (label, request) = line?;
        missing.insert(label.digest);
        is_any_served |= request.is_ok_and(|request| request.model().is_none_or(is_served));
    }
    ensure!(
        is_any_served,
        "every request asks for another model than {name}, the first for {first_model:.200}\n  \
         to have {model} answer them, add --served-model-name {first_model:.200}"
    );
    let total = missing.len();
    let mut output = Output::open(&args.output_file, &mut missing)?;
    if missing.len() < total {
        tracing::info!("{} of {total} results are kept from an earlier run", total - missing.len());
    }

    if !missing.is_empty() {
        let (seed, engine) = (options.seed, args.flags.load(&model)?);
        let routes = Local::new(engine.clone(), &name, options)?;
        let progress = Progress::start(total, total - missing.len());
        let mut batch = Batch { engine, routes, output: &mut output, progress, requests: 0, body_bytes: 0 };
        for line in lines()? {
            match line? {
                (label, _) if !missing.remove(&label.digest) => {}
                (label, Ok(request)) => batch.start(label, request, seed)?,
                (label, Err(cause)) => {
                    batch.output.refuse(&label, &cause)?;
                    batch.progress.advance();
                }
            }
        }
        while batch.finish_one()? {}
        batch.progress.bar.finish_and_clear();
        if !missing.is_empty() {
            bail!("{} changed while it was read, so some requests have no result", args.input_file.display());
        }
        let (seconds, tokens) = (batch.progress.bar.elapsed().as_secs_f64(), batch.engine.stats().generated_tokens);
        tracing::info!("generated {tokens} tokens in {seconds:.2} s, {:.1} a second", tokens as f64 / seconds);
    }
    tracing::info!("{} has the results of all {total} requests", args.output_file.display());
    if let Some(first) = &output.first_error {
        tracing::warn!("{} of them are errors, such as: {first:?}", output.errors);
    }
    Ok(())
}

/// A file with none is in another format. Rows of errors for it would only stand in the way of the mended file's results.
fn first_request(input: &Path) -> Result<Request> {
    let mut first_fault = None;
    for line in Input::open(input, "")? {
        match line? {
            (_, Ok(request)) => return Ok(request),
            (label, Err(cause)) => first_fault = first_fault.or(Some(format!("\n  line {}: {cause}", label.line))),
        }
    }
    bail!("{} holds no request{}", input.display(), first_fault.unwrap_or_default())
}

struct Batch<'a> {
    engine: Engine,
    /// Each request carries the size of its body.
    routes: Local<(Label, usize)>,
    output: &'a mut Output,
    progress: Progress,
    /// Those under way.
    requests: usize,
    body_bytes: usize,
}

impl Batch<'_> {
    fn start(&mut self, label: Label, Request { url, mut body }: Request, seed: Option<u64>) -> Result<()> {
        // As many wait as run, so that a place is taken in the step after it falls free.
        while self.requests >= 2 * self.engine.info().max_num_seqs + 8 || self.body_bytes > MAX_BODY_BYTES {
            self.finish_one()?;
        }
        body.remove("stream");
        // Requests reach the engine in no fixed order, so each one's seed comes from its line.
        if let Some(seed) = seed.filter(|_| body.get("seed").is_none_or(Value::is_null)) {
            body.insert("seed".into(), (seed ^ label.digest as u64).into());
        }
        let body = serde_json::to_vec(&body)?;
        let bytes = body.len();
        (self.requests, self.body_bytes) = (self.requests + 1, self.body_bytes + bytes);
        self.routes.post(url, body, (label, bytes));
        Ok(())
    }

    /// Waits for a request to end and writes its result, unless none is under way.
    fn finish_one(&mut self) -> Result<bool> {
        let Some(((label, bytes), status, body)) = self.routes.next_answer() else { return Ok(false) };
        if let Some(cause) = self.engine.failure().filter(|_| status >= 500) {
            bail!("the engine failed: {cause}\n  the results so far are kept: run the same command to go on");
        }
        (self.requests, self.body_bytes) = (self.requests - 1, self.body_bytes - bytes);
        self.output.answer(&label, status, body.as_ref())?;
        self.progress.advance();
        Ok(true)
    }
}

struct Progress {
    bar: ProgressBar,
    logged: Instant,
}

impl Progress {
    fn start(total: usize, done: usize) -> Self {
        let style = ProgressStyle::with_template("[{wide_bar}] {human_pos}/{human_len} requests, {eta} left");
        let style = style.expect("the template is valid").progress_chars("=> ");
        let bar = ProgressBar::new(total as u64).with_style(style).with_position(done as u64);
        bar.reset_eta();
        bar.tick();
        Self { bar, logged: Instant::now() }
    }

    fn advance(&mut self) {
        self.bar.inc(1);
        if self.logged.elapsed() >= LOG_EVERY && self.bar.is_hidden() {
            self.logged = Instant::now();
            tracing::info!("{} of {} requests are done", self.bar.position(), self.bar.length().unwrap_or(0));
        }
    }
}
