//! [`Isa`] in AVX-512 and in AVX2.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each type is made only where its features are detected")]

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned as read};

use super::{Isa, LANES, inlined};

const E2M1: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

pub fn avx2() -> Option<impl Isa> {
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
        .then_some(Avx2)
}

pub fn avx512() -> Option<impl Isa> {
    (avx2().is_some() && is_x86_feature_detected!("avx512f")).then_some(Avx512)
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avx512f")]
fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Moves e4m3's bits to their places in an f16, which leaves the values 256 times too small. An f32 has such places too,
/// but there the smallest values would be subnormal, which is slow.
#[inline(always)]
fn fp8_as_f16(bytes: &[u8]) -> [u8; 2 * LANES] {
    cast(unsafe {
        _mm256_and_si256(_mm256_slli_epi16(_mm256_cvtepi8_epi16(read(&bytes[..16])), 7), _mm256_set1_epi16(!0x4000))
    })
}

#[derive(Clone, Copy)]
struct Avx512;

impl Isa for Avx512 {
    type Floats = __m512;
    type Words = __m512i;
    const IS_WIDE: bool = true;

    #[inline(always)]
    fn piece<R>(self, work: impl FnOnce() -> R) -> R {
        unsafe { with_avx512(work) }
    }

    inlined! {
        fn floats(values: [f32; LANES]) -> __m512 = cast(values);
        fn unload(lanes: __m512) -> [f32; LANES] = cast(lanes);
        fn splat(value: f32) -> __m512 = unsafe { _mm512_set1_ps(value) };
        fn words(bytes: &[u8]) -> __m512i = read(&bytes[..64]);
        fn bf16s(bytes: &[u8]) -> __m512 =
            cast(unsafe { _mm512_slli_epi32(_mm512_cvtepu16_epi32(read(&bytes[..32])), 16) });
        fn f16s(bytes: &[u8]) -> __m512 = unsafe { _mm512_cvtph_ps(read(&bytes[..32])) };
        fn fp8s(bytes: &[u8]) -> __m512 = Self.mul(Self.f16s(&fp8_as_f16(bytes)), Self.splat(256.0));
        fn i8s(bytes: &[u8]) -> __m512 = Self.integers(unsafe { _mm512_cvtepi8_epi32(read(&bytes[..16])) });
        fn powers(bytes: &[u8]) -> __m512 =
            cast(unsafe { _mm512_slli_epi32(_mm512_cvtepu8_epi32(read(&bytes[..16])), 23) });
        fn field(words: __m512i, shift: u32, mask: u32) -> __m512i = unsafe {
            _mm512_and_si512(_mm512_rorv_epi32(words, _mm512_set1_epi32(shift as i32)), _mm512_set1_epi32(mask as i32))
        };
        fn or(a: __m512i, b: __m512i) -> __m512i = unsafe { _mm512_or_si512(a, b) };
        fn integers(words: __m512i) -> __m512 = unsafe { _mm512_cvtepi32_ps(words) };
        fn fp4s(words: __m512i) -> __m512 = unsafe { _mm512_permutexvar_ps(words, cast(E2M1)) };
        fn add(a: __m512, b: __m512) -> __m512 = unsafe { _mm512_add_ps(a, b) };
        fn mul(a: __m512, b: __m512) -> __m512 = unsafe { _mm512_mul_ps(a, b) };
        fn mul_add(a: __m512, b: __m512, sum: __m512) -> __m512 = unsafe { _mm512_fmadd_ps(a, b, sum) };
        fn prefetch(address: *const u8) -> () = Avx2.prefetch(address);
    }
}

#[derive(Clone, Copy)]
struct Avx2;

/// An expression for each half of the lanes.
macro_rules! halves {
    ($half:ident => $value:expr) => {
        unsafe {
            [
                {
                    let $half = 0;
                    $value
                },
                {
                    let $half = 1;
                    $value
                },
            ]
        }
    };
}

#[inline(always)]
fn eight(bytes: &[u8], half: usize) -> __m128i {
    cast([read::<u64>(&bytes[8 * half..][..8]), 0])
}

impl Isa for Avx2 {
    type Floats = [__m256; 2];
    type Words = [__m256i; 2];

    #[inline(always)]
    fn piece<R>(self, work: impl FnOnce() -> R) -> R {
        unsafe { with_avx2(work) }
    }

    inlined! {
        fn floats(values: [f32; LANES]) -> Self::Floats = cast(values);
        fn unload(lanes: Self::Floats) -> [f32; LANES] = cast(lanes);
        fn splat(value: f32) -> Self::Floats = [unsafe { _mm256_set1_ps(value) }; 2];
        fn words(bytes: &[u8]) -> Self::Words = read(&bytes[..64]);
        fn bf16s(bytes: &[u8]) -> Self::Floats =
            cast(halves!(h => _mm256_slli_epi32(_mm256_cvtepu16_epi32(read(&bytes[16 * h..][..16])), 16)));
        fn f16s(bytes: &[u8]) -> Self::Floats = halves!(h => _mm256_cvtph_ps(read(&bytes[16 * h..][..16])));
        fn fp8s(bytes: &[u8]) -> Self::Floats = Self.mul(Self.f16s(&fp8_as_f16(bytes)), Self.splat(256.0));
        fn i8s(bytes: &[u8]) -> Self::Floats = Self.integers(halves!(h => _mm256_cvtepi8_epi32(eight(bytes, h))));
        fn powers(bytes: &[u8]) -> Self::Floats =
            cast(halves!(h => _mm256_slli_epi32(_mm256_cvtepu8_epi32(eight(bytes, h)), 23)));
        fn field(words: Self::Words, shift: u32, mask: u32) -> Self::Words = halves!(h => {
            let right = _mm256_srlv_epi32(words[h], _mm256_set1_epi32(shift as i32));
            let left = _mm256_sllv_epi32(words[h], _mm256_set1_epi32(32 - shift as i32));
            _mm256_and_si256(_mm256_or_si256(left, right), _mm256_set1_epi32(mask as i32))
        });
        fn or(a: Self::Words, b: Self::Words) -> Self::Words = halves!(h => _mm256_or_si256(a[h], b[h]));
        fn integers(words: Self::Words) -> Self::Floats = halves!(h => _mm256_cvtepi32_ps(words[h]));
        fn fp4s(words: Self::Words) -> Self::Floats = halves!(h => {
            // A code that is moved up to the sign brings its other bits along, so the table has them flipped.
            let codes = _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 28);
            let flipped = _mm256_xor_si256(cast(Self.floats(E2M1)[0]), codes);
            cast(_mm256_xor_si256(_mm256_permutevar8x32_epi32(flipped, words[h]), _mm256_slli_epi32(words[h], 28)))
        });
        fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats = halves!(h => _mm256_add_ps(a[h], b[h]));
        fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats = halves!(h => _mm256_mul_ps(a[h], b[h]));
        fn mul_add(a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats =
            halves!(h => _mm256_fmadd_ps(a[h], b[h], sum[h]));
        fn prefetch(address: *const u8) -> () = unsafe { _mm_prefetch(address.cast(), _MM_HINT_T1) };
    }
}
