//! The launches that turn logits into picks, and that accept drafts by them.

use super::Cuda;
use super::arguments::{AcceptArguments, CapArguments, SampleArguments};
use super::buffers::{Rows, View};
use super::compiler::Kernel;
use super::kv::Kv;
use super::launcher::Launch;
use super::sampler::Sampler;
use super::step::Step;
use crate::profile::Cost;
use crate::{Mask, Result};

pub fn accept_kernel() -> Kernel {
    Kernel::new("accept")
}

impl Cuda {
    pub(super) fn run_accept(&mut self, step: &Step) -> Result<()> {
        let arguments = AcceptArguments {
            tables: step.address(0),
            cuts: step.address(step.cuts.at),
            picked: step.picked.address,
            pick_rows: step.address(step.pick_rows_at),
            picks: step.address(step.picks_at),
            count: step.cuts.count as i32,
            tokens: step.shape.tokens as i32,
            groups: step.groups.len() as i32,
        };
        let launch = Launch { waits: false, ..Launch::new(accept_kernel(), [step.cuts.count.div_ceil(64), 1, 1], 64) };
        // SAFETY: the step asserted that each cut stays within its run and the picks.
        unsafe { self.launcher.launch(launch, arguments, || Cost::moving("accept", 0)) }
    }

    pub(super) fn run_cap(&mut self, logits: View<f32>, cap: f32) -> Result<()> {
        let quads = logits.bytes() / 16;
        let launch = Launch::new(Kernel::new("soft_cap"), [quads.div_ceil(256), 1, 1], 256);
        let arguments = CapArguments { values: logits.address, quads: quads as u64, cap };
        // SAFETY: a view's bytes are in device memory.
        unsafe { self.launcher.launch(launch, arguments, || Cost::moving("soft_cap", 2 * logits.bytes())) }
    }

    pub(super) fn run_sample(&mut self, step: &mut Step, logits: &Rows<f32>, kv: &Kv, masks: &[Mask]) -> Result<()> {
        let _range = nvtx::range!("sample");
        let extras = step.sampler.upload_extras(&self.launcher.queue, masks)?;
        if extras.is_some() {
            self.launcher.break_overlap();
        }
        let picks = step.sampler.picks();
        // The count of rows says nothing here: a graph writes them without the host's help.
        let fit = 4 * picks * logits.stride() <= logits.memory.bytes && logits.width == step.limits.vocabulary;
        assert!(fit, "every pick has a row of logits");
        let arguments = SampleArguments {
            tables: step.address(step.group_on(0, kv).rows_at),
            picks: step.address(step.picks_at),
            logits: logits.memory.address,
            stride: logits.stride() as i32,
            width: logits.width as i32,
            history: kv.history.address,
            extras: extras.unwrap_or(0),
            scratch: step.sampler.adjusted.memory.address,
            picked: step.picked.address + 4 * step.first_pick as u64,
            results: step.sampler.results(),
            experts_read: step.sampler.experts_read.address,
        };
        let cluster = self.target.sampler_blocks(picks, logits.width);
        let launch = Launch { cluster, ..Launch::new(Sampler::kernel(), [picks * cluster, 1, 1], 1024) };
        // SAFETY: the assertions here and in `encode`; every output has a row for each pick within the limits.
        unsafe { self.launcher.launch(launch, arguments, || Cost::moving("sample", 4 * picks * logits.width)) }?;
        step.sampler.send_off(&self.launcher.queue)
    }
}
