//! Sixteen lanes at a time, in the best instructions that the processor has.
//!
//! Lanes are rows of a matrix, or positions of a page. No sum runs across them, so the width of the processor's
//! vectors changes no result.

#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::{cast, pod_read_unaligned as read};
use half::f16;

use crate::numerics::{widen_bf16, widen_fp4, widen_fp8};

pub const LANES: usize = 16;
/// A dot product is this many sums, each of every so-manyth term, and then their [`total`].
pub const STRANDS: usize = 8;

/// An array of an expression's value for each strand. The compiler may leave a loop rolled, with its vectors in memory.
macro_rules! each_strand {
    ($strand:ident => $value:expr) => { each_strand!($strand in 0 1 2 3 4 5 6 7 => $value) };
    ($strand:ident in $($index:literal)* => $value:expr) => { [$({ let $strand: usize = $index; $value }),*] };
}
pub(super) use each_strand;

/// Operations on [`LANES`] values. Those that load take the first of `bytes` that they need.
pub trait Isa: Copy {
    type Floats: Copy;
    type Words: Copy;
    /// Whether the registers hold four vectors of sums for each of six tokens.
    const IS_WIDE: bool = false;

    /// Runs `work`, which must be `#[inline(always)]`, in a function of its own that has these instructions. Cutting a large
    /// kernel into such pieces saves the compiler minutes.
    fn piece<R>(self, work: impl FnOnce() -> R) -> R;

    fn floats(self, values: [f32; LANES]) -> Self::Floats;
    fn unload(self, lanes: Self::Floats) -> [f32; LANES];
    fn words(self, bytes: &[u8]) -> Self::Words;
    fn bf16s(self, bytes: &[u8]) -> Self::Floats;
    fn f16s(self, bytes: &[u8]) -> Self::Floats;
    fn fp8s(self, bytes: &[u8]) -> Self::Floats;
    fn i8s(self, bytes: &[u8]) -> Self::Floats;
    /// The powers of two whose exponents, as an f32 has them, are the bytes.
    fn powers(self, bytes: &[u8]) -> Self::Floats;
    /// The `mask`ed bits of each word once it is turned right by `shift`.
    fn field(self, words: Self::Words, shift: u32, mask: u32) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn integers(self, words: Self::Words) -> Self::Floats;
    /// Of codes in e2m1.
    fn fp4s(self, words: Self::Words) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats;

    /// Hints that the cache line at `address` will be read soon. It goes to L2, which has more requests in flight than L1.
    fn prefetch(self, _address: *const u8) {}

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        self.floats([value; LANES])
    }
}

#[inline(always)]
pub fn total<I: Isa>(isa: I, [a, b, c, d, e, f, g, h]: [I::Floats; STRANDS]) -> I::Floats {
    isa.add(isa.add(isa.add(a, e), isa.add(c, g)), isa.add(isa.add(b, f), isa.add(d, h)))
}

/// Within 3e-7 of `e^x` from -87 to 88, and constant beyond. It has no branch, so a loop over it becomes vectors.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number plus 127 in the lowest bits.
    const ROUNDER: f32 = 12_583_039.0;
    // The first has so few bits that its products are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(-87.0, 88.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let rest = x - (rounded - ROUNDER) * LN_2[0] - (rounded - ROUNDER) * LN_2[1];
    let series =
        [120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0 / 720.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits(rounded.to_bits() << 23)
}

/// Code to be compiled once for each instruction set. `run`, and all it calls, must be `#[inline(always)]`.
pub trait Kernel {
    fn run(self, isa: impl Isa);
}

/// Runs `kernel` with the best instruction set that the processor has.
pub fn dispatch(kernel: impl Kernel) {
    #[cfg(target_arch = "x86_64")]
    if let Some(isa) = x86::avx512() {
        return run_with(isa, kernel);
    } else if let Some(isa) = x86::avx2() {
        return run_with(isa, kernel);
    }
    run_with(Portable, kernel);
}

fn run_with(isa: impl Isa, kernel: impl Kernel) {
    isa.piece(
        #[inline(always)]
        move || kernel.run(isa),
    );
}

