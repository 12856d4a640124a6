//! Choosing an NVRTC that can compile for the card, and whose code the driver can run.

use std::ffi::c_int;

use super::libraries::{Found, Wanted};
use crate::Result;

pub type Version = (c_int, c_int);

/// The first that suits a driver for CUDA `driver_version`, and a card of this capability if one is given.
pub fn find(driver_version: i32, capability: Option<usize>) -> Result<(Found, Version)> {
    // One that is too new for the driver comes last, only so that the message can say so.
    let mut file_names = vec!["libnvrtc.so.13", "libnvrtc.so.12"];
    if driver_version < 13_000 {
        file_names.reverse();
    }
    let wanted = Wanted { title: "NVRTC", variable: "WARPLINE_NVRTC", file_names, driver_version, capability };
    wanted.find(|found| {
        let (version, capabilities) = describe(found).map_err(|_| "lacks NVRTC's functions".to_owned())?;
        let is_known = |capability| capabilities.contains(&(capability as c_int));
        let fault = match capability {
            _ if version.0 > driver_version / 1000 => "too new for the driver".to_owned(),
            _ if version < (12, 0) => "too old for the kernels".to_owned(),
            Some(capability) if !is_known(capability) => format!("which cannot compile for sm_{capability}"),
            Some(89) if version < (12, 4) => "which has no FP8 products for sm_89".to_owned(),
            _ => return Ok(version),
        };
        Err(format!("is version {}.{}, {fault}", version.0, version.1))
    })
}

/// Its version, and the capabilities that it compiles for.
fn describe(found: &Found) -> Result<(Version, Vec<c_int>)> {
    type Get = unsafe extern "C" fn(*mut c_int) -> c_int;
    type GetTwo = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let (mut version, mut count) = ((0, 0), 0);
    // SAFETY: the types are those of nvrtc.h, and the list has the length that NVRTC asked for.
    unsafe {
        found.function::<GetTwo>("nvrtcVersion")?(&mut version.0, &mut version.1);
        found.function::<Get>("nvrtcGetNumSupportedArchs")?(&mut count);
        let mut capabilities = vec![0; count as usize];
        found.function::<Get>("nvrtcGetSupportedArchs")?(capabilities.as_mut_ptr());
        Ok((version, capabilities))
    }
}
