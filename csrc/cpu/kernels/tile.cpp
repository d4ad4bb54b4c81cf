#include "cpu/kernels/tile.h"

#include "cpu/simd/memory.h"
#include "cpu/simd/transpose.h"

namespace rt::cpu::RT_ISA {
namespace {

// The plain loops in this file are left to the compiler to vectorize: see CMakeLists.txt.

template <class To, class From>
void convert_rows(const Tile& target, const Tile& source, int64_t rows, int64_t cols) {
  // A bool is read as a byte, so that the loop vectorizes and any non-zero byte counts as true.
  using Stored = std::conditional_t<std::is_same_v<From, bool>, uint8_t, From>;
  constexpr int kLanes = Vec<float>::kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    To* __restrict to = target.as<To>() + row * target.row_stride;
    const Stored* __restrict from = source.as<Stored>() + row * source.row_stride;
    int64_t i = 0;
    if constexpr (std::is_same_v<To, float> && is_half(dtype_of<From>)) {
#pragma GCC unroll 4
      for (; i + kLanes <= cols; i += kLanes) load_widened(from + i).store(to + i);
    } else if constexpr (std::is_same_v<To, Float16> && std::is_same_v<From, float>) {
#pragma GCC unroll 4
      for (; i + kLanes <= cols; i += kLanes) store_narrowed(Vec<float>::load(from + i), to + i);
    }
#pragma GCC unroll 2
    for (; i < cols; ++i) {
      if constexpr (std::is_same_v<From, bool>) {
        to[i] = cast<To>(std::min<Stored>(from[i], 1));
      } else {
        to[i] = cast<To>(from[i]);
      }
    }
  }
}

using Converter = void (*)(const Tile&, const Tile&, int64_t, int64_t);

// Null between a half type and anything but float, which goes through float.
constexpr auto kConverters = [] {
  std::array<std::array<Converter, kDTypeCount>, kDTypeCount> table{};
  for (int to = 0; to < kDTypeCount; ++to) {
    for (int from = 0; from < kDTypeCount; ++from) {
      with_type(DType(to), [&]<class To> {
        with_type(DType(from), [&]<class From> {
          constexpr bool kHalf = is_half(dtype_of<To>) || is_half(dtype_of<From>);
          constexpr bool kFloat = std::is_same_v<To, float> || std::is_same_v<From, float>;
          if constexpr (!std::is_same_v<To, From> && (!kHalf || kFloat)) {
            table[to][from] = convert_rows<To, From>;
          }
        });
      });
    }
  }
  return table;
}();

// For at least one vector's worth. The last vector overlaps the one before it.
template <class T, class Source>
RT_INLINE void store_row(T* to, int64_t count, Source source) {
  constexpr int kLanes = Vec<T>::kLanes;
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int j = 0; j < 4 * kLanes; j += kLanes) source(i + j).store(to + i + j);
  }
  for (; i < count; i += kLanes) {
    const int64_t at = std::min(i, count - kLanes);
    source(at).store(to + at);
  }
}

template <class T>
RT_INLINE void move_row(T* __restrict to, const T* __restrict from, int64_t stride, int64_t count) {
  constexpr int kLanes = Vec<T>::kLanes;
  if (stride == 0 && count >= kLanes) {
    store_row(to, count, [value = Vec<T>(*from)](int64_t) { return value; });
  } else if (stride == 1 && count >= kLanes) {
    store_row(to, count, [from](int64_t i) { return Vec<T>::load(from + i); });
  } else if (stride == 2) {
    for (int64_t i = 0; i < count; ++i) to[i] = from[2 * i];
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
  }
}

