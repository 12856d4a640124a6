//! Choosing a device, and the little that differs between the CPU and a GPU as ranks.

use std::env;

use warpline_kernels::{Backend, Cpu, Exchange};
use warpline_models::Shard;

use super::layout::{Layout, Seat};
use crate::{Config, DeviceChoice, Error, Result};

pub(crate) enum Opened {
    Cpu(Cpu),
}

/// Opens rank 0's device, and says why it is that one.
pub(crate) fn choose(config: &Config, layout: &Layout) -> Result<(Opened, String)> {
    match config.device {
        DeviceChoice::Cpu => Ok((open(config, layout.seat(0, false))?, "--device cpu was given".to_owned())),
        DeviceChoice::Auto => Ok((open(config, layout.seat(0, false))?, "this build has no CUDA backend".to_owned())),
        DeviceChoice::Cuda => Err(Error::Config("this build has no CUDA backend: use --device cpu".to_owned())),
    }
}

pub(super) fn open(_: &Config, seat: Seat) -> Result<Opened> {
    Ok(Opened::Cpu(Cpu::new(seat.threads)))
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) enum NcclId {}

pub(super) struct NcclAbort(std::convert::Infallible);

impl NcclAbort {
    pub fn abort(&self) {
        match self.0 {}
    }
}

/// Sets what NCCL reads from the environment, so call it before NCCL is loaded.
pub(super) fn prepare_nccl(rank: usize, seat: Seat, is_all_local: bool) {
    if seat.card.is_none() {
        return;
    }
    // NCCL refuses two ranks on one card, unless they seem to be on different hosts.
    let host = (seat.sharers > 1).then(|| ("NCCL_HOSTID", format!("warpline-rank-{rank}")));
    // Left to itself, NCCL listens on the network even when all ranks are on one machine.
    let interface = "NCCL_SOCKET_IFNAME";
    let loopback = (is_all_local && env::var_os(interface).is_none()).then(|| (interface, "lo".to_owned()));
    for (name, value) in host.into_iter().chain(loopback) {
        // SAFETY: Rust's own readers of the environment take a lock. Of the C code that reads it, the resolver has
        // finished with the download, the driver is initialized and idle, and NCCL is not loaded yet.
        unsafe { env::set_var(name, value) };
    }
}

/// A backend that can be one rank of several.
pub(super) trait Member: Backend + 'static {
    /// Made by rank 0 and given to all, on a backend that uses NCCL.
    fn new_id() -> Result<Option<NcclId>>;
    /// Returns once all ranks have joined. The CPU takes the `exchange`, a GPU the `id`.
    fn join_group(
        &mut self,
        shard: Shard,
        id: Option<&NcclId>,
        exchange: Box<dyn Exchange>,
    ) -> Result<Option<NcclAbort>>;
}

impl Member for Cpu {
    fn new_id() -> Result<Option<NcclId>> {
        Ok(None)
    }

    fn join_group(&mut self, _: Shard, _: Option<&NcclId>, exchange: Box<dyn Exchange>) -> Result<Option<NcclAbort>> {
        self.join(exchange);
        Ok(None)
    }
}
