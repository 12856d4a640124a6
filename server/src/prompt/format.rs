//! What an answer must look like, in all the spellings that servers have for it.

use serde_json::{Value, json};
use warpline_engine::GrammarSpec;

use super::MAX_VALUES;
use crate::error::Result;
use crate::field::Field;
use crate::json::{Allowance, too_many};
use crate::syntax::grammar::{regex_source, unanchored};

/// Of a regular expression, a grammar, or all choices together.
const MAX_SOURCE_BYTES: usize = 64 << 10;
const MAX_CHOICES: usize = 4096;

type Reader = fn(&Field) -> Result<Option<Shape>>;

/// The members of `structured_outputs`, each with the name that errors give it.
const STRUCTURED: [(&str, &str, Reader); 5] = [
    ("json", "structured_outputs.json", schema),
    ("json_object", "structured_outputs.json_object", |field| Ok(field.flag()?.then_some(Shape::Object))),
    ("regex", "structured_outputs.regex", regex),
    ("choice", "structured_outputs.choice", choice),
    ("grammar", "structured_outputs.grammar", grammar),
];
const TOP_LEVEL: [(&str, Reader); 8] = [
    ("response_format", |field| typed(field, true)),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", grammar),
    ("json_schema", schema),
    ("regex", regex),
    ("grammar", grammar),
];
const USE_LARK: &str = "give a grammar in Lark's form in `structured_outputs.grammar`";

#[derive(Debug)]
enum Shape {
    Object,
    Schema(Value),
    Lark(String),
}

#[derive(Debug)]
pub(crate) struct AnswerFormat {
    shape: Shape,
    pub(super) param: &'static str,
}

impl AnswerFormat {
    /// The one constraint of a request, which may be the route's `own`. `None` is free text.
    pub fn parse(request: &Field, own: Option<Self>) -> Result<Option<Self>> {
        let structured = request.get("structured_outputs");
        let unsupported = ["ebnf", "structural_tag", "guided_whitespace_pattern", "grammar_lazy", "grammar_triggers"];
        request.refuse(&unsupported.map(|key| (key, USE_LARK)))?;
        let is_asked = |value: &Value| !value.is_null() && *value != false;
        let is_known = |key: &String| STRUCTURED.iter().any(|(known, ..)| known == key);
        let mut members = structured.object()?.into_iter().flatten();
        if let Some((key, _)) = members.find(|(key, value)| !is_known(key) && is_asked(value)) {
            return Err(structured.invalid(format!("has `{key:.40}`; it takes `json`, `regex`, `choice` or `grammar`")));
        }
        let members = STRUCTURED.map(|(key, param, read)| (structured.get(key), param, read));
        let mut found = own;
        for (field, param, read) in
            TOP_LEVEL.map(|(key, read)| (request.get(key), key, read)).into_iter().chain(members)
        {
            let Some(shape) = read(&field)? else { continue };
            if let Some(other) = found.replace(Self { shape, param }) {
                return Err(field.invalid(format!("cannot go with `{}`: a reply follows one constraint", other.param)));
            }
        }
        Ok(found)
    }

    /// Reads an object with a `type`, and any `schema` beside that.
    pub fn typed(field: &Field, param: &'static str) -> Result<Option<Self>> {
        Ok(typed(field, false)?.map(|shape| Self { shape, param }))
    }

    pub(super) fn spec(&self) -> GrammarSpec {
        match &self.shape {
            Shape::Object => GrammarSpec::JsonObject,
            Shape::Schema(schema) => GrammarSpec::JsonSchema(schema.clone()),
            Shape::Lark(source) => GrammarSpec::Lark(source.clone()),
        }
    }

    /// As a part of a larger grammar.
    pub(super) fn lark(&self) -> String {
        match &self.shape {
            Shape::Object => format!("%json {}", json!({"type": "object"})),
            Shape::Schema(schema) => format!("%json {schema}"),
            Shape::Lark(source) => format!("%lark {{\n{source}\n}}"),
        }
    }
}

/// Chat `nests` the schema in `json_schema`, though llama.cpp takes it beside the type too.
fn typed(format: &Field, nests: bool) -> Result<Option<Shape>> {
    if format.object()?.is_none() {
        return Ok(None);
    }
    let (beside, nested) = (format.get("schema"), format.get("json_schema"));
    match format.get("type").required(|kind| kind.one_of(&["text", "json_object", "json_schema"]))? {
        "text" if beside.value().is_some() => Err(beside.invalid("needs the type `json_schema`")),
        "text" => Ok(None),
        "json_object" => Ok(schema(&beside)?.or(Some(Shape::Object))),
        _ => {
            let holder = if nests && (nested.value().is_some() || beside.value().is_none()) { nested } else { *format };
            holder.required(Field::object)?;
            holder.get("name").string().and(holder.get("strict").boolean())?;
            holder.get("schema").required(Field::object)?;
            schema(&holder.get("schema"))
        }
    }
}

/// An object, or the text of one.
fn schema(field: &Field) -> Result<Option<Shape>> {
    let mut allowance = Allowance::new(MAX_VALUES);
    let schema = match field.value() {
        None => return Ok(None),
        Some(Value::String(text)) if text.is_empty() => return Ok(None),
        Some(Value::String(text)) => allowance.parse(text.as_bytes()).ok(),
        Some(value) => {
            allowance.take(value);
            (!allowance.is_spent()).then(|| value.clone())
        }
    };
    match schema.filter(Value::is_object) {
        Some(schema) => Ok(Some(Shape::Schema(schema))),
        None if allowance.is_spent() => Err(field.invalid(too_many(MAX_VALUES))),
        None => Err(field.invalid("must be a JSON schema: an object, or the text of one")),
    }
}

fn check_size(field: &Field, bytes: usize) -> Result<()> {
    if bytes > MAX_SOURCE_BYTES {
        return Err(field.invalid(format!("has {bytes} bytes; the limit is {MAX_SOURCE_BYTES}")));
    }
    Ok(())
}

fn source<'v>(field: &Field<'v, '_>) -> Result<Option<&'v str>> {
    let text = field.string()?.unwrap_or_default();
    check_size(field, text.len()).map(|()| Some(text).filter(|text| !text.is_empty()))
}

fn regex(field: &Field) -> Result<Option<Shape>> {
    Ok(source(field)?.map(|pattern| Shape::Lark(format!("start: /(?:{})/", regex_source(unanchored(pattern))))))
}

fn choice(field: &Field) -> Result<Option<Shape>> {
    let choices = field.list(MAX_CHOICES, |choice| choice.required(Field::string))?.unwrap_or_default();
    check_size(field, choices.iter().map(|choice| choice.len()).sum())?;
    let literals: Vec<_> = choices.into_iter().map(|choice| Value::from(choice).to_string()).collect();
    Ok((!literals.is_empty()).then(|| Shape::Lark(format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")))))
}

fn grammar(field: &Field) -> Result<Option<Shape>> {
    let Some(text) = source(field)? else { return Ok(None) };
    let is_gbnf =
        |line: &str| line.trim_start_matches(|c: char| c.is_alphanumeric() || " \t_-".contains(c)).starts_with("::=");
    if text.lines().any(is_gbnf) {
        return Err(
            field.invalid("is GBNF, which is not supported; write it in Lark's form, from a rule named `start`")
        );
    }
    Ok(Some(Shape::Lark(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))))
}
