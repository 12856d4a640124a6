// Fits the tables of a step that drafts to the drafts that the main step has just found right.
//
// Work:   a thread per pick. The host wrote the tables as if every draft were right, so all that moves, moves back.
//         It writes what the other kernels take for constants, and so overlaps with none of them.
#include "step.cuh"

struct Cut {
  int first_pick, count;
  int drafts[7];
  int moves;  // whether the token moves, and not only the pick
  u32 seed[2];
  int position;  // whose noise the pick takes
};

struct AcceptArguments {
  int* tables;
  const Cut* cuts;
  const int* picked;
  int* pick_rows;
  Pick* picks;
  int count, tokens, groups;
};

KERNEL(64) accept(AcceptArguments arguments) {
  const auto& [tables, cuts, picked, pick_rows, picks, count, tokens, groups] = arguments;
  const int index = blockIdx.x * 64 + threadIdx.x;
  if (index >= count) return;
  const Cut& cut = cuts[index];
  int right = 0;
  while (right < cut.count && cut.drafts[right] == picked[cut.first_pick + right]) right++;
  const int wrong = cut.count - right;

  Pick& pick = picks[index];
  if (cut.moves) {
    for (int group = 0; group < groups; group++) {
      TokenRow& row = ((TokenRow*)tables)[group * tokens + pick.row];
      row.position -= wrong;
      row.page = tables[row.pages + row.position / PAGE_TOKENS];
    }
  } else {
    pick_rows[index] = pick.row -= wrong;
  }
  const u64 key = hash(cut.seed[0] | u64(cut.seed[1]) << 32, cut.position - wrong);
  pick.noise_key[0] = key, pick.noise_key[1] = key >> 32;
}
