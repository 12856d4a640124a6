//! How each family of models writes a tool call.

/// How every convention starts the object of a call.
pub(crate) const NAME_OPENING: &str = r#"{"name": ""#;

/// Calls are written as `marker lead CALL (separator CALL)* closing`, where a call is
/// `{"name": "NAME", "arguments_key": ARGUMENTS}`.
#[derive(Debug, PartialEq)]
pub(crate) struct Convention {
    pub marker: &'static str,
    pub lead: &'static str,
    pub arguments_key: &'static str,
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
    lead: "\n",
    arguments_key: "arguments",
    separator: "\n</tool_call>\n<tool_call>\n",
    closing: "\n</tool_call>",
    after_call: "</tool_call>",
    allows_bare: false,
};

pub(crate) const LLAMA3: Convention = Convention {
    marker: "<|python_tag|>",
    lead: "",
    arguments_key: "parameters",
    separator: "; ",
    closing: "",
    after_call: ";",
    allows_bare: true,
};

pub(crate) const MISTRAL: Convention = Convention {
    marker: "[TOOL_CALLS]",
    lead: " [",
    arguments_key: "arguments",
    separator: ", ",
    closing: "]",
    after_call: "",
    allows_bare: false,
};

impl Convention {
    /// The convention that a chat template writes.
    pub fn of_template(source: &str) -> &'static Self {
        if source.contains(MISTRAL.marker) {
            &MISTRAL
        } else if source.contains("ipython") && !source.contains(HERMES.marker) {
            &LLAMA3
        } else {
            &HERMES
        }
    }

    pub fn is_marker(&self, text: &str) -> bool {
        text == self.marker || text == self.after_call
    }

    /// The text before the first call's name.
    pub fn opening(&self) -> String {
        format!("{}{}{NAME_OPENING}", self.marker, self.lead)
    }

    /// The text between a call's name and its arguments, up to the colon.
    pub fn after_name(&self) -> String {
        format!(r#"", "{}":"#, self.arguments_key)
    }
}
