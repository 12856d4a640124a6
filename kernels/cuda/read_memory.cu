// Reads memory and does nothing else: the ceiling that bandwidth figures are measured against.
#include "common.cuh"

constexpr int THREADS = 512, LOADS = 8;

struct ReadArguments {
  uint4* memory;
};

KERNEL(THREADS) read_memory(ReadArguments arguments) {
  uint4 values[LOADS];
  UNROLLED_FOR (int i = 0; i < LOADS; i++)
    values[i] = load_once(arguments.memory + (u64(blockIdx.x) * LOADS + i) * THREADS + threadIdx.x);
  u32 all = 0;
  UNROLLED_FOR (int i = 0; i < LOADS; i++) all ^= values[i].x ^ values[i].y ^ values[i].z ^ values[i].w;
  if (all == 0x9e3779b9) arguments.memory->x = all;  // keeps the loads alive
}
