//! The frequencies of the rotary embedding, under each kind of scaling.

use std::f64::consts::TAU;

use super::{FULL, MAX_POSITIONS, SLIDING};
use crate::Result;
use crate::json::Fields;

/// A rotary embedding, as a backend takes it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians per position, for each pair of a head's values.
    pub frequencies: Vec<f32>,
    pub magnitude: f32,
    /// The positions that it is meant to cover.
    pub context_tokens: usize,
    /// The positions that it may be asked to cover.
    pub longest_context_tokens: usize,
}

impl Rope {
    /// The embedding of the layers of one type.
    pub fn parse(config: &Fields, layer_type: &str, positions: usize, head_size: usize) -> Result<Self> {
        let own = parameters(config, layer_type)?;
        let mut base = None;
        for fields in own.iter().chain([config]) {
            base = base.or(fields.positive("rope_theta")?);
            if base.is_some_and(|base| base <= 1.0) {
                return Err(fields.refuse("rope_theta", "it must be above 1"));
            }
            if fields.number("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
                return Err(fields.refuse("partial_rotary_factor", "rotating a part of each head is not supported"));
            }
        }
        let base = base.unwrap_or(10_000.0);
        let plain: Vec<_> = (0..head_size / 2).map(|pair| base.powf(-2.0 * pair as f64 / head_size as f64)).collect();
        let scaling = match own {
            Some(own) => Scaling::parse(config, &own, base, &plain, positions)?,
            None => Scaling::uniform(1.0, plain.len()),
        };
        let scaled = |(plain, share): (&f64, &f64)| (plain * (1.0 - share) + plain / scaling.factor * share) as f32;
        let context_tokens = positions.max(scaling.stretched_tokens);
        // Configs with linear scaling give the length from before it or from after it, and do not say which.
        let is_linear = scaling.slowed_share.iter().all(|&share| share == 1.0);
        let reach = if is_linear { (positions as f64 * scaling.factor) as usize } else { 0 };
        Ok(Self {
            frequencies: plain.iter().zip(&scaling.slowed_share).map(scaled).collect(),
            magnitude: scaling.magnitude as f32,
            context_tokens,
            longest_context_tokens: context_tokens.max(reach),
        })
    }
}

/// `rope_scaling` is the older name and wins. Either may hold a set of parameters for each layer type.
fn parameters<'a>(config: &Fields<'a>, layer_type: &str) -> Result<Option<Fields<'a>>> {
    let older = config.object("rope_scaling")?.filter(|fields| fields.keys().next().is_some());
    match older.or(config.object("rope_parameters")?) {
        Some(nested) if nested.has(FULL) || nested.has(SLIDING) => nested.require(layer_type, Fields::object).map(Some),
        flat => Ok(flat),
    }
}

/// Every kind of scaling blends each frequency with the same one slowed by a factor.
struct Scaling {
    factor: f64,
    /// For each frequency, from 0 (kept) to 1 (divided by the factor).
    slowed_share: Vec<f64>,
    magnitude: f64,
    /// The context that the scaling itself promises, or zero.
    stretched_tokens: usize,
}

impl Scaling {
    fn uniform(factor: f64, pairs: usize) -> Self {
        Self { factor, slowed_share: vec![1.0; pairs], magnitude: 1.0, stretched_tokens: 0 }
    }

    fn parse(config: &Fields, own: &Fields, base: f64, plain: &[f64], positions: usize) -> Result<Self> {
        let original = |fields: &Fields| fields.integer("original_max_position_embeddings", 1..=MAX_POSITIONS);
        let original = original(config)?.or(original(own)?).unwrap_or(positions) as f64;
        let key = if own.get("rope_type").is_some() { "rope_type" } else { "type" };
        match own.text(key)? {
            None if own.get("factor").is_some() => Err(own.refuse("rope_type", "a `factor` needs a kind of scaling")),
            None | Some("default") => Ok(Self::uniform(1.0, plain.len())),
            Some("linear") => Ok(Self::uniform(own.require("factor", Fields::positive)?, plain.len())),
            Some("llama3") => Self::llama3(own, plain, original),
            Some("yarn") => Self::yarn(own, base, plain.len(), original, positions as f64),
            Some(_) => Err(own.refuse(key, "the supported kinds of RoPE are default, linear, llama3 and yarn")),
        }
    }

    /// Ramps by how many turns a frequency makes in the original context.
    fn llama3(own: &Fields, plain: &[f64], original: f64) -> Result<Self> {
        let low = own.require("low_freq_factor", Fields::positive)?;
        let high = own.require("high_freq_factor", Fields::positive)?;
        if high < low {
            return Err(own.refuse("high_freq_factor", "it must not be below `low_freq_factor`"));
        }
        let share = |frequency: &f64| match original * frequency / TAU {
            turns if turns >= high => 0.0,
            turns if turns <= low => 1.0,
            turns => (high - turns) / (high - low),
        };
        let factor = own.require("factor", Fields::positive)?;
        Ok(Self { factor, slowed_share: plain.iter().map(share).collect(), magnitude: 1.0, stretched_tokens: 0 })
    }

    /// Ramps by a frequency's index, between those that make `beta_fast` and `beta_slow` turns.
    fn yarn(own: &Fields, base: f64, pairs: usize, original: f64, positions: f64) -> Result<Self> {
        let factor = own.positive("factor")?.unwrap_or(positions / original);
        let nonzero = |key| own.number(key).map(|value| value.filter(|&value| value >= 1e-30));
        let pair_with = |turns: f64| pairs as f64 * (original / (turns * TAU)).ln() / base.ln();
        let mut low = pair_with(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with(nonzero("beta_slow")?.unwrap_or(1.0));
        if own.flag("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(2.0 * pairs as f64 - 1.0));
        let span = if low == high { 0.001 } else { high - low };

        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let magnitude = match (own.positive("attention_factor")?, nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(given), ..) => given,
            (None, Some(above), Some(below)) => gain(above) / gain(below),
            _ => gain(1.0),
        };
        Ok(Self {
            factor,
            slowed_share: (0..pairs).map(|pair| ((pair as f64 - low) / span).clamp(0.0, 1.0)).collect(),
            magnitude,
            stretched_tokens: (original * factor) as usize,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::Value;

    use super::*;
    use crate::json::JsonFile;

    #[test]
    fn frequencies_are_those_of_transformers() {
        for line in include_str!("../../../tests/fixtures/rope.jsonl").lines() {
            let case: Value = serde_json::from_str(line).unwrap();
            let config = JsonFile::parse(Path::new("config.json"), &case["config"].to_string()).unwrap();
            let rope = Rope::parse(&config.fields(), FULL, 2048, 64).unwrap();
            let expected = case["frequencies"].as_array().unwrap();
            assert_eq!(rope.frequencies.len(), expected.len());
            for (ours, theirs) in rope.frequencies.iter().zip(expected).chain([(&rope.magnitude, &case["magnitude"])]) {
                // transformers computes them in f32.
                let ratio = f64::from(*ours) / theirs.as_f64().unwrap();
                assert!((ratio - 1.0).abs() < 1e-5, "{}: {ours} against {theirs}", case["config"]);
            }
        }
    }
}
