//! Finding a model and opening its files.

mod hub;

use std::path::Path;

use sha2::{Digest, Sha256};
use warpline_kernels::Heads;

use crate::config::Settings;
use crate::families::shapes;
use crate::json::JsonFile;
use crate::loader::{EMBEDDING, HEAD, loaded_bytes};
use crate::source::{Format, Source};
use crate::{Error, Progress, Quantize, Result, Shard, Tokenizer, blocks, layout, shard};

type Check<'a> = &'a (dyn Fn(&Model) -> std::result::Result<(), String> + Sync);

/// A model whose config was checked and whose weight files are mapped, but not yet read.
pub struct Model {
    pub(crate) settings: Settings,
    pub(crate) source: Source,
}

impl Model {
    /// Opens a folder, a hub id (`org/name[@revision]`, downloaded unless it is cached) or `random:SHAPE`.
    pub fn open(model: &str, progress: &dyn Progress) -> Result<Self> {
        Self::open_checked(model, progress, &|_| Ok(()))
    }

    /// The same, but before any weights are downloaded `check` may refuse the model, of which it sees only the config.
    pub fn open_checked(model: &str, progress: &dyn Progress, check: Check) -> Result<Self> {
        if let Some(shape) = model.strip_prefix("random:") {
            return Self::with_random_weights(&shapes::config(shape)?);
        }
        let path = Path::new(model);
        let folder = if path.is_dir() {
            path.to_owned()
        } else if path.exists() {
            return Err(Error::in_file(path, "this is a file; give the folder with config.json and the safetensors"));
        } else {
            hub::Hub::from_environment().fetch(model, progress, check)?
        };
        Ok(Self { settings: Settings::read(&folder)?, source: Source::open(folder)? })
    }

    /// Seeded random weights in the shape that the text of a `config.json` describes.
    pub fn random(config_json: &str) -> Result<Self> {
        Self::with_random_weights(&JsonFile::parse(Path::new("config.json"), config_json)?)
    }

    fn with_random_weights(file: &JsonFile) -> Result<Self> {
        let mut settings = Settings::parse(&file.fields())?;
        // MXFP4 is the one published format that no --quant makes.
        if let Some(format) = settings.format.take_if(|format| !format.is_fp4()) {
            tracing::warn!("random weights are not in the config's {} format; use --quant", format.name());
        }
        Ok(Self { settings, source: Source::Random })
    }

    /// Rows of the embedding table and of the output head. The tokenizer may end earlier.
    pub fn vocabulary(&self) -> usize {
        self.settings.spec.vocabulary
    }

    /// The longest sequence that the model was made for, and the longest that a user may ask for, which is more under
    /// linear RoPE scaling.
    pub fn context_tokens(&self) -> (usize, usize) {
        (self.settings.spec.context_tokens, self.settings.spec.longest_context_tokens)
    }

    /// The tokens that end a reply. All are in the vocabulary.
    pub fn eos_token_ids(&self) -> &[u32] {
        &self.settings.eos_token_ids
    }

    /// Whether some layers keep a state that cannot be cut back to an earlier token.
    pub fn is_recurrent(&self) -> bool {
        self.settings.spec.deltas().next().is_some()
    }

    /// What `generation_config.json` says of sampling, by its own keys.
    pub fn sampling_defaults(&self) -> &serde_json::Map<String, serde_json::Value> {
        &self.settings.sampling_defaults
    }

    /// The scheme in which the checkpoint was published (`awq`, `gptq`, `compressed-tensors`, `fp8` or `mxfp4`), if any.
    pub fn quant_method(&self) -> Option<&'static str> {
        self.settings.format.as_ref().filter(|_| !self.is_random()).map(Format::name)
    }

    /// The heads that each of `ranks` ranks has in its first cache group, or why the model cannot be split that way.
    pub fn split(&self, ranks: usize) -> Result<Heads> {
        let spec = &self.settings.spec;
        let heads: Vec<_> = spec.attentions().map(|op| op.heads).chain(spec.deltas().map(|op| op.heads)).collect();
        let narrowest = spec.inner_widths().min().unwrap_or(usize::MAX);
        shard::check_split(ranks, &heads, narrowest, spec.vocabulary)?;
        Ok(layout::first_heads(spec, Shard { rank: 0, ranks }))
    }

    /// Refuses a quantization that cannot be done to this model. Loading does so too.
    pub fn check(&self, quantize: Quantize) -> Result<()> {
        quantize.check_widths(self.quant_method(), &self.input_widths())
    }

    /// The different numbers of inputs that the layers' matrices have.
    pub(crate) fn input_widths(&self) -> Vec<usize> {
        let mut widths = Vec::new();
        for part in blocks::parts(&self.settings.spec, Shard::WHOLE) {
            widths.extend((!widths.contains(&part.shape[1])).then_some(part.shape[1]));
        }
        widths
    }

    /// About how much of a device's memory one rank's weights will take. Zero if the model cannot be split that way.
    pub fn weight_bytes(&self, shard: Shard, quantize: Quantize) -> usize {
        let spec = &self.settings.spec;
        if self.split(shard.ranks).is_err() {
            return 0;
        }
        let has_head = !spec.tied_head || self.source.may_be_untied(EMBEDDING, HEAD);
        let tables = spec.hidden * (1 + usize::from(has_head))
            + spec.layer_inputs.as_ref().map_or(0, |all| all.projection.rows.len());
        let layers = blocks::parts(spec, shard).map(|part| loaded_bytes(&self.settings, &part, quantize));
        layers.sum::<usize>() + 2 * shard.table(EMBEDDING, spec.vocabulary, tables).weight_count()
    }

    /// Whether the weights are random, and so good only for measuring.
    pub fn is_random(&self) -> bool {
        matches!(self.source, Source::Random)
    }

    /// A digest of the config and of a sample of every tensor. Copies of a model agree on it wherever they lie.
    pub fn identity(&self) -> String {
        let mut digest = Sha256::new_with_prefix(format!("{:?}", self.settings));
        self.source.sample_into(&mut digest);
        digest.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The checkpoint's tokenizer, with its own chat template or the one in the given file.
    pub fn tokenizer(&self, chat_template: Option<&Path>) -> Result<Tokenizer> {
        match self.source.folder() {
            Some(folder) => Tokenizer::read(folder, chat_template),
            None => Tokenizer::of_bytes(self.vocabulary(), chat_template),
        }
    }
}
