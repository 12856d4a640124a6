//! From a config to a [`Spec`]: a file for each family. Nothing here knows a tensor's values, or a backend.

mod dimensions;
mod gemma3;
mod gemma4;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod rope;
pub(crate) mod shapes;
mod smollm3;

use serde_json::Value;

use crate::Result;
use crate::json::Fields;
use crate::spec::Spec;

pub(crate) struct Family {
    /// The values of `model_type` that mean it.
    pub model_types: &'static [&'static str],
    /// The values that transformers gives to keys that a config leaves out.
    pub defaults: fn() -> Value,
    spec: fn(&Fields) -> Result<Spec>,
}

const FAMILIES: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    mistral::MINISTRAL3,
    qwen::QWEN2,
    qwen::QWEN3,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    phi3::PHI3,
    smollm3::SMOLLM3,
];

/// The types of multimodal models, each with that of its text model where `text_config` names none.
const WRAPPERS: &[(&str, &str)] = &[
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("gemma4_unified", "gemma4_unified_text"),
    ("mistral3", "mistral"),
];

/// A config's text model.
pub(crate) struct Found<'a> {
    pub family: &'static Family,
    pub text: Fields<'a>,
    wrapper: Option<Fields<'a>>,
}

impl Found<'_> {
    pub fn spec(&self) -> Result<Spec> {
        let mut spec = (self.family.spec)(&self.text.clone().with_defaults(&(self.family.defaults)()))?;
        if let Some(wrapper) = &self.wrapper {
            spec.tied_head = wrapper.flag("tie_word_embeddings")?.unwrap_or(true);
        }
        Ok(spec)
    }
}

/// Types and classes spell a name alike, but for case and underscores.
fn is_named(model_type: &str, name: &str) -> bool {
    model_type.replace('_', "").eq_ignore_ascii_case(&name.replace('_', ""))
}

fn family(name: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_types.iter().any(|model_type| is_named(model_type, name)))
}

fn wrapper(name: &str) -> Option<(&'static str, &'static str)> {
    WRAPPERS.iter().copied().find(|(model_type, _)| is_named(model_type, name))
}

/// The type that goes with a class, if it is a language model that we run.
fn type_of_class(class: &str) -> Option<&'static str> {
    let Some(name) = class.strip_suffix("ForCausalLM") else {
        return Some(wrapper(class.strip_suffix("ForConditionalGeneration")?)?.0);
    };
    Some(family(name).or_else(|| family(&format!("{name}_text")))?.model_types[0])
}

/// `model_type` decides. `architectures` must name a language model too: a classifier shares the type.
pub(crate) fn find<'a>(config: &Fields<'a>) -> Result<Found<'a>> {
    let types = FAMILIES.iter().map(|family| family.model_types[0]).chain(WRAPPERS.iter().map(|wrapper| wrapper.0));
    let supported =
        format!("the supported models are language models of type {}", types.collect::<Vec<_>>().join(", "));
    let classes = config.typed("architectures", "a list", Value::as_array)?.map_or(&[][..], Vec::as_slice);
    let by_class = classes.iter().find_map(|class| type_of_class(class.as_str()?));
    let model_type = config.text("model_type")?;
    if by_class.is_none() && !classes.is_empty() {
        let of_type = model_type.map(|name| format!("this is a model of type {name:?}, and ")).unwrap_or_default();
        return Err(config.refuse("architectures", format!("{of_type}{supported}")));
    }
    let name = model_type.or(by_class).unwrap_or_default();
    let (name, text, wrapper) = match wrapper(name) {
        None => (name, config.clone(), None),
        Some((outer, usual)) => {
            let missing = || config.refuse("text_config", format!("a model of type {outer} keeps its settings there"));
            let text = config.object("text_config")?.ok_or_else(missing)?;
            (text.text("model_type")?.unwrap_or(usual), text, Some(config.clone()))
        }
    };
    Ok(Found { family: family(name).ok_or_else(|| text.refuse("model_type", supported))?, text, wrapper })
}
