//! Eight f32 lanes, with the instruction set chosen at run time.

use crate::numerics::widen_bf16;

pub const LANES: usize = 8;

/// The operations of one instruction set. A value of the type proves that the processor has it.
pub trait Isa: Copy {
    type Lanes: Copy;
    fn load(self, values: &[f32; LANES]) -> Self::Lanes;
    fn load_bf16(self, values: &[u16; LANES]) -> Self::Lanes;
    fn mul_add(self, a: Self::Lanes, b: Self::Lanes, sum: Self::Lanes) -> Self::Lanes;
    fn unload(self, lanes: Self::Lanes) -> [f32; LANES];
    /// Hints that the cache line at `address` will be read soon.
    fn prefetch<T>(self, _address: *const T) {}
}

/// Code to be compiled once for each instruction set. `run`, and all it calls, must be `#[inline(always)]`.
pub trait Kernel {
    fn run(self, isa: impl Isa);
}

/// Runs `kernel` with the best instruction set that the processor has.
pub fn dispatch(kernel: impl Kernel) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        // SAFETY: both features were just detected.
        return unsafe { avx2::run(kernel) };
    }
    kernel.run(Portable);
}

/// A weight that loads into lanes.
pub trait Weight: Copy {
    fn load<I: Isa>(isa: I, values: &[Self; LANES]) -> I::Lanes;
}

impl Weight for f32 {
    #[inline(always)]
    fn load<I: Isa>(isa: I, values: &[f32; LANES]) -> I::Lanes {
        isa.load(values)
    }
}

impl Weight for u16 {
    #[inline(always)]
    fn load<I: Isa>(isa: I, values: &[u16; LANES]) -> I::Lanes {
        isa.load_bf16(values)
    }
}

/// Every dot product of `R` rows with `T` tokens, all of one length, a multiple of [`LANES`].
///
/// Each is summed in the same order whatever `R` and `T`, which makes results independent of the batch.
#[inline(always)]
pub fn dots<I: Isa, W: Weight, const R: usize, const T: usize>(
    isa: I,
    rows: [&[W]; R],
    tokens: [&[f32]; T],
) -> [[f32; T]; R] {
    let steps = tokens[0].len() / LANES;
    let mut row_lanes: [&[[W; LANES]]; R] = [&[]; R];
    let mut token_lanes: [&[[f32; LANES]]; T] = [&[]; T];
    for r in 0..R {
        row_lanes[r] = &rows[r].as_chunks().0[..steps];
    }
    for t in 0..T {
        token_lanes[t] = &tokens[t].as_chunks().0[..steps];
    }
    let mut sums = [[isa.load(&[0.0; LANES]); T]; R];
    for step in 0..steps {
        if T == 1 {
            // One token is bound by memory, and R short streams defeat the hardware's prefetcher: walk the rows
            // of the call after next, which lie in one piece.
            isa.prefetch(rows[0].as_ptr().wrapping_add(R * LANES * (2 * steps + step)));
        }
        for r in 0..R {
            let weights = W::load(isa, &row_lanes[r][step]);
            for t in 0..T {
                sums[r][t] = isa.mul_add(weights, isa.load(&token_lanes[t][step]), sums[r][t]);
            }
        }
    }
    let mut out = [[0.0; T]; R];
    for r in 0..R {
        for t in 0..T {
            let [a, b, c, d, e, f, g, h] = isa.unload(sums[r][t]);
            out[r][t] = ((a + e) + (c + g)) + ((b + f) + (d + h));
        }
    }
    out
}

/// Arrays, which the compiler turns into the target's baseline vectors (SSE2, NEON).
#[derive(Clone, Copy)]
struct Portable;

impl Isa for Portable {
    type Lanes = [f32; LANES];

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Lanes {
        *values
    }

    #[inline(always)]
    fn load_bf16(self, values: &[u16; LANES]) -> Self::Lanes {
        values.map(widen_bf16)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Lanes, b: Self::Lanes, sum: Self::Lanes) -> Self::Lanes {
        std::array::from_fn(|lane| a[lane] * b[lane] + sum[lane])
    }

    #[inline(always)]
    fn unload(self, lanes: Self::Lanes) -> [f32; LANES] {
        lanes
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Isa, Kernel, LANES};

    #[derive(Clone, Copy)]
    struct Avx2;

    #[target_feature(enable = "avx2,fma")]
    pub fn run(kernel: impl Kernel) {
        kernel.run(Avx2);
    }

    impl Isa for Avx2 {
        type Lanes = __m256;

        #[inline(always)]
        fn load(self, values: &[f32; LANES]) -> __m256 {
            bytemuck::cast(*values)
        }

        #[inline(always)]
        fn load_bf16(self, values: &[u16; LANES]) -> __m256 {
            // SAFETY: an `Avx2` is made only by `run`, which has the features.
            unsafe { _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bytemuck::cast(*values)), 16)) }
        }

        #[inline(always)]
        fn mul_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
            // SAFETY: an `Avx2` is made only by `run`, which has the features.
            unsafe { _mm256_fmadd_ps(a, b, sum) }
        }

        #[inline(always)]
        fn unload(self, lanes: __m256) -> [f32; LANES] {
            bytemuck::cast(lanes)
        }

        #[inline(always)]
        fn prefetch<T>(self, address: *const T) {
            // SAFETY: a prefetch reads nothing and never faults.
            unsafe { _mm_prefetch(address.cast(), _MM_HINT_T0) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_lanes_give_the_dot_product() {
        let weights: Vec<u16> = (0..16).map(|i| half::bf16::from_f32(i as f32).to_bits()).collect();
        assert_eq!(dots(Portable, [&weights[..]], [&[1.0; 16][..], &[-2.0; 16][..]]), [[120.0, -240.0]]);
    }
}
