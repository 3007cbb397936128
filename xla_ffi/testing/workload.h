// One rank's buffers for every kind of call, filled from a seed, on the host or on a device.
#pragma once

#include <map>
#include <random>
#include <string>

#include "xla_ffi/gpu/arguments.h"
#include "xla_ffi/gpu/device.h"

namespace uccl_ep::testing {

struct Problem {
  Shape shape;
  size_t hidden = 1;
  Element element = Element::kBF16;
  bool drop = true;
  // If this is set, ids are skewed, repeated and masked, values include NaN, infinities and
  // subnormals, and an array of an odd number of bytes travels too. If not, it is like a model's
  // layer.
  bool awkward = true;
  size_t misalignment = 0;  // Arrays of rows are this many elements off their alignment.
  uint32_t seed = 0;
  Wire wire = Wire::kAsItIs;  // The dispatch sends this format.
  bool keep = false;          // The dispatch also returns the FP8 that travelled.

  // Draws any shape that is valid for so many ranks, with rows of up to `widest` elements.
  static Problem draw(uint32_t seed, uint32_t ranks, int32_t most_tokens, size_t widest);

  size_t row_bytes() const;
  uint64_t widest_record() const;
  std::string describe() const;
};

class Workload {
 public:
  using Step = Operation (Workload::*)();

  // `device` is null for the CPU kernels.
  Workload(const Problem& problem, const BufferLayout& layout, uint32_t index, gpu::Device* device);

  // The dispatch comes first. The others use its plan and its rows, in any order.
  Operation dispatch();
  Operation scatter();
  Operation spread();
  Operation gather();
  Operation combine();
  static constexpr Step kSteps[] = {&Workload::dispatch, &Workload::scatter, &Workload::spread,
                                    &Workload::gather, &Workload::combine};

  // Returns a dispatch that sends FP8 and gives only codes and scales, whatever the problem's wire.
  Operation dispatch_fp8();

  // Returns one stage of a step. A finish has the ticket of that step's last start.
  Operation staged(Step step, Stage stage);

  // Returns every array that has been asked for, by name. Bytes that no kernel wrote are
  // kUnwritten.
  static constexpr std::byte kUnwritten{0x5a};
  std::map<std::string, std::vector<std::byte>> contents() const;
  void overwrite(const std::string& name, size_t index, int32_t word);

 private:
  struct Array {
    gpu::Memory memory;
    std::byte* data;
    size_t bytes;
  };

  std::byte* array(const std::string& name, size_t bytes, size_t offset = 0);
  std::byte* rows(const std::string& name, size_t count);
  std::byte* scalars(const std::string& name, size_t count);
  int32_t* words(const std::string& name, size_t count);
  void copy(void* to, const void* from, size_t bytes) const;
  void draw_ids();
  void draw_numbers(std::byte* to, size_t count, Element element);
  void add_fp8_outputs(ScatterData& data);
  Operation operation(decltype(Operation::data) data, bool dispatch = false);
  RowType type() const { return {problem_.row_bytes(), problem_.element}; }

  Problem problem_;
  BufferLayout layout_;
  gpu::Device* device_;
  gpu::Stream stream_;
  std::mt19937 random_;
  std::map<std::string, Array> arrays_;
};

// Returns the name of the first array that differs, and where, or an empty string.
std::string first_difference(const Workload& expected, const Workload& actual);

}  // namespace uccl_ep::testing
