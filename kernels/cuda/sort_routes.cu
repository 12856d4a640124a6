// Gives each of a step's choices a row among those of its expert, and lists the tiles of those rows.
//
// Given:  EXPERTS, CHOSEN and SHARED, as for route; TOKENS, the width of a tile.
// Work:   one block counts, adds up and deals out, in shared memory.
// Order:  an expert's rows come in any order, since a row's result does not depend on its place.
#include "routes.cuh"

constexpr int THREADS = 1024, ALL_EXPERTS = EXPERTS + SHARED;
static_assert(ALL_EXPERTS <= THREADS);

// The sum of `value` over the threads before this one, and over all.
INLINE int2 sum_before(int value) {
  __shared__ int of_warp[32];
  int through = value;
  UNROLLED_FOR (int reach = 1; reach < 32; reach *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, through, reach);
    if (lane_index() >= reach) through += earlier;
  }
  __syncthreads();  // the last call has read of_warp
  if (lane_index() == 31) of_warp[threadIdx.x / 32] = through;
  __syncthreads();
  const int of_lane = of_warp[lane_index()];
  const int of_warps = __reduce_add_sync(ALL_LANES, lane_index() < threadIdx.x / 32 ? of_lane : 0);
  return {of_warps + through - value, __reduce_add_sync(ALL_LANES, of_lane)};
}

KERNEL(THREADS) sort_routes(RouteArguments arguments) {
  __shared__ int counters[THREADS];
  const int expert = threadIdx.x, count = arguments.tokens * (CHOSEN + SHARED);
  Choice* choices = arguments.choices;
  counters[expert] = 0;
  let_next_kernel_start();
  wait_for_previous_kernel();
  __syncthreads();
  const auto each_choice = [&](auto visit) {
    for (int first = threadIdx.x; first < count; first += 4 * THREADS) {
      int experts[4];
      UNROLLED_FOR (int i = 0; i < 4; i++)
        experts[i] = first + i * THREADS < count ? choices[first + i * THREADS].expert : -1;
      UNROLLED_FOR (int i = 0; i < 4; i++) {
        if (experts[i] >= 0) visit(choices[first + i * THREADS], atomicAdd(&counters[experts[i]], 1));
      }
    }
  };
  each_choice([](Choice&, int) {});
  __syncthreads();

  const int rows = counters[expert], first_row = sum_before(rows).x;
  const int2 tiles = sum_before(ceil_div(rows, TOKENS));
  for (int done = 0; done < rows; done += TOKENS)
    arguments.tiles[tiles.x + done / TOKENS] = {expert, first_row + done, first_row + min(rows, done + TOKENS),
                                                tiles.y};
  if (expert == 0 && tiles.y == 0) arguments.tiles[0] = {};
  counters[expert] = first_row;
  const int read = __syncthreads_count(rows > 0 && expert < EXPERTS);
  if (expert == 0) atomicAdd(arguments.experts_read, read);
  each_choice([](Choice& choice, int row) { choice.row = row; });
}
