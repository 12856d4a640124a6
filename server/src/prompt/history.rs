//! Rewriting the rows of turns that a template would refuse or leave out, so that all that was said reaches the model.
//!
//! What the template takes is left as it came. No rewrite looks at later turns than it must, so that the prompt of one
//! request stays the start of the next one's.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use serde_json::json;

use super::messages::join;
use super::{Message, Role};
use crate::syntax::Convention;

// What stands in for a turn that the template demands and nobody said.
const NO_RESULT: &str = "(no result)";
const NO_REPLY: &str = "(no reply)";
const GO_ON: &str = "(go on)";

/// The rows of turns that a template shows in full. [`fit`] rewrites the others.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Takes {
    pub developer: bool,
    pub system: bool,
    /// A system turn, where the last turn is not the user's.
    pub system_to_the_end: bool,
    pub two_systems: bool,
    pub late_system: bool,
    pub two_users: bool,
    pub two_assistants: bool,
    pub assistant_first: bool,
    pub no_user: bool,
    pub empty_assistant: bool,
    pub calls: bool,
    pub parallel_calls: bool,
    /// Text before a call, in that order.
    pub text_with_call: bool,
    /// The same once an answer has followed.
    pub text_with_old_call: bool,
    /// Both text and reasoning in a turn that calls.
    pub all_with_call: bool,
    /// Arguments that are not an object, as those of a call that was cut short.
    pub broken_arguments: bool,
    pub unanswered_call: bool,
    pub stray_result: bool,
    pub user_after_result: bool,
}

pub(super) fn has_calls(messages: &[Message]) -> bool {
    messages.iter().any(|message| message.role == Role::Tool || !message.calls.is_empty())
}

/// Calls that the template cannot show are written in the convention `as_text`, or else just told of.
pub(super) fn fit(messages: Vec<Message>, takes: &Takes, as_text: Option<&Convention>) -> Vec<Message> {
    let mut messages = fit_systems(messages, takes);
    if !takes.calls {
        messages = calls_as_text(messages, as_text);
    } else if has_calls(&messages) {
        messages = fit_calls(if takes.parallel_calls { messages } else { one_call_a_turn(messages) }, takes);
    }
    let mut messages = alternate(messages, takes);
    let first = messages.iter().take_while(|message| is_system(message)).count();
    let lacks_user = !takes.no_user && !messages.iter().any(|message| message.role == Role::User);
    if lacks_user || !takes.assistant_first && messages.get(first).is_some_and(|it| it.role == Role::Assistant) {
        messages.insert(first, Message::new(Role::User, ""));
    }
    let ends_with_user = messages.last().is_some_and(|last| last.role == Role::User);
    if first > 0 && messages[0].role == Role::System && !(takes.system && (takes.system_to_the_end || ends_with_user)) {
        let mut text = String::new();
        messages.drain(..first).for_each(|system| join(&mut text, "\n\n", &system.content));
        if messages.first().is_none_or(|first| first.role != Role::User) {
            messages.insert(0, Message::new(Role::User, ""));
        }
        join(&mut text, "\n\n", &messages[0].content);
        messages[0].content = text;
    }
    messages
}

fn is_system(message: &Message) -> bool {
    matches!(message.role, Role::System | Role::Developer)
}

/// Those at the start become one, and a later one becomes the user's, which keeps it in its place.
fn fit_systems(messages: Vec<Message>, takes: &Takes) -> Vec<Message> {
    let (mut turns, mut is_late) = (Vec::<Message>::new(), false);
    for mut message in messages {
        is_late |= !is_system(&message);
        if is_system(&message) && is_late && !takes.late_system {
            message.role = Role::User;
        } else if message.role == Role::Developer && !takes.developer {
            message.role = Role::System;
        }
        match turns.last_mut() {
            Some(last) if !is_late && !takes.two_systems => join(&mut last.content, "\n\n", &message.content),
            _ => turns.push(message),
        }
    }
    turns
}

fn result_as_text(result: &Message, names: &HashMap<String, String>) -> Message {
    let name = result.call_id.as_ref().and_then(|id| names.get(id)).map_or("the function", String::as_str);
    Message::new(Role::User, format!("The result of {name}: {}", result.content))
}

