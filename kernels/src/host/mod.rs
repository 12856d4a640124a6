//! The backends that run on the host. They share everything but their [`Arithmetic`]; activations are f32
//! throughout.

mod arithmetic;
mod attention;
mod cache;
mod cpu;
mod delta;
pub(crate) mod machine;
mod packed;
mod product;
mod recurrence;
mod reference;
mod routing;
mod rows;
mod sample;
mod simd;
mod step;

use std::sync::atomic::Ordering;
use std::time::Instant;

pub(crate) use arithmetic::Arithmetic;
use arithmetic::Draw;
use cache::Cache;
pub(crate) use rows::Rows;
use rows::{Norm, Rope};
use step::Step;

use crate::profile::{Cost, Profile};
use crate::{
    Activation, Addend, AnyPart, Attend, Attention, AttentionForm, Backend, Batch, CacheGroup, Delta, Device, Drafting,
    Exchange, Experts, Heads, Input, KernelTime, KvShape, LayerInput, Limits, Mask, MatrixForm, Memory, Mixed, Output,
    Part, Picked, Result, Stacking, Token, Update, Weights, Work,
};

/// The CPU backend. A token's result does not depend on its batch, nor on the number of threads.
pub type Cpu = Host<cpu::Threaded>;

/// A slow, obvious backend for tests.
pub type Reference = Host<reference::Obvious>;

/// See [`Cpu`] and [`Reference`].
#[derive(Default)]
pub struct Host<A> {
    arithmetic: A,
    exchange: Option<Box<dyn Exchange>>,
    profile: Option<Profile>,
}

impl Cpu {
    /// A backend that computes on `threads` threads, the caller's included.
    pub fn new(threads: usize) -> Self {
        Self { arithmetic: cpu::Threaded::new(threads), exchange: None, profile: None }
    }
}

pub struct Matrix<W> {
    parts: Vec<LoadedPart<W>>,
    /// If the parts are gate and up.
    gate: Option<Activation>,
    columns: usize,
}

struct LoadedPart<W> {
    weights: W,
    rows: usize,
    bias: Option<Vec<f32>>,
}

pub struct Stream {
    pub(crate) x: Rows,
    normed: Rows,
}

impl<A: Arithmetic> Host<A> {
    /// Makes this backend one rank of several.
    pub fn join(&mut self, exchange: Box<dyn Exchange>) {
        self.exchange = Some(exchange);
    }

    fn note(&mut self, started: Instant, cost: impl FnOnce() -> Cost) {
        if let Some(profile) = &mut self.profile {
            profile.add(cost(), started.elapsed().as_secs_f64() * 1e6);
        }
    }

    /// Every rank's `x`, in rank order.
    fn gather(&mut self, name: &str, x: &Rows) -> Result<Vec<Rows>> {
        let started = Instant::now();
        let Some(exchange) = self.exchange.as_mut().filter(|_| x.count() > 0) else { return Ok(vec![x.clone()]) };
        let all = exchange.all_gather(&x.values)?;
        self.note(started, || Cost::moving(name, size_of_val(&x.values[..])));
        Ok(all.chunks(x.values.len()).map(|values| Rows { width: x.width, values: values.to_vec() }).collect())
    }

    fn product(&mut self, matrix: &Matrix<A::Weights>, input: &Rows) -> Rows {
        self.product_of_parts(matrix, &matrix.parts, input)
    }

