//! Small number formats and hashes. `cuda/common.cuh` computes the same values on the GPU.

use half::bf16;

/// The largest finite e4m3 value.
pub const FP8_MAX: f32 = 448.0;

/// The nearest bf16 value.
pub fn round_to_bf16(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

/// Widens a bf16 without the NaN handling that keeps `half`'s version from vectorizing.
#[inline(always)]
pub fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The value of an e4m3 byte. The two NaN codes read as ±480, as they do in the kernels.
#[inline(always)]
pub fn widen_fp8(code: u8) -> f32 {
    let magnitude = u32::from(code & 0x7f);
    let normal = (magnitude << 20) + (120 << 23);
    let subnormal = (magnitude as i32 as f32 / 512.0).to_bits();
    f32::from_bits(if magnitude < 8 { subnormal } else { normal } | u32::from(code & 0x80) << 24)
}

/// The nearest e4m3 byte, with ties to even, saturating.
pub fn narrow_to_fp8(value: f32) -> u8 {
    let magnitude = value.abs().min(FP8_MAX);
    let code = if magnitude < 1.0 / 64.0 {
        (magnitude * 512.0).round_ties_even() as u32
    } else {
        let bits = magnitude.to_bits() - (120 << 23);
        (bits + 0x7ffff + (bits >> 20 & 1)) >> 20
    };
    code as u8 | (value.to_bits() >> 24 & 0x80) as u8
}

/// The value of an e2m1 nibble.
#[inline(always)]
pub fn widen_fp4(code: u8) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// The nearest e2m1 nibble, with ties toward zero, saturating.
pub fn narrow_to_fp4(value: f32) -> u8 {
    let is_past = |&code: &u8| 2.0 * value.abs() > widen_fp4(code - 1) + widen_fp4(code);
    u8::from(value < 0.0) << 3 | (1..8).filter(is_past).count() as u8
}

/// The SplitMix64 output for `counter` in the sequence that `key` names.
pub fn hash(key: u64, counter: u64) -> u64 {
    let mut z = key.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// Element `index` of a seeded tensor: a bf16 value, uniform with the given standard deviation.
pub fn random_weight(seed: u64, index: u64, deviation: f32) -> f32 {
    let unit = (hash(hash(seed, 0), index) >> 32) as i32 as f32 / 2_147_483_648.0;
    round_to_bf16(unit * (deviation * 1.732_050_8))
}

/// The key of the sampling noise at one position of one request.
pub fn noise_key(seed: u64, position: usize) -> u64 {
    hash(noise_seed(seed), position as u64)
}

/// What all of a seed's keys are made from.
pub fn noise_seed(seed: u64) -> u64 {
    hash(seed, 0)
}

/// Gumbel noise: the largest of `logit + noise` is a sample of the softmax. Lies between -2.9 and 22.9.
pub fn gumbel(key: u64, token: u32) -> f32 {
    // Winners come from the small end of `uniform`, where an f32 is finest.
    let uniform = ((hash(key, token.into()) >> 32) as u32 as f32 + 0.5) / 4_294_967_296.0;
    -(-(-uniform.min(1.0 - f32::EPSILON / 2.0)).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_has_the_published_values() {
        for (code, value) in [(0x00, 0.0), (0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x40, 2.0), (0xfe, -448.0)] {
            assert_eq!(widen_fp8(code), value);
        }
    }

    #[test]
    fn fp8_rounds_to_the_nearest_code_and_ties_to_even() {
        for code in 0..0x7e_u8 {
            let (low, high) = (widen_fp8(code), widen_fp8(code + 1));
            assert_eq!(narrow_to_fp8(-low), code | 0x80);
            assert_eq!(narrow_to_fp8(0.51 * low + 0.49 * high), code);
            assert_eq!(narrow_to_fp8(0.49 * low + 0.51 * high), code + 1);
            assert_eq!(narrow_to_fp8((low + high) / 2.0), code + code % 2);
        }
        assert_eq!(narrow_to_fp8(1e9), 0x7e);
    }
}
