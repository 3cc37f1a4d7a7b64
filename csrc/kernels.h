// The boundary between portable code and the kernels, which are compiled once per instruction set.
//
// A kernel does one task on one thread, on memory that it is handed. Only plain data crosses here:
// a library template instantiated on both sides could be merged by the linker into its widest form.
#pragma once

#include <cstddef>
#include <cstdint>

namespace inlaid {

// Operands are stored as 32-bit words. A word holds 4 int8, 2 int16 or bf16, or 1 fp32 neighbours
// along the axis that is summed over, which is what one lane of a dot-product instruction consumes.
using Word = uint32_t;

enum class Precision { int4, int8, int16, bf16, fp32 };  // int4 weights are multiplied as int8.
// int16 and int8 have a scale for each token (kernels/scaled.h). A compact cache is int8 too, but
// is made from a finished sequence, whose statistics it uses (kernels/compaction.h).
enum class CacheFormat { fp32, bf16, int16, int8, compact };
enum class Activation { none, silu, gelu, gelu_tanh, quick_gelu };

constexpr int kRotationBlock = 64;  // Channels that one Hadamard matrix mixes.
constexpr int kInt4Group = 16;      // Inputs that share a scale.
constexpr int kRunSteps = 8;        // Steps of an int8 product that may be summed in 16 bits.
constexpr int kPageTokens = 32;
constexpr int kKeyChunk = 256;  // Keys under one softmax. Chunks start at multiples of this.
constexpr int kMaxTileRows = 6, kMaxPanelWidth = 64;
constexpr int kPairedPanelWidth = 16;  // Of the kernels that rewrite panels (kernels/row_pairs.h).
constexpr int kMaxTaps = 16;
constexpr int kMaxStripWidth = 64;  // Of a recurrent matrix (kernels/delta_rule.h).

static constexpr int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
static constexpr int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }
static constexpr bool multiplies_bytes(Precision precision) { return precision <= Precision::int8; }
static constexpr int per_word(Precision precision) {
  return multiplies_bytes(precision) ? 4 : precision == Precision::fp32 ? 1 : 2;
}

static constexpr int per_word(CacheFormat format) {
  return format >= CacheFormat::int8 ? 4 : format == CacheFormat::fp32 ? 1 : 2;
}

// A core reads memory fastest in several streams. Only one or two rows leave enough registers.
static constexpr int panels_at_once(int rows) { return rows <= 2 ? 4 / rows : 1; }

template <class T>
struct Rows {
  T* data = nullptr;
  ptrdiff_t stride = 0;

  [[gnu::always_inline]] T* operator[](ptrdiff_t row) const { return data + row * stride; }
  [[gnu::always_inline]] Rows from(ptrdiff_t row) const {
    return data ? Rows{data + row * stride, stride} : *this;
  }
};

struct Norm {
  const float* weight = nullptr;  // Null: no normalisation.
  const float* bias = nullptr;
  float eps = 0;
  bool centered = false;  // LayerNorm rather than RMSNorm.
};

// What the 4-bit codes of a quantized checkpoint stand for.
struct Coding {
  int groups = 0;  // For each output; 0 if the weights are not coded.
  bool has_zeros = false;
  const float* levels = nullptr;  // [16]
  const int* group_of = nullptr;  // [inputs]

  [[gnu::always_inline]] int numbers() const { return groups * (has_zeros ? 2 : 1); }
};

struct CodedRow {
  const uint8_t* codes;    // [inputs]
  const int16_t* numbers;  // Each group's scale, then any zeros.
  float unit;              // Of the scales.
};

// A linear layer's weights, as panels of neighbouring outputs. A panel is [depth][panel width]
// words, then the three rows of `Trailer`. A gated panel holds gates in its first half, and the
// matching up projections in its second.
struct Matrix {
  enum Trailer { kScale, kOffset, kBias, kTrailerRows };

  Word* data;
  Precision precision;
  bool gated;
  int inputs, outputs;
  int steps;        // Words along the inputs, padding included.
  int input_words;  // Of one prepared row: the steps, or more in some kernels.
  int depth;        // The steps, unless the weights are kept in 4 bits.
  int panels;
  Coding coding;

  [[gnu::always_inline]] bool in_four_bits() const {
    return precision == Precision::int4 || coding.groups;
  }
};

// Rows of activations, ready to be multiplied by one matrix.
struct Operand {
  Rows<Word> words;
  float* scales;  // [rows], for the integer precisions.
  // Scratch for one panel: 4-bit weights expanded, with their groups' tables, or its steps paired.
  Word* derived = nullptr;
};

// out = residual + factor * activation(product + addend), with one factor for each row.
struct Epilogue {
  Activation activation = Activation::none;
  Rows<const float> residual;
  Rows<float> out;
  Rows<const float> addend = {}, factor = {};
};

// One layer's keys and values. Each head of each page holds keys as [key_steps][kPageTokens] words,
// then values as [kPageTokens / per_word][value_width] words: both ready to be multiplied.
// In the integer formats there follow two numbers for each token, and in a compact cache also
// kValueRows numbers for each channel.
constexpr int kValueRows = 3;
struct Cache {
  Word* data;
  CacheFormat format;
  int pages, heads, head_dim;
  int key_steps, value_width, head_words;
};

// Neighbouring tokens of one sequence.
struct Block {
  int row, tokens;  // Where they are in the batch.
  int index;        // The cache index of the first.
  int length;       // The sequence's length in the cache.
  const int* pages;
  int start;  // The cache index of the sequence's first row in this batch.
};

