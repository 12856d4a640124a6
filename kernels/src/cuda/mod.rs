//! The CUDA backend.
//!
//! The kernels are in `kernels/cuda`. `tiles` chooses among them, `linear`, `residual`, `attention`, `delta`, `experts`
//! and `sample` launch them with the structs of `arguments`, and `graphs` records whole passes. The driver, NVRTC and
//! NCCL are loaded at run time.

mod arguments;
mod attention;
mod buffers;
mod card;
mod collectives;
mod compiler;
mod delta;
mod driver;
mod experts;
mod format;
mod graphs;
mod inspect;
mod kv;
mod launcher;
mod libcuda;
mod libraries;
mod linear;
mod matrix;
mod nccl;
mod nvrtc;
mod products;
mod records;
mod residual;
mod runs;
mod sample;
mod sampler;
mod sources;
mod staging;
mod step;
mod tables;
#[cfg(test)]
mod tests;
mod tiles;
mod timer;
mod upload;

use std::collections::HashMap;
use std::rc::Rc;

use attention::{Qkv, Rope};
use buffers::{Norm, PADDING, Results, Rows, Scratch, Stream};
use card::Card;
pub use card::{OtherCard, device_count};
use compiler::Compiler;
use driver::{Address, Queue};
use half::bf16;
use kv::Kv;
use launcher::Launcher;
use matrix::Matrix;
use nccl::{Communicator, Nccl};
pub use nccl::{NcclAbort, NcclId};
use residual::Terms;
use staging::Staging;
use step::Step;
use tiles::{GEMV_MOST_TOKENS, Target, WIDEST_TILE};

use crate::{
    Addend, AnyPart, Attend, Attention, AttentionForm, Backend, Batch, CacheGroup, Delta, Device, Experts, Heads,
    Input, KernelTime, KvShape, LayerInput, Limits, Mask, MatrixForm, Memory, Mixed, Options, Output, Part, Picked,
    Result, Stacking, Update, Work,
};

/// One GPU. It stays on the thread that opened it.
pub struct Cuda {
    group: Option<Rc<Communicator>>,
    uses_graphs: bool,
    /// Counts the calls of `new_kv`, each of which outdates what was recorded.
    epoch: u64,
    /// Whether a matrix was loaded that takes inputs in e4m3 with a scale for each token.
    has_fp8_reader: bool,
    target: Target,
    scratch: Scratches,
    /// A profile repeats one kind of launch without the others, so during one each layer of experts, known by its
    /// weights, keeps its routes.
    profiled_routes: Option<HashMap<Address, Scratch>>,
    staging: Option<Staging>,
    launcher: Launcher,
}

#[derive(Default)]
struct Scratches {
    /// The splits of a product or of attention.
    splits: Scratch,
    /// The results of a matrix's segments or of the ranks, or splits that attention adds up.
    pieces: Scratch,
    reordered: Scratch,
    /// Between an expert's two products.
    inner: Scratch,
    fp8_inputs: Scratch,
    token_scales: Scratch,
    routes: Scratch,
    /// Zeros between launches.
    counters: Scratch,
}

impl Scratches {
    fn each(&mut self) -> [&mut Scratch; 8] {
        let Self { splits, pieces, reordered, inner, fp8_inputs, token_scales, routes, counters } = self;
        [splits, pieces, reordered, inner, fp8_inputs, token_scales, routes, counters]
    }
}

/// What was found of the driver, the cards, NVRTC and NCCL, or how to get what was not.
pub fn survey() -> Vec<(&'static str, Result<String>)> {
    let driver = card::start_driver();
    let capability = Card::query(0).ok().map(|card| card.capability);
    let compiler = Compiler::find(*driver.as_ref().unwrap_or(&13_000), capability);
    let cards = (0..device_count().unwrap_or(0)).map(|ordinal| {
        let describe = |card: Card| format!("{ordinal}: {}, {}, {} SMs", card.name, card.target(), card.sms);
        ("card", Card::query(ordinal).map(describe))
    });
    let nvrtc = compiler
        .map(|Compiler { version: (major, minor), found, .. }| format!("{major}.{minor}, {}", found.path.display()));
    let nccl = Nccl::get().map(|Nccl { version, found, .. }| {
        format!("{}.{}.{}, {}", version / 10_000, version / 100 % 100, version % 100, found.path.display())
    });
    let driver = driver.map(|version| format!("CUDA {}", card::version_text(version)));
    [("driver", driver)].into_iter().chain(cards).chain([("NVRTC", nvrtc), ("NCCL", nccl)]).collect()
}

