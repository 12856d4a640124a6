//! The launches that start, update and read the residual stream.

use half::bf16;

use super::Cuda;
use super::attention::Kv;
use super::buffers::{Norm, Rows, Stream, View};
use super::compiler::Kernel;
use super::driver::Address;
use super::launcher::{Launch, arguments};
use super::linear::Results;
use super::matrix::Matrix;
use super::step::Step;
use crate::profile::Cost;
use crate::{Error, Result};

/// What is added to the stream: the sum of `parts` matrices of its shape, the first of which is `values`.
pub struct Update {
    pub values: Results,
    pub parts: usize,
    /// Whether the stream's old contents are dropped.
    pub starts: bool,
}

/// `Mode` in `cuda/residual_norm.cu`, with its inputs.
enum Source {
    Update(Update),
    /// The address of a list of the stream's rows.
    Rows(Address),
}

impl Cuda {
    pub(super) fn run_embed(
        &mut self,
        step: &Step,
        table: &Matrix,
        first_token: usize,
        kv: &Kv,
        out: &mut Rows<f32>,
    ) -> Result<()> {
        let segment = &table.segments[0];
        if segment.order.is_some() {
            return Err(Error::Unsupported(
                "an embedding table that is quantized with reordered groups is not supported".into(),
            ));
        }
        assert_eq!(out.width, table.inputs, "embeddings are as wide as their table");
        let out = out.rewrite(step.shape.tokens);
        let threads = (out.stride / 8).next_multiple_of(32).min(512);
        let launch = Launch::new(segment.shape.format.kernel("embed"), [out.count, 1, 1], threads);
        let (first_token, table_tokens, stride) = (first_token as i32, segment.rows as i32, out.stride as i32);
        // SAFETY: the step has a row for each token, `Kv::check` vouched for its pages, and the kernel reads the
        // table only for tokens within it.
        unsafe {
            self.launcher.launch(
                launch,
                arguments![
                    step.tables.address,
                    step.picked.address,
                    segment.argument(),
                    first_token,
                    table_tokens,
                    kv.check(step).history.address,
                    out.address,
                    stride
                ],
                || Cost::moving("embed", out.bytes()),
            )
        }
    }

    pub(super) fn update_stream(&mut self, update: Update, norm: &Norm, stream: &mut Stream) -> Result<()> {
        stream.pending_epsilon = None;
        let out = stream.normed.rewrite(stream.x.count);
        self.residual_norm(&stream.x, Source::Update(update), norm, out)
    }

    pub(super) fn run_select(&mut self, step: &Step, stream: &Stream, norm: &Norm, out: &mut Rows<bf16>) -> Result<()> {
        assert_eq!((stream.x.count, stream.x.width), (step.shape.tokens, out.width), "the stream is this step's");
        self.residual_norm(&stream.x, Source::Rows(step.pick_rows()), norm, out.rewrite(step.shape.picks))
    }

    fn residual_norm(&mut self, x: &Rows<f32>, source: Source, norm: &Norm, out: View<bf16>) -> Result<()> {
        assert_eq!(x.width, norm.width, "a norm is as wide as the stream");
        let (mode, update, parts, rows) = match source {
            Source::Update(Update { values, parts, starts }) => (usize::from(starts), Some(values), parts, 0),
            Source::Rows(rows) => (2, None, 0, rows),
        };
        let (update, update_bytes, is_bf16) = match update {
            Some(Results::Bf16(view)) => (view.address, view.bytes(), true),
            Some(Results::F32(view)) => (view.address, parts * view.bytes(), false),
            None => (0, 0, false),
        };
        let threads = (out.stride / 4).min(512);
        let kernel = Kernel::new("residual_norm").given([
            ("WIDTH", x.width),
            ("STRIDE", out.stride),
            ("THREADS", threads),
            ("MODE", mode),
            ("BF16_UPDATE", is_bf16.into()),
        ]);
        // SAFETY: stream, update, weights and output share one padded width; the callers checked their rows.
        unsafe {
            self.launcher.launch(
                Launch::new(kernel, [out.count, 1, 1], threads),
                arguments![
                    x.memory.address,
                    update,
                    parts as i32,
                    rows,
                    norm.weights.address,
                    norm.epsilon,
                    out.address
                ],
                || Cost::moving("residual_norm", 5 * out.bytes() + update_bytes),
            )
        }
    }
}
