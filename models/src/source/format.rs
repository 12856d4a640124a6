//! `quantization_config`: which published scheme a checkpoint is in.

use std::path::Path;

use serde_json::Value;
use warpline_kernels::BlockType;

use super::Storage;
use crate::Result;
use crate::json::{Fields, JsonFile, whole};
use crate::quantize::int4_bits_per_weight;

pub(crate) const MODEL_OPT_FILE: &str = "hf_quant_config.json";

/// A tile that reaches across the whole matrix in this direction.
const ALL: usize = usize::MAX;

/// How a checkpoint's linear layers are stored. A layer that was left unquantized is told by its tensors.
#[derive(Clone, Debug)]
pub(crate) struct Format {
    pub(super) method: Method,
    /// The rows and columns that one scale may cover. The shape of a layer's scales says which it uses.
    pub(super) tiles: Vec<[usize; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Awq,
    Gptq {
        zeros: GptqZeros,
        desc_act: bool,
    },
    /// Packed 4-bit layers, NVFP4 layers, FP8 layers, or some of each.
    CompressedTensors {
        int4: bool,
        nvfp4: bool,
        /// Whether the 4-bit layers have zero points. `None` if only some do, and their tensors tell which.
        zero_points: Option<bool>,
    },
    Fp8,
    /// Of stacked experts alone.
    Mxfp4,
    /// NVFP4 layers, FP8 layers, or some of each.
    ModelOpt {
        nvfp4: bool,
    },
}

/// How GPTQ's zero points are stored. The first version of the format has each less one, and its writers differ in
/// what a zero point of 0 does to its neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GptqZeros {
    /// `gptq_v2`.
    Plain,
    /// AutoGPTQ reads each by itself, and 15 as 0.
    EachLessOne,
    /// GPTQModel subtracts from the whole word, so a 0 borrows from the next: 0 and 5 are stored as 15 and 3.
    WordLessOnes,
    /// One of those two, so a word is read only if they agree on it.
    Unsure,
}

impl Format {
    pub fn parse(config: &Fields) -> Result<Option<Self>> {
        let Some(fields) = config.object("quantization_config")?.or(config.object("compression_config")?) else {
            return Ok(None);
        };
        let format = match fields.text("quant_method")?.map(str::to_ascii_lowercase).as_deref() {
            Some("awq") => awq(&fields),
            Some("gptq") => gptq(&fields),
            Some("compressed-tensors" | "compressed_tensors") => return compressed_tensors(&fields),
            Some("mxfp4") => Ok(Format { method: Method::Mxfp4, tiles: Vec::new() }),
            Some("modelopt" | "modelopt_fp4" | "modelopt_mixed") => model_opt(&fields),
            None if fields.has("quant_algo") => model_opt(&fields),
            Some("fp8" | "fbgemm_fp8") => fp8(&fields),
            _ => Err(fields.refuse(
                "quant_method",
                "the supported methods are awq, gptq, compressed-tensors, fp8, mxfp4 and modelopt",
            )),
        };
        format.map(Some)
    }

    /// What ModelOpt's own file says, which is all that its older exports have.
    pub fn read_model_opt(folder: &Path) -> Result<Option<Self>> {
        let file = JsonFile::read(&folder.join(MODEL_OPT_FILE))?;
        file.map(|file| model_opt(&file.fields().object("quantization")?.unwrap_or(file.fields()))).transpose()
    }

    pub fn has_nvfp4(&self) -> bool {
        matches!(self.method, Method::CompressedTensors { nvfp4: true, .. } | Method::ModelOpt { nvfp4: true })
    }

    pub fn name(&self) -> &'static str {
        match self.method {
            _ if self.has_nvfp4() => "nvfp4",
            Method::Awq => "awq",
            Method::Gptq { .. } => "gptq",
            Method::CompressedTensors { .. } => "compressed-tensors",
            Method::Fp8 | Method::ModelOpt { .. } => "fp8",
            Method::Mxfp4 => "mxfp4",
        }
    }

    pub fn is_fp4(&self) -> bool {
        self.method == Method::Mxfp4
    }

    /// That of most layers, for a guess before the tensors are there.
    pub(super) fn usual_storage(&self) -> Storage {
        match self.method {
            _ if self.has_nvfp4() => Storage::Blocks(BlockType::NVFP4),
            Method::Fp8 | Method::ModelOpt { .. } | Method::CompressedTensors { int4: false, .. } => Storage::Fp8,
            _ => Storage::Packed,
        }
    }

    /// Of its four-bit integers, or of MXFP4.
    pub fn bits_per_weight(&self) -> f64 {
        if self.is_fp4() { 4.25 } else { int4_bits_per_weight(self.tiles.first().map_or(ALL, |tile| tile[1])) }
    }
}

