//! A weight file, mapped into memory.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;

use memmap2::{Mmap, UncheckedAdvice};

use crate::json::refuse_lfs_pointer;
use crate::{Error, Result};

pub(super) struct MappedFile {
    pub path: PathBuf,
    pub map: Mmap,
}

impl MappedFile {
    /// `missing` is what to say if there is no such file.
    pub fn open(path: PathBuf, missing: &str) -> Result<Self> {
        let unreadable = |error: std::io::Error| match error.kind() {
            _ if path.is_dir() => "this is a folder, not a weight file".to_owned(),
            ErrorKind::NotFound if path.is_symlink() => {
                "this is a link to a file that is not there; copy a snapshot with `cp -L`".to_owned()
            }
            ErrorKind::NotFound => missing.to_owned(),
            _ => format!("cannot be read: {error}"),
        };
        // SAFETY: the map is only read. As with any mapped file, nobody may rewrite it while the model loads.
        let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        let map = map.map_err(|error| Error::in_file(&path, unreadable(error)))?;
        refuse_lfs_pointer(&path, &map)?;
        Ok(Self { path, map })
    }

    /// Maps these bytes in one call, which is faster than a fault for every few pages. Only a hint.
    pub fn prefetch(&self, bytes: Range<usize>) {
        #[cfg(target_os = "linux")]
        let advice = memmap2::Advice::PopulateRead;
        #[cfg(not(target_os = "linux"))]
        let advice = memmap2::Advice::WillNeed;
        self.map.advise_range(advice, bytes.start, bytes.len()).ok();
    }

    /// Takes these bytes out of the process's memory. They stay in the page cache.
    pub fn release(&self, bytes: Range<usize>) {
        // SAFETY: the map is a read-only view of a file, so a dropped page comes back with the same contents.
        unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, bytes.start, bytes.len()) }.ok();
    }
}
