//! Compiling kernels with NVRTC, in parallel, through a cache on disk.

use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::{env, fmt, fs};

use cudarc::nvrtc::sys::nvrtcProgram;
use sha2::{Digest, Sha256};

use super::card::Card;
use super::libraries::Found;
use super::sources::{self, KernelSource};
use crate::parallel::map_in_parallel;
use crate::{Error, Result};

/// A kernel's source, with values for the macros that it is given.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub name: &'static str,
    macros: Vec<(&'static str, usize)>,
}

impl Kernel {
    pub fn new(name: &'static str) -> Self {
        Self { name, macros: Vec::with_capacity(16) }
    }

    pub fn given(mut self, macros: impl IntoIterator<Item = (&'static str, usize)>) -> Self {
        self.macros.extend(macros);
        self
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name)?;
        self.macros.iter().try_for_each(|(name, value)| write!(formatter, " {name}={value}"))
    }
}

type Strings = *const *const c_char;

/// NVRTC's functions. cudarc's own loader takes the first library of any version that the system offers.
pub struct Compiler {
    pub version: (c_int, c_int),
    pub found: Found,
    create: unsafe extern "C" fn(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(nvrtcProgram, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut nvrtcProgram) -> c_int,
    log: Product,
    cubin: Product,
    /// NVRTC asks the loader for this by name, which fails outside the library path unless it is loaded already.
    _builtins: Option<libloading::Library>,
    headers: Vec<(CString, CString)>,
    /// Of the compiler's version and the headers.
    digest: Sha256,
    cache: Option<PathBuf>,
}

/// The pair of functions that fetch one of a program's products.
struct Product {
    size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> c_int,
    copy: unsafe extern "C" fn(nvrtcProgram, *mut u8) -> c_int,
}

fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).expect("sources and options hold no NUL")
}

fn pointers<'a>(strings: impl Iterator<Item = &'a CString>) -> Vec<*const c_char> {
    strings.map(|string| string.as_ptr()).collect()
}

/// `WARPLINE_CACHE`, or `warpline` in the user's cache folder. The version is that of the files' format.
fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    Some(variable("WARPLINE_CACHE").or_else(|| Some(user_cache()?.join("warpline")))?.join("kernels-v1"))
}

impl Compiler {
    /// Finds an NVRTC whose code runs on a driver for CUDA `driver_version`, and on a card of this capability.
    pub fn find(driver_version: i32, capability: Option<usize>) -> Result<Self> {
        let (found, version) = super::nvrtc::find(driver_version, capability)?;
        // SAFETY: the types are those of nvrtc.h, and `found` is kept beside the functions. The builtins are part of
        // the NVRTC that was just loaded.
        unsafe {
            let builtins = found.path.with_file_name(format!("libnvrtc-builtins.so.{}.{}", version.0, version.1));
            let mut digest = Sha256::new_with_prefix(format!("{version:?}"));
            let headers = sources::headers();
            headers.iter().for_each(|(_, text)| digest.update(text));
            Ok(Self {
                version,
                create: found.function("nvrtcCreateProgram")?,
                compile: found.function("nvrtcCompileProgram")?,
                destroy: found.function("nvrtcDestroyProgram")?,
                log: Product {
                    size: found.function("nvrtcGetProgramLogSize")?,
                    copy: found.function("nvrtcGetProgramLog")?,
                },
                cubin: Product { size: found.function("nvrtcGetCUBINSize")?, copy: found.function("nvrtcGetCUBIN")? },
                _builtins: libloading::Library::new(builtins).ok(),
                found,
                headers: headers.into_iter().map(|(name, text)| (c_string(name), c_string(text))).collect(),
                digest,
                cache: cache_folder(),
            })
        }
    }

    /// The machine code of each kernel for `card`.
    pub fn build_all(&self, kernels: &[Kernel], card: &Card) -> Result<Vec<Vec<u8>>> {
        map_in_parallel(kernels, usize::MAX, |kernel| self.build(kernel, card)).into_iter().collect()
    }

    /// A cached file is the code's digest and then the code, so that a damaged one is noticed and replaced.
    fn build(&self, kernel: &Kernel, card: &Card) -> Result<Vec<u8>> {
        let (source, options) = program(kernel, card);
        let key = self.digest.clone().chain_update(source).chain_update(options.join(" ")).finalize();
        let path = self.cache.as_ref().map(|folder| folder.join(format!("{}-{key:x}", kernel.name)));
        if let Some(stored) = path.as_ref().and_then(|path| fs::read(path).ok())
            && let Some((digest, code)) = stored.split_at_checked(32)
            && *digest == *Sha256::digest(code)
        {
            return Ok(code.to_vec());
        }
        let (code, _) = self.run(kernel, card)?;
        if let (Some(folder), Some(path)) = (&self.cache, path) {
            // Published by rename, since ranks race.
            let draft = path.with_extension(format!("{}-{:?}", std::process::id(), std::thread::current().id()));
            let stored = fs::create_dir_all(folder)
                .and_then(|()| fs::write(&draft, [&Sha256::digest(&code)[..], &code].concat()))
                .and_then(|()| fs::rename(&draft, &path));
            if let Err(error) = stored {
                let _ = fs::remove_file(&draft);
                static WARNING: std::sync::Once = std::sync::Once::new();
                WARNING.call_once(|| {
                    tracing::warn!(
                        "kernels cannot be cached in {} ({error}), so every start compiles them; set WARPLINE_CACHE to \
                         a folder with room",
                        folder.display()
                    );
                });
            }
        }
        Ok(code)
    }

    /// Returns the machine code, and the log with its report of registers and spills.
    pub fn run(&self, kernel: &Kernel, card: &Card) -> Result<(Vec<u8>, String)> {
        let (source, options) = program(kernel, card);
        let (source, name) = (c_string(source), c_string(format!("{}.cu", kernel.name)));
        let options: Vec<CString> = options.into_iter().map(c_string).collect();
        let options = pointers(options.iter());
        let names = pointers(self.headers.iter().map(|(name, _)| name));
        let texts = pointers(self.headers.iter().map(|(_, text)| text));
        let mut program = null_mut();
        // SAFETY: every string outlives the calls, each count is its list's length, and a product is copied into a
        // buffer of the size that NVRTC gave for it.
        let (status, log, code) = unsafe {
            let count = names.len() as c_int;
            let status = match (self.create)(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr(),
            ) {
                0 => (self.compile)(program, options.len() as c_int, options.as_ptr()),
                failure => failure,
            };
            let [log, code] = [&self.log, &self.cubin].map(|product| {
                let mut size = 0;
                (product.size)(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    (product.copy)(program, bytes.as_mut_ptr());
                }
                bytes
            });
            (self.destroy)(&mut program);
            (status, String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned(), code)
        };
        if status != 0 {
            let ((major, minor), target) = (self.version, card.target());
            return Err(Error::Unsupported(format!(
                "NVRTC {major}.{minor} cannot compile {kernel} for {target}\n  a new card needs a new NVRTC: see \
                 WARPLINE_NVRTC\n{log}"
            )));
        }
        Ok((code, log))
    }
}

fn program(kernel: &Kernel, card: &Card) -> (String, Vec<String>) {
    let source = KernelSource::of(kernel.name).checked_text();
    let fixed = ["-std=c++17", "-default-device", "--ptxas-options=-v"].map(String::from);
    let macros = kernel.macros.iter().map(|(name, value)| format!("-D{name}={value}"));
    let of_card = [format!("-arch={}", card.target()), format!("-DCAPABILITY={}", card.capability)];
    (source, fixed.into_iter().chain(of_card).chain(macros).collect())
}
