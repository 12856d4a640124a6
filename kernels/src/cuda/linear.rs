//! A linear layer, as products over its segments, bands and splits.

use half::bf16;

use super::Cuda;
use super::arguments::{Destination, ReorderArguments, SumArguments};
use super::buffers::{PADDING, Results, Rows, Stream, View};
use super::compiler::Kernel;
use super::driver::Address;
use super::launcher::Launch;
use super::matrix::{Band, Matrix, Segment, activation_macro};
use super::products::{Inputs, Routed, Written};
use super::residual::Terms;
use super::tiles::Gemm;
use crate::profile::Cost;
use crate::{Activation, Input, Output, Result, Stacking, Update};

/// Where `sum_splits` finds the up half of a gated matrix.
#[derive(Clone, Copy)]
pub enum Gate {
    None,
    Interleaved(Activation),
    UpAt(usize, Activation),
}

impl Cuda {
    pub(super) fn run_linear(&mut self, input: Input<Self>, matrix: &Matrix, output: Output<Self>) -> Result<()> {
        let inputs = Inputs::of(input, matrix);
        let tokens = inputs.values.count;
        let (results, width) = match output {
            Output::Store(buffer) => (Results::Bf16(buffer.rewrite(tokens)), buffer.width),
            Output::Sums(sums) => (Results::F32(sums.rewrite(tokens)), sums.width),
            Output::Residual(stream, norm) => {
                return self.add_product(inputs, matrix, Update::adding(None, 1.0, Some(norm)), stream);
            }
        };
        assert!(width >= matrix.outputs, "a linear layer's output has room for every row");
        match (&matrix.segments[..], results) {
            _ if tokens == 0 => Ok(()),
            ([segment], Results::Bf16(_)) => self.product(inputs, segment, results),
            ([segment], Results::F32(_)) if !segment.interleaved => self.product(inputs, segment, results),
            _ if matrix.has_segments_end_to_end() => {
                let mut column = 0;
                matrix.segments.iter().try_for_each(|segment| {
                    column += segment.rows;
                    self.product(inputs, segment, results.starting_at(column - segment.rows))
                })
            }
            _ => self.product_in_pieces(inputs, matrix, results),
        }
    }

    /// The splits of K that suit the matrix, if there are several and its reader may be left to add them up.
    pub(super) fn splits_left_to_reader(&self, matrix: &Matrix, tokens: usize) -> Option<usize> {
        // Other steps round the sum instead of its terms.
        if self.target.deterministic || self.target.uses_gemv(tokens) || !matrix.has_segments_end_to_end() {
            return None;
        }
        Some(self.target.gemm(matrix.segments[0].shape, tokens, true).splits).filter(|&splits| splits > 1)
    }

    /// Returns the first of `splits` matrices, whose sum is the product.
    pub(super) fn product_in_splits(
        &mut self,
        input: Input<Self>,
        matrix: &Matrix,
        splits: usize,
    ) -> Result<View<bf16>> {
        let inputs = Inputs::of(input, matrix);
        let (tokens, stride) = (inputs.values.count, matrix.outputs.next_multiple_of(PADDING));
        let first = self.scratch.pieces.rows(&self.launcher.queue, splits, tokens, stride)?;
        let mut column = 0;
        for segment in &matrix.segments {
            let inputs = self.reorder(inputs, segment, 0)?;
            let gemm = self.target.gemm_among(segment.shape, tokens, splits..=splits, true);
            self.gemm(inputs, segment.whole(), gemm, Results::Bf16(first.starting_at(column)))?;
            column += segment.rows;
        }
        Ok(first)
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
        let (rows, activation) = (matrix.segments[0].shape.rows, matrix.segments[0].activation);
        match (matrix.stacking, matrix.segments.len()) {
            (Stacking::Rows, _) => Ok(()),
            (Stacking::SwiGlu, 1) => self.sum_splits(pieces, 1, Gate::Interleaved(activation), results, rows / 2),
            (Stacking::SwiGlu, _) => self.sum_splits(
                pieces,
                1,
                Gate::UpAt(rows, activation),
                results,
                matrix.outputs.next_multiple_of(PADDING / 2),
            ),
        }
    }

    fn product(&mut self, inputs: Inputs, segment: &Segment, results: Results) -> Result<()> {
        let (inputs, rows) = (self.reorder(inputs, segment, 0)?, segment.shape.rows);
        let Some(cut) = self.target.whole_wave_rows(segment.shape, inputs.values.count) else {
            return self.band_product(inputs, segment.whole(), results);
        };
        let is_gated = matches!(Written::to(results, segment.whole()), Written::Gated);
        self.band_product(inputs, segment.band(0..cut), results)?;
        self.band_product(inputs, segment.band(cut..rows), results.starting_at(if is_gated { cut / 2 } else { cut }))
    }

    fn band_product(&mut self, inputs: Inputs, band: Band, results: Results) -> Result<()> {
        let tokens = inputs.values.count;
        let in_groups = self.target.gemv_group(band.shape, tokens).filter(|_| matches!(results, Results::F32(_)));
        if let Some(group) = self.target.uses_gemv(tokens).then_some(tokens).or(in_groups) {
            let ((values, stride), plan) = (results.address_and_stride(), self.target.gemv(band.shape, group));
            let destination = Destination { values, stride, ..Default::default() };
            return self.launch_gemv(inputs, band, Written::to(results, band), destination, plan, Routed::default());
        }
        let gemm = self.target.gemm(band.shape, tokens, false);
        if gemm.splits == 1 {
            return self.gemm(inputs, band, gemm, results);
        }
        let splits = self.scratch.splits.rows(&self.launcher.queue, gemm.splits, tokens, band.shape.rows)?;
        self.gemm(inputs, band, gemm, Results::F32(splits))?;
        match results {
            Results::Bf16(_) if band.interleaved => {
                self.sum_splits(splits, gemm.splits, Gate::Interleaved(band.activation), results, band.shape.rows / 2)
            }
            _ => self.sum_splits(splits, gemm.splits, Gate::None, results, band.shape.rows),
        }
    }

