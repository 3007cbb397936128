// The CPU's grouped matrix products. Each is cut into jobs, which are shared with whichever of
// XLA's threads are idle.
#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "proxy/os/error.h"
#include "xla_ffi/cpu/processor.h"
#include "xla_ffi/ffi/handlers.h"
#include "xla_ffi/ffi/operands.h"
#include "xla_ffi/protocol/integers.h"

namespace uccl_ep {
namespace {

using cpu::BlockProduct;
using GroupSizes = ffi::BufferR1<ffi::S32>;

// Waking a thread gains nothing for less work than either of these.
constexpr size_t kBytesForHelper = 4 << 20, kMultipliesForHelper = 16 << 20;
constexpr size_t kFewRowsInJob = 48;  // Their sums stay in the second-level cache.
constexpr size_t kColumnsInJob = 256;

// A helper that starts late finds nothing to take, so nobody waits for one that is only queued.
template <typename Product>
struct Jobs {
  void (*multiply)(const Product&);
  std::vector<Product> products;
  std::atomic<size_t> taken{0}, done{0};

  void work(cpu::CacheLine* scratch) {
    for (size_t i; (i = taken.fetch_add(1, std::memory_order_relaxed)) < products.size();) {
      products[i].scratch = reinterpret_cast<std::byte*>(scratch);
      multiply(products[i]);
      done.fetch_add(1, std::memory_order_release);
    }
  }
};

template <typename Product>
void run(ffi::ThreadPool pool, void (*multiply)(const Product&), std::vector<Product> products,
         size_t most_threads, size_t scratch_bytes) {
  const size_t count = products.size();
  const auto jobs = std::make_shared<Jobs<Product>>();
  jobs->multiply = multiply;
  jobs->products = std::move(products);
  std::vector<std::unique_ptr<cpu::CacheLine[]>> scratch(
      std::max<size_t>(1, std::min({count, most_threads, size_t(pool.num_threads())})));
  for (auto& lines : scratch) {
    lines =
        std::make_unique_for_overwrite<cpu::CacheLine[]>(scratch_bytes / sizeof(cpu::CacheLine));
  }
  for (size_t i = 1; i < scratch.size(); ++i) {
    pool.Schedule([jobs, lines = scratch[i].get()] { jobs->work(lines); });
  }
  jobs->work(scratch[0].get());
  while (jobs->done.load(std::memory_order_acquire) < count) std::this_thread::yield();
}

// Cuts each product into jobs of about equal height, and runs them all.
void run_in_blocks(ffi::ThreadPool pool, Element element, const std::vector<BlockProduct>& wholes) {
  const size_t size = element_bytes(element);
  const auto from_line = [&](BlockProduct::Factor factor, size_t line) {
    factor.data += line * (factor.along_depth ? factor.stride : size);
    return factor;
  };
  std::vector<BlockProduct> jobs;
  size_t multiplies = 0, bytes = 0;
  for (const BlockProduct& whole : wholes) {
    if (whole.rows == 0) continue;
    multiplies += whole.rows * whole.depth * whole.columns;
    bytes += (whole.rows + whole.depth) * whole.columns * size;
    const size_t parts = (whole.rows - 1) / BlockProduct::kMostRows + 1;
    const size_t height = round_up((whole.rows - 1) / parts + 1, BlockProduct::kBlockRows);
    for (size_t row = 0; row < whole.rows; row += height) {
      for (size_t column = 0; column < whole.columns; column += kColumnsInJob) {
        jobs.push_back({.out = whole.out + row * whole.out_stride + column * size,
                        .out_stride = whole.out_stride,
                        .left = from_line(whole.left, row),
                        .right = from_line(whole.right, column),
                        .rows = std::min(height, whole.rows - row),
                        .depth = whole.depth,
                        .columns = std::min(kColumnsInJob, whole.columns - column)});
      }
    }
  }
  run(pool, cpu::block_multiplier(element), std::move(jobs),
      multiplies / kMultipliesForHelper + bytes / kBytesForHelper,
      BlockProduct::scratch_bytes(scalar_bytes(element)));
}

// This is an array of floats whose last two axes are a matrix's.
struct Matrices {
  std::byte* data;
  Element element;
  size_t count, rows, columns;

  Matrices(const ffi::AnyBuffer& buffer, size_t rank)
      : data(static_cast<std::byte*>(buffer.untyped_data())),
        element(Array{.type = buffer.element_type()}.element()) {
    const auto shape = buffer.dimensions();
    if (element == Element::kOpaque || shape.size() != rank || buffer.element_count() == 0) {
      throw Error("expected floats with ", rank, " axes, none of them empty");
    }
    count = rank == 3 ? shape[0] : 1;
    rows = shape[rank - 2];
    columns = shape[rank - 1];
  }

