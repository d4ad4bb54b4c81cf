// Interprets the code of row_arguments.cuh. All threads follow the same instructions, and each
// instruction's decoding is shared by 16 elements.
#include "cuda/kernels/elementwise.cuh"
#include "cuda/kernels/row_thread.cuh"
#include "cuda/kernels/team.cuh"

namespace rt::cuda {

// The functors of the opcodes of these names.
struct Plus {
  template <class V>
  static RT_DEVICE V apply(V a, V b) {
    return a + b;
  }
};
struct Minus {
  template <class V>
  static RT_DEVICE V apply(V a, V b) {
    return a - b;
  }
};
struct Unless {
  template <class V>
  static RT_DEVICE V apply(V otherwise, V chosen, V condition) {
    return functors::Where::apply(condition, chosen, otherwise);
  }
};

namespace {

using Values = float[kHeld];

template <class Half, int Count>
RT_DEVICE void round_to(float (&values)[Count]) {
  const auto pack = Pack<Half, Count>::of(values);
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = pack[i];
}

template <int Count>
RT_DEVICE void round_result(float (&values)[Count], const Instruction& instruction) {
  if (instruction.rounding == DType::BFloat16) {
    round_to<BFloat16>(values);
  } else if (instruction.rounding == DType::Float16) {
    round_to<Float16>(values);
  }
}

// A total of a row: each element joins a thread's part, and the parts are combined.
struct Sum {
  static constexpr float kIdentity = 0;
  static RT_DEVICE float combine(float a, float b) { return a + b; }
  static RT_DEVICE float add(float part, float x) { return part + x; }
};
struct SquareSum : Sum {
  static RT_DEVICE float add(float part, float x) { return fmaf(x, x, part); }
};
template <bool Largest>
struct Extreme {
  static constexpr float kIdentity = Largest ? -INFINITY : INFINITY;
  static RT_DEVICE float combine(float a, float b) {
    return (Largest ? a > b : a < b) || a != a ? a : b;
  }
  static RT_DEVICE float add(float part, float x) { return combine(part, x); }
};

class Machine {
 public:
  RT_DEVICE explicit Machine(const RowArguments& arguments)
      : arguments_(arguments), thread_(arguments.geometry) {}

  RT_DEVICE void run() {
#pragma unroll 1
    while (true) {
      thread_.stage(arguments_.tensors, arguments_.inputs);
      const bool reached_end = run_code();
      if (++window_ < arguments_.geometry.windows) {
        thread_.move_by(1);
      } else if (reached_end) {
        return;
      } else {
        thread_.move_by(1 - window_);
        window_ = 0;
      }
    }
  }

 private:
  // Those of these that give a bool give false at a total which needs the other windows.
  RT_DEVICE bool run_code() {
    Values values = {};
#pragma unroll 1
    for (int at = 0; at < arguments_.instructions; ++at) {
      const Instruction& instruction = arguments_.code[at];
      if (instruction.form == Instruction::Form::Binary) {
        run_binary(values, instruction);
      } else if (instruction.form == Instruction::Form::Unary) {
        if (!run_unary(values, instruction)) return false;
      } else {
        run_by_quads(instruction);
        continue;
      }
      round_result(values, instruction);
      if (instruction.saved == Instruction::kUnsaved) continue;
      instruction.is_single ? thread_.cells.save_single(instruction.saved, values[0])
                            : thread_.cells.save(instruction.saved, values);
    }
    return true;
  }

  RT_DEVICE void read_first(Values& values, const Instruction& instruction) const {
    if (instruction.sources[0] != Source::Accumulator) thread_.cells.read(values, instruction, 0);
  }

