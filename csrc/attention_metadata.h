// Which rows of a batch belong to which sequence, and where each sequence lies in the cache.
// Built once a step and shared by all layers. A recorded program reads it anew at each replay.
#pragma once

#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace inlaid {

// A multiple of 4, so that tokens that share a word of the cache are written by one thread.
constexpr int kBlockTokens = 48;

class AttentionMetadata {
 public:
  // Sequence i has counts[i] rows, which are the last of its lengths[i] cached tokens. Attention
  // that is not causal only reads the lengths, which may then be less than the counts.
  void assign(const std::vector<int>& counts, const std::vector<int>& lengths,
              std::vector<std::vector<int>> pages);
  // Throws unless a batch of `rows` can follow this metadata within a cache of `pages`.
  void check(int rows, int pages, bool rows_are_cached) const;

  // Each sequence's rows, whole.
  const std::vector<Block>& sequences() const { return sequences_; }
  // The same rows, cut at each multiple of kBlockTokens in the cache.
  const std::vector<Block>& blocks() const { return blocks_; }

  std::vector<float> partials;  // Where threads that share a query's keys leave their results.

 private:
  std::vector<std::vector<int>> pages_;
  std::vector<Block> sequences_, blocks_;
  int rows_ = 0, last_page_ = -1;
  bool rows_fit_ = true;
};

// How one attention is cut into tasks, for each key head. Queries go in blocks, which read each key
// once. If there are too few blocks for the threads, each chunk of a block's keys is a task too.
struct AttentionPlan {
  struct Queries {
    Block block;
    int first_chunk, end_chunk;  // Of the keys that they see.
    size_t first_partial;        // Within one head's, if keys are shared.
  };
  struct Piece {
    int queries, chunk;
  };

  std::vector<Queries> queries;
  std::vector<Piece> pieces;  // Empty unless threads share the keys of a block.
  size_t partials;            // That those leave for one head.

  // No block has more tokens than this.
  static int most_tokens(const Kernels&, const Attention&);
  void assign(const Kernels&, const Attention&, const AttentionMetadata&, int rows, int threads);
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace inlaid
