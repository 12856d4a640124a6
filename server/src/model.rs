//! The model that is served: its names, and what it gives a request that leaves something out.

use std::sync::{Mutex, PoisonError};

use axum::http::StatusCode;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value};
use warpline_engine::{Engine, Request};

use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::options::ModelOptions;
use crate::prompt::Prompter;
use crate::sampling;

pub(crate) struct Model {
    pub engine: Engine,
    pub prompter: Prompter,
    /// The name in replies.
    pub name: String,
    other_names: Vec<String>,
    pub created: u64,
    /// The fields that a request has unless it gives them.
    pub defaults: Map<String, Value>,
    seeds: Option<Mutex<StdRng>>,
}

impl Model {
    pub fn new(engine: Engine, name: &str, options: ModelOptions) -> Self {
        Self {
            prompter: Prompter::new(engine.clone(), &options),
            name: name.to_owned(),
            other_names: options.other_names,
            created: crate::unix_seconds(),
            defaults: Self::sampling_defaults(&engine, options.use_generation_config),
            seeds: options.seed.map(|seed| StdRng::seed_from_u64(seed).into()),
            engine,
        }
    }

    /// The seed of the next request that has none, if the server has one.
    pub fn next_seed(&self) -> Option<u64> {
        Some(self.seeds.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner).random())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.other_names).map(String::as_str)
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
