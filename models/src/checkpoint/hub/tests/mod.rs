//! Downloads from [`mock`] hubs. This file has what is fetched and where it goes.

mod access;
mod faults;
mod gguf;
mod mock;
mod xet;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mock::{Answer, COMMIT, Request, Server, hub, serve, source};
use tempfile::TempDir;

use super::{Hub, Settings};
use crate::{NoProgress, Preview};

const LAST_SHARD: &str = "model-00002-of-00002.safetensors";

fn settings(variables: &[(&str, &str)], home: &Path) -> Settings {
    Settings::read(|name| variables.iter().find(|entry| entry.0 == name).map(|entry| entry.1.to_owned()), home)
}

/// A user with an empty home folder, and the server that is their endpoint.
struct User {
    hub: Hub,
    server: Server,
    home: TempDir,
}

impl User {
    fn new(variables: &[(&str, &str)], handler: impl FnMut(&Request) -> Answer + Send + 'static) -> Self {
        let (server, home) = (Server::start(handler), TempDir::new().unwrap());
        let settings = settings(&[variables, &[("HF_ENDPOINT", &server.url)]].concat(), home.path());
        Self { hub: Hub(Settings { first_pause: Duration::from_millis(1), ..settings }), server, home }
    }

    #[track_caller]
    fn assert_refuses(&self, model: &str, words: &[&str]) -> String {
        let message = self.hub.fetch(model, &NoProgress, &|_| Ok(())).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
        message
    }

    #[track_caller]
    fn assert_fetches(&self, model: &str) -> PathBuf {
        let folder = self.hub.fetch(model, &NoProgress, &|_| Ok(())).unwrap();
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json", LAST_SHARD] {
            assert!(fs::read(folder.join(file)).unwrap() == source(file).unwrap(), "{file}");
        }
        assert!(self.blobs().iter().all(|blob| blob.extension().is_none()), "{:?}", self.blobs());
        folder
    }

    fn blobs(&self) -> Vec<PathBuf> {
        let blobs = fs::read_dir(self.hub.0.cache.join("models--org--tiny/blobs")).unwrap();
        blobs.map(|blob| blob.unwrap().path()).collect()
    }

    /// Where each download of the last shard since the last call began.
    fn take_starts(&self) -> Vec<usize> {
        let start = |range: &str| range.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap();
        let requests = self.server.take_requests().into_iter().filter(|request| request.is("GET", LAST_SHARD));
        requests.map(|request| request.header("range").map_or(0, start)).collect()
    }
}

#[test]
fn the_cache_is_where_python_has_it() {
    for (variables, expected) in [
        (&[][..], "/home/a/.cache/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "")], "/x/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/hf")], "/home/a/hf/hub"),
        (&[("HF_HOME", "/hf"), ("HF_HUB_CACHE", "/models")], "/models"),
    ] {
        assert_eq!(settings(variables, Path::new("/home/a")).cache, Path::new(expected));
    }
}

#[test]
fn a_cached_model_needs_no_network_even_after_a_move() {
    let mut user = User::new(&[], hub);
    user.assert_fetches("org/tiny@refs/pr/1");
    user.assert_fetches("org/tiny@v1");
    assert_eq!(user.take_starts(), [0]);
    let moved = user.home.path().join("moved");
    fs::rename(std::mem::replace(&mut user.hub.0.cache, moved.clone()), moved).unwrap();
    for offline in [false, true] {
        user.hub.0.offline = offline;
        for revision in ["v1", "refs/pr/1", COMMIT] {
            user.assert_fetches(&format!("org/tiny@{revision}"));
        }
    }
    user.assert_refuses("org/tiny", &["HF_HUB_OFFLINE", "cache"]);
    assert!(user.server.take_requests().is_empty());
}

#[test]
fn downloads_that_start_together_fetch_each_file_once() {
    let user = User::new(&[], hub);
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| user.assert_fetches("org/tiny")))));
    assert_eq!(user.take_starts(), [0]);
}

#[test]
fn a_download_may_start_on_the_thread_of_an_async_runtime() {
    let user = User::new(&[], hub);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async { user.assert_fetches("org/tiny") });
}

