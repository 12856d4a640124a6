//! Loading the driver's library, and finding its functions.
//!
//! The types are cudarc's, but its loader is never used: that takes `libcuda.so` first, which in a toolkit is a stub.

use std::env::consts::ARCH;
use std::ffi::c_uint;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;

use crate::{Error, Result};

/// Calls a function of the driver, with the arguments that cudarc declares for it, and returns its status.
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let declared: unsafe fn($($crate::cuda::libcuda::status!(@any $argument)),*) -> _ =
            cudarc::driver::sys::$function;
        match *ADDRESS.get_or_init(|| $crate::cuda::libcuda::address(stringify!($function))) {
            Some(address) => $crate::cuda::libcuda::Declared::at(declared, address)($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND,
        }
    }};
    (@any $argument:expr) => { _ };
}
pub(crate) use status;

/// The type of one of cudarc's wrappers, which has the arguments of the C function.
pub trait Declared {
    type InC;
    /// # Safety
    /// `address` must be that of the function that `self` wraps.
    unsafe fn at(self, address: usize) -> Self::InC;
}

/// For as many arguments as are named, and for every smaller number.
macro_rules! declare {
    (@fewer) => {};
    (@fewer $_first:ident $($rest:ident)*) => { declare!($($rest)*); };
    ($($argument:ident)*) => {
        impl<$($argument),*> Declared for unsafe fn($($argument),*) -> CUresult {
            type InC = unsafe extern "C" fn($($argument),*) -> CUresult;
            unsafe fn at(self, address: usize) -> Self::InC {
                // SAFETY: the caller's promise.
                unsafe { std::mem::transmute::<*const (), Self::InC>(std::ptr::with_exposed_provenance(address)) }
            }
        }
        declare!(@fewer $($argument)*);
    };
}
declare!(A B C D E F G H I J K L M N);

/// Where the driver has this function.
pub fn address(name: &str) -> Option<usize> {
    // SAFETY: the symbol is only taken as an address, and the library is never unloaded.
    unsafe { library().ok()?.get::<*const ()>(name) }.ok().map(|symbol| symbol.expose_provenance())
}

/// The first library that is a real driver.
pub fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<std::result::Result<Library, &str>> = OnceLock::new();
    LIBRARY.get_or_init(load).as_ref().map_err(|why| {
        Error::NoGpu(format!(
            "no NVIDIA driver: {why}\n  install the driver (570 or later); in a container, start it with --gpus all"
        ))
    })
}

fn load() -> std::result::Result<Library, &'static str> {
    // A stub may have been linked to the driver's own name, and then only a whole path gets past it.
    let folders = ["", &format!("/usr/lib/{ARCH}-linux-gnu/"), "/usr/lib64/", "/usr/lib/", "/usr/lib/wsl/lib/"];
    let paths = folders.map(|folder| format!("{folder}libcuda.so.1"));
    let mut why = "libcuda.so.1 was not found";
    for path in paths.iter().map(String::as_str).chain(["libcuda.so"]) {
        // SAFETY: loading runs the initializers of NVIDIA's library, from a place that the user or the system's
        // administrator controls. The function's type is that of cuda.h, and it may be called any number of times.
        unsafe {
            let Ok(library) = Library::new(path) else { continue };
            let status = library.get::<unsafe extern "C" fn(c_uint) -> c_uint>("cuInit").map(|start| start(0));
            if status.is_ok_and(|status| status != CUresult::CUDA_ERROR_STUB_LIBRARY as c_uint) {
                return Ok(library);
            }
        }
        why = "the only libcuda that was found is a toolkit's stub";
    }
    Err(why)
}
