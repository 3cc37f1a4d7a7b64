// A token is where cumulative weight passes a goal, and so is the edge of a nucleus. Each is found
// in linear time: a histogram tells its bin, and quickselect its place among the bin's tokens.
#include "sampling.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "ranking.h"

namespace inlaid {
namespace {

constexpr double kLeastWeight = 1e-30;  // Far less than a random number can resolve.
constexpr int kIdBlock = 512;           // Tokens that are weighed together, when picking by id.

// A token, and the weight of all tokens up to and including it.
struct Place {
  int token;
  double mass;
};

// One row of scores with a finite best, at a temperature above 0.
class Distribution {
 public:
  Distribution(const Kernels& kernels, const float* scores, int count, const Extremes& extremes,
               const Draw& draw, float* scratch)
      : kernels_(kernels),
        scores_(scores),
        count_(count),
        draw_(draw),
        top_(extremes.best.score),
        lowest_(extremes.lowest),
        rate_(1 / draw.temperature),
        scratch_(scratch) {}

  int pick() const {
    if (draw_.top_k && draw_.top_k < count_) return pick_from_top_k();
    return draw_.top_k || draw_.top_p < 1 ? pick_from_nucleus() : pick_by_id();
  }

 private:
  int pick_from_top_k() const {
    std::span<Candidate> kept = likeliest(kernels_, scores_, count_, draw_.top_k, scratch_);
    const double nucleus = draw_.top_p * mass_of(kept);
    const auto is_likely = [floor = score_at(draw_.min_p)](const Candidate& candidate) {
      return candidate.score >= floor;
    };
    kept = {kept.begin(), std::partition(kept.begin(), kept.end(), is_likely)};
    return reach(kept, draw_.uniform * reach(kept, nucleus).mass).token;
  }

  int pick_from_nucleus() const {
    // Tokens under this weight hold less than 1 - top_p of the mass, even if all tokens are such.
    const float floor = score_at(std::max(draw_.min_p, (1 - draw_.top_p) / count_));
    const Binning binning{top_, (kBins - 1) / std::max(top_ - floor, 1e-30f), floor};
    double bins[kBins] = {};
    const double total = kernels_.scores->histogram(scores_, count_, rate_, binning, bins);
    std::partial_sum(bins, bins + kBins, bins);

    int listed_bin = -1;
    std::span<Candidate> listed;
    const auto reach_in_bins = [&](double goal) {
      goal = std::min(goal, bins[kBins - 1]);
      const int bin = int(std::lower_bound(bins, bins + kBins, goal) - bins);
      if (std::exchange(listed_bin, bin) != bin) {
        const int found = kernels_.scores->list_bin(scores_, count_, binning, bin, candidates());
        listed = {candidates(), size_t(found)};
      }
      // The bin's own sum is rounded otherwise, and must not lead the next search past its end.
      const Place place = reach(listed, goal, bin ? bins[bin - 1] : 0);
      return Place{place.token, std::min(place.mass, bins[bin])};
    };
    return reach_in_bins(draw_.uniform * reach_in_bins(draw_.top_p * total).mass).token;
  }

  int pick_by_id() const {
    const Weighting weighting{top_, rate_, score_at(draw_.min_p)};
    const auto size_from = [&](int first) { return std::min(kIdBlock, count_ - first); };
    double *const sums = reinterpret_cast<double*>(scratch_), total = 0;
    const int blocks = ceil_div(count_, kIdBlock);
    for (int block = 0; block < blocks; ++block) {
      const int first = block * kIdBlock;
      sums[block] = total +=
          kernels_.scores->total_weight(scores_ + first, size_from(first), weighting);
    }
    const double goal = std::min(draw_.uniform * total, std::nextafter(total, 0.0));
    const int block = int(std::upper_bound(sums, sums + blocks, goal) - sums);

    const int first = block * kIdBlock;
    double mass = block ? sums[block - 1] : 0;
    const Candidate* next = candidates();
    int left = kernels_.scores->list_from(scores_ + first, size_from(first), weighting.floor,
                                          candidates());
    while (--left && (mass += weight_of(*next)) <= goal) ++next;
    return first + next->token;
  }

