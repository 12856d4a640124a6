//! Choosing a device, and the little that differs between the CPU and a GPU as ranks.

use warpline_kernels::cuda::{self, Cuda, NcclAbort, NcclId};
use warpline_kernels::{self as kernels, Backend, Cpu, Exchange, Options};
use warpline_models::Shard;

use super::layout::{Layout, Seat};
use crate::{Config, DeviceChoice, Error, Extras, Result};

pub(crate) enum Opened {
    Cpu(Cpu),
    Cuda(Box<Cuda>),
}

/// Opens rank 0's device, and says why it is that one.
pub(crate) fn choose(config: &Config, extras: &Extras, layout: &Layout) -> Result<(Opened, String)> {
    use kernels::Error::{MissingLibrary, NoGpu, Unsupported};
    let cpu = |reason: String| Ok((open(config, extras, layout.seat(0, false))?, reason));
    if config.device == DeviceChoice::Cpu {
        return cpu("--device cpu was given".to_owned());
    }
    let may_fall_back = config.device == DeviceChoice::Auto;
    match check_cards(layout).and_then(|()| open(config, extras, layout.seat(0, true))) {
        Ok(gpu) => Ok((gpu, if may_fall_back { "a usable GPU was found" } else { "--device cuda was given" }.into())),
        Err(Error::Device(NoGpu(why))) if may_fall_back => cpu(why),
        Err(Error::Device(MissingLibrary(why) | Unsupported(why))) if may_fall_back => {
            tracing::warn!(
                "this machine has a GPU that cannot be used, so the model runs on the far slower CPU: {why}"
            );
            cpu("the GPU cannot be used, for the reason above".to_owned())
        }
        Err(Error::Device(why @ (NoGpu(_) | MissingLibrary(_) | Unsupported(_)))) => {
            Err(Error::Config(format!("{why}\n  or run without a GPU: --device cpu")))
        }
        Err(error) => Err(error),
    }
}

fn check_cards(layout: &Layout) -> Result<()> {
    let count = cuda::device_count()?;
    // With no card at all, opening one gives the better message.
    let Some(missing) = layout.cards.iter().find(|&&card| count > 0 && card >= count) else { return Ok(()) };
    Err(Error::Config(format!(
        "there is no GPU {missing}: this machine shows {count}, numbered from 0\n  \
         lower --tp, or name cards with --devices; naming one twice shares it between ranks, for testing"
    )))
}

pub(super) fn open(config: &Config, extras: &Extras, seat: Seat) -> Result<Opened> {
    Ok(match seat.card {
        Some(card) => Opened::Cuda(Box::new(Cuda::open_as(card, extras.as_card, options(config))?)),
        None => Opened::Cpu(Cpu::new(seat.threads)),
    })
}

fn options(config: &Config) -> Options {
    Options {
        no_graphs: config.no_graphs,
        deterministic: config.deterministic,
        portable: config.portable_kernels,
        no_fp8_activations: config.no_fp8_activations,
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

impl Member for Cuda {
    fn new_id() -> Result<Option<NcclId>> {
        Ok(Some(NcclId::new()?))
    }

    fn join_group(&mut self, shard: Shard, id: Option<&NcclId>, _: Box<dyn Exchange>) -> Result<Option<NcclAbort>> {
        let id = id.ok_or_else(|| Error::Failed("rank 0 sent no NCCL id".to_owned()))?;
        Ok(Some(self.join(id, shard.rank, shard.ranks)?))
    }
}
