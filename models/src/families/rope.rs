//! The frequencies of the rotary embedding, under each kind of scaling.

use std::f64::consts::TAU;

use crate::Result;
use crate::json::Fields;
use crate::spec::Rope;

pub(super) const MAX_POSITIONS: usize = 1 << 30;
pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";

/// Where a config describes the embedding of one type of layer.
pub(super) struct Keys<'a> {
    pub config: &'a Fields<'a>,
    pub own: Option<Fields<'a>>,
    /// The config's key for the base, if `own` has none.
    pub base: &'static str,
}

impl<'a> Keys<'a> {
    /// `rope_scaling` is the older name and wins. Either may hold a set of parameters for each layer type.
    pub fn of_layer(config: &'a Fields<'a>, window: Option<usize>) -> Result<Self> {
        let older = config.object("rope_scaling")?.filter(|fields| fields.keys().next().is_some());
        let own = match older.or(config.object("rope_parameters")?) {
            Some(nested) if nested.has(FULL) || nested.has(SLIDING) => {
                Some(nested.require(if window.is_some() { SLIDING } else { FULL }, Fields::object)?)
            }
            flat => flat,
        };
        Ok(Self { config, own, base: "rope_theta" })
    }

    /// For a family that pairs the two halves of a whole head.
    pub fn whole_head(&self, positions: usize, head_size: usize) -> Result<Rope> {
        if self.kind()? == Some("proportional") {
            // The pairs are those of the whole head, and the slower ones stand still.
            let (turning, factor) = (self.rotated(head_size)? / 2, self.own("factor")?.unwrap_or(1.0));
            let plain = self.plain(head_size)?.into_iter().enumerate();
            return Ok(unscaled(
                plain.map(|(pair, plain)| if pair < turning { plain / factor } else { 0.0 }),
                positions,
            ));
        }
        for fields in self.own.iter().chain([self.config]) {
            if fields.number("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
                return Err(fields.refuse("partial_rotary_factor", "this family does not rotate a part of each head"));
            }
        }
        self.scaled(positions, head_size)
    }

    /// For a family that turns a head's first values.
    pub fn part_of_head(&self, positions: usize, head_size: usize) -> Result<Rope> {
        self.scaled(positions, self.rotated(head_size)?)
    }

    /// The same for one that may have lists of factors for short and long contexts.
    pub fn longrope(&self, positions: usize, head_size: usize) -> Result<Rope> {
        let rotated = self.rotated(head_size)?;
        let (Some(own), Some("longrope" | "su" | "yarn")) = (&self.own, self.kind()?) else {
            return self.scaled(positions, rotated);
        };
        let plain = self.plain(rotated)?;
        let list = |key| {
            let kind = format!("a list of {} positive numbers", plain.len());
            let factors = |list: &serde_json::Value| {
                let factors = list.as_array().filter(|list| list.len() == plain.len())?.iter();
                factors.map(|factor| factor.as_f64().filter(|&factor| factor >= 1e-30)).collect::<Option<Vec<_>>>()
            };
            let factors = own.require(key, |own, key| own.typed(key, &kind, factors))?;
            Ok::<_, crate::Error>(unscaled(plain.iter().zip(factors).map(|(plain, factor)| plain / factor), positions))
        };
        let original = original_positions(self.config, own, positions)?;
        let factor = own.positive("factor")?.unwrap_or(positions as f64 / original as f64).max(1.0);
        let usual = (1.0 + factor.ln() / (original.max(2) as f64).ln()).sqrt();
        let magnitude = own.positive("attention_factor")?.unwrap_or(usual) as f32;
        Ok(Rope { short: Some((original, list("short_factor")?.frequencies)), magnitude, ..list("long_factor")? })
    }

