#include "cpu/kernels/elementwise_loops.h"

#include "common/functors.h"
#include "cpu/math/math.h"

namespace rt::cpu::RT_LEVEL {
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

template <class Functor, DTypeRule Rule, class T>
constexpr ElementwiseLoop<T> loop_for() {
  if constexpr (computes_in(Rule, lane_dtype<T>)) {
    return []<size_t... Index>(std::index_sequence<Index...>) {
      return loop<Functor, Rule != DTypeRule::Math, T, Index...>;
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

}  // namespace rt::cpu::RT_LEVEL
