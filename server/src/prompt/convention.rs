//! How each family of models writes a tool call.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::tools::is_name_char;

/// How a call that is one JSON object starts.
const NAME_OPENING: &str = r#"{"name": ""#;
const ARGS: &str = "[ARGS]";
const CALL_ID: &str = "[CALL_ID]";

/// Calls are written as `marker lead CALL (separator CALL)* closing`, where a call is `NAME after_name gap ARGUMENTS`.
#[derive(Debug, PartialEq)]
pub(crate) struct Convention {
    pub marker: &'static str,
    pub lead: &'static str,
    pub after_name: &'static str,
    pub gap: &'static str,
    pub separator: &'static str,
    pub closing: &'static str,
    /// What the scanner drops after a call's JSON.
    pub after_call: &'static str,
    /// Whether a reply may start with a call and no marker.
    pub allows_bare: bool,
}

/// Qwen and Hermes, and what we teach a model whose template has no tools.
pub(crate) const HERMES: Convention = Convention {
    marker: "<tool_call>",
    lead: "\n{\"name\": \"",
    after_name: r#"", "arguments":"#,
    gap: " ",
    separator: "}\n</tool_call>\n<tool_call>\n{\"name\": \"",
    closing: "}\n</tool_call>",
    after_call: "</tool_call>",
    allows_bare: false,
};

pub(crate) const LLAMA3: Convention = Convention {
    marker: "<|python_tag|>",
    lead: NAME_OPENING,
    after_name: r#"", "parameters":"#,
    gap: " ",
    separator: r#"}; {"name": ""#,
    closing: "}",
    after_call: ";",
    allows_bare: true,
};

pub(crate) const MISTRAL: Convention = Convention {
    marker: "[TOOL_CALLS]",
    lead: r#" [{"name": ""#,
    separator: r#"}, {"name": ""#,
    closing: "}]",
    after_call: "",
    ..HERMES
};

/// Mistral's later form, in which the name stands before the JSON.
pub(crate) const MISTRAL_ARGS: Convention =
    Convention { lead: "", after_name: ARGS, gap: "", separator: MISTRAL.marker, closing: "", ..MISTRAL };

impl Convention {
    /// The convention that a chat template writes.
    pub fn of_template(source: &str) -> &'static Self {
        if source.contains(MISTRAL.marker) {
            if source.contains(ARGS) { &MISTRAL_ARGS } else { &MISTRAL }
        } else if source.contains("ipython") && !source.contains(HERMES.marker) {
            &LLAMA3
        } else {
            &HERMES
        }
    }

    /// The texts in its calls that a tokenizer may have special tokens for.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let others = if self.has_name_outside() { [ARGS, CALL_ID] } else { [self.after_call, ""] };
        [self.marker].into_iter().chain(others).filter(|marker| !marker.is_empty())
    }

    /// The text before the first call's name.
    pub fn opening(&self) -> String {
        format!("{}{}", self.marker, self.lead)
    }

    /// The text that every name comes right after.
    pub fn before_name(&self) -> &'static str {
        if self.has_name_outside() { self.marker } else { NAME_OPENING }
    }

    /// Where the JSON starts, or will start, in the text after a marker.
    pub fn json_start(&self, text: &str) -> usize {
        let is_head = |char| self.has_name_outside() && (is_name_char(char) || matches!(char, '[' | ']'));
        text.len() - text.trim_start().trim_start_matches(is_head).trim_start().len()
    }

    /// The names and arguments of the calls in the text after a marker, if all are well formed.
    pub fn read(&self, text: &str) -> Option<Vec<(String, String)>> {
        let (head, json) = text.split_at(self.json_start(text));
        if self.has_name_outside() {
            // The id that a model makes up need not be unique, so the call gets one of ours.
            let name = head.trim().strip_suffix(ARGS)?.split(CALL_ID).next()?;
            return Some(vec![(name.to_owned(), arguments(json)?)]);
        }
        #[derive(Deserialize)]
        struct Call<'a> {
            name: String,
            #[serde(borrow, alias = "parameters")]
            arguments: Option<&'a RawValue>,
        }
        let calls: Vec<&RawValue> =
            serde_json::from_str(json).or_else(|_| serde_json::from_str(json).map(|one| vec![one])).ok()?;
        let read = |call: &RawValue| {
            let call: Call = serde_json::from_str(call.get()).ok().filter(|_| call.get().starts_with('{'))?;
            Some((call.name, arguments(call.arguments.map_or("{}", RawValue::get))?))
        };
        calls.into_iter().map(read).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
    }

    fn has_name_outside(&self) -> bool {
        self.after_name == ARGS
    }
}

/// The text of an object, which some models write inside a string.
fn arguments(json: &str) -> Option<String> {
    let text = serde_json::from_str::<String>(json).unwrap_or_else(|_| json.to_owned());
    serde_json::from_str::<&RawValue>(&text).ok()?.get().starts_with('{').then_some(text)
}
