//! Grammars for arguments in the syntaxes that do not write JSON.
//!
//! Whatever part of a schema has no rule here is enforced as JSON, which the readers of those syntaxes take too.

use serde_json::{Map, Value};

use super::Tags;
use super::grammar::{Writer, regex_source, unanchored};

const NOTES: [&str; 11] = [
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
    "$schema",
    "$defs",
    "definitions",
];
const MAX_DEPTH: usize = 6;
const MAX_OPTIONS: usize = 16;
const MAX_COUNT: u64 = 256;
// Any number of parameters may refer to one definition, so what is looked at for each is bounded.
const MAX_LISTED: usize = 512;
const MAX_PATTERN_BYTES: usize = 1024;
const MAX_REFERENCE_BYTES: usize = 256;

/// Whether `schema` has no keyword that constrains, but for `keywords`.
fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let is_known = |key: &String| keywords.contains(&key.as_str()) || NOTES.contains(&key.as_str());
    *schema == true || schema.as_object().is_some_and(|schema| schema.keys().all(is_known))
}

/// The schema itself, or the one that it only refers to.
pub(super) fn resolve<'a>(schema: &'a Value, root: &'a Value) -> Option<&'a Value> {
    match schema["$ref"].as_str().filter(|_| has_only(schema, &["$ref"])) {
        Some(reference) if reference.len() > MAX_REFERENCE_BYTES => None,
        Some(reference) => root.pointer(reference.strip_prefix('#')?),
        None => Some(schema),
    }
}