impl Cuda {
    /// Opens a card. `WARPLINE_NO_DEPENDENT_LAUNCH=1` keeps kernels from overlapping, and must change no result.
    pub fn open(ordinal: usize, options: Options) -> Result<Self> {
        Self::open_as(ordinal, None, options)
    }

    /// The same, but with the kernels and tiles that an `other` card would get.
    pub fn open_as(ordinal: usize, other: Option<OtherCard>, options: Options) -> Result<Self> {
        let card = other.into_iter().try_fold(Card::query(ordinal)?, Card::posing_as)?;
        let compiler = Compiler::find(card::start_driver()?, Some(card.true_capability))?;
        Ok(Self::on(card, compiler, Queue::open(ordinal)?, options))
    }

    fn on(card: Card, compiler: Compiler, queue: Queue, options: Options) -> Self {
        let switched_off = std::env::var_os("WARPLINE_NO_DEPENDENT_LAUNCH").is_some_and(|value| value != "0");
        let target = Target::new(&card, options);
        let dependent_launch = target.dependent_launch && !switched_off;
        Self {
            group: None,
            uses_graphs: !options.no_graphs,
            epoch: 0,
            has_fp8_reader: false,
            target,
            scratch: Scratches::default(),
            profiled_routes: None,
            staging: None,
            launcher: Launcher::new(card, queue, compiler, dependent_launch),
        }
    }
}

impl Backend for Cuda {
    type Matrix = Matrix;
    type Norm = Norm;
    type Rope = Rope;
    type Buffer = Rows<bf16>;
    type Sums = Rows<f32>;
    type Stream = Stream;
    type Kv = Kv;
    type Step = Step;

    fn device(&self) -> Device {
        let Card { name, datasheet_gb_s, .. } = &self.launcher.card;
        Device { name: name.clone(), is_gpu: true, datasheet_gb_s: Some(*datasheet_gb_s) }
    }

    fn memory(&self) -> Result<Memory> {
        self.launcher.queue.memory()
    }

    fn load_matrix(&mut self, parts: &[Part], stacking: Stacking) -> Result<Matrix> {
        self.load_matrix_as(&parts.iter().map(Part::to_any).collect::<Vec<_>>(), MatrixForm::of(stacking))
    }

    fn load_matrix_as(&mut self, parts: &[AnyPart], form: MatrixForm) -> Result<Matrix> {
        let matrix = self.build_matrix(parts, form)?;
        self.has_fp8_reader |= matrix.segments.iter().any(|segment| self.target.takes_fp8_rows(segment.shape));
        Ok(matrix)
    }

    fn load_sums(&mut self, values: &[f32]) -> Result<Rows<f32>> {
        let sums = self.new_sums(1, values.len())?;
        self.launcher.queue.write(&sums.memory, values).map(|()| sums)
    }

    fn matrix_bytes(matrix: &Matrix) -> usize {
        matrix.segments.iter().map(|segment| segment.shape.bytes()).sum()
    }

    fn load_norm(&mut self, weights: &[f32], epsilon: f32) -> Result<Norm> {
        let mut padded = weights.to_vec();
        padded.resize(weights.len().next_multiple_of(PADDING), 0.0);
        Ok(Norm { weights: self.launcher.queue.upload(&padded)?, width: weights.len(), epsilon })
    }

    fn load_rope(&mut self, frequencies: &[f32], magnitude: f32) -> Result<Rope> {
        Ok(Rope { frequencies: self.launcher.queue.upload(frequencies)?, rotated: 2 * frequencies.len(), magnitude })
    }

    fn new_buffer(&mut self, rows: usize, width: usize) -> Result<Rows<bf16>> {
        Rows::new(&self.launcher.queue, rows, width)
    }

    fn new_sums(&mut self, rows: usize, width: usize) -> Result<Rows<f32>> {
        Rows::new(&self.launcher.queue, rows, width)
    }

