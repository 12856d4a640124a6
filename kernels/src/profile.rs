//! What an operation must move and compute, to set beside the time that it took.

use std::ops::Range;

use crate::{Heads, KernelTime, KvDtype};

/// The least work that one launch must do.
#[derive(Clone)]
pub struct Cost {
    pub name: String,
    pub bytes: u64,
    pub flops: u64,
}

impl Cost {
    pub fn moving(name: &str, bytes: usize) -> Self {
        Self { name: name.to_owned(), bytes: bytes as u64, flops: 0 }
    }

    pub fn linear(kernel: &str, rows: usize, columns: usize, tokens: usize, weight_bytes: usize) -> Self {
        let flops = 2 * (rows * columns * tokens) as u64;
        Self { name: format!("{kernel} {rows}x{columns}"), bytes: weight_bytes as u64, flops }
    }

    /// Gated DeltaNet, which reads and writes a state for each of `runs`.
    pub fn delta(name: &str, runs: usize, tokens: usize, heads: Heads) -> Self {
        let values = heads.query * heads.size * heads.size;
        Self { name: name.to_owned(), bytes: (8 * runs * values) as u64, flops: (6 * tokens * values) as u64 }
    }

    /// Attention for sequences whose new tokens have the positions in `spans`.
    pub fn attention(
        name: &str,
        spans: impl Iterator<Item = Range<usize>>,
        window: Option<usize>,
        heads: Heads,
        dtype: KvDtype,
    ) -> Self {
        let visible = |position: usize| (position + 1).min(window.unwrap_or(usize::MAX));
        let (mut keys, mut scores) = (0, 0);
        for span in spans {
            keys += visible(span.start) + span.len() - 1;
            scores += span.map(visible).sum::<usize>();
        }
        Self {
            name: name.to_owned(),
            bytes: (keys * 2 * heads.kv * heads.size * dtype.size()) as u64,
            flops: (scores * 4 * heads.query * heads.size) as u64,
        }
    }
}

/// Totals by name, in order of first appearance.
#[derive(Default)]
pub struct Profile {
    pub times: Vec<KernelTime>,
}

impl Profile {
    pub fn add(&mut self, Cost { name, bytes, flops }: Cost, microseconds: f64) {
        match self.times.iter_mut().find(|time| time.name == name) {
            Some(time) => {
                time.launches += 1;
                time.microseconds += microseconds;
                time.bytes += bytes;
                time.flops += flops;
            }
            None => self.times.push(KernelTime { name, launches: 1, microseconds, bytes, flops }),
        }
    }
}
