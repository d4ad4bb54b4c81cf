// Products of floats. Vectors and threads multiply in another order than torch does, so a partial
// product could leave the range where none of torch's would. Here none can: it is a double beside
// an exponent of its own.
#include "cpu/kernels/reduction_walk.h"
#include "cpu/math/representation.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

using V = Vec<double>;
using Bits = math::Bits<double>;
using Exponents = Vec<int64_t>;
constexpr int kLanes = V::kLanes, kBias = math::kExponentBias<double>;

// fraction * 2^exponent. Zeros, infinities and NaN are carried by the fraction.
struct Scaled {
  V fraction = 1;
  Exponents exponent = 0;

  // Moves the power of two of `x` to the exponent, and leaves between 2^-51 and 4.
  RT_INLINE V take_exponent(V x) {
    const Bits field = math::to_bits(x) & math::to_bits(V(math::kInfinity<double>));
    const Bits power = math::to_bits(min(bit_cast<double>(field), 0x1p1022));
    exponent = exponent + (bit_cast<int64_t>(power >> math::kFractionBits<double>) - kBias);
    return x * bit_cast<double>(math::to_bits(V(0x1p1023)) - power);
  }
  RT_INLINE void normalize() { fraction = take_exponent(fraction); }

  RT_INLINE void multiply(const Scaled& other) {
    fraction = fraction * other.fraction;
    exponent = exponent + other.exponent;
    normalize();
  }

  // This many factors of T keep a normalized fraction within the range of a double.
  template <class T>
  static constexpr int kSafeFactors = sizeof(T) == 4 ? 6 : 16;
  template <class T>
  RT_INLINE void multiply(V factor) {
    fraction = fraction * (sizeof(T) == 4 ? factor : take_exponent(factor));
  }

  // Of a normalized number. Its power of two is applied in two steps, each a normal number.
  V value() const {
    const Exponents total = min(max(exponent, -2 * (kBias - 1)), 2 * (kBias - 1));
    const Bits biased = bit_cast<uint64_t>(total + 2 * kBias), half = biased >> 1;
    return fraction * math::power_of_two<double>(half) * math::power_of_two<double>(biased - half);
  }
};

template <class T>
RT_INLINE V load_doubles(const T* x) {
  RawVector<T, kLanes> narrow;
  std::memcpy(&narrow, x, sizeof(narrow));
#if defined(RT_X86) && defined(__AVX2__)
  // GCC would convert half a vector at a time.
  if constexpr (sizeof(T) == 4) return RT_X86(cvtps, pd)(narrow);
#endif
  return __builtin_convertvector(narrow, V::Raw);
}

// Fewer than a vector of them, and ones after.
template <class T>
RT_INLINE V load_doubles(const T* x, int count) {
  T padded[Vec<T>::kLanes];
  load_partial(x, count, 1).store(padded);
  return load_doubles(padded);
}

// Multiplies each of `Chains` totals by `steps` vectors.
template <class T, int Chains, class Load>
inline void multiply_chains(Scaled* totals, int64_t steps, const Load& load) {
  constexpr int kSafe = Scaled::kSafeFactors<T>;
  for (int64_t first = 0; first < steps; first += kSafe) {
    const int64_t last = std::min(steps, first + kSafe);
    for (int64_t step = first; step < last; ++step) {
      unrolled<Chains>([&](int i) { totals[i].multiply<T>(load(step, i)); });
    }
    unrolled<Chains>([&](int i) { totals[i].normalize(); });
  }
}

template <class T>
class Product {
  using Strip = ReductionWalk::Strip;
  static constexpr int kChains = 4;

 public:
  struct Totals {
    alignas(64) double fractions[ReductionWalk::kStrip + 8];
    alignas(64) int64_t exponents[ReductionWalk::kStrip + 8];

    RT_INLINE Scaled at(int64_t i) const {
      return {V::load(fractions + i), Exponents::load(exponents + i)};
    }
    RT_INLINE void set(int64_t i, const Scaled& x) {
      x.fraction.store(fractions + i);
      x.exponent.store(exponents + i);
    }
  };

  explicit Product(const ReduceTask& task) : out_(task.out), walk_(task, kLanes) {}

  void run() { walk_.run(*this); }

