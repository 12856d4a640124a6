//! A view of the models whose layers are all of one shape, to be run on a single cache. [`Model`] and
//! [`Program`](crate::Program) serve every model.

use std::path::Path;

use warpline_kernels::{Backend, Heads};

use crate::shard::check_split;
use crate::{Decoder, Error, Model, Progress, Quantize, Result, Scratch, Setup, Shard, Tokenizer};

/// An architecture that a [`Config`] can describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// The checked description of a decoder.
#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    /// Rows of the embedding table and of the output head. The tokenizer may end earlier.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside an MLP.
    pub intermediate: usize,
    pub layers: usize,
    /// The heads of the whole model; [`Config::split`] gives one rank's.
    pub heads: Heads,
    /// The longest sequence that the model was made for.
    pub context_tokens: usize,
    /// The longest that a user may ask for, which is more under linear RoPE scaling.
    pub longest_context_tokens: usize,
    /// The tokens that end a reply. All are in the vocabulary.
    pub eos_token_ids: Vec<u32>,
    quant_method: Option<&'static str>,
    windows: Vec<Option<usize>>,
}

impl Config {
    /// See [`Model::quant_method`].
    pub fn quant_method(&self) -> Option<&'static str> {
        self.quant_method
    }

    /// The sliding window of each layer.
    pub fn windows(&self) -> impl Iterator<Item = Option<usize>> {
        self.windows.iter().copied()
    }

    /// The heads of each of `ranks` ranks, or why the model cannot be split that way.
    pub fn split(&self, ranks: usize) -> Result<Heads> {
        check_split(ranks, &[self.heads], self.intermediate, self.vocabulary)?;
        Ok(Shard { rank: 0, ranks }.heads(self.heads))
    }
}

impl Quantize {
    /// Refuses what cannot be done to this model. [`Decoder::load`] does so too.
    pub fn check(self, config: &Config) -> Result<()> {
        let widths = [config.hidden, config.heads.query * config.heads.size, config.intermediate];
        self.check_widths(config.quant_method, &widths)
    }
}

/// A [`Model`] of one of the [`Family`]s.
pub struct Checkpoint {
    model: Model,
    config: Config,
}

impl Checkpoint {
    /// See [`Model::open`].
    pub fn open(model: &str, progress: &dyn Progress) -> Result<Self> {
        Self::of(Model::open(model, progress)?)
    }

    /// See [`Model::random`].
    pub fn random(config_json: &str) -> Result<Self> {
        Self::of(Model::random(config_json)?)
    }

    fn of(model: Model) -> Result<Self> {
        let family = match model.settings.model_type {
            "llama" => Family::Llama,
            "mistral" => Family::Mistral,
            "qwen2" => Family::Qwen2,
            "qwen3" => Family::Qwen3,
            other => {
                let path = model.source.folder().unwrap_or(Path::new("")).join("config.json");
                return Err(Error::in_file(&path, format!("a `Checkpoint` cannot be of type {other}; use `Model`")));
            }
        };
        let spec = &model.settings.spec;
        let config = Config {
            family,
            vocabulary: spec.vocabulary,
            hidden: spec.hidden,
            intermediate: spec.inner_widths().next().unwrap_or(0),
            layers: spec.attentions().count(),
            heads: model.split(1)?,
            context_tokens: spec.context_tokens,
            longest_context_tokens: spec.longest_context_tokens,
            eos_token_ids: model.eos_token_ids().to_vec(),
            quant_method: model.quant_method(),
            windows: spec.attentions().map(|op| op.window).collect(),
        };
        Ok(Self { model, config })
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// See [`Model::is_random`].
    pub fn is_random(&self) -> bool {
        self.model.is_random()
    }

    /// The folder that holds the files, in the hub's cache or elsewhere.
    pub fn folder(&self) -> Option<&Path> {
        self.model.source.folder()
    }

    /// See [`Model::identity`].
    pub fn identity(&self) -> String {
        self.model.identity()
    }

    /// See [`Model::tokenizer`].
    pub fn tokenizer(&self, chat_template: Option<&Path>) -> Result<Tokenizer> {
        self.model.tokenizer(chat_template)
    }

    /// See [`Model::weight_bytes`].
    pub fn weight_bytes(&self, shard: Shard, quantize: Quantize) -> usize {
        self.model.weight_bytes(shard, quantize)
    }
}

impl<B: Backend> Decoder<B> {
    /// Reads one rank's weights, a matrix at a time, and hands them to the backend.
    pub fn load(
        b: &mut B,
        checkpoint: &Checkpoint,
        shard: Shard,
        quantize: Quantize,
        progress: &dyn Progress,
    ) -> Result<Self> {
        // No window is shorter than a context of none, so every layer is in the first group.
        Self::load_for(b, &checkpoint.model, &Setup::new(shard, quantize, 0), progress)
    }

    /// Runs the step's tokens through the model, and leaves the logits of its picks in `s`.
    pub fn forward(
        &self,
        b: &mut B,
        step: &B::Step,
        kv: &mut B::Kv,
        s: &mut Scratch<B>,
    ) -> warpline_kernels::Result<()> {
        self.run(b, step, (std::slice::from_mut(kv), &mut []), s)
    }
}
