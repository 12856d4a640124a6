//! One launch of a matrix product: its macros, grid and arguments.

use cudarc::driver::sys;
use half::bf16;

use super::Cuda;
use super::arguments::{
    self, Destination, GemvArguments, MmaArguments, Product, TensorMap, ToFp8Arguments, WgmmaArguments, WmmaArguments,
};
use super::buffers::{Fp8Inputs, Results, View};
use super::compiler::Kernel;
use super::driver::{Address, call};
use super::launcher::Launch;
use super::matrix::{Band, Matrix, Shape, activation_macro};
use super::tiles::{Gemm, Gemv, Tiled};
use crate::profile::Cost;
use crate::{Input, Result};

/// A product's inputs.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub values: View<bf16>,
    /// What finishes their norm, if a GEMV left that to the reader.
    pub norm: arguments::Input,
    /// The same values with a scale for each token, if they are at hand so.
    pub fp8: Option<Fp8Inputs>,
}

impl Inputs {
    pub fn plain(values: View<bf16>) -> Self {
        Self { values, norm: arguments::Input::default(), fp8: None }
    }

    pub fn of(input: Input<Cuda>, matrix: &Matrix) -> Self {
        let (rows, norm, fp8) = match input {
            Input::Plain(buffer) => (buffer, None, None),
            Input::Normed(stream) => {
                let pending = |epsilon| arguments::Input {
                    squares: stream.squares.address,
                    parts: (stream.x.stride() / 16) as i32,
                    inverse_width: 1.0 / stream.x.width as f32,
                    epsilon,
                    ..Default::default()
                };
                (&stream.normed, stream.pending_epsilon.map(pending), stream.fp8_inputs())
            }
        };
        assert_eq!(rows.width, matrix.inputs, "a linear layer's input is as wide as its matrix");
        Self { values: rows.view(), norm: norm.unwrap_or_default(), fp8 }
    }
}

/// `Output` in `cuda/matrix.cuh`.
#[derive(Clone, Copy)]
pub enum Written {
    Bf16,
    Gated,
    F32,
    Stream,
}

impl Written {
    pub fn to(results: Results, band: Band) -> Self {
        match results {
            Results::F32(_) => Self::F32,
            Results::Bf16(_) if band.interleaved => Self::Gated,
            Results::Bf16(_) => Self::Bf16,
        }
    }

    fn macros(self, band: Band) -> [(&'static str, usize); 2] {
        [("OUTPUT", self as usize), activation_macro(band.activation)]
    }
}

/// What makes a launch one over a stack of experts.
#[derive(Clone, Copy, Default)]
pub struct Routed {
    /// The visits, or the tiles, and how many there can be. Zeros for a plain matrix.
    pub list: Address,
    pub most: usize,
    /// For the launch's cost: the experts that it is likely to read, and the rows that it makes.
    pub experts: usize,
    pub rows: usize,
}

impl Routed {
    fn macros(self) -> [(&'static str, usize); 1] {
        [("ROUTED", (self.most > 0).into())]
    }

    fn cost(self, kernel: &str, Shape { rows, columns, .. }: Shape, tokens: usize, bytes: usize) -> Cost {
        match self.most {
            0 => Cost::linear(kernel, rows, columns, tokens, bytes),
            _ => Cost::linear(&format!("{kernel} experts"), rows, columns, self.rows, self.experts * bytes),
        }
    }
}

impl Cuda {
    pub(super) fn launch_gemv(
        &mut self,
        inputs: Inputs,
        band: Band,
        written: Written,
        y: Destination,
        plan: Gemv,
        routed: Routed,
    ) -> Result<()> {
        let (Inputs { values, norm, .. }, shape) = (inputs, band.shape);
        let kernel = shape.format.kernel("gemv").given(written.macros(band)).given(routed.macros()).given([
            ("COLUMNS", shape.columns),
            ("TOKENS", plan.tokens),
            ("TILES", plan.tiles),
            ("SPLIT", plan.split),
            ("DEPTH", plan.depth),
            ("WINDOW_STEPS", plan.window_steps),
            ("IN_DIGITS", plan.in_digits.into()),
        ]);
        let groups = if routed.most > 0 { routed.most } else { values.count.div_ceil(plan.tokens) };
        let grid = [(shape.rows / 16).div_ceil(plan.tiles), groups, 1];
        let launch = Launch::new(kernel, grid, 32 * plan.tiles * plan.split).with_shared(plan.shared_bytes);
        let is_streamed = self.target.hopper && routed.most == 0 && groups == 1;
        let bytes = if is_streamed { shape.code_bytes() } else { 0 };
        let launch = Launch { streamed: band.argument.codes..band.argument.codes + bytes as u64, ..launch };
        let x = arguments::Input {
            values: values.address,
            stride: values.stride as i32,
            tokens: values.count as i32,
            ..norm
        };
        let arguments = GemvArguments { w: band.argument, x, y, visits: routed.list };
        // SAFETY: the callers checked the widths, and buffers are padded at least as much as matrices.
        unsafe { self.launcher.launch(launch, arguments, || routed.cost("gemv", shape, values.count, shape.bytes())) }
    }