/// How a value is written where strings have no quotes.
pub(super) enum Form<'a> {
    /// Any text: the reader makes a fitting value of it.
    Any,
    /// One of the strings of this schema's `enum` or `const`.
    Listed(&'a Value),
    /// Text that fits this schema's lengths and pattern.
    Bounded(&'a Value),
    Json,
}

impl<'a> Form<'a> {
    pub fn of(schema: &'a Value, root: &'a Value) -> Self {
        let Some(schema) = resolve(schema, root) else { return Self::Json };
        if schema["enum"].as_array().is_some_and(|all| all.len() > MAX_LISTED)
            || schema["pattern"].as_str().is_some_and(|pattern| pattern.len() > MAX_PATTERN_BYTES)
        {
            return Self::Json;
        }
        let is_plain = |schema: &Value| has_only(schema, &["type"]) && schema["type"] != "integer";
        let has = |key, test: &dyn Fn(&Value) -> bool| schema[key].as_array().is_some_and(|all| all.iter().any(test));
        let is_short = |key| schema[key].as_array().is_some_and(|all| all.len() <= MAX_OPTIONS);
        let is_string = schema["type"] == "string";
        let allows_strings = is_string || schema["type"].is_null();
        let is_any = has_only(schema, &["type"])
            && (allows_strings
                || is_short("type") && has("type", &|it| it == "string") && !has("type", &|it| it == "integer"))
            || has_only(schema, &["anyOf"])
                && is_short("anyOf")
                && has("anyOf", &|it| it["type"] == "string")
                && !has("anyOf", &|it| !is_plain(it));
        let is_listed = has_only(schema, &["type", "const"]) && schema["const"].is_string()
            || has_only(schema, &["type", "enum"])
                && has("enum", &Value::is_string)
                && !has("enum", &|it| !it.is_string());
        let has_inner_anchor = schema["pattern"].as_str().map(unanchored).is_some_and(has_anchor);
        if is_any {
            Self::Any
        } else if is_listed && allows_strings {
            Self::Listed(schema)
        } else if is_string && has_only(schema, &["type", "minLength", "maxLength", "pattern"]) && !has_inner_anchor {
            Self::Bounded(schema)
        } else {
            Self::Json
        }
    }
}

/// A pattern with an anchor cannot be joined to the mark that ends its value.
fn has_anchor(pattern: &str) -> bool {
    let (mut chars, mut is_in_class) = (pattern.chars(), false);
    while let Some(char) = chars.next() {
        match char {
            '\\' if matches!(chars.next(), Some('A' | 'z')) => return true,
            '[' | ']' => is_in_class = char == '[',
            '^' | '$' if !is_in_class => return true,
            _ => {}
        }
    }
    false
}

/// The keys of an object that its properties fully describe, each with its schema and whether it is required.
fn members(schema: &Value) -> Option<Vec<(&str, &Value, bool)>> {
    let properties = schema["properties"].as_object()?;
    let required: Option<std::collections::HashSet<_>> =
        schema["required"].as_array().into_iter().flatten().map(Value::as_str).collect();
    let required = required?;
    let is_plain =
        |key: &String| !key.is_empty() && key.chars().all(|char| char.is_alphanumeric() || "_-.$".contains(char));
    let is_closed = has_only(schema, &["type", "properties", "required", "additionalProperties"])
        && (schema["additionalProperties"] == false
            || schema["additionalProperties"].is_null() && !properties.is_empty())
        && required.iter().all(|key| properties.contains_key(*key))
        && properties.keys().all(is_plain);
    is_closed.then(|| properties.iter().map(|(key, value)| (&**key, value, required.contains(&**key))).collect())
}

/// Whether each reference in `schema` still holds when a part of it is taken out together with the definitions.
fn has_portable_references(schema: &Value) -> bool {
    let is_portable = |target: &str| target.starts_with("#/$defs/") || target.starts_with("#/definitions/");
    match schema {
        Value::Array(items) => items.iter().all(has_portable_references),
        Value::Object(members) => {
            schema["$ref"].as_str().is_none_or(is_portable) && members.values().all(has_portable_references)
        }
        _ => true,
    }
}

impl Writer<'_> {
    /// A part of `root` as JSON.
    fn json_part(&mut self, schema: &Value, root: &Value) -> String {
        if self.is_full() {
            return "TEXT".into();
        }
        let mut part = schema.clone();
        if let Some(keywords) = part.as_object_mut().filter(|_| schema.to_string().contains("\"$ref\"")) {
            let definitions = ["$defs", "definitions"].map(|key| Some((key.to_owned(), root.get(key)?.clone())));
            keywords.extend(definitions.into_iter().flatten().collect::<Map<_, _>>());
        }
        self.rule(&format!("%json {part}"))
    }

    /// A string without quotes, then `pad` and `end`. `None` if it must be JSON.
    fn bare_string(&mut self, form: &Form, pad: &str, end: &str) -> Option<String> {
        let after = self.literal(&format!("{pad}{end}"));
        match form {
            Form::Json => None,
            _ if self.is_full() => Some("TEXT".into()),
            Form::Any => Some(self.up_to("TEXT", end)),
            Form::Listed(schema) => {
                let values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
                let values: Vec<_> = values.map(Value::to_string).collect();
                Some(format!("{} {after}", self.terminal(&values.join(" | "))))
            }
            Form::Bounded(schema) => {
                let (least, most) = (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
                let most = most.map(|most| most.to_string()).unwrap_or_default();
                let mark = regex_source(&regex_syntax::escape(end));
                let mut rules = format!("/(?s:.{{{least},{most}}})/ & ~/(?s:.*){mark}(?s:.*)/");
                if let Some(pattern) = schema["pattern"].as_str() {
                    let (before, rest) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
                    let unanchored = rest.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
                    let (rest, after) = unanchored.map_or((rest, "(?s:.*)"), |rest| (rest, ""));
                    rules += &format!(" & /{before}(?:{}){after}/", regex_source(rest));
                }
                let text = self.terminal(&rules);
                Some(match self.syntax.special_id(end) {
                    Some(_) => format!("{text} {after}"),
                    None => self.lazy_rule(&format!("{text} {after}")),
                })
            }
        }
    }

    /// Arguments between tags, in the order of the schema.
    pub(super) fn tagged(&mut self, tags: &Tags, root: &Value) -> String {
        let Some(members) = members(root).filter(|_| has_portable_references(root)) else {
            return self.rule(&format!("%json {root}"));
        };
        let Tags { key: key_start, key_end, value, value_end, pad, .. } = tags;
        let line = if pad.is_empty() { "\"\\n\"?" } else { "\"\\n\"" };
        let mut all = if pad.is_empty() { line.to_owned() } else { String::new() };
        for (key, schema, is_required) in members {
            let head = match *value {
                "" => self.literal(&format!("{key_start}{key}{key_end}{pad}")),
                _ => format!("{} {line} {}", self.literal(&format!("{key_start}{key}{key_end}")), self.literal(value)),
            };
            let value = self.bare_string(&Form::of(schema, root), pad, value_end).unwrap_or_else(|| {
                format!("{} {}", self.json_part(schema, root), self.literal(&format!("{pad}{value_end}")))
            });
            all += &format!(" ({head} {value} {line}){}", if is_required { "" } else { "?" });
        }
        self.rule(&all)
    }

    /// Arguments with bare keys, which come in the order of the alphabet as the family's template writes them.
    pub(super) fn quoted(&mut self, quote: &str, root: &Value) -> String {
        match members(root).filter(|_| has_portable_references(root)) {
            Some(_) => self.quoted_value(quote, root, root, 0),
            None => self.rule(&format!("%json {root}")),
        }
    }

    fn quoted_value(&mut self, quote: &str, given: &Value, root: &Value, depth: usize) -> String {
        let Some(schema) = resolve(given, root).filter(|_| depth < MAX_DEPTH && !self.is_full()) else {
            return self.json_part(given, root);
        };
        let inner = |writer: &mut Self, part| writer.quoted_value(quote, part, root, depth + 1);
        let count = |key| schema.get(key).map(|count| count.as_u64().filter(|&count| count <= MAX_COUNT).ok_or(()));
        let body = if let Some(options) = schema["anyOf"].as_array()
            && has_only(schema, &["anyOf"])
            && (1..=MAX_OPTIONS).contains(&options.len())
            && !options.iter().any(|option| option.get("pattern").is_some())
        {
            options.iter().map(|option| inner(self, option)).collect::<Vec<_>>().join(" | ")
        } else if let Some(text) = self.bare_string(&Form::of(schema, root), "", quote) {
            let others =
                if schema["type"] == "string" { String::new() } else { format!(" | {}", self.json_part(given, root)) };
            format!("{} {text}{others}", self.literal(quote))
        } else if let Some(mut members) = members(schema).filter(|_| schema["type"] == "object") {
            members.sort_by_key(|(key, ..)| key.to_lowercase());
            // The members from one on, where none has been written yet, and where one has.
            let (mut first, mut later) = (self.rule("\"}\""), self.rule("\"}\""));
            for (key, part, is_required) in members.into_iter().rev() {
                let member = format!("\"{key}:\" {} {later}", inner(self, part));
                let or = |rule: &str| if is_required { String::new() } else { format!(" | {rule}") };
                (first, later) = (
                    self.rule(&format!("{member}{}", or(&first))),
                    self.rule(&format!("\",\" {member}{}", or(&later))),
                );
            }
            format!("\"{{\" {first}")
        } else if let (Ok(least), Ok(most)) = (count("minItems").transpose(), count("maxItems").transpose())
            && schema["type"] == "array"
            && schema["items"].is_object()
            && has_only(schema, &["type", "items", "minItems", "maxItems"])
            && most.is_none_or(|most| most >= least.unwrap_or(0).max(2))
        {
            let (item, least) = (inner(self, &schema["items"]), least.unwrap_or(0));
            let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
            let optional = if least == 0 { "?" } else { "" };
            format!("\"[\" ({item} (\",\" {item}){{{},{most}}}){optional} \"]\"", least.saturating_sub(1))
        } else {
            return self.json_part(given, root);
        };
        self.rule(&body)
    }
}
