//! The CUDA sources, embedded in the binary.

use std::fmt::Write;

/// A file of `kernels/cuda`. A `.cu` file holds one kernel, of the same name.
pub struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! embed {
    ($extension:literal: $($name:literal),*) => {
        &[$(Source { name: $name, text: include_str!(concat!("../../cuda/", $name, $extension)) }),*]
    };
}

pub const KERNELS: &[Source] = embed!(".cu":
    "attention_split_kv", "attention_tiled", "attention_wgmma", "embed", "gemm_wgmma", "gemm_wmma", "gemv",
    "inputs_to_fp8", "pack", "read_memory", "reorder_inputs", "residual_norm", "rope_store", "sample", "sum_splits"
);

const HEADERS: &[Source] =
    embed!("": "common.cuh", "gemm.cuh", "hopper.cuh", "kv.cuh", "matrix.cuh", "prefill.cuh", "step.cuh");

/// The widths of wgmma that `hopper.cuh` defines.
pub const WGMMA_WIDTHS: [usize; 6] = [32, 64, 96, 128, 192, 256];

/// Every header's name and text.
pub fn headers() -> Vec<(&'static str, String)> {
    let written = HEADERS.iter().map(|header| (header.name, header.text.to_owned()));
    written.chain([("wgmma_shapes.cuh", wgmma_shapes())]).collect()
}

/// A wgmma names each of its up to 128 accumulators, and the preprocessor cannot count. For each width this gives
/// the accumulators' placeholders, those of the seven operands after them, and the accumulators' constraints.
fn wgmma_shapes() -> String {
    let list = |range: std::ops::Range<usize>, item: fn(usize) -> String| range.map(item).collect::<Vec<_>>().join(",");
    let mut text = String::from("#define WGMMA_SHAPES(X)");
    for width in WGMMA_WIDTHS {
        let sums = width / 2;
        let placeholders = list(0..sums, |i| format!("%{i}"));
        let operands = list(sums..sums + 7, |i| format!("\"%{i}\""));
        let constraints = list(0..sums, |i| format!("\"+f\"(d[{i}])"));
        let _ = write!(text, " X({width}, \"{{{placeholders}}}\", {operands}, {constraints})");
    }
    text + "\n"
}
