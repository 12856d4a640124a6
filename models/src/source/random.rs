//! Seeded weights, a function of each tensor's name.

use warpline_kernels::{BlockType, Blocks, Values};

use crate::shard::Rectangle;
use crate::spec::{EMBEDDING, HEAD, Op, Spec};

/// A published format for random weights to be in.
#[derive(Clone, Copy)]
pub(crate) enum Recipe {
    Nvfp4,
    Q4KM { layers: usize, tied_head: bool },
}

impl Recipe {
    pub const NAMES: [&str; 2] = ["nvfp4", "q4_k_m"];

    /// By one of the [names](Self::NAMES).
    pub fn new(name: &str, spec: &Spec) -> Self {
        let layers = spec.ops().filter(|op| matches!(op, Op::Attention(_) | Op::Delta(_))).count();
        if name == Self::Nvfp4.name() { Self::Nvfp4 } else { Self::Q4KM { layers, tied_head: spec.tied_head } }
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[usize::from(matches!(self, Self::Q4KM { .. }))]
    }

    /// `None` for a part that stays plain. Q4_K_M is the mixture that `llama-quantize` makes.
    pub(super) fn kind(self, part: &Rectangle) -> Option<BlockType> {
        let is_table = part.name == HEAD || part.name.starts_with(EMBEDDING);
        if part.exact && !is_table || !part.shape[1].is_multiple_of(Blocks::CUT) {
            return None;
        }
        let Self::Q4KM { layers, tied_head } = self else { return (!is_table).then_some(BlockType::NVFP4) };
        let is_finer = match part.name.split('.').nth(2).and_then(|layer| layer.parse::<usize>().ok()) {
            Some(layer) => {
                ["v_proj", "qkv_proj", "down_proj", "w2"].iter().any(|end| part.name.ends_with(end))
                    && (!(layers / 8..7 * layers / 8).contains(&layer) || (layer - layers / 8) % 3 == 2)
            }
            None => part.name == HEAD || tied_head && is_table,
        };
        Some(match (is_finer, part.shape[1].is_multiple_of(BlockType::Q4_K.weights())) {
            (false, true) => BlockType::Q4_K,
            (true, true) => BlockType::Q6_K,
            (false, false) => BlockType::Q5_0,
            (true, false) => BlockType::Q8_0,
        })
    }
}

pub(super) fn matrix(part: &Rectangle) -> Values<'static> {
    Values::Random { seed: seed(&part.name), deviation: deviation(part), first_row: part.rows.start }
}

pub(super) fn blocks(part: &Rectangle, kind: BlockType) -> crate::Result<Blocks<'static>> {
    let kept = Vec::from([part.columns.clone()]);
    super::check_cut(&part.name, &kept)?;
    Ok(Blocks::random(kind, seed(&part.name), deviation(part), part.rows.clone(), part.shape[1], kept))
}

/// Every product reads a normed input or a bounded function of one, so with a deviation of `gain / sqrt(inputs)` its
/// outputs are about `gain` in size, and the stream grows only as the square root of the depth.
fn deviation(part: &Rectangle) -> f32 {
    let gain = match part.name.rsplit('.').next() {
        // Logits spread over a few nats, as a trained model's do.
        Some("embed_tokens" | "lm_head") => 2.0,
        // Attention averages over tokens. At full strength it makes them all alike in a deep model.
        Some("o_proj" | "out_proj") => 0.25,
        _ => 1.0,
    };
    gain / (part.shape[1] as f32).sqrt()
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
