//! Grammars for answers in JSON and for tool calls.

use serde_json::{Map, Value, json};
use warpline_engine::{GrammarSpec, Tokenizer};

use super::tools::Tool;
use super::{Choice, Constraint, Convention, Dialect, Tools};
use crate::error::Result;
use crate::field::Field;

/// A weak model that must call a tool would otherwise go on calling until the context is full.
const MAX_CALLS: usize = 16;
const ANY_TEXT: &str = r"TEXT: /(.|\n)*/";

/// The JSON that an answer must be.
#[derive(Debug)]
pub(crate) struct AnswerFormat {
    /// `None` is any object.
    schema: Option<Map<String, Value>>,
    param: &'static str,
}

impl AnswerFormat {
    /// `None` is free text.
    pub fn parse(format: &Field, dialect: Dialect) -> Result<Option<Self>> {
        if format.object()?.is_none() {
            return Ok(None);
        }
        let (param, holder) = match dialect {
            Dialect::Chat => ("response_format", format.get("json_schema")),
            Dialect::Responses => ("text.format", *format),
        };
        match format.get("type").required(|kind| kind.one_of(&["text", "json_object", "json_schema"]))? {
            "text" => Ok(None),
            "json_object" => Ok(Some(Self { schema: None, param })),
            _ => {
                holder.required(Field::object)?;
                holder.get("name").string().and(holder.get("strict").boolean())?;
                Ok(Some(Self { schema: Some(holder.get("schema").required(Field::object)?.clone()), param }))
            }
        }
    }

    pub fn constraint(&self) -> Constraint {
        let spec = self.schema.clone().map_or(GrammarSpec::JsonObject, |schema| GrammarSpec::JsonSchema(schema.into()));
        Constraint { spec, param: self.param }
    }
}

/// Writes Lark grammars for the calls of one request.
pub(super) struct Writer<'a> {
    pub tokenizer: &'a Tokenizer,
    pub convention: &'a Convention,
    pub tools: &'a Tools,
}

impl Writer<'_> {
    /// The arguments of a call whose name is in the prompt.
    pub fn arguments_of(&self, name: &str) -> Constraint {
        let tool = self.tools.offered().iter().find(|tool| tool.name == name).expect("the chosen tool is offered");
        lark("tools", format!("start: \" \"? {}", self.arguments(tool)))
    }

    /// Calls, from the first one's name on.
    pub fn calls(&self) -> Constraint {
        lark("tools", format!("start: calls\n{}", self.call_rules()))
    }

    pub fn calls_or(&self, format: &AnswerFormat) -> Constraint {
        let answer = json_rule(format.schema.clone().unwrap_or_else(any_object));
        let opening = self.literal(&self.convention.opening());
        lark(format.param, format!("start: answer | {opening} calls\nanswer: {answer}\n{}", self.call_rules()))
    }

    /// Any text, until it has a call's marker.
    pub fn calls_or_text(&self) -> Constraint {
        let Convention { marker, lead, allows_bare, .. } = self.convention;
        let (marker, opening) = (self.literal(marker), self.literal(lead));
        let start = if *allows_bare {
            format!("start: /\\s*[^{{<\\s](.|\\n)*/ | ({marker})? {opening} calls")
        } else if self.special_id(self.convention.marker).is_some() {
            format!("start: TEXT? ({marker} {opening} calls)?\n{ANY_TEXT}")
        } else {
            format!("start: TEXT? | marked {opening} calls\nmarked[lazy]: TEXT {marker}\n{ANY_TEXT}")
        };
        lark("tools", format!("{start}\n{}", self.call_rules()))
    }

    fn call_rules(&self) -> String {
        let Convention { after_name, gap, separator, closing, .. } = self.convention;
        let call = |tool: &Tool| self.literal(&format!("{}{after_name}{gap}", tool.name)) + " " + &self.arguments(tool);
        let calls: Vec<_> = self.tools.offered().iter().map(call).collect();
        let next = self.literal(separator);
        let more = if self.tools.parallel { format!("({next} call){{0,{}}}", MAX_CALLS - 1) } else { String::new() };
        format!("calls: call {more} {}\ncall: {}", self.literal(closing), calls.join(" | "))
    }

    fn arguments(&self, tool: &Tool) -> String {
        if self.tools.choice == Choice::Auto && !tool.strict {
            return json_rule(any_object());
        }
        let mut schema = tool.parameters.clone().unwrap_or_else(|| Map::from_iter([("properties".into(), json!({}))]));
        schema.insert("type".into(), "object".into());
        if lists_every_key(&schema) {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        json_rule(schema)
    }

    /// `text` as Lark, in which a marker that is a special token can only be named by its id.
    fn literal(&self, text: &str) -> String {
        for marker in self.convention.markers() {
            if let Some(id) = self.special_id(marker)
                && let Some((before, after)) = text.split_once(marker)
            {
                return format!("{} <[{id}]> {}", self.literal(before), self.literal(after));
            }
        }
        if text.is_empty() { String::new() } else { Value::from(text).to_string() }
    }

    fn special_id(&self, text: &str) -> Option<u32> {
        self.tokenizer.token_id(text).filter(|&id| self.tokenizer.is_special(id))
    }
}

/// Whether forbidding other keys only keeps the model from making up arguments.
fn lists_every_key(schema: &Map<String, Value>) -> bool {
    const SIMPLE: [&str; 8] =
        ["type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"];
    let Some(Value::Object(properties)) = schema.get("properties") else { return false };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    schema.keys().all(|key| SIMPLE.contains(&key.as_str())) && required.all(|key| properties.contains_key(key))
}

fn any_object() -> Map<String, Value> {
    Map::from_iter([("type".into(), "object".into())])
}

fn json_rule(schema: Map<String, Value>) -> String {
    format!("%json {}", Value::Object(schema))
}

fn lark(param: &'static str, source: String) -> Constraint {
    Constraint { spec: GrammarSpec::Lark(source), param }
}
