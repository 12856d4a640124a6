//! What llama.cpp's architectures have in common: GGUF keys become the config that they were converted from.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::dimensions::{MAX_HEADS, MAX_LAYERS, MAX_WIDTH};
use super::{ARCHITECTURES, Family};
use crate::Result;
use crate::json::{Fields, JsonFile};
use crate::source::gguf::{File, Layout, Names};
use crate::spec::{Keys, Op, Spec};

pub(super) struct Architecture {
    /// Its `general.architecture`.
    pub name: &'static str,
    /// Adds to the usual keys, and returns the `model_type`.
    pub config: fn(&mut Config) -> Result<&'static str>,
    /// Those that are not the [usual](NAMES) ones.
    pub names: Names,
    /// Says what else the converter did to the tensors.
    pub layout: fn(&Spec, &mut Layout),
}

const NAMES: Names = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
];

/// A config in the making. Its keys are paths with dots; the file's come without the architecture's name.
pub(super) struct Config<'a> {
    pub file: &'a File,
    pub layers: usize,
    pub head_size: usize,
    architecture: &'static str,
    values: Map<String, Value>,
    /// The file's key for each of ours, for messages.
    origins: BTreeMap<String, String>,
}

impl<'a> Config<'a> {
    pub fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.file.keys().get(&self.key(key))
    }

    /// A number that must be there.
    pub fn count(&self, key: &str, most: usize) -> Result<usize> {
        self.file.keys().require(&self.key(key), |keys, key| keys.integer(key, 1..=most))
    }

    /// A value for each layer, of a key that holds one for all or a list.
    pub fn of_layers(&self, key: &str) -> Result<Vec<Value>> {
        let each = |value: &Value| match value {
            Value::Array(list) => list.get(..self.layers).map(<[Value]>::to_vec),
            one => Some(vec![one.clone(); self.layers]),
        };
        self.file.keys().require(&self.key(key), |keys, key| keys.typed(key, "a value for each layer", each))
    }

    /// `layer_types`, from a flag for each layer that is not of full attention.
    pub fn layer_types(&mut self, key: &str, flagged: &str) -> Result<Vec<bool>> {
        let flags: Vec<_> = self.of_layers(key)?.iter().map(|flag| flag == true || flag == 1).collect();
        let types = flags.iter().map(|&flag| if flag { flagged } else { super::rope::FULL });
        self.derive("layer_types", key, types.collect::<Value>());
        Ok(flags)
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.file.find(name).is_some()
    }

    pub fn set(&mut self, ours: &str, value: impl Into<Value>) {
        let mut path = ours.split('.');
        let outer = self.values.entry(path.next().unwrap_or(ours)).or_insert(Value::Null);
        *path.fold(outer, |object, key| &mut object[key]) = value.into();
    }

    /// Sets a value that follows from a key of the file.
    pub fn derive(&mut self, ours: &str, theirs: &str, value: impl Into<Value>) {
        self.origins.insert(ours.to_owned(), self.key(theirs));
        self.set(ours, value);
    }

    /// Takes the value of a key if the file has it.
    pub fn copy(&mut self, ours: &str, theirs: &str) {
        self.origins.insert(ours.to_owned(), self.key(theirs));
        self.get(theirs).into_iter().for_each(|value| self.set(ours, value.clone()));
    }

    /// The same for a key in which zero stands for none.
    pub fn copy_nonzero(&mut self, ours: &str, theirs: &str) {
        self.derive(ours, theirs, self.get(theirs).filter(|value| value.as_f64() != Some(0.0)).cloned());
    }

    /// Takes keys that must be there, so that no family's default stands in.
    pub fn require(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        for (ours, theirs) in pairs {
            self.file.keys().require(&self.key(theirs), |keys, key| Ok(keys.get(key)))?;
            self.copy(ours, theirs);
        }
        Ok(())
    }

    /// The number of experts, how many a token takes, and their width.
    pub fn experts(&mut self, [count, chosen, width]: [&str; 3]) -> Result<()> {
        self.require(&[(count, "expert_count"), (chosen, "expert_used_count"), (width, "expert_feed_forward_length")])
    }

    /// Puts the RoPE's parameters under `object`.
    pub fn rope(&mut self, object: &str) -> Result<()> {
        let ours = |key: &str| format!("{object}.{key}");
        self.set(object, json!({"rope_theta": 10_000, "partial_rotary_factor": 1}));
        self.copy(&ours("rope_theta"), "rope.freq_base");
        let factor =
            if self.get("rope.scaling.factor").is_some() { "rope.scaling.factor" } else { "rope.scale_linear" };
        let kind = self.file.keys().text(&self.key("rope.scaling.type"))?.unwrap_or("linear");
        let has_factor = self.get(factor).is_some_and(|factor| factor.as_f64() != Some(0.0));
        if kind == "longrope" || kind != "none" && has_factor {
            self.derive(&ours("rope_type"), "rope.scaling.type", kind);
            self.copy(&ours("factor"), factor);
            // `yarn_attn_factor` may be the magnitude or a factor of it. llama.cpp reads it for none of our families.
            for key in ["beta_fast", "beta_slow", "truncate"] {
                self.copy(&ours(key), &format!("rope.scaling.yarn_{key}"));
            }
        }
        self.copy(&ours("original_max_position_embeddings"), "rope.scaling.original_context_length");
        if let Some(turned) = self.file.keys().integer(&self.key("rope.dimension_count"), 2..=self.head_size)? {
            // Whoever reads the share rounds down.
            let share = (turned as f64 / self.head_size as f64).next_up().min(1.0);
            self.derive(&ours("partial_rotary_factor"), "rope.dimension_count", share);
        }
        Ok(())
    }

    fn usual(file: &'a File, architecture: &'static str) -> Result<Self> {
        let mut config =
            Self { file, architecture, layers: 0, head_size: 0, values: Map::new(), origins: BTreeMap::new() };
        let keys = file.keys();
        // The layers that draft come last.
        let all = config.count("block_count", MAX_LAYERS)?;
        config.layers = all - keys.integer(&config.key("nextn_predict_layers"), 0..=all - 1)?.unwrap_or(0);
        let heads = config.count("attention.head_count", MAX_HEADS)?;
        let usual_size = config.count("embedding_length", MAX_WIDTH)? / heads;
        config.head_size = keys.integer(&config.key("attention.key_length"), 1..=MAX_WIDTH)?.unwrap_or(usual_size);
        keys.integer(&config.key("attention.value_length"), config.head_size..=config.head_size)?;

        config.require(&[
            ("hidden_size", "embedding_length"),
            ("max_position_embeddings", "context_length"),
            ("num_attention_heads", "attention.head_count"),
            ("num_key_value_heads", "attention.head_count"),
            ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
        ])?;
        config.copy("num_key_value_heads", "attention.head_count_kv");
        config.copy("intermediate_size", "feed_forward_length");
        config.copy("is_causal", "attention.causal");
        config.derive("num_hidden_layers", "block_count", config.layers);
        config.derive("head_dim", "attention.key_length", config.head_size);
        config.set("vocab_size", file.get("token_embd.weight")?.shape[0]);
        config.set("tie_word_embeddings", !config.has_tensor("output.weight"));
        config
            .set("attention_bias", config.has_tensor("blk.0.attn_q.bias") || config.has_tensor("blk.0.attn_qkv.bias"));
        config.set("mlp_bias", config.has_tensor("blk.0.ffn_up.bias"));
        config.rope("rope_parameters")?;
        Ok(config)
    }
}

