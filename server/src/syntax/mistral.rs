//! Mistral: `[TOOL_CALLS] [{"name": …, "arguments": {…}}]`, and later `[TOOL_CALLS]name[ARGS]{…}`.

use super::hermes::HERMES;
use super::read::{Envelope, Head, Headed};
use super::{Convention, Thinking, Unmarked};

const CALLS: &str = "[TOOL_CALLS]";
const ARGS: &str = "[ARGS]";
const CALL_ID: &str = "[CALL_ID]";

pub(super) const MISTRAL: Convention = Convention {
    names: &["mistral"],
    is_in: |source| source.contains(CALLS),
    marker: CALLS,
    lead: r#" [{"name": ""#,
    separator: r#"}, {"name": ""#,
    closing: "}]",
    openers: &[CALLS],
    after_call: &[],
    unmarked: Unmarked::Never,
    tokens: &[CALLS],
    reader: |_| Box::new(Envelope::marked(&[])),
    has_short_ids: true,
    ..HERMES
};

/// The id that a model makes up need not be unique, so the call gets one of ours.
const HEAD: Head = Head { prefix: "", marks: &[ARGS, CALL_ID], quote: &[] };

pub(super) const MISTRAL_ARGS: Convention = Convention {
    is_in: |source| source.contains(CALLS) && source.contains(ARGS),
    lead: "",
    after_name: ARGS,
    gap: "",
    separator: CALLS,
    closing: "",
    tokens: &[CALLS, ARGS, CALL_ID],
    reader: |_| Box::new(Headed::new(&HEAD)),
    ..MISTRAL
};

pub(super) const THINK: Thinking = Thinking {
    names: &["mistral"],
    opening: "[THINK]",
    label: "",
    closing: "[/THINK]",
    skipped: "[/THINK]",
    efforts: None,
};
