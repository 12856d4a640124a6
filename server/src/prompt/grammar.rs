//! Grammars for answers in JSON and for tool calls.

use serde_json::{Map, Value, json};
use warpline_engine::{GrammarSpec, Tokenizer};

use super::constraint::Part;
use super::tools::Tool;
use super::{Choice, Constraint, Convention, Dialect, MAX_VALUES, Tools};
use crate::error::Result;
use crate::field::Field;
use crate::json::{Allowance, too_many};
use crate::reply::{THINK, THINK_END};

/// A weak model that must call a tool would otherwise go on calling until the context is full.
const MAX_CALLS: usize = 16;
const TERMINALS: &str = "TEXT: /(?s:.+)/\nSPACE: /\\s+/";
/// An opening object, up to the value of a `name` that comes before any other object.
const BARE_HEAD: &str = r#"head[lazy]: /\s*\{[^{}]*"name"\s*:\s*"/"#;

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
                let schema = holder.get("schema").required(Field::object)?;
                let mut allowance = Allowance::new(MAX_VALUES);
                schema.values().for_each(|value| allowance.take(value));
                if allowance.is_spent() {
                    return Err(format.invalid(too_many(MAX_VALUES)));
                }
                Ok(Some(Self { schema: Some(schema.clone()), param }))
            }
        }
    }

    pub fn constraint(&self) -> Constraint {
        let spec = self.schema.clone().map_or(GrammarSpec::JsonObject, |schema| GrammarSpec::JsonSchema(schema.into()));
        Constraint { spec, param: self.param, parts: Vec::new() }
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
        let spec = GrammarSpec::Lark(format!("start: \" \"? %json {}", self.arguments(tool)));
        Constraint { spec, param: "tools", parts: vec![self.part(tool)] }
    }

    /// Calls, from the first one's name on.
    pub fn calls(&self) -> Constraint {
        self.with_calls("start: calls")
    }

    pub fn calls_or(&self, format: &AnswerFormat) -> Constraint {
        let answer = Value::Object(format.schema.clone().unwrap_or_else(any_object));
        let opening = self.literal(&self.convention.opening());
        let mut constraint = self.with_calls(&format!("start: answer | {opening} calls\nanswer: %json {answer}"));
        constraint.parts.insert(0, Part { schema: answer, param: format.param, function: None });
        constraint
    }

    /// Any reasoning, which the prompt may have opened, and any text, until the scanner would see a call begin.
    pub fn calls_or_text(&self, is_thinking: bool) -> Constraint {
        let Convention { marker, lead, allows_bare, .. } = self.convention;
        let bare =
            if *allows_bare { format!(" | head (text | bare rest)\n{}", self.bare_rules()) } else { String::new() };
        let rules = [
            format!("start: {}", if is_thinking { "thinking" } else { "opened thinking | reply" }),
            "thinking: TEXT? | closed reply".into(),
            format!("reply: text{bare}"),
            format!("text: TEXT? | marked {} calls", self.literal(lead)),
            self.up_to("opened", "SPACE", THINK),
            self.up_to("closed", "TEXT", THINK_END),
            self.up_to("marked", "TEXT", marker),
            TERMINALS.into(),
        ];
        self.with_calls(&rules.join("\n"))
    }

    /// A rule for any text of the terminal `before`, and the first `marker` after it.
    fn up_to(&self, rule: &str, before: &str, marker: &str) -> String {
        match self.special_id(marker) {
            Some(id) => format!("{rule}: {before}? <[{id}]>"),
            None => format!("{rule}[lazy]: {before}? {}", Value::from(marker)),
        }
    }

    /// A reply's opening object is a call once it names an offered function. Any other is an answer.
    fn bare_rules(&self) -> String {
        let Convention { after_name, gap, .. } = self.convention;
        let after_quote = self.literal(&format!("{}{gap}", &after_name[1..]));
        let (mut calls, mut names) = (Vec::new(), String::new());
        for (index, tool) in self.tools.offered().iter().enumerate() {
            calls.push(format!("name_{index} {after_quote} arguments_{index}"));
            names += &format!("\nname_{index}[lazy]: {}", Value::from(format!("{}\"", tool.name)));
        }
        format!("{BARE_HEAD}\nbare: {}{names}", calls.join(" | "))
    }

    /// A grammar of `rules`, which may use `calls`, or its pieces: `arguments_N` and the `rest` after a first call.
    fn with_calls(&self, rules: &str) -> Constraint {
        let Convention { after_name, gap, separator, closing, .. } = self.convention;
        let parts: Vec<_> = self.tools.offered().iter().map(|tool| self.part(tool)).collect();
        let (mut calls, mut arguments) = (Vec::new(), String::new());
        for (index, (tool, part)) in self.tools.offered().iter().zip(&parts).enumerate() {
            calls.push(format!("{} arguments_{index}", self.literal(&format!("{}{after_name}{gap}", tool.name))));
            arguments += &format!("\narguments_{index}: %json {}", part.schema);
        }
        let (next, closing, calls) = (self.literal(separator), self.literal(closing), calls.join(" | "));
        let more = if self.tools.parallel { format!("({next} call){{0,{}}}", MAX_CALLS - 1) } else { String::new() };
        let source = format!("{rules}\ncalls: call rest\nrest: {more} {closing}\ncall: {calls}{arguments}");
        Constraint { spec: GrammarSpec::Lark(source), param: "tools", parts }
    }

    fn part(&self, tool: &Tool) -> Part {
        Part { schema: self.arguments(tool), param: "tools", function: Some(tool.name.clone()) }
    }

    fn arguments(&self, tool: &Tool) -> Value {
        if self.tools.choice == Choice::Auto && !tool.strict {
            return any_object().into();
        }
        let mut schema =
            tool.parameters().cloned().unwrap_or_else(|| Map::from_iter([("properties".into(), json!({}))]));
        schema.insert("type".into(), "object".into());
        if lists_every_key(&schema) {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        schema.into()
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