  void reduce(Totals& totals, const Strip& strip, int64_t first_block, int64_t last_block) const {
    for (int64_t i = 0; i < strip.columns + kLanes; i += kLanes) totals.set(i, {});
    for (int64_t block = first_block; block < last_block; ++block) {
      bool along_rows = false;
      const auto along = [&](int64_t column, const T* x, int64_t count) {
        const Scaled row = multiply_row(x, count);
        totals.fractions[column] *= fold_lanes(row.fraction, [](V a, V b) { return a * b; });
        totals.exponents[column] += sum_lanes(row.exponent);
        along_rows = true;
      };
      const auto across = [&](const T* x, int64_t stride, int64_t rows) {
        multiply_columns(totals, x, stride, rows, strip.columns);
      };
      walk_.read<T, 2 * Scaled::kSafeFactors<float>>(strip, block, along, across,
                                                     [](int64_t) { return 1; });
      for (int64_t i = 0; along_rows && i < strip.columns; i += kLanes) {
        Scaled total = totals.at(i);
        total.normalize();
        totals.set(i, total);
      }
    }
  }

  void merge(Totals& totals, const Totals& more, int64_t first, int64_t count) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      Scaled total = totals.at(i);
      total.multiply(more.at(first + i));
      totals.set(i, total);
    }
  }

  void finish(Totals& totals, const Strip& strip) const {
    for (int64_t i = 0; i < strip.width; i += kLanes) {
      totals.at(i).value().store(totals.fractions + i);
    }
    copy_tile(walk_.output_tile(out_, strip), Tile::of(totals.fractions), 1, strip.width);
  }

 private:
  // The lanes remain to be multiplied.
  [[gnu::flatten]] static Scaled multiply_row(const T* x, int64_t count) {
    // In a shorter row, joining the chains would take longer than waiting for one.
    constexpr int kStep = kChains * kLanes, kLongRow = 4 * kStep;
    Scaled totals[kChains];
    int64_t i = 0;
    if (count >= kLongRow) {
      multiply_chains<T, kChains>(totals, count / kStep, [&](int64_t step, int chain) {
        return load_doubles(x + step * kStep + chain * kLanes);
      });
      totals[0].multiply(totals[1]), totals[2].multiply(totals[3]), totals[0].multiply(totals[2]);
      i = count / kStep * kStep;
    } else if (count > (Scaled::kSafeFactors<T> - 1) * kLanes) {
      multiply_chains<T, 1>(totals, count / kLanes,
                            [&](int64_t step, int) { return load_doubles(x + step * kLanes); });
      i = count / kLanes * kLanes;
    }
    for (; i + kLanes <= count; i += kLanes) totals[0].multiply<T>(load_doubles(x + i));
    if (i < count) totals[0].multiply<T>(load_doubles(x + i, count - i));
    totals[0].normalize();
    return totals[0];
  }

  [[gnu::flatten]] static void multiply_columns(Totals& totals, const T* x, int64_t stride,
                                                int64_t rows, int64_t cols) {
    constexpr int kAhead = 64;  // Along each row. It measured faster than fetching the next rows.
    const auto multiply = [&]<int Chains>(int64_t col, const auto& load) {
      Scaled chains[Chains];
      unrolled<Chains>([&](int i) { chains[i] = totals.at(col + i * kLanes); });
      multiply_chains<T, Chains>(chains, rows, [&](int64_t row, int i) {
        const T* const at = x + row * stride + col + i * kLanes;
        if (Chains > 1 && i * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(at + kAhead);
        return load(at);
      });
      unrolled<Chains>([&](int i) { totals.set(col + i * kLanes, chains[i]); });
    };
    const auto whole = [](const T* at) { return load_doubles(at); };
    int64_t col = 0;
    for (; col + kChains * kLanes <= cols; col += kChains * kLanes)
      multiply.template operator()<kChains>(col, whole);
    for (; col + kLanes <= cols; col += kLanes) multiply.template operator()<1>(col, whole);
    if (col < cols)
      multiply.template operator()<1>(col,
                                      [&](const T* at) { return load_doubles(at, cols - col); });
  }

  const Tensor& out_;
  const ReductionWalk walk_;
};

}  // namespace

void multiply_out(const ReduceTask& task) {
  with_float_type(task.compute, [&]<class T> { Product<T>(task).run(); });
}

}  // namespace rt::cpu::RT_ISA
