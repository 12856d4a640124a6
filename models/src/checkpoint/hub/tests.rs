//! Downloads from a stand-in for the hub, on a local port, that serves a tiny sharded checkpoint.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use super::*;
use crate::NoProgress;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const LAST_SHARD: &str = "model-00002-of-00002.safetensors";

/// What goes wrong with the last shard.
#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    CutShort,
    ErrorPage,
    Stall,
}

#[derive(Default)]
struct Log {
    fault: Fault,
    requests: Vec<String>,
    stalled: Vec<TcpStream>,
}

struct Fake {
    hub: Hub,
    log: Arc<Mutex<Log>>,
    _home: TempDir,
}

fn source(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny/llama3").join(file)
}

impl Fake {
    fn start(fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let home = TempDir::new().unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Hub { endpoint, cache: home.path().join("hub"), offline: false, patience: Duration::from_secs(60) };
        let log = Arc::new(Mutex::new(Log { fault, ..Log::default() }));
        let shared = log.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &shared)));
        Self { hub, log, _home: home }
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock().unwrap().requests)
    }

    #[track_caller]
    fn assert_refuses(&self, model: &str, words: &[&str]) {
        let message = self.hub.fetch(model, &NoProgress).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
    }

    #[track_caller]
    fn assert_fetches(&self, model: &str) {
        let folder = self.hub.fetch(model, &NoProgress).unwrap();
        for file in ["config.json", TOKENIZER_FILE, CONFIG_FILE, LAST_SHARD] {
            assert!(std::fs::read(folder.join(file)).unwrap() == std::fs::read(source(file)).unwrap(), "{file}");
        }
    }
}

fn answer(mut stream: TcpStream, log: &Mutex<Log>) {
    let lines = BufReader::new(&stream).lines().map_while(std::result::Result::ok);
    let Some(request) = lines.take_while(|line| !line.is_empty()).reduce(|first, _| first) else { return };
    let mut log = log.lock().unwrap();
    log.requests.push(request.clone());
    let parts: Vec<_> = request.split([' ', '/']).collect();
    let [method, "", "org", name, "resolve", revision, file, ..] = parts[..] else { panic!("{request}") };
    let fault = if method == "GET" && file == LAST_SHARD { log.fault } else { Fault::None };
    let (status, code, body) = match (name, std::fs::read(source(file))) {
        ("gated", _) => (401, "GatedRepo", Vec::new()),
        ("tiny", _) if !["main", "v1", COMMIT].contains(&revision) => (404, "RevisionNotFound", Vec::new()),
        ("tiny", _) if fault == Fault::ErrorPage => (403, "", b"Request has expired".to_vec()),
        ("tiny", Ok(body)) => (200, "", body),
        ("tiny", Err(_)) => (404, "EntryNotFound", Vec::new()),
        _ => (401, "", Vec::new()),
    };
    let head = format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\nETag: \"{file}\"\r\n\
         X-Repo-Commit: {COMMIT}\r\nX-Error-Code: {code}\r\n\r\n",
        body.len()
    );
    let sent = match fault {
        _ if method == "HEAD" => 0,
        Fault::CutShort | Fault::Stall => body.len() / 2,
        Fault::None | Fault::ErrorPage => body.len(),
    };
    stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).ok();
    if fault == Fault::Stall {
        log.stalled.push(stream);
    }
}

#[test]
fn the_cache_is_where_python_has_it() {
    for (variables, expected) in [
        (&[][..], "/home/a/.cache/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "/x")], "/x/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/hf")], "/home/a/hf/hub"),
        (&[("HF_HOME", "/hf"), ("HF_HUB_CACHE", "/models")], "/models"),
    ] {
        let variable = |name: &str| variables.iter().find(|entry| entry.0 == name).map(|entry| entry.1.to_owned());
        assert_eq!(cache::locate(variable, Path::new("/home/a")), Path::new(expected));
    }
}

#[test]
fn a_cached_model_needs_no_network() {
    let mut fake = Fake::start(Fault::None);
    fake.assert_fetches("org/tiny@v1");
    assert!(fake.take_requests()[0].contains("/resolve/v1/config.json"));
    for offline in [false, true] {
        fake.hub.offline = offline;
        fake.assert_fetches("org/tiny@v1");
        fake.assert_fetches(&format!("org/tiny@{COMMIT}"));
    }
    fake.assert_refuses("org/tiny", &["HF_HUB_OFFLINE", "cache"]);
    assert_eq!(fake.take_requests(), [""; 0]);
}

#[test]
fn downloads_that_start_together_fetch_each_file_once() {
    let fake = Fake::start(Fault::None);
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| fake.assert_fetches("org/tiny")))));
    let requests = fake.take_requests();
    assert_eq!(requests.iter().filter(|request| request.starts_with("GET") && request.contains(LAST_SHARD)).count(), 1);
}

#[test]
fn mistyped_and_gated_models_say_what_to_do() {
    let fake = Fake::start(Fault::None);
    fake.assert_refuses("org/tinny", &["org/tinny", "not found", "spelling"]);
    fake.assert_refuses("org/tiny@v2", &["v2", "not found"]);
    fake.assert_refuses("org/gated", &["is gated", "/org/gated", "HF_TOKEN"]);
}

#[test]
fn a_failed_download_is_finished_by_the_next_try() {
    for fault in [Fault::CutShort, Fault::ErrorPage] {
        let fake = Fake::start(fault);
        fake.assert_refuses("org/tiny", &[LAST_SHARD, "interrupted", "again"]);
        let blobs = std::fs::read_dir(fake.hub.cache.join("models--org--tiny/blobs")).unwrap();
        assert!(!blobs.flatten().any(|blob| blob.file_name().to_string_lossy().contains(LAST_SHARD)), "remains");
        *fake.log.lock().unwrap() = Log::default();
        fake.assert_fetches("org/tiny");
        assert_eq!(fake.take_requests().iter().filter(|request| request.starts_with("GET")).count(), 1);
    }
}

#[test]
fn a_damaged_file_comes_back_whole_once_the_file_that_the_message_names_is_deleted() {
    let fake = Fake::start(Fault::None);
    let folder = fake.hub.fetch("org/tiny", &NoProgress).unwrap();
    let shard = folder.join(LAST_SHARD);
    std::fs::write(&shard, vec![0; shard.metadata().unwrap().len() as usize]).unwrap();
    let message = crate::checkpoint::Tensors::open(&folder).err().unwrap().to_string();
    std::fs::remove_file(message.split_once("delete ").unwrap().1.split_once(" and ").unwrap().0).unwrap();
    fake.assert_fetches("org/tiny");
}

#[test]
fn a_stalled_download_gives_up() {
    let mut fake = Fake::start(Fault::Stall);
    fake.hub.patience = Duration::from_secs(1);
    fake.assert_refuses("org/tiny", &["nothing arrived for 1 s"]);
}

#[test]
fn an_unreachable_hub_is_named() {
    let mut fake = Fake::start(Fault::None);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    fake.hub.endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    fake.assert_refuses("org/tiny", &["cannot download org/tiny", &fake.hub.endpoint, "network"]);
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let fake = Fake::start(Fault::None);
    // A file in the folder's place stops even root.
    std::fs::write(&fake.hub.cache, "").unwrap();
    fake.assert_refuses("org/tiny", &["cannot write to the cache", "HF_HOME"]);

    let full = HFError::Io(ErrorKind::StorageFull.into());
    let message = fake.hub.explain(&ModelId::parse("org/tiny").unwrap(), LAST_SHARD, true, &full).to_string();
    assert!(message.contains("is full") && message.contains("HF_HOME"), "{message}");
}