/// Calls become the assistant's text. Results become one user turn, so that the roles still alternate.
fn calls_as_text(messages: Vec<Message>, convention: Option<&Convention>) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::new();
    let (mut follows_result, mut names) = (false, HashMap::new());
    for mut message in messages {
        for call in take(&mut message.calls) {
            // A model imitates its earlier turns, so they look like calls only if it may make another.
            let text = match convention {
                Some(convention) => convention.write(&call.name, &call.arguments),
                None => format!("I called {} with {}.", call.name, call.arguments),
            };
            join(&mut message.content, "\n", &text);
            names.insert(call.id, call.name);
        }
        let is_result = message.role == Role::Tool;
        if is_result {
            message = result_as_text(&message, &names);
        }
        match turns.last_mut() {
            Some(last) if follows_result && message.role == Role::User => last.content.extend(["\n", &message.content]),
            _ => turns.push(message),
        }
        follows_result = is_result;
    }
    turns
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
        for call in take(&mut message.calls) {
            // The first result that has the call's id, or none.
            let ids = [Some(call.id.clone()), None].into_iter();
            let first = ids.filter_map(|id| Some((*places.get(&id)?.front()?, id))).min();
            turns.push(Message { role: Role::Assistant, calls: vec![call], ..take(&mut message) });
            turns.extend(first.and_then(|(_, id)| results[places.get_mut(&id)?.pop_front()?].take()));
        }
        turns.extend(results.into_iter().flatten());
    }
    turns
}

/// Mends what interrupted loops leave: calls that were cut short or never answered, and results of no call.
fn fit_calls(messages: Vec<Message>, takes: &Takes) -> Vec<Message> {
    let (mut turns, mut names) = (Vec::<Message>::new(), HashMap::new());
    let last_answer = messages.iter().rposition(|message| message.role == Role::Assistant && message.calls.is_empty());
    let mut messages = messages.into_iter().enumerate().peekable();
    while let Some((index, mut message)) = messages.next() {
        if message.calls.is_empty() {
            let is_stray = message.role == Role::Tool && !takes.stray_result;
            turns.push(if is_stray { result_as_text(&message, &names) } else { message });
            continue;
        }
        for call in &mut message.calls {
            names.insert(call.id.clone(), call.name.clone());
            if !call.arguments.is_object() && !takes.broken_arguments {
                call.arguments = json!({"invalid_json": call.arguments.take()});
            }
        }
        let shows_text = if Some(index) < last_answer { takes.text_with_old_call } else { takes.text_with_call };
        if !message.content.trim().is_empty() && !shows_text {
            let text = Message::new(Role::Assistant, take(&mut message.content));
            turns.push(Message { reasoning: message.reasoning.take(), ..text });
            turns.extend((!takes.two_assistants).then(|| Message::new(Role::User, GO_ON)));
        } else if let Some(reasoning) = message.reasoning.as_mut().filter(|_| !takes.all_with_call) {
            join(reasoning, "\n\n", &take(&mut message.content));
        }
        let is_unanswered = messages.peek().is_some_and(|(_, next)| next.role != Role::Tool) && !takes.unanswered_call;
        let ids: Vec<_> = message.calls.iter().filter(|_| is_unanswered).map(|call| call.id.clone()).collect();
        turns.push(message);
        turns.extend(ids.into_iter().map(|id| Message { call_id: Some(id), ..Message::new(Role::Tool, NO_RESULT) }));
        turns.extend(std::iter::from_fn(|| Some(messages.next_if(|(_, next)| next.role == Role::Tool)?.1)));
    }
    turns
}

/// For a template that demands that the user and the assistant take turns.
fn alternate(messages: Vec<Message>, takes: &Takes) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::new();
    let count = messages.len();
    for message in messages {
        let is_empty = message.content.is_empty() && message.calls.is_empty();
        if message.role == Role::Assistant && is_empty && !takes.empty_assistant && count > 1 {
            let reasoning = message.reasoning.filter(|text| !text.is_empty());
            if reasoning.is_some() {
                add(&mut turns, Message { reasoning, ..Message::new(Role::Assistant, NO_REPLY) }, takes);
            }
        } else {
            add(&mut turns, message, takes);
        }
    }
    turns
}

fn add(turns: &mut Vec<Message>, message: Message, takes: &Takes) {
    let Some(last) = turns.last_mut() else { return turns.push(message) };
    let loses_text = !message.calls.is_empty() && !takes.text_with_call;
    match (last.role, message.role) {
        (Role::User, Role::User) if !takes.two_users => return join(&mut last.content, "\n\n", &message.content),
        (Role::Assistant, Role::Assistant) if takes.two_assistants || !last.calls.is_empty() => {}
        (Role::Assistant, Role::Assistant) if loses_text => turns.push(Message::new(Role::User, GO_ON)),
        (Role::Assistant, Role::Assistant) => {
            join(&mut last.content, "\n\n", &message.content);
            message.reasoning.iter().for_each(|more| join(last.reasoning.get_or_insert_default(), "\n\n", more));
            last.calls = message.calls;
            return;
        }
        (Role::Tool, Role::User) if !takes.user_after_result => turns.push(Message::new(Role::Assistant, NO_REPLY)),
        _ => {}
    }
    turns.push(message);
}
