//! The launches of a linear layer.

use cudarc::driver::sys;
use half::bf16;

use super::Cuda;
use super::buffers::{Norm, PADDING, Stream, View};
use super::compiler::Kernel;
use super::driver::{Address, call};
use super::launcher::{Launch, arguments};
use super::matrix::{Matrix, Segment};
use super::residual::Update;
use super::tiles::Gemm;
use crate::profile::Cost;
use crate::{Input, Output, Result, Stacking};

/// A product's inputs.
#[derive(Clone, Copy)]
struct Inputs {
    values: View<bf16>,
    /// What finishes their norm, if a GEMV left that to the reader.
    norm: PendingNorm,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct PendingNorm {
    squares: Address,
    parts: i32,
    inverse_width: f32,
    epsilon: f32,
}

/// Where a product's results go. The view's rows are at least as long as the product's, padding included.
#[derive(Clone, Copy)]
pub enum Results {
    Bf16(View<bf16>),
    F32(View<f32>),
}

impl Results {
    fn address_and_stride(self) -> (Address, i32) {
        match self {
            Self::Bf16(view) => (view.address, view.stride as i32),
            Self::F32(view) => (view.address, view.stride as i32),
        }
    }

    fn starting_at(self, column: usize) -> Self {
        match self {
            Self::Bf16(view) => Self::Bf16(view.starting_at(column)),
            Self::F32(view) => Self::F32(view.starting_at(column)),
        }
    }

    /// `Output` in `cuda/matrix.cuh`.
    fn output_macro(self, segment: &Segment) -> (&'static str, usize) {
        ("OUTPUT", if matches!(self, Self::F32(_)) { 2 } else { segment.interleaved.into() })
    }
}

/// Where `sum_splits` finds the up half of a SwiGLU.
#[derive(Clone, Copy)]
pub enum Gate {
    None,
    Interleaved,
    UpAt(usize),
}

/// `Input` in `cuda/gemv.cu`.
#[repr(C)]
struct GemvInput {
    values: Address,
    stride: i32,
    tokens: i32,
    norm: PendingNorm,
}

/// `Destination` in `cuda/gemv.cu`.
#[repr(C)]
#[derive(Default)]
struct GemvDestination {
    values: Address,
    weighted: Address,
    squares: Address,
    norm_weights: Address,
    stride: i32,
}

/// `Product` in `cuda/gemm.cuh`.
#[repr(C)]
struct ProductArgument {
    values: Address,
    stride: i32,
    tokens: i32,
    splits: i32,
}

fn cost(kernel: &str, segment: &Segment, tokens: usize) -> Cost {
    Cost::linear(kernel, segment.shape.rows, segment.shape.columns, tokens, segment.shape.bytes())
}

impl Cuda {
    pub(super) fn run_linear(&mut self, input: Input<Self>, matrix: &Matrix, output: Output<Self>) -> Result<()> {
        let (rows, norm) = match input {
            Input::Plain(buffer) => (buffer, None),
            Input::Normed(stream) => {
                let (squares, parts) = (stream.squares.address, (stream.x.stride() / 16) as i32);
                let inverse_width = 1.0 / stream.x.width as f32;
                (
                    &stream.normed,
                    stream.pending_epsilon.map(|epsilon| PendingNorm { squares, parts, inverse_width, epsilon }),
                )
            }
        };
        assert_eq!(rows.width, matrix.inputs, "a linear layer's input is as wide as its matrix");
        let inputs = Inputs { values: rows.view(), norm: norm.unwrap_or_default() };
        let (results, width) = match output {
            Output::Store(buffer) => (Results::Bf16(buffer.rewrite(rows.count)), buffer.width),
            Output::Sums(sums) => (Results::F32(sums.rewrite(rows.count)), sums.width),
            Output::Residual(stream, norm) => return self.add_product(inputs, matrix, stream, norm),
        };
        assert!(width >= matrix.outputs, "a linear layer's output has room for every row");
        match (&matrix.segments[..], results) {
            _ if rows.count == 0 => Ok(()),
            ([segment], Results::Bf16(_)) => self.product(inputs, segment, results),
            ([segment], Results::F32(_)) if !segment.interleaved => self.product(inputs, segment, results),
            _ => self.product_in_pieces(inputs, matrix, results),
        }
    }