    fn kind(&self) -> Result<Option<&'a str>> {
        self.own.as_ref().map_or(Ok(None), |own| own.text(kind_key(own)))
    }

    fn own(&self, key: &str) -> Result<Option<f64>> {
        self.own.as_ref().map_or(Ok(None), |own| own.positive(key))
    }

    /// The values of a head that turn.
    fn rotated(&self, head_size: usize) -> Result<usize> {
        const KEY: &str = "partial_rotary_factor";
        let fields = self.own.as_ref().filter(|own| own.get(KEY).is_some()).unwrap_or(self.config);
        let rotated = (fields.positive(KEY)?.unwrap_or(1.0) * head_size as f64) as usize;
        if !(2..=head_size).contains(&rotated) || !rotated.is_multiple_of(2) {
            return Err(fields.refuse(KEY, format!("it must leave an even number of a head's {head_size} values")));
        }
        Ok(rotated)
    }

    fn base(&self) -> Result<f64> {
        for (fields, key) in self.own.iter().map(|own| (own, "rope_theta")).chain([(self.config, self.base)]) {
            match fields.positive(key)? {
                Some(..=1.0) => return Err(fields.refuse(key, "it must be above 1")),
                Some(base) => return Ok(base),
                None => {}
            }
        }
        Ok(10_000.0)
    }

    fn plain(&self, rotated: usize) -> Result<Vec<f64>> {
        let base = self.base()?;
        Ok((0..rotated / 2).map(|pair| base.powf(-2.0 * pair as f64 / rotated as f64)).collect())
    }

    fn scaled(&self, positions: usize, rotated: usize) -> Result<Rope> {
        let plain = self.plain(rotated)?;
        let scaling = match &self.own {
            Some(own) => Scaling::parse(self.config, own, self.base()?, &plain, positions)?,
            None => Scaling::uniform(1.0, plain.len()),
        };
        let scaled = |(plain, share): (&f64, &f64)| plain * (1.0 - share) + plain / scaling.factor * share;
        let context_tokens = positions.max(scaling.stretched_tokens);
        // Configs with linear scaling give the length from before it or from after it, and do not say which.
        let is_linear = scaling.slowed_share.iter().all(|&share| share == 1.0);
        let reach = if is_linear { (positions as f64 * scaling.factor) as usize } else { 0 };
        Ok(Rope {
            magnitude: scaling.magnitude as f32,
            longest_context_tokens: context_tokens.max(reach),
            ..unscaled(plain.iter().zip(&scaling.slowed_share).map(scaled), context_tokens)
        })
    }
}

fn unscaled(frequencies: impl Iterator<Item = f64>, context_tokens: usize) -> Rope {
    let frequencies = frequencies.map(|frequency| frequency as f32).collect();
    Rope { frequencies, short: None, magnitude: 1.0, context_tokens, longest_context_tokens: context_tokens }
}

fn kind_key(own: &Fields) -> &'static str {
    if own.get("rope_type").is_some() { "rope_type" } else { "type" }
}

fn original_positions(config: &Fields, own: &Fields, positions: usize) -> Result<usize> {
    let original = |fields: &Fields| fields.integer("original_max_position_embeddings", 1..=MAX_POSITIONS);
    Ok(original(config)?.or(original(own)?).unwrap_or(positions))
}

/// A kind of scaling that blends each frequency with the same one slowed by a factor.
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
        let (original, key) = (original_positions(config, own, positions)? as f64, kind_key(own));
        match own.text(key)? {
            None if own.get("factor").is_some() => Err(own.refuse("rope_type", "a `factor` needs a kind of scaling")),
            None | Some("default") => Ok(Self::uniform(1.0, plain.len())),
            Some("linear") => Ok(Self::uniform(own.require("factor", Fields::positive)?, plain.len())),
            Some("llama3") => Self::llama3(own, plain, original),
            Some("yarn") => Self::yarn(own, base, plain.len(), original, positions as f64),
            Some(_) => Err(own.refuse(
                key,
                "the supported kinds of RoPE are default, linear, llama3, yarn, proportional and, for Phi, longrope",
            )),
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

    /// transformers computes them in f32.
    fn assert_close(frequencies: &[f32], magnitude: f32, case: &Value) {
        let expected = case["frequencies"].as_array().unwrap();
        assert_eq!(frequencies.len(), expected.len());
        for (&ours, theirs) in frequencies.iter().zip(expected).chain([(&magnitude, &case["magnitude"])]) {
            let theirs = theirs.as_f64().unwrap();
            assert!((f64::from(ours) - theirs).abs() <= 1e-5 * theirs, "{}: {ours} against {theirs}", case["config"]);
        }
    }

    #[test]
    fn published_models_turn_as_in_transformers() {
        for line in include_str!("../../../tests/fixtures/rope-published.jsonl").lines() {
            let case: Value = serde_json::from_str(line).unwrap();
            let config = JsonFile::parse(Path::new("config.json"), &case["config"].to_string()).unwrap();
            let spec = crate::families::find(&config.fields()).unwrap().spec().unwrap();
            let [layer, context] = ["layer", "context_tokens"].map(|key| case[key].as_u64().unwrap() as usize);
            let rope = &spec.attentions().nth(layer).unwrap().rope;
            assert_close(rope.frequencies_for(context), rope.magnitude, &case);
        }
    }

    #[test]
    fn frequencies_are_those_of_transformers() {
        for line in include_str!("../../../tests/fixtures/rope.jsonl").lines() {
            let case: Value = serde_json::from_str(line).unwrap();
            let config = JsonFile::parse(Path::new("config.json"), &case["config"].to_string()).unwrap();
            let rope = Keys::of_layer(&config.fields(), None).unwrap().whole_head(2048, 64).unwrap();
            assert_close(&rope.frequencies, rope.magnitude, &case);
        }
    }
}
