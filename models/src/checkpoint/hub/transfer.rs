//! Bringing one file into the cache. It gets its name there only once it is whole and has been checked.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::thread::sleep;

use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use super::cache::Cache;
use super::failure::Failure;
use super::remote::{Listing, Remote, header};
use super::xet;
use crate::Progress;

/// Smaller files come and go too quickly for a progress bar.
const REPORTED_BYTES: u64 = 4 << 20;
const BUFFER_BYTES: usize = 1 << 20;
/// In a row, with the download getting no further.
const MOST_RETRIES: u32 = 5;

/// Returns the commit in whose snapshot the file now is, or `None` if the hub has no such file.
pub(super) fn fetch(
    remote: &Remote,
    cache: &Cache,
    revision: &str,
    file: &str,
    progress: &dyn Progress,
) -> Result<Option<String>, Failure> {
    if cache.snapshot(revision).join(file).exists() {
        return Ok(Some(revision.to_owned()));
    }
    let Some(mut listing) = remote.describe(revision, file)? else { return Ok(None) };
    // Some mirrors name the commit that last changed each file.
    if cache.snapshot(revision).exists() {
        listing.commit = revision.to_owned();
    }
    let (_lock, blob) = cache.lock_blob(&listing.etag, file)?;
    if !blob.exists() {
        // Other tools' unfinished files need not be the start of the whole, so this one has a name of its own.
        let partial = &blob.with_added_extension("warpline.incomplete");
        let outcome = Transfer { remote, listing: &listing, file, partial, progress }.run();
        if outcome.as_ref().is_err_and(|failure| matches!(failure, Failure::WrongBytes(_)) || failure.is_full_disk()) {
            fs::remove_file(partial).ok();
        }
        outcome?;
        fs::rename(partial, blob)?;
    }
    cache.link(&listing.commit, file, &listing.etag)?;
    cache.set_commit_of(revision, &listing.commit)?;
    Ok(Some(listing.commit))
}

struct Transfer<'a> {
    remote: &'a Remote<'a>,
    listing: &'a Listing,
    file: &'a str,
    /// Always holds a start of the file, so that a later attempt or run can go on from its end.
    partial: &'a Path,
    progress: &'a dyn Progress,
}

