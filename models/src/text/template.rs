//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};
use serde_json::Value as Json;

use super::{Chat, MAX_TEXT_BYTES, python};
use crate::json::read_text;
use crate::{Error, Result};

const NAME: &str = "template";

/// A unit pays for one instruction or 64 bytes, so this bounds both the time and the memory of a rendering.
const FUEL: u64 = 8_000_000;

/// A compiled template. It can read no file and see nothing but its variables.
pub(super) struct Template {
    environment: Environment<'static>,
    source: String,
}

impl Template {
    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        read_text(path)?.map(|source| Self::compile(path, &source)).transpose()
    }

    /// `origin` is the file to blame.
    pub fn compile(origin: &Path, source: &str) -> Result<Self> {
        let does_not_parse = |error| {
            Error::in_file(
                origin,
                format!("the chat template does not parse: {error}; mend it, or use --chat-template"),
            )
        };
        if source.trim().is_empty() {
            return Err(Error::in_file(origin, "the chat template is empty; remove it, or use --chat-template"));
        }
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(does_not_parse)?);
        // Debug information would copy messages into errors, and from there into logs.
        environment.set_debug(false);
        environment.set_recursion_limit(100);
        environment.set_fuel(Some(FUEL));
        python::install(&mut environment);
        // Jinja reads every line ending as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(does_not_parse)?;
        Ok(Self { environment, source })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(&self, chat: &Chat, named_tokens: &BTreeMap<String, String>) -> Result<String> {
        let list = |items: &Vec<Json>| items.iter().map(convert).collect::<Value>();
        let mut variables = BTreeMap::from([("documents", Value::from(()))]);
        variables.extend(named_tokens.iter().map(|(name, text)| (name.as_str(), text.into())));
        variables.extend(chat.kwargs.iter().map(|(name, value)| (name.as_str(), convert(value))));
        variables.extend([
            ("messages", list(&chat.messages)),
            ("tools", chat.tools.as_ref().filter(|tools| !tools.is_empty()).map(list).into()),
            ("add_generation_prompt", chat.add_generation_prompt.into()),
        ]);
        let mut text = Output(Vec::new());
        let template = self.environment.get_template(NAME);
        match template
            .and_then(|template| template.render_captured_to(Value::from_pairs(variables), &mut text).map(drop))
        {
            Ok(()) => Ok(String::from_utf8(text.0).expect("a template writes text")),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(Error::Prompt(format!(
                "the chat template makes over {} MiB of these messages",
                MAX_TEXT_BYTES >> 20
            ))),
            Err(error) => Err(Error::Prompt(format!("the chat template refused these messages: {error}"))),
        }
    }
}

/// Takes up to [`MAX_TEXT_BYTES`].
struct Output(Vec<u8>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn convert(value: &Json) -> Value {
    match value {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(signed), _) => signed.into(),
            (None, Some(large)) => large.into(),
            (None, None) => number.as_f64().into(),
        },
        Json::String(text) => text.into(),
        Json::Array(items) => items.iter().map(convert).collect(),
        Json::Object(object) => Value::from_pairs(object.iter().map(|(key, item)| (key, convert(item)))),
    }
}

/// `{% generation %}` marks the assistant's text for training. To a prompt it is a block that does nothing.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