/// Arrays, which the compiler turns into the target's baseline vectors (SSE2, NEON).
#[derive(Clone, Copy)]
pub struct Portable;

#[inline(always)]
fn each<T>(lane: impl FnMut(usize) -> T) -> [T; LANES] {
    std::array::from_fn(lane)
}

/// Implements methods that are one expression each.
macro_rules! inlined {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            $body
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use inlined;

impl Isa for Portable {
    type Floats = [f32; LANES];
    type Words = [u32; LANES];

    #[inline(never)]
    fn piece<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    inlined! {
        fn floats(values: [f32; LANES]) -> Self::Floats = values;
        fn unload(lanes: Self::Floats) -> [f32; LANES] = lanes;
        fn words(bytes: &[u8]) -> Self::Words = read(&bytes[..4 * LANES]);
        fn bf16s(bytes: &[u8]) -> Self::Floats = read::<[u16; LANES]>(&bytes[..2 * LANES]).map(widen_bf16);
        fn f16s(bytes: &[u8]) -> Self::Floats = read::<[f16; LANES]>(&bytes[..2 * LANES]).map(f16::to_f32_const);
        fn fp8s(bytes: &[u8]) -> Self::Floats = read::<[u8; LANES]>(&bytes[..LANES]).map(widen_fp8);
        fn i8s(bytes: &[u8]) -> Self::Floats = read::<[i8; LANES]>(&bytes[..LANES]).map(f32::from);
        fn powers(bytes: &[u8]) -> Self::Floats = cast(each(|i| u32::from(bytes[i]) << 23));
        fn field(words: Self::Words, shift: u32, mask: u32) -> Self::Words = words.map(|word| word.rotate_right(shift) & mask);
        fn or(a: Self::Words, b: Self::Words) -> Self::Words = each(|i| a[i] | b[i]);
        fn integers(words: Self::Words) -> Self::Floats = words.map(|word| word as i32 as f32);
        fn fp4s(words: Self::Words) -> Self::Floats = words.map(|word| widen_fp4(word as u8));
        fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats = each(|i| a[i] + b[i]);
        fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats = each(|i| a[i] * b[i]);
        fn mul_add(a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats = each(|i| a[i] * b[i] + sum[i]);
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    /// Every operation, on every byte but FP8's and F16's NaNs.
    struct Everything<'a>(&'a mut Vec<[f32; LANES]>);

    impl Kernel for Everything<'_> {
        #[inline(always)]
        fn run(self, isa: impl Isa) {
            let bytes: Vec<u8> =
                (0..=255).chain(0..64).map(|byte| if byte & 0x7c == 0x7c { byte - 4 } else { byte }).collect();
            for bytes in bytes.windows(4 * LANES) {
                let (words, small) = (isa.words(bytes), isa.i8s(bytes));
                let joined = isa.integers(isa.or(isa.field(words, 12, 15), isa.field(words, 29, 48)));
                let loaded = [isa.bf16s(bytes), isa.f16s(bytes), isa.fp8s(bytes), isa.powers(bytes), small, joined];
                let sums = isa.mul_add(small, joined, isa.add(small, isa.mul(joined, isa.splat(0.5))));
                for lanes in loaded.into_iter().chain([sums, isa.fp4s(isa.field(words, 0, 15))]) {
                    self.0.push(isa.unload(lanes));
                }
            }
        }
    }

    #[test]
    fn the_exponential_is_close_and_keeps_a_nan() {
        let error = |x: f32| (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
        assert!((-87_000..=88_000).all(|thousandths| error(thousandths as f32 / 1000.0) < 3e-7));
        assert!(exp(f32::NAN).is_nan() && exp(f32::NEG_INFINITY) < 2e-38 && exp(f32::INFINITY) > 1e38);
    }

    #[test]
    fn every_instruction_set_gives_the_portable_results() {
        let (mut expected, mut best, mut narrow) = (Vec::new(), Vec::new(), Vec::new());
        Everything(&mut expected).run(Portable);
        dispatch(Everything(&mut best));
        assert_eq!(best, expected);
        if let Some(isa) = x86::avx2() {
            run_with(isa, Everything(&mut narrow));
            assert_eq!(narrow, expected);
        }
    }
}
