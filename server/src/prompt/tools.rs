//! The functions that a request offers, and whether the model must call them.

use serde_json::{Map, Value};

use super::Dialect;
use crate::error::Result;
use crate::field::Field;

const MAX_TOOLS: usize = 256;
const MAX_NAME_BYTES: usize = 128;

#[derive(Debug)]
pub(crate) struct Tools {
    list: Vec<Tool>,
    pub choice: Choice,
    pub parallel: bool,
}

#[derive(Debug)]
pub(crate) struct Tool {
    pub name: String,
    /// The arguments must fit its parameters even in a call that the model chose to make.
    pub strict: bool,
    /// As chat templates expect it.
    pub definition: Value,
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
    pub fn parse(request: &Field, dialect: Dialect) -> Result<Self> {
        request.refuse(&[("functions", "use `tools`"), ("function_call", "use `tool_choice`")])?;
        let tools = request.get("tools");
        let parallel = request.get("parallel_tool_calls").boolean()?.unwrap_or(true);
        let mut list = tools.list(MAX_TOOLS, |tool| Tool::parse(&function(tool, dialect)?))?.unwrap_or_default();
        if let Some(index) =
            (0..list.len()).find(|&index| list[..index].iter().any(|tool| tool.name == list[index].name))
        {
            return Err(tools.invalid(format!("has two functions named `{}`", list[index].name)));
        }

        let field = request.get("tool_choice");
        let name = |tool: &Field| {
            let name = function(tool, dialect)?.get("name").required(Field::string)?.to_owned();
            let is_known = list.iter().any(|tool| tool.name == name);
            if is_known { Ok(name) } else { Err(tool.invalid(format!("names `{name:.200}`, which is not in `tools`"))) }
        };
        let mode = if field.get("type").value().is_some_and(|kind| kind == "allowed_tools") {
            let holder = if dialect == Dialect::Chat { field.get("allowed_tools") } else { field };
            let allowed = holder.get("tools").required(|tools| tools.list(MAX_TOOLS, name))?;
            list.retain(|tool| allowed.contains(&tool.name));
            holder.get("mode").one_of(&["auto", "required"])?
        } else if field.value().is_some_and(Value::is_object) {
            return Ok(Self { choice: Choice::Named(name(&field)?), list, parallel });
        } else {
            field.one_of(&["none", "auto", "required"])?
        };
        let choice = match mode {
            Some("required") if list.is_empty() => {
                return Err(field.invalid("asks for a call, but `tools` offers no function"));
            }
            Some("required") => Choice::Required,
            Some("auto") | None if !list.is_empty() => Choice::Auto,
            _ => Choice::None,
        };
        Ok(Self { list, choice, parallel })
    }

    /// The functions that the model is shown.
    pub fn offered(&self) -> &[Tool] {
        if self.choice == Choice::None { &[] } else { &self.list }
    }
}

pub(crate) fn is_name_char(char: char) -> bool {
    char.is_ascii_alphanumeric() || "_-.:/".contains(char)
}

/// The object that has the function's name: chat nests it, and responses do not.
fn function<'v, 'p>(tool: &'p Field<'v, 'p>, dialect: Dialect) -> Result<Field<'v, 'p>> {
    tool.required(Field::object)?;
    tool.get("type").required(|kind| kind.one_of(&["function"]))?;
    let function = if dialect == Dialect::Chat { tool.get("function") } else { *tool };
    function.required(Field::object)?;
    Ok(function)
}

impl Tool {
    pub fn parameters(&self) -> Option<&Map<String, Value>> {
        self.definition["function"]["parameters"].as_object().filter(|schema| !schema.is_empty())
    }

    fn parse(function: &Field) -> Result<Self> {
        // A forced call's name is tokenized as a template's text is, so it must not be able to spell a control token.
        let is_plain = |name: &&str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_char);
        let expected = format!("1 to {MAX_NAME_BYTES} letters, digits or characters of _-.:/");
        let name = function.get("name").required(|name| name.read(expected, |name| name.as_str().filter(is_plain)))?;
        function.get("description").string()?;
        let parameters = function.get("parameters");
        parameters.get("type").one_of(&["object"]).and(parameters.object())?;

        let mut definition = function.required(Field::object)?.clone();
        definition.retain(|key, value| key != "type" && !value.is_null());
        Ok(Self {
            name: name.to_owned(),
            strict: function.get("strict").flag()?,
            definition: Value::from_iter([("type", "function".into()), ("function", Value::Object(definition))]),
        })
    }
}
