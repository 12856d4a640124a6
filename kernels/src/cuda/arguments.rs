//! What the kernels are given. Each struct has a twin of the same name in `kernels/cuda`, where its fields are
//! explained, and a kernel does not compile unless the two agree in every field's name, place and size.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use crate::{MAX_TOP_LOGPROBS, MOST_DRAFTS};

/// A type that CUDA code has too.
pub trait Twin {
    const NAME: &str = "";

    /// C++ that compiles only if the twin is laid out as this type is.
    fn assertions() -> String {
        String::new()
    }
}

impl Twin for u8 {}
impl Twin for u16 {}
impl Twin for i32 {}
impl Twin for u32 {}
impl Twin for u64 {}
impl Twin for f32 {}
impl<T: Twin, const COUNT: usize> Twin for [T; COUNT] {}

/// NVRTC has no `offsetof` that is constant.
fn assert_field(owner: &str, field: &str, offset: usize, size: usize) -> String {
    format!("static_assert(__INTADDR__(&(({owner}*)0)->{field}) == {offset} && sizeof({owner}::{field}) == {size});\n")
}

macro_rules! twins {
    ($($(#[$meta:meta])* struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Default)]
        $(#[$meta])*
        pub struct $name {
            $(pub $field: $type),*
        }

        impl Twin for $name {
            const NAME: &str = stringify!($name);

            fn assertions() -> String {
                let whole = format!("static_assert(sizeof({}) == {});\n", Self::NAME, size_of::<Self>());
                [whole, $(
                    assert_field(Self::NAME, stringify!($field), std::mem::offset_of!(Self, $field), size_of::<$type>()),
                    <$type>::assertions(),
                )*].concat()
            }
        }
    )*};
}

// The entries of a step's tables, and the sampler's results.
twins! {
    #[derive(Pod, Zeroable)]
    struct TokenRow { token: i32, position: i32, pages: i32, page: i32 }
    #[derive(Pod, Zeroable)]
    struct Split { row: i32, index: i32, count: i32 }
    #[derive(Pod, Zeroable)]
    struct TileEntry { first_row: i32, tokens: i32 }
    #[derive(Pod, Zeroable)]
    struct Run {
        first_row: i32, tokens: i32, from: i32, ends: [i32; 4], slots: [i32; 4], redone: i32, to: i32, settled: i32,
        first_entry: i32,
    }
    #[derive(Pod, Zeroable)]
    struct Cut { first_pick: i32, count: i32, drafts: [u32; MOST_DRAFTS], moves: i32, seed: [u32; 2], position: i32 }
    #[derive(Pod, Zeroable)]
    struct Chunk { run: i32, start: i32, tokens: i32 }
    #[derive(Pod, Zeroable)]
    struct Pick {
        noise_key: [u32; 2], row: i32, target: i32, inverse_temperature: f32, top_k: i32, top_p: f32, log_min_p: f32,
        repetition_penalty: f32, frequency_penalty: f32, presence_penalty: f32, prompt_tokens: i32, bias: i32,
        bias_count: i32, top_logprobs: i32,
    }
    #[derive(Pod, Zeroable)]
    struct Picked {
        token: u32, logprob: f32, experts_read: u32, top_tokens: [u32; MAX_TOP_LOGPROBS], top_logprobs: [f32; MAX_TOP_LOGPROBS],
    }
}

// Matrices.
twins! {
    struct Matrix { codes: Address, group_scales: Address, row_scales: Address, bias: Address, rows: i32, columns: i32 }
    struct Source {
        values: Address, block_scales: Address, seed: u64, first_random_row: u64, kind: i32, rows: i32, width: i32,
        first_column: i32, columns: i32, int4_group: i32, deviation: f32,
    }
    struct PackArguments { source: Source, w: Matrix, first_row: i32, gate_half: i32 }
    struct EmbedArguments {
        rows: Address, picked: Address, table: Matrix, first_token: i32, table_tokens: i32, history: Address,
        out: Address, out_stride: i32,
    }
    struct Input {
        values: Address, stride: i32, tokens: i32, squares: Address, parts: i32, inverse_width: f32, epsilon: f32,
    }
    struct Destination { values: Address, weighted: Address, squares: Address, norm_weights: Address, stride: i32 }
    struct GemvArguments { w: Matrix, x: Input, y: Destination, visits: Address }
    struct Product { values: Address, tiles: Address, stride: i32, tokens: i32, splits: i32 }
    struct MmaArguments { w: Matrix, x: Address, token_scales: Address, x_stride: i32, y: Product }
    struct WmmaArguments { w: Matrix, x: Address, x_stride: i32, y: Product }
    #[repr(align(64))]
    struct TensorMap { opaque: [u64; 16] }
    struct WgmmaArguments { x: TensorMap, token_scales: Address, w: Matrix, y: Product }
    struct ReorderArguments { from: Address, from_stride: i32, order: Address, to: Address, choices: Address }
    struct ToFp8Arguments { from: Address, from_stride: i32, to: Address, token_scales: Address, scale_stride: i32 }
    struct SumArguments {
        from: Address, to: Address, from_stride: i32, to_stride: i32, splits: i32, up_offset: i32, width: i32,
    }
}

// Experts.
twins! {
    #[repr(align(16))]
    struct Visit { expert: i32, count: i32, tokens: [u8; 8], rows: [u16; 8], weights: [f32; 8] }
    struct Choice { expert: i32, row: i32, weight: f32 }
    #[repr(align(16))]
    struct ExpertTile { expert: i32, first_row: i32, end_row: i32, tiles: i32 }
    struct RouteArguments {
        token_rows: Address, logits: Address, scales: Address, visits: Address, choices: Address, tiles: Address,
        experts_read: Address, logit_stride: i32, tokens: i32, most_visits: i32,
    }
    struct GatherArguments {
        choices: Address, by_token: Address, by_expert: Address, token_scales: Address, sorted_scales: Address,
        row_bytes: i32, norm: Input,
    }
}

// Attention.
twins! {
    struct Layer {
        tables: Address, rows: Address, cache: Address, qkv: Address, out: Address, frequencies: Address,
        query_norm: Address, key_norm: Address, sinks: Address, qkv_stride: i32, part_stride: i32, out_stride: i32,
        window: i32, norms_values: i32, rope_magnitude: f32, norm_epsilon: f32, query_gain: f32, query_growth: f32,
        growth_tokens: i32,
    }
    struct SplitArguments { layer: Layer, splits: Address, partials: Address, counters: Address }
    struct PrefillArguments { layer: Layer, entries: Address, items: i32 }
}

// Gated DeltaNet.
twins! {
    struct Delta {
        runs: Address, projected: Address, gates: Address, taps: Address, decays: Address, norm_weights: Address,
        states: Address, out: Address, projected_stride: i32, gate_stride: i32, state_stride: i32, out_stride: i32,
        epsilon: f32,
    }
    struct ChunkArguments { layer: Delta, chunks: Address, convolved: Address, records: Address }
    #[repr(align(16))]
    struct Record { solve: [u16; 32], scores: [u16; 32], log_decay: f32 }
}

// The stream and the logits.
twins! {
    struct Norm { weights: Address, epsilon: f32 }
    struct ResidualArguments {
        stream: Address, update: Address, rows: Address, choices: Address, out: Address, codes: Address,
        token_scales: Address, update_norm: Norm, out_norm: Norm, scale: f32,
    }
    struct LayerInputArguments {
        gate: Address, looked_up: Address, projected: Address, weights: Address, gate_stride: i32, stride: i32,
        width: i32, scale: f32, epsilon: f32,
    }
    struct CapArguments { values: Address, quads: u64, cap: f32 }
    struct SampleArguments {
        tables: Address, picks: Address, logits: Address, stride: i32, width: i32, history: Address, extras: Address,
        scratch: Address, picked: Address, results: Address, experts_read: Address,
    }
    struct AcceptArguments {
        tables: Address, cuts: Address, picked: Address, pick_rows: Address, picks: Address, count: i32, tokens: i32,
        groups: i32,
    }
    struct ReadArguments { memory: Address }
}
