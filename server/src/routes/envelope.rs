//! What chat completions and completions put around their choices, and ways to write large answers in little memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::error::Result;
use crate::field::Field;
use crate::model::Model;
use crate::reply::{Events, Usage, to_json};

/// The fields that say how an answer is delivered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Delivery {
    pub stream: bool,
    pub has_token_ids: bool,
    include_usage: bool,
    has_usage_throughout: bool,
}

impl Delivery {
    pub fn parse(request: &Field) -> Result<Self> {
        let options = request.get("stream_options");
        options.object()?;
        Ok(Self {
            stream: request.get("stream").flag()?,
            has_token_ids: request.get("return_token_ids").flag()?,
            include_usage: options.get("include_usage").flag()?,
            has_usage_throughout: options.get("continuous_usage_stats").flag()?,
        })
    }

    /// What so many token ids take in memory and as JSON, if they were asked for.
    pub fn id_bytes(&self, tokens: usize) -> usize {
        if self.has_token_ids { 12 * tokens } else { 0 }
    }
}

pub(super) struct Envelope {
    pub model: Arc<Model>,
    pub delivery: Delivery,
    /// For the answer, or its first chunk.
    pub prompt_token_ids: Option<Vec<u32>>,
    id: String,
    object: &'static str,
    created: u64,
}

#[derive(Serialize)]
struct Answer<'a, C> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: C,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

/// A list whose items are made as they are written.
pub(super) struct OneByOne<I>(RefCell<I>);

impl<I> OneByOne<I> {
    pub fn new(items: I) -> Self {
        Self(RefCell::new(items))
    }
}

impl<I: Iterator<Item: Serialize>> Serialize for OneByOne<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&mut *self.0.borrow_mut())
    }
}

/// An object with one more member, or none, that need not become a [`Value`] to be written.
#[derive(Serialize)]
pub(super) struct With<A, B> {
    #[serde(flatten)]
    pub object: A,
    #[serde(flatten)]
    pub member: BTreeMap<&'static str, B>,
}

pub(super) fn with<A, B>(object: A, key: &'static str, value: impl IntoIterator<Item = B>) -> With<A, B> {
    With { object, member: value.into_iter().map(|value| (key, value)).collect() }
}

impl Envelope {
    pub fn new(model: &Arc<Model>, id_prefix: &str, object: &'static str, delivery: Delivery) -> Self {
        let (id, created) = (crate::new_id(id_prefix), crate::unix_seconds());
        Self { model: model.clone(), delivery, prompt_token_ids: None, id, object, created }
    }

    /// Each choice becomes text before the next is built.
    pub fn whole(&self, choices: impl Iterator<Item = impl Serialize>, usage: Usage) -> Vec<u8> {
        to_json(&self.wrap(OneByOne::new(choices), Some(usage_json(usage))))
    }

    pub fn chunk(&self, choice: impl Serialize, so_far: Usage, events: &mut Events) {
        let usage = self.delivery.has_usage_throughout.then(|| usage_json(so_far));
        events.data(&self.wrap([choice], usage.or(self.delivery.include_usage.then_some(Value::Null))));
    }

    pub fn close(&self, usage: Usage, events: &mut Events) {
        if self.delivery.include_usage {
            events.data(&self.wrap([(); 0], Some(usage_json(usage))));
        }
        events.done();
    }

    fn wrap<C>(&self, choices: C, usage: Option<Value>) -> Answer<'_, C> {
        let (model, prompt_token_ids) = (&self.model.name, self.prompt_token_ids.as_deref());
        Answer { id: &self.id, object: self.object, created: self.created, model, choices, usage, prompt_token_ids }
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
