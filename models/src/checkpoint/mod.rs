//! Finding a model and opening its files.

mod hub;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use sha2::{Digest, Sha256};
use warpline_kernels::Heads;

use crate::config::Settings;
use crate::families::shapes;
use crate::json::JsonFile;
use crate::loader::loaded_bytes;
use crate::shard::Rectangle;
use crate::source::gguf::{self, Gguf};
use crate::source::{Format, Recipe, Source, Storage};
use crate::spec::{EMBEDDING, HEAD, Mtp};
use crate::{Error, Progress, Quantize, Result, Shard, Tokenizer, blocks, layout, shard};

type Check<'a> = &'a (dyn Fn(Preview) -> std::result::Result<(), String> + Sync);

/// What is known of a hub model before its weights are downloaded.
pub enum Preview<'a> {
    /// A model that has only its config.
    Config(&'a Model),
    /// The bytes of a GGUF file, and a way to ask for the name and the bytes of each that its repository has.
    Gguf(usize, &'a dyn Fn() -> Vec<(String, usize)>),
}

/// A model whose config was checked and whose weight files are mapped, but not yet read.
pub struct Model {
    pub(crate) settings: Settings,
    pub(crate) source: Source,
}

impl Model {
    /// Opens a folder, a GGUF file, a hub id (`org/name[:TYPE][@revision]`, downloaded unless it is cached) or
    /// `random:SHAPE`, which `:nvfp4` or `:q4_k_m` puts in that format.
    pub fn open(model: &str, progress: &dyn Progress) -> Result<Self> {
        Self::open_checked(model, progress, &|_| Ok(()))
    }

    /// The same, but before any weights are downloaded `check` may refuse the model.
    pub fn open_checked(model: &str, progress: &dyn Progress, check: Check) -> Result<Self> {
        if let Some(shape) = model.strip_prefix("random:") {
            let split = shape.rsplit_once(':').filter(|(_, recipe)| Recipe::NAMES.contains(recipe));
            let (shape, recipe) = split.map_or((shape, None), |(shape, recipe)| (shape, Some(recipe)));
            return Self::with_random_weights(&shapes::config(shape)?, recipe);
        }
        let path = Path::new(model);
        let is_local = path.exists() || has_gguf_extension(path) && !model.contains(':');
        let path =
            if is_local { path.to_owned() } else { hub::Hub::from_environment().fetch(model, progress, check)? };
        if path.is_dir() {
            let settings = Settings::read(&path)?;
            return Ok(Self { source: Source::open(path, &settings.spec)?, settings });
        }
        if !has_gguf_extension(&path) && !starts_as_gguf(&path) {
            let advice = "this is a file, but not GGUF; give the folder with config.json and the safetensors";
            return Err(Error::in_file(&path, advice));
        }
        let file = gguf::File::open(&path)?;
        let (settings, layout) = Settings::of_gguf(&file)?;
        let source = Source::Gguf(Box::new(Gguf::new(file, layout, blocks::parts(&settings.spec, Shard::WHOLE))?));
        Ok(Self { settings, source })
    }

    /// Seeded random weights in the shape that the text of a `config.json` describes.
    pub fn random(config_json: &str) -> Result<Self> {
        Self::with_random_weights(&JsonFile::parse(Path::new("config.json"), config_json)?, None)
    }

    fn with_random_weights(file: &JsonFile, recipe: Option<&str>) -> Result<Self> {
        let mut settings = Settings::parse(&file.fields())?;
        // MXFP4 is the one published format that no --quant makes.
        if let Some(format) = settings.format.take_if(|format| !format.is_fp4()).filter(|_| recipe.is_none()) {
            tracing::warn!("random weights are not in the config's {} format; use --quant", format.name());
        }
        Ok(Self { source: Source::Random(recipe.map(|name| Recipe::new(name, &settings.spec))), settings })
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

    /// Whether the checkpoint has a layer that drafts.
    pub fn has_mtp(&self) -> bool {
        self.mtp().is_some()
    }

    pub(crate) fn mtp(&self) -> Option<&Mtp> {
        self.settings.spec.mtp.as_deref().filter(|mtp| self.source.has(&mtp.norms[0].name))
    }

    /// The tokens that the model's makers ban from replies.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.settings.suppressed_tokens
    }

    /// What `generation_config.json` says of sampling, by its own keys.
    pub fn sampling_defaults(&self) -> &serde_json::Map<String, serde_json::Value> {
        &self.settings.sampling_defaults
    }

    /// The scheme in which the checkpoint was published (`awq`, `gptq`, `compressed-tensors`, `fp8`, `mxfp4`, `nvfp4`,
    /// or a GGUF file's type such as `q4_k_m`), if any.
    pub fn quant_method(&self) -> Option<&'static str> {
        match &self.source {
            Source::Safetensors { .. } | Source::Absent => self.settings.format.as_ref().map(Format::name),
            Source::Gguf(gguf) => gguf.quant_method(),
            Source::Random(recipe) => recipe.map(Recipe::name),
        }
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
        self.sum_over_parts(shard, |part| loaded_bytes(&self.settings, &self.source, part, quantize))
    }

    /// The names of the embedding table, and of the head if that is another.
    pub(crate) fn tables(&self) -> (&'static str, Option<&'static str>) {
        if self.settings.spec.tied_head { self.source.tie(EMBEDDING, HEAD) } else { (EMBEDDING, Some(HEAD)) }
    }

    fn has_own_head(&self) -> bool {
        !self.settings.spec.tied_head || self.source.may_be_untied(EMBEDDING, HEAD)
    }

    /// Whether the head is stored in floating point, and so may be quantized.
    pub fn has_plain_head(&self) -> bool {
        let Settings { spec, format, .. } = &self.settings;
        let head = Shard::WHOLE.table(if self.has_own_head() { HEAD } else { EMBEDDING }, spec.vocabulary, spec.hidden);
        self.source.storage(&Rectangle { exact: true, ..head }, format.as_ref()) == Storage::Plain
    }

    /// The number of those weights.
    pub fn weight_count(&self, shard: Shard) -> usize {
        self.sum_over_parts(shard, Rectangle::weight_count)
    }

    fn sum_over_parts(&self, shard: Shard, measure: impl Fn(&Rectangle) -> usize) -> usize {
        let spec = &self.settings.spec;
        if self.split(shard.ranks).is_err() {
            return 0;
        }
        let inputs = spec.layer_inputs.as_ref().map(|all| (all.table.as_str(), all.projection.rows.len()));
        let tables = [(EMBEDDING, spec.hidden)]
            .into_iter()
            .chain(self.has_own_head().then_some((HEAD, spec.hidden)))
            .chain(inputs);
        let tables = tables.map(|(name, width)| Rectangle { exact: true, ..shard.table(name, spec.vocabulary, width) });
        let parts = blocks::parts(spec, shard).chain(tables);
        parts.map(|part| measure(&part)).sum()
    }

    /// Whether the weights are random, and so good only for measuring.
    pub fn is_random(&self) -> bool {
        matches!(self.source, Source::Random(_))
    }

    /// A digest of the config and of a sample of every tensor. Copies of a model agree on it wherever they lie.
    pub fn identity(&self) -> String {
        let mut digest = Sha256::new_with_prefix(format!("{:?}", self.settings));
        self.source.sample_into(&mut digest);
        digest.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The checkpoint's tokenizer, with its own chat template or the one in the given file.
    pub fn tokenizer(&self, chat_template: Option<&Path>) -> Result<Tokenizer> {
        match &self.source {
            Source::Safetensors { folder, .. } => Tokenizer::read(folder, chat_template),
            Source::Gguf(gguf) => Tokenizer::of_gguf(&gguf.file, chat_template),
            Source::Random(_) | Source::Absent => Tokenizer::of_bytes(self.vocabulary(), chat_template),
        }
    }
}

fn has_gguf_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Some tools keep GGUF files under names of their own.
fn starts_as_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *gguf::MAGIC
}
