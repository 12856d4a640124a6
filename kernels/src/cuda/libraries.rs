//! Finding NVRTC and NCCL where toolkits, conda and pip put them.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::{Error, Result};

/// A library that is loaded when first needed.
pub struct Wanted {
    pub title: &'static str,
    /// Names the file, and ends the search.
    pub variable: &'static str,
    /// Best first.
    pub file_names: Vec<&'static str>,
    /// These two decide what to install if it is missing.
    pub driver_version: i32,
    pub capability: Option<usize>,
}

/// A library, and the path or name that it was loaded by.
pub struct Found {
    pub library: Library,
    pub path: PathBuf,
}

impl Wanted {
    /// The first library that `judge` accepts. Its refusals complete a sentence that starts with the library's path.
    pub fn find<T>(&self, judge: impl Fn(&Found) -> std::result::Result<T, String>) -> Result<(Found, T)> {
        let Self { title, variable, .. } = self;
        // SAFETY: loading runs the library's initializers. These are NVIDIA's libraries, from places that the user
        // or the system's administrator controls.
        let load = |path: PathBuf| unsafe { Library::new(&path) }.map(|library| Found { library, path });
        if let Some(path) = env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from) {
            let refuse = |why| Error::MissingLibrary(format!("{variable} names {}, {why}", path.display()));
            let found = load(path.clone()).map_err(|error| {
                let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                refuse(format!("but {title} cannot be loaded from it: {cause}"))
            })?;
            return match judge(&found) {
                Ok(verdict) => Ok((found, verdict)),
                Err(why) => Err(refuse(format!("but that {why}\n  unset it, and if need be run: {}", self.command()))),
            };
        }
        let folders = folders();
        let paths = self.file_names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
        let mut refusals = Vec::new();
        for found in paths.filter_map(|path| load(path).ok()) {
            match judge(&found).map_err(|why| format!("\n  {} {why}", found.path.display())) {
                Ok(verdict) => return Ok((found, verdict)),
                Err(line) if !refusals.contains(&line) => refusals.push(line),
                Err(_) => {}
            }
        }
        let problem = match refusals.concat() {
            lines if lines.is_empty() => format!(
                "{title} ({}) was not found on the library path, nor in a CUDA toolkit, conda or pip",
                self.file_names[0]
            ),
            lines => format!("no {title} that suits the card and its driver was found{lines}"),
        };
        Err(Error::MissingLibrary(format!(
            "{problem}\n  get it with: {}\n  or set {variable} to its file",
            self.command()
        )))
    }

    /// It always installs both libraries. They share the folder `nvidia`, which pip either skips or replaces whole.
    fn command(&self) -> String {
        /// The newest card that NVRTC 13.0 knows.
        const KNOWN_CAPABILITY: usize = 121;
        let (major, minor) = (self.driver_version / 1000, self.driver_version % 1000 / 10);
        let (nvrtc, nccl) = match self.capability {
            _ if major < 13 => ("-cu12==12.9".to_owned(), 12),
            Some(capability) if capability > KNOWN_CAPABILITY && major == 13 => (format!("==13.{minor}"), 13),
            _ => ("==13.0".to_owned(), 13),
        };
        format!(
            "pip install --upgrade --target ~/.local/share/warpline \"nvidia-cuda-nvrtc{nvrtc}.*\" nvidia-nccl-cu{nccl}"
        )
    }
}

impl Found {
    /// # Safety
    /// `F` must be the function's type, and the result may not outlive the library.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise.
        unsafe { self.library.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
            Error::MissingLibrary(format!("{} has no {name}: it is too old, or another library", self.path.display()))
        })
    }
}

/// The folders in `parent` whose names start with `prefix`, newest version first.
fn children(parent: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = parent.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    paths.sort_by_key(|path| std::cmp::Reverse((path.as_os_str().len(), path.clone())));
    paths
}

/// Where to look, in order. The empty path stands for the loader's own search.
fn folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let search_path = |name: &str| env::split_paths(&env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let user = variable("HOME").map(|home| home.join(".local"));

    let mut prefixes: Vec<PathBuf> =
        ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).collect();
    prefixes.extend(search_path("PATH").iter().filter_map(|bin| bin.parent()).map(Path::to_owned));
    prefixes.extend(user.clone());
    prefixes.extend(["/usr/local/cuda", "/opt/cuda", "/usr/local"].map(PathBuf::from));
    prefixes.extend(children(Path::new("/usr/local"), "cuda-"));
    prefixes.retain(|prefix| prefix.is_absolute());

    let wheels = |packages: PathBuf| children(&packages.join("nvidia"), "").into_iter().map(|wheel| wheel.join("lib"));
    let mut folders: Vec<PathBuf> = user.into_iter().flat_map(|user| wheels(user.join("share/warpline"))).collect();
    folders.push(PathBuf::new());
    for prefix in prefixes {
        folders.extend([prefix.join("lib64"), prefix.join("lib")]);
        for python in children(&prefix.join("lib"), "python3") {
            folders.extend(["site-packages", "dist-packages"].into_iter().flat_map(|name| wheels(python.join(name))));
        }
    }
    folders.extend(search_path("PYTHONPATH").into_iter().filter(|path| path.is_absolute()).flat_map(wheels));
    folders
}
