//! Compiling a request's grammar, and saying which part of the request is at fault if that fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde_json::Value;
use warpline_engine::{Engine, Error, Grammar, GrammarSource, GrammarSpec};

use super::{AnswerFormat, Choice, Strictness, Tools};
use crate::error::{ApiError, Result};
use crate::lanes::{Lanes, Turn};
use crate::syntax::grammar::{self, Answer, Function, Goal, Opened};
use crate::syntax::{Offer, Start, Syntax};

/// Many times what the costliest grammar within the limits should take.
const DEADLINE: Duration = Duration::from_secs(20);
/// How long the search for the schema at fault may go on, when checking and when compiling.
const SEARCH_TIMES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];
/// The most that a millisecond of a grammar's cost holds before it is compiled.
const BYTES_A_MILLISECOND: usize = 256 << 10;
const MAX_SOURCE_BYTES: usize = 32 << 20;

/// All that a reply's grammar is made from.
pub(crate) struct Constraint {
    syntax: Arc<Syntax>,
    format: Option<AnswerFormat>,
    callables: Vec<Callable>,
    is_forced: bool,
    parallel: bool,
    /// Where the reply starts, whether it may reason, and how much of a call the prompt has.
    place: (Start, bool, Opened),
}

struct Callable {
    name: String,
    /// `None` leaves its arguments free.
    schema: Option<Value>,
    /// Whether a schema that cannot be enforced is dropped, and not refused.
    is_optional: bool,
}

/// A constraint that is within the limits.
pub(crate) struct Checked {
    source: GrammarSource,
    constraint: Constraint,
}

impl Constraint {
    /// For text that is nothing but the answer.
    pub fn of_text(syntax: &Arc<Syntax>, format: Option<AnswerFormat>) -> Self {
        let place = (Start::Verbatim, false, Opened::Nothing);
        Self { syntax: syntax.clone(), format, callables: Vec::new(), is_forced: false, parallel: false, place }
    }

    pub(super) fn of_reply(
        syntax: &Arc<Syntax>,
        tools: &Tools,
        format: Option<AnswerFormat>,
        place: (Start, bool, Opened),
    ) -> Self {
        let is_forced = tools.is_forced();
        let callables = tools.callable().map(|tool| Callable {
            name: tool.name.clone(),
            schema: tool.schema(is_forced),
            is_optional: tool.strictness == Strictness::IfPossible,
        });
        let (format, parallel) =
            (format.filter(|_| !is_forced), tools.parallel && !matches!(tools.choice, Choice::Named(_)));
        Self { syntax: syntax.clone(), format, callables: callables.collect(), is_forced, parallel, place }
    }

    pub(super) fn offers(&self, tools: &Tools) -> Vec<Offer> {
        let offer = |(tool, callable): (&super::Tool, &Callable)| {
            let schema = callable.schema.as_ref().unwrap_or(&tool.definition["function"]["parameters"]);
            Offer::new(&tool.name, schema, tool.strictness == Strictness::Strict, callable.schema.is_some())
        };
        tools.callable().zip(&self.callables).map(offer).collect()
    }

    /// `None` if the reply is free.
    pub fn check(mut self) -> Result<Option<Checked>> {
        let source = self.settle(None, SEARCH_TIMES[0], GrammarSource::new)?;
        Ok(source.map(|source| Checked { source, constraint: self }))
    }

    fn spec(&self) -> Option<GrammarSpec> {
        let (start, may_think, opened) = self.place;
        let answer = match &self.format {
            Some(format) if start == Start::Verbatim => return Some(format.spec()),
            Some(format) => Answer::Rule(format.lark()),
            None if self.is_forced => Answer::None,
            None if self.callables.iter().any(|it| it.schema.is_some()) => Answer::Text,
            None => return None,
        };
        let functions =
            self.callables.iter().map(|it| Function { name: &it.name, schema: it.schema.as_ref() }).collect();
        let goal = Goal { start, may_think, answer, functions, parallel: self.parallel, opened };
        Some(GrammarSpec::Lark(grammar::write(&self.syntax, &goal)))
    }

    fn param(&self) -> &'static str {
        self.format.as_ref().filter(|_| self.callables.is_empty()).map_or("tools", |format| format.param)
    }

    /// Makes something of the grammar, unless the `first` attempt has. If that fails, the optional schemas that are at
    /// fault are dropped, and then all of them.
    fn settle<T>(
        &mut self,
        mut first: Option<Result<T, Error>>,
        search_time: Duration,
        attempt: impl Fn(&GrammarSpec) -> Result<T, Error>,
    ) -> Result<Option<T>> {
        let mut has_searched = false;
        loop {
            let error = match first.take().or_else(|| self.spec().map(|spec| attempt(&spec))).transpose() {
                Ok(made) => return Ok(made),
                Err(error) => ApiError::from(error).at(self.param()),
            };
            let is_only_format = self.place.0 == Start::Verbatim;
            let is_first = !std::mem::replace(&mut has_searched, true);
            if is_first && !is_only_format && self.drop_faults(search_time, |spec| attempt(spec).err())? {
                continue;
            }
            let optional = self.callables.iter_mut().filter(|it| it.is_optional);
            if optional.filter_map(|it| it.schema.take()).count() == 0 {
                return Err(error);
            }
        }
    }

    /// Tries each part on its own, and says whether any was dropped.
    fn drop_faults(&mut self, time: Duration, attempt: impl Fn(&GrammarSpec) -> Option<Error>) -> Result<bool> {
        let (started, mut has_dropped) = (Instant::now(), false);
        if let Some((error, param)) = self.format.as_ref().and_then(|it| Some((attempt(&it.spec())?, it.param))) {
            return Err(ApiError::from(error).at(param));
        }
        for callable in self.callables.iter_mut().take_while(|_| started.elapsed() < time) {
            let Some(error) = callable.schema.clone().and_then(|schema| attempt(&GrammarSpec::JsonSchema(schema)))
            else {
                continue;
            };
            if !callable.is_optional {
                let mut error = ApiError::from(error).at("tools");
                error.message = format!("in the parameters of `{}`, {}", callable.name, error.message);
                return Err(error);
            }
            (callable.schema, has_dropped) = (None, true);
        }
        Ok(has_dropped)
    }
}

impl Checked {
    /// Roughly the memory that it holds.
    pub fn size_bytes(&self) -> usize {
        MAX_SOURCE_BYTES.min(self.milliseconds() * BYTES_A_MILLISECOND)
    }

    /// `None` if no schema is left to enforce.
    pub async fn compile(self, engine: Engine, lanes: &Lanes) -> Result<Option<Grammar>> {
        let (cost, Self { source, mut constraint }) = (self.milliseconds(), self);
        let param = constraint.param();
        let work = move |turn: &Turn| {
            let compile = |source| engine.compile(source, || turn.is_wanted());
            constraint.settle(Some(compile(source)), SEARCH_TIMES[1], |spec| GrammarSource::new(spec).and_then(compile))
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
