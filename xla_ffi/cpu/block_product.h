// Multiplies matrices with many rows, by packing them into blocks that fit the caches. The linkage
// rules of rows_generic.h apply.
//
// Packing makes both factors' layouts and types the same for every kind of product, so that one
// inner loop serves them all. It turns elements into units, which are what that loop multiplies.
#pragma once

#include <utility>

#include "xla_ffi/cpu/formats.h"

namespace uccl_ep::cpu {
namespace {

// Each unit is one element, in the type of the arithmetic.
template <typename Isa, typename Format>
struct WidenedUnits {
  using Unit = typename Format::Scalar;
  using Units = typename Format::Numbers;
  static constexpr size_t kDepth = 1;  // A unit spans this many elements of the depth.

  // These load a vector of units from elements that run along the depth, or across it.
  static Units along(const std::byte* from) { return Format::in_order(from); }
  static Units across(const std::byte* from, size_t) { return Format::in_order(from); }

  static Units multiply_add(Units a, Units b, Units sum) { return Isa::fma(a, b, sum); }
};

template <typename Isa, typename Format, typename Packing = WidenedUnits<Isa, Format>>
class BlockMultiplier {
 public:
  static void multiply(const BlockProduct& product) { BlockMultiplier(product).run(); }

 private:
  using Numbers = typename Format::Numbers;
  using Unit = typename Packing::Unit;
  using Units = typename Packing::Units;
  using Factor = BlockProduct::Factor;

  static constexpr size_t kElementBytes = sizeof(Unit) / Format::kParts;
  static constexpr size_t kLanes = Isa::kBytes / sizeof(Unit);

  // A tile of sums stays in registers. Its rows of the left block stay in the first-level cache,
  // and the right block stays in the second-level cache.
  static constexpr size_t kTileRows = 6, kTileVectors = Isa::kBytes == 64 ? 4 : 2;
  static constexpr size_t kTileColumns = kTileVectors * kLanes;
  static constexpr size_t kBlockRows = BlockProduct::kBlockRows, kBlockColumns = 4 * Isa::kBytes;
  static constexpr size_t kBlockUnits = 2048 / sizeof(Unit);
  static constexpr size_t kBlockDepth = kBlockUnits * Packing::kDepth;

  struct Scratch {
    // The padding keeps the rows of a tile out of each other's cache sets.
    Unit left[kBlockRows][kBlockUnits + kLine / sizeof(Unit)];
    Unit right[kBlockColumns / kTileColumns][kBlockUnits][kTileColumns];
    Numbers sums[BlockProduct::kMostRows / kTileRows][kBlockColumns / kTileColumns][kTileRows]
                [kTileVectors];
  };
  static_assert(BlockProduct::kMostRows % kBlockRows == 0);
  static_assert(sizeof(Scratch) <= BlockProduct::scratch_bytes(sizeof(Unit)));

  // This is a run of rows, of columns or of the depth.
  struct Range {
    size_t first, count;

    Range(size_t begin, size_t most, size_t end)
        : first(begin), count(end - begin < most ? end - begin : most) {}
  };

  explicit BlockMultiplier(const BlockProduct& product)
      : p_(product), scratch_(*reinterpret_cast<Scratch*>(p_.scratch)) {}

  void run() {
    for (size_t column = 0; column < p_.columns; column += kBlockColumns) {
      const Range columns(column, kBlockColumns, p_.columns);
      for (size_t first = 0; first == 0 || first < p_.depth; first += kBlockDepth) {
        const Range depth(first, kBlockDepth, p_.depth);
        pack_right(columns, depth);
        for (size_t row = 0; row < p_.rows; row += kBlockRows) {
          const Range rows(row, kBlockRows, p_.rows);
          pack_left(rows, depth);
          multiply_blocks(rows, columns, depth);
        }
      }
    }
  }

  void pack_left(Range rows, Range depth) {
    const size_t padded = (rows.count + kTileRows - 1) / kTileRows * kTileRows;
    pack(p_.left, rows, padded, depth, true,
         [&](size_t row, size_t unit, size_t i) { return &scratch_.left[row + i][unit]; });
  }

  void pack_right(Range columns, Range depth) {
    const size_t padded = (columns.count + kTileColumns - 1) / kTileColumns * kTileColumns;
    pack(p_.right, columns, padded, depth, false, [&](size_t column, size_t unit, size_t i) {
      return &scratch_.right[column / kTileColumns][unit + i][column % kTileColumns];
    });
  }

  // Packs some lines of a factor, which are its rows or columns, and zeros up to `padded` lines. It
  // works in squares of kLanes vectors, which it stores along the depth or else across it.
  // `place(line, unit, i)` says where vector i of a square goes.
  template <typename Place>
  static void pack(const Factor& factor, Range lines, size_t padded, Range depth, bool along,
                   Place place) {
    const auto pack_square = [&](size_t line, size_t at) {
      Units square[kLanes];
      load_square(square, factor, lines, line, depth, at);
      if (factor.along_depth != along) transpose(square);
#pragma GCC unroll 16
      for (size_t i = 0; i < kLanes; ++i) {
        __builtin_memcpy(place(line, at / Packing::kDepth, i), &square[i], sizeof(Units));
      }
    };
    constexpr size_t kStep = kLanes * Packing::kDepth;
    if (factor.along_depth) {  // Either way, the inner loop reads memory in order.
      for (size_t line = 0; line < padded; line += kLanes) {
        for (size_t at = 0; at < depth.count; at += kStep) pack_square(line, at);
      }
    } else {
      for (size_t at = 0; at < depth.count; at += kStep) {
        for (size_t line = 0; line < padded; line += kLanes) pack_square(line, at);
      }
    }
  }

