//! OpenAI's and Anthropic's HTTP APIs over a warpline [`Engine`].
//!
//! Read [`Server`] first, then follow a request through `routes::answer`: `routes::chat` reads its fields, `prompt`
//! turns the conversation into tokens and a grammar, and `reply` takes the engine's events and hands them back to the
//! route's format, whole or as a stream. Both learn from `syntax` how the model thinks and calls. `http` holds the
//! sockets and receives bodies. This crate knows nothing of tensors or devices.
//!
//! The async workers only move bytes and tokens. Whatever grows with a request's size (parsing, templates,
//! tokenizing, grammars, whole replies) runs on other threads, a few at a time, so `/health` always answers.
//! `lanes` keeps cheap work from waiting behind costly work, and `budget` bounds what requests hold between stages.

mod app;
mod budget;
mod error;
mod field;
mod http;
mod json;
mod lanes;
mod local;
mod media;
mod metrics;
mod model;
mod options;
mod prompt;
mod reply;
mod routes;
mod sampling;
mod splitter;
mod syntax;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};
use warpline_engine::Engine;

use crate::app::{App, Phase};
pub use crate::http::listener::raise_open_file_limit;
pub use crate::local::Local;
use crate::model::Model;
pub use crate::options::ModelOptions;
pub use crate::splitter::Splitter;

const FAILURE_POLL: Duration = Duration::from_millis(100);
/// How long errors have to reach their clients before the server goes on to exit.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// How a [`Server`] behaves.
#[derive(Clone)]
pub struct Options {
    /// A name or address of this machine.
    pub host: String,
    /// Zero picks a free one.
    pub port: u16,
    /// What requests call the model.
    pub model_name: String,
    /// The bearer token that every route but `/health`, `/ping` and `/metrics` asks for.
    pub api_key: Option<String>,
    /// The origins whose web pages may call the server; `*` is any.
    pub allowed_origins: Vec<String>,
    /// How long a request's head may take, its body stall, or a connection sit idle.
    pub read_timeout: Duration,
    /// How long a stream may be silent before it gets a comment. Not zero.
    pub stream_keep_alive: Duration,
    /// How long requests may go on after SIGTERM.
    pub drain_timeout: Duration,
}

/// Why the server did not start, or stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address cannot be listened on.
    #[error("cannot listen on {host}:{port}: {cause}; {}", advice(cause))]
    Listen {
        /// [`Options::host`].
        host: String,
        /// [`Options::port`].
        port: u16,
        /// What the system said.
        cause: io::Error,
    },
    /// The system gave no threads or signal handlers.
    #[error("cannot start the server: {0}")]
    System(#[from] io::Error),
    /// The engine can serve nothing more.
    #[error("the engine failed: {0}")]
    Engine(String),
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "stop the program that has this port, or choose another with --port",
        io::ErrorKind::PermissionDenied => "choose a --port above 1023",
        _ => "--host must be an address of this machine, such as 127.0.0.1 or 0.0.0.0",
    }
}

/// A server that has its port, and answers 503 until it is given an engine.
pub struct Server {
    runtime: Runtime,
    app: Arc<App>,
    address: SocketAddr,
    /// Ends once the port is closed and every connection is done.
    connections: JoinHandle<()>,
}

impl Server {
    /// Takes the port, so that a busy one is reported before any model is loaded.
    pub fn listen(options: Options) -> Result<Self, Error> {
        Self::listen_with(options, Vec::new())
    }

    /// [`listen`](Self::listen), with keys that are as good as [`Options::api_key`].
    pub fn listen_with(options: Options, other_keys: Vec<String>) -> Result<Self, Error> {
        let runtime = new_runtime()?;
        let _context = runtime.enter();
        let bind = || {
            let addresses = (options.host.trim_matches(['[', ']']), options.port).to_socket_addrs()?;
            http::listener::bind(addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?)
        };
        let listener =
            bind().map_err(|cause| Error::Listen { host: options.host.clone(), port: options.port, cause })?;
        let address = listener.local_addr()?;
        let app = Arc::new(App::new(options, other_keys));
        runtime.spawn(obey_signals(app.clone())?);
        let (router, stop) = (routes::router(&app), app.reached(Phase::Draining));
        let connections = runtime.spawn(http::listener::serve(listener, router, app.options.read_timeout, stop));
        Ok(Self { runtime, app, address, connections })
    }

    /// Runs `load` on a thread of its own. `None` means that SIGTERM or SIGINT came first, and that it still runs.
    pub fn load<T: Send + 'static>(&self, load: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        self.runtime.block_on(async {
            tokio::select! {
                loaded = spawn_blocking(load) => Some(loaded.unwrap_or_else(|error| resume_unwind(error.into_panic()))),
                () = self.app.reached(Phase::Draining) => None,
            }
        })
    }

    /// Serves until SIGTERM or SIGINT and then drains, or until the engine fails. A second signal ends the draining.
    pub fn serve(self, engine: Engine) -> Result<(), Error> {
        self.serve_with(engine, ModelOptions::default())
    }

    /// [`serve`](Self::serve), with more say in how the model is prompted and read.
    pub fn serve_with(self, engine: Engine, options: ModelOptions) -> Result<(), Error> {
        let Self { runtime, app, address, mut connections } = self;
        if engine.info().device.is_gpu {
            app.metrics.measure_ceiling(&engine);
        }
        let outcome = runtime.block_on(async {
            app.start(Model::new(engine.clone(), &app.options.model_name, options));
            tokio::spawn(metrics::keep_up(app.metrics.clone(), engine.clone()));
            tracing::info!("serving {} at http://{address}", app.options.model_name);

            tokio::select! {
                () = app.reached(Phase::Draining) => tracing::info!("draining for up to {:?}", app.options.drain_timeout),
                () = failed(&engine) => sleep(LAST_WORDS).await,
            }
            app.advance(Phase::Draining);
            let is_drained = tokio::select! {
                drained = timeout(app.options.drain_timeout, &mut connections) => drained.is_ok(),
                () = app.reached(Phase::Stopped) => false,
                () = failed(&engine) => false,
            };
            if !is_drained {
                tracing::warn!("ending the requests that are left");
                app.advance(Phase::Stopped);
                let _ = timeout(LAST_WORDS, connections).await;
            }
            engine.failure().map_or(Ok(()), |cause| Err(Error::Engine(cause)))
        });
        runtime.shutdown_timeout(LAST_WORDS);
        outcome
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn new_runtime() -> io::Result<Runtime> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads((cores() / 2).clamp(2, 8)).thread_name("warpline-http").enable_all().build()
}

/// The first SIGTERM or SIGINT starts the draining, and the second ends it.
fn obey_signals(app: Arc<App>) -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        for phase in [Phase::Draining, Phase::Stopped] {
            tokio::select! { _ = terminate.recv() => {} _ = interrupt.recv() => {} }
            app.advance(phase);
        }
    })
}

async fn failed(engine: &Engine) {
    while engine.failure().is_none() {
        sleep(FAILURE_POLL).await;
    }
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// The same cases on every run.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