// T is any type of the elements' size.
template <class T>
void move_tile(const Tile& target, const Tile& source, int64_t rows, int64_t cols) {
  T* const to = target.as<T>();
  const T* const from = source.as<T>();
  const int64_t to_row = target.row_stride, to_col = target.col_stride;
  const int64_t from_row = source.row_stride, from_col = source.col_stride;
  constexpr int kSide = kSquareSide<T>;

  if (to_col == 1 && from_row == 1 && from_col > 1 && rows >= kSide && cols >= kSide) {
    // The last squares overlap those before them.
    const auto square = [=](int64_t row, int64_t col) __attribute__((always_inline)) {
      const int64_t i = std::min(row, rows - kSide), j = std::min(col, cols - kSide);
      transpose_square(to + i * to_row + j, to_row, from + j * from_col + i, from_col);
    };
    // The side whose rows lie further apart is gone through in order, and so is a narrow target.
    const bool by_target_rows = to_row > from_col || cols <= 2 * kSide;
    const int64_t outer = by_target_rows ? rows : cols, inner = by_target_rows ? cols : rows;
    for (int64_t a = 0; a < outer; a += kSide) {
      for (int64_t b = 0; b < inner; b += kSide)
        square(by_target_rows ? a : b, by_target_rows ? b : a);
    }
  } else if (to_col == 1 && (cols >= 4 || rows <= cols)) {
    for (int64_t i = 0; i < rows; ++i)
      move_row(to + i * to_row, from + i * from_row, from_col, cols);
  } else if (rows > cols) {
    move_tile<T>(target.transposed(), source.transposed(), cols, rows);
  } else {
    for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < cols; ++j)
        to[i * to_row + j * to_col] = from[i * from_row + j * from_col];
    }
  }
}

// Splits a conversion that no single loop does into two steps, through a block in the L1 cache.
// A block is converted in the layout it arrives in, so that it is transposed as floats.
void copy_in_steps(const Tile& target, const Tile& source, int64_t rows, int64_t cols,
                   bool direct) {
  constexpr int64_t kBlockElements = 1024;
  alignas(64) std::byte block[kBlockElements * sizeof(double)];
  const bool by_columns = source.row_stride == 1 && source.col_stride != 1 && rows > 1;
  const bool widening = size_of(target.dtype) > size_of(source.dtype);
  const bool convert_first = by_columns ? widening : source.col_stride == 1;
  const DType dtype = !direct ? DType::Float32 : convert_first ? target.dtype : source.dtype;

  const int64_t block_rows = by_columns ? std::min<int64_t>(rows, 64) : 1;
  const int64_t width = std::min(cols, kBlockElements / block_rows);
  const int64_t height = by_columns ? block_rows : kBlockElements / width;
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t col = 0; col < cols; col += width) {
      const int64_t m = std::min(height, rows - row), n = std::min(width, cols - col);
      const Tile staged =
          by_columns && convert_first ? Tile{block, dtype, 1, m} : Tile{block, dtype, n, 1};
      copy_tile(staged, source.at(row, col), m, n);
      copy_tile(target.at(row, col), staged, m, n);
    }
  }
}

}  // namespace

void copy_tile(Tile target, Tile source, int64_t rows, int64_t cols) {
  if (rows == 0 || cols == 0) return;
  if (rows > 1 && (cols == 1 || (target.col_stride != 1 && target.row_stride == 1))) {
    target = target.transposed();
    source = source.transposed();
    std::swap(rows, cols);
  }
  if (target.row_stride == cols * target.col_stride &&
      source.row_stride == cols * source.col_stride) {
    cols *= std::exchange(rows, 1);
  }
  if (cols == 1) target.col_stride = source.col_stride = 1;

  if (target.dtype == source.dtype) {
    switch (size_of(target.dtype)) {
      case 1: return move_tile<uint8_t>(target, source, rows, cols);
      case 2: return move_tile<int16_t>(target, source, rows, cols);
      case 4: return move_tile<int32_t>(target, source, rows, cols);
      default: return move_tile<int64_t>(target, source, rows, cols);
    }
  }
  const Converter convert = kConverters[int(target.dtype)][int(source.dtype)];
  if (convert && target.col_stride == 1 && source.col_stride == 1) {
    return convert(target, source, rows, cols);
  }
  copy_in_steps(target, source, rows, cols, convert != nullptr);
}

}  // namespace rt::cpu::RT_ISA