    fn product_of_parts(
        &mut self,
        matrix: &Matrix<A::Weights>,
        parts: &[LoadedPart<A::Weights>],
        input: &Rows,
    ) -> Rows {
        assert_eq!(input.width, matrix.columns, "a linear layer's input is as wide as its matrix");
        let started = Instant::now();
        let mut outputs = Vec::new();
        for part in parts {
            let mut output = self.arithmetic.multiply(&part.weights, part.rows, input);
            if let Some(bias) = &part.bias {
                output.values.iter_mut().zip(bias.iter().cycle()).for_each(|(value, bias)| *value += bias);
            }
            outputs.push(output);
        }
        let rows = parts.iter().map(|part| part.rows).sum();
        let result = match (matrix.gate, &mut outputs[..]) {
            (Some(activation), [gate, up]) => {
                self.arithmetic.gate(activation, &mut gate.values, &up.values);
                outputs.swap_remove(0)
            }
            (_, [_]) => outputs.swap_remove(0),
            _ => {
                let mut result = Rows { width: rows, values: Vec::with_capacity(rows * input.count()) };
                for token in 0..input.count() {
                    outputs.iter().for_each(|output| result.values.extend_from_slice(output.row(token)));
                }
                result
            }
        };
        self.note(started, || {
            Cost::linear(
                "linear",
                rows,
                matrix.columns,
                input.count(),
                parts.iter().map(|part| A::bytes(&part.weights)).sum(),
            )
        });
        result
    }

    fn normalize(rows: &mut Rows, norm: &Norm) {
        assert_eq!(rows.width, norm.weights.len(), "a norm is as wide as its input");
        rows.iter_mut().for_each(|row| A::normalize(row, Some(&norm.weights), norm.epsilon));
    }
}

impl<A: Arithmetic> Backend for Host<A> {
    type Matrix = Matrix<A::Weights>;
    type Norm = Norm;
    type Rope = Rope;
    type Buffer = Rows;
    type Sums = Rows;
    type Stream = Stream;
    type Kv = Cache;
    type Step = Step;

    fn device(&self) -> Device {
        Device { name: machine::processor_name(), is_gpu: false, datasheet_gb_s: None }
    }

    fn memory(&self) -> Result<Memory> {
        Ok(machine::memory())
    }

    fn load_matrix(&mut self, parts: &[Part], stacking: Stacking) -> Result<Self::Matrix> {
        self.load_matrix_as(&parts.iter().map(Part::to_any).collect::<Vec<_>>(), MatrixForm::of(stacking))
    }

    fn load_matrix_as(&mut self, parts: &[AnyPart], form: MatrixForm) -> Result<Self::Matrix> {
        let columns = form.check(parts);
        let load = |part: &AnyPart| {
            let weights = match part {
                AnyPart::Weights(Part { weights, .. }) => {
                    A::load(weights.in_form(form).map(Weights::Quantized).as_ref().unwrap_or(weights), form.fp4)
                }
                AnyPart::Lent(codes, lent, _) => A::load(&lent.fill(codes), false),
                AnyPart::Blocks(blocks, _) => A::load_blocks(blocks),
            };
            LoadedPart { weights, rows: part.rows(), bias: part.bias().map(<[f32]>::to_vec) }
        };
        Ok(Matrix { parts: parts.iter().map(load).collect(), gate: form.gate, columns })
    }

    fn load_sums(&mut self, values: &[f32]) -> Result<Rows> {
        Ok(Rows { width: values.len(), values: values.to_vec() })
    }

    fn matrix_bytes(matrix: &Self::Matrix) -> usize {
        matrix.parts.iter().map(|part| A::bytes(&part.weights)).sum()
    }

    fn load_norm(&mut self, weights: &[f32], epsilon: f32) -> Result<Norm> {
        Ok(Norm { weights: weights.to_vec(), epsilon })
    }

    fn load_rope(&mut self, frequencies: &[f32], magnitude: f32) -> Result<Rope> {
        Ok(Rope { frequencies: frequencies.to_vec(), magnitude })
    }

    fn new_buffer(&mut self, _rows: usize, width: usize) -> Result<Rows> {
        Ok(Rows::new(width))
    }

    fn new_sums(&mut self, _rows: usize, width: usize) -> Result<Rows> {
        Ok(Rows::new(width))
    }

    fn new_stream(&mut self, _rows: usize, width: usize) -> Result<Stream> {
        Ok(Stream { x: Rows::new(width), normed: Rows::new(width) })
    }

