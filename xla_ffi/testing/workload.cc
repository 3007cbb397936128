// Draws problems and their contents, and builds the operations on them.
#include "xla_ffi/testing/workload.h"

#include <algorithm>
#include <cstring>

#include "xla_ffi/cpu/exchange.h"

namespace uccl_ep::testing {
namespace {

constexpr size_t kLabelBytes = 7;

struct Encoding {
  const char* name;
  int bits, mantissa_bits;
};
constexpr Encoding kEncodings[] = {
    {"f16", 16, 10}, {"bf16", 16, 7}, {"f32", 32, 23}, {"f64", 64, 52}};
const Encoding& encoding_of(Element element) { return kEncodings[static_cast<int>(element)]; }

}  // namespace

Problem Problem::draw(uint32_t seed, uint32_t ranks, int32_t most_tokens, size_t widest) {
  std::mt19937 random(seed);
  const auto up_to = [&](int32_t most) { return 1 + static_cast<int32_t>(random() % most); };
  const auto one_in = [&](int n) { return random() % n == 0; };
  Problem problem{.element = static_cast<Element>(seed % 4), .drop = !one_in(8), .seed = seed};
  Shape& shape = problem.shape;
  shape.top_k = one_in(6) ? 30 + up_to(40) : up_to(8);
  shape.tokens = up_to(shape.top_k > 8 ? 1 + most_tokens / 3 : most_tokens + 1) - 1;
  shape.experts = static_cast<int32_t>(ranks) * (one_in(6) ? up_to(200) : up_to(5));
  shape.align = one_in(2) ? 1 : up_to(6);
  shape.capacity = shape.align * up_to(1 + 3 * shape.slots() / shape.align);
  shape.zero_padding = !one_in(4);
  problem.hidden = up_to(static_cast<int32_t>(widest));
  if (!one_in(3)) problem.hidden = round_up(problem.hidden, 8);
  problem.misalignment = one_in(6);
  return problem;
}

size_t Problem::row_bytes() const { return hidden * encoding_of(element).bits / 8; }

uint64_t Problem::widest_record() const {
  RecordLayout record(shape.top_k, true, scalar_bytes(element));
  record.add_vector(std::max(row_bytes(), wire == Wire::kAsItIs ? 0 : Fp8Row{hidden}.bytes()));
  if (awkward) record.add_vector(kLabelBytes);
  return record.bytes;
}

std::string Problem::describe() const {
  return concat("seed ", seed, ": ", shape.tokens, " x ", hidden, " ", encoding_of(element).name,
                ", top-", shape.top_k, " of ", shape.experts, ", capacity ", shape.capacity,
                ", align ", shape.align, shape.forwarded ? ", forwarded" : "", ", wire ",
                static_cast<int>(wire));
}

Workload::Workload(const Problem& problem, const BufferLayout& layout, uint32_t index,
                   gpu::Device* device)
    : problem_(problem),
      layout_(layout),
      device_(device),
      stream_(device ? device->make_stream() : nullptr),
      random_(problem.seed * 1000 + index) {
  const Shape& shape = problem.shape;
  draw_ids();
  draw_numbers(rows("x", shape.tokens), shape.tokens * problem.hidden, problem.element);
  draw_numbers(scalars("weights", shape.slots()), shape.slots(),
               problem.element == Element::kF64 ? Element::kF64 : Element::kF32);
  if (!problem.awkward) return;
  std::vector<std::byte> labels(shape.tokens * kLabelBytes);
  for (std::byte& byte : labels) byte = static_cast<std::byte>(random_());
  copy(array("labels", labels.size()), labels.data(), labels.size());
}

void Workload::draw_ids() {
  const Shape& shape = problem_.shape;
  const uint32_t popular = problem_.seed % 3 == 0 ? 1 + shape.experts / 3 : shape.experts;
  std::vector<int32_t> ids(shape.slots());
  for (auto id = ids.begin(); id != ids.end(); ++id) {
    if (problem_.awkward) {
      *id = random_() % 5 == 0 ? -1 : static_cast<int32_t>(random_() % popular);
      continue;
    }
    const auto token = id - (id - ids.begin()) % shape.top_k;
    do {
      *id = static_cast<int32_t>(random_() % shape.experts);
    } while (std::find(token, id, *id) != id && shape.top_k <= shape.experts);
  }
  copy(words("requested ids", ids.size()), ids.data(), 4 * ids.size());
}

// The values have full mantissas, so that any other order of summation gives other bits.
void Workload::draw_numbers(std::byte* to, size_t count, Element element) {
  const auto [name, bits, mantissa_bits] = encoding_of(element);
  const uint64_t top_exponent = (uint64_t{1} << (bits - 1 - mantissa_bits)) - 1;
  std::vector<std::byte> values(count * bits / 8);
  std::mt19937_64 random(random_());
  for (size_t i = 0; i < count; ++i) {
    uint64_t exponent = top_exponent / 2 - 3 + random() % 6;
    uint64_t mantissa = random() >> (64 - mantissa_bits);
    if (problem_.awkward && random() % 16 == 0) {
      exponent = random() % (4 * problem_.hidden) == 0 ? top_exponent - random() % 2 : 0;
      if (random() % 2) mantissa = 0;
    }
    const uint64_t value = (random() % 2) << (bits - 1) | exponent << mantissa_bits | mantissa;
    std::memcpy(&values[i * bits / 8], &value, bits / 8);
  }
  copy(to, values.data(), values.size());
}

// Each array is an allocation of its own, so that a sanitizer sees its end.
std::byte* Workload::array(const std::string& name, size_t bytes, size_t offset) {
  if (const auto found = arrays_.find(name); found != arrays_.end()) return found->second.data;
  const size_t size = std::max<size_t>(offset + bytes, 1);
  const gpu::Memory memory =
      device_ ? device_->allocate(size)
              : gpu::Memory(new std::byte[size], std::default_delete<std::byte[]>());
  std::byte* const data = (arrays_[name] = {memory, memory.get() + offset, bytes}).data;
  copy(data, std::vector(bytes, kUnwritten).data(), bytes);
  return data;
}

std::byte* Workload::rows(const std::string& name, size_t count) {
  return array(name, count * problem_.row_bytes(),
               problem_.misalignment * encoding_of(problem_.element).bits / 8);
}

std::byte* Workload::scalars(const std::string& name, size_t count) {
  return array(name, count * scalar_bytes(problem_.element));
}

int32_t* Workload::words(const std::string& name, size_t count) {
  return reinterpret_cast<int32_t*>(array(name, 4 * count));
}

void Workload::copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  if (device_ == nullptr) return void(std::memcpy(to, from, bytes));
  device_->copy(to, from, bytes, stream_.get());
  device_->wait(stream_.get());
}

