//! Checks of every kernel against [`Reference`], through the calls that models make.

mod attention;
mod delta;
mod experts;
mod linear;
mod sampling;

use crate::cuda::{Cuda, OtherCard};
use crate::inspect::Inspect;
use crate::numerics::{FP8_MAX, narrow_to_fp8, random_weight, widen_fp8};
use crate::parallel::map_in_parallel;
use crate::{Cpu, Options, Reference, Result};

/// Cases run side by side. One at real shapes takes about a gigabyte of host memory, and half that on the card.
fn threads() -> usize {
    (crate::host::machine::memory().free_bytes >> 31).clamp(1, 12)
}

/// The most that a row of results may be off, relative to its length. Rounding to bf16 costs up to 0.2%, and a
/// value passes through at most four such roundings; one dropped column of 4,096 costs about 1.5%.
const TOLERANCE: f64 = 0.008;

/// The result of one check.
#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    /// What was measured, or what was wrong.
    pub outcome: std::result::Result<String, String>,
}

type Verdict = std::result::Result<String, String>;

/// Rows of results, with a note on where they came from.
pub(crate) struct Block {
    label: String,
    width: usize,
    values: Vec<f32>,
}

pub(crate) enum Case {
    Linear(linear::Case),
    Attention(attention::Case),
    Delta(delta::Case),
    Experts(experts::Case),
    Sampling(sampling::Case),
}

impl Case {
    /// With `real_shapes`, also the matrices of several published models.
    pub(crate) fn all(real_shapes: bool) -> Vec<Self> {
        let linear = linear::cases(real_shapes).into_iter().map(Self::Linear);
        let attention = attention::cases().into_iter().map(Self::Attention);
        linear
            .chain(attention)
            .chain(delta::cases(real_shapes).into_iter().map(Self::Delta))
            .chain(experts::cases(real_shapes).into_iter().map(Self::Experts))
            .chain(sampling::cases().into_iter().map(Self::Sampling))
            .collect()
    }

    fn name(&self) -> String {
        match self {
            Self::Linear(case) => case.to_string(),
            Self::Attention(case) => case.to_string(),
            Self::Delta(case) => case.to_string(),
            Self::Experts(case) => case.to_string(),
            Self::Sampling(case) => case.to_string(),
        }
    }

    /// `is_reference` lets a case compute equal rows once.
    pub(crate) fn run(&self, backend: &mut impl Inspect, is_reference: bool) -> Result<Vec<Block>> {
        match self {
            Self::Linear(case) => case.run(backend, is_reference),
            Self::Attention(case) => case.run(backend),
            Self::Delta(case) => case.run(backend),
            Self::Experts(case) => case.run(backend, is_reference),
            Self::Sampling(case) => case.run(backend),
        }
    }

    fn expected(&self) -> Vec<Block> {
        self.run(&mut Reference::default(), true).expect("the reference cannot fail")
    }

    /// With `invariant`, a token's result must also be the same, bit for bit, in any batch.
    fn judge(&self, actual: &[Block], expected: &[Block], invariant: bool) -> Verdict {
        match self {
            Self::Linear(case) if invariant => case.check_invariance(actual)?,
            Self::Attention(_) | Self::Delta(_) | Self::Experts(_) if invariant => attention::check_invariance(actual)?,
            Self::Sampling(case) => return case.judge(actual, expected),
            _ => {}
        }
        compare(actual, expected)
    }

    /// Whether the case is worth its compile time on this path.
    pub(crate) fn suits(&self, path: Options) -> bool {
        match self {
            Self::Linear(case) => !path.deterministic || case.checks_invariance(),
            Self::Attention(_) | Self::Delta(_) | Self::Experts(_) => true,
            Self::Sampling(_) => !path.deterministic && !path.portable,
        }
    }
}

/// Fails on NaN.
fn compare(actual: &[Block], expected: &[Block]) -> Verdict {
    let mut worst = 0.0_f64;
    for (actual, Block { label, width, values }) in actual.iter().zip(expected) {
        if actual.values.len() < values.len() {
            return Err(format!("{label}: {} values where {} were expected", actual.values.len(), values.len()));
        }
        for (row, (actual, expected)) in actual.values.chunks(*width).zip(values.chunks(*width)).enumerate() {
            let length = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
            };
            let difference = length(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
            let error = difference / length(&mut expected.iter().copied()).max(1e-30);
            if error.is_nan() || error > TOLERANCE {
                return Err(format!("{label}: row {row} is off by {:.2}%", 100.0 * error));
            }
            worst = worst.max(error);
        }
    }
    Ok(format!("off by at most {:.3}%", 100.0 * worst))
}