  // The first of `tokens`, from the likeliest down, with which `mass` reaches `goal`; or the last.
  Place reach(std::span<Candidate> tokens, double goal, double mass = 0) const {
    while (tokens.size() > 1) {
      const size_t half = tokens.size() / 2;
      std::nth_element(tokens.begin(), tokens.begin() + half, tokens.end(), kLikelier);
      if (const double ahead = mass + mass_of(tokens.first(half)); ahead >= goal) {
        tokens = tokens.first(half);
      } else {
        tokens = tokens.subspan(half);
        mass = ahead;
      }
    }
    return {tokens[0].token, mass + weight_of(tokens[0])};
  }

  // The lowest score of a token with at least that weight.
  float score_at(double weight) const {
    const double score = top_ + std::log(std::max(weight, kLeastWeight)) * draw_.temperature;
    const float nearest = float(score);
    return std::max(lowest_, nearest < score ? std::nextafter(nearest, top_) : nearest);
  }

  double weight_of(const Candidate& candidate) const {
    return std::exp((candidate.score - top_) * rate_);
  }

  double mass_of(std::span<const Candidate> tokens) const {
    double mass = 0;
    for (const Candidate& candidate : tokens) mass += weight_of(candidate);
    return mass;
  }

  Candidate* candidates() const { return reinterpret_cast<Candidate*>(scratch_); }

  const Kernels& kernels_;
  const float* scores_;
  int count_;
  const Draw& draw_;
  float top_, lowest_, rate_;
  float* scratch_;
};

// The logits after the mask, the penalties and the bias: in `scores`, unless nothing changes them.
const float* adjusted(const Kernels& kernels, const Draw& draw, int count, float* scores) {
  if (!draw.allowed && draw.repeated.empty() && draw.shifted.empty()) return draw.logits;
  if (draw.allowed) {
    kernels.scores->mask(draw.logits, count, draw.allowed, scores);
  } else {
    std::copy_n(draw.logits, count, scores);
  }
  const auto is_known = [=](int token) { return token >= 0 && token < count; };
  for (const int token : draw.repeated) {
    if (!is_known(token)) continue;
    float& score = scores[token];
    score = score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
  }
  for (size_t i = 0; i < draw.shifted.size(); ++i) {
    if (is_known(draw.shifted[i])) scores[draw.shifted[i]] += draw.shifts[i];
  }
  return scores;
}

void write_logprobs(const Kernels& kernels, const Draw& draw, int count, float top,
                    float* scratch) {
  const std::span<int> listed = draw.tokens.first(draw.tokens.size() - 1);
  const std::span<Candidate> best =
      likeliest(kernels, draw.logits, count, int(listed.size()), scratch);
  std::sort(best.begin(), best.end(), kLikelier);
  auto next = std::ranges::transform(best, listed.begin(), &Candidate::token).out;
  for (int token = 0; next != listed.end(); ++token) {
    if (draw.logits[token] == kRuledOut) *next++ = token;
  }
  const double total = kernels.scores->total_weight(draw.logits, count, {top, 1, kRuledOut});
  std::ranges::transform(draw.tokens, draw.logprobs, [&, offset = std::log(total)](int token) {
    return double(draw.logits[token]) - top - offset;
  });
}

void sample(const Kernels& kernels, const Draw& draw, int count, float* scratch) {
  const float* scores = adjusted(kernels, draw, count, scratch + candidate_floats(count));
  const Extremes extremes = kernels.scores->extremes(scores, count);
  int& token = draw.tokens.back();
  if (!extremes.is_valid || extremes.best.score == kRuledOut) {
    const auto is_finite = [](float x) { return std::isfinite(x); };
    token = std::all_of(draw.logits, draw.logits + count, is_finite) ? kAllRuledOut : kNotFinite;
    return;
  }
  token = draw.temperature ? Distribution(kernels, scores, count, extremes, draw, scratch).pick()
                           : extremes.best.token;
  if (!draw.logprobs) return;
  const Extremes raw =
      scores == draw.logits ? extremes : kernels.scores->extremes(draw.logits, count);
  if (raw.is_valid) {
    write_logprobs(kernels, draw, count, raw.best.score, scratch);
  } else {
    token = kNotFinite;
  }
}

}  // namespace

void add_sampling(Program& program, const Kernels& kernels, int vocabulary,
                  std::vector<Draw> draws) {
  program.add({[tasks = int(draws.size())] { return tasks; },
               candidate_floats(vocabulary) + vocabulary,
               [&kernels, vocabulary, draws = std::move(draws)](int task, float* scratch) {
                 sample(kernels, draws[task], vocabulary, scratch);
               }});
}

}  // namespace inlaid
