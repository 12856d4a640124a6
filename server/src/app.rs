//! The state that all requests share.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use axum::body::Body;
use axum::http::StatusCode;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value};
use tokio::sync::watch;
use warpline_engine::{Engine, Request};

use crate::budget::Budget;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::http::body;
use crate::lanes::{Lanes, Turn};
use crate::media;
use crate::metrics::Metrics;
use crate::prompt::Template;
use crate::syntax::Syntax;
use crate::{ModelOptions, Options, sampling};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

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
    /// With none, the server is open.
    pub keys: Vec<String>,
    pub metrics: Metrics,
    model: OnceLock<Arc<Model>>,
    phase: watch::Sender<Phase>,
    /// For bodies, until they are read.
    bodies: Budget,
    /// For prompts and grammars, from then until their replies end.
    pub requests: Budget,
    /// For what is kept of answers, until it is sent.
    pub answers: Budget,
    /// Its costs are in bytes of text to tokenize, or work that takes as long.
    pub text: Lanes,
    /// Its costs are in milliseconds.
    pub grammars: Lanes,
}

/// The model that is served.
pub(crate) struct Model {
    pub engine: Engine,
    pub name: String,
    pub created: u64,
    pub options: ModelOptions,
    pub syntax: Arc<Syntax>,
    pub template: Template,
    /// The fields that a request has unless it gives them.
    defaults: Map<String, Value>,
    seeds: Option<Mutex<StdRng>>,
}

impl App {
    pub fn new(options: Options, other_keys: Vec<String>) -> Self {
        let cores = crate::cores();
        let (wide, narrow) = ((cores / 2).clamp(2, 16), (cores / 4).clamp(1, 4));
        Self {
            keys: options.api_key.iter().cloned().chain(other_keys).collect(),
            options,
            metrics: Metrics::new(),
            model: OnceLock::new(),
            phase: watch::Sender::new(Phase::Open),
            bodies: Budget::new(1024 * MIB, 128 * KIB, "too_many_large_bodies"),
            requests: Budget::new(1024 * MIB, MIB, "too_many_large_requests"),
            answers: Budget::new(512 * MIB, MIB, "too_many_large_answers"),
            text: Lanes::new(&[(16 * KIB, wide), (128 * KIB, wide), (MIB, narrow), (4 * MIB, narrow)], 1),
            grammars: Lanes::new(&[(2, wide), (20, (cores / 4).clamp(2, 8)), (150, narrow)], 1),
        }
    }

    pub fn start(&self, model: Model) {
        self.metrics.describe_model(&model);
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

    /// Receives a JSON body that is meant for this model, and handles it off the async workers.
    ///
    /// `parse` takes the fields and the size of the vocabulary, and the JSON is dropped before `prepare` goes on. A
    /// body that proves costlier than its size starts again in the lane for that cost, and waits as no more than bytes.
    pub async fn read<P: 'static, T: Send + 'static>(
        &self,
        body: Body,
        parse: fn(&Field, usize) -> Result<P>,
        prepare: fn(P, &Arc<Model>, &Turn) -> Result<T>,
    ) -> Result<T> {
        let model = self.model()?;
        let mut received = body::receive(body, self.options.read_timeout, &self.bodies).await?;
        let mut cost = received.bytes.len();
        loop {
            let model = model.clone();
            let attempt = move |turn: &Turn| {
                let mut json = body::parse(&received.bytes)?;
                for (key, value) in &model.defaults {
                    if json[key].is_null() {
                        json[key] = value.clone();
                    }
                }
                let kept = Some(received).filter(|_| !turn.is_in_last_lane());
                let request = Field::root(&json);
                request.get("model").string()?.map_or(Ok(()), |name| model.check_name(name))?;
                media::refuse(&request)?;
                let parsed = parse(&request, model.engine.info().vocabulary)?;
                drop(json);
                let prepared = prepare(parsed, &model, turn);
                kept.zip(turn.outgrown()).map_or_else(|| prepared.map(Break), |again| Ok(Continue(again)))
            };
            (received, cost) = match self.text.run(cost, attempt).await? {
                Break(prepared) => return Ok(prepared),
                Continue(again) => again,
            };
        }
    }
}

impl Model {
    pub fn new(engine: Engine, name: &str, options: ModelOptions) -> Self {
        let syntax =
            Syntax::find(engine.tokenizer(), options.call_parser.as_deref(), options.reasoning_parser.as_deref());
        let template = Template::probe(engine.tokenizer(), syntax.calls);
        let (calls, reasoning) =
            (syntax.calls.names[0], if syntax.may_think { syntax.thinking.names[0] } else { "none" });
        tracing::info!(calls, reasoning, "the model's syntax");
        let syntax = Arc::new(syntax);
        let is_misread =
            template.sample_call(engine.tokenizer(), "f").is_some_and(|text| !syntax.finds_call("f", &text));
        if options.call_parser.is_none() && (is_misread || template.has_tools() && !syntax.is_known) {
            tracing::warn!(
                "the chat template has tools in a syntax that is not known, so its calls may come back as text; \
                 name one with --tool-call-parser"
            );
        }
        let defaults = Self::sampling_defaults(&engine, options.use_generation_config);
        let (name, created) = (name.to_owned(), crate::unix_seconds());
        let seeds = options.seed.map(|seed| StdRng::seed_from_u64(seed).into());
        Self { engine, name, created, options, syntax, template, defaults, seeds }
    }

    /// The seed of the next request that has none, if the server has one.
    pub fn next_seed(&self) -> Option<u64> {
        Some(self.seeds.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner).random())
    }

    /// The first is the one in replies.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.options.other_names).map(String::as_str)
    }

    fn sampling_defaults(engine: &Engine, are_used: bool) -> Map<String, Value> {
        let mut defaults = engine.info().sampling_defaults.clone();
        defaults.retain(|key, value| {
            let request = Value::from_iter([(key, value.clone())]);
            let error = sampling::parse(&Field::root(&request), engine.info().vocabulary, Request::default()).err();
            error
                .inspect(|error| tracing::warn!("in generation_config.json, {}; it is not used", error.message))
                .is_none()
        });
        if !defaults.is_empty() {
            let advice =
                if are_used { "they fill what a request leaves out" } else { "--generation-config auto uses them" };
            let listed = Value::from(defaults.clone());
            tracing::info!("the checkpoint's sampling defaults are {listed}; {advice}");
        }
        if are_used { defaults } else { Map::new() }
    }

    pub fn check_name(&self, name: &str) -> Result<()> {
        if self.names().any(|own| own == name) {
            return Ok(());
        }
        let names = self.names().collect::<Vec<_>>().join("`, `");
        let message = format!("the model `{name:.200}` does not exist; this server has `{names}`");
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).at("model"))
    }
}