    pub(super) fn launch_gemm(
        &mut self,
        Inputs { values: inputs, fp8, .. }: Inputs,
        band: Band,
        gemm: Gemm,
        results: Results,
        routed: Routed,
    ) -> Result<()> {
        let (shape, tokens) = (band.shape, inputs.count);
        let (values, stride) = results.address_and_stride();
        let y = Product { values, tiles: routed.list, stride, tokens: tokens as i32, splits: gemm.splits as i32 };
        let written = Written::to(results, band).macros(band);
        let kernel =
            |name| shape.format.kernel(name).given(written).given(routed.macros()).given([("TOKENS", gemm.tokens)]);
        let tiles = [tokens.div_ceil(gemm.tokens).max(routed.most), shape.rows.div_ceil(gemm.rows), gemm.splits];
        let cost = |name| move || routed.cost(name, shape, tokens, shape.bytes());
        if gemm.kernel == Tiled::Wmma {
            let shared_bytes = 2 * (gemm.rows + gemm.tokens) * 144;
            let launch = Launch::new(kernel("gemm_wmma"), tiles, 256).with_shared(shared_bytes);
            let arguments = WmmaArguments { w: band.argument, x: inputs.address, x_stride: inputs.stride as i32, y };
            // SAFETY: the callers checked the widths and made room for the splits.
            return unsafe { self.launcher.launch(launch, arguments, cost("gemm_wmma")) };
        }

        let ring = self.target.ring(shape, gemm);
        let fp8 = match fp8 {
            _ if !gemm.fp8_input => None,
            Some(_) if shape.format.group.is_none() => fp8,
            _ => Some(self.inputs_to_fp8(inputs, shape, tiles[0] * gemm.tokens)?),
        };
        let (codes, token_scales) = (fp8.map(|fp8| fp8.codes), fp8.map_or(0, |fp8| fp8.scales));
        let kernel = |name| {
            kernel(name).given([
                ("STAGES", ring.stages),
                ("STAGE_COLUMNS", ring.stage_columns),
                ("PANELS", gemm.rows / 64),
                ("FP8_INPUT", gemm.fp8_input.into()),
            ])
        };
        if gemm.kernel == Tiled::Mma {
            let (warp_tiles, warp_tokens) = gemm.warp_share(shape);
            let kernel = kernel("gemm_mma").given([("WARP_TILES", warp_tiles), ("WARP_TOKENS", warp_tokens)]);
            // Started early, its blocks would crowd onto some SMs and leave others empty.
            let launch = Launch { waits: false, ..Launch::new(kernel, tiles, 32 * gemm.warps(shape)) }
                .with_shared(ring.shared_bytes);
            let (x, x_stride) = codes.map_or((inputs.address, 2 * inputs.stride), |x| (x.address, x.stride));
            let arguments = MmaArguments { w: band.argument, x, token_scales, x_stride: x_stride as i32, y };
            // SAFETY: as above.
            return unsafe { self.launcher.launch(launch, arguments, cost("gemm_mma")) };
        }

        let box_tokens = gemm.width_step.div_ceil(8 * ring.cluster) * 8;
        let x = codes.map_or_else(|| tensor_map(inputs, box_tokens), |codes| tensor_map(codes, box_tokens))?;
        let threads = gemm.wgmma_threads();
        let kernel = kernel("gemm_wgmma").given([
            ("THREADS", threads),
            ("CLUSTER", ring.cluster),
            ("WIDTH_STEP", gemm.width_step),
            ("SCALES_SUMS", ring.scales_sums.into()),
        ]);
        // As few blocks as finish in the same number of waves, if the number of tiles is known.
        let clusters = tiles.iter().product::<usize>() / ring.cluster;
        let waves = clusters.div_ceil(self.target.sms / ring.cluster);
        let resident =
            if routed.most > 0 { clusters.min(self.target.sms / ring.cluster) } else { clusters.div_ceil(waves) };
        let grid = [resident * ring.cluster, 1, 1];
        let launch =
            Launch { cluster: ring.cluster, ..Launch::new(kernel, grid, threads).with_shared(ring.shared_bytes) };
        // SAFETY: the callers checked the widths and made room for the splits; the map bounds the reads of inputs.
        unsafe {
            self.launcher.launch(launch, WgmmaArguments { x, token_scales, w: band.argument, y }, cost("gemm_wgmma"))
        }
    }

