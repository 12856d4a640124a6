//! Running the binary, and finding the fixtures.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{fs, thread};

use serde_json::Value;

/// A real model, which the binary downloads on first use.
pub const REAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The binary under test, with `arguments` and all three streams piped.
pub fn warpline(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_warpline"));
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The folder of tiny checkpoints and golden files.
pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures")
}

/// The folder of a tiny checkpoint, such as `llama`.
pub fn tiny(name: &str) -> String {
    fixtures().join("tiny").join(name).to_str().unwrap().to_owned()
}

/// The names of all tiny checkpoints.
pub fn tiny_names() -> Vec<String> {
    let entries = fs::read_dir(fixtures().join("tiny")).unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().join("config.json").exists());
    let mut names: Vec<_> = folders.map(|entry| entry.file_name().into_string().unwrap()).collect();
    assert!(!names.is_empty());
    names.sort();
    names
}

/// Runs the binary to its end on `input`.
pub fn output(arguments: &[&str], input: &str) -> Output {
    let mut child = warpline(arguments).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    thread::scope(|scope| {
        // A command that refuses its flags exits without reading.
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output().unwrap()
    })
}

/// The stdout and stderr of a run that must succeed.
pub fn succeed(arguments: &[&str], input: &str) -> (String, String) {
    let output = output(arguments, input);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{arguments:?} ended with {}:\n{stderr}", output.status);
    (String::from_utf8(output.stdout).unwrap(), stderr)
}

/// The stderr of a run that must be refused without a panic.
pub fn refusal(arguments: &[&str], input: &str) -> String {
    let output = output(arguments, input);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{arguments:?} ended with {}:\n{stderr}", output.status);
    assert!(!stderr.contains("panicked"), "{stderr}");
    stderr
}

/// Parses text that holds only JSON lines.
pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))).collect()
}

/// Whether this machine has an NVIDIA card. If not, says that `test` was skipped, past the harness's capture.
pub fn has_gpu(test: &str) -> bool {
    let cards = Command::new("nvidia-smi").arg("--list-gpus").output();
    let found = cards.is_ok_and(|cards| cards.status.success() && !cards.stdout.is_empty());
    if !found {
        std::io::stderr().write_all(format!("skipped {test}: there is no GPU\n").as_bytes()).unwrap();
    }
    found
}
