//! `--quant` and `--group-size`: what each matrix becomes.

use std::fmt;

use serde::{Deserialize, Serialize};
use warpline_kernels::Quant;

use crate::{Error, Result};

/// A way to quantize weights while they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    /// Symmetric, with a scale for each output.
    Int8,
    /// With a scale and a zero point for each group of inputs.
    Int4,
    /// e4m3, with a scale for each output.
    Fp8,
}

impl Scheme {
    /// What `--quant` calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
            Self::Fp8 => "fp8",
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How to quantize a model's layers while they load. The default leaves them as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quantize {
    pub scheme: Option<Scheme>,
    /// Inputs that share a scale under [`Scheme::Int4`]. By default 128, 64 or 32: the largest that divides a matrix.
    /// Under [`Scheme::Fp8`] it may be 128, for a scale for each 128 outputs and inputs.
    pub group_size: Option<usize>,
}

impl Quantize {
    pub(crate) fn is_fp8_in_blocks(self) -> bool {
        (self.scheme, self.group_size) == (Some(Scheme::Fp8), Some(128))
    }

    /// What `--quant` calls it, unless it leaves the weights as they are.
    pub fn name(self) -> Option<&'static str> {
        if self.is_fp8_in_blocks() { Some("fp8-block") } else { self.scheme.map(Scheme::name) }
    }

    /// Refuses what cannot be done to a model that was published in `method`, and whose matrices have these numbers
    /// of inputs.
    pub(crate) fn check_widths(self, method: Option<&str>, widths: &[usize]) -> Result<()> {
        if let (Some(scheme), Some(method)) = (self.name(), method) {
            return Err(Error::Options(format!(
                "--quant {scheme} would round weights that are already quantized ({method})\n  \
                 leave --quant out, or start from the unquantized model"
            )));
        }
        let Some(group) = self.group_size.filter(|_| !self.is_fp8_in_blocks()) else { return Ok(()) };
        if self.scheme != Some(Scheme::Int4) {
            return Err(Error::Options("--group-size applies only to --quant int4".to_owned()));
        }
        let fits = |group: &usize| group.is_multiple_of(32) && widths.iter().all(|width| width.is_multiple_of(*group));
        if fits(&group) {
            return Ok(());
        }
        let sizes: Vec<_> = (32..=widths[0]).step_by(32).filter(fits).map(|size| format!("{size}, ")).collect();
        Err(Error::Options(format!(
            "--group-size {group} must be a multiple of 32 that divides the model's widths, {widths:?}\n  \
             try {}leaving it out",
            if sizes.is_empty() { String::new() } else { sizes.concat() + "or " }
        )))
    }

    /// Says which layers will not get the scheme that was asked for.
    pub(crate) fn warn_of_substitutes(self, widths: &[usize]) {
        let is_substitute =
            |&width: &usize| self.scheme == Some(Scheme::Int4) && self.for_width(width) == Some(Quant::Int8);
        for width in widths.iter().copied().filter(is_substitute) {
            tracing::warn!(
                "--quant int4 needs a width that 32 divides, so the layers with {width} inputs take int8 instead, \
                 which is twice the bytes"
            );
        }
    }

    /// For a matrix with this many inputs, before it is split. One that no group divides takes int8.
    pub(crate) fn for_width(self, width: usize) -> Option<Quant> {
        let largest_group = || [128, 64, 32].into_iter().find(|&group| width.is_multiple_of(group));
        Some(match self.scheme? {
            Scheme::Int8 => Quant::Int8,
            Scheme::Fp8 => Quant::Fp8,
            Scheme::Int4 => self.group_size.or_else(largest_group).map_or(Quant::Int8, |group| Quant::Int4 { group }),
        })
    }

    pub(crate) fn bits_per_weight(self, width: usize) -> f64 {
        match self.for_width(width) {
            None => 16.0,
            Some(Quant::Fp8) if self.is_fp8_in_blocks() => FP8_BLOCK_BITS,
            Some(Quant::Int8 | Quant::Fp8) => 8.0,
            Some(Quant::Int4 { group }) => int4_bits_per_weight(group.max(32)),
        }
    }
}

/// A byte, and its share of the scale that each row keeps for a block.
const FP8_BLOCK_BITS: f64 = 8.25;

/// A 4-bit code, and its share of a group's scale and zero point.
pub(crate) fn int4_bits_per_weight(group: usize) -> f64 {
    4.0 + 32.0 / group as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn int4_takes_the_largest_group_that_divides_the_width() {
        let int4 = Quantize { scheme: Some(Scheme::Int4), group_size: None };
        for (width, group) in [(4096, 128), (576, 64), (96, 32)] {
            assert_eq!(int4.for_width(width), Some(Quant::Int4 { group }));
        }
        assert_eq!(int4.for_width(100), Some(Quant::Int8));
        assert_eq!(Quantize { group_size: Some(32), ..int4 }.for_width(4096), Some(Quant::Int4 { group: 32 }));
    }
}
