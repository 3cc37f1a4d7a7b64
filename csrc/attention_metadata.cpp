#include "attention_metadata.h"

#include <algorithm>

namespace inlaid {

// So few rows of a sequence, such as a token and its draft, wait on memory. They stay in one block.
constexpr int kFewTokens = 20;

void AttentionMetadata::assign(const std::vector<int>& counts, const std::vector<int>& lengths,
                               std::vector<std::vector<int>> pages) {
  require(counts.size() == lengths.size() && counts.size() == pages.size(),
          "each sequence needs a count, a length and pages");
  pages_ = std::move(pages);
  sequences_.clear();
  blocks_.clear();
  rows_ = 0;
  last_page_ = -1;
  rows_fit_ = true;

  for (size_t i = 0; i < counts.size(); ++i) {
    require(counts[i] > 0 && lengths[i] > 0, "a sequence is empty");
    require(int(pages_[i].size()) >= ceil_div(lengths[i], kPageTokens), "a sequence lacks pages");
    const auto [lowest, highest] = std::ranges::minmax(pages_[i]);
    require(lowest >= 0, "a page number is negative");
    last_page_ = std::max(last_page_, highest);
    rows_fit_ &= counts[i] <= lengths[i];

    const int first = std::max(0, lengths[i] - counts[i]), end = first + counts[i];
    sequences_.push_back({rows_, counts[i], first, lengths[i], pages_[i].data(), first});
    for (int index = first; index < end;) {
      const int tokens = std::min(kBlockTokens - index % kBlockTokens, end - index);
      blocks_.push_back({rows_, tokens, index, lengths[i], pages_[i].data(), first});
      rows_ += tokens;
      index += tokens;
    }
  }
}

void AttentionMetadata::check(int rows, int pages, bool rows_are_cached) const {
  require(rows == rows_, "the metadata is for another number of rows");
  require(last_page_ < pages, "the metadata names a page outside the cache");
  require(rows_fit_ || !rows_are_cached, "a sequence has more rows than cached tokens");
}

int AttentionPlan::most_tokens(const Kernels& kernels, const Attention& op) {
  constexpr int kMostQueries = 120;  // Their partials and a chunk of keys share the cache.
  return round_up(std::max(kFewTokens, kMostQueries / op.group), kernels.tile_rows);
}

void AttentionPlan::assign(const Kernels& kernels, const Attention& op,
                           const AttentionMetadata& metadata, int rows, int threads) {
  constexpr int kTasksPerThread = 16, kLeastQueries = 24;
  constexpr size_t kMostPartialFloats = 16 << 20;
  const int heads = op.cache.heads;
  const int even_share = rows * heads / (kTasksPerThread * threads);
  const int tokens = std::min(
      most_tokens(kernels, op),
      round_up(std::max(even_share, ceil_div(kLeastQueries, op.group)), kernels.tile_rows));

  queries.clear();
  pieces.clear();
  partials = 0;
  int chunks = 0;
  for (const Block& sequence : metadata.sequences()) {
    const int size = sequence.tokens <= kFewTokens ? sequence.tokens : tokens;
    for (int done = 0; done < sequence.tokens; done += size) {
      Block block = sequence;
      block.row += done;
      block.index += done;
      block.tokens = std::min(size, sequence.tokens - done);
      const int first = op.window ? std::max(0, block.index + 1 - op.window) / kKeyChunk : 0;
      const bool ends_at_own = op.causal && !op.ahead.data;
      const int end = ceil_div(ends_at_own ? block.index + block.tokens : block.length, kKeyChunk);
      queries.push_back({block, first, end, partials});
      partials += size_t(end - first) * block.tokens * op.group;
      chunks += end - first;
    }
  }

  const int blocks = int(queries.size());
  if (threads == 1 || blocks * heads >= 4 * threads || chunks == blocks ||
      partials * heads * (op.cache.value_width + kPartialTail) > kMostPartialFloats) {
    return;
  }
  for (int i = 0; i < blocks; ++i) {
    for (int chunk = queries[i].first_chunk; chunk < queries[i].end_chunk; ++chunk) {
      pieces.push_back({i, chunk});
    }
  }
}

}  // namespace inlaid