  size_t stride() const { return columns * element_bytes(element); }
  size_t bytes() const { return count * rows * stride(); }
  std::byte* row(size_t index) const { return data + index * stride(); }
  std::byte* matrix(size_t index) const { return row(index * rows); }
};

// Requires that `in` times `matrices` has the shape of `out`, with a group size for each matrix.
void require_product(const Matrices& in, const Matrices& matrices, const Matrices& out,
                     const GroupSizes& sizes) {
  if (in.element != matrices.element || out.element != matrices.element || in.rows != out.rows ||
      in.columns != matrices.rows || out.columns != matrices.columns ||
      sizes.element_count() != matrices.count) {
    throw Error("the shapes or types do not match");
  }
}

// Returns the row at which each expert's rows start, and then the row at which they all end. Sizes
// that are negative or too large are clipped.
std::vector<size_t> row_starts(const GroupSizes& sizes, size_t capacity) {
  std::vector<size_t> starts{0};
  for (size_t expert = 0; expert < sizes.element_count(); ++expert) {
    const size_t size = std::max(sizes.typed_data()[expert], 0);
    starts.push_back(std::min(starts.back() + size, capacity));
  }
  return starts;
}

// With few rows for each expert, reading the matrices is all the cost, so they are read in place.
void multiply_few_rows(ffi::ThreadPool pool, const Matrices& in, const Matrices& matrices,
                       const Matrices& out, const std::vector<size_t>& starts) {
  std::vector<cpu::Product> jobs;
  size_t most = 0;
  for (size_t expert = 0; expert < matrices.count; ++expert) {
    for (size_t row = starts[expert]; row < starts[expert + 1]; row += kFewRowsInJob) {
      const size_t count = std::min(starts[expert + 1] - row, kFewRowsInJob);
      jobs.push_back(
          {out.row(row), in.row(row), matrices.matrix(expert), count, in.columns, out.columns});
      most = std::max(most, count);
    }
  }
  const size_t threads = jobs.size() * matrices.rows * matrices.stride() / kBytesForHelper;
  run(pool, cpu::arithmetic(in.element).multiply, std::move(jobs), threads,
      cpu::Product::scratch_bytes(most, out.columns, in.element));
}

ffi::Error grouped_matmul(ffi::ThreadPool pool, ffi::AnyBuffer rows, ffi::AnyBuffer weights,
                          GroupSizes sizes, ffi::Result<ffi::AnyBuffer> result, bool transposed,
                          bool few_rows) try {
  const Matrices in(rows, 2), matrices(weights, 3), out(*result, 2);
  require_product(transposed ? out : in, matrices, transposed ? in : out, sizes);
  const std::vector<size_t> starts = row_starts(sizes, in.rows);
  const cpu::Store store = cpu::prepare_output(out.data, out.bytes());
  cpu::clear(out.row(starts.back()), (out.rows - starts.back()) * out.stride(), store);
  cpu::row_kernels().fence();
  if (few_rows && !transposed) {
    multiply_few_rows(pool, in, matrices, out, starts);
    return ffi::Error::Success();
  }
  std::vector<BlockProduct> products;
  for (size_t expert = 0; expert < matrices.count; ++expert) {
    products.push_back({.out = out.row(starts[expert]),
                        .out_stride = out.stride(),
                        .left = {in.row(starts[expert]), in.stride(), true},
                        .right = {matrices.matrix(expert), matrices.stride(), transposed},
                        .rows = starts[expert + 1] - starts[expert],
                        .depth = in.columns,
                        .columns = out.columns});
  }
  run_in_blocks(pool, in.element, products);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return {ffi::ErrorCode::kInternal, concat("jax_uccl_ep: grouped_matmul: ", error.what())};
}

ffi::Error grouped_outer(ffi::ThreadPool pool, ffi::AnyBuffer left_rows, ffi::AnyBuffer right_rows,
                         GroupSizes sizes, ffi::Result<ffi::AnyBuffer> result) try {
  const Matrices left(left_rows, 2), right(right_rows, 2), out(*result, 3);
  require_product(left, out, right, sizes);
  const std::vector<size_t> starts = row_starts(sizes, left.rows);
  cpu::prepare_output(out.data, out.bytes());
  std::vector<BlockProduct> products;
  for (size_t expert = 0; expert < out.count; ++expert) {
    products.push_back({.out = out.matrix(expert),
                        .out_stride = out.stride(),
                        .left = {left.row(starts[expert]), left.stride(), false},
                        .right = {right.row(starts[expert]), right.stride(), false},
                        .rows = out.rows,
                        .depth = starts[expert + 1] - starts[expert],
                        .columns = out.columns});
  }
  run_in_blocks(pool, out.element, products);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return {ffi::ErrorCode::kInternal, concat("jax_uccl_ep: grouped_outer: ", error.what())};
}

auto bind_product() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .Arg<GroupSizes>()
      .Ret<ffi::AnyBuffer>();
}

XLA_FFI_DEFINE_HANDLER(kMatmul, grouped_matmul,
                       bind_product().Attr<bool>("transposed").Attr<bool>("few_rows"));
XLA_FFI_DEFINE_HANDLER(kOuter, grouped_outer, bind_product());

}  // namespace

void* grouped_matmul_handler() { return reinterpret_cast<void*>(kMatmul); }
void* grouped_outer_handler() { return reinterpret_cast<void*>(kOuter); }

}  // namespace uccl_ep
