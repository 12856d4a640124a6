//! The launches of Gated DeltaNet.

use half::bf16;

use super::Cuda;
use super::arguments::{self, ChunkArguments, Record};
use super::buffers::Rows;
use super::compiler::Kernel;
use super::launcher::Launch;
use super::step::Step;
use crate::profile::Cost;
use crate::{DELTA_TAPS, Delta, Error, Heads, MOST_DRAFTS, Result};

/// `SIZE` in `cuda/delta.cuh`.
const SIZE: usize = 128;
/// Three of `Stage` in `cuda/delta_scan.cu`.
const SCAN_SHARED_BYTES: usize = 78 << 10;

/// The f32s that a slot takes: a `HeadState` of `cuda/delta.cuh` for each value head.
pub fn state_width(heads: Heads) -> usize {
    let (inputs, log) = (3 * (DELTA_TAPS - 1) * SIZE / 2, MOST_DRAFTS * (3 * SIZE / 2 + 4));
    heads.query * (SIZE * SIZE + inputs + log).next_multiple_of(32)
}

impl Cuda {
    pub(super) fn run_delta(
        &mut self,
        step: &Step,
        (projected, gates): (&Rows<bf16>, &Rows<f32>),
        Delta { heads, taps, decays, norm }: Delta<Self>,
        states: &Rows<f32>,
        out: &mut Rows<bf16>,
    ) -> Result<()> {
        let (Heads { query: values, kv: keys, size }, tokens) = (heads, step.shape.tokens);
        if size != SIZE {
            return Err(Error::Unsupported(format!(
                "the GPU kernels take DeltaNet heads of size {SIZE}, and this model's have {size}\n  --device cpu takes any"
            )));
        }
        let channels = heads.qkv_width();
        assert_eq!(
            [projected.count, gates.count, projected.width, gates.width, out.width, states.width],
            [tokens, tokens, channels + values * SIZE, 2 * values, values * SIZE, state_width(heads)],
            "buffers fit the heads"
        );
        assert_eq!(
            [taps.width, decays.width, norm.width],
            [DELTA_TAPS * channels, 2 * values, SIZE],
            "a layer is whole"
        );
        let tables = step.runs_on(states.memory.bytes / (4 * states.stride()));
        let layer = arguments::Delta {
            runs: step.address(tables.long.at),
            projected: projected.memory.address,
            gates: gates.memory.address,
            taps: taps.memory.address,
            decays: decays.memory.address,
            norm_weights: norm.weights.address,
            states: states.memory.address,
            out: out.rewrite(tokens).address,
            projected_stride: projected.stride() as i32,
            gate_stride: gates.stride() as i32,
            state_stride: states.stride() as i32,
            out_stride: out.stride() as i32,
            epsilon: norm.epsilon,
        };
        let launch = |name, blocks, threads| {
            Launch::new(
                Kernel::new(name).given([("KEY_HEADS", keys), ("VALUE_HEADS", values)]),
                [blocks, 1, 1],
                threads,
            )
        };
        let cost =
            |name, short| Cost::delta(name, step.spans(short).count(), step.spans(short).flatten().count(), heads);

        if step.shape.tiled {
            let queue = &self.launcher.queue;
            let arguments = ChunkArguments {
                layer,
                chunks: step.address(tables.chunks.at),
                convolved: self.scratch.splits.reserve(queue, 2 * tokens * channels)?.address,
                records: self.scratch.pieces.reserve(queue, tokens * values * size_of::<Record>())?.address,
            };
            let (prepare, finish) = (
                launch("delta_prepare", tables.chunks.count * keys, 128),
                launch("delta_finish", tables.chunks.count * values, 128),
            );
            let scan = launch("delta_scan", 2 * tables.long.count * values, 128).with_shared(SCAN_SHARED_BYTES);
            // SAFETY: the assertions above; the step lists that many runs and chunks, and the scratch was just sized.
            unsafe {
                self.launcher.launch(prepare, arguments, || Cost::moving("delta_prepare", 4 * tokens * channels))?;
                self.launcher.launch(scan, arguments, || cost("delta_scan", false))?;
                self.launcher.launch(finish, arguments, || Cost::moving("delta_finish", 3 * out.view().bytes()))?;
            }
        }
        let (layer, launch) = (
            arguments::Delta { runs: step.address(tables.short.at), ..layer },
            launch("delta_step", tables.short.count * values, 256),
        );
        // SAFETY: the assertions above, and the step lists that many runs.
        unsafe { self.launcher.launch(launch, layer, || cost("delta_step", true)) }
    }
}
