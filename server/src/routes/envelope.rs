//! What chat completions and completions put around their choices.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

use crate::app::Model;
use crate::error::Result;
use crate::field::Field;
use crate::reply::{Events, Usage, to_json};

/// The fields that say how an answer is delivered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Delivery {
    pub stream: bool,
    include_usage: bool,
}

impl Delivery {
    pub fn parse(request: &Field) -> Result<Self> {
        let options = request.get("stream_options");
        options.object()?;
        Ok(Self { stream: request.get("stream").flag()?, include_usage: options.get("include_usage").flag()? })
    }
}

pub(super) struct Envelope {
    pub model: Arc<Model>,
    id: String,
    object: &'static str,
    created: u64,
    include_usage: bool,
}

#[derive(Serialize)]
struct Answer<'a, C> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl Envelope {
    pub fn new(model: &Arc<Model>, id_prefix: &str, object: &'static str, delivery: Delivery) -> Self {
        let (id, created) = (crate::new_id(id_prefix), crate::unix_seconds());
        Self { model: model.clone(), id, object, created, include_usage: delivery.include_usage }
    }

    /// Each choice becomes text before the next is built, since logprobs are many times larger as values.
    pub fn whole(&self, choices: impl Iterator<Item = impl Serialize>, usage: Usage) -> Vec<u8> {
        let text = |choice| serde_json::value::to_raw_value(&choice).expect("choices have only string keys");
        to_json(&self.wrap(&choices.map(text).collect::<Vec<_>>(), Some(usage_json(usage))))
    }

    pub fn chunk(&self, choice: impl Serialize, events: &mut Events) {
        events.data(&self.wrap(&[choice], self.include_usage.then_some(Value::Null)));
    }

    pub fn close(&self, usage: Usage, events: &mut Events) {
        if self.include_usage {
            events.data(&self.wrap::<()>(&[], Some(usage_json(usage))));
        }
        events.done();
    }

    fn wrap<'a, C>(&'a self, choices: &'a [C], usage: Option<Value>) -> Answer<'a, C> {
        Answer { id: &self.id, object: self.object, created: self.created, model: &self.model.name, choices, usage }
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}
