// Norms and rotates queries and keys, leaves the queries in place, and stores keys and values in their pages.
//
// Given:  the cache's shape.
// Work:   HEAD_LANES threads per head of each token. Pure decode steps do this inside attention_split_kv instead.
#include "kv.cuh"

constexpr int THREADS = 128, HEADS = QUERY_HEADS + (PROJECTED == QueriesOnly ? 0 : 2 * KV_HEADS);

KERNEL(THREADS) rope_store(Layer layer) {
  let_next_kernel_start();
  const int row = blockIdx.x, head = (blockIdx.y * THREADS + threadIdx.x) / HEAD_LANES;
  const TokenRow token = layer.rows[row];
  HeadSlice slice(layer, token.position);
  wait_for_previous_kernel();
  if (token.position < 0) return;
  slice.load_and_rotate(layer, row, min(head, HEADS - 1));
  if (head >= HEADS) return;
  if (slice.is_query()) slice.store_query(layer.head(row, head), HEAD_SIZE);
  else slice.store_in_cache(layer, token);
}
