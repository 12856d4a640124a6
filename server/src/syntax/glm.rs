//! GLM from 4.5 on: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`, with or without
//! line breaks between the tags.

use super::hermes::{CLOSE, HERMES, OPEN};
use super::read::Tagged;
use super::{Arguments, Convention, Tags};

const KEY: &str = "<arg_key>";
const KEY_END: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const VALUE_END: &str = "</arg_value>";

const TAGS: Tags = Tags {
    function: "",
    key: KEY,
    key_end: KEY_END,
    value: VALUE,
    value_end: VALUE_END,
    end: CLOSE,
    outer_end: CLOSE,
    pad: "",
    all: &[KEY, KEY_END, VALUE, VALUE_END, CLOSE],
};

pub(super) const GLM: Convention = Convention {
    names: &["glm45", "glm47"],
    is_in: |source| source.contains(KEY),
    lead: "",
    after_name: "",
    gap: "",
    separator: "</tool_call><tool_call>",
    closing: CLOSE,
    arguments: Arguments::Tagged(&TAGS),
    after_call: &[CLOSE],
    tokens: &[OPEN, CLOSE, KEY, KEY_END, VALUE, VALUE_END],
    reader: |_| Box::new(Tagged::new(&TAGS, true)),
    ..HERMES
};
