//! Single GPU operations, beside the read ceiling of the same run.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use warpline_engine::{Timing, time_kernels};

use crate::text::{figure, percent, row};
use crate::{Error, Result};

const COLUMNS: [&str; 7] = ["kernel", "path", "shape", "µs", "GB/s", "of ceiling", "TFLOP/s"];
const WIDTHS: [usize; 7] = [14, 8, 40, 8, 7, 10, 7];

/// The results of `warpline bench kernels`, in the shape of its JSON.
#[derive(Debug, Serialize)]
pub struct KernelReport {
    pub ceiling_gb_s: f64,
    pub results: Vec<KernelRate>,
}

/// An operation's time, and the rates that follow from it.
#[derive(Debug, Serialize)]
pub struct KernelRate {
    #[serde(flatten)]
    pub timing: Timing,
    pub gb_s: f64,
    pub share_of_ceiling: f64,
    pub tflop_s: f64,
}

impl KernelReport {
    /// Times, on GPU `ordinal`, the operations whose `kernel path` contains `filter`.
    pub fn measure(ordinal: usize, filter: Option<&str>) -> Result<Self> {
        let mut timings = Vec::new();
        let ceiling_gb_s =
            time_kernels(ordinal, filter, &mut |timing| timings.push(timing)).map_err(warpline_engine::Error::from)?;
        if timings.is_empty() {
            return Err(Error::Failed("no kernel matches --filter: try linear, attention, int4 or default".into()));
        }
        Ok(Self::new(ceiling_gb_s, timings))
    }

    fn new(ceiling_gb_s: f64, timings: Vec<Timing>) -> Self {
        let rate = |timing: Timing| {
            let gb_s = timing.bytes as f64 / timing.microseconds / 1e3;
            let tflop_s = timing.flops as f64 / timing.microseconds / 1e6;
            KernelRate { timing, gb_s, share_of_ceiling: gb_s / ceiling_gb_s, tflop_s }
        };
        Self { ceiling_gb_s, results: timings.into_iter().map(rate).collect() }
    }
}

impl Display for KernelReport {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "read ceiling    {} GB/s as measured\n\n{}", figure(self.ceiling_gb_s), row(&COLUMNS, &WIDTHS))?;
        self.results.iter().try_for_each(|KernelRate { timing, gb_s, share_of_ceiling, tflop_s }| {
            let shape: Vec<_> = timing.shape.iter().map(|(name, size)| format!("{name} {size}")).collect();
            let names = [timing.kernel.clone(), timing.path.clone(), shape.join(", ")];
            let rates = [figure(timing.microseconds), figure(*gb_s), percent(*share_of_ceiling), figure(*tflop_s)];
            writeln!(f, "{}", row(&[&names[..], &rates].concat(), &WIDTHS))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_follow_from_the_time() {
        let (kernel, path, shape) = ("linear_bf16".into(), "default".into(), [("tokens", 8)].into());
        let timing = Timing { kernel, path, shape, microseconds: 20.0, bytes: 30_000_000, flops: 240_000_000 };
        let text = KernelReport::new(3000.0, vec![timing]).to_string();
        let cells: Vec<_> = text.lines().last().unwrap().split_whitespace().collect();
        assert_eq!(cells, ["linear_bf16", "default", "tokens", "8", "20.0", "1500", "50.0%", "12.0"]);
    }
}
