// The geometry of a cache, and the loops that write it and attend to it.
#include <algorithm>
#include <memory>

#include "ops.h"

namespace inlaid {

Cache describe_cache(const Kernels& kernels, CacheFormat format, int pages, int heads,
                     int head_dim) {
  const int key_steps = ceil_div(head_dim, per_word(format));
  const int value_width = round_up(head_dim, kernels.lanes);
  const int units = (format >= CacheFormat::int16 ? 2 * kPageTokens : 0) +
                    (format == CacheFormat::compact ? kValueRows * value_width : 0);
  return {
      .data = nullptr,
      .format = format,
      .pages = pages,
      .heads = heads,
      .head_dim = head_dim,
      .key_steps = key_steps,
      .value_width = value_width,
      .head_words = kPageTokens * key_steps + kPageTokens / per_word(format) * value_width + units};
}

size_t words_in(const Cache& cache) { return size_t(cache.pages) * cache.heads * cache.head_words; }

void add_cache_write(Program& program, const Kernels& kernels, int rows, const CacheWrite& op,
                     const AttentionMetadata& metadata) {
  const int heads = op.cache.heads;
  program.add({[=, &metadata] {
                 metadata.check(rows, op.cache.pages, true);
                 return int(metadata.blocks().size()) * heads;
               },
               line_floats(op.cache.head_dim),
               [=, &kernels, &metadata](int task, float* line) {
                 kernels.write_cache(op, metadata.blocks()[task / heads], task % heads, line);
               }});
}

void add_compaction(Program& program, const Kernels& kernels, const Cache& from, const Cache& to,
                    const AttentionMetadata& metadata) {
  program.add({[=, &metadata] {
                 const int sequences = int(metadata.sequences().size());
                 metadata.check(sequences, from.pages, true);
                 return sequences * from.heads;
               },
               line_floats(from.head_dim),
               [=, &kernels, &metadata](int task, float* line) {
                 kernels.compact(from, to, metadata.blocks()[task / from.heads], task % from.heads,
                                 line);
               }});
}

void add_attention(Program& program, const Kernels& kernels, int rows, const Attention& op,
                   AttentionMetadata& metadata) {
  const int heads = op.cache.heads, threads = program.threads();
  const size_t line = line_floats(op.cache.head_dim);
  const size_t queries = size_t(AttentionPlan::most_tokens(kernels, op)) * op.group;
  const size_t partial_floats = op.cache.value_width + kPartialTail;
  const auto plan = std::make_shared<AttentionPlan>();
  const auto partials_of = [=, &metadata](int head, const AttentionPlan::Queries& own, int chunk) {
    const size_t earlier = size_t(chunk - own.first_chunk) * own.block.tokens * op.group;
    return &metadata
                .partials[(head * plan->partials + own.first_partial + earlier) * partial_floats];
  };

  const auto count_tasks = [=, &kernels, &metadata] {
    metadata.check(rows, op.cache.pages, op.causal);
    plan->assign(kernels, op, metadata, rows, threads);
    if (plan->pieces.empty()) return int(plan->queries.size()) * heads;
    const size_t floats = heads * plan->partials * partial_floats;
    metadata.partials.resize(std::max(metadata.partials.size(), floats));
    return int(plan->pieces.size()) * heads;
  };
  const auto attend = [=, &kernels](int task, float* scratch) {
    if (const int pieces = int(plan->pieces.size())) {
      const auto [number, chunk] = plan->pieces[task % pieces];
      const auto& own = plan->queries[number];
      const int head = task / pieces;
      kernels.attend(op, own.block, head, chunk, chunk + 1, partials_of(head, own, chunk), scratch);
      return;
    }
    // Head by head, to reuse its keys; last blocks first, as they see the most.
    const int blocks = int(plan->queries.size()), head = task / blocks;
    const auto& own = plan->queries[blocks - 1 - task % blocks];
    kernels.attend(op, own.block, head, own.first_chunk, own.end_chunk, scratch,
                   scratch + queries * line);
    kernels.conclude(op, own.block, head, scratch, 1);
  };
  program.add({count_tasks, (2 * queries + kMaxTileRows) * line, attend});
  program.add({[=] { return plan->pieces.empty() ? 0 : int(plan->queries.size()) * heads; }, 0,
               [=, &kernels](int task, float*) {
                 const int blocks = int(plan->queries.size()), head = task / blocks;
                 const auto& own = plan->queries[task % blocks];
                 kernels.conclude(op, own.block, head, partials_of(head, own, own.first_chunk),
                                  own.end_chunk - own.first_chunk);
               }});
}

void add_scores(Program& program, const Kernels& kernels, int rows, int keys, const Attention& op,
                int head, const AttentionMetadata& metadata) {
  const size_t line = line_floats(op.cache.head_dim);
  program.add({[=, &metadata] {
                 metadata.check(rows, op.cache.pages, false);
                 for (const Block& sequence : metadata.sequences()) {
                   require(sequence.length == keys, "a sequence has another number of keys");
                 }
                 return int(metadata.blocks().size());
               },
               2 * line,
               [=, &kernels, &metadata](int task, float* scratch) {
                 kernels.score(op, metadata.blocks()[task], head, scratch,
                               reinterpret_cast<Word*>(scratch + line));
               }});
}

}  // namespace inlaid
