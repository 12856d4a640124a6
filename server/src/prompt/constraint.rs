//! Compiling a request's grammar, and saying which part of the request is at fault if that fails.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde_json::Value;
use warpline_engine::{Engine, Grammar, GrammarSource, GrammarSpec};

use crate::error::{ApiError, Result};
use crate::lanes::{Lanes, Turn};

/// Many times what the costliest grammar within the limits should take.
const DEADLINE: Duration = Duration::from_secs(20);
/// How long the search for the schema at fault may go on, when checking and when compiling.
const SEARCH_TIMES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];
/// The most that a millisecond of a grammar's cost holds before it is compiled.
const BYTES_A_MILLISECOND: usize = 256 << 10;
const MAX_SOURCE_BYTES: usize = 32 << 20;

pub(crate) struct Constraint {
    pub(super) spec: GrammarSpec,
    /// The field to blame if no part is at fault.
    pub(super) param: &'static str,
    pub(super) parts: Vec<Part>,
}

/// A schema of the request's inside a grammar of ours.
pub(super) struct Part {
    pub schema: Value,
    pub param: &'static str,
    /// Whose parameters it is.
    pub function: Option<String>,
}

/// A constraint that is within the limits.
pub(crate) struct Checked {
    source: GrammarSource,
    param: &'static str,
    parts: Vec<Part>,
}

impl Constraint {
    pub fn check(self) -> Result<Checked> {
        let Self { spec, param, parts } = self;
        match GrammarSource::new(&spec) {
            Ok(source) => Ok(Checked { source, param, parts }),
            Err(error) => {
                let fault = find_fault(parts, SEARCH_TIMES[0], |spec| GrammarSource::new(spec).err());
                Err(fault.unwrap_or_else(|| ApiError::from(error).at(param)))
            }
        }
    }
}

impl Checked {
    /// Roughly the memory that it holds.
    pub fn size_bytes(&self) -> usize {
        MAX_SOURCE_BYTES.min(self.milliseconds() * BYTES_A_MILLISECOND)
    }

    pub async fn compile(self, engine: Engine, lanes: &Lanes) -> Result<Grammar> {
        let (cost, Self { source, param, parts }) = (self.milliseconds(), self);
        let work = move |turn: &Turn| {
            let compile = |source| engine.compile(source, || turn.is_wanted());
            compile(source).map_err(|error| {
                let attempt = |spec: &_| GrammarSource::new(spec).and_then(compile).err();
                find_fault(parts, SEARCH_TIMES[1], attempt).unwrap_or_else(|| ApiError::from(error).at(param))
            })
        };
        lanes.run_within(DEADLINE, cost, work).await.unwrap_or_else(|| {
            let message = format!("`{param}` did not compile in {DEADLINE:?}; use fewer options and patterns");
            Err(ApiError::new(StatusCode::BAD_REQUEST, "grammar_timeout", message).at(param))
        })
    }

    fn milliseconds(&self) -> usize {
        self.source.cost().as_millis() as usize
    }
}

/// The error of the first part that fails on its own.
fn find_fault(
    parts: Vec<Part>,
    time: Duration,
    attempt: impl Fn(&GrammarSpec) -> Option<warpline_engine::Error>,
) -> Option<ApiError> {
    let started = Instant::now();
    parts.into_iter().take_while(|_| started.elapsed() < time).find_map(|Part { schema, param, function }| {
        let mut error = ApiError::from(attempt(&GrammarSpec::JsonSchema(schema))?).at(param);
        if let Some(name) = function {
            error.message = format!("in the parameters of `{name}`, {}", error.message);
        }
        Some(error)
    })
}
