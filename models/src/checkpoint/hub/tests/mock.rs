//! A stand-in for the hub on loopback, which serves a tiny sharded checkpoint as `org/tiny`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn is(&self, method: &str, file: &str) -> bool {
        self.method == method && self.path.ends_with(file)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

#[derive(Default)]
pub struct Answer {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    /// The connection stays open and silent afterwards.
    pub stalls: bool,
}

impl Answer {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, headers: [("Content-Length", body.len().to_string())].into(), body, stalls: false }
    }

    pub fn redirect(location: &str) -> Self {
        Self::new(302, "Found. Redirecting").with("Location", location)
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    /// Sends no more than this much of what it announces.
    pub fn cut(mut self, bytes: usize) -> Self {
        self.body.truncate(bytes);
        self
    }
}

pub fn source(file: &str) -> std::io::Result<Vec<u8>> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny/llama3").join(file))
}

/// What a sound hub answers.
pub fn hub(request: &Request) -> Answer {
    let refuse = |status, code| Answer::new(status, "").with("X-Error-Code", code);
    match request.path.splitn(6, '/').collect::<Vec<_>>()[..] {
        ["", "org", "tiny", "resolve", "main" | "v1" | "refs%2Fpr%2F1" | COMMIT, file] => {
            source(file).map_or_else(|_| refuse(404, "EntryNotFound"), |bytes| serve(request, &bytes))
        }
        ["", "org", "tiny", ..] => refuse(404, "RevisionNotFound"),
        ["", "org", "gated", ..] => refuse(401, "GatedRepo"),
        _ => refuse(401, "RepoNotFound"),
    }
}

/// A file of the repository, or the range of it that was asked for.
pub fn serve(request: &Request, bytes: &[u8]) -> Answer {
    let answer = match request.header("range") {
        None => Answer::new(200, bytes),
        Some(range) => match range["bytes=".len()..].trim_end_matches('-').parse::<usize>().unwrap() {
            start if start >= bytes.len() => Answer::new(416, ""),
            start => Answer::new(206, &bytes[start..])
                .with("Content-Range", format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len())),
        },
    };
    answer.with("ETag", format!("\"{:x}\"", Sha256::digest(bytes))).with("X-Repo-Commit", COMMIT)
}

type Handler = Box<dyn FnMut(&Request) -> Answer + Send>;

struct State {
    handler: Handler,
    requests: Vec<Request>,
    stalled: Vec<TcpStream>,
}

pub struct Server {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start(handler: impl FnMut(&Request) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = State { handler: Box::new(handler), requests: Vec::new(), stalled: Vec::new() };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        std::thread::spawn(move || {
            for (stream, state) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
                std::thread::spawn(move || answer(stream, &state));
            }
        });
        Self { url, state }
    }

    /// Behaves from now on, and forgets the requests so far.
    pub fn mend(&self) {
        self.state.lock().unwrap().handler = Box::new(hub);
        self.take_requests();
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let Some(first) = lines.next() else { return };
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let words: Vec<_> = first.split(' ').collect();
    let request =
        Request { method: words[0].into(), path: words[1].into(), headers: lines.filter_map(header).collect() };

    let mut state = state.lock().unwrap();
    let Answer { status, headers, body, stalls } = (state.handler)(&request);
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}\r\n");
    stream.write_all(&[head.as_bytes(), if request.method == "HEAD" { &[] } else { &body }].concat()).ok();
    state.requests.push(request);
    state.stalled.extend(stalls.then_some(stream));
}