void Workload::overwrite(const std::string& name, size_t index, int32_t word) {
  copy(arrays_.at(name).data + 4 * index, &word, 4);
}

Operation Workload::operation(decltype(Operation::data) data, bool dispatch) {
  const Shape& shape = problem_.shape;
  const size_t scratch =
      device_ ? gpu::scratch_bytes(layout_, shape,
                                   dispatch ? gpu::Call::kDispatch : gpu::Call::kScatter)
              : 4 * cpu::dispatch_scratch_words(layout_, shape.slots(), shape.experts);
  Operation operation{
      .shape = shape,
      .plan = {words("ids", shape.slots()),
               reinterpret_cast<Arrival*>(words("arrivals", 2 * shape.capacity)),
               words("source starts", layout_.ranks + 1), words("expert index", shape.capacity),
               words("status", 1)},
      .data = std::move(data),
      .scratch = {array(dispatch ? "scratch of dispatch" : "scratch", scratch), scratch}};
  if (device_ != nullptr) {
    operation.plan.layout_words = gpu::layout_words(layout_, shape);
    operation.plan.layout = words("layout", operation.plan.layout_words);
  }
  if (dispatch) {
    const size_t local_experts = shape.experts / layout_.ranks;
    operation.routing = {words("requested ids", 0), problem_.drop,
                         words("group sizes", local_experts), words("demand", local_experts),
                         words("capacity needed", 1)};
  }
  return operation;
}

