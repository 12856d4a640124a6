//! A report as text. The page shows the same cells.

use std::fmt::{self, Display, Formatter};

use crate::{KernelShare, Measurement, Profile, Report, Skipped};

pub(crate) const RESULT_COLUMNS: [&str; 9] =
    ["workload", "batch", "prompt", "tokens", "result", "spread", "GB/s", "of ceiling", "of datasheet"];
const RESULT_WIDTHS: [usize; 9] = [16, 5, 6, 6, 18, 6, 7, 10, 12];
pub(crate) const KERNEL_COLUMNS: [&str; 8] =
    ["kernel", "launches", "µs", "of step", "MB", "GB/s", "of ceiling", "TFLOP/s"];

impl Report {
    /// What was measured, and on what.
    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let datasheet = self.datasheet_gb_s.map(|gb_s| format!("; the datasheet gives {gb_s:.0}")).unwrap_or_default();
        let ranks = if self.tp > 1 { format!(", {} ranks", self.tp) } else { String::new() };
        vec![
            ("device", format!("{}{ranks}", self.device)),
            ("model", self.model.clone()),
            ("quantization", self.quant.clone()),
            ("read ceiling", format!("{} GB/s as measured{datasheet}", figure(self.ceiling_gb_s))),
            ("start to ready", format!("{:.1} s", self.start_to_ready_s)),
        ]
    }

    /// The text that goes above the rows that [`measure`](Self::measure) returns.
    pub fn heading(&self) -> String {
        let facts = self.facts().into_iter().map(|(name, value)| format!("{name:<16}{value}\n"));
        let notes = self.notes.iter().map(|note| format!("{note}\n"));
        facts.chain(notes).chain([format!("\n{}\n", row(&RESULT_COLUMNS, &RESULT_WIDTHS))]).collect()
    }
}

impl Measurement {
    /// One for each of [`RESULT_COLUMNS`].
    pub(crate) fn cells(&self) -> [String; 9] {
        let (low, high) =
            self.runs.iter().fold((f64::MAX, f64::MIN), |(low, high), &run| (low.min(run), high.max(run)));
        let bandwidth = self.bandwidth.as_ref();
        [
            self.workload.name.clone(),
            self.workload.batch.to_string(),
            self.workload.prompt_tokens.to_string(),
            self.workload.tokens.to_string(),
            format!("{} {}", figure(self.value), self.unit),
            if self.runs.len() > 1 { percent((high - low) / self.value) } else { String::new() },
            bandwidth.map(|bandwidth| figure(bandwidth.gb_s)).unwrap_or_default(),
            bandwidth.map(|bandwidth| percent(bandwidth.bandwidth_utilization)).unwrap_or_default(),
            bandwidth.and_then(|bandwidth| bandwidth.datasheet_utilization).map(percent).unwrap_or_default(),
        ]
    }

    pub(crate) fn all_reduce_summary(&self) -> Option<String> {
        let (count, microseconds) = self.all_reduces.filter(|&count| count > 0).zip(self.all_reduce_us)?;
        let (total, each) = (figure(microseconds), figure(microseconds / count as f64));
        Some(format!("all-reduce: {total} µs a step ({count} of {each} µs)"))
    }
}

impl Display for Measurement {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{}", row(&self.cells(), &RESULT_WIDTHS))?;
        if let Some(summary) = self.all_reduce_summary() {
            writeln!(f, "    {summary}")?;
        }
        let Some(profile) = &self.profile else { return Ok(()) };
        let longest_name = profile.kernels.iter().map(|kernel| kernel.time.name.chars().count()).max();
        let widths = [longest_name.unwrap_or(0).max(6), 8, 8, 7, 8, 7, 10, 7];
        writeln!(f, "    {}\n    {}", profile.summary(), row(&KERNEL_COLUMNS, &widths))?;
        profile.kernels.iter().try_for_each(|kernel| writeln!(f, "    {}", row(&kernel.cells(), &widths)))?;
        writeln!(f)
    }
}

impl Display for Skipped {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{:<16}  skipped: {}", self.name, self.reason)
    }
}

impl Profile {
    pub(crate) fn summary(&self) -> String {
        let Self { sequences, new_tokens, context_tokens, .. } = self;
        let total = figure(self.microseconds);
        format!("a forward pass of {sequences} × {new_tokens} tokens after {context_tokens} positions: {total} µs")
    }
}

impl KernelShare {
    /// One for each of [`KERNEL_COLUMNS`].
    pub(crate) fn cells(&self) -> [String; 8] {
        [
            self.time.name.clone(),
            self.time.launches.to_string(),
            figure(self.time.microseconds),
            percent(self.share_of_step),
            figure(self.time.bytes as f64 / 1e6),
            figure(self.gb_s),
            percent(self.share_of_ceiling),
            figure(self.tflop_s),
        ]
    }
}

/// A line of a table: the first cell on the left of its column, and the others on the right.
pub(crate) fn row(cells: &[impl Display], widths: &[usize]) -> String {
    let mut line = format!("{:<1$}", cells[0], widths[0]);
    for (cell, width) in cells.iter().zip(widths).skip(1) {
        line += &format!("  {cell:>width$}");
    }
    line.trim_end().to_owned()
}

/// A number with the decimals that its size deserves.
pub(crate) fn figure(value: f64) -> String {
    let decimals = [1000.0, 10.0, 1.0].iter().filter(|&&limit| value != 0.0 && value.abs() < limit).count();
    format!("{value:.decimals$}")
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}
