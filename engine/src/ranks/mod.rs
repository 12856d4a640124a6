//! The devices that run a model: one rank in this process, and under tensor parallelism a worker for each other.
//!
//! Read [`rank`] first: it is a backend with its shard of the model, and with one rank it is all there is. With
//! several, the [`leader`] repeats each call to every [`worker`] over the [`wire`], and the [`watchdog`] ends the
//! group when one of them is lost.

mod device;
mod group;
mod handshake;
mod launch;
mod layout;
mod leader;
mod options;
mod plan;
mod rank;
mod room;
mod sizing;
mod solo;
mod watchdog;
mod wire;
mod worker;

use warpline_kernels::{Backend, Device, Limits, Memory};
use warpline_models::{Model, Progress, Shard};

use crate::caches::Caches;
use crate::executor::Executor;
use crate::models::Models;
use crate::{Config, Extras, Result};
use device::Member;
pub(crate) use device::{Opened, choose};
pub(crate) use layout::{Layout, Seat};
use leader::Leader;
pub use options::{RankOptions, Secret, WorkerOptions};
pub(crate) use rank::Rank;
pub(crate) use solo::Solo;
pub use worker::run_worker;

/// A model that is ready for its first step.
pub(crate) struct Started {
    pub executor: Box<dyn Executor>,
    pub device: Device,
    pub device_reason: String,
    /// The context is fitted to the cache.
    pub limits: Limits,
    /// Over all ranks.
    pub step_weight_bytes: usize,
    /// The layers that have routed experts, and the bytes of one expert over all ranks.
    pub experts: (usize, usize),
    pub caches: Caches,
}

/// Refuses what [`start`] would refuse before it reads a weight.
pub(crate) fn check(config: &Config, model: &Model) -> Result<()> {
    let (shard, seat, memory) = survey(config)?;
    plan::Plan::alone(config, shard, seat, memory, model).map(drop)
}

/// Refuses a file of weights that is larger than the ranks can hold, and names one of the `others` that is not.
pub(crate) fn check_file(config: &Config, bytes: usize, others: &dyn Fn() -> Vec<(String, usize)>) -> Result<()> {
    let (shard, seat, memory) = survey(config)?;
    let room_bytes = sizing::weight_room(config, seat, memory);
    if bytes / shard.ranks <= room_bytes {
        return Ok(());
    }
    let fitting = others().into_iter().filter(|(_, bytes)| bytes / shard.ranks <= room_bytes);
    let largest =
        fitting.max_by_key(|&(_, bytes)| bytes).map(|(name, bytes)| format!("{name} ({}), ", sizing::size(bytes)));
    let on_each = |ranks: usize| if ranks.is_power_of_two() { bytes / ranks } else { 0 };
    Err(plan::too_large(shard, seat, bytes / shard.ranks, room_bytes, largest.unwrap_or_default(), on_each))
}

/// Opens rank 0's device for a moment.
fn survey(config: &Config) -> Result<(Shard, Seat, Memory)> {
    let layout = Layout::new(config)?;
    let (memory, is_gpu) = match choose(config, &Extras::default(), &layout)?.0 {
        Opened::Cpu(cpu) => (cpu.memory()?, false),
        Opened::Cuda(cuda) => (cuda.memory()?, true),
    };
    Ok((Shard { rank: 0, ranks: layout.ranks }, layout.seat(0, is_gpu), memory))
}

/// Opens the devices and loads the model. Local workers die with the calling thread.
pub(crate) fn start(config: &Config, models: &Models, progress: &dyn Progress) -> Result<Started> {
    let layout = Layout::new(config)?;
    models.main.split(layout.ranks)?;
    match choose(config, &models.extras, &layout)? {
        (Opened::Cpu(cpu), reason) => start_on(cpu, reason, config, &layout, models, progress),
        (Opened::Cuda(cuda), reason) => start_on(*cuda, reason, config, &layout, models, progress),
    }
}

fn start_on<B: Member>(
    backend: B,
    device_reason: String,
    config: &Config,
    layout: &Layout,
    models: &Models,
    progress: &dyn Progress,
) -> Result<Started> {
    let device = backend.device();
    if layout.ranks > 1 && !config.ranks.shard_alone {
        let leader = Leader::start(backend, config, layout, models, progress)?;
        return Ok(Started::new(leader.rank().sizes(), Box::new(leader), device, device_reason));
    }
    let shard = Shard { rank: 0, ranks: layout.ranks };
    let rank = Rank::alone(backend, config, shard, layout.seat(0, device.is_gpu), models, progress)?;
    let sizes = rank.sizes();
    // The CPU computes inside its calls, for as long as a step takes.
    let executor: Box<dyn Executor> =
        if device.is_gpu { Box::new(Solo::new(rank, &config.ranks)) } else { Box::new(rank) };
    Ok(Started::new(sizes, executor, device, device_reason))
}

impl Started {
    fn new(sizes: rank::Sizes, executor: Box<dyn Executor>, device: Device, device_reason: String) -> Self {
        let rank::Sizes { limits, step_weight_bytes, experts, caches } = sizes;
        Self { executor, device, device_reason, limits, step_weight_bytes, experts, caches }
    }
}