void Workload::add_fp8_outputs(ScatterData& data) {
  const size_t capacity = problem_.shape.capacity;
  const Fp8Row row{problem_.hidden};
  data.outputs.push_back({RowOutput::kCodes, 0, nullptr, array("codes", capacity * row.channels)});
  data.outputs.push_back(
      {RowOutput::kScales, 0, nullptr, array("scales", capacity * row.scales_bytes())});
}

Operation Workload::dispatch() {
  const size_t capacity = problem_.shape.capacity;
  ScatterData data{
      {{rows("x", 0), type(), problem_.wire}},
      {{RowOutput::kCopy, 0, nullptr, rows("rows", capacity)}},
      {scalars("weights", 0), scalars("row weights", capacity), scalar_bytes(problem_.element)}};
  if (problem_.wire != Wire::kAsItIs && problem_.keep) add_fp8_outputs(data);
  if (problem_.awkward) {
    data.vectors.push_back({array("labels", 0), {kLabelBytes}});
    data.outputs.push_back(
        {RowOutput::kCopy, 1, nullptr, array("row labels", capacity * kLabelBytes)});
  }
  return operation(data, true);
}

Operation Workload::dispatch_fp8() {
  ScatterData data{{{rows("x", 0), type(), Wire::kFp8}},
                   {},
                   {scalars("weights", 0), scalars("row weights", problem_.shape.capacity),
                    scalar_bytes(problem_.element)}};
  add_fp8_outputs(data);
  return operation(data, true);
}

Operation Workload::scatter() {
  const size_t capacity = problem_.shape.capacity;
  return operation(ScatterData{{{rows("x", 0), type()}},
                               {{RowOutput::kCopy, 0, nullptr, rows("rows again", capacity)}},
                               {scalars("weights", 0), scalars("row weights again", capacity),
                                scalar_bytes(problem_.element)}});
}

Operation Workload::spread() {
  const size_t capacity = problem_.shape.capacity;
  return operation(
      ScatterData{{{rows("x", 0), type()}},
                  {{RowOutput::kScale, 0, scalars("row weights", 0), rows("scaled rows", capacity)},
                   {RowOutput::kDot, 0, rows("rows", 0), scalars("dots", capacity)}}});
}

Operation Workload::gather() {
  const Shape& shape = problem_.shape;
  return operation(GatherData{{{{{rows("rows", 0), nullptr}}, rows("sums", shape.tokens), type()}},
                              {scalars("row weights", 0), scalars("slot weights", shape.slots()),
                               scalar_bytes(problem_.element)}});
}

Operation Workload::combine() {
  GatherData::Sum sum{
      {{rows("rows", 0), scalars("row weights", 0)}}, rows("y", problem_.shape.tokens), type()};
  if (problem_.awkward && problem_.seed % 2) sum.operands.push_back({rows("rows", 0), nullptr});
  return operation(GatherData{{sum}});
}

Operation Workload::staged(Step step, Stage stage) {
  Operation made = (this->*step)();
  if (stage == Stage::kWhole) return made;
  made.stage = stage;
  made.form = std::ranges::find(kSteps, step) - kSteps;
  made.ticket = words(concat("scratch for ticket ", made.form), 1);
  return made;
}

std::map<std::string, std::vector<std::byte>> Workload::contents() const {
  std::map<std::string, std::vector<std::byte>> all;
  for (const auto& [name, array] : arrays_) {
    if (name.starts_with("scratch")) continue;
    all[name].resize(array.bytes);
    copy(all[name].data(), array.data, array.bytes);
  }
  return all;
}

std::string first_difference(const Workload& expected, const Workload& actual) {
  const auto theirs = actual.contents();
  for (const auto& [name, bytes] : expected.contents()) {
    if (name == "layout")
      continue;  // Only the GPU kernels have one, and later calls show it right.
    const auto [ours, other] = std::ranges::mismatch(bytes, theirs.at(name));
    if (ours == bytes.end()) continue;
    return concat("byte ", ours - bytes.begin(), " of ", name, " is ", static_cast<int>(*other),
                  ", expected ", static_cast<int>(*ours));
  }
  return "";
}

}  // namespace uccl_ep::testing
