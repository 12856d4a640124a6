//! What a folder says about its tokenizer outside `tokenizer.json`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tokenizers::AddedToken;

use super::template::Template;
use super::{CONFIG_FILE, PROCESSOR_TEMPLATE_FILE, TEMPLATE_FILE, TOKENS_FILE, TOOL_TEMPLATE_FILE};
use crate::Result;
use crate::json::{Fields, JsonFile};

/// The tokens and templates of `tokenizer_config.json` and its older companion.
pub(super) struct Settings<'a> {
    folder: &'a Path,
    config: Option<JsonFile>,
    /// `bos_token` and the like, which templates use as variables.
    pub named_tokens: BTreeMap<String, String>,
    /// Tokens that `tokenizer.json` may lack, in the order of their ids.
    pub added_tokens: Vec<AddedToken>,
}

impl<'a> Settings<'a> {
    pub fn read(folder: &'a Path) -> Result<Self> {
        let config = JsonFile::read(&folder.join(CONFIG_FILE))?;
        let listed = config.as_ref().map(|file| file.fields().object("added_tokens_decoder")).transpose()?.flatten();
        // As in transformers, the older file counts only until the newer lists the added tokens, and then it wins.
        let older = if listed.is_some() { None } else { JsonFile::read(&folder.join(TOKENS_FILE))? };
        let mut added_tokens = listed.as_ref().map(listed_tokens).transpose()?.unwrap_or_default();

        let mut named_tokens = BTreeMap::new();
        for fields in [&config, &older].into_iter().flatten().map(JsonFile::fields) {
            for key in fields.keys().filter(|key| key.ends_with("_token")) {
                named_tokens.extend(fields.get(key).and_then(content).map(|text| (key.to_owned(), text.to_owned())));
            }
            let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| fields.get(key)?.as_array());
            let extra = lists.into_iter().flatten().flatten().filter_map(content);
            added_tokens.extend(extra.map(|text| AddedToken::from(text, true)));
        }
        added_tokens.extend(named_tokens.values().map(|text| AddedToken::from(text, true)));
        Ok(Self { folder, config, named_tokens, added_tokens })
    }

    /// The usual template, and the one for chats with tools if the model has a separate one.
    pub fn templates(&self) -> Result<[Option<Template>; 2]> {
        if let Some(usual) = Template::read(&self.folder.join(TEMPLATE_FILE))? {
            return Ok([Some(usual), Template::read(&self.folder.join(TOOL_TEMPLATE_FILE))?]);
        }
        match templates_in(self.config.as_ref())? {
            [None, None] => templates_in(JsonFile::read(&self.folder.join(PROCESSOR_TEMPLATE_FILE))?.as_ref()),
            own => Ok(own),
        }
    }
}

fn templates_in(file: Option<&JsonFile>) -> Result<[Option<Template>; 2]> {
    let Some(file) = file else { return Ok([None, None]) };
    let sources = file.fields().typed("chat_template", "a template or a list of named templates", |value| {
        let named = |name: &str| match value {
            Value::Array(list) => list.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
            _ => value[name].as_str(),
        };
        Some([Some(value.as_str().or_else(|| named("default"))?), named("tool_use")])
    })?;
    let compile = |source| Template::compile(file.path(), source);
    let given = sources.unwrap_or_default().map(|source| source.filter(|source| !source.is_empty()));
    let [usual, for_tools] = given.map(|source| source.map(compile).transpose());
    Ok([usual?, for_tools?])
}

/// A token is written as its text, or as an object that holds it.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

fn listed_tokens(listed: &Fields) -> Result<Vec<AddedToken>> {
    let mut by_id = BTreeMap::new();
    for key in listed.keys() {
        let id: u32 = key.parse().map_err(|_| listed.refuse(key, "its key must be a token id"))?;
        let entry = listed.require(key, Fields::object)?;
        let flag = |key| entry.flag(key).map(Option::unwrap_or_default);
        let special = flag("special")?;
        let token = AddedToken::from(entry.require("content", Fields::text)?, special)
            .lstrip(flag("lstrip")?)
            .rstrip(flag("rstrip")?)
            .single_word(flag("single_word")?)
            .normalized(entry.flag("normalized")?.unwrap_or(!special));
        by_id.insert(id, token);
    }
    Ok(by_id.into_values().collect())
}
