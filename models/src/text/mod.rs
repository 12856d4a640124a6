//! Text and chats to token ids, and ids back to text.

mod contain;
mod gguf;
mod guard;
mod pieces;
mod python;
mod scored;
mod settings;
mod template;
mod tokenizer;
mod vocabulary;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use gguf::Vocabulary;
pub use pieces::Pieces;
pub use tokenizer::Tokenizer;

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
pub(crate) const CONFIG_FILE: &str = "tokenizer_config.json";
pub(crate) const TOKENS_FILE: &str = "special_tokens_map.json";
pub(crate) const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Where some multimodal checkpoints have their only template.
pub(crate) const PROCESSOR_TEMPLATE_FILE: &str = "chat_template.json";
pub(crate) const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

/// The most that a template may write: some four million tokens.
const MAX_TEXT_BYTES: usize = 16 << 20;

/// A conversation, as a chat template takes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Chat {
    /// Objects with a `role`, a `content`, and whatever else the template reads.
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// End with the opening of the assistant's turn.
    pub add_generation_prompt: bool,
    /// More variables for the template, such as `enable_thinking`.
    pub kwargs: Map<String, Value>,
}