struct CacheWrite {
  Cache cache;
  Rows<float> q;  // [rows][heads * head_dim], changed in place; may be null.
  Rows<const float> k, v;
  int group;                   // Query heads per key head.
  Rows<const float> cos, sin;  // [rows][head_dim / 2]; may be null.
  Norm q_norm, k_norm;
};

struct Attention {
  Cache cache;
  Rows<const float> q;
  Rows<float> out;
  int group;
  float scale;
  bool causal;
  int window;              // Keys that a causal query sees, its own included; 0 for all.
  Rows<const float> bias;  // [rows][heads * extent], by distance back to the key; may be null.
  int extent;              // Unless causal, a distance of 0 lies in the middle of it.
  Rows<const float> gain;  // [rows][1], a positive factor on scores and bias; may be null.
  Rows<const float> ahead = {};  // [rows][1], how many later keys a causal query sees; may be null.
};

// In place of a slot to read: the row follows the one before it, or is its sequence's first token.
constexpr int64_t kContinued = -1, kFresh = -2;

struct DeltaRule {
  Rows<const float> x;      // Queries, keys and values, which are the channels; then output gates.
  Rows<const float> gates;  // [rows][2 * value_heads]: for the decays, then for the updates.
  Rows<float> mixed;        // Scratch: the convolved channels, then decays and update strengths.
  Rows<float> out;
  Rows<const float> filters;  // [taps][channels], the oldest token's first.
  const float* rates;         // [value_heads]
  Norm norm;
  // [rows][2]: the slot with the state before the row, and one for the state after it, or -1.
  Rows<const int64_t> slots;
  Rows<float> state;  // For each slot, its matrices and then its last taps - 1 inputs.
  int key_heads, value_heads, key_size, value_size, taps;

  [[gnu::always_inline]] int channels() const {
    return 2 * key_heads * key_size + value_heads * value_size;
  }
  [[gnu::always_inline]] int matrix_floats() const {
    return value_heads * key_size * round_up(value_size, kMaxStripWidth);
  }
};

// (x + y) * a, x * y, x * sigmoid(y), x within a and b, and a * tanh(x / a).
enum class Formula { scaled_sum, product, sigmoid_gate, clamp, soft_cap };

struct Elementwise {
  Formula formula;
  Rows<const float> x, y, residual;
  bool is_column;  // y has one value for each row.
  float a, b;
  Rows<float> out;
};

struct Convolution {
  Rows<const float> x, residual;
  Rows<float> out;
  Rows<const float> weights;  // [taps][width], the oldest token's first.
  // [pages * (taps - 1)][width]. A page keeps the last inputs that were written in it, as a ring.
  Rows<float> state;
  int width, taps;
};

// A query's softmax over some of the keys is a "partial": `value_width` weighted sums, then this.
struct Softmax {
  float max, sum;
};
constexpr int kPartialTail = 16;  // Floats set aside for it, which keeps partials aligned.

struct ScoreKernels;

struct Kernels {
  int lanes, panel_width, tile_rows;
  int (*input_words)(Precision, int steps);

  // `line` is scratch for one row of floats, padded to kRotationBlock. `pack` needs two.
  void (*pack)(const Matrix&, int row, const float* weights, float bias, float* line);
  void (*pack_codes)(const Matrix&, int row, const CodedRow&, float bias);
  void (*normalize)(const float* x, int width, const Norm&, float* out);
  void (*activate_row)(const float* x, int width, Activation, float* out);
  void (*prepare)(const Matrix&, Rows<const float> x, int rows, const Norm&, const Operand& out,
                  float* line);
  void (*multiply)(const Matrix&, const Operand&, int rows, int first_panel, int end_panel,
                   const Epilogue&);

  void (*write_cache)(const CacheWrite&, const Block&, int head, float* line);
  void (*compact)(const Cache& from, const Cache& to, const Block&, int head, float* line);
  // Leaves one partial for each query of the block over the chunks [first_chunk, end_chunk).
  // `scratch` holds (queries + kMaxTileRows) padded lines.
  void (*attend)(const Attention&, const Block&, int head, int first_chunk, int end_chunk,
                 float* partials, float* scratch);
  // Merges `sets` sets of the block's partials, in order, and writes the output.
  void (*conclude)(const Attention&, const Block&, int head, float* partials, int sets);
  // Writes one query head's scores for all keys to `out`. `line` and `query` are padded lines.
  void (*score)(const Attention&, const Block&, int head, float* line, Word* query);

  void (*convolve)(const Convolution&, const Block&);
  void (*remember)(const Convolution&, const Block&);  // Once every block has been convolved.

  void (*mix_inputs)(const DeltaRule&, int row);
  // These two take a sequence's rows. `strip` is scratch for key_size * kMaxStripWidth floats.
  void (*recur)(const DeltaRule&, int first, int end, int head, float* strip);
  void (*save_inputs)(const DeltaRule&, int first, int end);

  // Columns [first, end) of a row, whose x is given.
  void (*combine)(const Elementwise&, int row, const float* x, int first, int end);
  // Normalises and rotates one head of a row in place. Only the cache's head_dim is read.
  void (*position_head)(const CacheWrite&, int row, const Norm&, float* x);

  const ScoreKernels* scores;
};

}  // namespace inlaid