  RT_DEVICE bool run_unary(Values& values, const Instruction& instruction) {
    read_first(values, instruction);
    switch (int(instruction.opcode)) {
#define RT_ROW(name, functor, rule, signature) \
  case int(ElementwiseOp::name): apply_unary<ElementwiseOp::name, functors::functor>(values); break;
      RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
      case int(Opcode::Store): thread_.store(arguments_.tensors[instruction.index], values); break;
      case int(Opcode::Sum):
      case int(Opcode::Mean): return reduce<Sum>(values, instruction);
      case int(Opcode::Max): return reduce<Extreme<true>>(values, instruction);
      case int(Opcode::Min): return reduce<Extreme<false>>(values, instruction);
      case int(Opcode::LayerNorm):
      case int(Opcode::RmsNorm): return normalize(values, instruction);
      case int(Opcode::RotateHalf):
#pragma unroll
        for (int i = 0; i < kHeld / 2; ++i) {
          const float first = values[i];
          values[i] = -values[i + kHeld / 2];
          values[i + kHeld / 2] = first;
        }
    }
    return true;
  }

  template <ElementwiseOp Op, class Functor>
  static RT_DEVICE void apply_unary(Values& values) {
    if constexpr (is_unrolled(Op) && functors::kArity<Functor> == 1) {
#pragma unroll
      for (float& x : values) x = Functor::apply(Float(x)).value;
    }
  }

  RT_DEVICE void run_binary(Values& values, const Instruction& instruction) const {
    Values second;
    if (instruction.sources[1] == Source::Accumulator) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) second[i] = values[i];
    } else {
      thread_.cells.read(second, instruction, 1);
    }
    read_first(values, instruction);
    switch (int(instruction.opcode)) {
#define RT_ROW(name, functor, rule, signature)                                               \
  case int(ElementwiseOp::name):                                                             \
    return apply_binary<functors::functor, is_unrolled(ElementwiseOp::name)>(values, second, \
                                                                             instruction);
      RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
      case int(Opcode::Plus): return apply_binary<Plus>(values, second, instruction);
      case int(Opcode::Minus): return apply_binary<Minus>(values, second, instruction);
      case int(Opcode::Unless): return apply_binary<Unless>(values, second, instruction);
    }
  }