    /// The general case: each segment's sums go to scratch, and from there to their place.
    fn product_in_pieces(&mut self, inputs: Inputs, matrix: &Matrix, results: Results) -> Result<()> {
        let stride = matrix.segments.iter().map(|segment| segment.shape.rows).sum();
        let pieces = self.scratch.pieces.rows(&self.launcher.queue, 1, inputs.values.count, stride)?;
        let (mut piece_column, mut column) = (0, 0);
        for segment in &matrix.segments {
            let piece = pieces.starting_at(piece_column);
            self.product(inputs, segment, Results::F32(piece))?;
            if matrix.stacking == Stacking::Rows {
                self.sum_splits(piece, 1, Gate::None, results.starting_at(column), segment.rows)?;
            }
            (piece_column, column) = (piece_column + segment.shape.rows, column + segment.rows);
        }
        // The padding is written too, as other products write it, so that no NaN of theirs stays there.
        let rows = matrix.segments[0].shape.rows;
        match (matrix.stacking, matrix.segments.len()) {
            (Stacking::Rows, _) => Ok(()),
            (Stacking::SwiGlu, 1) => self.sum_splits(pieces, 1, Gate::Interleaved, results, rows / 2),
            (Stacking::SwiGlu, _) => {
                self.sum_splits(pieces, 1, Gate::UpAt(rows), results, matrix.outputs.next_multiple_of(PADDING / 2))
            }
        }
    }

    fn product(&mut self, inputs: Inputs, segment: &Segment, results: Results) -> Result<()> {
        let inputs = self.reorder(inputs, segment)?;
        let tokens = inputs.values.count;
        if self.target.uses_gemv(tokens) {
            let (values, stride) = results.address_and_stride();
            let destination = GemvDestination { values, stride, ..Default::default() };
            return self.gemv(inputs, segment, results.output_macro(segment), destination);
        }
        let gemm = self.target.gemm(segment.shape, tokens, false);
        if gemm.splits == 1 {
            return self.gemm(inputs.values, segment, gemm, results);
        }
        let splits = self.scratch.splits.rows(&self.launcher.queue, gemm.splits, tokens, segment.shape.rows)?;
        self.gemm(inputs.values, segment, gemm, Results::F32(splits))?;
        match results {
            Results::Bf16(_) if segment.interleaved => {
                self.sum_splits(splits, gemm.splits, Gate::Interleaved, results, segment.shape.rows / 2)
            }
            _ => self.sum_splits(splits, gemm.splits, Gate::None, results, segment.shape.rows),
        }
    }

    fn add_product(&mut self, inputs: Inputs, matrix: &Matrix, stream: &mut Stream, norm: &Norm) -> Result<()> {
        let [segment] = &matrix.segments[..] else { panic!("a matrix that updates the stream has one format") };
        let (tokens, stride) = (inputs.values.count, stream.x.stride());
        assert_eq!(
            (tokens, segment.rows, segment.rows),
            (stream.x.count, stream.x.width, norm.width),
            "an update fits the stream"
        );
        assert!(!segment.interleaved && inputs.norm.squares == 0, "an update has neither norm nor SwiGLU");
        let inputs = self.reorder(inputs, segment)?;
        if self.target.uses_gemv(tokens) {
            stream.pending_epsilon = Some(norm.epsilon);
            let destination = GemvDestination {
                values: stream.x.view().address,
                weighted: stream.normed.rewrite(tokens).address,
                squares: stream.squares.address,
                norm_weights: norm.weights.address,
                stride: stride as i32,
            };
            return self.gemv(inputs, segment, ("OUTPUT", 3), destination);
        }
        let (gemm, queue) = (self.target.gemm(segment.shape, tokens, true), &self.launcher.queue);
        let values = match gemm.splits {
            1 => Results::Bf16(self.scratch.splits.rows(queue, 1, tokens, stride)?),
            splits => Results::F32(self.scratch.splits.rows(queue, splits, tokens, stride)?),
        };
        self.gemm(inputs.values, segment, gemm, values)?;
        self.update_stream(Update { values, parts: gemm.splits, starts: false }, norm, stream)
    }

