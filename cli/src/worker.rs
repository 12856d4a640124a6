//! `warpline worker`.

use anyhow::Result;
use warpline_engine::WorkerOptions;

use crate::model_flags::SecretFlag;
use crate::values::{address, positive};

#[derive(clap::Args)]
pub struct Args {
    /// The address at which rank 0 listens; rank 0 starts its own machine's workers without it
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    join: Option<String>,
    #[command(flatten)]
    secret: SecretFlag,
    /// Where this machine keeps the checkpoint, if not under rank 0's name for it
    #[arg(long)]
    model: Option<String>,
    /// The GPU of each rank to supply, such as 0,1 [default: one rank, on the first]
    #[arg(long, value_name = "ORDINALS", value_delimiter = ',')]
    devices: Vec<usize>,
    /// Threads of each CPU rank [default: one for each core]
    #[arg(long, value_name = "N", value_parser = positive)]
    threads: Option<usize>,
}

pub fn run(args: Args) -> Result<()> {
    let Args { join, secret: SecretFlag { secret }, model, devices, threads } = args;
    Ok(warpline_engine::run_worker(WorkerOptions { join, secret, model, cards: devices, threads })?)
}
