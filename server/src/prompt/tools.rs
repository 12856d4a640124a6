//! The functions that a request offers, and whether the model must call them.

use serde_json::{Map, Value, json};

use crate::error::Result;
use crate::field::Field;
use crate::syntax::is_name_char;

pub(crate) const MAX_TOOLS: usize = 256;
const MAX_NAME_BYTES: usize = 128;
/// The members of a function that speak to the API, and not to the model.
const NOT_SHOWN: [&str; 5] = ["type", "cache_control", "eager_input_streaming", "defer_loading", "allowed_callers"];

#[derive(Debug)]
pub(crate) struct Tools {
    list: Vec<Tool>,
    pub choice: Choice,
    pub parallel: bool,
}

#[derive(Debug)]
pub(crate) struct Tool {
    /// As the model sees it.
    pub name: String,
    pub strictness: Strictness,
    /// As chat templates expect it.
    pub definition: Value,
    /// The namespace that the client calls it under, and its name there.
    pub origin: Option<(String, String)>,
    /// Whether the client takes its one argument as free text.
    pub is_custom: bool,
    /// A schema that holds in place of the parameters that the model is shown.
    pub enforced: Option<Value>,
}

/// Whether the arguments must fit the parameters even in a call that the model chose to make.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Strictness {
    Loose,
    IfPossible,
    Strict,
}

/// Without tools it is `None`.
#[derive(Debug, PartialEq)]
pub(crate) enum Choice {
    None,
    Auto,
    Required,
    Named(String),
}

impl Tools {
    /// The tools of `request`, which the model may call or not.
    pub fn new(request: &Field, list: Vec<Tool>) -> Result<Self> {
        request.refuse(&[("functions", "use `tools`"), ("function_call", "use `tool_choice`")])?;
        let tools = request.get("tools");
        if list.len() > MAX_TOOLS {
            return Err(tools.invalid(format!("has {} functions; the limit is {MAX_TOOLS}", list.len())));
        }
        if let Some(index) = (0..list.len()).find(|&at| list[..at].iter().any(|tool| tool.name == list[at].name)) {
            return Err(tools.invalid(format!("has two functions named `{}`", list[index].name)));
        }
        let choice = if list.is_empty() { Choice::None } else { Choice::Auto };
        Ok(Self { list, choice, parallel: request.get("parallel_tool_calls").boolean()?.unwrap_or(true) })
    }

    /// Applies OpenAI's `tool_choice`, which `nests` its parts in chat and not in responses. It may allow a tool that
    /// `is_left_out`.
    pub fn choose(mut self, request: &Field, nests: bool, is_left_out: fn(&Field) -> bool) -> Result<Self> {
        let field = request.get("tool_choice");
        let name = |tool: &Field| {
            let function = Tool::function(tool, nests)?;
            self.known_name(tool, function.get("namespace").string()?, function.get("name").required(Field::string)?)
        };
        let mode = if field.get("type").value().is_some_and(|kind| kind == "allowed_tools") {
            let holder = if nests { field.get("allowed_tools") } else { field };
            let read = |tool: &Field| (!is_left_out(tool)).then(|| name(tool)).transpose();
            let allowed = holder.get("tools").required(|tools| tools.list(MAX_TOOLS, read))?;
            self.list.retain(|tool| allowed.iter().flatten().any(|name| *name == tool.name));
            holder.get("mode").one_of(&["auto", "required"])?
        } else if field.value().is_some_and(Value::is_object) {
            return Ok(Self { choice: Choice::Named(name(&field)?), ..self });
        } else {
            field.one_of(&["none", "auto", "required"])?
        };
        self.in_mode(&field, mode.unwrap_or("auto"))
    }

    /// Under `none`, `auto` or `required`, which `field` asks for.
    pub fn in_mode(self, field: &Field, mode: &str) -> Result<Self> {
        let choice = match mode {
            "required" if self.list.is_empty() => {
                return Err(field.invalid("asks for a call, but `tools` offers no function"));
            }
            "required" => Choice::Required,
            "auto" if !self.list.is_empty() => Choice::Auto,
            _ => Choice::None,
        };
        Ok(Self { choice, ..self })
    }

