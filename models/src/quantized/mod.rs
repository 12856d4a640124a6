//! Quantized weights: those that `--quant` asks for while loading, and those that checkpoints are published with.

mod format;
mod on_load;
mod unpack;

pub(crate) use format::Format;
pub use on_load::{Quantize, Scheme};

/// A 4-bit code, and its share of a group's scale and zero point.
fn int4_bits_per_weight(group: usize) -> f64 {
    4.0 + 32.0 / group as f64
}