    fn new_step(&mut self, _limits: &Limits) -> Result<Step> {
        Ok(Step::default())
    }

    fn new_grouped_step(&mut self, _limits: &Limits, windows: &[CacheGroup], _recurrent: bool) -> Result<Step> {
        Ok(Step { windows: windows.to_vec(), ..Step::default() })
    }

    fn new_draft_step(&mut self, main: &Step, _limits: &Limits, windows: &[CacheGroup]) -> Result<Step> {
        Ok(Step { windows: windows.to_vec(), picked: main.picked.clone(), ..Step::default() })
    }

    fn may_have_picks(&self, step: &Step) -> bool {
        step.work.batch.pick_count() > 0
    }

    fn state_width(&self, heads: Heads) -> usize {
        delta::slot_widths(heads).iter().sum()
    }

    fn new_kv(&mut self, shape: KvShape) -> Result<Cache> {
        Ok(Cache::new(shape))
    }

    fn load_step(&mut self, step: &mut Step, batch: &Batch) -> Result<()> {
        step.load(batch.clone().into());
        Ok(())
    }

    fn load_work(&mut self, step: &mut Step, work: &Work) -> Result<()> {
        step.load(work.clone());
        Ok(())
    }

    fn embed(
        &mut self,
        step: &Step,
        table: &Self::Matrix,
        first_token: usize,
        kv: &mut Cache,
        out: &mut Rows,
    ) -> Result<()> {
        let table = &table.parts[0];
        out.reset(step.work.batch.token_count());
        for ((sequence, position), out) in step.tokens().zip(out.iter_mut()) {
            let token = match sequence.tokens[position - sequence.start] {
                Token::Known(token) => token,
                Token::Picked(pick) => step.picked()[pick as usize],
            };
            kv.record_token(&sequence.pages, position, token);
            if let Some(row) = (token as usize).checked_sub(first_token).filter(|&row| row < table.rows) {
                A::row(&table.weights, row, out);
            }
        }
        Ok(())
    }

    fn start_stream(&mut self, x: &Rows, norm: &Norm, stream: &mut Stream) -> Result<()> {
        self.update_stream(Addend::Sums(x), Update::starting(1.0, Some(norm)), stream)
    }

    fn add_to_stream(&mut self, x: &Rows, norm: &Norm, stream: &mut Stream) -> Result<()> {
        self.update_stream(Addend::Sums(x), Update::adding(None, 1.0, Some(norm)), stream)
    }

    fn update_stream(&mut self, addend: Addend<Self>, update: Update<Self>, stream: &mut Stream) -> Result<()> {
        let first_rows = |step: &Step, all: &Rows| Rows {
            width: all.width,
            values: all.values[..step.work.batch.token_count() * all.width].to_vec(),
        };
        let mut x = match addend {
            Addend::Sums(x) => x.clone(),
            Addend::Product(input, matrix) => self.product(matrix, input),
            Addend::Stream(other) => other.x.clone(),
            Addend::LeftStream(step, other) => first_rows(step, &other.x),
            Addend::LeftBuffer(step, other) => first_rows(step, other),
            Addend::Nothing => Rows { width: stream.x.width, values: vec![0.0; stream.x.values.len()] },
        };
        if update.starts {
            stream.x.reset(x.count());
        }
        assert_eq!((x.count(), x.width), (stream.x.count(), stream.x.width), "an update has the stream's shape");
        update.norm.inspect(|norm| Self::normalize(&mut x, norm));
        stream.x.values.iter_mut().zip(&x.values).for_each(|(sum, value)| *sum = (*sum + value) * update.scale);
        stream.normed.values.clone_from(&stream.x.values);
        update.next.inspect(|norm| Self::normalize(&mut stream.normed, norm));
        Ok(())
    }

