// What sm_90a adds: bulk copies that report to barriers in shared memory, and warpgroup products.
#pragma once
#include "cluster.cuh"

// Where another block of the cluster has its twin of something in shared memory.
INLINE u32 twin_address(int block, const void* own) {
  u32 twin;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(shared_address(own)), "r"(block));
  return twin;
}

// A barrier in shared memory. A phase ends when the expected threads have arrived and the announced bytes are in.
struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives at this barrier's twin in another block of the cluster.
  INLINE void arrive_in_block(int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin_address(block, this)) : "memory");
  }
  // Stores a value in another block's twin of `to`, and counts its bytes in at that block's twin of this barrier.
  INLINE void send(int block, float4* to, float4 v) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                     twin_address(block, to)),
                 "r"(twin_address(block, this)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
                 : "memory");
  }
  INLINE bool has_ended(int parity) {
    u32 ended;
    asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
                 "  selp.u32 %0, 1, 0, done; }"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended;
  }
  INLINE void wait(int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "  @!done bra again; }" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// A place in a ring of buffers, each with a "full" and an "empty" barrier. On the first lap, all count as empty.
template <int SIZE> struct RingCursor {
  int slot = 0, lap = 0;

  INLINE void wait_until_full(Barrier* full) const { full[slot].wait(lap); }
  INLINE void wait_until_empty(Barrier* empty) const { empty[slot].wait(lap ^ 1); }
  INLINE void advance() {
    if (++slot == SIZE) slot = 0, lap ^= 1;
  }
};

// True in one lane of the warp. After `lane == 0` instead, the compiler puts a loop over lanes around every bulk copy.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// The two halves of sync_cluster, without the trip to memory that orders accesses.
INLINE void signal_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Arrives at the barrier of sync_threads without waiting.
INLINE void signal_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders this thread's ordinary writes to shared memory before a wgmma's reads.
INLINE void publish_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The warpgroup that loads keeps KEPT registers a thread, and the OTHERS share the rest of what it was born with.
template <int KEPT = 40> INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT));
}
template <int KEPT = 40, int OTHERS = 2> INLINE void take_registers() {
  constexpr int BORN = 64 / (OTHERS + 1) * 8;
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(BORN + (BORN - KEPT) / OTHERS));
}

INLINE void copy_bulk(void* to_shared, const void* from, int bytes, Barrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to_shared)),
               "l"(from), "r"(bytes), "r"(shared_address(&full))
               : "memory");
}

INLINE void copy_bulk(void* to_shared, const void* from, int bytes, Barrier& full, u64 cache_policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to_shared)),
      "l"(from), "r"(bytes), "r"(shared_address(&full)), "l"(cache_policy)
      : "memory");
}

INLINE u64 usual_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

struct alignas(64) TensorMap {
  u64 opaque[16];
};

INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box at (column, row) to the same place in each of the cluster's BLOCKS blocks.
template <int BLOCKS> INLINE void copy_box(void* to_shared, const TensorMap& map, int column, int row, Barrier& full) {
  const u32 to = shared_address(to_shared), barrier = shared_address(&full);
  if constexpr (BLOCKS == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(u16((1 << BLOCKS) - 1))
                 : "memory");
  }
}

// The inverse of load_matrices_transposed.
INLINE void store_matrices_transposed(void* row, const u32* v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
               : "memory");
}

// ---- wgmma

// Tells wgmma where an operand lies in shared memory.
struct Operand {
  u64 bits;

  // Rows of ROW_BYTES (64 or 128), swizzled. `group_bytes` separates groups of eight rows; `atom_bytes` separates
  // the atoms along a row, and matters only to an operand that is read transposed.
  template <int ROW_BYTES> static INLINE Operand at(const void* start, int group_bytes, int atom_bytes = 16) {
    const u64 swizzle = ROW_BYTES == 128 ? 1 : 2;
    return {(shared_address(start) & 0x3ffff) >> 4 | u64(atom_bytes >> 4) << 16 | u64(group_bytes >> 4) << 32 |
            swizzle << 62};
  }
  INLINE Operand operator+(int bytes) const { return {bits & 0xffffffff00000000 | u32(bits) + (bytes >> 4)}; }
};

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// The compiler does not know that wgmma is asynchronous: this keeps its uses of `sums` on their side of a wait.
template <int COUNT> INLINE void pin(float (&sums)[COUNT]) {
  UNROLLED_FOR (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// d = a b + (keep ? d : 0) for a warpgroup, where d is 64 x N and the inner dimension is 32 bytes. `a` comes from
// shared memory or from registers. The header below supplies the numbered operands for each N.
#define WGMMA_TEXT(N, types, KEEP) \
  "{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" #N types
#define DEFINE_WGMMA(N, D, I0, I1, I2, I3, I4, I5, I6, ...)                                                           \
  INLINE void wgmma(float (&d)[N / 2], Operand a, Operand b, int keep = 1) {                                          \
    asm volatile(WGMMA_TEXT(N, "k16.f32.bf16.bf16 ", I2) D ", " I0 ", " I1 ", keep, 1, 1, 0, 0; }"                    \
                 : __VA_ARGS__                                                                                        \
                 : "l"(a.bits), "l"(b.bits), "r"(keep));                                                              \
  }                                                                                                                   \
  INLINE void wgmma_fp8(float (&d)[N / 2], Operand a, Operand b, int keep = 1) {                                      \
    asm volatile(WGMMA_TEXT(N, "k32.f32.e4m3.e4m3 ", I2) D ", " I0 ", " I1 ", keep, 1, 1; }"                          \
                 : __VA_ARGS__                                                                                        \
                 : "l"(a.bits), "l"(b.bits), "r"(keep));                                                              \
  }                                                                                                                   \
  template <int TRANSPOSE_B = 0> INLINE void wgmma(float (&d)[N / 2], const u32* a, Operand b, int keep = 1) {        \
    asm volatile(WGMMA_TEXT(N, "k16.f32.bf16.bf16 ", I5) D ", {" I0 "," I1 "," I2 "," I3 "}, " I4 ", keep, 1, 1, " I6 \
                                                           "; }"                                                      \
                 : __VA_ARGS__                                                                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "r"(keep), "n"(TRANSPOSE_B));             \
  }
#include "wgmma_shapes.cuh"