    /// Each of the matrix's groups gets `padded_tokens` scales.
    fn inputs_to_fp8(
        &mut self,
        inputs: View<bf16>,
        Shape { format, columns, .. }: Shape,
        padded_tokens: usize,
    ) -> Result<Fp8Inputs> {
        let codes = self.scratch.fp8_inputs.rows(&self.launcher.queue, 1, inputs.count, columns)?;
        let groups = format.group.map_or(1, |group| columns / group);
        let scales = self.scratch.token_scales.reserve(&self.launcher.queue, 4 * groups * padded_tokens)?.address;
        let threads = (columns / 16).div_ceil(columns.div_ceil(16 * 512)).next_multiple_of(32);
        let kernel = Kernel::new("inputs_to_fp8").given([
            ("COLUMNS", columns),
            ("THREADS", threads),
            ("GROUP", format.group.unwrap_or(0)),
        ]);
        let launch = Launch::new(kernel, [inputs.count, 1, 1], threads);
        let cost = || Cost::moving("inputs_to_fp8", 3 * codes.bytes());
        let arguments = ToFp8Arguments {
            from: inputs.address,
            from_stride: inputs.stride as i32,
            to: codes.address,
            token_scales: scales,
            scale_stride: padded_tokens as i32,
        };
        // SAFETY: the inputs are padded to at least `columns`, and the outputs were just sized.
        unsafe { self.launcher.launch(launch, arguments, cost) }?;
        Ok(Fp8Inputs { codes, scales })
    }
}

/// Describes `rows` to the copy engine, which takes boxes of 128 bytes by `box_rows` and reads zeros past the end.
fn tensor_map<T>(rows: View<T>, box_rows: usize) -> Result<TensorMap> {
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    let data_type = match size_of::<T>() {
        1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    };
    // SAFETY: each array has an entry per dimension, the strides one fewer, and all outlive the call.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            &mut map,
            data_type,
            2,
            rows.address as *mut _,
            [rows.stride as u64, rows.count as u64].as_ptr(),
            [(rows.stride * size_of::<T>()) as u64].as_ptr(),
            [(128 / size_of::<T>()) as u32, box_rows as u32].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))
    }
    .map(|()| TensorMap { opaque: map.opaque })
}
