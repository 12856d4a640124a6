//! Seeded weights, a function of each tensor's name.

use warpline_kernels::Values;

use crate::shard::Rectangle;

/// Every product reads a normed input or a bounded function of one, so with a deviation of `gain / sqrt(inputs)` its
/// outputs are about `gain` in size, and the stream grows only as the square root of the depth.
pub(super) fn matrix(part: &Rectangle) -> Values<'static> {
    let gain = match part.name.rsplit('.').next() {
        // Logits spread over a few nats, as a trained model's do.
        Some("embed_tokens" | "lm_head") => 2.0,
        // Attention averages over tokens. At full strength it makes them all alike in a deep model.
        Some("o_proj" | "out_proj") => 0.25,
        _ => 1.0,
    };
    let deviation = gain / (part.shape[1] as f32).sqrt();
    Values::Random { seed: seed(&part.name), deviation, first_row: part.rows.start }
}

/// Norm weights or a bias: uniform within 0.125 of `centre`.
pub(super) fn vector(name: &str, length: usize, centre: f32) -> Vec<f32> {
    let mut state = seed(name);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        centre + f32::from((state >> 56) as i8) / 1024.0
    };
    (0..length).map(|_| next()).collect()
}

/// FNV-1a.
fn seed(name: &str) -> u64 {
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}
