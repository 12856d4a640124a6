//! The state that all requests share.

use std::sync::{Arc, OnceLock};

use axum::body::Body;
use axum::http::StatusCode;
use tokio::sync::{Semaphore, watch};
use warpline_engine::Engine;

use crate::Options;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::http::body;
use crate::metrics::Metrics;
use crate::prompt::Template;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// No new work is taken.
    Draining,
    /// The work that is left ends with an error.
    Stopped,
}

pub(crate) struct App {
    pub options: Options,
    pub metrics: Metrics,
    model: OnceLock<Arc<Model>>,
    phase: watch::Sender<Phase>,
    body_budget: Arc<Semaphore>,
    small_work: Lane,
    large_work: Lane,
    pub grammars: Lane,
}

/// The model that is served.
pub(crate) struct Model {
    pub engine: Engine,
    pub name: String,
    pub created: u64,
    pub template: Template,
}

impl App {
    pub fn new(options: Options, cores: usize) -> Self {
        Self {
            options,
            metrics: Metrics::new(),
            model: OnceLock::new(),
            phase: watch::Sender::new(Phase::Open),
            body_budget: Arc::new(Semaphore::new(body::BUDGET_BYTES)),
            small_work: Lane::new((cores / 2).clamp(2, 16)),
            large_work: Lane::new((cores / 4).clamp(1, 4)),
            grammars: Lane::new((cores / 4).clamp(2, 8)),
        }
    }

    pub fn start(&self, model: Model) {
        self.model.get_or_init(|| Arc::new(model));
    }

    pub fn advance(&self, phase: Phase) {
        self.phase.send_modify(|now| *now = phase.max(*now));
    }

    pub fn reached(&self, phase: Phase) -> impl Future<Output = ()> + Send + use<> {
        let mut phases = self.phase.subscribe();
        async move { drop(phases.wait_for(|now| *now >= phase).await) }
    }

    pub fn engine(&self) -> Option<&Engine> {
        self.model.get().map(|model| &model.engine)
    }

    /// The model, if it takes new work.
    pub fn model(&self) -> Result<Arc<Model>> {
        let unavailable = StatusCode::SERVICE_UNAVAILABLE;
        let loading = || ApiError::new(unavailable, "model_loading", "the model is still loading; retry shortly");
        let model = self.model.get().ok_or_else(loading)?;
        match model.engine.failure() {
            Some(cause) => Err(ApiError::engine_failed(unavailable, &cause)),
            None if *self.phase.borrow() > Phase::Open => Err(ApiError::shutting_down()),
            None => Ok(model.clone()),
        }
    }

    pub fn lane(&self, is_large: bool) -> &Lane {
        if is_large { &self.large_work } else { &self.small_work }
    }

    /// Receives a JSON body that is meant for this model, and runs `handle` on it off the async workers.
    pub async fn read<T: Send + 'static>(&self, body: Body, handle: fn(&Arc<Model>, &Field) -> Result<T>) -> Result<T> {
        let model = self.model()?;
        let received = body::receive(body, self.options.read_timeout, &self.body_budget).await?;
        let lane = self.lane(received.is_large());
        lane.run(move || {
            let json = body::parse(&received.bytes)?;
            drop(received);
            let request = Field::root(&json);
            request.get("model").string()?.map_or(Ok(()), |name| model.check_name(name))?;
            handle(&model, &request)
        })
        .await
    }
}

impl Model {
    pub fn new(engine: Engine, name: &str) -> Self {
        let template = Template::probe(engine.tokenizer());
        Self { engine, name: name.to_owned(), created: crate::unix_seconds(), template }
    }

    pub fn check_name(&self, name: &str) -> Result<()> {
        if name == self.name {
            return Ok(());
        }
        let message = format!("the model `{name:.200}` does not exist; this server has `{}`", self.name);
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).at("model"))
    }
}

/// Runs blocking work a few at a time, so that one kind of work cannot take every core or hold up another kind.
pub(crate) struct Lane(Arc<Semaphore>);

impl Lane {
    fn new(width: usize) -> Self {
        Self(Arc::new(Semaphore::new(width)))
    }

    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let place = self.0.clone().acquire_owned().await.expect("a lane is never closed");
        // The work keeps its place even if its client leaves.
        let span = tracing::Span::current();
        let outcome = tokio::task::spawn_blocking(move || (span.in_scope(work), place).0).await;
        let crashed = || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "see the server's log");
        outcome.unwrap_or_else(|_| Err(crashed()))
    }
}
