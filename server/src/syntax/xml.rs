//! Qwen3-Coder, and Qwen from 3.5 on: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`,
//! with each tag and each value on a line of its own.

use super::hermes::{CLOSE, HERMES, OPEN};
use super::read::Tagged;
use super::{Arguments, Convention, Tags};

const FUNCTION: &str = "<function=";
const END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const VALUE_END: &str = "</parameter>";

const TAGS: Tags = Tags {
    function: FUNCTION,
    key: PARAMETER,
    key_end: ">",
    value: "",
    value_end: VALUE_END,
    end: END,
    outer_end: CLOSE,
    pad: "\n",
    all: &[FUNCTION, PARAMETER, ">", VALUE_END, END, CLOSE],
};

pub(super) const XML: Convention = Convention {
    names: &["qwen3_xml", "qwen3_coder"],
    is_in: |source| source.contains(FUNCTION) && source.contains(PARAMETER),
    lead: "\n<function=",
    after_name: ">\n",
    gap: "",
    separator: "</function>\n</tool_call>\n<tool_call>\n<function=",
    closing: "</function>\n</tool_call>",
    arguments: Arguments::Tagged(&TAGS),
    openers: &[OPEN, FUNCTION],
    after_call: &[CLOSE, END],
    reader: |opener| Box::new(Tagged::new(&TAGS, opener == OPEN)),
    ..HERMES
};