    fn linear(&mut self, input: Input<Self>, matrix: &Self::Matrix, output: Output<Self>) -> Result<()> {
        let input = match input {
            Input::Plain(buffer) => buffer,
            Input::Normed(stream) => &stream.normed,
        };
        let result = self.product(matrix, input);
        match output {
            Output::Store(out) | Output::Sums(out) if out.width == result.width => *out = result,
            Output::Store(out) | Output::Sums(out) => {
                assert!(out.width > result.width, "a linear layer's output has room for every row");
                out.reset(result.count());
                out.paste(0, &result);
            }
            Output::Residual(stream, norm) => self.add_to_stream(&result, norm, stream)?,
        }
        Ok(())
    }

    fn attention(
        &mut self,
        step: &Step,
        qkv: &mut Rows,
        layer: Attention<Self>,
        kv: &mut Cache,
        out: &mut Rows,
    ) -> Result<()> {
        self.attend(step, qkv, Attend::new(layer, AttentionForm::default(), None), kv, out)
    }

    fn attend(
        &mut self,
        step: &Step,
        qkv: &mut Rows,
        Attend { layer, form, sinks }: Attend<Self>,
        kv: &mut Cache,
        out: &mut Rows,
    ) -> Result<()> {
        let (started, Attention { layer: index, rope, qk_norm, window }) = (Instant::now(), layer);
        let sinks = sinks.map_or(&[][..], |sinks| &sinks.values);
        attention::Layer { index, rope, qk_norm, window, form, sinks }.attend(&mut self.arithmetic, step, qkv, kv, out);
        let spans = step.work.batch.sequences.iter().map(|sequence| sequence.start..sequence.end());
        self.note(started, || Cost::attention("attention", spans, window, kv.heads(), kv.dtype()));
        Ok(())
    }

    fn delta(
        &mut self,
        step: &Step,
        projected: &Rows,
        gates: &Rows,
        layer: Delta<Self>,
        states: &mut Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let (started, Delta { heads, taps, decays, norm }) = (Instant::now(), layer);
        let layer = recurrence::Layer { heads, taps: &taps.values, decays: &decays.values, norm, projected, gates };
        layer.run(&mut self.arithmetic, step, states, out);
        self.note(started, || Cost::delta("delta", step.work.states.len(), out.count(), heads));
        Ok(())
    }