    /// The model's name for a function that `field` names, and that must be among the tools.
    pub fn known_name(&self, field: &Field, namespace: Option<&str>, name: &str) -> Result<String> {
        let shown = self.shown_name(namespace, name);
        let is_known = self.list.iter().any(|tool| tool.name == shown);
        if is_known { Ok(shown) } else { Err(field.invalid(format!("names `{name:.200}`, which is not in `tools`"))) }
    }

    /// The model's name for a function of the client's.
    pub fn shown_name(&self, namespace: Option<&str>, name: &str) -> String {
        let is_it = |tool: &&Tool| tool.origin.as_ref().is_some_and(|it| Some(&*it.0) == namespace && it.1 == name);
        self.list.iter().find(is_it).map_or(name, |tool| &tool.name).to_owned()
    }

    /// Whether the model must call.
    pub(super) fn is_forced(&self) -> bool {
        matches!(self.choice, Choice::Required | Choice::Named(_))
    }

    /// The functions that the model is shown.
    pub fn offered(&self) -> &[Tool] {
        if self.choice == Choice::None { &[] } else { &self.list }
    }

    /// Those of them that it may call.
    pub(super) fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.offered().iter().filter(|tool| !matches!(&self.choice, Choice::Named(name) if *name != tool.name))
    }
}

impl Tool {
    /// The object that has the function's name, which chat `nests` in the tool and responses do not.
    pub fn function<'v, 'p>(tool: &'p Field<'v, 'p>, nests: bool) -> Result<Field<'v, 'p>> {
        tool.required(Field::object)?;
        tool.get("type").required(|kind| kind.one_of(if nests { &["function"] } else { &["function", "custom"] }))?;
        let function = if nests { tool.get("function") } else { *tool };
        function.required(Field::object)?;
        Ok(function)
    }

    /// Reads a function whose schema is in `schema_key`, and which has the strictness `unless_said`.
    pub fn parse(function: &Field, schema_key: &'static str, unless_said: Strictness) -> Result<Self> {
        let name = Self::parse_name(&function.get("name"))?;
        function.get("description").string()?;
        let parameters = function.get(schema_key);
        parameters.get("type").one_of(&["object"]).and(parameters.object())?;

        let members = function.required(Field::object)?.iter();
        let members = members.filter(|(key, value)| !NOT_SHOWN.contains(&&key[..]) && !value.is_null());
        let definition: Value =
            members.map(|(key, value)| (if key == schema_key { "parameters" } else { key }, value.clone())).collect();
        let strictness = match function.get("strict").boolean()? {
            Some(true) => Strictness::Strict,
            Some(false) => Strictness::Loose,
            None => unless_said,
        };
        Ok(Self::new(name, definition, strictness))
    }

    pub fn new(name: &str, function: Value, strictness: Strictness) -> Self {
        let definition = Value::from_iter([("type", "function".into()), ("function", function)]);
        Self { name: name.to_owned(), strictness, definition, origin: None, is_custom: false, enforced: None }
    }

    /// A forced call's name is tokenized as a template's text is, so it must not be able to spell a control token.
    pub fn parse_name<'v>(name: &Field<'v, '_>) -> Result<&'v str> {
        let is_plain = |name: &&str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_char);
        let expected = format!("1 to {MAX_NAME_BYTES} letters, digits or characters of _-.:/");
        name.required(|name| name.read(expected, |name| name.as_str().filter(is_plain)))
    }

    /// What its arguments are held to, if anything.
    pub(super) fn schema(&self, is_forced: bool) -> Option<Value> {
        let parameters = self.enforced.as_ref().unwrap_or(&self.definition["function"]["parameters"]);
        let parameters = parameters.as_object().filter(|schema| !schema.is_empty());
        let is_closed = is_forced || self.strictness == Strictness::Strict;
        if !is_closed && (self.strictness == Strictness::Loose || parameters.is_none()) {
            return None;
        }
        let mut schema = parameters.cloned().unwrap_or_else(|| Map::from_iter([("properties".into(), json!({}))]));
        schema.insert("type".into(), "object".into());
        if is_closed && lists_every_key(&schema) {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        Some(schema.into())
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
