// Every variant of the row kernels against scalar code that follows the rules in rows.h.
#include <gtest/gtest.h>
#include <malloc.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>
#include <utility>

#include "xla_ffi/cpu/processor.h"
#include "xla_ffi/cpu/rows_generic.h"

namespace uccl_ep::cpu {
namespace {

using Bytes = std::vector<std::byte>;

// The shape of the AVX-512 variant, in code that runs on any processor.
constexpr RowKernels kWideKernels = make_row_kernels<GenericIsa<64>>("generic512");

std::vector<const RowKernels*> variants() {
  auto all = supported_row_kernels();
  all.push_back(&kWideKernels);
  return all;
}

// A 16-bit float format, by arithmetic and search, with none of the kernels' bit tricks.
template <int kFractionBits, int kBias>
struct Narrow {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr int kInfinity = 0x7fff >> kFractionBits << kFractionBits;

  static double magnitude(int bits) {
    const int exponent = bits >> kFractionBits, fraction = bits & ((1 << kFractionBits) - 1);
    return std::ldexp(fraction + (exponent > 0 ? 1 << kFractionBits : 0),
                      std::max(exponent, 1) - kBias - kFractionBits);
  }
  static float widen(uint16_t stored) {
    const int bits = stored & 0x7fff;
    const float value = bits > kInfinity ? NAN : bits == kInfinity ? INFINITY : magnitude(bits);
    return stored & 0x8000 ? -value : value;
  }
  static uint16_t narrow(float value) {
    if (std::isnan(value)) return 0xffff;
    int below = 0;
    for (int step = 0x4000; step > 0; step /= 2) {
      if (below + step < kInfinity && magnitude(below + step) <= std::abs(value)) below += step;
    }
    const double middle = (magnitude(below) + magnitude(below + 1)) / 2;
    const bool up = std::abs(value) > middle || (std::abs(value) == middle && below % 2 == 1);
    return (below + up) | (std::signbit(value) ? 0x8000 : 0);
  }
};

template <typename T, typename Bits>
struct Plain {
  using Stored = Bits;
  using Wide = T;
  static T widen(Bits stored) { return std::bit_cast<T>(stored); }
  static Bits narrow(T value) { return std::isnan(value) ? ~Bits{0} : std::bit_cast<Bits>(value); }
};

struct F16 : Narrow<10, 15> {
  static constexpr Element kElement = Element::kF16;
};
struct BF16 : Narrow<7, 127> {
  static constexpr Element kElement = Element::kBF16;
};
struct F32 : Plain<float, uint32_t> {
  static constexpr Element kElement = Element::kF32;
};
struct F64 : Plain<double, uint64_t> {
  static constexpr Element kElement = Element::kF64;
};

template <typename T>
const std::byte* bytes_of(const T* data) {
  return reinterpret_cast<const std::byte*>(data);
}

template <typename Format>
class RowsTest : public ::testing::Test {
 protected:
  using Wide = typename Format::Wide;
  using Row = std::vector<typename Format::Stored>;

  Wide random_number() { return std::normal_distribution<Wide>()(random_); }

  Row random_row(size_t width) {
    Row row(width);
    std::ranges::generate(row, [&] { return Format::narrow(random_number()); });
    return row;
  }

  static void expect_sum(const std::vector<Row>& rows, const std::vector<Wide>& weights) {
    const size_t width = rows[0].size(), bytes = width * sizeof(rows[0][0]);
    std::vector<Term> terms;
    for (size_t t = 0; t < rows.size(); ++t) {
      terms.push_back(
          {bytes_of(rows[t].data()), weights[t] == 1 ? nullptr : bytes_of(&weights[t])});
    }
    Row expected(width);
    for (size_t i = 0; i < width; ++i) {
      Wide total = -0.0;
      for (size_t t = 0; t < rows.size(); ++t) {
        total = std::fma(weights[t], Format::widen(rows[t][i]), total);
      }
      expected[i] = Format::narrow(total);
    }
    for (const RowKernels* kernels : variants()) {
      for (size_t misalignment : {0, 8}) {
        Bytes buffer(bytes + 3 * kLine, std::byte{0x55});
        std::byte* out =
            &buffer[-reinterpret_cast<uintptr_t>(buffer.data()) % kLine + misalignment];
        kernels->arithmetic[static_cast<int>(Format::kElement)].sum(out, terms.data(), terms.size(),
                                                                    bytes, Store::kStream);
        kernels->fence();
        ASSERT_EQ(std::memcmp(out, expected.data(), bytes), 0) << kernels->name << ", " << width;
        ASSERT_EQ(std::count(out + bytes, out + bytes + kLine, std::byte{0x55}), 64);
      }
    }
  }

