#include "rescoring.h"

#include <cmath>

#include "ranking.h"

namespace inlaid {
namespace {

// A token adds to the divergence in proportion to its chance, and each costs the same to rescore.
// So all from one chance up are taken, within these bounds on their number.
constexpr double kLeastChance = 1e-4;
constexpr int kFewest = 24, kMost = 1024;

std::span<Candidate> likely(const Kernels& kernels, const float* scores, int count,
                            float* scratch) {
  const Extremes extremes = kernels.scores->extremes(scores, count);
  const float top = extremes.best.score;
  if (!extremes.is_valid || top == kRuledOut) return {};
  const double total = kernels.scores->total_weight(scores, count, {top, 1, kRuledOut});
  Candidate* found = reinterpret_cast<Candidate*>(scratch);
  const float floor = top + float(std::log(kLeastChance * total));
  const int listed = kernels.scores->list_from(scores, count, floor, found);
  const int wanted = std::clamp(listed, kFewest, kMost);
  if (wanted != listed) return likeliest(kernels, scores, count, wanted, scratch);
  return {found, size_t(listed)};
}

}  // namespace

void add_rescoring(Program& program, const Kernels& kernels, int rows, const Rescoring& op) {
  const auto rescore = [=, &kernels](int row, float* scratch) {
    const std::span<Candidate> tokens = likely(kernels, op.logits[row], op.vocabulary, scratch);
    kernels.scores->dot_rows(op.table, op.states[row], op.width, tokens.data(), int(tokens.size()));
    for (const auto [product, token] : tokens) {
      op.logits[row][token] = op.scale * product + (op.addend.data ? op.addend[row][token] : 0);
    }
  };
  program.add({[=] { return rows; }, candidate_floats(op.vocabulary), rescore});
}

}  // namespace inlaid
