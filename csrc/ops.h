// How each op is split into tasks. An `add_` function appends loops to a program, and computes
// nothing itself.
#pragma once

#include "attention_metadata.h"
#include "kernels.h"
#include "program.h"

namespace inlaid {

// These give the geometry only. The caller supplies `data`, which for a matrix must be zeroed.
Matrix describe_matrix(const Kernels&, Precision, int outputs, int inputs, bool gated,
                       const Coding&);
Cache describe_cache(const Kernels&, CacheFormat, int pages, int heads, int head_dim);
size_t words_in(const Kernels&, const Matrix&);
size_t words_in(const Cache&);

enum class Float16 : uint16_t {};  // The bits of an IEEE half-precision number.

struct Linear {
  Matrix matrix;
  Rows<const float> x;
  Norm norm;
  Epilogue epilogue;
};

// Enough rows to pay for streaming the weights, and few enough that their inputs stay in L2.
constexpr int kBlockRows = 96;

// Floats of scratch for one padded row, and for a product of `rows` rows.
size_t line_floats(int width);
size_t linear_scratch(const Matrix&, int rows);
// Where a product's prepared inputs lie within its scratch.
Operand operand_in(float* scratch, const Matrix&, int rows);
// How many tasks share the panels for a block of rows: a multiple of `multiple`, if panels allow.
// Tasks are small, so that threads finish together even if one is held up.
int slices_of(const Kernels&, const Matrix&, int rows, int multiple);
void multiply_slice(const Kernels&, const Matrix&, const Operand&, int rows, int slice, int slices,
                    const Epilogue&);

// A product's inputs, prepared once for all threads in the program's shared scratch.
struct SharedInputs {
  const Program& program;
  Matrix matrix;
  int rows;

  // `scratch` is the thread's own, for a product of no rows.
  Operand from(int row, float* scratch) const;
};
SharedInputs add_preparing(Program&, const Kernels&, const Matrix&, int rows, Rows<const float> x,
                           const Norm&);

void add_rowwise(Program&, int rows, size_t scratch_floats,
                 std::function<void(int row, float* scratch)> body);
// T is float, Float16, or uint16_t for the bits of bf16.
template <class T>
void add_pack(Program&, const Kernels&, const Matrix&, int first_row, int rows,
              Rows<const T> weights, const float* bias);
void add_pack_codes(Program&, const Kernels&, const Matrix&, int first_row, int rows,
                    Rows<const uint8_t> codes, Rows<const int16_t> numbers, const float* units,
                    const float* bias);
void add_norm(Program&, const Kernels&, int rows, int width, Rows<const float> x, const Norm&,
              Rows<float> out);
void add_activation(Program&, const Kernels&, int rows, int width, Rows<const float> x, Activation,
                    Rows<float> out);
void add_linear(Program&, const Kernels&, int rows, const Linear&);
// `up`'s output is `down`'s input. Nothing else may read it: large batches never write it.
void add_mlp(Program&, const Kernels&, int rows, const Linear& up, const Linear& down);
void add_cache_write(Program&, const Kernels&, int rows, const CacheWrite&,
                     const AttentionMetadata&);
// `metadata` has one row for each sequence.
void add_compaction(Program&, const Kernels&, const Cache& from, const Cache& to,
                    const AttentionMetadata&);
void add_attention(Program&, const Kernels&, int rows, const Attention&, AttentionMetadata&);
void add_scores(Program&, const Kernels&, int rows, int keys, const Attention&, int head,
                const AttentionMetadata&);
void add_convolution(Program&, const Kernels&, int rows, int pages, const Convolution&,
                     const AttentionMetadata&);
void add_delta_rule(Program&, const Kernels&, int rows, int slots, const DeltaRule&);
// With a norm, the formula takes norm(x) for x.
void add_elementwise(Program&, const Kernels&, int rows, int width, const Elementwise&,
                     const Norm&);
// Does to `op.group` heads of queries what a cache write does, and nothing else.
void add_positioning(Program&, const Kernels&, int rows, const CacheWrite& op);

}  // namespace inlaid