    fn new_stream(&mut self, rows: usize, width: usize) -> Result<Stream> {
        let (x, normed) = (self.new_sums(rows, width)?, self.new_buffer(rows, width)?);
        let squares = self.launcher.queue.allocate(4 * GEMV_MOST_TOKENS * x.stride() / 16)?;
        let queue = &self.launcher.queue;
        let room = || Ok((Rows::new(queue, rows, width)?, queue.allocate(4 * (rows + WIDEST_TILE))?));
        Ok(Stream { x, normed, squares, pending_epsilon: None, fp8: self.has_fp8_reader.then(room).transpose()? })
    }

    fn new_step(&mut self, limits: &Limits) -> Result<Step> {
        self.new_grouped_step(limits, &[], false)
    }

    fn new_grouped_step(&mut self, limits: &Limits, windows: &[CacheGroup], recurrent: bool) -> Result<Step> {
        self.staging = None;
        Step::new(&self.launcher.queue, &self.target, limits, windows, recurrent, None)
    }

    fn new_draft_step(&mut self, main: &Step, limits: &Limits, windows: &[CacheGroup]) -> Result<Step> {
        let keep_all = windows.iter().all(|group| group.first_page(limits.context_tokens) == 0);
        assert!(keep_all, "a token that moves back finds its pages");
        self.staging = None;
        Step::new(&self.launcher.queue, &self.target, limits, windows, false, Some(main))
    }

    fn may_have_picks(&self, step: &Step) -> bool {
        step.shape.picks > 0
    }

    fn state_width(&self, heads: Heads) -> usize {
        delta::state_width(heads)
    }

    fn page_bytes(&self, shape: KvShape) -> usize {
        kv::page_bytes(shape)
    }

    fn new_kv(&mut self, shape: KvShape) -> Result<Kv> {
        self.epoch += 1;
        self.new_cache(shape)
    }

    fn new_cache(&mut self, shape: KvShape) -> Result<Kv> {
        Kv::new(&self.launcher.queue, shape)
    }

    fn prepare(&mut self, step: &mut Step, pass: impl FnMut(&mut Self, &Step) -> Result<()>) -> Result<()> {
        self.prepare_every_step(step, pass)
    }

    fn record(&mut self, step: &mut Step, pass: impl FnMut(&mut Self, &Step) -> Result<()>) -> Result<()> {
        self.record_every_bucket(step, pass)
    }

    fn load_step(&mut self, step: &mut Step, batch: &Batch) -> Result<()> {
        assert_eq!(step.groups.len(), 1, "a bare batch has the pages of one group");
        self.load_work(step, &batch.clone().into())
    }

    fn load_work(&mut self, step: &mut Step, work: &Work) -> Result<()> {
        self.launcher.break_overlap();
        step.load(&self.launcher.queue, &self.target, work)?;
        self.run_accept(step)
    }

    fn forward(&mut self, step: &Step, pass: impl FnOnce(&mut Self, &Step) -> Result<()>) -> Result<()> {
        self.run_forward(step, pass)
    }

    fn embed(
        &mut self,
        step: &Step,
        table: &Matrix,
        first_token: usize,
        kv: &mut Kv,
        out: &mut Rows<f32>,
    ) -> Result<()> {
        self.run_embed(step, table, first_token, kv, out)
    }

    fn start_stream(&mut self, x: &Rows<f32>, norm: &Norm, stream: &mut Stream) -> Result<()> {
        self.update_stream(Addend::Sums(x), Update::starting(1.0, Some(norm)), stream)
    }

    fn add_to_stream(&mut self, x: &Rows<f32>, norm: &Norm, stream: &mut Stream) -> Result<()> {
        self.update_stream(Addend::Sums(x), Update::adding(None, 1.0, Some(norm)), stream)
    }

    fn update_stream(&mut self, addend: Addend<Self>, update: Update<Self>, stream: &mut Stream) -> Result<()> {
        let x = match addend {
            Addend::Sums(x) => x,
            Addend::Stream(other) => &other.x,
            Addend::LeftStream(step, other) => return self.start_from(step, &other.x, Results::F32, update, stream),
            Addend::LeftBuffer(step, other) => return self.start_from(step, other, Results::Bf16, update, stream),
            Addend::Nothing => return self.add_terms(Terms::Parts(Results::F32(stream.x.view()), 0), update, stream),
            Addend::Product(input, matrix) => return self.update_by_product(input, matrix, update, stream),
        };
        if update.starts {
            stream.x.rewrite(x.count);
        }
        assert_eq!((x.count, x.width), (stream.x.count, stream.x.width), "an update has the stream's shape");
        self.add_terms(Terms::Parts(Results::F32(x.view()), 1), update, stream)
    }