  std::mt19937_64 random_{0};
};

using Formats = ::testing::Types<F16, BF16, F32, F64>;
TYPED_TEST_SUITE(RowsTest, Formats);

constexpr size_t kWidths[] = {1, 3, 7, 8, 15, 16, 33, 64, 127, 128, 255, 256, 257, 576, 2880};

TYPED_TEST(RowsTest, SumsInOrderAtEveryWidth) {
  for (size_t width : kWidths) {
    this->expect_sum({this->random_row(width), this->random_row(width), this->random_row(width)},
                     {this->random_number(), 1, this->random_number()});
  }
}

TYPED_TEST(RowsTest, MultipliesInOrderAtEveryShape) {
  using Row = typename TestFixture::Row;
  size_t count = 0;
  for (size_t columns : {1, 7, 16, 33, 64, 127, 257}) {
    for (size_t depth : {1, 16, 35}) {
      count = count % 13 + 1;
      const Row rows = this->random_row(count * depth), matrix = this->random_row(depth * columns);
      Row expected(count * columns);
      for (size_t i = 0; i < expected.size(); ++i) {
        typename TypeParam::Wide total = 0;
        for (size_t h = 0; h < depth; ++h) {
          total = std::fma(TypeParam::widen(rows[i / columns * depth + h]),
                           TypeParam::widen(matrix[h * columns + i % columns]), total);
        }
        expected[i] = TypeParam::narrow(total);
      }
      for (const RowKernels* kernels : variants()) {
        Row out(expected.size());
        const size_t bytes = Product::scratch_bytes(count, columns, TypeParam::kElement);
        auto* scratch = static_cast<std::byte*>(std::aligned_alloc(kLine, bytes));
        kernels->arithmetic[static_cast<int>(TypeParam::kElement)].multiply(
            {reinterpret_cast<std::byte*>(out.data()), bytes_of(rows.data()),
             bytes_of(matrix.data()), count, depth, columns, scratch});
        std::free(scratch);
        ASSERT_EQ(out, expected) << kernels->name << ", " << depth << " x " << columns;
      }
    }
  }
}

TYPED_TEST(RowsTest, MultipliesBlocksInOrderInEveryLayout) {
  using Row = typename TestFixture::Row;
  constexpr size_t kSize = sizeof(typename TypeParam::Stored);
  constexpr size_t kShapes[][3] = {{1, 1, 1},    {7, 0, 70},   {49, 35, 65},
                                   {6, 515, 17}, {13, 3, 257}, {BlockProduct::kMostRows, 2, 5}};
  std::vector<CacheLine> scratch(BlockProduct::scratch_bytes(scalar_bytes(TypeParam::kElement)) /
                                 sizeof(CacheLine));
  for (const auto& shape : kShapes) {
    const size_t rows = shape[0], depth = shape[1], columns = shape[2];
    const Row left = this->random_row(rows * depth), right = this->random_row(depth * columns);
    for (int layout = 0; layout < 4; ++layout) {
      const bool left_along = layout & 1, right_along = layout & 2;
      Row expected(rows * columns);
      for (size_t i = 0; i < expected.size(); ++i) {
        const size_t r = i / columns, c = i % columns;
        typename TypeParam::Wide total = 0;
        for (size_t h = 0; h < depth; ++h) {
          total = std::fma(TypeParam::widen(left[left_along ? r * depth + h : h * rows + r]),
                           TypeParam::widen(right[right_along ? c * depth + h : h * columns + c]),
                           total);
        }
        expected[i] = TypeParam::narrow(total);
      }
      for (const RowKernels* kernels : variants()) {
        Row out(expected.size());
        kernels->arithmetic[static_cast<int>(TypeParam::kElement)].multiply_blocks(
            {.out = reinterpret_cast<std::byte*>(out.data()),
             .out_stride = columns * kSize,
             .left = {bytes_of(left.data()), (left_along ? depth : rows) * kSize, left_along},
             .right = {bytes_of(right.data()), (right_along ? depth : columns) * kSize,
                       right_along},
             .rows = rows,
             .depth = depth,
             .columns = columns,
             .scratch = scratch[0].bytes});
        ASSERT_EQ(out, expected) << kernels->name << ", depth " << depth << ", layout " << layout;
      }
    }
  }
}

TYPED_TEST(RowsTest, RoundsEveryKindOfValue) {
  // All 16-bit patterns, or their like in a wider type: zeros, subnormals, infinities and NaNs.
  typename TestFixture::Row row(1 << 16);
  for (uint64_t i = 0; i < row.size(); ++i) row[i] = i << (8 * sizeof(row[0]) - 16);
  for (float weight : {1.0f, 0.5f, 1.5f, -0.3f, 0.0f, 1.0005f, 1e-4f, 3e4f}) {
    this->expect_sum({row}, {weight});
  }
}

TYPED_TEST(RowsTest, DotsInOneOrderAtEveryWidth) {
  using Wide = typename TestFixture::Wide;
  for (size_t width : kWidths) {
    const auto a = this->random_row(width), b = this->random_row(width);
    Wide sums[256] = {};
    for (size_t i = 0; i < width; ++i) {
      sums[i % 256] = std::fma(TypeParam::widen(a[i]), TypeParam::widen(b[i]), sums[i % 256]);
    }
    for (size_t half = 128; half > 0; half /= 2) {
      for (size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    for (const RowKernels* kernels : variants()) {
      Wide result = 0;
      kernels->arithmetic[static_cast<int>(TypeParam::kElement)].dot(
          reinterpret_cast<std::byte*>(&result), bytes_of(a.data()), bytes_of(b.data()),
          width * sizeof(a[0]));
      EXPECT_EQ(result, sums[0]) << kernels->name << ", " << width;
    }
  }
}

using E4M3 = Narrow<3, 7>;  // As far as its 127 finite magnitudes go.

uint8_t encode(float value) {
  static const auto middles = [] {
    std::vector<float> all;
    for (int i = 0; i < 126; ++i) all.push_back((E4M3::magnitude(i) + E4M3::magnitude(i + 1)) / 2);
    return all;
  }();
  const int code = std::ranges::lower_bound(middles, std::abs(value)) - middles.begin();
  const bool tie = code < 126 && middles[code] == std::abs(value);
  return (code + (tie && code % 2 == 1)) | std::signbit(value) << 7;
}

// The kernels multiply by a reciprocal, which must break every tie as the division does.
template <typename Format>
void expect_quotients(int first_peak, int peaks, int stride, int depth) {
  for (int peak = first_peak; peak < first_peak + peaks; peak += stride) {
    std::vector<uint16_t> row;
    for (int bits = std::max(peak - depth, 0); bits <= peak; ++bits) {
      if (row.size() % 128 == 0) row.push_back(peak);
      row.push_back(bits | (bits & 2) << 14);
    }
    const Fp8Row layout{row.size()};
    const float scale = std::max(Format::widen(peak) / 448, 0x1p-126f);
    Bytes expected;
    for (uint16_t bits : row) expected.push_back(std::byte{encode(Format::widen(bits) / scale)});
    for (const RowKernels* kernels : variants()) {
      Bytes actual(layout.bytes());
      kernels->arithmetic[static_cast<int>(Format::kElement)].quantise(
          actual.data(), bytes_of(row.data()), layout, Wire::kFp8);
      actual.resize(row.size());
      ASSERT_EQ(actual, expected) << kernels->name << ", " << peak;
    }
  }
}

TEST(Rows, QuantisesEveryPairOfMantissasAsADivisionDoes) {
  expect_quotients<BF16>(0x3f80, 128, 1, 20 * 128);
  expect_quotients<F16>(0x3c00, 1024, 1, 1024);
}

TEST(Rows, QuantisesAtEveryMagnitudeAsADivisionDoes) {
  expect_quotients<BF16>(0, BF16::kInfinity, 61, 128);
  expect_quotients<F16>(0, F16::kInfinity, 997, 20 * 1024);
}

TYPED_TEST(RowsTest, GoesThroughFp8ByTheRules) {
  for (size_t width : kWidths) {
    if (TypeParam::kElement == Element::kF64) return;
    auto row = this->random_row(width);
    for (size_t i = 1; i < width; i += 3)
      row[i] = TypeParam::narrow(std::ldexp(i % 50, -int(i % 22)));
    const Fp8Row layout{width};
    const Wire wire = width % 2 ? Wire::kFp8 : Wire::kFp8PowerOfTwo;
    Bytes expected(layout.bytes());
    auto back = row;
    for (size_t first = 0; first < width; first += 128) {
      const size_t end = std::min(first + 128, width);
      float scale = 0;
      for (size_t i = first; i < end; ++i) {
        scale = std::max(scale, std::abs(static_cast<float>(TypeParam::widen(row[i]))) / 448);
      }
      if (wire == Wire::kFp8PowerOfTwo) scale = std::exp2(std::ceil(std::log2(double{scale})));
      std::memcpy(&expected[layout.scales_offset() + first / 32], &scale, 4);
      for (size_t i = first; i < end; ++i) {
        const uint8_t code = encode(static_cast<float>(TypeParam::widen(row[i])) / scale);
        const auto value = static_cast<float>(E4M3::magnitude(code & 127)) * scale;
        expected[i] = std::byte{code};
        back[i] = TypeParam::narrow(code & 128 ? -value : value);
      }
    }
    for (const RowKernels* kernels : variants()) {
      const auto& arithmetic = kernels->arithmetic[static_cast<int>(TypeParam::kElement)];
      Bytes actual(layout.bytes());
      auto decoded = row;
      arithmetic.quantise(actual.data(), bytes_of(row.data()), layout, wire);
      arithmetic.dequantise(reinterpret_cast<std::byte*>(decoded.data()), actual.data(), layout);
      ASSERT_EQ(actual, expected) << kernels->name << ", " << width;
      ASSERT_EQ(decoded, back) << kernels->name << ", " << width;
    }
  }
}

TEST(Rows, CopiesAndZeroesExactlyTheBytesAskedFor) {
  Bytes source(1200);
  for (size_t i = 0; i < source.size(); ++i) source[i] = std::byte(i % 251 + 1);
  for (const RowKernels* kernels : variants()) {
    for (size_t offset = 0; offset < 66; ++offset) {
      for (size_t bytes : {0, 1, 255, 256, 257, 1000}) {
        Bytes out(3600, std::byte{0xff}), expected = out;
        std::byte* const outs[] = {&out[offset], &out[1216 + offset], &out[2400]};
        for (std::byte* to : outs) std::copy_n(&source[1], bytes, &expected[to - out.data()]);
        kernels->expand(outs, 3, &source[1], bytes, Store::kStream);
        kernels->fence();
        ASSERT_EQ(out, expected) << kernels->name;
        std::fill_n(&expected[offset], bytes, std::byte{0});
        kernels->zero(&out[offset], bytes, Store::kStream);
        kernels->fence();
        ASSERT_EQ(out, expected) << kernels->name;
      }
    }
  }
}

#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 33
TEST(Rows, AfterALargeOutputTheNextIsNotMappedAfresh) {
  prepare_output(nullptr, 1 << 20);
  const size_t mapped = mallinfo2().hblks;
  void* volatile rows = std::malloc(24 << 20);
  EXPECT_EQ(mallinfo2().hblks, mapped);
  std::free(rows);
}

// A thread's heaps have 64 MiB each, so these outputs take several.
TEST(Rows, AfterALargeOutputAThreadKeepsAHeapThatItHasEmptied) {
  prepare_output(nullptr, 1 << 20);
  std::thread([] {
    void* volatile outputs[6];
    for (auto& output : outputs) output = std::malloc(24 << 20);
    const size_t held = mallinfo2().arena;
    for (size_t i : {5, 4}) std::free(std::exchange(outputs[i], nullptr));
    EXPECT_EQ(mallinfo2().arena, held);
    for (void* output : outputs) std::free(output);
  }).join();
}
#endif

TEST(Rows, ClearFindsALoneByteAnywhere) {
  constexpr size_t kBytes = (5 << 20) + 77;
  Bytes data(kBytes + 1);
  data.back() = std::byte{1};
  for (size_t at : {size_t{0}, size_t{4095}, size_t{4096}, size_t{2} << 20, kBytes - 1}) {
    data[at] = data[std::min(at + (2 << 20), kBytes - 1)] = std::byte{1};
    clear(data.data(), kBytes, Store::kCached);
    EXPECT_EQ(std::ranges::find(data, std::byte{1}) - data.begin(), static_cast<int64_t>(kBytes));
  }
}

}  // namespace
}  // namespace uccl_ep::cpu
