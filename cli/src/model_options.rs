//! The flags that `serve` and `run-batch` share: what the model is called, and how it is prompted and read.

use std::collections::HashSet;

use clap::builder::{NonEmptyStringValueParser, PossibleValue, PossibleValuesParser};
use serde_json::{Map, Value};
use warpline_server::ModelOptions;

use crate::values::json_object;

#[derive(clap::Args)]
pub struct OptionFlags {
    /// What requests call the model; repeat it for more names, of which replies carry the first [default: MODEL]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Vec<String>,
    /// How the model writes calls [default: as its chat template does]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(ModelOptions::call_parsers()))]
    tool_call_parser: Option<String>,
    /// How the model marks its reasoning [default: as its chat template does]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(ModelOptions::reasoning_parsers()))]
    reasoning_parser: Option<String>,
    /// With auto, the checkpoint's sampling defaults fill what a request leaves out
    #[arg(long, value_name = "MODE", default_value = "none", value_parser = generation_configs())]
    generation_config: String,
    /// Variables for the chat template, under a request's own
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    default_chat_template_kwargs: Option<Map<String, Value>>,
    /// Make the draws of requests that have no seed repeatable
    #[arg(long)]
    seed: Option<u64>,
}

impl OptionFlags {
    /// The name in the replies of `model`, and its options.
    pub fn for_model(self, model: &str) -> (String, ModelOptions) {
        let mut seen = HashSet::new();
        let mut names = self.served_model_name.into_iter().filter(|name| seen.insert(name.clone()));
        let name = names.next().unwrap_or_else(|| model.to_owned());
        let mut options = ModelOptions::default();
        (options.other_names, options.seed) = (names.collect(), self.seed);
        (options.call_parser, options.reasoning_parser) = (self.tool_call_parser, self.reasoning_parser);
        options.use_generation_config = self.generation_config == "auto";
        options.template_kwargs = self.default_chat_template_kwargs.unwrap_or_default();
        (name, options)
    }
}

/// vLLM calls its own defaults `vllm`.
fn generation_configs() -> PossibleValuesParser {
    PossibleValuesParser::new([PossibleValue::new("auto"), PossibleValue::new("none").alias("vllm")])
}
