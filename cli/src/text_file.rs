//! Opening the text files that users give.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, read_to_string};
use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads UTF-8 as it is, and UTF-16 with a byte-order mark as UTF-8.
pub fn decoded(bytes: impl Read) -> impl BufRead {
    BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))
}

pub fn open(path: &Path) -> Result<impl BufRead + use<>> {
    File::open(path).map(decoded).with_context(|| cannot_read(path))
}

pub fn read(path: &Path) -> Result<String> {
    read_to_string(open(path)?).with_context(|| cannot_read(path))
}

pub fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
