//! Starting the driver, and asking it about the cards.

use std::ffi::CStr;

use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::driver::{call, device};
use crate::{Error, Result};

/// The oldest driver that has every call we make.
const OLDEST_DRIVER: i32 = 12_080;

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

/// What kernels and tiles are chosen from.
#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    /// 10 major + minor.
    pub capability: usize,
    pub sms: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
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
        Ok(Self {
            name,
            capability: 10 * major + minor,
            sms: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            datasheet_gb_s: (2 * clock_khz * bus_bits / 8) as f64 / 1e6,
        })
    }

    /// NVRTC's name for the card.
    pub fn target(&self) -> String {
        format!("sm_{}{}", self.capability, if self.capability == 90 { "a" } else { "" })
    }
}
