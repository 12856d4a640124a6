//! Fitting a conversation to what the model's chat template can express.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use warpline_engine::{Chat, Tokenizer};

use super::convention::MISTRAL;
use super::{Call, Convention, Message, Role, Tools};

const MISTRAL_ID_CHARS: usize = 9;

/// What a template does with tools and roles, found by trying it. What it cannot do is written out as plain turns.
pub(crate) struct Template {
    pub convention: &'static Convention,
    knows_developer: bool,
    knows_system: bool,
    shows_tools: bool,
    shows_calls: bool,
    shows_parallel_calls: bool,
}

impl Template {
    pub fn probe(tokenizer: &Tokenizer) -> Self {
        let source = tokenizer.template_source().unwrap_or_default();
        let shows = |messages: &[Message], tools: Option<Value>, words: &[&str]| {
            let chat = Chat {
                messages: messages.iter().cloned().map(to_json).collect(),
                tools: tools.map(|tool| vec![tool]),
                add_generation_prompt: true,
                ..Chat::default()
            };
            tokenizer.render_chat(&chat).is_ok_and(|text| words.iter().all(|word| text.contains(word)))
        };
        let user = || Message::new(Role::User, "?");
        let shows_calls = |names: &[&str]| {
            let call = |name: &&str| Call { id: "123456789".into(), name: name.to_string(), arguments: json!({}) };
            let asks = Message { calls: names.iter().map(call).collect(), ..Message::new(Role::Assistant, "") };
            let answer = Message { call_id: Some("123456789".into()), ..Message::new(Role::Tool, "probe_result") };
            shows(&[user(), asks, answer], None, &[names, &["probe_result"]].concat())
        };
        let function = json!({"name": "probe", "description": "?", "parameters": {"type": "object", "properties": {}}});
        Self {
            convention: Convention::of_template(source),
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            knows_system: shows(&[Message::new(Role::System, "probe"), user()], None, &["probe"]),
            shows_tools: shows(&[user()], Some(json!({"type": "function", "function": function})), &["probe"]),
            shows_calls: shows_calls(&["probe_first"]),
            shows_parallel_calls: shows_calls(&["probe_first", "probe_second"]),
        }
    }

    pub fn chat(&self, mut messages: Vec<Message>, tools: &Tools) -> Chat {
        for message in &mut messages {
            if message.role == Role::Developer && !self.knows_developer {
                message.role = Role::System;
            }
            if self.convention.marker == MISTRAL.marker {
                message.calls.iter_mut().map(|call| &mut call.id).chain(&mut message.call_id).for_each(fit_mistral_id);
            }
        }
        if !self.shows_calls {
            messages = self.calls_as_text(messages, !tools.offered().is_empty());
        } else if !self.shows_parallel_calls {
            messages = one_call_a_turn(messages);
        }
        let definitions: Vec<_> = tools.offered().iter().map(|tool| tool.definition.clone()).collect();
        if !definitions.is_empty() && !self.shows_tools {
            self.describe_tools(&definitions, &mut messages);
        }
        let tools = Some(definitions).filter(|definitions| self.shows_tools && !definitions.is_empty());
        Chat { messages: messages.into_iter().map(to_json).collect(), tools, ..Chat::default() }
    }

    fn write_call(&self, name: &str, arguments: &dyn std::fmt::Display) -> String {
        let Convention { marker, lead, after_name, gap, closing, .. } = self.convention;
        format!("{marker}{lead}{name}{after_name}{gap}{arguments}{closing}")
    }

    fn describe_tools(&self, definitions: &[Value], messages: &mut Vec<Message>) {
        let list: String = definitions.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        let example = self.write_call("NAME", &"{...}");
        let description = format!("You can call these functions:\n{list}\nTo call one, write:\n{example}");
        match messages.first_mut() {
            Some(first) if first.role == Role::System => first.content += &format!("\n\n{description}"),
            Some(first) if !self.knows_system => first.content.insert_str(0, &format!("{description}\n\n")),
            _ => messages.insert(0, Message::new(Role::System, description)),
        }
    }

    /// Calls become the assistant's text. Results become one user turn, so that the roles still alternate.
    fn calls_as_text(&self, messages: Vec<Message>, may_call: bool) -> Vec<Message> {
        let mut turns: Vec<Message> = Vec::new();
        let (mut follows_result, mut names) = (false, HashMap::new());
        for mut message in messages {
            for call in std::mem::take(&mut message.calls) {
                let gap = if message.content.is_empty() { "" } else { "\n" };
                // A model imitates its earlier turns, so they look like calls only if it may make another.
                let text = if may_call {
                    self.write_call(&call.name, &call.arguments)
                } else {
                    format!("I called {} with {}.", call.name, call.arguments)
                };
                message.content.extend([gap, &text]);
                names.insert(call.id, call.name);
            }
            let is_result = message.role == Role::Tool;
            if is_result {
                let name = message.call_id.and_then(|id| names.get(&id)).map_or("the function", String::as_str);
                message = Message::new(Role::User, format!("The result of {name}: {}", message.content));
            }
            match turns.last_mut() {
                Some(last) if follows_result && message.role == Role::User => {
                    last.content += &format!("\n{}", message.content);
                }
                _ => turns.push(message),
            }
            follows_result = is_result;
        }
        turns
    }
}

/// Llama 3's template refuses a turn with two calls, so each call gets its own, followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let results = std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool));
        let mut results: Vec<_> = results.map(Some).collect();
        let mut places: HashMap<_, VecDeque<_>> = HashMap::new();
        for (place, result) in results.iter().flatten().enumerate() {
            places.entry(result.call_id.clone()).or_default().push_back(place);
        }
        for call in std::mem::take(&mut message.calls) {
            // The first result that has the call's id, or none.
            let ids = [Some(call.id.clone()), None].into_iter();
            let first = ids.filter_map(|id| Some((*places.get(&id)?.front()?, id))).min();
            turns.push(Message { role: Role::Assistant, calls: vec![call], ..std::mem::take(&mut message) });
            turns.extend(first.and_then(|(_, id)| results[places.get_mut(&id)?.pop_front()?].take()));
        }
        turns.extend(results.into_iter().flatten());
    }
    turns
}

/// Mistral's templates refuse an id that is not nine letters and digits.
fn fit_mistral_id(id: &mut String) {
    if id.len() != MISTRAL_ID_CHARS || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        *id = Sha256::digest(&id).iter().take(MISTRAL_ID_CHARS).map(|byte| char::from(b'a' + byte % 26)).collect();
    }
}

fn to_json(Message { role, content, name, reasoning, calls, call_id }: Message) -> Value {
    let mut json = json!({"role": role.name()});
    let texts =
        [("content", Some(content)), ("name", name), ("reasoning_content", reasoning), ("tool_call_id", call_id)];
    for (key, text) in texts {
        if let Some(text) = text {
            json[key] = text.into();
        }
    }
    if !calls.is_empty() {
        let call = |Call { id, name, arguments }| {
            let mut call = json!({"id": id, "type": "function", "function": {"name": name}});
            call["function"]["arguments"] = arguments;
            call
        };
        json["tool_calls"] = calls.into_iter().map(call).collect();
    }
    json
}
