//! The kinds of tool that a response may be offered, as functions for the model.

use std::cell::Cell;

use serde_json::{Value, json};

use super::lark;
use crate::error::Result;
use crate::field::Field;
use crate::prompt::{MAX_TOOLS, Message, Strictness, Tool, Tools};
use crate::syntax::grammar::unanchored;

/// The one parameter of a `custom` tool.
pub(super) const INPUT: &str = "input";
/// What the `type` starts with, of a tool that only OpenAI can run or only its models know, and of such a tool's items.
const HOSTED: [&str; 13] = [
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "computer",
    "mcp",
    "tool_search",
    "local_shell",
    "shell",
    "apply_patch",
    "clock",
    "program",
    "video_read",
];

pub(super) fn is_hosted(object: &Field) -> bool {
    let kind = object.get("type").value().and_then(|kind| kind.as_str());
    kind.is_some_and(|kind| kind != "computer_screenshot" && HOSTED.iter().any(|start| kind.starts_with(start)))
}

/// Whether an item of `input` offers tools, as Codex's first does for some models.
pub(super) fn is_offer(item: &Field) -> bool {
    item.get("type").value().is_some_and(|kind| kind == "additional_tools")
}

pub(super) fn parse(request: &Field) -> Result<Tools> {
    // A grammar grows as it is read, so they are counted before that.
    let count = Cell::new(0);
    let callable = |tool: &Field| match count.replace(count.get() + 1) {
        MAX_TOOLS => Err(request.get("tools").invalid(format!("has over the limit of {MAX_TOOLS} functions"))),
        _ => callable(tool),
    };
    let read = |tool: &Field| {
        tool.required(Field::object)?;
        if is_hosted(tool) {
            return Ok(Vec::new());
        }
        if tool.get("type").required(|kind| kind.one_of(&["function", "custom", "namespace"]))? != "namespace" {
            return Ok(vec![callable(tool)?]);
        }
        let namespace = Tool::parse_name(&tool.get("name"))?;
        let mut members = tool.get("tools").required(|tools| tools.list(MAX_TOOLS, callable))?;
        // What is said of the namespace is said once, with its first function.
        let mut about = tool.get("description").string()?.map(|text| format!(": {text}"));
        for member in &mut members {
            let description = &mut member.definition["function"]["description"];
            let own = description.as_str().unwrap_or_default();
            *description = format!("(In {namespace}{}) {own}", about.take().unwrap_or_default()).into();
            member.origin = Some((namespace.to_owned(), member.name.clone()));
        }
        Ok(members)
    };
    let offered = |holder: &Field| Ok(holder.get("tools").list(MAX_TOOLS, read)?.into_iter().flatten().flatten());
    let (mut list, input): (Vec<_>, _) = (offered(request)?.collect(), request.get("input"));
    if input.value().is_some_and(Value::is_array) {
        input.list(Message::MAX_COUNT, |item| {
            if is_offer(item) { offered(item).map(|more| list.extend(more)) } else { Ok(()) }
        })?;
    }
    // A function keeps its own name unless another has it too.
    let names: Vec<_> = list.iter().map(|tool| tool.name.clone()).collect();
    for tool in &mut list {
        let is_shared = names.iter().filter(|name| **name == tool.name).count() > 1;
        if let Some((namespace, name)) = tool.origin.as_ref().filter(|_| is_shared) {
            tool.name = format!("{namespace}.{name}");
            tool.definition["function"]["name"] = tool.name.as_str().into();
        }
    }
    Tools::new(request, list)?.choose(request, false, is_hosted)
}

fn callable(tool: &Field) -> Result<Tool> {
    tool.required(Field::object)?;
    if tool.get("type").required(|kind| kind.one_of(&["function", "custom"]))? == "function" {
        return Tool::parse(tool, "parameters", Strictness::IfPossible);
    }
    let (name, format) = (Tool::parse_name(&tool.get("name"))?, tool.get("format"));
    format.object()?;
    let (grammar, syntax) = (format.get("definition"), format.get("syntax").one_of(&["lark", "regex"])?);
    let pattern =
        grammar.string()?.map(|text| if syntax == Some("regex") { Ok(text.to_owned()) } else { lark::to_regex(text) });
    let pattern = pattern.transpose().map_err(|cause| {
        grammar.invalid(format!("cannot be enforced: {cause}; to only show it to the model, put it in `description`"))
    })?;
    let about = match grammar.string()? {
        Some(grammar) => format!("The whole input, as text that follows this grammar:\n{grammar}"),
        None => "The whole input, as free text".into(),
    };
    let function = json!({
        "name": name,
        "description": tool.get("description").string()?.unwrap_or_default(),
        "parameters": {"type": "object", "properties": {INPUT: {"type": "string", "description": about}}, "required": [INPUT]},
    });
    let strictness = if pattern.is_some() { Strictness::Strict } else { Strictness::Loose };
    let enforced = pattern.map(|pattern| {
        let pattern = format!("^(?:{})$", unanchored(&pattern));
        json!({"properties": {INPUT: {"type": "string", "pattern": pattern}}, "required": [INPUT]})
    });
    Ok(Tool { is_custom: true, enforced, ..Tool::new(name, function, strictness) })
}

/// Takes a `custom` tool's text out of its arguments as they come: the first string that is a value.
#[derive(Default)]
pub(super) struct FreeText {
    is_after_key: bool,
    is_inside: bool,
    pub is_over: bool,
    /// An escape, or a pair of them, that is not complete.
    escape: String,
}

impl FreeText {
    pub fn push(&mut self, arguments: &str) -> String {
        let mut text = String::new();
        for char in arguments.chars() {
            match char {
                _ if self.is_over => break,
                _ if !self.is_inside => {
                    self.is_inside = self.is_after_key && char == '"';
                    self.is_after_key |= char == ':';
                }
                '"' if !self.escape.ends_with('\\') => self.is_over = true,
                _ if char == '\\' || !self.escape.is_empty() => {
                    self.escape.push(char);
                    text += &self.end_escape();
                }
                _ => text.push(char),
            }
        }
        text
    }

    /// Nothing while more of it may come. Half a pair of surrogates stands for no character.
    fn end_escape(&mut self) -> String {
        const BYTES: usize = r"\u0000".len();
        let rest = self.escape[self.escape.ceil_char_boundary(BYTES)..].to_owned();
        let may_pair = rest.len() < BYTES && rest.bytes().zip(*br"\u").all(|(byte, wanted)| byte == wanted);
        let read = serde_json::from_str::<String>(&format!("\"{}\"", self.escape));
        if read.is_err() && may_pair {
            return String::new();
        }
        self.escape.clear();
        read.unwrap_or_else(|_| format!("{}{}", char::REPLACEMENT_CHARACTER, self.push(&rest)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_pair_of_surrogates_costs_no_other_character() {
        let arguments = r#"{"input": "\ud83dab\ud83d\n\ud83d\ud83d\ude00\ude00é\"c"} d"#;
        assert_eq!(FreeText::default().push(arguments), "\u{fffd}ab\u{fffd}\n\u{fffd}😀\u{fffd}é\"c");
    }
}
