//! `warpline bench`.

mod kernels;
mod origin;
mod serve;

use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use warpline_benches::{Kind, Method, Report, Rounds, Workload, html};
use warpline_engine::{Config, Speculate};

use self::origin::Origin;
use crate::model_flags::ModelFlags;
use crate::sampling_flags::SamplingFlags;
use crate::values::positive;
use crate::{loading, terminal};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    target: Option<Target>,
    /// A Hugging Face id, a folder, a GGUF file, or random:SHAPE
    #[arg(default_value = "random:smollm2-135m")]
    model: String,
    /// Any of decode_bN, decode_bN_long, ttft_N and throughput, with commas between
    /// [default: the whole table on a GPU, three short ones on a CPU]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    workload: Vec<Workload>,
    /// The timed tokens of each reply [default: 256; 32 in a CPU's default workloads]
    #[arg(long, value_name = "N", value_parser = positive)]
    tokens: Option<usize>,
    /// The length of each prompt in decode and throughput workloads [default: 128; long 8192; throughput 512]
    #[arg(long, value_name = "N", value_parser = positive)]
    prompt_tokens: Option<usize>,
    /// Timed runs of each workload, of which the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = positive)]
    repeats: usize,
    /// Show where a step's time goes, kernel by kernel
    #[arg(long)]
    profile: bool,
    /// Also write a page with a roofline plot, tokens/s against batch, and the profile
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Run only rank 0's shard of a --tp split, with no all-reduce, to project the speed of several cards
    #[arg(long)]
    shard_alone: bool,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

#[derive(clap::Subcommand)]
enum Target {
    /// Time single GPU operations at the shapes of Llama-3.1-8B, on the default and the portable paths
    Kernels(kernels::Args),
    /// Load any OpenAI-style server with streamed requests
    Serve(Box<serve::Args>),
}

pub fn run(args: Args) -> Result<()> {
    match args.target {
        Some(Target::Kernels(args)) => kernels::run(args),
        Some(Target::Serve(args)) => serve::run(*args),
        None => run_workloads(args),
    }
}

fn run_workloads(args: Args) -> Result<()> {
    let cannot_write = |path: &PathBuf| format!("cannot write the report to {}", path.display());
    if let Some(path) = &args.report {
        // Better to find out now than after the workloads have run.
        check_writable(path).with_context(|| cannot_write(path))?;
    }

    let mut config = Config { no_prefix_cache: true, ..args.flags.config(&args.model)? };
    let largest_batch = args.workload.iter().chain(&Workload::defaults(true)).map(|workload| workload.batch).max();
    config.max_num_seqs = config.max_num_seqs.or(largest_batch);
    config.ranks.shard_alone = args.shard_alone;
    let mut extras = args.flags.extras()?;
    extras.fixed_drafts = extras.draft_tokens.is_some();
    let method = Method {
        repeats: args.repeats,
        sampling: args.sampling.params(0.0),
        speculates: config.speculate != Speculate::Off || extras.draft_with.is_some(),
        profile: args.profile || args.report.is_some(),
    };
    let start = Instant::now();
    let engine = loading::load(&config, &extras)?;
    let mut report = Report::begin(&engine, &config, &method, start.elapsed())?;

    // Each row is shown as soon as it is known; under --json, on stderr.
    let show = |text: &str| {
        if !args.json {
            return terminal::print(text);
        }
        terminal::note(text.trim_end());
        Ok(())
    };
    let origin = Origin::now();
    show(&format!("{origin}\n{}", report.heading()))?;
    let workloads =
        if args.workload.is_empty() { Workload::defaults(engine.info().device.is_gpu) } else { args.workload };
    let mut rounds = Vec::new();
    for workload in workloads {
        let index = report.results.len();
        show(&report.measure(&engine, workload.resized(args.prompt_tokens, args.tokens), &method)?)?;
        let timed = report.results.get(index).map(|result| &result.workload);
        if let Some(workload) = timed.filter(|workload| method.speculates && workload.kind == Kind::Decode) {
            let own = Rounds::measure(&engine, workload, &method)?;
            show(&own.to_string())?;
            rounds.push((index, serde_json::json!(own)));
        }
    }

    if let Some(path) = &args.report {
        let mut dated = report.clone();
        dated.notes.push(origin.to_string());
        fs::write(path, html::page(&dated)).with_context(|| cannot_write(path))?;
        tracing::info!("wrote {}", path.display());
    }
    if args.json {
        let mut json = report.to_json(engine.info());
        for (index, own) in rounds {
            own.as_object().into_iter().flatten().for_each(|(key, value)| json["results"][index][key] = value.clone());
        }
        terminal::print_json(&origin.beside(json))?;
    }
    ensure!(!report.results.is_empty(), "every workload was skipped, each for the reason above");
    Ok(())
}

/// Leaves an earlier file as it is, and no new one behind.
fn check_writable(path: &Path) -> io::Result<()> {
    let is_new = path.symlink_metadata().is_err();
    OpenOptions::new().create(true).append(true).open(path)?;
    if is_new { fs::remove_file(path) } else { Ok(()) }
}
