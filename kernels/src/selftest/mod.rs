//! Checks of every kernel against [`Reference`], through the calls that models make.

mod attention;
mod linear;
mod sampling;

use crate::cuda::Cuda;
use crate::inspect::Inspect;
use crate::numerics::random_weight;
use crate::parallel::{cores, map_in_parallel};
use crate::{Cpu, Options, Reference, Result};

/// The reference holds a matrix in f32, up to half a gigabyte at real shapes.
const MOST_REFERENCE_THREADS: usize = 8;

/// The most that a row of results may be off, relative to its length. Rounding to bf16 costs up to 0.2%, and a
/// value passes through at most four such roundings; one wrong weight in a row of 4,096 already costs 1.5%.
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
    Sampling(sampling::Case),
}

impl Case {
    /// With `real_shapes`, also the matrices of an 8B model.
    pub(crate) fn all(real_shapes: bool) -> Vec<Self> {
        let linear = linear::cases(real_shapes).into_iter().map(Self::Linear);
        let attention = attention::cases().into_iter().map(Self::Attention);
        linear.chain(attention).chain(sampling::cases().into_iter().map(Self::Sampling)).collect()
    }

    fn name(&self) -> String {
        match self {
            Self::Linear(case) => case.to_string(),
            Self::Attention(case) => case.to_string(),
            Self::Sampling(case) => case.to_string(),
        }
    }

    /// `is_reference` lets a case compute equal rows once.
    pub(crate) fn run(&self, backend: &mut impl Inspect, is_reference: bool) -> Result<Vec<Block>> {
        match self {
            Self::Linear(case) => case.run(backend, is_reference),
            Self::Attention(case) => case.run(backend),
            Self::Sampling(case) => case.run(backend),
        }
    }

    /// With `invariant`, a token's result must also be the same, bit for bit, in any batch.
    fn judge(&self, actual: &[Block], expected: &[Block], invariant: bool) -> Verdict {
        match self {
            Self::Linear(case) if invariant => case.check_invariance(actual)?,
            Self::Attention(_) if invariant => attention::check_invariance(actual)?,
            Self::Sampling(case) => return case.judge(actual, expected),
            _ => {}
        }
        compare(actual, expected)
    }

    /// Whether the case is worth its compile time on this path.
    pub(crate) fn suits(&self, path: Options) -> bool {
        match self {
            Self::Linear(case) => !path.deterministic || case.checks_invariance(),
            Self::Attention(_) => true,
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

fn references(cases: &[Case]) -> Vec<Vec<Block>> {
    let run = |case: &Case| case.run(&mut Reference::default(), true).expect("the reference cannot fail");
    map_in_parallel(cases, MOST_REFERENCE_THREADS, run)
}

/// Checks the CPU backend.
pub fn check_cpu(report: &mut dyn FnMut(Check)) {
    let (cases, mut cpu) = (Case::all(false), Cpu::new(cores()));
    for (case, expected) in cases.iter().zip(references(&cases)) {
        let outcome = case.run(&mut cpu, false).map_err(|error| error.to_string());
        report(Check { name: case.name(), outcome: outcome.and_then(|actual| case.judge(&actual, &expected, true)) });
    }
}

/// The sets of kernels that a card can be asked to use.
pub(crate) const PATHS: [(&str, Options); 3] = [
    ("default", Options { no_graphs: false, deterministic: false, portable: false }),
    ("portable", Options { no_graphs: false, deterministic: false, portable: true }),
    ("deterministic", Options { no_graphs: false, deterministic: true, portable: false }),
];

/// Checks the kernels of one card, on each path. Fails if the card cannot be used at all, or faults.
pub fn check_cuda(ordinal: usize, report: &mut dyn FnMut(Check)) -> Result<()> {
    let cases = Case::all(true);
    std::thread::scope(|scope| {
        let mut backends =
            PATHS.map(|(_, options)| Cuda::open(ordinal, options)).into_iter().collect::<Result<Vec<_>>>()?;
        let expected = scope.spawn(|| references(&cases));
        for ((_, options), cuda) in PATHS.iter().zip(&mut backends) {
            let mut cases = cases.iter().filter(|case| case.suits(*options));
            cuda.prepare(|cuda| cases.try_for_each(|case| case.run(cuda, false).map(drop)))?;
        }
        let expected = expected.join().expect("the reference does not panic");
        for ((path, options), cuda) in PATHS.iter().zip(&mut backends) {
            for (case, expected) in cases.iter().zip(&expected).filter(|(case, _)| case.suits(*options)) {
                let name = format!("{} ({path})", case.name());
                let actual = case.run(cuda, false).map_err(|error| crate::Error::Fault(format!("{name}: {error}")))?;
                report(Check { name, outcome: case.judge(&actual, expected, options.deterministic) });
            }
        }
        Ok(())
    })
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