/// Seeded bf16 values around zero.
fn noise(seed: u64, count: usize, deviation: f32) -> Vec<f32> {
    (0..count as u64).map(|index| random_weight(seed, index, deviation)).collect()
}

/// Seeded weights of a norm, around one.
fn norm_weights(seed: u64, count: usize) -> Vec<f32> {
    noise(seed, count, 0.25).into_iter().map(|value| 1.0 + value).collect()
}

/// Rows that e4m3 holds exactly under a scale for each 128 columns, or for all, so that the FP8 tensor cores get no
/// allowance.
fn exact_in_fp8(seed: u64, rows: usize, width: usize, in_groups: bool) -> Vec<f32> {
    let mut values = noise(seed, rows * width, 128.0);
    for (row, values) in values.chunks_mut(width).enumerate() {
        values.iter_mut().skip(row).step_by(128).for_each(|value| *value = FP8_MAX);
        for (column, value) in values.iter_mut().enumerate() {
            let group = if in_groups { column / 128 } else { 0 };
            *value = widen_fp8(narrow_to_fp8(*value)) / (64 << ((row + group) % 3)) as f32;
        }
    }
    values
}

/// Checks the CPU backend.
pub fn check_cpu(report: &mut dyn FnMut(Check)) {
    let check = |case: &Case| {
        let actual = case.run(&mut Cpu::new(3), false).map_err(|error| error.to_string());
        Check { name: case.name(), outcome: actual.and_then(|actual| case.judge(&actual, &case.expected(), true)) }
    };
    map_in_parallel(&Case::all(false), threads(), check).into_iter().for_each(report);
}

/// The sets of kernels that a card can be asked to use.
pub(crate) fn paths() -> [(&'static str, Options); 3] {
    [
        ("default", Options::default()),
        ("portable", Options { portable: true, ..Options::default() }),
        ("deterministic", Options { deterministic: true, ..Options::default() }),
    ]
}

/// Checks the kernels of one card, on each path. Fails if the card cannot be used at all.
pub fn check_cuda(ordinal: usize, report: &mut dyn FnMut(Check)) -> Result<()> {
    check_cuda_as(ordinal, None, report)
}

/// The same for the kernels that an `other` card would get.
pub fn check_cuda_as(ordinal: usize, other: Option<OtherCard>, report: &mut dyn FnMut(Check)) -> Result<()> {
    Cuda::open_as(ordinal, other, Options::default())?;
    let run = |case: &Case, options| {
        let mut cuda = Cuda::open_as(ordinal, other, options)?;
        case.run(&mut cuda, false)
    };
    let check = |case: &Case| {
        let expected = case.expected();
        let on_path = |(path, options): (&str, Options)| {
            let actual = run(case, options).map_err(|error| error.to_string());
            let outcome = actual.and_then(|actual| case.judge(&actual, &expected, options.deterministic));
            Check { name: format!("{} ({path})", case.name()), outcome }
        };
        paths()
            .into_iter()
            .filter(|(_, options)| case.suits(*options) && !(options.portable && other.is_some()))
            .map(on_path)
            .collect::<Vec<_>>()
    };
    // Each is reported as it ends, so that a kernel which hangs hides no other result.
    let (finished, checks) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || map_in_parallel(&Case::all(true), threads(), |case| finished.send(check(case)).is_ok()));
        checks.into_iter().flatten().for_each(report);
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note_failure(failures: &mut Vec<Check>, check: Check) {
        println!("{}: {:?}", check.name, check.outcome);
        failures.extend(check.outcome.is_err().then_some(check));
    }

    #[test]
    fn the_cpu_backend_agrees_with_the_reference() {
        let mut failures = Vec::new();
        check_cpu(&mut |check| note_failure(&mut failures, check));
        assert!(failures.is_empty(), "{failures:#?}");
    }

    #[test]
    fn the_cuda_backend_agrees_with_the_reference() {
        let mut failures = Vec::new();
        match check_cuda(0, &mut |check| note_failure(&mut failures, check)) {
            // Written past the test harness's capture, so that a skip is seen.
            Err(crate::Error::NoGpu(_)) => {
                drop(std::io::Write::write_all(&mut std::io::stderr(), b"skipped: no GPU\n"))
            }
            outcome => outcome.unwrap(),
        }
        assert!(failures.is_empty(), "{failures:#?}");
    }

    #[test]
    fn a_nan_or_a_wrong_row_fails_the_comparison() {
        let block = |last: f32| [Block { label: "case".into(), width: 2, values: vec![3.0, 4.0, 3.0, last] }];
        assert!(compare(&block(4.01), &block(4.0)).is_ok());
        assert_eq!(compare(&block(4.1), &block(4.0)).unwrap_err(), "case: row 1 is off by 2.00%");
        assert!(compare(&block(f32::NAN), &block(4.0)).is_err());
    }
}
