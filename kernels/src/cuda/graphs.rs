//! Whole passes: listing their kernels, recording them as graphs, and timing them.

use std::collections::HashSet;

use super::Cuda;
use super::compiler::Kernel;
use super::driver::{Event, Graph};
use super::launcher::{Launch, Mode, arguments};
use super::sample::Sampler;
use super::step::{Step, StepShape};
use super::tiles::TOKEN_GRAIN;
use crate::profile::{Cost, Profile};
use crate::{Batch, KernelTime, Result};

/// Timings are the median of this many replays.
const REPLAYS: usize = 5;

impl Cuda {
    /// Runs `work` in `mode`, and returns what the mode has become.
    fn in_mode(&mut self, mode: Mode, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Mode> {
        let outer = std::mem::replace(&mut self.launcher.mode, mode);
        let outcome = work(self);
        let mode = std::mem::replace(&mut self.launcher.mode, outer);
        outcome.map(|()| mode)
    }

    /// The kernels that `work` would launch. Its scratch is allocated, but nothing is computed.
    pub(crate) fn plan(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<HashSet<Kernel>> {
        match self.in_mode(Mode::Plan(HashSet::new()), work)? {
            Mode::Plan(kernels) => Ok(kernels),
            _ => unreachable!("a mode is restored by whoever changes it"),
        }
    }

    /// Compiles, in parallel, all that `work` would launch.
    pub(crate) fn prepare(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let kernels = self.plan(work)?;
        match &mut self.launcher.mode {
            Mode::Plan(outer) => outer.extend(kernels),
            _ => self.launcher.prepare(kernels)?,
        }
        Ok(())
    }

    fn capture(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Graph> {
        self.launcher.queue.begin_capture()?;
        self.launcher.break_overlap();
        let outcome = work(self);
        self.launcher.break_overlap();
        let graph = self.launcher.queue.end_capture();
        outcome.and(graph)
    }

    /// Waits for all that is queued, unless the other ranks are lost first.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let event = Event::new(false)?;
        event.record(&self.launcher.queue)?;
        self.wait_for(&event)
    }

    pub(super) fn prepare_every_step(
        &mut self,
        step: &mut Step,
        mut pass: impl FnMut(&mut Self, &Step) -> Result<()>,
    ) -> Result<()> {
        let _range = nvtx::range!("warm-up");
        let limits = step.limits;
        let counts = |most: usize| {
            let small = (0..TOKEN_GRAIN.ilog2()).map(|power| 1 << power);
            let counts = small.chain((TOKEN_GRAIN..most).step_by(TOKEN_GRAIN)).filter(move |&count| count < most);
            counts.chain([most]).rev()
        };
        let mut buckets: Vec<_> =
            counts(limits.sequences).map(|tokens| StepShape::bucket(tokens, true, &limits)).collect();
        if limits.drafts {
            buckets.extend(counts(limits.picks).map(|tokens| StepShape::bucket(tokens, false, &limits)));
        }
        let most_tasks = if self.target.deterministic { limits.tokens } else { limits.picks };
        let others = counts(limits.tokens).map(|tokens| StepShape {
            tokens,
            picks: tokens.min(limits.picks),
            tasks: tokens.min(most_tasks),
            tiles: (!self.target.deterministic).into(),
            fused: false,
        });
        let shapes: Vec<StepShape> = others.chain(buckets.iter().copied()).collect();

        self.graphs.clear();
        self.prepare(|cuda| {
            shapes.into_iter().try_for_each(|shape| {
                step.shape = shape;
                pass(cuda, step)
            })?;
            cuda.note(Sampler::kernel());
            Ok(())
        })?;
        self.scratch.trim();
        for shape in buckets.into_iter().filter(|_| self.uses_graphs).collect::<Vec<_>>() {
            step.load_as(&self.launcher.queue, &self.target, &Batch::default(), shape)?;
            if self.group.is_some() {
                // NCCL connects to its peers on first use of each algorithm, which it cannot do in a capture.
                self.launcher.break_overlap();
                pass(self, step)?;
            }
            self.finish()?;
            let graph = self.capture(|cuda| pass(cuda, step))?;
            self.graphs.insert(shape, graph);
        }
        self.finish()
    }

    fn note(&mut self, kernel: Kernel) {
        if let Mode::Plan(kernels) = &mut self.launcher.mode {
            kernels.insert(kernel);
        }
    }

    pub(super) fn run_forward(&mut self, step: &Step, pass: impl FnOnce(&mut Self, &Step) -> Result<()>) -> Result<()> {
        let StepShape { tokens, fused, .. } = step.shape;
        let _range = nvtx::range!("{} {tokens}", if fused { "decode" } else { "prefill" });
        let Some(graph) = self.graphs.get(&step.shape) else { return pass(self, step) };
        self.launcher.break_overlap();
        // SAFETY: `pass` makes the calls that were recorded, on the same buffers, so it keeps them alive.
        unsafe { self.launcher.queue.replay(graph) }
    }

    /// The microseconds that `work` takes as a graph.
    pub(crate) fn time(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<f64> {
        self.prepare(&mut work)?;
        if matches!(self.launcher.mode, Mode::Plan(_)) {
            return Ok(0.0);
        }
        let graph = self.capture(&mut work)?;
        let marks = (0..=REPLAYS).map(|_| Event::new(true)).collect::<Result<Vec<_>>>()?;
        for mark in &marks {
            // SAFETY: `work` still borrows whatever it used.
            unsafe { self.launcher.queue.replay(&graph) }?;
            mark.record(&self.launcher.queue)?;
        }
        self.finish()?;
        let mut times =
            marks.windows(2).map(|pair| pair[1].microseconds_since(&pair[0])).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[REPLAYS / 2])
    }

    /// Times each kind of launch as a graph of all its launches in the pass, without the others. Events between
    /// kernels would cost as much as the small ones take.
    pub(crate) fn time_by_kernel(&mut self, mut pass: impl FnMut(&mut Self) -> Result<()>) -> Result<Vec<KernelTime>> {
        self.prepare(&mut pass)?;
        if matches!(self.launcher.mode, Mode::Plan(_)) {
            return Ok(Vec::new());
        }
        let mut profile = Profile::default();
        if let Mode::Survey(costs) = self.in_mode(Mode::Survey(Vec::new()), &mut pass)? {
            costs.into_iter().for_each(|cost| profile.add(cost, 0.0));
        }
        for KernelTime { name, microseconds, .. } in &mut profile.times {
            self.in_mode(Mode::Only(name.clone()), |cuda| cuda.time(&mut pass).map(|time| *microseconds = time))?;
        }
        Ok(profile.times)
    }

    pub(super) fn measure_reads(&mut self) -> Result<f64> {
        const BLOCK_BYTES: usize = 512 * 8 * 16;
        let bytes = (self.launcher.queue.memory()?.free_bytes / 4 * 3).min(2 << 30) / BLOCK_BYTES * BLOCK_BYTES;
        let memory = self.launcher.queue.allocate(bytes)?;
        let microseconds = self.time(|cuda| {
            let launch =
                Launch { waits: false, ..Launch::new(Kernel::new("read_memory"), [bytes / BLOCK_BYTES, 1, 1], 512) };
            // SAFETY: each block reads its own `BLOCK_BYTES` of the allocation.
            unsafe {
                cuda.launcher
                    .launch(launch, arguments![memory.address, memory.address], || Cost::moving("read_memory", bytes))
            }
        });
        Ok(bytes as f64 / 1e3 / microseconds?)
    }
}