  static void load_square(Units* square, const Factor& factor, Range lines, size_t line,
                          Range depth, size_t at) {
    constexpr size_t kStep = kLanes * Packing::kDepth;
    const size_t line_count = line < lines.count ? Range(line, kLanes, lines.count).count : 0;
    const size_t depth_count = Range(at, kStep, depth.count).count;
    const bool along = factor.along_depth;
    const size_t major = along ? lines.first + line : depth.first + at;
    const size_t minor = along ? depth.first + at : lines.first + line;
    const size_t offset = major * factor.stride + minor * kElementBytes;
    if (line_count == kLanes && depth_count == kStep) {
      return load_whole_square(square, factor.data + offset, factor.stride, along);
    }
    std::byte padded[kLanes * kStep * kElementBytes] = {};
    const size_t stride = (along ? kStep : kLanes) * kElementBytes;
    const size_t bytes = (along ? depth_count : line_count) * kElementBytes;
    for (size_t i = 0; bytes > 0 && i < (along ? line_count : depth_count); ++i) {
      __builtin_memcpy(padded + i * stride, factor.data + offset + i * factor.stride, bytes);
    }
    load_whole_square(square, padded, stride, along);
  }

  static void load_whole_square(Units* square, const std::byte* from, size_t stride, bool along) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) {
      square[i] = along ? Packing::along(from + i * stride)
                        : Packing::across(from + i * Packing::kDepth * stride, stride);
    }
  }

  // Interleaves two vectors' elements from kFirst on.
  template <size_t kFirst, size_t... kIndex>
  static Units zip(Units a, Units b, std::index_sequence<kIndex...>) {
    return Units{(kIndex % 2 ? b[kFirst + kIndex / 2] : a[kFirst + kIndex / 2])...};
  }

  // Each pass rotates the bits of an element's position in the square by one.
  static void transpose(Units* square) {
    constexpr std::make_index_sequence<kLanes> kIndices;
#pragma GCC unroll 4
    for (size_t done = 1; done < kLanes; done *= 2) {
      Units next[kLanes];
#pragma GCC unroll 8
      for (size_t i = 0; i < kLanes / 2; ++i) {
        next[2 * i] = zip<0>(square[i], square[kLanes / 2 + i], kIndices);
        next[2 * i + 1] = zip<kLanes / 2>(square[i], square[kLanes / 2 + i], kIndices);
      }
#pragma GCC unroll 16
      for (size_t i = 0; i < kLanes; ++i) square[i] = next[i];
    }
  }

  void multiply_blocks(Range rows, Range columns, Range depth) {
    for (size_t row = 0; row < rows.count; row += kTileRows) {
      for (size_t column = 0; column < columns.count; column += kTileColumns) {
        multiply_tile(rows.first + row, columns.first + column, depth);
      }
    }
  }

  // Adds the blocks' part to a tile of sums, and writes the tile out if that was the last part.
  [[gnu::noinline]] void multiply_tile(size_t row, size_t column, Range depth) {
    constexpr size_t kCount = kTileRows * kTileVectors;
    const size_t panel = column % kBlockColumns / kTileColumns;
    auto& kept = scratch_.sums[row / kTileRows][panel];
    const auto* left = &scratch_.left[row % kBlockRows];
    const auto* right = reinterpret_cast<const std::byte*>(scratch_.right[panel]);

    Numbers sums[kCount];
#pragma GCC unroll 24
    for (size_t i = 0; i < kCount; ++i) {
      sums[i] = depth.first == 0 ? Numbers{} : kept[i / kTileVectors][i % kTileVectors];
    }
    const size_t units = (depth.count + Packing::kDepth - 1) / Packing::kDepth;
    for (size_t unit = 0; unit < units; ++unit, right += kTileVectors * Isa::kBytes) {
#pragma GCC unroll 24
      for (size_t i = 0; i < kCount; ++i) {
        const Units factors = load<Units>(right + i % kTileVectors * Isa::kBytes);
        sums[i] = Packing::multiply_add(left[i / kTileVectors][unit] - Units{}, factors, sums[i]);
      }
    }

    const bool is_last = depth.first + depth.count == p_.depth;
    if (is_last && row + kTileRows <= p_.rows && column + kTileColumns <= p_.columns) {
#pragma GCC unroll 24
      for (size_t i = 0; i < kCount; ++i) {
        store(row + i / kTileVectors, column + i % kTileVectors * kLanes, sums[i], kLanes);
      }
      return;
    }
#pragma GCC unroll 24
    for (size_t i = 0; i < kCount; ++i) kept[i / kTileVectors][i % kTileVectors] = sums[i];
    for (size_t r = 0; is_last && r < Range(row, kTileRows, p_.rows).count; ++r) {
      for (size_t v = 0, at = column; v < kTileVectors && at < p_.columns; ++v, at += kLanes) {
        store(row + r, at, kept[r][v], Range(at, kLanes, p_.columns).count);
      }
    }
  }

  [[gnu::always_inline]] void store(size_t row, size_t column, Numbers sums, size_t count) const {
    const auto stored = Format::stored(sums);
    std::byte* out = p_.out + row * p_.out_stride + column * kElementBytes;
    count == kLanes ? __builtin_memcpy(out, &stored, sizeof(stored))
                    : __builtin_memcpy(out, &stored, count * kElementBytes);
  }

  const BlockProduct p_;
  Scratch& scratch_;
};

}  // namespace
}  // namespace uccl_ep::cpu
