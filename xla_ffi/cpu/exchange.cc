// The course of a call on a CPU, from claiming a buffer slot to its last record.
#include "xla_ffi/cpu/exchange.h"

#include <cstring>
#include <set>

#include "xla_ffi/cpu/processor.h"

namespace uccl_ep::cpu {

Exchange::Exchange(const CallContext& context, const Operation& operation, size_t scalar_bytes,
                   std::span<int32_t> headers)
    : rings_(context.rings),
      rank_(rings_.rank()),
      ranks_(rings_.layout().ranks),
      shape_(operation.shape),
      hops_(forwarding_of(rings_.layout(), shape_).any() ? rings_.hosts().hops.data() : nullptr),
      record_(shape_.top_k, operation.routing.has_value(), scalar_bytes),
      header_layout_{rings_.layout().lanes, operation.routing ? uint32_t(shape_.experts) : 0},
      stage_(operation.stage),
      gathers_(std::holds_alternative<GatherData>(operation.data)),
      headers_(rings_, claim_buffer_slot(context, operation, headers)),
      lanes_(ranks_ * header_layout_.lanes) {
  for (uint32_t peer : rings_.peers()) {
    for (uint32_t l = 0; l < header_layout_.lanes; ++l) find_rings(peer, l);
  }
}

Headers::Options Exchange::claim_buffer_slot(const CallContext& context, const Operation& operation,
                                             std::span<int32_t> memory) {
  if (has_changed_operands(stage_, operation.ticket)) throw failures::changed_operands(rank_);
  BufferSlots& slots = rings_.buffer_slots;
  buffer_slot_ = slots.resumed_by(stage_, operation.ticket, operation.form);
  resumed_ = buffer_slot_ != BufferSlots::kNone;
  if (!resumed_) buffer_slot_ = slots.choose(rings_.claims++);
  Signature& signature = slots.signatures[buffer_slot_];
  const std::string_view text = context.description;
  if (!resumed_) signature = Signature::of(context.call, text.data(), text.size());
  slots.open[buffer_slot_] = stage_ == Stage::kStart;
  if (stage_ == Stage::kStart) *operation.ticket = ticket_for(context.call, operation.form);
  stamp_ = static_cast<uint32_t>(signature.call);
  const ManifestLayout manifest{{static_cast<uint32_t>(shape_.tokens), header_layout_.lanes},
                                operation.routing.has_value(),
                                hops_ ? rings_.layout().forwarding.local_ranks : 0};
  return {buffer_slot_, signature, header_layout_, memory, manifest};
}

// If a peer's tokens come through a forwarder, their rows travel on a forward ring.
void Exchange::find_rings(uint32_t peer, uint32_t number) {
  Duplex& direct = rings_.lane(peer, buffer_slot_, number);
  HeadStart& head_start = rings_.head_start(buffer_slot_, peer, number);
  if (!resumed_) head_start = {direct.out.mark(), 0};
  Lane& found = lane(peer, number) = {&direct.out, &direct.in, 0, 0, head_start.records};
  if (hops_ == nullptr || hops_[peer].forwarder == Hop::kNone) return;
  Duplex& intra_node =
      rings_.forward_ring(hops_[hops_[peer].forwarder].local_rank, hops_[peer].source, number);
  if (gathers_) {
    found.out = &intra_node.out;
    found.to_forwarder = true;
  } else {
    found.in = &intra_node.in;
  }
}

void Exchange::follow(const Plan& plan) {
  const Damage damage = find_damage(plan, shape_, ranks_);
  if (damage != Damage::kNone) throw failures::damaged_routing(damage);
  const int32_t local_experts = shape_.experts / ranks_;
  for (int32_t slot = 0; slot < shape_.slots(); ++slot) {
    if (const int32_t id = plan.ids[slot]; id >= 0) {
      headers_.slots_sent(id / local_experts) += slot_digest(slot, id % local_experts);
    }
  }
  for (uint32_t source = 0; source < ranks_; ++source) {
    for (const auto& [slot, row] : arrivals_from(plan, source)) {
      headers_.slots_held(source) += slot_digest(slot, plan.expert_index[row]);
    }
  }
  if (headers_.slots_sent(rank_) != headers_.slots_held(rank_)) routings_differ(rank_);
}

// A header counts the records that end at its receiver, even those that a forwarder brings.
void Exchange::route(const int32_t* ids) {
  Destinations ranks(ids, shape_, ranks_, nullptr), destinations(ids, shape_, ranks_, hops_);
  for (int32_t token = 0; token < shape_.tokens; ++token) {
    const uint32_t number = rings_.layout().lane_of(token), place = token / header_layout_.lanes;
    const auto holders = ranks.of(token);
    for (uint32_t rank : holders) {
      if (!gathers_) ++headers_.records(rank, number);
      if (Manifest& theirs = headers_.manifest_to(rank); theirs.layout().dispatch) {
        theirs.add(ManifestLayout::kForReceiver, number, place);
      }
      if (hops_ == nullptr || hops_[rank].host == Hop::kNone) continue;
      Manifest& forwarders = headers_.manifest_to(hops_[rank].via);
      forwarders.add(forwarders.layout().for_host(), number, place);
      forwarders.add(forwarders.layout().for_local_rank(hops_[rank].local_rank), number, place);
    }
    for (uint32_t peer : hops_ ? destinations.of(token) : holders) {
      if (peer != rank_) ++(gathers_ ? lane(peer, token).to_receive : lane(peer, token).to_send);
    }
  }
  for (uint32_t peer : rings_.peers()) headers_.manifest_to(peer).write_counts();
}

void Exchange::will_return(uint32_t peer, int32_t token) {
  ++lane(peer, token).to_send;
  ++headers_.records(peer, rings_.layout().lane_of(token));
}

void Exchange::start() {
  const BufferLayout& layout = rings_.layout();
  if (ranks_ > 1 && record_.bytes > layout.lane_bytes()) {
    throw failures::wide_record(layout, record_.bytes);
  }
  for (const Lane& lane : lanes_) records_left_ += lane.to_send + lane.to_receive;
  begin_headers();
  // In a start that waits, advance() does the sending, so that the network's share is not the last.
  const bool waits = stage_ == Stage::kStart && is_forwarded_gather();
  while (!waits && send_and_publish()) {
  }
  starting_ = false;
  if (stage_ == Stage::kStart && !waits) end_start();
}

void Exchange::begin_headers() {
  if (is_forwarded_gather()) {
    const uint32_t split = tokens_forwarded_by_start(rings_.layout(), shape_.tokens, record_.bytes);
    if (stage_ == Stage::kStart) end_forwarded_ = split;
    if (resumed_) first_forwarded_ = split;
    resumed_&& first_forwarded_ == end_forwarded_ ? headers_.omit() : headers_.begin();
  } else if (!resumed_) {
    headers_.begin();
  }
  headers_.send();
}

void Exchange::end_start() {
  for (uint32_t peer : rings_.peers()) {
    for (uint32_t l = 0; l < header_layout_.lanes; ++l) {
      rings_.head_start(buffer_slot_, peer, l).records = lane(peer, l).sent;
    }
  }
  done_ = true;
}

bool Exchange::advance() {
  bool progress = headers_.send();
  const bool sent = send_and_publish();
  progress |= sent;
  progress |= headers_.receive();
  if (!headers_.awaited().empty()) return progress;
  if (!std::exchange(placed_, true)) accept_headers();
  if (forwarder_) progress |= forwarder_->advance(kBatchBytes);
  if (stage_ == Stage::kStart) {
    const auto held_up = [](const Lane& lane) { return lane.to_forwarder && lane.full; };
    if (sent || std::ranges::any_of(lanes_, held_up) || !headers_.unsent().empty() ||
        (forwarder_ && !forwarder_->done())) {
      return progress;
    }
    end_start();
    return true;
  }
  progress |= receive();
  if (!headers_.unsent().empty() || records_left_ > 0 || !local_work_done() ||
      (forwarder_ && !forwarder_->done())) {
    return progress;
  }

  for (Lane& lane : lanes_) {
    if (lane.in) lane.in->flush();  // A later start() must find its rings empty.
  }
  finish();
  row_kernels().fence();
  return done_ = true;
}

void Exchange::accept_headers() {
  for (uint32_t peer : rings_.peers()) {
    for (uint32_t l = 0; !gathers_ && l < header_layout_.lanes; ++l) {
      const int32_t records = header(peer)[HeaderLayout::kRecords + l];
      const Manifest& manifest = manifest_from(peer);
      if (records < 0 || records > shape_.tokens ||
          (manifest.layout().dispatch &&
           manifest.count(ManifestLayout::kForReceiver, l) != static_cast<uint32_t>(records))) {
        throw failures::bad_header(peer);
      }
      records_left_ += lane(peer, l).to_receive = records;
    }
  }
  if (hops_ && first_forwarded_ < end_forwarded_) {
    forwarder_.emplace(rings_, headers_,
                       Forwarder::Options{buffer_slot_, stamp_, first_forwarded_, end_forwarded_,
                                          record_.bytes, merger()});
  }
  on_headers();
}

// Partial chunks go out as soon as nothing more can be added to them.
bool Exchange::send_and_publish() {
  if (send()) return true;
  for (Lane& lane : lanes_) {
    if (lane.out) lane.out->flush();
  }
  return false;
}

std::vector<uint32_t> Exchange::awaited() const {
  if (!headers_.awaited().empty()) return headers_.awaited();
  std::set<uint32_t> peers(headers_.unsent().begin(), headers_.unsent().end());
  for (size_t i = 0; i < lanes_.size(); ++i) {
    const Lane& lane = lanes_[i];
    const uint32_t peer = i / header_layout_.lanes;
    if (stage_ == Stage::kStart) {
      if (lane.to_forwarder && lane.full) peers.insert(hops_[peer].forwarder);
    } else if (lane.to_send > 0 || lane.to_receive > 0) {
      peers.insert(peer);
    }
  }
  if (forwarder_) forwarder_->add_awaited(peers);
  add_awaited(peers);
  peers.erase(rank_);
  return {peers.begin(), peers.end()};
}

bool Exchange::sent_by_start(uint32_t peer, int32_t token) {
  Lane& used = lane(peer, token);
  if (used.sent >= used.head_start) return false;
  ++used.sent, --used.to_send, --records_left_;
  return true;
}

std::byte* Exchange::reserve(uint32_t peer, int32_t token) {
  Lane& used = lane(peer, token);
  // Forward rings are not double-buffered, so they get only what is forwarded in this stage.
  const bool closed = used.to_forwarder
                          ? starting_ || static_cast<uint32_t>(token) >= end_forwarded_
                          : used.full && stage_ == Stage::kStart;
  if (closed) return nullptr;
  std::byte* record = used.out->reserve(record_.bytes);
  used.full = record == nullptr;
  const Label label{token, stamp_};
  if (record != nullptr) std::memcpy(record, &label, sizeof(label));
  return record;
}

void Exchange::commit(uint32_t peer, int32_t token) {
  Lane& used = lane(peer, token);
  used.out->commit(record_.bytes);
  if (--used.to_send == 0) used.out->flush();
  ++used.sent, --records_left_;
}

const std::byte* Exchange::peek(uint32_t peer, int32_t token) {
  const std::byte* record = lane(peer, token).in->peek(record_.bytes);
  if (record && std::memcmp(record + offsetof(Label, stamp), &stamp_, sizeof(stamp_)) != 0) {
    throw failures::bad_records(peer);
  }
  return record;
}

void Exchange::release(uint32_t peer, int32_t token) {
  lane(peer, token).in->release(record_.bytes);
  --lane(peer, token).to_receive;
  --records_left_;
}

std::unique_ptr<Exchange> make_exchange(const CallContext& context, const Operation& operation) {
  if (operation.routing) return make_dispatch(context, operation);
  if (std::holds_alternative<RaggedData>(operation.data)) return make_ragged(context, operation);
  const bool gathers = std::holds_alternative<GatherData>(operation.data);
  return gathers ? make_gather(context, operation) : make_scatter(context, operation);
}

}  // namespace uccl_ep::cpu
