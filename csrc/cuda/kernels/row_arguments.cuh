// A RowProgramTask as its kernel sees it: code for a machine with one accumulator.
//
// A thread holds 16 elements of a row, as four quads of neighbours: two quads from the row's first
// half and the same two from its second, so that rotate_half needs no other thread. The accumulator
// is 16 registers. Inputs, and results that are needed after the next instruction, lie in cells of
// shared memory: 16 bytes that belong to one thread.
#pragma once

#include "common/row_loops.h"
#include "cuda/kernels/indexer.cuh"

namespace rt::cuda {

inline constexpr int kQuad = 4, kQuads = 4, kHeld = kQuad * kQuads;
inline constexpr int kCellBytes = 16, kMostRowThreads = 1024;

// Where an instruction finds an operand.
enum class Source : uint8_t {
  None,
  Accumulator,
  Number,
  Single,  // One float for the whole row, in a cell.
  Floats,  // The rest are 16 elements in consecutive cells.
  BFloat16s,
  Float16s,
  Bools,
};

constexpr int cells_of(Source source) {
  if (source == Source::Floats) return 4;
  return source == Source::BFloat16s || source == Source::Float16s ? 2 : 1;
}

// The values below the first are those of ElementwiseOp.
enum class Opcode : uint8_t {
  Copy = std::size(kDTypeRules),
  Store,
  Sum,
  Mean,
  Max,
  Min,
  LayerNorm,
  RmsNorm,
  RotateHalf,
  Plus,  // Without an alpha.
  Minus,
  Unless,  // `where` with its operands reversed, since a masked value is most often the last
           // result.
};

// These have code for 16 elements at once. The others take turns at the code for a quad, which
// costs some 12 instructions an element more, and keeps the kernel small.
constexpr bool is_unrolled(ElementwiseOp op) {
  using enum ElementwiseOp;
  for (ElementwiseOp common :
       {add,       sub,       mul,         div,  neg,   abs,        square, cube, maximum, minimum,
        clamp_min, clamp_max, clamp,       relu, relu6, leaky_relu, exp,    tanh, sigmoid, silu,
        gelu,      gelu_tanh, scale_shift, eq,   ne,    lt,         le,     gt,   ge}) {
    if (op == common) return true;
  }
  return false;
}

struct Instruction {
  enum class Form : uint8_t {
    Unary,    // Reads operand 0 into the accumulator, and leaves its result there.
    Binary,   // The same, with more operands. Operand 2 is not the accumulator.
    ByQuads,  // From cells to cells.
  };
  static constexpr uint16_t kUnsaved = 0xffff;

  Form form;
  Opcode opcode;
  DType rounding;  // Of the result.
  bool is_single;  // Whether the result is one value for the row.
  uint8_t index;   // Store's tensor, or the number of totals that earlier instructions take.
  Source sources[kMaxArity];
  uint16_t saved;                // The result's first cell.
  uint32_t operands[kMaxArity];  // A first cell, or a number's bits.
};

// How a tensor's elements move.
enum class Access : uint8_t {
  HalfOctets,  // Two quads at once.
  HalfQuads,
  FloatQuads,
  BoolQuads,
  Elements,  // Any dtype, stride and alignment.
  Single,    // One for the row.
};

struct RowTensor {
  void* data;
  DType dtype;
  Access access;
  bool is_reused;  // By other rows.
  uint32_t cell;   // An input's first.
  uint32_t column_stride, strides[kMaxRank - 1];
};

// A team of `members` threads takes a row. If it is too long for them, they take a window at a
// time, and run the code once for each total: as far as that total, and without the earlier ones.
struct RowGeometry {
  static constexpr int kFewestLevels = 3;

  uint32_t threads, rows, windows;
  Divisor members;
  uint32_t halves[2];    // Their lengths.
  uint32_t member_step;  // From a member's first quad to the next member's,
  uint32_t quad_step;    // and to its own second.
  float length;
  int last_level;
  Divisor sizes[kMaxRank - 1];  // Of the loops over rows.
};

// The parts that every launch reads come first, so that they share the constant cache's lines.
struct RowArguments {
  RowGeometry geometry;
  int inputs, instructions;
  uint32_t first_total_cell;  // With several windows, each total has a cell.
  RowTensor tensors[RowLoops::kMaxTensors];
  Instruction code[Program::kMaxSteps + Program::kMaxOutputs];
};
static_assert(sizeof(RowArguments) <= 4096, "the limit of a kernel's parameters");

// What each thread needs for a program.
struct RowNeeds {
  int cells, totals;
};

// Writes the code and the inputs' cells. The tensors' dtypes and accesses must be known.
RowNeeds lower(const Program& program, RowArguments& arguments);

struct RowPlan {
  explicit RowPlan(const RowProgramTask& task);

  RowArguments arguments{};
  uint32_t blocks, shared_bytes;
};

}  // namespace rt::cuda
