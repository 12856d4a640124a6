// Chooses each token's experts and weighs them.
//
// Given:  EXPERTS; CHOSEN; SHARED, whether the logit after theirs gates one more; NORMALIZED, whether the softmax is
//         over the chosen alone; FEW, whether one block takes every token, and lists their visits.
// Work:   a warp per token keeps the logits in registers, as integers that sort alike, and takes the largest in turn.
// Order:  among equal logits the lowest expert wins.
#include "routes.cuh"
#include "step.cuh"

constexpr int WARPS = 16, SLOTS = CHOSEN + SHARED, LANE_EXPERTS = ceil_div(larger(EXPERTS, 1), 32);
static_assert(SLOTS <= 16);

// Flipping twice restores the bits.
INLINE int flip_negative(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// Lane `slot` gets that slot's choice.
INLINE Choice choose(const float* logits, const float* scales) {
  constexpr int TAKEN = -0x7fffffff - 1;
  const int lane = lane_index();
  const float shared_logit = SHARED ? logits[EXPERTS] : 0.0f;
  float all[LANE_EXPERTS], logit = -INFINITY;
  int keys[LANE_EXPERTS], expert = EXPERTS;
  UNROLLED_FOR (int i = 0; i < LANE_EXPERTS; i++) {
    all[i] = 32 * i + lane < EXPERTS ? logits[32 * i + lane] : -INFINITY;
    keys[i] = 32 * i + lane < EXPERTS ? max(flip_negative(__float_as_int(all[i])), TAKEN + 1) : TAKEN;
  }
  UNROLLED_FOR (int slot = 0; slot < CHOSEN; slot++) {
    int best = keys[0], mine = lane;
    UNROLLED_FOR (int i = 1; i < LANE_EXPERTS; i++)
      mine = keys[i] > best ? 32 * i + lane : mine, best = max(best, keys[i]);
    const int top = __reduce_max_sync(ALL_LANES, best),
              winner = __reduce_min_sync(ALL_LANES, best == top ? mine : EXPERTS);
    UNROLLED_FOR (int i = 0; i < LANE_EXPERTS; i++) keys[i] = 32 * i + lane == winner ? TAKEN : keys[i];
    if (lane == slot) expert = winner, logit = __int_as_float(flip_negative(top));
  }

  const float largest = __shfl_sync(ALL_LANES, logit, 0), weight = __expf(logit - largest);
  float total = NORMALIZED ? weight : 0.0f;
  UNROLLED_FOR (int i = 0; !NORMALIZED && i < LANE_EXPERTS; i++) total += __expf(all[i] - largest);
  total = warp_sum(total);
  if (lane >= CHOSEN) return {expert, 0, sigmoid(shared_logit)};
  return {expert, 0, weight / total * (scales ? scales[expert] : 1.0f)};
}

// Of the tokens that chose an expert, the first and every fourth after it lead a visit. Says whether this is the first.
INLINE bool list_visit(Visit& listed, const Choice* choices, int tokens, int mine) {
  const int expert = choices[mine].expert;
  int before = 0, count = 0;
  for (int index = 0; index < tokens * SLOTS && expert >= 0; index++) {
    if (choices[index].expert != expert) continue;
    before += index < mine;
    if (index < mine || before % VISIT_TOKENS || count == VISIT_TOKENS) continue;
    listed.tokens[count] = index / SLOTS, listed.rows[count] = index % SLOTS * tokens + index / SLOTS;
    listed.weights[count++] = choices[index].weight;
  }
  listed.expert = expert, listed.count = count;
  return count > 0 && before == 0 && expert < EXPERTS;
}

KERNEL(32 * WARPS) route(RouteArguments arguments) {
  __shared__ Choice of_block[FEW ? WARPS * SLOTS : 1];
  const int token = blockIdx.x * WARPS + warp_index(), tokens = arguments.tokens;
  const bool is_real = token < tokens && ((const TokenRow*)arguments.token_rows)[token].position >= 0;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Choice choice = {-1, -1, 0.0f};
  if (is_real) choice = choose(arguments.logits + u64(token) * arguments.logit_stride, arguments.scales);
  if (token < tokens && lane_index() < SLOTS)
    (FEW ? of_block : arguments.choices)[token * SLOTS + lane_index()] = choice;
  if (!FEW) return;
  __syncthreads();
  const int index = threadIdx.x;
  const int read =
      __syncthreads_count(index < tokens * SLOTS && list_visit(arguments.visits[index], of_block, tokens, index));
  if (index == 0) atomicAdd(arguments.experts_read, read);
}