fn awq(fields: &Fields) -> Result<Format> {
    let only = "only 4-bit AWQ in the gemm layout, with zero points, is supported";
    expect_bits(fields, &["bits", "w_bit"], 4, only)?;
    expect_name(fields, &["version", "format", "checkpoint_format"], &["gemm"], only)?;
    if fields.flag("zero_point")? == Some(false) {
        return Err(fields.refuse("zero_point", only));
    }
    if fields.text("backend")? == Some("llm-awq") {
        return Err(fields.refuse("backend", only));
    }
    let key = if fields.has("q_group_size") { "q_group_size" } else { "group_size" };
    Ok(Format { method: Method::Awq, tiles: vec![[1, group_size(fields, key)?.unwrap_or(128)]] })
}

fn gptq(fields: &Fields) -> Result<Format> {
    let only = "only 4-bit GPTQ in the gptq and gptq_v2 formats is supported";
    expect_bits(fields, &["bits"], 4, only)?;
    expect_name(fields, &["checkpoint_format", "format"], &["gptq", "gptq_v2"], only)?;
    if fields.flag("is_marlin_format")? == Some(true) {
        return Err(fields.refuse("is_marlin_format", only));
    }
    let layout = fields.text("checkpoint_format")?.or(fields.text("format")?);
    let is_v2 = layout.is_some_and(|name| name.eq_ignore_ascii_case("gptq_v2"));
    let zeros = if is_v2 { GptqZeros::Plain } else { first_version_zeros(fields) };
    let mut tiles = vec![[1, group_size(fields, "group_size")?.unwrap_or(128)]];
    // `dynamic` maps patterns of layer names to settings of their own.
    if let Some(dynamic) = fields.object("dynamic")? {
        for pattern in dynamic.keys().filter(|pattern| !pattern.starts_with("-:")) {
            let own = dynamic.require(pattern, Fields::object)?;
            expect_bits(&own, &["bits"], 4, only)?;
            tiles.extend(group_size(&own, "group_size")?.map(|group| [1, group]));
        }
    }
    Ok(Format { method: Method::Gptq { zeros, desc_act: fields.flag("desc_act")?.unwrap_or(false) }, tiles })
}

/// GPTQModel signs its files in `meta.quantizer`, with one `name:version` or a list of them.
fn first_version_zeros(fields: &Fields) -> GptqZeros {
    /// The last release known to borrow. Code that does not has been published since.
    const LAST_KNOWN: [u32; 2] = [7, 7];
    let writers = match fields.get("meta").map(|meta| &meta["quantizer"]) {
        Some(Value::Array(writers)) => writers.iter().collect(),
        writer => Vec::from_iter(writer),
    };
    let mut writers = writers.into_iter().filter_map(|writer| writer.as_str()?.split_once(':'));
    let Some((_, version)) = writers.find(|(name, _)| name.eq_ignore_ascii_case("gptqmodel")) else {
        return GptqZeros::EachLessOne;
    };
    let version: Vec<u32> = version.split('.').take(2).map_while(|number| number.parse().ok()).collect();
    if !version.is_empty() && version[..] <= LAST_KNOWN[..] { GptqZeros::WordLessOnes } else { GptqZeros::Unsure }
}

fn fp8(fields: &Fields) -> Result<Format> {
    expect_name(fields, &["fmt"], &["e4m3"], "only e4m3 FP8 is supported")?;
    let block = block_size(fields, "weight_block_size")?.unwrap_or([128, 128]);
    Ok(Format { method: Method::Fp8, tiles: vec![block, [1, ALL], [ALL, ALL]] })
}

fn model_opt(fields: &Fields) -> Result<Format> {
    let only = "of ModelOpt's algorithms only NVFP4 in groups of 16 and FP8 are supported";
    let known = ["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MIXED_PRECISION"];
    let mut all = vec![fields.object("quantization")?.unwrap_or(fields.clone())];
    if let Some(layers) = all[0].object("quantized_layers")? {
        all.extend(layers.keys().map(|name| layers.require(name, Fields::object)).collect::<Result<Vec<_>>>()?);
    }
    let mut nvfp4 = false;
    for own in &all {
        expect_name(own, &["quant_algo"], &known, only)?;
        let algorithm = own.text("quant_algo")?.unwrap_or_default().to_ascii_uppercase();
        if algorithm.ends_with("NVFP4") {
            expect_bits(own, &["group_size"], 16, only)?;
        }
        nvfp4 |= algorithm.ends_with("NVFP4") || algorithm == "MIXED_PRECISION" && all.len() == 1;
    }
    Ok(Format { method: Method::ModelOpt { nvfp4 }, tiles: vec![[ALL, ALL], [1, ALL], [128, 128]] })
}

