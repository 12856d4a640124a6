//! The launches that start, update and read the residual stream.

use half::bf16;

use super::Cuda;
use super::arguments::{self, EmbedArguments, LayerInputArguments, ResidualArguments};
use super::buffers::{Fp8Inputs, Norm, Results, Rows, Stream, View};
use super::compiler::Kernel;
use super::driver::Address;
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
    /// These two have the list of rows.
    Select(Address),
    Keep(Address),
}

/// What `residual_norm` adds up for each token.
#[derive(Clone, Copy)]
pub enum Terms {
    /// So many matrices of the stream's shape, of which this is the first.
    Parts(Results, usize),
    /// Rows that are sorted by expert, by the weights of a token's `slots` choices.
    Experts { sorted: View<bf16>, choices: Address, slots: usize },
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

    /// Updates the stream by the terms' sum.
    pub(super) fn add_terms(&mut self, terms: Terms, update: Update<Self>, stream: &mut Stream) -> Result<()> {
        self.write_stream(if update.starts { Mode::Start } else { Mode::Add }, terms, &update, stream)
    }

    fn write_stream(&mut self, mode: Mode, terms: Terms, update: &Update<Self>, stream: &mut Stream) -> Result<()> {
        stream.pending_epsilon = None;
        let out = stream.normed.rewrite(stream.x.count);
        self.residual_norm(&stream.x, mode, terms, update, Some(out), stream.fp8_inputs())
    }

    /// Writes the terms' bare sum.
    pub(super) fn sum_terms(&mut self, terms: Terms, sums: &Rows<f32>) -> Result<()> {
        self.residual_norm(sums, Mode::Start, terms, &Update::starting(1.0, None), None, None)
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
        self.add_terms(Terms::Parts(results(left.first(step.shape.tokens)), 1), update, stream)
    }

    pub(super) fn run_select(&mut self, step: &Step, stream: &Stream, norm: &Norm, out: &mut Rows<bf16>) -> Result<()> {
        assert_eq!((stream.x.count, stream.x.width), (step.shape.tokens, out.width), "the stream is this step's");
        let out = out.rewrite(step.shape.picks);
        let (mode, nothing) =
            (Mode::Select(step.address(step.pick_rows_at)), Terms::Parts(Results::F32(stream.x.view()), 0));
        self.residual_norm(&stream.x, mode, nothing, &Update::adding(None, 1.0, Some(norm)), Some(out), None)
    }

    pub(super) fn run_keep(
        &mut self,
        step: &Step,
        all: &Stream,
        norm: Option<&Norm>,
        picks: &mut Stream,
    ) -> Result<()> {
        assert_eq!((all.x.count, all.x.width), (step.shape.tokens, picks.x.width), "the stream is this step's");
        picks.x.rewrite(step.shape.picks);
        let (mode, rows) = (Mode::Keep(step.address(step.pick_rows_at)), Terms::Parts(Results::F32(all.x.view()), 1));
        self.write_stream(mode, rows, &Update::starting(1.0, norm), picks)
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

    fn residual_norm(
        &mut self,
        x: &Rows<f32>,
        mode: Mode,
        terms: Terms,
        update: &Update<Self>,
        out: Option<View<bf16>>,
        fp8: Option<Fp8Inputs>,
    ) -> Result<()> {
        let (values, parts, choices, slots) = match terms {
            Terms::Parts(values, parts) => (values, parts, 0, 0),
            Terms::Experts { sorted, choices, slots } => (Results::Bf16(sorted), 1, choices, slots),
        };
        let ((address, _), is_bf16) = (values.address_and_stride(), matches!(values, Results::Bf16(_)));
        let (mode, rows) = match mode {
            Mode::Add => (0, 0),
            Mode::Start => (1, 0),
            Mode::Select(rows) => (2, rows),
            Mode::Keep(rows) => (3, rows),
        };
        let (tokens, stride) = (out.map_or(x.count, |out| out.count), x.stride());
        let threads = (stride / 4).min(512);
        let kernel = Kernel::new("residual_norm").given([
            ("WIDTH", x.width),
            ("STRIDE", stride),
            ("THREADS", threads),
            ("MODE", mode),
            ("BF16_UPDATE", is_bf16.into()),
            ("PARTS", parts),
            ("SLOTS", slots),
            ("NORMS_UPDATE", update.norm.is_some().into()),
            ("NORMS_OUT", update.next.is_some().into()),
            ("TO_FP8", fp8.is_some().into()),
        ]);
        let argument = |norm: &Norm| {
            assert_eq!(x.width, norm.width, "a norm is as wide as the stream");
            arguments::Norm { weights: norm.weights.address, epsilon: norm.epsilon }
        };
        let arguments = ResidualArguments {
            stream: x.memory.address,
            update: address,
            rows,
            choices,
            out: out.map_or(0, |out| out.address),
            codes: fp8.map_or(0, |fp8| fp8.codes.address),
            token_scales: fp8.map_or(0, |fp8| fp8.scales),
            update_norm: update.norm.map(argument).unwrap_or_default(),
            out_norm: update.next.map(argument).unwrap_or_default(),
            scale: update.scale,
        };
        let launch = Launch::new(kernel, [tokens, 1, 1], threads);
        let value_bytes = 10 + usize::from(fp8.is_some()) + parts.max(slots) * if is_bf16 { 2 } else { 4 };
        let cost = || Cost::moving("residual_norm", value_bytes * tokens * stride);
        // SAFETY: stream, terms, weights and output share one padded width; the callers checked their rows.
        unsafe { self.launcher.launch(launch, arguments, cost) }
    }
}
