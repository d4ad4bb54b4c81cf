// One thread's part of a row: where its elements lie, and how they reach and leave its registers.
#pragma once

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/row_arguments.cuh"
#include "cuda/kernels/shared_memory.cuh"

namespace rt::cuda {

// The calling thread's cells. Those of neighbouring threads lie side by side, in different banks.
class Cells {
 public:
  RT_DEVICE explicit Cells(const RowGeometry& geometry)
      : geometry_(geometry), own_(dynamic_shared_memory(threadIdx.x * kCellBytes)) {}

  // Counts bytes from the start of cell `first`, through the cells that follow it.
  RT_DEVICE char* at(uint32_t first, uint32_t byte = 0) const {
    return own_ + first * geometry_.cell_stride + byte / kCellBytes * geometry_.cell_stride +
           byte % kCellBytes;
  }

  RT_DEVICE float single(uint32_t cell) const { return (*reinterpret_cast<Floats*>(at(cell)))[0]; }
  RT_DEVICE void save_single(uint32_t cell, float x) const { save(cell, {x, x, x, x}); }

  template <int Count>
  RT_DEVICE void save(uint32_t first, const float (&values)[Count], bool is_single = false) const {
#pragma unroll
    for (int i = 0; i < Count; i += kQuad) {
      *reinterpret_cast<Floats*>(at(first, i * sizeof(float))) =
          Floats::of({values[i], values[i + 1], values[i + 2], values[i + 3]});
      if (is_single) break;
    }
  }

  // `Count` of an operand's elements, from number `first` on. It is not the accumulator.
  template <int Count>
  RT_DEVICE void read(float (&values)[Count], const Instruction& instruction, int index,
                      uint32_t first = 0) const {
    const uint32_t source = instruction.source(index);
    const uint32_t operand = instruction.operands[index];
    if (source & Source::kBFloat16s) return read_as<BFloat16>(values, operand, first);
    if (source & Source::kFloat16s) return read_as<Float16>(values, operand, first);
    if (source & Source::kFloats) return read_as<float>(values, operand, first);
    if (source & Source::kBools) return read_as<bool>(values, operand, first);
    const float value = source & Source::kSingle ? single(operand) : __uint_as_float(operand);
#pragma unroll
    for (float& x : values) x = value;
  }

 private:
  using Floats = Pack<float, kQuad>;

  template <class T, int Count>
  RT_DEVICE void read_as(float (&values)[Count], uint32_t cell, uint32_t first) const {
    constexpr int kWidth = std::min<int>(Count, kCellBytes / sizeof(T));
#pragma unroll
    for (int start = 0; start < Count; start += kWidth) {
      const auto pack = *reinterpret_cast<Pack<T, kWidth>*>(at(cell, (first + start) * sizeof(T)));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[start + i] = pack[i];
    }
  }

  const RowGeometry& geometry_;
  char* const own_;
};

// A thread past the last row has no elements, but it runs, since its team may meet.
class RowThread {
 public:
  RT_DEVICE explicit RowThread(const RowGeometry& geometry) : cells(geometry), geometry_(geometry) {
    const uint32_t thread = blockIdx.x * geometry.threads + threadIdx.x;
    uint32_t row = geometry.members.divide(thread);
    column_ = (thread - row * geometry.members.value) * geometry.member_step;
    if (row >= geometry.rows) row = 0, column_ = kPastAnyRow;
    turns_[0] = row;
#pragma unroll
    for (int level = 1; level < kHeldLevels; ++level)
      turns_[level] = geometry.sizes[level - 1].divide(turns_[level - 1]);
  }

  RT_DEVICE void move_by(int windows) {
    column_ += windows * geometry_.members.value * (kHeld / 2);
  }

  RT_DEVICE bool starts_row() const { return column_ == 0; }

  // Whether the thread has every element, or else how many of a quad's. That may exceed four.
  RT_DEVICE bool is_full() const { return inside(kQuads - 1) >= kQuad; }
  RT_DEVICE int inside(int quad) const {
    return geometry_.halves[quad / 2] - (column_ + quad % 2 * geometry_.quad_step);
  }

  // All copies are under way before the first load that must be waited for. A quad outside the row
  // gets the row's first elements, so that it needs no branch.
  RT_DEVICE void stage(const RowArguments& arguments) const {
    uint32_t columns[kQuads];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad)
      columns[quad] = inside(quad) > 0 ? column_of(quad) : 0;
#pragma unroll 1
    for (int i = 0; i < arguments.inputs; ++i) {
      const RowTensor& input = arguments.tensors[i];
      const uint32_t start = start_of(input);
      if (input.access & Access::kHalfOctets) {
        copy_packs<Float16, 2 * kQuad>(input, start, columns);
      } else if (input.access & Access::kFloatQuads) {
        copy_packs<float, kQuad>(input, start, columns);
      } else if (input.access & Access::kHalfQuads) {
        copy_packs<Float16, kQuad>(input, start, columns);
      } else if (input.access & Access::kBoolQuads) {
        copy_packs<bool, kQuad>(input, start, columns);
      }
    }
    if (arguments.stages_elements) {
#pragma unroll 1
      for (int i = 0; i < arguments.inputs; ++i) load_elements(arguments.tensors[i]);
    }
    wait_for_copies();
  }