    pub(super) fn update_by_product(
        &mut self,
        input: &Rows<bf16>,
        matrix: &Matrix,
        update: Update<Self>,
        stream: &mut Stream,
    ) -> Result<()> {
        self.add_product(Inputs::of(Input::Plain(input), matrix), matrix, update, stream)
    }

    fn add_product(
        &mut self,
        inputs: Inputs,
        matrix: &Matrix,
        update: Update<Self>,
        stream: &mut Stream,
    ) -> Result<()> {
        let [segment] = &matrix.segments[..] else { panic!("a matrix that updates the stream has one format") };
        let (tokens, stride) = (inputs.values.count, stream.x.stride());
        if update.starts {
            stream.x.rewrite(tokens);
        }
        assert_eq!((tokens, segment.rows), (stream.x.count, stream.x.width), "an update fits the stream");
        assert!(!segment.interleaved && inputs.norm.squares == 0, "an update is a bare product");
        let inputs = self.reorder(inputs, segment, 0)?;
        let queue = &self.launcher.queue;
        if !self.target.uses_gemv(tokens) {
            let gemm = self.target.gemm(segment.shape, tokens, true);
            let values = Results::Bf16(self.scratch.splits.rows(queue, gemm.splits, tokens, stride)?);
            self.gemm(inputs, segment.whole(), gemm, values)?;
            return self.add_terms(Terms::Parts(values, gemm.splits), update, stream);
        }
        let Some(norm) = update.plain().filter(|_| !update.starts) else {
            // A norm of the product needs all of it, which no block of the GEMV has.
            let sums = self.scratch.splits.rows(queue, 1, tokens, stride)?;
            let destination = Destination { values: sums.address, stride: stride as i32, ..Default::default() };
            self.gemv(inputs, segment.whole(), Written::F32, destination)?;
            return self.add_terms(Terms::Parts(Results::F32(sums), 1), update, stream);
        };
        assert_eq!(norm.width, stream.x.width, "a norm is as wide as the stream");
        stream.pending_epsilon = Some(norm.epsilon);
        let destination = Destination {
            values: stream.x.view().address,
            weighted: stream.normed.rewrite(tokens).address,
            squares: stream.squares.address,
            norm_weights: norm.weights.address,
            stride: stride as i32,
        };
        self.gemv(inputs, segment.whole(), Written::Stream, destination)
    }

    /// A stack of experts needs the `choices` that say whose each row is.
    pub(super) fn reorder(&mut self, inputs: Inputs, segment: &Segment, choices: Address) -> Result<Inputs> {
        let Some(order) = &segment.order else { return Ok(inputs) };
        let (from, stride) = (inputs.values, segment.shape.columns.next_multiple_of(PADDING));
        let to = self.scratch.reordered.rows(&self.launcher.queue, 1, from.count, stride)?;
        let launch = Launch::new(Kernel::new("reorder_inputs"), [from.count, stride / 128, 1], 128);
        let cost = || Cost::moving("reorder_inputs", 2 * to.bytes());
        let arguments = ReorderArguments {
            from: from.address,
            from_stride: from.stride as i32,
            order: order.address,
            to: to.address,
            choices,
        };
        // SAFETY: `order` has `stride` entries for each expert, each negative or a column of the inputs.
        unsafe { self.launcher.launch(launch, arguments, cost) }?;
        Ok(Inputs { values: to, fp8: None, ..inputs })
    }

    fn gemv(&mut self, inputs: Inputs, band: Band, written: Written, y: Destination) -> Result<()> {
        let plan = self.target.gemv(band.shape, inputs.values.count);
        self.launch_gemv(inputs, band, written, y, plan, Routed::default())
    }

    /// With several splits, `results` is followed by as many more matrices.
    fn gemm(&mut self, inputs: Inputs, band: Band, gemm: Gemm, results: Results) -> Result<()> {
        self.launch_gemm(inputs, band, gemm, results, Routed::default())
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
        let (gate, up_offset, activation) = match gate {
            Gate::None => (0, 0, Activation::default()),
            Gate::Interleaved(activation) => (1, 0, activation),
            Gate::UpAt(offset, activation) => (2, offset as i32, activation),
        };
        let macros = [("GATE", gate), activation_macro(activation), ("TO_F32", matches!(to, Results::F32(_)).into())];
        let kernel = Kernel::new("sum_splits").given(macros);
        let launch = Launch::new(kernel, [from.count, width.div_ceil(1024), 1], 256);
        let ((to, to_stride), from_stride) = (to.address_and_stride(), from.stride as i32);
        let arguments = SumArguments {
            from: from.address,
            to,
            from_stride,
            to_stride,
            splits: splits as i32,
            up_offset,
            width: width as i32,
        };
        let cost = || Cost::moving("sum_splits", splits * from.bytes());
        // SAFETY: `from` is padded, so whole quads can be read, and only `width` columns are written.
        unsafe { self.launcher.launch(launch, arguments, cost) }
    }
}
