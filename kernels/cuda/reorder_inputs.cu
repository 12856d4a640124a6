// Puts a linear layer's inputs in the order of a matrix whose columns were sorted by group (GPTQ's desc_act).
// A negative entry of `order` stands for a column of padding.
#include "routes.cuh"

struct ReorderArguments {
  const bf16* from;
  int from_stride;
  const int* order;
  bf16* to;
  const Choice* choices;  // if not null, each names a row and the expert whose order it takes
};

KERNEL(128) reorder_inputs(ReorderArguments arguments) {
  const auto& [from, from_stride, order, to, choices] = arguments;
  let_next_kernel_start();
  const Choice choice = choices ? choices[blockIdx.x] : Choice{0, int(blockIdx.x)};
  const int stride = gridDim.y * 128, column = blockIdx.y * 128 + threadIdx.x;
  const int source = order[max(choice.expert, 0) * stride + column];
  wait_for_previous_kernel();
  if (choice.expert < 0) return;
  to[u64(choice.row) * stride + column] = source < 0 ? 0 : from[u64(choice.row) * from_stride + source];
}