/// `None` if only activations or the KV cache are quantized.
fn compressed_tensors(fields: &Fields) -> Result<Option<Format>> {
    let only = "of the compressed-tensors schemes only W4A16, NVFP4 and FP8 are supported";
    let layouts = ["pack-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision"];
    if let Some(sparsity) = fields.object("sparsity_config")? {
        expect_name(&sparsity, &["format"], &["dense"], "sparse storage is not supported")?;
    }
    if fields.object("transform_config")?.is_some_and(|transforms| transforms.keys().next().is_some()) {
        return Err(fields.refuse("transform_config", "rotated weights are not supported"));
    }

    let mut groups = Vec::new();
    if let Some(listed) = fields.object("config_groups")? {
        for name in listed.keys() {
            let group = listed.require(name, Fields::object)?;
            groups.extend(group.object("weights")?.map(|weights| (group, weights)));
        }
    }
    if groups.is_empty() {
        return Ok(None);
    }
    expect_name(fields, &["format"], &layouts, only)?;
    let (mut tiles, mut int4_zero_points, mut nvfp4) = (Vec::new(), Vec::new(), false);
    for (group, weights) in groups {
        expect_name(&group, &["format"], &layouts, only)?;
        expect_name(&weights, &["type"], &["int", "float"], only)?;
        let is_fp8 = weights.text("type")?.is_some_and(|kind| kind.eq_ignore_ascii_case("float"));
        if is_fp8 && weights.get("num_bits").and_then(whole) == Some(4) {
            expect_name(&weights, &["strategy"], &["tensor_group"], only)?;
            expect_bits(&weights, &["group_size"], 16, only)?;
            nvfp4 = true;
            continue;
        }
        expect_bits(&weights, &["num_bits"], if is_fp8 { 8 } else { 4 }, only)?;
        let symmetric = weights.flag("symmetric")?.unwrap_or(true);
        if is_fp8 && !symmetric {
            return Err(weights.refuse("symmetric", "FP8 with zero points is not supported"));
        }
        if !is_fp8 && group.get("input_activations").is_some() {
            return Err(group.refuse("input_activations", only));
        }
        int4_zero_points.extend((!is_fp8).then_some(!symmetric));
        tiles.push(match (weights.text("strategy")?, group_size(&weights, "group_size")?) {
            (Some("group") | None, Some(group)) => [1, group],
            (Some("channel"), _) => [1, ALL],
            (Some("tensor") | None, _) => [ALL, ALL],
            (Some("block"), _) => weights.require("block_structure", block_size)?,
            _ => return Err(weights.refuse("strategy", "a scale must cover a tensor, a channel, a group or a block")),
        });
    }
    let zero_points = int4_zero_points.first().copied().filter(|first| !int4_zero_points.contains(&!first));
    let method = Method::CompressedTensors { int4: !int4_zero_points.is_empty(), nvfp4, zero_points };
    Ok(Some(Format { method, tiles }))
}

/// Refuses any of `keys` that is there with another value.
fn expect_bits(fields: &Fields, keys: &[&str], bits: usize, why: &str) -> Result<()> {
    match keys.iter().find(|key| fields.get(key).is_some_and(|value| whole(value) != Some(bits))) {
        Some(key) => Err(fields.refuse(key, why)),
        None => Ok(()),
    }
}

/// Refuses any of `keys` that is there with none of `names`.
fn expect_name(fields: &Fields, keys: &[&str], names: &[&str], why: &str) -> Result<()> {
    for key in keys {
        if fields.text(key)?.is_some_and(|value| !names.iter().any(|name| name.eq_ignore_ascii_case(value))) {
            return Err(fields.refuse(key, why));
        }
    }
    Ok(())
}

fn group_size(fields: &Fields, key: &str) -> Result<Option<usize>> {
    fields.typed(key, "a positive whole number, or -1 for whole rows", |value| match value.as_f64() {
        Some(-1.0) => Some(ALL),
        _ => whole(value).filter(|&size| size > 0),
    })
}

fn block_size(fields: &Fields, key: &str) -> Result<Option<[usize; 2]>> {
    let side = |value: &Value| whole(value).filter(|&size| size > 0);
    fields.typed(key, "a list of two sizes", |value| match value.as_array()?.as_slice() {
        [rows, columns] => Some([side(rows)?, side(columns)?]),
        _ => None,
    })
}