    fn reorder(&mut self, inputs: Inputs, segment: &Segment) -> Result<Inputs> {
        let Some(order) = &segment.order else { return Ok(inputs) };
        let (from, stride) = (inputs.values, segment.shape.columns.next_multiple_of(PADDING));
        let to = self.scratch.reordered.rows(&self.launcher.queue, 1, from.count, stride)?;
        let launch = Launch::new(Kernel::new("reorder_inputs"), [from.count, stride / 128, 1], 128);
        let cost = || Cost::moving("reorder_inputs", 2 * to.bytes());
        // SAFETY: `order` has `stride` entries, each negative or a column of the inputs.
        unsafe {
            self.launcher.launch(launch, arguments![from.address, from.stride as i32, order.address, to.address], cost)
        }?;
        Ok(Inputs { values: to, ..inputs })
    }

    fn gemv(
        &mut self,
        inputs: Inputs,
        segment: &Segment,
        output: (&'static str, usize),
        to: GemvDestination,
    ) -> Result<()> {
        let (Inputs { values, norm }, shape) = (inputs, segment.shape);
        let plan = self.target.gemv(shape, values.count);
        let kernel = shape.format.kernel("gemv").given([
            output,
            ("COLUMNS", shape.columns),
            ("TOKENS", plan.tokens),
            ("TILES", plan.tiles),
            ("SPLIT", plan.split),
            ("DEPTH", plan.depth),
            ("WINDOW_STEPS", plan.window_steps),
        ]);
        let grid = [(shape.rows / 16).div_ceil(plan.tiles), 1, 1];
        let launch = Launch::new(kernel, grid, 32 * plan.tiles * plan.split).with_shared(plan.shared_bytes);
        let input =
            GemvInput { values: values.address, stride: values.stride as i32, tokens: values.count as i32, norm };
        // SAFETY: the callers checked the widths, and buffers are padded at least as much as matrices.
        unsafe {
            self.launcher
                .launch(launch, arguments![segment.argument(), input, to], || cost("gemv", segment, values.count))
        }
    }

    /// With several splits, `results` is followed by as many more matrices.
    fn gemm(&mut self, inputs: View<bf16>, segment: &Segment, gemm: Gemm, results: Results) -> Result<()> {
        let (shape, tokens) = (segment.shape, inputs.count);
        let (values, stride) = results.address_and_stride();
        let product = ProductArgument { values, stride, tokens: tokens as i32, splits: gemm.splits as i32 };
        let macros = [results.output_macro(segment), ("TOKENS", gemm.tokens)];
        let tiles = [tokens.div_ceil(gemm.tokens), shape.rows / gemm.rows, gemm.splits];
        if !self.target.hopper {
            let shared_bytes = 2 * (gemm.rows + gemm.tokens) * 144;
            let launch =
                Launch::new(shape.format.kernel("gemm_wmma").given(macros), tiles, 256).with_shared(shared_bytes);
            let cost = || cost("gemm_wmma", segment, tokens);
            // SAFETY: the callers checked the widths and made room for the splits.
            return unsafe {
                self.launcher.launch(
                    launch,
                    arguments![segment.argument(), inputs.address, inputs.stride as i32, product],
                    cost,
                )
            };
        }

        let ring = self.target.ring(shape, gemm);
        let box_tokens = gemm.tokens / ring.cluster;
        let (map, token_scales) = if gemm.fp8_input {
            let (codes, token_scales) = self.inputs_to_fp8(inputs, shape.columns, tiles[0] * gemm.tokens)?;
            (tensor_map(codes, box_tokens)?, token_scales)
        } else {
            (tensor_map(inputs, box_tokens)?, 0)
        };
        let kernel = shape.format.kernel("gemm_wgmma").given(macros).given([
            ("STAGES", ring.stages),
            ("STAGE_COLUMNS", ring.stage_columns),
            ("CLUSTER", ring.cluster),
            ("PANELS", gemm.rows / 64),
            ("FP8_INPUT", gemm.fp8_input.into()),
        ]);
        // As few blocks as finish in the same number of waves.
        let clusters = tiles.iter().product::<usize>() / ring.cluster;
        let waves = clusters.div_ceil(self.target.sms / ring.cluster);
        let grid = [clusters.div_ceil(waves) * ring.cluster, 1, 1];
        let threads = 2 * gemm.rows + if gemm.tokens > 128 { 128 } else { 64 };
        let launch =
            Launch { cluster: ring.cluster, ..Launch::new(kernel, grid, threads).with_shared(ring.shared_bytes) };
        let cost = || cost("gemm_wgmma", segment, tokens);
        // SAFETY: the callers checked the widths and made room for the splits; the map bounds the reads of inputs.
        unsafe { self.launcher.launch(launch, arguments![map, token_scales, segment.argument(), product], cost) }
    }

    /// Returns the codes and the address of `padded_tokens` scales.
    fn inputs_to_fp8(
        &mut self,
        inputs: View<bf16>,
        columns: usize,
        padded_tokens: usize,
    ) -> Result<(View<u8>, Address)> {
        let codes = self.scratch.fp8_inputs.rows(&self.launcher.queue, 1, inputs.count, columns)?;
        let scales = self.scratch.token_scales.reserve(&self.launcher.queue, 4 * padded_tokens)?.address;
        let threads = (columns / 16).div_ceil(columns.div_ceil(16 * 512)).next_multiple_of(32);
        let kernel = Kernel::new("inputs_to_fp8").given([("COLUMNS", columns), ("THREADS", threads)]);
        let launch = Launch::new(kernel, [inputs.count, 1, 1], threads);
        let cost = || Cost::moving("inputs_to_fp8", 3 * codes.bytes());
        // SAFETY: the inputs are padded to at least `columns`, and the outputs were just sized.
        unsafe {
            self.launcher.launch(launch, arguments![inputs.address, inputs.stride as i32, codes.address, scales], cost)
        }?;
        Ok((codes, scales))
    }

    /// Writes `width` columns of `to` from the sum of `splits` matrices, the first of which is `from`.
    pub(super) fn sum_splits(
        &mut self,
        from: View<f32>,
        splits: usize,
        gate: Gate,
        to: Results,
        width: usize,
    ) -> Result<()> {
        let (gate, up_offset) = match gate {
            Gate::None => (0, 0),
            Gate::Interleaved => (1, 0),
            Gate::UpAt(offset) => (2, offset as i32),
        };
        let kernel =
            Kernel::new("sum_splits").given([("GATE", gate), ("TO_F32", matches!(to, Results::F32(_)).into())]);
        let launch = Launch::new(kernel, [from.count, width.div_ceil(1024), 1], 256);
        let (address, stride) = to.address_and_stride();
        let cost = || Cost::moving("sum_splits", splits * from.bytes());
        // SAFETY: `from` is padded, so whole quads can be read, and only `width` columns are written.
        unsafe {
            self.launcher.launch(
                launch,
                arguments![from.address, from.stride as i32, splits as i32, up_offset, address, stride, width as i32],
                cost,
            )
        }
    }
}

/// Describes `rows` to the copy engine, which takes boxes of 128 bytes by `box_rows` and reads zeros past the end.
fn tensor_map<T>(rows: View<T>, box_rows: usize) -> Result<sys::CUtensorMap> {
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
    .map(|()| map)
}
