//! The `warpline` binary.
//!
//! A module for each command turns flags into an engine [`Config`](warpline_engine::Config) and presents the
//! result. Read [`run`] first: it is the shortest path from a prompt to a reply. Results go to stdout through
//! [`terminal`], and everything else to stderr.

mod arguments;
mod batch;
mod bench;
mod chat;
mod lines;
mod loading;
mod log_queue;
mod model_flags;
mod model_options;
mod reply;
mod run;
mod sampling_flags;
mod score;
mod selftest;
mod serve;
mod terminal;
mod text_file;
mod values;
mod worker;

use std::env;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::log_queue::LogQueue;

/// Left to itself, NCCL listens on the network even when all ranks are on one machine.
const NCCL_INTERFACE: &str = "NCCL_SOCKET_IFNAME";
/// Workers are started without flags, and inherit this.
const LOG_FORMAT: &str = "WARPLINE_LOG_FORMAT";
/// The exit status, as clap has it.
const BAD_FLAG: u8 = 2;

/// A decode-focused LLM inference engine.
#[derive(Parser)]
#[command(name = "warpline", version, propagate_version = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How log lines on stderr are written; WARPLINE_LOG sets their level
    #[arg(long, global = true, value_enum, default_value_t = LogFormat::Text, env = LOG_FORMAT)]
    #[arg(help_heading = "Logs", value_name = "FORMAT")]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over OpenAI's and Anthropic's HTTP APIs
    Serve(serve::Args),
    /// Chat with a model in the terminal
    Chat(chat::Args),
    /// Print one reply
    Run(run::Args),
    /// Answer a file of requests in OpenAI's batch format
    RunBatch(batch::Args),
    /// Score JSON lines from stdin: perplexity, or each token's log-probability
    Score(score::Args),
    /// Measure the engine, single kernels, or a running server
    Bench(bench::Args),
    /// Check every kernel, and whole tiny models, against the reference
    Selftest(selftest::Args),
    /// Supply tensor-parallel ranks to a warpline on another machine
    Worker(worker::Args),
    /// Print a script that completes warpline's commands and flags
    Completions {
        #[arg(value_enum)]
        shell: clap_complete::Shell,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn main() -> ExitCode {
    let arguments = match arguments::in_own_words(Cli::command(), env::args_os().collect()) {
        Ok(arguments) => arguments,
        Err(error) => {
            terminal::note(&format!("error: {}", describe(&error)));
            return ExitCode::from(BAD_FLAG);
        }
    };
    let matches = Cli::command().get_matches_from(arguments);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if is_on_one_machine(&matches) && env::var_os(NCCL_INTERFACE).is_none() {
        // SAFETY: no other thread has been started yet.
        unsafe { env::set_var(NCCL_INTERFACE, "lo") };
    }
    if let Some(format) = cli.log_format.to_possible_value() {
        // SAFETY: likewise.
        unsafe { env::set_var(LOG_FORMAT, format.get_name()) };
    }
    let log_queue = matches!(cli.command, Command::Serve(_)).then(LogQueue::start);
    // A batch's output says what became of each request.
    let quieter = if matches!(cli.command, Command::RunBatch(_)) {
        ",warpline_server::routes=warn,warpline_server::reply=warn"
    } else {
        ""
    };
    start_logging(cli.log_format, &format!("warpline=info{quieter}"), log_queue.clone());
    let outcome = dispatch(cli.command);
    log_queue.inspect(LogQueue::finish);
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading, such as `head`, has all that it wanted.
        Err(error) if error.is::<terminal::StdoutClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(&format!("error: {}", describe(&error)));
            ExitCode::FAILURE
        }
    }
}

/// A worker is told its interface by rank 0's environment, or by its user's.
fn is_on_one_machine(matches: &ArgMatches) -> bool {
    let listens = |flags: &ArgMatches| flags.try_contains_id("listen").unwrap_or(false);
    matches.subcommand().is_some_and(|(command, flags)| command != "worker" && !listens(flags))
}

fn dispatch(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(args) => serve::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Run(args) => run::run(args),
        Command::RunBatch(args) => batch::run(args),
        Command::Score(args) => score::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Selftest(args) => selftest::run(args),
        Command::Worker(args) => worker::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "warpline", &mut script);
            terminal::print(&String::from_utf8_lossy(&script))
        }
    }
}

fn start_logging(format: LogFormat, levels: &str, queue: Option<LogQueue>) {
    let stderr = queue.map_or(BoxMakeWriter::new(io::stderr), |queue| BoxMakeWriter::new(move || queue.clone()));
    let asked = env::var("WARPLINE_LOG").ok().filter(|asked| !asked.trim().is_empty());
    // A filter takes any word that is no level, such as `warning`, for a module, and would hide all else.
    let filter = EnvFilter::try_new(format!("warn,{}", asked.as_deref().unwrap_or(levels)));
    let fault = filter.as_ref().err().map(ToString::to_string);
    let filter = filter.unwrap_or_else(|_| EnvFilter::new(format!("warn,{levels}")));
    // Reporting a failed write would write to the same closed stderr, and panic.
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(stderr).log_internal_errors(false);
    match format {
        LogFormat::Json => logger.json().flatten_event(true).init(),
        LogFormat::Text if io::stderr().is_terminal() => logger.with_target(false).without_time().init(),
        LogFormat::Text => logger.with_target(false).with_ansi(false).init(),
    }
    if let Some(fault) = fault {
        tracing::warn!("WARPLINE_LOG is ignored: {fault}");
    }
}

/// An error and its causes, less those that it already quotes.
fn describe(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_do_not_clash() {
        Cli::command().debug_assert();
    }
}
