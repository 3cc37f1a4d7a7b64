// Which rows of a batch belong to which sequence, and where each sequence lies in the cache.
// Built once a step and shared by all layers. A recorded program reads it anew at each replay.
#pragma once

#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace inlaid {

// Even, so that two tokens that share a word of the cache are never written by different threads.
constexpr int kBlockTokens = 48;

class AttentionMetadata {
 public:
  // One chunk of keys of one block.
  struct Piece {
    int block, chunk;
  };

  // Sequence i has counts[i] rows, which are the last of its lengths[i] cached tokens. Attention
  // that is not causal only reads the lengths, which may then be less than the counts.
  void assign(const std::vector<int>& counts, const std::vector<int>& lengths,
              std::vector<std::vector<int>> pages);
  // Throws unless a batch of `rows` can follow this metadata within a cache of `pages`.
  void check(int rows, int pages, bool rows_are_cached) const;

  const std::vector<Block>& blocks() const { return blocks_; }
  // Empty unless every sequence has a single row.
  const std::vector<Piece>& pieces() const { return pieces_; }
  int first_piece(int block) const { return first_pieces_[block]; }

  std::vector<float> partials;  // Where threads that share a query's keys leave their results.

 private:
  std::vector<std::vector<int>> pages_;
  std::vector<Block> blocks_;
  std::vector<Piece> pieces_;
  std::vector<int> first_pieces_;
  int rows_ = 0, last_page_ = -1;
  bool rows_fit_ = true;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace inlaid
