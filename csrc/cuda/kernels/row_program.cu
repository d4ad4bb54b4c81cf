// Interprets the code of row_arguments.cuh. All threads follow the same instructions, and each
// instruction's decoding is shared by 16 elements.
#include "cuda/kernels/elementwise.cuh"
#include "cuda/kernels/row_totals.cuh"

namespace rt::cuda {

// The functors that only instructions have.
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
using enum Instruction::Flag;

template <int Count>
RT_DEVICE void round_result(float (&values)[Count], const Instruction& instruction) {
  if (instruction.flags & kToBFloat16) {
    // As the upper half of a pair, it is a float already.
#pragma unroll
    for (float& x : values) x = __uint_as_float(Pack<BFloat16, 2>::of({0, x}).words[0]);
  } else if (instruction.flags & kToFloat16) {
    const auto pack = Pack<Float16, Count>::of(values);
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = pack[i];
  }
}

RT_DEVICE void rotate_half(Values& values) {
#pragma unroll
  for (int i = 0; i < kHeld / 2; ++i) {
    const float first = values[i];
    values[i] = -values[i + kHeld / 2];
    values[i + kHeld / 2] = first;
  }
}

class Machine {
 public:
  RT_DEVICE explicit Machine(const RowArguments& arguments)
      : arguments_(arguments), thread_(arguments) {}

  RT_DEVICE void run() {
#pragma unroll 1
    do {
      thread_.stage(arguments_);
    } while (thread_.move_on(run_code()));
  }

 private:
  // Those of these that give a bool give false at a total which needs the other windows.
  RT_DEVICE bool run_code() {
    Values values = {};
    int at = 0;
#pragma unroll 1
    do {
      const Instruction instruction = arguments_.code[at];
      if (instruction.flags & kByQuads) {
        run_by_quads(arguments_.code[at]);
        continue;
      }
      if (instruction.source(0)) thread_.cells.read(values, instruction, 0);
      if (instruction.flags & kRotates) rotate_half(values);
      if (instruction.flags & kIsBinary) {
        run_binary(values, instruction);
      } else if (!(instruction.flags & kNormalizes ? normalize(values, instruction)
                                                   : run_unary(values, instruction))) {
        return false;
      }
      round_result(values, instruction);
      if (instruction.flags & kSaves)
        thread_.cells.save(instruction.saved, values, instruction.flags & kIsSingle);
      if (instruction.flags & kStores)
        thread_.store(arguments_.tensors[instruction.stored], values);
    } while (++at < arguments_.instructions);
    return true;
  }

  RT_DEVICE bool run_unary(Values& values, const Instruction& instruction) {
    switch (int(instruction.opcode())) {
#define RT_ROW(name, functor, rule, signature) \
  case int(ElementwiseOp::name): apply_unary<ElementwiseOp::name, functors::functor>(values); break;
      RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
      case int(Opcode::Softmax): return softmax(values, instruction);
      case int(Opcode::Sum):
      case int(Opcode::Mean): return reduce<SumFold>(values, instruction);
      case int(Opcode::Max): return reduce<ExtremeFold<true>>(values, instruction);
      case int(Opcode::Min): return reduce<ExtremeFold<false>>(values, instruction);
    }
    return true;
  }

  template <ElementwiseOp Op, class Functor>
  static RT_DEVICE void apply_unary(Values& values) {
    if constexpr (is_unrolled(Op) && functors::kArity<Functor> == 1) {
      using enum ElementwiseOp;
      using Number = std::conditional_t<Op == sigmoid || Op == silu || Op == gelu_tanh,
                                        Logistic<Op == gelu_tanh>, Float>;
#pragma unroll
      for (float& x : values) x = Functor::apply(Number(x)).value;
    }
  }

  RT_DEVICE void run_binary(Values& values, const Instruction& instruction) const {
    Values second;
    thread_.cells.read(second, instruction, 1);
    if (instruction.flags & kMultiplies)
      return apply_binary<functors::Multiply>(values, second, instruction);
    if (instruction.flags & kAdds) return apply_binary<Plus>(values, second, instruction);
    switch (int(instruction.opcode())) {
#define RT_ROW(name, functor, rule, signature)                                               \
  case int(ElementwiseOp::name):                                                             \
    return apply_binary<functors::functor, is_unrolled(ElementwiseOp::name)>(values, second, \
                                                                             instruction);
      RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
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
    for (int quad = 0; quad < (instruction.flags & kIsSingle ? 1 : kQuads); ++quad) {
      float values[kMaxArity][kQuad] = {};
#pragma unroll
      for (int i = 0; i < kMaxArity; ++i) {
        if (!instruction.source(i)) break;
        thread_.cells.read(values[i], instruction, i, quad * kQuad);
      }
      apply_operation<1>(ElementwiseOp(instruction.opcode()), values);
      round_result(values[0], instruction);
      thread_.cells.save(instruction.saved + quad, values[0]);
    }
  }

  template <class Fold>
  RT_DEVICE bool reduce(Values& values, const Instruction& instruction) {
    float total = thread_.own_part<Fold>(values);
    if (!thread_.complete<Fold>(total, instruction.earlier_totals)) return false;
    if (instruction.opcode() == Opcode::Mean) total /= arguments_.geometry.length;
#pragma unroll
    for (float& x : values) x = total;
    return true;
  }

  RT_DEVICE bool softmax(Values& values, const Instruction& instruction) {
    float largest = thread_.own_part<LargestNumberFold>(values);
    if (!thread_.complete<LargestNumberFold>(largest, instruction.earlier_totals)) return false;
#pragma unroll
    for (float& x : values) x = expf(x - largest);
    float total = thread_.own_part<SumFold>(values);
    if (!thread_.complete<SumFold>(total, instruction.earlier_totals + 1)) return false;
    const float scale = 1 / total;
#pragma unroll
    for (float& x : values) x *= scale;
    return true;
  }

  // The variance has a total of its own, so that a large mean cannot cancel it away.
  RT_DEVICE bool normalize(Values& values, const Instruction& instruction) {
    const bool centers = instruction.opcode() == Opcode::LayerNorm;
    const float epsilon = __uint_as_float(instruction.operands[1]);
    if (instruction.flags & kIsSingle) {  // It counts as a row of one element.
      const float x = centers ? values[0] - values[0] : values[0];
#pragma unroll
      for (float& value : values) value = x * rsqrtf(fmaf(x, x, epsilon));
      return true;
    }
    if (centers) {
      float sum = thread_.own_part<SumFold>(values);
      if (!thread_.complete<SumFold>(sum, instruction.earlier_totals)) return false;
      const float mean = sum / arguments_.geometry.length;
#pragma unroll
      for (float& x : values) x -= mean;
    }
    float squares = thread_.own_part<SquareFold>(values);
    if (!thread_.complete<SumFold>(squares, instruction.earlier_totals + centers)) return false;
    const float scale = rsqrtf(fmaf(squares, arguments_.geometry.inverse_length, epsilon));
#pragma unroll
    for (float& x : values) x *= scale;
    return true;
  }

  const RowArguments& arguments_;
  RowMember thread_;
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
