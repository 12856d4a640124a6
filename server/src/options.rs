//! How a server treats its model's prompts and replies.

use serde_json::{Map, Value};

use crate::syntax::Syntax;

/// For [`Server::serve_with`](crate::Server::serve_with). The default changes nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// One of [`call_parsers`](Self::call_parsers), in place of the syntax that the chat template shows.
    pub call_parser: Option<String>,
    /// One of [`reasoning_parsers`](Self::reasoning_parsers), likewise.
    pub reasoning_parser: Option<String>,
    /// Sends a call that the model chose to make as it is written, and not only once it is whole.
    pub stream_tool_calls: bool,
    /// Fills what a request leaves out from the checkpoint's sampling defaults.
    pub use_generation_config: bool,
    /// Variables for the chat template, under a request's own.
    pub template_kwargs: Map<String, Value>,
    /// What else requests may call the model.
    pub other_names: Vec<String>,
    /// Requests that have no seed draw theirs from this one, in order of arrival.
    pub seed: Option<u64>,
}

impl ModelOptions {
    /// The names of the syntaxes for calls.
    pub fn call_parsers() -> Vec<&'static str> {
        Syntax::call_parsers()
    }

    /// The names of the syntaxes for reasoning.
    pub fn reasoning_parsers() -> Vec<&'static str> {
        Syntax::reasoning_parsers()
    }
}
