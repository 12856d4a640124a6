//! Timing passes and single kernels under graph replay, and the ceiling that they are held against.

use std::collections::HashMap;

use super::Cuda;
use super::arguments::ReadArguments;
use super::compiler::Kernel;
use super::driver::Event;
use super::launcher::{Launch, Mode};
use crate::profile::{Cost, Profile};
use crate::{KernelTime, Result};

/// Timings are the median of this many replays.
const REPLAYS: usize = 5;

impl Cuda {
    /// The microseconds that `work` takes as a graph.
    pub(crate) fn time(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<f64> {
        self.compile_for(&mut work)?;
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
    pub(crate) fn time_by_kernel(&mut self, pass: impl FnMut(&mut Self) -> Result<()>) -> Result<Vec<KernelTime>> {
        self.profiled_routes = Some(HashMap::new());
        let times = self.time_each_kind(pass);
        self.profiled_routes = None;
        times
    }

    fn time_each_kind(&mut self, mut pass: impl FnMut(&mut Self) -> Result<()>) -> Result<Vec<KernelTime>> {
        self.compile_for(&mut pass)?;
        // What a kernel reads of the others, such as routes, must be there when it runs alone.
        pass(self)?;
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
                    .launch(launch, ReadArguments { memory: memory.address }, || Cost::moving("read_memory", bytes))
            }
        });
        Ok(bytes as f64 / 1e3 / microseconds?)
    }
}
