//! Hermes, and Qwen up to 3: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`.
//!
//! It is also what we teach a model whose template has no tools.

use super::read::Envelope;
use super::{Arguments, Convention, Thinking, Unmarked};

pub(super) const OPEN: &str = "<tool_call>";
pub(super) const CLOSE: &str = "</tool_call>";

pub(super) const HERMES: Convention = Convention {
    names: &["hermes"],
    is_in: |source| source.contains(OPEN),
    marker: OPEN,
    lead: "\n{\"name\": \"",
    after_name: r#"", "arguments":"#,
    gap: " ",
    separator: "}\n</tool_call>\n<tool_call>\n{\"name\": \"",
    closing: "}\n</tool_call>",
    arguments: Arguments::Json,
    openers: &[OPEN],
    after_call: &[CLOSE, "}"],
    unmarked: Unmarked::Alone,
    tokens: &[OPEN, CLOSE],
    is_exact: false,
    reader: |_| Box::new(Envelope::marked(&[CLOSE])),
    has_short_ids: false,
    headers: None,
};

pub(super) const THINK: Thinking = Thinking {
    names: &["qwen3", "deepseek_r1", "glm45", "glm47"],
    opening: "<think>",
    label: "",
    closing: "</think>",
    skipped: "\n</think>\n\n",
    efforts: None,
};
