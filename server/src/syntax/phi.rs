//! Phi-4-mini: `<|tool_call|>[{"name": …, "arguments": {…}}]<|/tool_call|>`, or `functools[…]`.

use super::Convention;
use super::hermes::HERMES;
use super::read::Envelope;

const OPEN: &str = "<|tool_call|>";
const CLOSE: &str = "<|/tool_call|>";
const FUNCTOOLS: &str = "functools[";

pub(super) const PHI: Convention = Convention {
    names: &["phi4_mini_json"],
    is_in: |source| source.contains("<|/tool|>") || source.contains(CLOSE) || source.contains(FUNCTOOLS),
    marker: OPEN,
    lead: r#"[{"name": ""#,
    separator: r#"}, {"name": ""#,
    closing: "}]<|/tool_call|>",
    openers: &[OPEN, FUNCTOOLS],
    after_call: &[CLOSE],
    tokens: &[OPEN, CLOSE],
    reader: |opener| Box::new(if opener == OPEN { Envelope::marked(&[CLOSE]) } else { Envelope::in_list() }),
    ..HERMES
};
