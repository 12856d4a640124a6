//! The turns of a conversation, whichever route they came by.

use serde_json::Value;

use crate::error::Result;
use crate::field::Field;
use crate::json::{Allowance, text_bytes};
use crate::media;

/// Of an earlier call. Templates repeat it with each of the call's results.
const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Role {
    const ALL: [Self; 5] = [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool];
    const NAMES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

    pub fn parse(field: &Field) -> Result<Self> {
        let name = field.required(|field| field.one_of(&Self::NAMES))?;
        Ok(Self::ALL.into_iter().find(|role| role.name() == name).expect("every name has a role"))
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Message {
    pub role: Role,
    pub content: String,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// The call that a tool's turn answers.
    pub call_id: Option<String>,
}

/// A call that the model made earlier.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub id: String,
    pub name: String,
    /// Parsed, as templates expect, if the text was a JSON object.
    pub arguments: Value,
}

impl Message {
    /// The most turns, and the most parts or calls in a turn.
    pub const MAX_COUNT: usize = 10_000;

    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// Adds a later piece of the same turn.
    pub fn absorb(&mut self, later: Self) {
        join(&mut self.content, "\n", &later.content);
        later.reasoning.iter().for_each(|more| join(self.reasoning.get_or_insert_default(), "\n", more));
        self.calls.extend(later.calls);
    }

    pub fn text_bytes(&self) -> usize {
        let optional = [&self.name, &self.reasoning, &self.call_id].into_iter().flatten();
        let calls = self.calls.iter().map(|call| call.id.len() + call.name.len() + text_bytes(&call.arguments));
        optional.chain([&self.content]).map(String::len).chain(calls).sum()
    }
}

impl Call {
    /// Reads the `name` of `function`, and its arguments in `key`.
    pub fn parse(id: &Field, function: &Field, key: &'static str, allowance: &mut Allowance) -> Result<Self> {
        function.required(Field::object)?;
        let read = |value: &Value| match value {
            Value::String(text) if text.trim().is_empty() => Some(Value::Object(Default::default())),
            Value::String(text) => {
                Some(allowance.parse(text.as_bytes()).ok().filter(Value::is_object).unwrap_or_else(|| value.clone()))
            }
            _ => value.is_object().then(|| value.clone()),
        };
        Self::new(id, function, function.get(key).required(|field| field.read("an object or its JSON", read))?)
    }

    /// Reads the `name` of `function`.
    pub fn new(id: &Field, function: &Field, arguments: Value) -> Result<Self> {
        let name = function.get("name");
        let text = name.required(Field::string)?;
        if text.len() > MAX_NAME_BYTES {
            return Err(name.invalid(format!("has {} bytes; the limit is {MAX_NAME_BYTES}", text.len())));
        }
        Ok(Self { id: id.string()?.unwrap_or_default().to_owned(), name: text.to_owned(), arguments })
    }
}

/// Adds `more` to `text`, with `gap` between them if both have something.
pub(super) fn join(text: &mut String, gap: &str, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { gap }, more]);
}

/// A string, or text parts joined by newlines.
pub(crate) fn text_content(content: &Field) -> Result<Option<String>> {
    read_content(content, None)
}

/// Where there are `thoughts`, Mistral's `thinking` parts go there.
pub(crate) fn read_content(content: &Field, mut thoughts: Option<&mut Vec<String>>) -> Result<Option<String>> {
    let read_part = |part: &Field| {
        part.required(Field::object)?;
        media::refuse(part)?;
        let key = match (part.get("type").required(Field::string)?, &mut thoughts) {
            ("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text", _) => "text",
            ("refusal", _) => "refusal",
            ("thinking", Some(thoughts)) => {
                thoughts.push(part.get("thinking").required(text_content)?);
                return Ok(None);
            }
            _ => return Err(part.get("type").invalid("must be a kind of text: warpline reads nothing else")),
        };
        Ok(Some(part.get(key).required(Field::string)?.to_owned()))
    };
    media::refuse(content)?;
    match content.value() {
        Some(Value::Array(_)) => {
            let parts = content.list(Message::MAX_COUNT, read_part)?.into_iter().flatten().flatten();
            Ok(Some(parts.collect::<Vec<_>>().join("\n")))
        }
        _ => content.read("a string or an array of text parts", |text| text.as_str().map(str::to_owned)),
    }
}
