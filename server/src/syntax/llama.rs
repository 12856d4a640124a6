//! Llama 3: `{"name": …, "parameters": {…}}`, at the start of the reply or after `<|python_tag|>`.

use super::hermes::HERMES;
use super::read::Envelope;
use super::{Convention, Unmarked};

const TAG: &str = "<|python_tag|>";

pub(super) const LLAMA3: Convention = Convention {
    names: &["llama3_json"],
    is_in: |source| source.contains("ipython"),
    marker: TAG,
    lead: r#"{"name": ""#,
    after_name: r#"", "parameters":"#,
    separator: r#"}; {"name": ""#,
    closing: "}",
    openers: &[TAG],
    after_call: &[";"],
    unmarked: Unmarked::First,
    tokens: &[TAG],
    reader: |_| Box::new(Envelope::marked(&[])),
    ..HERMES
};
