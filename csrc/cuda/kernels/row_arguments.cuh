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

// A kernel has no jump tables, so the commonest choices are bits, which it tests in the order of
// their likelihood. These say where an instruction finds an operand. Without one, that is the
// accumulator, or there is no such operand.
struct Source {
  enum : uint32_t {
    kNumber = 1,
    kSingle = 2,  // One float for the whole row, in a cell.
    kFloats = 4,  // The rest are 16 elements in consecutive cells.
    kBFloat16s = 8,
    kFloat16s = 16,
    kBools = 32,
  };
  static constexpr int kBits = 6;
};

constexpr int cells_of(uint32_t source) {
  return source == Source::kFloats ? 4 : source & (Source::kBFloat16s | Source::kFloat16s) ? 2 : 1;
}

// The values below the first are those of ElementwiseOp.
enum class Opcode : uint8_t {
  Copy = std::size(kDTypeRules),
  Sum,
  Mean,
  Max,
  Min,
  LayerNorm,
  RmsNorm,
  Softmax,
  Minus,   // Without an alpha.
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

// It reads operand 0 into the accumulator, and leaves its result there. No other operand is the
// accumulator.
struct alignas(8) Instruction {
  enum Flag : uint32_t {
    kAdds = 1 << 8,
    kMultiplies = 1 << 9,
    kNormalizes = 1 << 10,
    kIsBinary = 1 << 11,  // Or ternary.
    kByQuads = 1 << 12,   // From cells to cells, without the accumulator.
    kIsSingle = 1 << 13,  // The result is one value for the row.
    kToBFloat16 = 1 << 14,
    kToFloat16 = 1 << 15,
    kSaves = 1 << 16,
    kStores = 1 << 17,
    kRotates = 1 << 18,  // Operand 0 first passes through rotate_half.
  };

  constexpr Opcode opcode() const { return Opcode(flags & 0xff); }
  constexpr uint32_t source(int operand) const {
    return sources >> operand * Source::kBits & ((1 << Source::kBits) - 1);
  }

  uint32_t flags, sources;
  uint32_t operands[kMaxArity];  // A first cell, or a number's bits.
  uint16_t saved;                // The result's first cell.
  uint8_t stored;                // Its tensor.
  uint8_t earlier_totals;
};

// How a tensor's elements move.
struct Access {
  enum : uint8_t {
    kHalfOctets = 1,  // Two quads at once.
    kFloatQuads = 2,
    kHalfQuads = 4,
    kBoolQuads = 8,
    kElements = 16,  // Any dtype, stride and alignment.
    kSingle = 32,    // One for the row.
  };
};

struct RowTensor {
  void* data;
  // What an offset gains from each turn of a loop over rows, less what the loops inside it gain in
  // that time. So it is a sum of quotients, and needs no remainders.
  uint32_t gains[kMaxRank - 1];
  uint32_t column_stride;
  uint32_t cell;  // An input's first.
  uint8_t access;
  bool is_reused;  // By other rows.
  DType dtype;
};

// A team of `members` threads takes a row. If it is too long for them, they take a window at a
// time, and run the code once for each total: as far as that total, and without the earlier ones.
struct RowGeometry {
  static constexpr int kHeldLevels = 3;  // Threads remember their place in this many loops.
  // A larger team that takes totals is a multiple of this, which leaves no thread idle at a length
  // of 768.
  static constexpr uint32_t kSegment = 16;

  uint32_t threads, cell_stride, rows, windows;
  Divisor members;
  uint32_t halves[2];    // Their lengths.
  uint32_t member_step;  // From a member's first quad to the next member's,
  uint32_t quad_step;    // and to its own second.
  float length, inverse_length;
  int levels;
  Divisor sizes[kMaxRank - 1];  // Of the loops over rows.
};

// The parts that every launch reads come first, so that they share the constant cache's lines.
struct RowArguments {
  RowGeometry geometry;
  int inputs, instructions;
  bool stages_elements;       // Whether an input cannot move in packs.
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
