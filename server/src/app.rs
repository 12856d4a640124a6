//! The state that all requests share.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::{Arc, OnceLock};

use axum::body::Body;
use axum::http::StatusCode;
use tokio::sync::watch;
use warpline_engine::Engine;

use crate::budget::Budget;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::http::body;
use crate::lanes::{Lanes, Turn};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::{Options, media};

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
    pub metrics: Arc<Metrics>,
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

impl App {
    pub fn new(options: Options, other_keys: Vec<String>) -> Self {
        let cores = crate::cores();
        let (wide, narrow) = ((cores / 2).clamp(2, 16), (cores / 4).clamp(1, 4));
        Self {
            keys: options.api_key.iter().cloned().chain(other_keys).collect(),
            options,
            metrics: Metrics::new().into(),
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
        self.metrics.describe_model(&model.name, &model.engine);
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
