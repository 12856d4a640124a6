//! The seam between the host backends' bookkeeping and their numbers.

use std::ops::Range;

use super::cache::{Cache, Place};
use super::recurrence::Recurrence;
use super::rows::{Rope, Rows};
use crate::{Activation, Blocks, Pick, Picked, Weights};

/// All that the CPU backend and the reference compute each in their own way. Nothing here is generic, so that it is
/// compiled with this crate's optimization, and not in the caller's crate.
pub trait Arithmetic {
    type Weights;
    /// `fp4` is as in [`MatrixForm`](crate::MatrixForm).
    fn load(weights: &Weights, fp4: bool) -> Self::Weights;
    fn load_blocks(blocks: &Blocks) -> Self::Weights;
    fn bytes(weights: &Self::Weights) -> usize;
    fn row(weights: &Self::Weights, row: usize, out: &mut [f32]);
    /// The products of each input with the matrix's `rows` rows.
    fn multiply(&mut self, weights: &Self::Weights, rows: usize, input: &Rows) -> Rows;
    /// `gate = activation(gate) * up`.
    fn gate(&mut self, activation: Activation, gate: &mut [f32], up: &[f32]);
    /// RMSNorm, with weights or without.
    fn normalize(row: &mut [f32], weights: Option<&[f32]>, epsilon: f32);
    /// Turns queries and keys, in heads of `size`. The angle is rounded to f32, as it is in the models' training.
    fn rotate(rope: &Rope, heads: [&mut [f32]; 2], size: usize, position: usize);
    fn attend(&mut self, queries: &mut (dyn Iterator<Item = Query> + Send));
    fn recur(&mut self, heads: &mut (dyn Iterator<Item = Recurrence> + Send));
    fn pick(draw: Draw) -> Picked;
    /// Reads memory as fast as possible.
    fn read_all(&mut self, values: &[u64]);
}

/// The query heads of one token that share a KV head.
pub struct Query<'a> {
    pub(super) cache: &'a Cache,
    pub(super) place: Place<'a>,
    pub(super) kv_head: usize,
    pub(super) visible: Range<usize>,
    pub(super) heads: &'a [f32],
    /// One for each of the heads, or none.
    pub(super) sinks: &'a [f32],
    /// Starts as zeros.
    pub(super) out: &'a mut [f32],
}

/// A pick, with all that it is made from.
pub struct Draw<'a> {
    pub(super) logits: &'a [f32],
    pub(super) pick: &'a Pick,
    /// The tokens through `position`.
    pub(super) history: &'a mut dyn Iterator<Item = u32>,
    pub(super) position: usize,
    pub(super) mask: Option<&'a [u32]>,
}
