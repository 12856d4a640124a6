//! `warpline selftest`.

use anyhow::{Result, ensure};
use serde_json::json;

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
    // Whether a missing part matters is settled by opening the device.
    for (name, found) in warpline_engine::survey() {
        print(name, found.map_err(|error| error.to_string()), ("found", ["has", "no"]), args.json)?;
    }
    let (mut checks, mut failed) = (0, Vec::new());
    let mut printed = Ok(());
    warpline_engine::selftest_with(&args.flags.config("")?, &args.flags.extras()?, &mut |check| {
        if printed.is_ok() {
            printed = print(&check.name, check.outcome.clone(), ("passed", ["ok", "FAIL"]), args.json);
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

/// Tells an outcome by `key` in JSON, and by one of the two words in text.
fn print(name: &str, outcome: Result<String, String>, (key, [yes, no]): (&str, [&str; 2]), json: bool) -> Result<()> {
    let (Ok(detail) | Err(detail)) = &outcome;
    if json {
        terminal::print_json(&json!({"name": name, key: outcome.is_ok(), "detail": detail}))
    } else {
        terminal::print(&format!("{:<4} {name}: {detail}\n", if outcome.is_ok() { yes } else { no }))
    }
}
