#include "attention_metadata.h"

#include <algorithm>

namespace inlaid {

void AttentionMetadata::assign(const std::vector<int>& counts, const std::vector<int>& lengths,
                               std::vector<std::vector<int>> pages) {
  require(counts.size() == lengths.size() && counts.size() == pages.size(),
          "each sequence needs a count, a length and pages");
  pages_ = std::move(pages);
  blocks_.clear();
  pieces_.clear();
  first_pieces_.clear();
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
    for (int index = first; index < end;) {
      const int tokens = std::min(kBlockTokens - index % kBlockTokens, end - index);
      blocks_.push_back({rows_, tokens, index, lengths[i], pages_[i].data(), first});
      rows_ += tokens;
      index += tokens;
    }
  }

  if (rows_ != int(counts.size())) return;
  for (int block = 0; block < rows_; ++block) {
    first_pieces_.push_back(int(pieces_.size()));
    for (int chunk = 0; chunk < ceil_div(lengths[block], kKeyChunk); ++chunk) {
      pieces_.push_back({block, chunk});
    }
  }
}

void AttentionMetadata::check(int rows, int pages, bool rows_are_cached) const {
  require(rows == rows_, "the metadata is for another number of rows");
  require(last_page_ < pages, "the metadata names a page outside the cache");
  require(rows_fit_ || !rows_are_cached, "a sequence has more rows than cached tokens");
}

}  // namespace inlaid
