// Types, number formats and one small function per PTX instruction. No toolkit header is needed.
//
// Every kernel is compiled with its shapes as macros in capitals, listed under "Given" at the top of its file.
// CAPABILITY says whose instructions it may use, which under --as-card are not all that the card has.
// It takes one struct of arguments, whose twin in src/cuda/arguments.rs is checked against it at each compilation.
// In tensor-core fragments, lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1 of every eight.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using bf16 = u16;
using bf16x2 = u32;

#define INLINE __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define INFINITY __int_as_float(0x7f800000)

constexpr u32 ALL_LANES = 0xffffffff;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

// Through a shuffle, so that the compiler knows it is the same in every lane.
INLINE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
INLINE int lane_index() { return threadIdx.x % 32; }

// Keeps a value in its register, where the compiler would work it out again in every turn of a loop.
INLINE int kept(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Hardware barrier `id` (0 is __syncthreads) among `threads` threads.
INLINE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// ---- Dependent launch. A kernel may start while the one before it runs. Until it has waited, it may read only
// what no kernel of this step writes (weights, the step's tables, earlier steps' KV), and may write nothing.

INLINE void wait_for_previous_kernel() {
#if CAPABILITY >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_kernel_start() {
#if CAPABILITY >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Numbers

INLINE float low(bf16x2 pair) { return __uint_as_float(pair << 16); }
INLINE float high(bf16x2 pair) { return __uint_as_float(pair & 0xffff0000); }

INLINE bf16x2 to_bf16x2(float first, float second) {
  bf16x2 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

INLINE bf16 to_bf16(float value) { return to_bf16x2(value, 0.0f); }
INLINE uint2 to_bf16x4(float4 v) { return {to_bf16x2(v.x, v.y), to_bf16x2(v.z, v.w)}; }
INLINE float4 widen(uint2 v) { return {low(v.x), high(v.x), low(v.y), high(v.y)}; }

INLINE uint4 to_bf16x8(const float* v) {
  return {to_bf16x2(v[0], v[1]), to_bf16x2(v[2], v[3]), to_bf16x2(v[4], v[5]), to_bf16x2(v[6], v[7])};
}

INLINE u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

INLINE void widen(uint4 from, float* to) {
  UNROLLED_FOR (int i = 0; i < 4; i++) to[2 * i] = low(word(from, i)), to[2 * i + 1] = high(word(from, i));
}

INLINE bf16x2 fma_bf16x2(bf16x2 a, bf16x2 b, bf16x2 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

INLINE bf16x2 mul_bf16x2(bf16x2 a, bf16x2 b) { return fma_bf16x2(a, b, 0x80008000); }

// (bits & mask) ^ flip in one instruction; left alone, the compiler spends one on each constant.
INLINE u32 mask_and_flip(u32 bits, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

// The bits of `set` where `mask` has ones, and of `clear` elsewhere.
INLINE u32 select_bits(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

INLINE float widen_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Bytes `i` and `i + 2` of `bytes` as e4m3. Their bits move into a bf16's sign and the low end of its exponent,
// which leaves the value 2^120 too small, subnormals included.
INLINE bf16x2 shrunken_fp8_pair(u32 bytes, int i) {
  const u32 on_top = i == 0 ? bytes << 8 : bytes;
  const u32 magnitude = (i == 0 ? bytes << 4 : bytes >> 4) & 0x07f007f0;
  return mask_and_flip(on_top, 0x80008000, magnitude);
}

constexpr bf16x2 TWO_TO_120 = 0x7b807b80;
INLINE bf16x2 widen_fp8_pair(u32 bytes, int i) { return mul_bf16x2(shrunken_fp8_pair(bytes, i), TWO_TO_120); }

// The nearest e4m3 byte, saturating.
INLINE u32 to_fp8(float value) {
#if CAPABILITY >= 89
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(value));
  return pair;
#else
  const float magnitude = fminf(fabsf(value), 448.0f);
  const u32 bits = __float_as_uint(magnitude) - (120 << 23);
  const u32 code = magnitude < 1.0f / 64 ? __float2int_rn(magnitude * 512) : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return code | (__float_as_uint(value) >> 24 & 0x80);
#endif
}

// The scale that brings values of up to this size into e4m3's range. It is never zero.
INLINE float fp8_scale(float largest) { return fmaxf(largest, 1e-20f) / 448; }

// The word from which widen_fp8_pair gives (a, b) and then (c, d).
INLINE u32 to_fp8_pairs(float a, float b, float c, float d) {
  return to_fp8(a) | to_fp8(c) << 8 | to_fp8(b) << 16 | to_fp8(d) << 24;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// Any greater value stands for a SiLU that is clamped at so many thousandths.
enum Activation { Silu, GeluTanh };

// activation(gate) * up. Every activation is x times a sigmoid.
template <int KIND> INLINE float gated(float gate, float up) {
  constexpr float LIMIT = KIND / 1000.0f;
  if (KIND > GeluTanh) gate = gate > LIMIT ? LIMIT : gate, up = (fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up) + 1;
  const float slope = KIND == Silu ? 1.0f : KIND == GeluTanh ? fmaf(gate * gate, 0.071354816f, 1.5957691f) : 1.702f;
  return __fdividef(gate, 1.0f + __expf(-(gate * slope))) * up;
}
template <int KIND> INLINE float4 gated(float4 gate, float4 up) {
  return {gated<KIND>(gate.x, up.x), gated<KIND>(gate.y, up.y), gated<KIND>(gate.z, up.z), gated<KIND>(gate.w, up.w)};
}

INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

// SplitMix64, as in numerics.rs.
INLINE u64 hash(u64 key, u64 counter) {
  u64 z = key + (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// ---- Reductions, in a fixed order. Lanes whose indices differ only in the bits from FIRST up to END combine.

template <int FIRST = 1, int END = 32> INLINE float warp_sum(float value) {
  UNROLLED_FOR (int bit = FIRST; bit < END; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

template <int FIRST = 1, int END = 32> INLINE float warp_max(float value) {
  UNROLLED_FOR (int bit = FIRST; bit < END; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

// Combines one value from every thread by `across_warp`, and gives the result to all.
template <class T, class Reduce> INLINE T block_reduce(T value, T nothing, Reduce across_warp) {
  __shared__ T of_warp[32];
  value = across_warp(value);
  if (lane_index() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = lane_index() < blockDim.x / 32 ? of_warp[lane_index()] : nothing;
  __syncthreads();  // the next call overwrites of_warp
  return across_warp(value);
}

INLINE float block_sum(float value) {
  return block_reduce(value, 0.0f, [](float v) { return warp_sum(v); });
}
INLINE float block_max(float value) {
  return block_reduce(value, -INFINITY, [](float v) { return warp_max(v); });
}

// ---- Memory

template <class T> INLINE T* at_byte(T* start, int bytes) { return (T*)((u8*)start + bytes); }

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A cache policy for data that is read once, so that it does not push activations and code out of L2.
INLINE u64 read_once_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Not ld.global.nc: ptxas moves those across the wait for the previous kernel, in either direction.
INLINE uint4 load_once(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from), "l"(read_once_policy())
               : "memory");
  return v;
}

INLINE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory"); }

// One thread asks for a whole range that will be read once, where the card has such an instruction.
INLINE void prefetch_range_to_l2(const void* start, int bytes) {
#if CAPABILITY >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start), "r"(bytes),
               "l"(read_once_policy())
               : "memory");
#endif
}

// Takes no cache policy: with one, ptxas 13.0 can emit an illegal instruction.
INLINE void copy_16_async(void* to_shared, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to_shared)), "l"(from) : "memory");
}

// The same without a branch.
INLINE void copy_16_async_if(bool wanted, void* to_shared, const void* from) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          shared_address(to_shared)),
      "l"(from), "r"(int(wanted))
      : "memory");
}

INLINE void end_async_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_RUNNING> INLINE void wait_for_async_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}

INLINE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Weights and KV are stored in atoms of 8 rows by four 16-byte chunks. A row's chunks are swizzled so that one
// chunk of all eight rows covers every bank: the "64-byte swizzle" that wgmma reads, and ldmatrix likes.
constexpr int ATOM_BYTES = 512;
INLINE int atom_offset(int row, int chunk) { return row * 64 + (chunk ^ row >> 1) * 16; }

// ---- Tensor cores

// c += a b, where a is 16 x 16 and b is 16 x 8.
INLINE void mma(float* c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// The same in e4m3, where a is 16 x 32 and b is 32 x 8.
INLINE void mma_fp8(float* c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if CAPABILITY >= 89
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
}

// The same for unsigned bytes in `a` and signed ones in `b`, exactly.
INLINE void mma_bytes(int* c, uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// `mma` over 32 columns, of which a lane holds any eight, so long as they are the same in all three.
INLINE void mma_runs(float* c, uint4 top_row, uint4 bottom_row, uint4 b) {
  mma(c, top_row.x, bottom_row.x, top_row.y, bottom_row.y, b.x, b.y);
  mma(c, top_row.z, bottom_row.z, top_row.w, bottom_row.w, b.z, b.w);
}

// Sums leave the tensor cores in just the arrangement in which an `a` enters them.
template <int COUNT> INLINE void to_fragments(const float (&sums)[COUNT], u32 (&fragments)[COUNT / 2]) {
  UNROLLED_FOR (int i = 0; i < COUNT / 2; i++) fragments[i] = to_bf16x2(sums[2 * i], sums[2 * i + 1]);
}

// Four 8 x 8 matrices of 16-bit values; lane i gives the address of row i % 8 of matrix i / 8.
INLINE uint4 load_matrices(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(row))
               : "memory");
  return v;
}

INLINE uint4 load_matrices_transposed(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(row))
               : "memory");
  return v;
}

INLINE bf16x2 transpose(bf16x2 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}
