// Chooses each token's experts and weighs them.
//
// Given:  EXPERTS; CHOSEN; SHARED, whether the logit after theirs gates one more; NORMALIZED, whether the softmax is
//         over the chosen alone; WARPS, and the ROUNDS of tokens that each takes; VISIT_TOKENS, the most in a visit,
//         if one block takes every token and lists their visits.
// Work:   a warp per token keeps the logits in registers, as integers that sort alike, and takes the largest in turn.
// Order:  among equal logits the lowest expert wins. Visits come in any order, since no result depends on its place.
#include "routes.cuh"
#include "step.cuh"

constexpr int SLOTS = CHOSEN + SHARED, LANE_EXPERTS = ceil_div(larger(EXPERTS, 1), 32);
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

constexpr int VISIT_SIZE = larger(VISIT_TOKENS, 1);

struct Tally {
  int visits, tokens_of[EXPERTS + SHARED];
  u16 visits_of[EXPERTS + SHARED][ceil_div(WARPS * ROUNDS, VISIT_SIZE)];
};

// Of the tokens that come to an expert, the first and every VISIT_SIZEth after it open a visit.
INLINE void list_visits(Tally& tally, const Choice (&choices)[ROUNDS], const RouteArguments& arguments) {
  int places[ROUNDS];
  UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
    const int expert = choices[round].expert, place = expert < 0 ? -1 : atomicAdd(&tally.tokens_of[expert], 1);
    if (place >= 0 && place % VISIT_SIZE == 0)
      tally.visits_of[expert][place / VISIT_SIZE] = atomicAdd(&tally.visits, 1);
    places[round] = place;
  }
  int read = 0;
  UNROLLED_FOR (int round = 0; round < ROUNDS; round++)
    read += __syncthreads_count(places[round] == 0 && choices[round].expert < EXPERTS);
  UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
    const int expert = choices[round].expert, token = round * WARPS + threadIdx.x / 32,
              seat = places[round] % VISIT_SIZE;
    if (expert < 0) continue;
    Visit& visit = arguments.visits[tally.visits_of[expert][places[round] / VISIT_SIZE]];
    visit.tokens[seat] = token, visit.rows[seat] = lane_index() * arguments.tokens + token;
    visit.weights[seat] = choices[round].weight;
    if (seat == 0) visit.expert = expert, visit.count = min(tally.tokens_of[expert] - places[round], VISIT_SIZE);
  }
  for (int spare = tally.visits + threadIdx.x; spare < arguments.most_visits; spare += 32 * WARPS)
    arguments.visits[spare].count = 0;
  if (threadIdx.x == 0) atomicAdd(arguments.experts_read, read);
}

KERNEL(32 * WARPS) route(RouteArguments arguments) {
  __shared__ Tally tally;
  const int first = blockIdx.x * ROUNDS * WARPS + warp_index();
  bool is_real[ROUNDS];
  UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
    const int token = first + round * WARPS;
    is_real[round] = token < arguments.tokens && ((const TokenRow*)arguments.token_rows)[token].position >= 0;
  }
  if (VISIT_TOKENS) {
    for (int expert = threadIdx.x; expert < EXPERTS + SHARED; expert += 32 * WARPS) tally.tokens_of[expert] = 0;
    if (threadIdx.x == 0) tally.visits = 0;
    __syncthreads();
  }
  let_next_kernel_start();
  wait_for_previous_kernel();

  Choice choices[ROUNDS];
  UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
    const int token = first + round * WARPS;
    Choice& choice = choices[round];
    if (is_real[round]) choice = choose(arguments.logits + u64(token) * arguments.logit_stride, arguments.scales);
    if (!is_real[round] || lane_index() >= SLOTS) choice = {-1, -1, 0.0f};
    if (!VISIT_TOKENS && token < arguments.tokens && lane_index() < SLOTS)
      arguments.choices[token * SLOTS + lane_index()] = choice;
  }
  if (VISIT_TOKENS) list_visits(tally, choices, arguments);
}