impl Transfer<'_> {
    fn run(&self) -> Result<(), Failure> {
        if !self.try_xet() {
            self.download()?;
        }
        self.check()?;
        // Otherwise a power cut could leave a blob of the right name and length with holes in it.
        Ok(File::open(self.partial)?.sync_all()?)
    }

    fn try_xet(&self) -> bool {
        let Self { remote, listing, file, partial, .. } = *self;
        xet::discard_remains(partial);
        if !(listing.is_on_xet() && remote.settings.uses_xet) || partial.metadata().is_ok_and(|kept| kept.len() > 0) {
            return false;
        }
        let mut bar = self.bar("Downloading");
        let outcome = xet::download(remote, &listing.commit, file, partial, |bytes| bar.reach(bytes));
        drop(bar);
        let complain = |why: &String| {
            tracing::warn!(
                "the Xet transfer of {file} failed, so it comes by plain HTTP: {why}\n  \
                 HF_HUB_DISABLE_XET=1 goes there at once"
            );
        };
        outcome.inspect_err(complain).is_ok()
    }

    fn download(&self) -> Result<(), Failure> {
        let mut out = File::options().create(true).append(true).open(self.partial)?;
        let (mut bar, mut furthest, mut retries) = (self.bar("Downloading"), out.metadata()?.len(), 0);
        loop {
            let failure = match self.append_rest(&mut out, &mut bar) {
                Err(failure @ (Failure::Network(_) | Failure::Stalled)) => failure,
                outcome => return outcome,
            };
            let length = out.metadata()?.len();
            if length > furthest {
                (furthest, retries) = (length, 0);
            } else if retries == MOST_RETRIES || matches!(failure, Failure::Stalled) {
                return Err(Failure::Interrupted(Box::new(failure)));
            }
            tracing::warn!("the download of {} was interrupted after {length} bytes; trying again", self.file);
            sleep(self.remote.pause(retries));
            retries += 1;
        }
    }

    fn append_rest(&self, out: &mut File, bar: &mut Bar) -> Result<(), Failure> {
        let mut length = out.metadata()?.len();
        if self.listing.bytes == Some(length) {
            return Ok(());
        }
        let mut response = self.remote.open(&self.listing.commit, self.file, length)?;
        let status = response.status();
        let refused = || Failure::Network(format!("the server answered {status}"));
        let goes_on = header(&response, "content-range").is_some_and(|it| it.starts_with(&format!("bytes {length}-")));
        match status {
            StatusCode::PARTIAL_CONTENT if goes_on => {}
            // The whole file, even if a range was asked for: unless it is a proxy's page of some other length.
            StatusCode::OK => {
                if let Some((offered, bytes)) = response.content_length().zip(self.listing.bytes)
                    && offered != bytes
                {
                    return Err(Failure::Network(format!("the server offered {offered} bytes instead of {bytes}")));
                }
                out.set_len(0)?;
                length = 0;
            }
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                out.set_len(0)?;
                return Err(refused());
            }
            _ => return Err(refused()),
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let count = response.read(&mut buffer).map_err(|error| Failure::of_connection(&error))?;
            out.write_all(&buffer[..count])?;
            length += count as u64;
            bar.reach(length);
            match self.listing.bytes {
                Some(bytes) if length > bytes => {
                    return Err(Failure::WrongBytes(format!("it is longer than its {bytes} bytes")));
                }
                Some(bytes) if length < bytes && count == 0 => {
                    return Err(Failure::Network(format!("only {length} of {bytes} bytes arrived")));
                }
                _ if count == 0 => return Ok(()),
                _ => {}
            }
        }
    }

    fn check(&self) -> Result<(), Failure> {
        let mut file = File::open(self.partial)?;
        let length = file.metadata()?.len();
        if let Some(bytes) = self.listing.bytes.filter(|&bytes| bytes != length) {
            return Err(Failure::WrongBytes(format!("it has {length} bytes instead of {bytes}")));
        }
        let Some(expected) = self.listing.sha256() else { return Ok(()) };
        let (mut bar, mut digest, mut buffer) = (self.bar("Checking"), Sha256::new(), vec![0; BUFFER_BYTES]);
        while let count @ 1.. = file.read(&mut buffer)? {
            digest.update(&buffer[..count]);
            bar.reach(bar.shown_bytes + count as u64);
        }
        match format!("{:x}", digest.finalize()) {
            actual if actual.eq_ignore_ascii_case(expected) => Ok(()),
            actual => Err(Failure::WrongBytes(format!("its SHA-256 is {actual} instead of {expected}"))),
        }
    }

    fn bar(&self, verb: &str) -> Bar<'_> {
        let total = self.listing.bytes.filter(|&bytes| bytes >= REPORTED_BYTES);
        total.inspect(|&total| self.progress.start(&format!("{verb} {}", self.file), total));
        Bar { progress: total.map(|_| self.progress), shown_bytes: 0 }
    }
}

/// A piece of work that is being reported, until this is dropped.
struct Bar<'a> {
    progress: Option<&'a dyn Progress>,
    shown_bytes: u64,
}

impl Bar<'_> {
    /// Never goes back, even if the download does.
    fn reach(&mut self, bytes: u64) {
        if let Some(progress) = self.progress.filter(|_| bytes > self.shown_bytes) {
            progress.advance(bytes - std::mem::replace(&mut self.shown_bytes, bytes));
        }
    }
}

impl Drop for Bar<'_> {
    fn drop(&mut self) {
        self.progress.inspect(|progress| progress.finish());
    }
}
