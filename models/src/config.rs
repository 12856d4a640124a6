//! `config.json` and `generation_config.json`, or a GGUF file's keys: all that is known of a model before its weights are read.

use std::path::Path;

use crate::families::{self, Family, Found};
use crate::json::{Fields, JsonFile, whole};
use crate::source::{Format, gguf};
use crate::spec::Spec;
use crate::text::Vocabulary;
use crate::{Error, Result};

/// In `generation_config.json`, and in a GGUF file.
const SAMPLING_KEYS: [(&str, &str); 6] = [
    ("temperature", "temp"),
    ("top_p", "top_p"),
    ("top_k", "top_k"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
    ("presence_penalty", "penalty_present"),
];

/// A model's checked settings.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The `model_type` of the text model.
    pub model_type: &'static str,
    pub spec: Spec,
    /// How the published weights are quantized.
    pub format: Option<Format>,
    /// The tokens that end a reply. All are in the vocabulary.
    pub eos_token_ids: Vec<u32>,
    /// The tokens that a reply may not hold. All are in the vocabulary.
    pub suppressed_tokens: Vec<u32>,
    pub sampling_defaults: serde_json::Map<String, serde_json::Value>,
}

impl Settings {
    /// Reads `config.json`, and `generation_config.json` if it is there.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let missing =
            "no such file; a model folder holds it beside the weights, and a GGUF file is given by its own path";
        let missing = || Error::in_file(&path, missing);
        let file = JsonFile::read(&path)?.ok_or_else(missing)?;
        let mut settings = Self::parse(&file.fields())?;
        if settings.format.is_none() {
            settings.format = Format::read_model_opt(folder)?;
        }

        let Found { family, text, .. } = families::find(&file.fields())?;
        let generation = JsonFile::read(&folder.join("generation_config.json"))?;
        for (key, _) in SAMPLING_KEYS {
            let value = generation.as_ref().and_then(|file| file.fields().get(key).cloned());
            settings.sampling_defaults.extend(value.map(|value| (key.to_owned(), value)));
        }
        if let Some(generation) = &generation {
            settings.suppressed_tokens = token_ids(&generation.fields(), "suppress_tokens")?;
        }
        let ids = &mut settings.eos_token_ids;
        for fields in [file.fields(), text.clone()].into_iter().chain(generation.as_ref().map(JsonFile::fields)) {
            ids.extend(token_ids(&fields, "eos_token_id")?);
        }
        if ids.is_empty() {
            *ids = token_ids(&text.with_defaults(&(family.defaults)()), "eos_token_id")?;
        }
        Ok(settings.with_valid_tokens())
    }

    /// The same from a GGUF file's keys, and where that has its tensors.
    pub fn of_gguf(file: &gguf::File) -> Result<(Self, gguf::Layout)> {
        let (family, spec, layout) = families::gguf::read(file)?;
        let mut settings = Self::new(family, spec, None);
        for (ours, theirs) in SAMPLING_KEYS {
            // An f32's shortest digits are what was written into it.
            let value = file.keys().get(&format!("general.sampling.{theirs}")).and_then(serde_json::Value::as_f64);
            let value = value.and_then(|value| (value as f32).to_string().parse().ok());
            settings.sampling_defaults.extend(value.map(|value| (ours.to_owned(), value)));
        }
        settings.eos_token_ids = Vocabulary::read(file)?.stop_ids()?;
        settings.suppressed_tokens = token_ids(&file.keys(), "tokenizer.ggml.suppress_tokens")?;
        Ok((settings.with_valid_tokens(), layout))
    }

    fn with_valid_tokens(mut self) -> Self {
        for ids in [&mut self.eos_token_ids, &mut self.suppressed_tokens] {
            ids.retain(|&id| (id as usize) < self.spec.vocabulary);
            ids.sort_unstable();
            ids.dedup();
        }
        self
    }

    /// Everything but the lists of tokens.
    pub fn parse(config: &Fields) -> Result<Self> {
        let found = families::find(config)?;
        let spec = found.spec()?;
        let format = match Format::parse(config)? {
            None => Format::parse(&found.text)?,
            outer => outer,
        };
        Ok(Self::new(found.family, spec, format))
    }

    fn new(family: &Family, spec: Spec, format: Option<Format>) -> Self {
        let model_type = family.model_types[0];
        let (eos_token_ids, suppressed_tokens, sampling_defaults) = Default::default();
        Self { model_type, spec, format, eos_token_ids, suppressed_tokens, sampling_defaults }
    }
}

fn token_ids(fields: &Fields, key: &str) -> Result<Vec<u32>> {
    let ids = fields.typed(key, "a token id or a list of them", |value| {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        // Some converters write -1 for "none".
        values.iter().filter(|id| id.as_i64() != Some(-1)).map(|id| u32::try_from(whole(id)?).ok()).collect()
    })?;
    Ok(ids.unwrap_or_default())
}