  template <class Functor, bool IsUnrolled = true>
  RT_DEVICE void apply_binary(Values& values, const Values& second,
                              const Instruction& instruction) const {
    if constexpr (IsUnrolled && functors::kArity<Functor> == 2) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        values[i] = Functor::apply(Float(values[i]), Float(second[i])).value;
    } else if constexpr (IsUnrolled && functors::kArity<Functor> == 3) {
      apply_ternary<Functor>(values, second, instruction);
    }
  }

  // The third operand comes in two parts, for want of registers.
  template <class Functor>
  RT_DEVICE void apply_ternary(Values& values, const Values& second,
                               const Instruction& instruction) const {
#pragma unroll
    for (int first = 0; first < kHeld; first += kHeld / 2) {
      float third[kHeld / 2];
      thread_.cells.read(third, instruction, 2, first);
#pragma unroll
      for (int i = 0; i < kHeld / 2; ++i) {
        float& x = values[first + i];
        x = Functor::apply(Float(x), Float(second[first + i]), Float(third[i])).value;
      }
    }
  }

  RT_DEVICE void run_by_quads(const Instruction& instruction) const {
#pragma unroll 1
    for (int quad = 0; quad < (instruction.is_single ? 1 : kQuads); ++quad) {
      float values[kMaxArity][kQuad] = {};
#pragma unroll
      for (int i = 0; i < kMaxArity; ++i) {
        if (instruction.sources[i] == Source::None) break;
        thread_.cells.read(values[i], instruction, i, quad * kQuad);
      }
      apply_operation<1>(ElementwiseOp(instruction.opcode), values);
      round_result(values[0], instruction);
      thread_.cells.save(instruction.saved + quad, values[0]);
    }
  }

  template <class Fold>
  RT_DEVICE bool reduce(Values& values, const Instruction& instruction) {
    float total = own_part<Fold>(values);
    if (!complete<Fold>(total, instruction.index)) return false;
    if (instruction.opcode == Opcode::Mean) total /= arguments_.geometry.length;
#pragma unroll
    for (float& x : values) x = total;
    return true;
  }

  // The variance has a total of its own, so that a large mean cannot cancel it away. A value that
  // is one for the row counts as a row of one element.
  RT_DEVICE bool normalize(Values& values, const Instruction& instruction) {
    const bool is_single = instruction.is_single;
    const float length = is_single ? 1 : arguments_.geometry.length;
    const auto part = [&]<class Fold> {
      if (!is_single) return own_part<Fold>(values);
      return thread_.starts_row() ? Fold::add(0, values[0]) : 0;
    };
    uint32_t index = instruction.index;
    if (instruction.opcode == Opcode::LayerNorm) {
      float sum = part.template operator()<Sum>();
      if (!complete<Sum>(sum, index++)) return false;
      const float mean = sum / length;
#pragma unroll
      for (float& x : values) x -= mean;
    }
    float squares = part.template operator()<SquareSum>();
    if (!complete<Sum>(squares, index)) return false;
    const float scale = 1 / sqrtf(squares / length + __uint_as_float(instruction.operands[1]));
#pragma unroll
    for (float& x : values) x *= scale;
    return true;
  }

  template <class Fold>
  RT_DEVICE float own_part(const Values& values) const {
    float part = Fold::kIdentity;
    if (thread_.is_full()) {
#pragma unroll
      for (float x : values) part = Fold::add(part, x);
    } else if (thread_.inside(0) > 0) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i % kQuad < thread_.inside(i / kQuad)) part = Fold::add(part, values[i]);
      }
    }
    return part;
  }

  // Turns the thread's part of total number `index` into the whole.
  template <class Fold>
  RT_DEVICE bool complete(float& total, uint32_t index) {
    const uint32_t windows = arguments_.geometry.windows,
                   cell = arguments_.first_total_cell + index;
    if (windows > 1) {
      if (index < complete_totals_) return total = thread_.cells.single(cell), true;
      if (window_ > 0) total = Fold::combine(thread_.cells.single(cell), total);
    }
    if (window_ + 1 == windows) {
      total = combined_in_team<Fold>(total);
      if (windows == 1) return true;
      ++complete_totals_;
    }
    thread_.cells.save_single(cell, total);
    return false;
  }

  // Unlike a Team, this one may have any number of warps.
  template <class Fold>
  RT_DEVICE float combined_in_team(float part) const {
    const Divisor& members = arguments_.geometry.members;
    const auto exchange = [&](uint32_t distance) {
      const uint32_t other = __shfl_xor_sync(0xffffffff, __float_as_uint(part), distance);
      part = Fold::combine(part, __uint_as_float(other));
    };
    if (members.value < kWarpThreads) {
#pragma unroll 1
      for (uint32_t distance = 1; distance < members.value; distance *= 2) exchange(distance);
      return part;
    }
#pragma unroll
    for (uint32_t distance = 1; distance < kWarpThreads; distance *= 2) exchange(distance);
    if (members.value == kWarpThreads) return part;

    __shared__ float posted[kMostRowThreads / kWarpThreads];
    const uint32_t warps = members.value / kWarpThreads, lane = threadIdx.x % kWarpThreads;
    if (lane == 0) posted[threadIdx.x / kWarpThreads] = part;
    __syncthreads();
    part = lane < warps ? posted[members.divide(threadIdx.x) * warps + lane] : Fold::kIdentity;
    __syncthreads();
#pragma unroll
    for (uint32_t distance = 1; distance < kWarpThreads; distance *= 2) exchange(distance);
    return part;
  }

  const RowArguments& arguments_;
  RowThread thread_;
  uint32_t window_ = 0, complete_totals_ = 0;
};

__global__ void __launch_bounds__(kMostRowThreads)
    run_rows(const __grid_constant__ RowArguments arguments) {
  Machine(arguments).run();
}

}  // namespace

void GpuKernels::run(const RowProgramTask& task) const {
  const RowPlan plan(task);
  launch_kernel(Gpu::of(task.out), run_rows, dim3(plan.blocks), plan.arguments.geometry.threads,
                plan.arguments, plan.shared_bytes);
}

}  // namespace rt::cuda