  RT_DEVICE void store(const RowTensor& out, const float (&values)[kHeld]) const {
    const uint32_t start = start_of(out);
    const bool is_brain = out.dtype == DType::BFloat16;
    if (out.access & Access::kHalfOctets) {
      is_brain ? store_packs<BFloat16, 2 * kQuad>(out, start, values)
               : store_packs<Float16, 2 * kQuad>(out, start, values);
    } else if (out.access & Access::kFloatQuads) {
      store_packs<float, kQuad>(out, start, values);
    } else if (out.access & Access::kHalfQuads) {
      is_brain ? store_packs<BFloat16, kQuad>(out, start, values)
               : store_packs<Float16, kQuad>(out, start, values);
    } else if (out.access & Access::kBoolQuads) {
      store_packs<bool, kQuad>(out, start, values);
    } else if (out.access & Access::kSingle) {
      Untyped{out.data, out.dtype}.store({values[0]}, {start}, starts_row());
    } else {
      store_elements(out, start, values);
    }
  }

  const Cells cells;

 private:
  static constexpr int kHeldLevels = RowGeometry::kHeldLevels;
  // A half has at most 2^30 elements, rounded up. With windows, no team is past the last row.
  static constexpr uint32_t kPastAnyRow = (1 << 30) + 1024;

  RT_DEVICE uint32_t start_of(const RowTensor& tensor) const {
    uint32_t start = 0, turns = turns_[kHeldLevels - 1];
#pragma unroll
    for (int level = 0; level < kHeldLevels; ++level) start += turns_[level] * tensor.gains[level];
#pragma unroll 1
    for (int level = kHeldLevels; level < geometry_.levels; ++level) {
      turns = geometry_.sizes[level - 1].divide(turns);
      start += turns * tensor.gains[level];
    }
    return start;
  }

  RT_DEVICE uint32_t column_of(int quad) const {
    return column_ + quad % 2 * geometry_.quad_step + quad / 2 * geometry_.halves[0];
  }

  template <int Count>
  RT_DEVICE void locate(uint32_t (&offsets)[Count], const RowTensor& tensor, uint32_t start,
                        int first_quad) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int quad = first_quad + i / kQuad;
      const uint32_t column = i % kQuad < inside(quad) ? column_of(quad) + i % kQuad : 0;
      offsets[i] = start + column * tensor.column_stride;
    }
  }

  template <class T, int Width>
  RT_DEVICE void copy_packs(const RowTensor& input, uint32_t start,
                            const uint32_t (&columns)[kQuads]) const {
    const auto copy = [&]<bool Reused> {
#pragma unroll
      for (int i = 0; i < kHeld; i += Width) {
        copy_async<Width * sizeof(T), Reused>(
            cells.at(input.cell, i * sizeof(T)),
            static_cast<T*>(input.data) + (start + columns[i / kQuad]));
      }
    };
    input.is_reused ? copy.template operator()<true>() : copy.template operator()<false>();
  }

  RT_DEVICE void load_elements(const RowTensor& input) const {
    const Untyped memory{input.data, input.dtype};
    if (input.access & Access::kSingle) {
      float value[1];
      memory.load(value, {start_of(input)});
      cells.save_single(input.cell, value[0]);
    } else if (input.access & Access::kElements) {
      uint32_t offsets[kHeld];
      float values[kHeld];
      locate(offsets, input, start_of(input), 0);
      memory.load(values, offsets);
      cells.save(input.cell, values);
    }
  }

  template <class T, int Width>
  RT_DEVICE void store_packs(const RowTensor& out, uint32_t start,
                             const float (&values)[kHeld]) const {
#pragma unroll
    for (int first = 0; first < kHeld; first += Width) {
      float pack[Width];
#pragma unroll
      for (int i = 0; i < Width; ++i) pack[i] = values[first + i];
      const int quad = first / kQuad;
      if (inside(quad) > 0) store_pack(static_cast<T*>(out.data), start + column_of(quad), pack);
    }
  }

  RT_DEVICE void store_elements(const RowTensor& out, uint32_t start,
                                const float (&values)[kHeld]) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      uint32_t offsets[kQuad];
      locate(offsets, out, start, quad);
      const float* x = values + quad * kQuad;
      Untyped{out.data, out.dtype}.store({x[0], x[1], x[2], x[3]}, offsets, inside(quad));
    }
  }

  const RowGeometry& geometry_;
  uint32_t column_;              // Of its first element.
  uint32_t turns_[kHeldLevels];  // That each loop has made in all, before its row.
};

}  // namespace rt::cuda
