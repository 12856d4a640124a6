//! Starting the driver, and asking it about the cards.

use std::ffi::CStr;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use serde::{Deserialize, Serialize};

use super::driver::{call, device};
use crate::{Error, Result};

/// The oldest driver that has every call we make.
const OLDEST_DRIVER: i32 = 12_080;
/// By its datasheet. Other cards' bandwidth follows from the clock and the bus of their own memory.
const SPARK_GB_S: f64 = 273.0;

/// Loads and starts the driver, and returns the CUDA version that it supports, as 1000 major + 10 minor.
pub fn start_driver() -> Result<i32> {
    super::libcuda::library()?;
    let mut version = 0;
    // SAFETY: the library is there, and `version` outlives the call.
    unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut version))) }.map_err(|error| {
        Error::NoGpu(format!("no usable GPU: {error}\n  check nvidia-smi, and CUDA_VISIBLE_DEVICES if it is set"))
    })?;
    if version < OLDEST_DRIVER {
        return Err(Error::Unsupported(format!(
            "the NVIDIA driver supports only CUDA {}\n  install driver 570 (CUDA 12.8) or later",
            version_text(version)
        )));
    }
    Ok(version)
}

pub fn version_text(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The cards that this process can see.
pub fn device_count() -> Result<usize> {
    start_driver()?;
    let mut count = 0;
    // SAFETY: the driver has started, and `count` outlives the call.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

/// A card whose kernels and tiles a Hopper card can run in place of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum OtherCard {
    A100,
    Rtx3090,
    Rtx4090,
    Rtx5090,
    Spark,
}

impl OtherCard {
    /// Its name, capability, SMs, and KiB of shared memory for a block.
    fn figures(self) -> (&'static str, usize, usize, usize) {
        match self {
            Self::A100 => ("A100", 80, 108, 163),
            Self::Rtx3090 => ("RTX 3090", 86, 82, 99),
            Self::Rtx4090 => ("RTX 4090", 89, 128, 99),
            Self::Rtx5090 => ("RTX 5090", 120, 170, 99),
            Self::Spark => ("GB10", 121, 48, 99),
        }
    }
}

/// What kernels and tiles are chosen from.
#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    /// 10 major + minor: that of the instructions that kernels may use, and that of the code that the card runs.
    pub capability: usize,
    pub true_capability: usize,
    pub sms: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
    /// The most that a launch can mark as read once.
    pub policy_window_bytes: usize,
    pub datasheet_gb_s: f64,
}

impl Card {
    pub fn query(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::Unsupported(format!(
                "there is no GPU {ordinal}: {count} can be seen, numbered from 0\n  check --devices, --tp and \
                 CUDA_VISIBLE_DEVICES"
            )));
        }
        let device = device(ordinal)?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the ordinal was checked, and `value` outlives the call.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as usize)
        };
        let mut name = [0_u8; 256];
        // SAFETY: the driver writes at most the length that it is given.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)) }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if major < 8 {
            return Err(Error::Unsupported(format!(
                "GPU {ordinal}, {name}, has compute capability {major}.{minor}; the kernels need 8.0 (Ampere) or \
                 later\n  use a newer card, or --device cpu"
            )));
        }
        let clock_khz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let bus_bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
        let is_spark = name.contains(OtherCard::Spark.figures().0);
        let datasheet_gb_s = if is_spark { SPARK_GB_S } else { (2 * clock_khz * bus_bits / 8) as f64 / 1e6 };
        Ok(Self {
            name,
            capability: 10 * major + minor,
            true_capability: 10 * major + minor,
            sms: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            policy_window_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE)?,
            datasheet_gb_s,
        })
    }

    /// This card with another's limits. Kernels use none of the instructions that came after Hopper's.
    pub fn posing_as(self, other: OtherCard) -> Result<Self> {
        let (name, capability, sms, shared_kib) = other.figures();
        if self.capability != 90 {
            return Err(Error::Unsupported(format!("--as-card needs a Hopper card, and {} is none", self.name)));
        }
        Ok(Self { name: format!("{} as {name}", self.name), capability, sms, shared_bytes: shared_kib << 10, ..self })
    }

    /// NVRTC's name for the card.
    pub fn target(&self) -> String {
        format!("sm_{}{}", self.true_capability, if self.capability == 90 { "a" } else { "" })
    }
}
