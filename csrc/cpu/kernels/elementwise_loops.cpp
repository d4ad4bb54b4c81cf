#include "cpu/kernels/elementwise_loops.h"

#include "common/functors.h"
#include "cpu/math/math.h"

namespace rt::cpu::RT_ISA {
namespace {

// Cheap functors take two vectors a turn, or the loop itself would be their limit.
template <class Functor, bool Cheap, class T, size_t... Index>
[[gnu::flatten]] void loop(const Stream<T>* streams, int64_t rows, int64_t vectors) {
  constexpr int kLanes = Vec<T>::kLanes;
  const int64_t step[] = {streams[Index + 1].step...};
  for (int64_t row = 0; row < rows; ++row) {
    T* out = streams[0].data + row * streams[0].row_stride;
    const T* in[] = {streams[Index + 1].data + row * streams[Index + 1].row_stride...};
    for (T* const end = out + vectors / 2 * 2 * kLanes; Cheap && out != end; out += 2 * kLanes) {
      const Vec<T> first = Functor::apply(Vec<T>::load(in[Index])...);
      const Vec<T> second = Functor::apply(Vec<T>::load(in[Index] + step[Index])...);
      first.store(out);
      second.store(out + kLanes);
      ((in[Index] += 2 * step[Index]), ...);
    }
    for (T* const end = out + (Cheap ? vectors % 2 : vectors) * kLanes; out != end; out += kLanes) {
      Functor::apply(Vec<T>::load(in[Index])...).store(out);
      ((in[Index] += step[Index]), ...);
    }
  }
}

// For rows along which only input `Moving` changes: the others stay in registers.
template <class Functor, size_t Moving, class T, size_t... Index>
[[gnu::flatten]] void loop_with_constants(const Stream<T>* streams, int64_t rows, int64_t vectors) {
  constexpr int kLanes = Vec<T>::kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    const auto start = [&](size_t i) { return streams[i].data + row * streams[i].row_stride; };
    const Vec<T> constants[] = {Vec<T>::load(start(Index + 1))...};
    T* const out = start(0);
    const T* const in = start(Moving + 1);
#pragma GCC unroll 2
    for (int64_t i = 0; i < vectors * kLanes; i += kLanes) {
      Functor::apply((Index == Moving ? Vec<T>::load(in + i) : constants[Index])...).store(out + i);
    }
  }
}

template <class Functor, bool Cheap, class T, size_t... Index>
void choose_loop(const Stream<T>* streams, int64_t rows, int64_t vectors) {
  if constexpr (Cheap && std::is_same_v<T, float> && sizeof...(Index) > 1) {
    const auto moves_alone = [&](size_t moving) {
      return vectors > 0 && (((streams[Index + 1].step != 0) == (Index == moving)) && ...);
    };
    if (moves_alone(0)) return loop_with_constants<Functor, 0, T, Index...>(streams, rows, vectors);
    if constexpr (sizeof...(Index) == 2) {
      if (moves_alone(1))
        return loop_with_constants<Functor, 1, T, Index...>(streams, rows, vectors);
    }
  }
  loop<Functor, Cheap, T, Index...>(streams, rows, vectors);
}

template <class Functor, DTypeRule Rule, class T>
constexpr ElementwiseLoop<T> loop_for() {
  if constexpr (computes_in(Rule, lane_dtype<T>)) {
    return []<size_t... Index>(std::index_sequence<Index...>) {
      return choose_loop<Functor, Rule != DTypeRule::Math, T, Index...>;
    }(std::make_index_sequence<functors::kArity<Functor>>{});
  } else {
    return nullptr;
  }
}

}  // namespace

template <class T>
ElementwiseLoop<T> elementwise_loop(ElementwiseOp op) {
  static constexpr ElementwiseLoop<T> kLoops[] = {
#define RT_ROW(name, functor, rule, signature) loop_for<functors::functor, DTypeRule::rule, T>(),
      RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
  };
  return kLoops[static_cast<int>(op)];
}

template ElementwiseLoop<float> elementwise_loop(ElementwiseOp);
template ElementwiseLoop<double> elementwise_loop(ElementwiseOp);
template ElementwiseLoop<int32_t> elementwise_loop(ElementwiseOp);
template ElementwiseLoop<int64_t> elementwise_loop(ElementwiseOp);
template ElementwiseLoop<uint8_t> elementwise_loop(ElementwiseOp);

}  // namespace rt::cpu::RT_ISA
