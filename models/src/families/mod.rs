//! From a config or a GGUF file's keys to a [`Spec`]: a file for each family. Nothing here knows a weight, or a backend.

mod dimensions;
mod gemma3;
mod gemma4;
pub(crate) mod gguf;
mod gpt_oss;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod qwen3_5;
mod rope;
pub(crate) mod shapes;
mod smollm3;

use serde_json::Value;

pub(crate) use self::phi3::swallows_space;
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
    mistral::MIXTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    gpt_oss::GPT_OSS,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    phi3::PHI3,
    smollm3::SMOLLM3,
];

/// The same families as GGUF files name them.
const ARCHITECTURES: &[gguf::Architecture] = &[
    llama::GGUF,
    mistral::GGUF,
    qwen::QWEN2_GGUF,
    qwen::QWEN3_GGUF,
    qwen::QWEN3_MOE_GGUF,
    qwen3_5::GGUF,
    qwen3_5::MOE_GGUF,
    gpt_oss::GGUF,
    gemma3::GGUF,
    gemma4::GGUF,
    phi3::GGUF,
    smollm3::GGUF,
];

/// A multimodal model, with what its config implies if it is silent.
struct Wrapper {
    model_type: &'static str,
    text_type: &'static str,
    tied_head: bool,
}

const WRAPPERS: &[Wrapper] = &[
    Wrapper { model_type: "gemma3", text_type: "gemma3_text", tied_head: true },
    Wrapper { model_type: "gemma4", text_type: "gemma4_text", tied_head: true },
    Wrapper { model_type: "gemma4_unified", text_type: "gemma4_unified_text", tied_head: true },
    Wrapper { model_type: "mistral3", text_type: "mistral", tied_head: true },
    Wrapper { model_type: "qwen3_5", text_type: "qwen3_5_text", tied_head: false },
    Wrapper { model_type: "qwen3_5_moe", text_type: "qwen3_5_moe_text", tied_head: false },
];

/// A config's text model.
pub(crate) struct Found<'a> {
    pub family: &'static Family,
    pub text: Fields<'a>,
    /// What a wrapper says, which counts in place of what the text model does.
    tied_head: Option<bool>,
}

impl Found<'_> {
    pub fn spec(&self) -> Result<Spec> {
        let spec = (self.family.spec)(&self.text.clone().with_defaults(&(self.family.defaults)()))?;
        Ok(Spec { tied_head: self.tied_head.unwrap_or(spec.tied_head), ..spec })
    }
}

/// Types and classes spell a name alike, but for case and underscores.
fn is_named(model_type: &str, name: &str) -> bool {
    model_type.replace('_', "").eq_ignore_ascii_case(&name.replace('_', ""))
}

fn family(name: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_types.iter().any(|model_type| is_named(model_type, name)))
}

fn wrapper(name: &str) -> Option<&'static Wrapper> {
    WRAPPERS.iter().find(|wrapper| is_named(wrapper.model_type, name))
}

/// The type that goes with a class, if it is a language model that we run.
fn type_of_class(class: &str) -> Option<&'static str> {
    let Some(name) = class.strip_suffix("ForCausalLM") else {
        return Some(wrapper(class.strip_suffix("ForConditionalGeneration")?)?.model_type);
    };
    Some(family(name).or_else(|| family(&format!("{name}_text")))?.model_types[0])
}

/// `model_type` decides. `architectures` must name a language model too: a classifier shares the type.
pub(crate) fn find<'a>(config: &Fields<'a>) -> Result<Found<'a>> {
    let types =
        FAMILIES.iter().map(|family| family.model_types[0]).chain(WRAPPERS.iter().map(|wrapper| wrapper.model_type));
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
    let (name, text, tied_head) = match wrapper(name) {
        None => (name, config.clone(), None),
        Some(&Wrapper { model_type: outer, text_type, tied_head }) => {
            let missing = || config.refuse("text_config", format!("a model of type {outer} keeps its settings there"));
            let text = config.object("text_config")?.ok_or_else(missing)?;
            let tied_head = config.flag("tie_word_embeddings")?.unwrap_or(tied_head);
            (text.text("model_type")?.unwrap_or(text_type), text, Some(tied_head))
        }
    };
    Ok(Found { family: family(name).ok_or_else(|| text.refuse("model_type", supported))?, text, tied_head })
}
