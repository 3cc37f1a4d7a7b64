#include "experts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>

#include "ops.h"

namespace inlaid {
namespace {

struct Choice {
  int expert, place;  // `place` is the pair's row among those sorted by expert.
  float weight;
};

// Up to kBlockRows neighbouring pairs of one expert, which are multiplied together.
struct Run {
  int expert, first, count;
};

// The routing that the op's loops pass on. Its vectors are sized beforehand: a task may not throw.
struct Dispatch {
  Mixture op;
  int per_row;
  std::vector<Choice> choices;  // [rows][per_row]
  std::vector<int> row_at;      // [pairs], by place.
  std::vector<int> next_place;  // [experts]
  std::vector<Run> runs;

  void route(int row, float* scores) {
    const Routing& rule = op.routing;
    const int experts = int(op.up.size()), routed = experts - rule.shared;
    const float* logits = op.logits[row];
    const float top = *std::max_element(logits, logits + experts);
    for (int e = 0; e < experts; ++e) {
      scores[e] = rule.sigmoid ? 1 / (1 + std::exp(-logits[e])) : std::exp(logits[e] - top);
    }
    const float whole = rule.sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.0f);
    float* ranks = scores + experts;
    for (int e = 0; e < routed; ++e) ranks[e] = scores[e] / whole + (rule.bias ? rule.bias[e] : 0);

    Choice* own = &choices[size_t(row) * per_row];
    float total = 0;
    for (int i = 0; i < per_row; ++i) {
      int expert = routed + i - rule.chosen;
      if (i < rule.chosen) {
        expert = int(std::max_element(ranks, ranks + routed) - ranks);
        ranks[expert] = -INFINITY;
      }
      own[i] = {expert, 0, scores[expert] / whole};
      total += own[i].weight;
    }
    for (int i = 0; i < per_row; ++i) own[i].weight *= rule.scale / std::max(total, 1e-12f);
  }

  void sort() {
    std::ranges::fill(next_place, 0);
    for (const Choice& choice : choices) ++next_place[choice.expert];
    runs.clear();
    for (int expert = 0, place = 0; expert < int(next_place.size()); ++expert) {
      int left = std::exchange(next_place[expert], place);
      for (int parts = ceil_div(left, kBlockRows); parts > 0; --parts) {
        runs.push_back({expert, place, left / parts});
        place += runs.back().count;
        left -= runs.back().count;
      }
    }
    for (size_t pair = 0; pair < choices.size(); ++pair) {
      choices[pair].place = next_place[choices[pair].expert]++;
      row_at[choices[pair].place] = int(pair / per_row);
    }
  }

  // Sums a row's weighted products in the order of its choices, which no other row affects.
  void combine(int row) const {
    const int width = op.down[0].outputs;
    float* __restrict out = op.out[row];
    for (int c = 0; c < width; ++c) out[c] = op.residual.data ? op.residual[row][c] : 0;
    for (int i = 0; i < per_row; ++i) {
      const auto [expert, place, weight] = choices[size_t(row) * per_row + i];
      const float* product = op.products[place];
      for (int c = 0; c < width; ++c) out[c] += weight * product[c];
    }
  }

  // A row's inputs, quantized once for all its experts. The row's last float holds their scale.
  Operand prepared(int row) const {
    float* at = op.prepared[row];
    return {{reinterpret_cast<Word*>(at), 0}, at + op.up[0].inputs + kRotationBlock - 1};
  }
};

}  // namespace

void add_experts(Program& program, const Kernels& kernels, int rows, Mixture mixture) {
  const auto work = std::make_shared<Dispatch>(Dispatch{std::move(mixture), 0, {}, {}, {}, {}});
  const Matrix up = work->op.up[0], down = work->op.down[0];
  const int experts = int(work->op.up.size());
  work->per_row = work->op.routing.chosen + work->op.routing.shared;
  const int pairs = rows * work->per_row;
  const int most_runs = std::min(pairs, experts + pairs / kBlockRows);
  work->choices.resize(pairs);
  work->row_at.resize(pairs);
  work->next_place.resize(experts);
  work->runs.reserve(most_runs);

  add_rowwise(program, rows, std::max(line_floats(up.inputs), size_t(2) * experts),
              [=, &kernels](int row, float* line) {
                work->route(row, line);
                kernels.prepare(up, work->op.x.from(row), 1, work->op.norm, work->prepared(row),
                                line);
              });
  program.add({[] { return 1; }, 0, [=](int, float*) { work->sort(); }});

  // How many runs there are is known only when the program runs, so some groups of tasks are idle.
  const int threads = program.threads(), usual_rows = ceil_div(pairs, most_runs);
  const auto run_of = [=](int group) {
    const size_t count = work->runs.size(), index = group * count / most_runs;
    return index < (group + 1) * count / most_runs ? &work->runs[index] : nullptr;
  };
  const auto slices_for = [&](const Matrix& shape) {
    return slices_of(kernels, shape, usual_rows, threads / std::gcd(most_runs, threads));
  };

  const int up_slices = slices_for(up);
  const auto gather = [=](int group, float* scratch) {
    const Run* run = run_of(group);
    if (!run) return;
    const Operand inputs = operand_in(scratch, up, run->count);
    for (int i = 0; i < run->count; ++i) {
      const Operand row = work->prepared(work->row_at[run->first + i]);
      std::memcpy(inputs.words[i], row.words.data, up.input_words * sizeof(Word));
      inputs.scales[i] = *row.scales;
    }
  };
  const auto multiply_up = [=, &kernels](int task, float* scratch) {
    const Run* run = run_of(task / up_slices);
    if (!run) return;
    const Mixture& op = work->op;
    multiply_slice(kernels, op.up[run->expert], operand_in(scratch, up, run->count), run->count,
                   task % up_slices, up_slices, {op.activation, {}, op.hidden.from(run->first)});
  };
  program.add({[=] { return most_runs * up_slices; }, linear_scratch(up, kBlockRows), multiply_up,
               gather, up_slices});

  const int down_slices = slices_for(down);
  const SharedInputs hidden = add_preparing(program, kernels, down, pairs,
                                            {work->op.hidden.data, work->op.hidden.stride}, {});
  const auto multiply_down = [=, &kernels](int task, float* scratch) {
    const Run* run = run_of(task / down_slices);
    if (!run) return;
    const Mixture& op = work->op;
    multiply_slice(kernels, op.down[run->expert], hidden.from(run->first, scratch), run->count,
                   task % down_slices, down_slices,
                   {Activation::none, {}, op.products.from(run->first)});
  };
  program.add({[=] { return most_runs * down_slices; }, linear_scratch(down, 0), multiply_down});
  add_rowwise(program, rows, 0, [=](int row, float*) { work->combine(row); });
}

}  // namespace inlaid
