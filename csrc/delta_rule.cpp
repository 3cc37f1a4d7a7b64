// The gated delta rule, as tasks: first each row's inputs, then each head of each sequence.
#include <memory>

#include "ops.h"

namespace inlaid {

void add_delta_rule(Program& program, const Kernels& kernels, int rows, int slots,
                    const DeltaRule& op) {
  const auto starts = std::make_shared<std::vector<int>>();  // Of each sequence, and then `rows`.
  const auto count_rows = [=] {
    starts->clear();
    for (int row = 0; row < rows; ++row) {
      const int64_t source = op.slots[row][0], target = op.slots[row][1];
      require(source >= kFresh && source < slots && target < slots, "there is no such slot");
      require(row || source != kContinued, "the first row must begin a sequence");
      if (source != kContinued) starts->push_back(row);
    }
    starts->push_back(rows);
    return rows;
  };
  program.add({count_rows, 0, [=, &kernels](int row, float*) { kernels.mix_inputs(op, row); }});

  const int each = op.value_heads + 1;
  program.add({[=] { return int(starts->size() - 1) * each; }, size_t(op.key_size) * kMaxStripWidth,
               [=, &kernels](int task, float* strip) {
                 const int first = (*starts)[task / each], end = (*starts)[task / each + 1];
                 if (task % each == op.value_heads) return kernels.save_inputs(op, first, end);
                 kernels.recur(op, first, end, task % each, strip);
               }});
}

}  // namespace inlaid