    fn experts(&mut self, step: &Step, layer: Experts<Self>, stream: &mut Stream, to: Mixed<Self>) -> Result<()> {
        let (Experts { routing, logits, scales, gate_up, down }, width) = (layer, stream.x.width);
        let mut mixed = Rows { width, values: vec![0.0; stream.x.values.len()] };
        let visits = routing::route(routing, logits, scales.map(|scales| &scales.values[..]));
        for (expert, tokens) in visits.iter().enumerate().filter(|(_, tokens)| !tokens.is_empty()) {
            step.experts_read.fetch_add((expert < routing.experts).into(), Ordering::Relaxed);
            let values = tokens.iter().flat_map(|&(token, _)| stream.normed.row(token)).copied().collect();
            let inner = self.product_of_parts(gate_up, &gate_up.parts[2 * expert..][..2], &Rows { width, values });
            let results = self.product_of_parts(down, &down.parts[expert..][..1], &inner);
            for (&(token, weight), result) in tokens.iter().zip(results.iter()) {
                mixed.values[token * width..].iter_mut().zip(result).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        match to {
            Mixed::Sums(sums) => *sums = mixed,
            Mixed::Update(update) => self.update_stream(Addend::Sums(&mixed), update, stream)?,
        }
        Ok(())
    }

    fn experts_read(&self, step: &Step) -> u64 {
        step.experts_collected
    }

    fn gate_by_layer_input(&mut self, gate: &mut Rows, input: LayerInput<Self>) -> Result<()> {
        let columns = input.slice * gate.width..(input.slice + 1) * gate.width;
        for (gate, (looked_up, projected)) in gate.iter_mut().zip(input.looked_up.iter().zip(input.projected.iter())) {
            let mut own = projected[columns.clone()].to_vec();
            A::normalize(&mut own, Some(&input.norm.weights), input.norm.epsilon);
            own.iter_mut().zip(&looked_up[columns.clone()]).for_each(|(sum, value)| *sum += input.scale * value);
            self.arithmetic.gate(Activation::GeluTanh, gate, &own);
        }
        Ok(())
    }

    fn cap_logits(&mut self, logits: &mut Rows, cap: f32) -> Result<()> {
        logits.values.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        Ok(())
    }

    fn select_picks(&mut self, step: &Step, stream: &Stream, norm: &Norm, out: &mut Rows) -> Result<()> {
        *out = step.rows_of_picks(&stream.x);
        Self::normalize(out, norm);
        Ok(())
    }

    fn keep_picks(&mut self, step: &Step, all: &Stream, norm: Option<&Norm>, picks: &mut Stream) -> Result<bool> {
        self.update_stream(Addend::Sums(&step.rows_of_picks(&all.x)), Update::starting(1.0, norm), picks).map(|()| true)
    }

    fn all_reduce(&mut self, x: &mut Rows) -> Result<()> {
        let shares = self.gather("all_reduce", x)?;
        x.values.fill(0.0);
        for share in shares {
            x.values.iter_mut().zip(share.values).for_each(|(sum, value)| *sum += value);
        }
        Ok(())
    }

    fn all_gather(&mut self, share: &Rows, whole: &mut Rows) -> Result<()> {
        whole.reset(share.count());
        for (rank, share) in self.gather("all_gather", share)?.iter().enumerate() {
            whole.paste(rank * share.width, share);
        }
        Ok(())
    }

    fn sample(&mut self, step: &mut Step, logits: &Rows, kv: &Cache, masks: &[Mask]) -> Result<()> {
        let mut results = Vec::new();
        let Drafting { first_pick, lead, .. } = step.work.drafting;
        for (sequence, positions) in step.work.batch.sequences.iter().zip(&step.pick_positions) {
            for (position, pick) in positions.clone().zip(&sequence.picks) {
                let mask = masks.iter().find(|mask| mask.pick == results.len()).map(|mask| &mask.allowed[..]);
                let (history, position) = (&mut kv.history(&sequence.pages, position + 1), position + lead);
                results.push(A::pick(Draw { logits: logits.row(results.len()), pick, history, position, mask }));
            }
        }
        step.store_picks(first_pick, &results);
        step.results.push_back((results, *step.experts_read.get_mut()));
        Ok(())
    }

    fn collect(&mut self, step: &mut Step) -> Result<Vec<Picked>> {
        let (picked, experts_read) = step.results.pop_front().expect("a step is in flight");
        step.experts_collected = experts_read;
        Ok(picked)
    }

    fn profile(
        &mut self,
        step: &Step,
        mut pass: impl FnMut(&mut Self, &Step) -> Result<()>,
    ) -> Result<Vec<KernelTime>> {
        pass(self, step)?;
        self.profile = Some(Profile::default());
        let outcome = pass(self, step);
        let profile = self.profile.take().unwrap_or_default();
        outcome.map(|()| profile.times)
    }

    fn read_ceiling_gb_s(&mut self) -> Result<f64> {
        let values = vec![1_u64; 8 << 20];
        let seconds = |_| {
            // Out of the caches, which on a server could hold all 64 MiB.
            #[cfg(target_arch = "x86_64")]
            // SAFETY: each address is that of a live value, and every x86-64 processor has the instruction.
            values.chunks(8).for_each(|line| unsafe { std::arch::x86_64::_mm_clflush(line.as_ptr().cast()) });
            let started = Instant::now();
            self.arithmetic.read_all(&values);
            started.elapsed().as_secs_f64()
        };
        Ok(size_of_val(&values[..]) as f64 / 1e9 / (0..4).map(seconds).fold(f64::INFINITY, f64::min))
    }
}
