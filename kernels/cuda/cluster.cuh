// Blocks that run together and reach each other's shared memory. Before sm_90, every block is a cluster of one.
#pragma once
#include "common.cuh"

#if CAPABILITY >= 90

INLINE int cluster_blocks() { return __clusterSizeInBlocks(); }
INLINE int cluster_rank() { return __clusterRelativeBlockRank(); }

// It also orders the threads' accesses to memory.
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The twin, in another block, of something in shared memory. That block must have started, and must not end meanwhile.
template <class T> INLINE T* in_block(int rank, T* own) { return (T*)__cluster_map_shared_rank(own, rank); }

#else

INLINE int cluster_blocks() { return 1; }
INLINE int cluster_rank() { return 0; }
INLINE void sync_cluster() { __syncthreads(); }
template <class T> INLINE T* in_block(int, T* own) { return own; }

#endif

// block_reduce, over all the cluster's threads.
template <class T, class Reduce> INLINE T cluster_reduce(T value, T nothing, Reduce across_warp) {
  __shared__ T of_block;
  value = block_reduce(value, nothing, across_warp);
  if (cluster_blocks() == 1) return value;
  if (threadIdx.x == 0) of_block = value;
  sync_cluster();
  value = lane_index() < cluster_blocks() ? *in_block(lane_index(), &of_block) : nothing;
  sync_cluster();  // the next call overwrites of_block
  return across_warp(value);
}

INLINE float cluster_sum(float value) {
  return cluster_reduce(value, 0.0f, [](float v) { return warp_sum(v); });
}
