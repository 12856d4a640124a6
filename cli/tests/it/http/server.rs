//! A running `warpline serve`, and a client for it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::support::warpline;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Serves `model` on the CPU.
pub fn command(model: &str) -> Command {
    let mut command = warpline(&["serve", model, "--device", "cpu", "--threads", "1"]);
    command.env_remove("WARPLINE_API_KEY").env_remove("WARPLINE_LOG");
    command
}

/// Killed when dropped.
pub struct Server {
    pub child: Child,
    /// Like `127.0.0.1:8000`.
    pub address: String,
    client: Client,
    log: Arc<Mutex<String>>,
    log_reader: Option<JoinHandle<()>>,
}

impl Server {
    /// Starts `model` on the CPU and a free port, and waits until it is ready.
    pub fn start(model: &str, flags: &[&str]) -> Self {
        Self::spawn(command(model).args(["--port", "0"]).args(flags))
    }

    /// Neither waits until it is ready, nor knows its address.
    pub fn launch(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let log = Arc::new(Mutex::new(String::new()));
        let (lines, shared) = (BufReader::new(child.stderr.take().unwrap()).lines(), log.clone());
        let copy = move || lines.map_while(Result::ok).for_each(|line| *shared.lock().unwrap() += &(line + "\n"));
        let client = Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        Self { child, address: String::new(), client, log, log_reader: Some(thread::spawn(copy)) }
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut server = Self::launch(command);
        eventually("the server is ready", || {
            assert!(server.child.try_wait().unwrap().is_none(), "the server ended");
            let log = server.log();
            let after = log.split_once(" at http://").map_or("", |(_, after)| after);
            server.address = after.chars().take_while(|&c| c.is_ascii_digit() || ".:".contains(c)).collect();
            !server.address.is_empty()
        });
        server
    }

    /// Its stderr so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    pub fn get(&self, path: &str) -> Response {
        self.request(Method::GET, path).send().unwrap()
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.request(Method::POST, path).json(body).send().unwrap()
    }

    /// The answer to a request that must succeed.
    #[track_caller]
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body);
        assert_eq!(response.status(), 200, "{body} got {:?}", response.text());
        response.json().unwrap()
    }

    /// Starts a stream, and returns once it has been admitted.
    #[track_caller]
    pub fn open(&self, path: &str, body: &Value) -> Response {
        let response = self.post(path, &merged(body, json!({"stream": true})));
        assert_eq!(response.status(), 200, "{body} got {:?}", response.text());
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        response
    }

    /// The chunks of a stream that must succeed.
    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        chunks(self.open(path, body))
    }

    /// The value of the metric `warpline_{name}`.
    pub fn metric(&self, name: &str) -> f64 {
        let (text, start) = (self.get("/metrics").text().unwrap(), format!("warpline_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&start)).unwrap_or_else(|| panic!("no {name}")).parse().unwrap()
    }

    pub fn terminate(&self) {
        // SAFETY: the process is our child and has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, libc::SIGTERM) }, 0);
    }

    /// Waits for the process to end, and for the last of its log.
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the server ends", || self.child.try_wait().unwrap().is_some());
        self.log_reader.take().unwrap().join().unwrap();
        self.child.wait().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "timed out before {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// `base` with the members of `more` added or replaced.
pub fn merged(base: &Value, more: Value) -> Value {
    base.as_object().unwrap().iter().chain(more.as_object().unwrap()).map(|(key, value)| (key, value.clone())).collect()
}

/// The rest of a stream's chunks, which must end with `[DONE]` unless they are named events.
pub fn chunks(stream: Response) -> Vec<Value> {
    let text = stream.text().unwrap();
    let data = if text.starts_with("event: ") { Some(&*text) } else { text.strip_suffix("data: [DONE]\n\n") };
    let lines = data.unwrap_or_else(|| panic!("no [DONE] in {text}")).lines();
    lines.filter_map(|line| line.strip_prefix("data: ")).map(|json| serde_json::from_str(json).unwrap()).collect()
}

/// What the chunks have at `pointer` in their choice with this `index`, where that is not null.
pub fn pieces<'a>(chunks: &'a [Value], index: usize, pointer: &str) -> Vec<&'a Value> {
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
    choices.filter_map(|choice| choice.pointer(pointer)).filter(|piece| !piece.is_null()).collect()
}

pub fn joined(chunks: &[Value], index: usize, pointer: &str) -> String {
    pieces(chunks, index, pointer).iter().map(|piece| piece.as_str().unwrap()).collect()
}

/// The error in a response that must have this status, checked for its shape.
#[track_caller]
pub fn error(response: Response, status: u16) -> Value {
    let (actual, text) = (response.status(), response.text().unwrap());
    assert_eq!(actual, status, "{text:.500}");
    let error = serde_json::from_str::<Value>(&text).unwrap()["error"].take();
    assert!(error["message"].is_string() && error["type"].is_string(), "{error}");
    assert!(
        ["param", "code"].iter().all(|key| matches!(error.get(key), Some(Value::Null | Value::String(_)))),
        "{error}"
    );
    error
}