/// The model in a GGUF file, and where its tensors are.
pub(crate) fn read(file: &File) -> Result<(&'static Family, Spec, Layout)> {
    let keys = file.keys();
    let architecture = architecture(&keys)?;
    let mut config = Config::usual(file, architecture.name)?;
    let model_type = (architecture.config)(&mut config)?;
    config.set("model_type", model_type);
    let magnitude = keys.positive(&config.key("rope.scaling.attn_factor"))?.unwrap_or(1.0) as f32;
    let config = JsonFile::of(file.path(), config.values, config.origins);
    let found = super::find(&config.fields())?;
    let mut spec = found.spec()?;
    scale_ropes(&mut spec, file, magnitude)?;

    let mut layout = Layout { names: vec![architecture.names, NAMES], ..Layout::default() };
    for op in spec.attentions().chain(spec.mtp.iter().flat_map(|mtp| mtp.spec.attentions())) {
        if let Keys::Own { key, value } = &op.keys
            && key.name != op.query.name
        {
            layout.joined.push((vec![op.query.clone(), key.clone(), value.clone()], "attn_qkv"));
        }
    }
    (architecture.layout)(&spec, &mut layout);
    Ok((found.family, spec, layout))
}

fn architecture(keys: &Fields) -> Result<&'static Architecture> {
    if keys.text("general.type")?.is_some_and(|kind| kind != "model") {
        return Err(keys.refuse("general.type", "give the file of the language model itself"));
    }
    if let Some(key) = keys.keys().filter(|key| key.starts_with("prism.hadamard.")).min() {
        return Err(keys.refuse(key, "rotated weights are not supported"));
    }
    let name = keys.require("general.architecture", Fields::text)?;
    ARCHITECTURES.iter().find(|known| known.name == name).ok_or_else(|| {
        let names: Vec<_> = ARCHITECTURES.iter().map(|known| known.name).collect();
        keys.refuse("general.architecture", format!("the supported architectures are {}", names.join(", ")))
    })
}

/// Llama 3's scaling and Gemma 4's standing pairs are only a tensor of divisors, for the layers of full attention.
fn scale_ropes(spec: &mut Spec, file: &File, magnitude: f32) -> Result<()> {
    for block in &mut spec.blocks {
        let Op::Attention(op) = &mut block.op else { continue };
        op.rope.magnitude *= magnitude;
        let Some(tensor) = file.find("rope_freqs.weight").filter(|_| op.window.is_none()) else { continue };
        let divisors = tensor.shaped(&[op.rope.frequencies.len()])?.floats()?;
        if divisors.iter().any(|&divisor| divisor < 1e-30) {
            return Err(tensor.refuse("must be positive"));
        }
        op.rope.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
    }
    Ok(())
}
