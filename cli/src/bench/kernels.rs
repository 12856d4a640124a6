//! `warpline bench kernels`.

use anyhow::Result;
use warpline_benches::KernelReport;

use super::origin::Origin;

#[derive(clap::Args)]
pub struct Args {
    /// Time only where `KERNEL PATH` contains this text, such as attention or "int4 default"
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// The GPU to use
    #[arg(long, value_name = "ORDINAL", default_value_t = 0)]
    devices: usize,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let report = KernelReport::measure(args.devices, args.filter.as_deref())?;
    Origin::now().print(&report, args.json)
}
