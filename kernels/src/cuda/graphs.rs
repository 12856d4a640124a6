//! Whole passes: listing and compiling their kernels, and recording them as graphs.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Cuda;
use super::buffers::Scratch;
use super::compiler::Kernel;
use super::driver::{Event, Graph};
use super::launcher::Mode;
use super::sample::accept_kernel;
use super::sampler::Sampler;
use super::step::{Recordings, Step, StepShape};
use super::tables::MOST_TASK_TOKENS;
use super::tiles::{bucket, coarse_bucket};
use crate::{Result, Work};

impl Cuda {
    /// Runs `work` in `mode`, and returns what the mode has become.
    pub(super) fn in_mode(&mut self, mode: Mode, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Mode> {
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
    pub(crate) fn compile_for(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let kernels = self.plan(work)?;
        match &mut self.launcher.mode {
            Mode::Plan(outer) => outer.extend(kernels),
            _ => self.launcher.prepare(kernels)?,
        }
        Ok(())
    }

    pub(super) fn capture(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Graph> {
        let alone = self.launcher.queue.begin_capture()?;
        self.launcher.break_overlap();
        let outcome = work(self);
        self.launcher.break_overlap();
        let graph = self.launcher.queue.end_capture(alone);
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
        let _range = nvtx::range!("prepare");
        let (limits, deterministic) = (step.limits, self.target.deterministic);
        let most_tasks =
            if deterministic { limits.tokens } else { (MOST_TASK_TOKENS * limits.sequences).max(limits.picks) };
        let others = token_counts(limits.tokens, bucket).map(|tokens| StepShape {
            tokens,
            picks: tokens.min(limits.picks),
            tasks: tokens.min(most_tasks),
            tiled: !deterministic,
            fused: false,
        });
        step.recordings = Recordings::default();
        let kernels = self.plan(|cuda| {
            // Largest first, so that scratch seldom grows.
            others.rev().chain(buckets(step).into_iter().rev()).try_for_each(|shape| {
                step.pretend(shape);
                pass(cuda, step).map(|()| cuda.scratch.each().into_iter().for_each(Scratch::trim))
            })
        })?;
        self.launcher.prepare(kernels.into_iter().chain([Sampler::kernel()]).chain(step.follows.then(accept_kernel)))
    }

    pub(super) fn record_every_bucket(
        &mut self,
        step: &mut Step,
        mut pass: impl FnMut(&mut Self, &Step) -> Result<()>,
    ) -> Result<()> {
        let _range = nvtx::range!("record");
        step.recordings = Recordings::default();
        let mut graphs = HashMap::new();
        let shapes = if self.uses_graphs { buckets(step) } else { BTreeSet::new() };
        // Smallest first: on an H200, a graph of short kernels replays up to 50 µs faster if it is the first made.
        for shape in shapes {
            step.load_as(&self.launcher.queue, &self.target, &Work::default(), shape)?;
            if self.group.is_some() {
                // NCCL connects to its peers on first use of each algorithm, which it cannot do in a capture.
                self.launcher.break_overlap();
                pass(self, step)?;
            }
            self.finish()?;
            graphs.insert(shape, self.capture(|cuda| pass(cuda, step))?);
        }
        step.recordings = Recordings {
            graphs,
            _held: (self.scratch.each().into_iter().flat_map(|scratch| scratch.shares()).collect(), self.group.clone()),
            capacities: step.capacities(),
            epoch: self.epoch,
        };
        self.finish()
    }

    pub(super) fn run_forward(&mut self, step: &Step, pass: impl FnOnce(&mut Self, &Step) -> Result<()>) -> Result<()> {
        let StepShape { tokens, fused, .. } = step.shape;
        let _range = nvtx::range!("{} {tokens}", if fused { "decode" } else { "prefill" });
        let Recordings { graphs, capacities, epoch, .. } = &step.recordings;
        let Some(graph) = graphs.get(&step.shape).filter(|_| *epoch == self.epoch) else { return pass(self, step) };
        assert!(step.fits(capacities), "a step fits its cache");
        self.launcher.break_overlap();
        // SAFETY: `pass` makes the calls that were recorded, on the same buffers, so it keeps them alive.
        unsafe { self.launcher.queue.replay(graph) }
    }
}

/// Token counts up to `most`, one for each `bucket`.
fn token_counts(most: usize, bucket: fn(usize) -> usize) -> impl DoubleEndedIterator<Item = usize> {
    (1..most).filter(move |&count| bucket(count) == count).chain([most])
}

/// The shapes that get a graph, in the order of their tokens.
fn buckets(Step { limits, follows, .. }: &Step) -> BTreeSet<StepShape> {
    let mut shapes = BTreeSet::new();
    if *follows {
        for tokens in token_counts(limits.sequences.max(4 * limits.picks).min(limits.tokens), coarse_bucket) {
            let suits = |&picks: &usize| (picks..=MOST_TASK_TOKENS * picks).contains(&tokens);
            for picks in token_counts(limits.picks, coarse_bucket).filter(suits).chain([0]) {
                shapes.extend([false, true].map(|fused| StepShape::following(tokens, picks, fused, limits)));
            }
        }
    } else {
        let drafting = token_counts(limits.picks, bucket).filter(|_| limits.drafts);
        shapes.extend(token_counts(limits.sequences, bucket).map(|tokens| StepShape::padded(tokens, true, limits)));
        shapes.extend(drafting.map(|tokens| StepShape::padded(tokens, false, limits)));
    }
    // A lone token is all that its sequence has.
    shapes.retain(|shape| shape.tokens > 1 || shape.fused);
    shapes
}
