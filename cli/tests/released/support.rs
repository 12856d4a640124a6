//! Fixtures, and running the binary in an environment that holds only what a test puts there.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;
use std::{fs, thread};

use serde::Deserialize;
use serde_json::Value;

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// The folder of a tiny checkpoint.
pub fn tiny(name: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny").join(name).to_str().unwrap().to_owned()
}

/// Tokens, and what float32 transformers gives each after the first.
#[derive(Deserialize)]
pub struct Golden {
    pub tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

impl Golden {
    /// Enough of a checkpoint's first golden line to fill three pages.
    pub fn of(name: &str) -> Self {
        let text = fs::read_to_string(Path::new(&tiny(name)).join("golden.jsonl")).unwrap();
        let mut golden: Self = serde_json::from_str(text.lines().next().unwrap()).unwrap();
        golden.tokens.truncate(48);
        golden.logprobs.truncate(47);
        golden
    }

    /// Allows the mean error that the manual does, 0.1 nats. NaN fails.
    #[track_caller]
    pub fn assert_matches(&self, logprobs: impl IntoIterator<Item = f32>) {
        let logprobs: Vec<_> = logprobs.into_iter().collect();
        assert_eq!(logprobs.len(), self.logprobs.len());
        let total: f32 = logprobs.iter().zip(&self.logprobs).map(|(a, b)| (a - b).abs()).sum();
        assert!(total < 0.1 * logprobs.len() as f32, "{logprobs:?} should be {:?}", self.logprobs);
    }
}

/// The binary with all streams piped. `line` is split at spaces, and a word `@name` is that tiny checkpoint.
pub fn warpline(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_warpline"));
    command.args(line.split_whitespace().map(|word| word.strip_prefix('@').map_or(word.to_owned(), tiny)));
    command.env_clear().env("HOME", env!("CARGO_TARGET_TMPDIR")).env("HF_HUB_OFFLINE", "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs a command to its end on a short `input`.
pub fn output(command: &mut Command, input: &str) -> Output {
    let mut child = command.spawn().unwrap();
    // A command may end without reading.
    child.stdin.take().unwrap().write_all(input.as_bytes()).ok();
    child.wait_with_output().unwrap()
}

/// The stdout and stderr of a run that must succeed.
#[track_caller]
pub fn succeed(command: &mut Command, input: &str) -> (String, String) {
    let Output { status, stdout, stderr } = output(command, input);
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "{command:?} ended with {status}:\n{stderr}");
    (String::from_utf8(stdout).unwrap(), stderr)
}

/// The one JSON value that a successful run prints.
#[track_caller]
pub fn json_of(command: &mut Command, input: &str) -> Value {
    serde_json::from_str(&succeed(command, input).0).unwrap()
}

/// Looks for each word of `paths`, such as `usage/total_tokens:number`. Without a kind, any value will do.
#[track_caller]
pub fn assert_has(value: &Value, paths: &str) {
    for word in paths.split_whitespace() {
        let (path, expected) = word.split_once(':').unwrap_or((word, ""));
        let kind = match value.pointer(&format!("/{path}")) {
            None => panic!("there is no {path} in {value}"),
            Some(Value::Null) => "null",
            Some(Value::Bool(_)) => "bool",
            Some(Value::Number(_)) => "number",
            Some(Value::String(_)) => "string",
            Some(Value::Array(_)) => "array",
            Some(Value::Object(_)) => "object",
        };
        assert!(expected.is_empty() || kind == expected, "{path} is no {expected} in {value}");
    }
}

/// A process whose stderr is followed. It is killed when dropped.
pub struct Running {
    pub child: Child,
    lines: Receiver<String>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let (stderr, (sender, lines)) = (BufReader::new(child.stderr.take().unwrap()), channel());
        thread::spawn(move || stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines }
    }

    /// A server on a free port, and its URL, which the log gives once it is ready.
    pub fn serve(command: &mut Command) -> (Self, String) {
        let server = Self::start(command.args(["--host", "127.0.0.1", "--port", "0"]));
        let url = format!("http://{}", server.address_after("http://"));
        (server, url)
    }

    /// The next line of stderr that holds `text`.
    #[track_caller]
    pub fn line_with(&self, text: &str) -> String {
        let mut passed = String::new();
        while let Ok(line) = self.lines.recv_timeout(PATIENCE) {
            if line.contains(text) {
                return line;
            }
            passed.extend([&line, "\n"]);
        }
        panic!("{text:?} never came:\n{passed}");
    }

    /// The next loopback address that the log gives right after `lead`.
    #[track_caller]
    pub fn address_after(&self, lead: &str) -> String {
        let marker = format!("{lead}127.0.0.1:");
        let line = self.line_with(&marker);
        let port: String = line.split_once(&marker).unwrap().1.chars().take_while(char::is_ascii_digit).collect();
        format!("127.0.0.1:{port}")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
