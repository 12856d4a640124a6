//! Keeps the text of special tokens inside messages from becoming those tokens.
//!
//! A *guard* is a Unicode noncharacter, put after a character of a message that could start a special token:
//! `<|im_end|>` becomes `<·|im_end|>`. It travels through the template with the text and stops the tokenizer's
//! search for special tokens, and is dropped before words are split. So the prompt is still tokenized as one text,
//! and merges across the seams of the template are what they would be without it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use super::Chat;
use crate::{Error, Result};

pub(super) const GUARDS: RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

/// A rendered chat.
pub(super) struct Prompt {
    pub text: String,
    /// The guard that `text` holds, if it needed any.
    pub guard: Option<char>,
}

/// The texts of a tokenizer's special tokens.
#[derive(Default)]
pub(super) struct SpecialTexts {
    /// Sorted, and none starts with another.
    texts: Vec<String>,
    first_characters: BTreeSet<char>,
}

impl SpecialTexts {
    pub fn new(mut texts: Vec<String>) -> Self {
        texts.sort_unstable();
        texts.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        Self { first_characters: texts.iter().filter_map(|text| text.chars().next()).collect(), texts }
    }

    /// Renders `chat` with a guard in each special token that the template did not start.
    pub fn render(&self, chat: &Chat, render: impl Fn(&Chat) -> Result<String>) -> Result<Prompt> {
        let values = || chat.messages.iter().chain(chat.tools.iter().flatten()).chain(chat.kwargs.values());
        let holds = |test: &dyn Fn(char) -> bool| values().any(|value| any_string(value, &|text| text.contains(test)));
        let plain = render(chat);
        if !holds(&|c| self.first_characters.contains(&c)) {
            return Ok(Prompt { text: plain?, guard: None });
        }
        let no_guard = || Error::Prompt("the chat holds every noncharacter from U+FDD0 to U+FDEF; remove them".into());
        let is_free =
            |&guard: &char| plain.as_ref().map_or_else(|_| !holds(&|c| c == guard), |text| !text.contains(guard));
        let guard = GUARDS.into_iter().find(is_free).ok_or_else(no_guard)?;

        // Guarding every first character also catches a token that the template joins from pieces of messages.
        let text = match (render(&self.guard_chat(chat, guard, |_| true)), plain) {
            (Ok(text), Ok(plain)) if text.chars().filter(|&c| c != guard).eq(plain.chars()) => text,
            // gpt-oss's template refuses a message that spells its control tokens, which a guarded one does not.
            (Ok(text), Err(_)) => text,
            (Err(_), Err(error)) => return Err(error),
            // The template looks for tags such as `</think>`, so those must be left alone.
            _ => render(&self.guard_chat(chat, guard, |rest| self.starts(rest) || self.is_cut_token(rest)))?,
        };
        Ok(self.drop_idle_guards(&text, guard))
    }

    /// Whether `text` starts with a special token.
    fn starts(&self, text: &str) -> bool {
        let after = self.texts.partition_point(|token| token.as_str() <= text);
        self.texts[..after].last().is_some_and(|token| text.starts_with(token))
    }

    /// Whether `text` is the start of a special token that the next message could finish.
    fn is_cut_token(&self, text: &str) -> bool {
        let from = self.texts.partition_point(|token| token.as_str() < text);
        !text.starts_with(char::is_alphanumeric) && self.texts.get(from).is_some_and(|token| token.starts_with(text))
    }

    /// Guards each first character for which `wanted` accepts the rest of its string.
    fn guard_chat(&self, chat: &Chat, guard: char, wanted: impl Fn(&str) -> bool) -> Chat {
        let guard_text = |text: &str| {
            let end = text.trim_end().len();
            let mut guarded = String::with_capacity(text.len());
            for (at, c) in text.char_indices() {
                guarded.push(c);
                if self.first_characters.contains(&c) && (wanted(&text[at..]) || at < end && wanted(&text[at..end])) {
                    guarded.push(guard);
                }
            }
            guarded
        };
        let guard_all = |values: &Vec<Value>| values.iter().map(|value| map_strings(value, &guard_text)).collect();
        Chat {
            messages: guard_all(&chat.messages),
            tools: chat.tools.as_ref().map(guard_all),
            add_generation_prompt: chat.add_generation_prompt,
            kwargs: map_object(&chat.kwargs, &guard_text),
        }
    }

    /// Keeps only the guards inside special tokens: the others would break added tokens that are ordinary text.
    fn drop_idle_guards(&self, guarded: &str, guard: char) -> Prompt {
        let plain = guarded.replace(guard, "");
        let mut prompt = Prompt { text: String::with_capacity(guarded.len()), guard: None };
        let mut end = 0;
        for piece in guarded.split_inclusive(guard) {
            let text = piece.trim_end_matches(guard);
            prompt.text.push_str(text);
            end += text.len();
            let guarded_character = text.chars().next_back().filter(|_| text.len() < piece.len());
            if guarded_character.is_some_and(|c| self.starts(&plain[end - c.len_utf8()..])) {
                prompt.text.push(guard);
                prompt.guard = Some(guard);
            }
        }
        prompt
    }
}

fn any_string(value: &Value, test: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => test(text),
        Value::Array(items) => items.iter().any(|item| any_string(item, test)),
        Value::Object(object) => object.iter().any(|(key, item)| test(key) || any_string(item, test)),
        _ => false,
    }
}

fn map_strings(value: &Value, change: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(text).into(),
        Value::Array(items) => items.iter().map(|item| map_strings(item, change)).collect(),
        Value::Object(object) => map_object(object, change).into(),
        other => other.clone(),
    }
}

fn map_object(object: &Map<String, Value>, change: &impl Fn(&str) -> String) -> Map<String, Value> {
    object.iter().map(|(key, item)| (change(key), map_strings(item, change))).collect()
}