#[test]
fn only_the_text_model_s_shards_are_downloaded_and_they_are_enough() {
    let mut index: serde_json::Value = serde_json::from_slice(&source(super::INDEX_FILE).unwrap()).unwrap();
    index["weight_map"]["vision_tower.patch_conv.weight"] = "towers.safetensors".into();
    index["weight_map"]["multi_modal_projector.norm.weight"] = LAST_SHARD.into();
    index["weight_map"]["model.extra.weight"] = "text/extra.safetensors".into();
    let mut user = User::new(&[], move |request| match request.path.rsplit('/').next().unwrap() {
        super::INDEX_FILE => serve(request, index.to_string().as_bytes()),
        name @ ("towers.safetensors" | "extra.safetensors" | "consolidated.safetensors") => {
            serve(request, name.as_bytes())
        }
        _ => hub(request),
    });
    let folder = user.assert_fetches("org/tiny");
    assert_eq!(fs::read_to_string(folder.join("text/extra.safetensors")).unwrap(), "extra.safetensors");
    let requests = user.server.take_requests();
    assert!(!requests.iter().any(|request| request.path.contains("towers") || request.path.contains("consolidated")));
    user.hub.0.offline = true;
    user.assert_fetches("org/tiny");
}

#[test]
fn a_single_file_brings_the_shards_that_an_index_lists_beside_it() {
    for (main, expected) in [(super::SINGLE_FILE, true), ("model-00001-of-00002.safetensors", false)] {
        let index = serde_json::json!({"weight_map": {"model.norm.weight": main, "mtp.fc.weight": LAST_SHARD}});
        let user = User::new(&[], move |request| match request.path.rsplit('/').next().unwrap() {
            super::INDEX_FILE => serve(request, index.to_string().as_bytes()),
            super::SINGLE_FILE => serve(request, b"weights"),
            _ => hub(request),
        });
        let folder = user.hub.fetch("org/tiny", &NoProgress, &|_| Ok(())).unwrap();
        assert_eq!([super::SINGLE_FILE, LAST_SHARD].map(|file| folder.join(file).exists()), [true, expected]);
    }
}

#[test]
fn model_opt_s_own_file_counts_before_the_weights_are_downloaded() {
    for (algorithm, says) in [("NVFP4", "previewed as nvfp4"), ("W4A8_AWQ", "`quantization.quant_algo`")] {
        let file = serde_json::json!({"quantization": {"quant_algo": algorithm}});
        let user = User::new(&[], move |request| match request.path.rsplit('/').next().unwrap() {
            super::MODEL_OPT_FILE => serve(request, file.to_string().as_bytes()),
            _ => hub(request),
        });
        let check = |preview: Preview| match preview {
            Preview::Config(model) => Err(format!("previewed as {}", model.quant_method().unwrap_or("plain"))),
            Preview::Gguf(..) => Ok(()),
        };
        let message = user.hub.fetch("org/tiny", &NoProgress, &check).unwrap_err().to_string();
        assert!(message.contains(says) && user.take_starts().is_empty(), "{message}");
    }
}

#[test]
fn a_damaged_file_comes_back_whole_once_the_file_that_the_message_names_is_deleted() {
    let user = User::new(&[], hub);
    let folder = user.assert_fetches("org/tiny");
    let shard = folder.join(LAST_SHARD);
    fs::write(&shard, vec![0; shard.metadata().unwrap().len() as usize]).unwrap();
    let message = crate::source::safetensors::Tensors::open(&folder, Vec::new()).err().unwrap().to_string();
    fs::remove_file(message.split_once("delete ").unwrap().1.split_once(" and ").unwrap().0).unwrap();
    user.assert_fetches("org/tiny");
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let user = User::new(&[("HF_HUB_CACHE", "~/file")], hub);
    // A file in the folder's place stops even root.
    fs::write(&user.hub.0.cache, "").unwrap();
    user.assert_refuses("org/tiny", &["cannot write to the cache", "HF_HOME"]);

    let full = super::failure::Failure::Cache(std::io::ErrorKind::StorageFull.into());
    let message = full.explain(&user.hub.0, &super::ModelId::parse("org/tiny").unwrap(), LAST_SHARD).to_string();
    assert!(message.contains("is full") && message.contains("HF_HOME"), "{message}");
}
