//! The launches that start, update and read the residual stream.

use half::bf16;

use super::Cuda;
use super::arguments::{self, EmbedArguments, LayerInputArguments, ResidualArguments};
use super::buffers::{Norm, Results, Rows, Stream, View};
use super::compiler::Kernel;
use super::kv::Kv;
use super::launcher::Launch;
use super::matrix::Matrix;
use super::step::Step;
use crate::profile::Cost;
use crate::{Error, LayerInput, Result, Update};

/// `Mode` in `cuda/residual_norm.cu`.
enum Mode {
    Add,
    Start,
    Select,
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
        let arguments = EmbedArguments {
            rows: step.address(step.group_on(0, kv).rows_at),
            picked: step.picked.address,
            table: segment.whole().argument,
            first_token: first_token as i32,
            table_tokens: segment.rows as i32,
            history: kv.history.address,
            out: out.address,
            out_stride: out.stride as i32,
        };
        // SAFETY: the step has a row for each token, `group_on` vouched for its pages, and the kernel reads the table
        // only for tokens within it.
        unsafe { self.launcher.launch(launch, arguments, || Cost::moving("embed", out.bytes())) }
    }

    /// Updates the stream by the sum of `parts` matrices of its shape, the first of which is `values`.
    pub(super) fn add_parts(
        &mut self,
        values: Results,
        parts: usize,
        update: Update<Self>,
        stream: &mut Stream,
    ) -> Result<()> {
        stream.pending_epsilon = None;
        let out = stream.normed.rewrite(stream.x.count);
        let (address, is_bf16, bytes) = match values {
            Results::Bf16(view) => (view.address, true, view.bytes()),
            Results::F32(view) => (view.address, false, parts * view.bytes()),
        };
        let mode = if update.starts { Mode::Start } else { Mode::Add };
        let (launch, arguments) =
            residual_norm(&stream.x, mode, is_bf16, &update, out, self.target.norm_blocks(out.count, parts));
        let arguments = ResidualArguments { update: address, parts: parts as i32, ..arguments };
        // SAFETY: stream, update, weights and output share one padded width; the callers checked their rows.
        unsafe { self.launcher.launch(launch, arguments, || Cost::moving("residual_norm", 5 * out.bytes() + bytes)) }
    }

    /// Starts the stream from what an earlier pass has `left`. If a graph wrote that, its count of rows says nothing.
    pub(super) fn start_from<T>(
        &mut self,
        step: &Step,
        left: &Rows<T>,
        results: fn(View<T>) -> Results,
        update: Update<Self>,
        stream: &mut Stream,
    ) -> Result<()> {
        assert!(update.starts && left.width == stream.x.width, "a pass starts from rows of its own width");
        stream.x.rewrite(step.shape.tokens);
        self.add_parts(results(left.first(step.shape.tokens)), 1, update, stream)
    }

    pub(super) fn run_select(&mut self, step: &Step, stream: &Stream, norm: &Norm, out: &mut Rows<bf16>) -> Result<()> {
        assert_eq!((stream.x.count, stream.x.width), (step.shape.tokens, out.width), "the stream is this step's");
        let out = out.rewrite(step.shape.picks);
        let (launch, arguments) =
            residual_norm(&stream.x, Mode::Select, false, &Update::adding(None, 1.0, Some(norm)), out, 1);
        let arguments = ResidualArguments { rows: step.address(step.pick_rows_at), ..arguments };
        // SAFETY: stream, weights and output share one padded width, and the step lists a row for each pick.
        unsafe { self.launcher.launch(launch, arguments, || Cost::moving("residual_norm", 5 * out.bytes())) }
    }

    pub(super) fn run_layer_input(&mut self, gate: &Rows<bf16>, input: LayerInput<Self>) -> Result<()> {
        let LayerInput { looked_up, scale, projected, norm, slice } = input;
        let fits = |all: &Rows<f32>| (all.count, all.width) == (gate.count, looked_up.width);
        let within = norm.width == gate.width && (slice + 1) * gate.width <= looked_up.width;
        assert!(fits(looked_up) && fits(projected) && within, "a layer's input fits its gate");
        let arguments = LayerInputArguments {
            gate: gate.memory.address,
            looked_up: looked_up.view().starting_at(slice * gate.width).address,
            projected: projected.view().starting_at(slice * gate.width).address,
            weights: norm.weights.address,
            gate_stride: gate.stride() as i32,
            stride: looked_up.stride() as i32,
            width: gate.width as i32,
            scale,
            epsilon: norm.epsilon,
        };
        let launch = Launch::new(Kernel::new("gate_layer_input"), [gate.count, 1, 1], 256);
        // SAFETY: the assertion above.
        unsafe { self.launcher.launch(launch, arguments, || Cost::moving("gate_layer_input", 6 * gate.view().bytes())) }
    }
}

/// A launch of `residual_norm`, and its arguments but for those that say what it reads.
fn residual_norm(
    x: &Rows<f32>,
    mode: Mode,
    bf16_update: bool,
    update: &Update<Cuda>,
    out: View<bf16>,
    cluster: usize,
) -> (Launch, ResidualArguments) {
    let argument = |norm: &Norm| {
        assert_eq!(x.width, norm.width, "a norm is as wide as the stream");
        arguments::Norm { weights: norm.weights.address, epsilon: norm.epsilon }
    };
    let threads = (out.stride / 4 / cluster).next_multiple_of(32).min(512);
    let kernel = Kernel::new("residual_norm").given([
        ("WIDTH", x.width),
        ("STRIDE", out.stride),
        ("THREADS", threads),
        ("CLUSTER", cluster),
        ("MODE", mode as usize),
        ("BF16_UPDATE", bf16_update.into()),
        ("NORMS_UPDATE", update.norm.is_some().into()),
        ("NORMS_OUT", update.next.is_some().into()),
    ]);
    let arguments = ResidualArguments {
        stream: x.memory.address,
        out: out.address,
        update_norm: update.norm.map(argument).unwrap_or_default(),
        out_norm: update.next.map(argument).unwrap_or_default(),
        scale: update.scale,
        ..Default::default()
    };
    (Launch { cluster, ..Launch::new(kernel, [out.count * cluster, 1, 1], threads) }, arguments)
}
