// Compiled once for each instruction set, with INLAID_ISA naming the namespace.
#include "kernels/attention.h"
#include "kernels/compaction.h"
#include "kernels/convolution.h"
#include "kernels/delta_rule.h"
#include "kernels/elementwise.h"
#include "kernels/linear.h"
#include "kernels/scores.h"

namespace inlaid::INLAID_ISA {

extern const Kernels kernels = {
    .lanes = kLanes,
    .panel_width = kPanelWidth,
    .tile_rows = kTileRows,
    .input_words = input_words,
    .pack = pack,
    .pack_codes = pack_codes,
    .normalize = normalize,
    .activate_row = activate_row,
    .prepare = prepare,
    .multiply = multiply,
    .write_cache = write_cache,
    .compact = compact,
    .attend = attend,
    .conclude = conclude,
    .score = score,
    .convolve = convolve,
    .remember = remember,
    .mix_inputs = mix_inputs,
    .recur = recur,
    .save_inputs = save_inputs,
    .combine = combine,
    .position_head = position_head,
    .scores = &kScoreKernels,
};

}  // namespace inlaid::INLAID_ISA
