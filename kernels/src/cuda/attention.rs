//! The launches of attention.

use half::bf16;

use super::Cuda;
use super::arguments::{Layer, PrefillArguments, SplitArguments};
use super::buffers::{Rows, View};
use super::compiler::Kernel;
use super::driver::Allocation;
use super::kv::{Kv, cached_size};
use super::launcher::Launch;
use super::matrix::Matrix;
use super::step::Step;
use super::tiles::head_blocks;
use crate::profile::Cost;
use crate::{Attend, AttentionForm, Error, Input, KvDtype, KvShape, Output, Projected, Result};

pub struct Rope {
    pub(super) frequencies: Allocation,
    /// The values of a head that turn.
    pub(super) rotated: usize,
    pub(super) magnitude: f32,
}

/// Rows of queries, keys and values, as the sum of `parts` matrices of which `first` is the first.
#[derive(Clone, Copy)]
pub struct Qkv {
    first: View<bf16>,
    width: usize,
    parts: usize,
}

impl Qkv {
    pub fn whole(rows: &Rows<bf16>) -> Self {
        Self { first: rows.view(), width: rows.width, parts: 1 }
    }
}

/// The macros of `cuda/kv.cuh`.
fn macros(
    KvShape { heads, dtype, .. }: KvShape,
    rotated: usize,
    form: AttentionForm,
    sinks: bool,
    parts: usize,
) -> [(&'static str, usize); 10] {
    [
        ("QUERY_HEADS", heads.query),
        ("KV_HEADS", heads.kv),
        ("HEAD_SIZE", heads.size),
        ("FP8_KV", (dtype == KvDtype::Fp8).into()),
        ("INVERSE_ROOT", (1e8 / (heads.size as f64).sqrt()).round() as usize),
        ("ROTATED", rotated),
        ("PROJECTED", form.projected as usize),
        ("GATED", form.gated.into()),
        ("SINKS", sinks.into()),
        ("PARTS", parts),
    ]
}

/// Checks that the layer, the step and the buffers fit each other.
fn layer_argument(
    step: &Step,
    qkv: Qkv,
    &Attend { ref layer, form, sinks }: &Attend<Cuda>,
    kv: &Kv,
    out: &mut Rows<bf16>,
) -> Layer {
    let (heads, tokens, tables) = (kv.shape.heads, step.shape.tokens, step.group_on(form.group, kv));
    assert_eq!(
        (qkv.first.count, qkv.width, out.width),
        (tokens, form.width(heads), heads.query * heads.size),
        "buffers fit the heads"
    );
    let norms_fit = layer.qk_norm.is_none_or(|(query, key)| query.width == heads.size && key.width == heads.size);
    let window = layer.window.unwrap_or(usize::MAX);
    let sees_what_is_kept = tables.group.window.is_none_or(|kept| window <= kept);
    assert!(layer.rope.rotated <= heads.size && norms_fit && sees_what_is_kept, "a layer fits the cache");
    assert!(sinks.is_none_or(|sinks| sinks.width == heads.query), "each head has a sink");
    let (query_growth, growth_tokens) = form.query_growth.unwrap_or((0.0, 1));
    Layer {
        tables: step.address(0),
        rows: step.address(tables.rows_at),
        cache: kv.layer(layer.layer),
        qkv: qkv.first.address,
        out: out.rewrite(tokens).address,
        frequencies: layer.rope.frequencies.address,
        query_norm: layer.qk_norm.map_or(0, |(query, _)| query.weights.address),
        key_norm: layer.qk_norm.map_or(0, |(_, key)| key.weights.address),
        sinks: sinks.map_or(0, |sinks| sinks.memory.address),
        qkv_stride: qkv.first.stride as i32,
        part_stride: (tokens * qkv.first.stride) as i32,
        out_stride: out.stride() as i32,
        window: window.min(1 << 30) as i32,
        norms_values: form.norms_values.into(),
        rope_magnitude: layer.rope.magnitude,
        norm_epsilon: layer.qk_norm.map_or(0.0, |(query, _)| query.epsilon),
        query_gain: form.query_gain,
        query_growth,
        growth_tokens: growth_tokens.min(1 << 30) as i32,
    }
}

impl Cuda {
    /// A step that only decodes reads each row once, in one kernel, which can then add up the product's splits too.
    pub(super) fn project(
        &mut self,
        step: &Step,
        input: Input<Self>,
        matrix: &Matrix,
        rows: &mut Rows<bf16>,
    ) -> Result<Qkv> {
        match step.shape.fused.then(|| self.splits_left_to_reader(matrix, step.shape.tokens)).flatten() {
            Some(parts) => {
                Ok(Qkv { first: self.product_in_splits(input, matrix, parts)?, width: matrix.outputs, parts })
            }
            None => self.run_linear(input, matrix, Output::Store(rows)).map(|()| Qkv::whole(rows)),
        }
    }

    pub(super) fn run_attention(
        &mut self,
        step: &Step,
        qkv: Qkv,
        attend: Attend<Self>,
        kv: &Kv,
        out: &mut Rows<bf16>,
    ) -> Result<()> {
        let (attention, form, sinks) = (&attend.layer, attend.form, attend.sinks.is_some());
        let (KvShape { heads, dtype, .. }, shape, rotated) = (kv.shape, step.shape, attention.rope.rotated);
        if !rotated.is_multiple_of(16) {
            return Err(Error::Unsupported(format!(
                "the GPU kernels turn a multiple of 16 values of a head, and this model turns {rotated}\n  --device cpu \
                 takes any"
            )));
        }
        let (layer, tables) = (layer_argument(step, qkv, &attend, kv, out), step.group_on(form.group, kv));
        let cost = |name, as_tasks| Cost::attention(name, step.spans(as_tasks), attention.window, heads, dtype);
        // A kernel that prepares no heads needs to know less of the form.
        let (preparing, reading) = (
            macros(kv.shape, rotated, form, sinks, qkv.parts),
            macros(kv.shape, heads.size, AttentionForm { projected: Projected::default(), ..form }, sinks, 1),
        );

        if !shape.fused {
            let prepared = heads.query + if form.projected == Projected::QueriesOnly { 0 } else { 2 * heads.kv };
            let grid = [shape.tokens, (prepared * (heads.size / 16).next_power_of_two()).div_ceil(128), 1];
            let launch = Launch::new(Kernel::new("rope_store").given(preparing), grid, 128);
            // SAFETY: `layer_argument` checked the buffers, and the step has a row for each token.
            unsafe { self.launcher.launch(launch, layer, || Cost::moving("rope_store", 2 * qkv.first.bytes())) }?;
        }

        let (items, tile) = (tables.tiles * heads.kv, self.target.prefill(heads, cached_size(kv.shape)));
        let launch = if self.target.hopper {
            let ring = [("KEYS", tile.keys), ("STAGES", tile.stages), ("QUERY_BUFFERS", tile.query_buffers)];
            Launch::new(
                Kernel::new("attention_wgmma").given(reading).given(ring),
                [items.min(self.target.sms), 1, 1],
                384,
            )
        } else {
            Launch::new(Kernel::new("attention_tiled").given(reading).given([("KEYS", tile.keys)]), [items, 1, 1], 256)
        };
        let (name, launch) = (launch.kernel.name, launch.with_shared(tile.shared_bytes));
        let arguments = PrefillArguments { layer, entries: step.address(tables.tiles_at), items: items as i32 };
        // SAFETY: as above, and the step lists that many tiles.
        unsafe { self.launcher.launch(launch, arguments, || cost(name, false)) }?;

        let split = self.target.kv_split(heads, shape.tasks);
        let grid = [split.capacity * split.cluster * head_blocks(heads), 1, 1];
        let (queue, partial_bytes) = (&self.launcher.queue, 4 * (cached_size(kv.shape) + 4));
        let arguments = SplitArguments {
            layer,
            splits: step.address(tables.splits_at),
            partials: self.scratch.splits.reserve(queue, split.capacity * heads.query * partial_bytes)?.address,
            counters: self.scratch.counters.reserve(queue, 4 * grid[0])?.address,
        };
        let kernel = Kernel::new("attention_split_kv").given(if shape.fused { preparing } else { reading });
        let kernel = kernel.given([("WARPS", split.warps), ("CLUSTER", split.cluster), ("FUSED", shape.fused.into())]);
        let launch = Launch { cluster: split.cluster, ..Launch::new(kernel, grid, 32 * split.warps) };
        // SAFETY: as above; the step lists as many splits as the same `kv_split` allows; the counters are zeros, as
        // every launch leaves them.
        unsafe { self.launcher.launch(launch, arguments, || cost("attention_split_kv", true)) }
    }
}
