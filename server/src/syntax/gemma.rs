//! Gemma 4: `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>}<tool_call|>`, after any `<|channel>thought…<channel|>`.

use super::read::{Head, Headed};
use super::{Arguments, Convention, Thinking, Unmarked};

const OPEN: &str = "<|tool_call>";
const CLOSE: &str = "<tool_call|>";
const QUOTE: &str = "<|\"|>";
/// The model ends its turn with the start of the first result.
const RESPONSE: &str = "<|tool_response>";

const HEAD: Head = Head { prefix: "call:", marks: &[], quote: &[QUOTE] };

pub(super) const GEMMA: Convention = Convention {
    names: &["gemma4"],
    is_in: |source| source.contains(OPEN),
    marker: OPEN,
    lead: HEAD.prefix,
    after_name: "",
    gap: "",
    separator: "<tool_call|><|tool_call>call:",
    closing: CLOSE,
    arguments: Arguments::Quoted(QUOTE),
    openers: &[OPEN],
    after_call: &["", CLOSE, RESPONSE],
    unmarked: Unmarked::Never,
    tokens: &[OPEN, CLOSE, QUOTE],
    is_exact: true,
    reader: |_| Box::new(Headed::new(&HEAD)),
    has_short_ids: false,
    headers: None,
};

pub(super) const THOUGHT: Thinking = Thinking {
    names: &["gemma4"],
    opening: "<|channel>",
    label: "thought",
    closing: "<channel|>",
    skipped: "<channel|>",
    efforts: None,
};
