//! The CUDA sources, embedded in the binary.

use std::fmt::Write;

use super::arguments::*;
use super::tiles::{NARROWEST_TILE, WIDEST_TILE};

/// A `.cu` file of `kernels/cuda`. It holds one kernel, of the same name.
pub struct KernelSource {
    pub name: &'static str,
    text: &'static str,
    /// The name of the struct that the kernel takes.
    pub takes: &'static str,
    /// For that struct, and for those that the kernel finds in tables.
    assertions: &'static [fn() -> String],
}

macro_rules! kernels {
    ($($name:ident($takes:ty $(, $reads:ty)*)),* $(,)?) => {
        &[$(KernelSource {
            name: stringify!($name),
            text: include_str!(concat!("../../cuda/", stringify!($name), ".cu")),
            takes: <$takes>::NAME,
            assertions: &[<$takes>::assertions $(, <$reads>::assertions)*],
        }),*]
    };
}

pub const KERNELS: &[KernelSource] = kernels![
    accept(AcceptArguments, Cut),
    attention_split_kv(SplitArguments, Split),
    attention_tiled(PrefillArguments, TileEntry),
    attention_wgmma(PrefillArguments, TileEntry),
    delta_finish(ChunkArguments),
    delta_prepare(ChunkArguments, Chunk, Record),
    delta_scan(ChunkArguments),
    delta_step(Delta, Run),
    embed(EmbedArguments, TokenRow),
    gate_layer_input(LayerInputArguments),
    gather_rows(GatherArguments),
    gemm_mma(MmaArguments),
    gemm_wgmma(WgmmaArguments),
    gemm_wmma(WmmaArguments),
    gemv(GemvArguments),
    inputs_to_fp8(ToFp8Arguments),
    pack(PackArguments),
    read_memory(ReadArguments),
    reorder_inputs(ReorderArguments),
    residual_norm(ResidualArguments),
    rope_store(Layer),
    route(RouteArguments, Visit, Choice, ExpertTile),
    sample(SampleArguments, Pick, Picked),
    scale_blocks(Source),
    soft_cap(CapArguments),
    sort_routes(RouteArguments),
    sum_splits(SumArguments),
];

impl KernelSource {
    pub fn of(name: &str) -> &'static Self {
        KERNELS.iter().find(|source| source.name == name).expect("a kernel has a source")
    }

    /// The file, and then the proof that it takes what the host gives it.
    pub fn checked_text(&self) -> String {
        let Self { name, text, takes, assertions } = self;
        let layouts: String = assertions.iter().map(|of_type| of_type()).collect();
        format!("{text}{layouts}char takes(void (*)({takes}));\nstatic_assert(sizeof(takes({name})));\n")
    }
}

macro_rules! headers {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../cuda/", $name)))),*] };
}

const HEADERS: &[(&str, &str)] = headers![
    "cluster.cuh",
    "common.cuh",
    "delta.cuh",
    "gemm.cuh",
    "gemv_digits.cuh",
    "gemv_unpacked.cuh",
    "hopper.cuh",
    "input.cuh",
    "kv.cuh",
    "matrix.cuh",
    "prefill.cuh",
    "record.cuh",
    "routes.cuh",
    "source.cuh",
    "step.cuh",
    "unpack.cuh"
];

/// Every header's name and text.
pub fn headers() -> Vec<(&'static str, String)> {
    let written = HEADERS.iter().map(|&(name, text)| (name, text.to_owned()));
    written.chain([("wgmma_shapes.cuh", wgmma_shapes())]).collect()
}

/// A wgmma names each of its up to 128 accumulators, and the preprocessor cannot count. For each width this gives
/// the accumulators' placeholders, those of the seven operands after them, and the accumulators' constraints.
/// Every width costs compile time, so one that is no multiple of 32 exists only where it differs from TOKENS by such a multiple.
fn wgmma_shapes() -> String {
    let list = |range: std::ops::Range<usize>, item: fn(usize) -> String| range.map(item).collect::<Vec<_>>().join(",");
    let mut text = String::new();
    for width in (NARROWEST_TILE..=WIDEST_TILE).step_by(8) {
        let sums = width / 2;
        let placeholders = list(0..sums, |i| format!("%{i}"));
        let operands = list(sums..sums + 7, |i| format!("\"%{i}\""));
        let constraints = list(0..sums, |i| format!("\"+f\"(d[{i}])"));
        let shape = format!("DEFINE_WGMMA({width}, \"{{{placeholders}}}\", {operands}, {constraints})");
        let _ = writeln!(text, "#if {width} % 32 == 0 || {width} % 32 == TOKENS % 32\n{shape}\n#endif");
    }
    text
}