    fn linear(&mut self, input: Input<Self>, matrix: &Matrix, output: Output<Self>) -> Result<()> {
        self.run_linear(input, matrix, output)
    }

    fn attention(
        &mut self,
        step: &Step,
        qkv: &mut Rows<bf16>,
        layer: Attention<Self>,
        kv: &mut Kv,
        out: &mut Rows<bf16>,
    ) -> Result<()> {
        self.run_attention(step, Qkv::whole(qkv), Attend::new(layer, AttentionForm::default(), None), kv, out)
    }

    fn attend(
        &mut self,
        step: &Step,
        qkv: &mut Rows<bf16>,
        layer: Attend<Self>,
        kv: &mut Kv,
        out: &mut Rows<bf16>,
    ) -> Result<()> {
        self.run_attention(step, Qkv::whole(qkv), layer, kv, out)
    }

    fn project_and_attend(
        &mut self,
        step: &Step,
        (input, matrix): (Input<Self>, &Matrix),
        qkv: &mut Rows<bf16>,
        layer: Attend<Self>,
        kv: &mut Kv,
        out: &mut Rows<bf16>,
    ) -> Result<()> {
        let qkv = self.project(step, input, matrix, qkv)?;
        self.run_attention(step, qkv, layer, kv, out)
    }

    fn delta(
        &mut self,
        step: &Step,
        projected: &Rows<bf16>,
        gates: &Rows<f32>,
        layer: Delta<Self>,
        states: &mut Rows<f32>,
        out: &mut Rows<bf16>,
    ) -> Result<()> {
        self.run_delta(step, (projected, gates), layer, states, out)
    }

    fn experts(&mut self, step: &Step, layer: Experts<Self>, stream: &mut Stream, to: Mixed<Self>) -> Result<()> {
        self.run_experts(step, layer, stream, to)
    }

    fn experts_read(&self, step: &Step) -> u64 {
        step.sampler.experts_collected
    }

    fn gate_by_layer_input(&mut self, gate: &mut Rows<bf16>, input: LayerInput<Self>) -> Result<()> {
        self.run_layer_input(gate, input)
    }

    fn cap_logits(&mut self, logits: &mut Rows<f32>, cap: f32) -> Result<()> {
        self.run_cap(logits.view(), cap)
    }

    fn select_picks(&mut self, step: &Step, stream: &Stream, norm: &Norm, out: &mut Rows<bf16>) -> Result<()> {
        self.run_select(step, stream, norm, out)
    }

    fn keep_picks(&mut self, step: &Step, all: &Stream, norm: Option<&Norm>, picks: &mut Stream) -> Result<bool> {
        // Other steps have few rows to drop, and may be padded. Those with more tokens than there can be picks are
        // prepared as tiled ones, so the blocks that follow have no kernels for them.
        let is_long = step.shape.tokens > step.limits.picks && !step.follows && !self.target.deterministic;
        let narrows = step.shape.tiled || is_long;
        if narrows {
            self.run_keep(step, all, norm, picks)?;
        }
        Ok(narrows)
    }

    fn all_reduce(&mut self, x: &mut Rows<f32>) -> Result<()> {
        self.run_all_reduce(x.view())
    }

    fn all_gather(&mut self, share: &Rows<f32>, whole: &mut Rows<f32>) -> Result<()> {
        self.run_all_gather(share, whole)
    }

    fn sample(&mut self, step: &mut Step, logits: &Rows<f32>, kv: &Kv, masks: &[Mask]) -> Result<()> {
        self.run_sample(step, logits, kv, masks)
    }

    fn collect(&mut self, step: &mut Step) -> Result<Vec<Picked>> {
        step.sampler.collect(|done| self.wait_for(done))
    }

    fn profile(
        &mut self,
        step: &Step,
        mut pass: impl FnMut(&mut Self, &Step) -> Result<()>,
    ) -> Result<Vec<KernelTime>> {
        self.time_by_kernel(|cuda| pass(cuda, step))
    }

    fn read_ceiling_gb_s(&mut self) -> Result<f64> {
        self.measure_reads()
    }
}
