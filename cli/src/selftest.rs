//! `warpline selftest`.

use anyhow::{Result, ensure};
use serde_json::json;
use warpline_engine::Check;

use crate::model_flags::ModelFlags;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// Print a line of JSON for each check
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ModelFlags,
}

pub fn run(args: Args) -> Result<()> {
    let (mut checks, mut failed) = (0, Vec::new());
    let mut printed = Ok(());
    warpline_engine::selftest(&args.flags.config(""), &mut |check| {
        if printed.is_ok() {
            printed = print(&check, args.json);
        }
        checks += 1;
        if check.outcome.is_err() {
            failed.push(check.name);
        }
    })?;
    ensure!(failed.is_empty(), "{} of {checks} checks failed: {}", failed.len(), failed.join("; "));
    printed?;
    if args.json { Ok(()) } else { terminal::print(&format!("all {checks} checks passed\n")) }
}

fn print(check: &Check, json: bool) -> Result<()> {
    let (Ok(detail) | Err(detail)) = &check.outcome;
    let passed = check.outcome.is_ok();
    if json {
        terminal::print_json(&json!({"name": check.name, "passed": passed, "detail": detail}))
    } else {
        terminal::print(&format!("{:<4} {}: {detail}\n", if passed { "ok" } else { "FAIL" }, check.name))
    }
}
