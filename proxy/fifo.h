// The command FIFO: many producers, one consumer, 16-byte slots.
//
// Each word that both sides see has one writer: a slot is its producer's, the tail is the
// consumer's. The ticket counter and a cached tail stay with the producers. A slot's lap bit says
// on which trip round the ring it was written, so slots are never cleared.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "proxy/command.h"
#include "proxy/error.h"

namespace uccl_ep {

class Fifo {
 public:
  // Tickets count up from `first`, so that tests can start them just below their wrap.
  explicit Fifo(uint32_t slots, uint64_t first = 0)
      : slots_(slots), shift_(std::countr_zero(slots)) {
    if (!std::has_single_bit(slots)) throw Error("a FIFO needs 2^n slots, got ", slots);
    ticket_ = cached_tail_ = tail_ = head_ = first;
    for (uint64_t i = 0; i < slots; ++i) slot(first + i) = Command{}.pack(lap(first + i) ^ 1);
  }

  // Any thread. While the FIFO is full this calls `keep_waiting`, which pauses and returns whether
  // to go on. Giving up leaves a hole that the consumer never passes: the FIFO is finished.
  template <typename Wait>
  bool push(const Command& command, Wait&& keep_waiting) {
    const uint64_t ticket = ticket_.fetch_add(1, std::memory_order_relaxed);
    // Acquires pop()'s release of the tail, directly or through another producer's cached copy.
    if (ticket - cached_tail_.load(std::memory_order_acquire) >= slots_.size()) {
      uint64_t tail;
      while (ticket - (tail = tail_.load(std::memory_order_acquire)) >= slots_.size()) {
        if (!keep_waiting()) return false;
      }
      cached_tail_.store(tail, std::memory_order_release);  // A stale value is only cautious.
    }
    const PackedCommand packed = command.pack(lap(ticket));
    slot(ticket).offsets = packed.offsets;
    std::atomic_ref(slot(ticket).control).store(packed.control, std::memory_order_release);
    return true;
  }

  // The consumer only. Takes as many commands as are ready and fit, and returns how many.
  size_t pop(std::span<Command> commands) {
    size_t count = 0;
    for (; count < commands.size(); ++count, ++head_) {
      // Acquires push()'s release, and with it the bytes that the command points to.
      const uint64_t control = std::atomic_ref(slot(head_).control).load(std::memory_order_acquire);
      if (Command::Lap::get(control) != lap(head_)) break;
      commands[count] = Command::unpack({slot(head_).offsets, control});
    }
    if (count > 0) tail_.store(head_, std::memory_order_release);
    return count;
  }

 private:
  PackedCommand& slot(uint64_t ticket) { return slots_[ticket & (slots_.size() - 1)]; }
  uint32_t lap(uint64_t ticket) const { return ticket >> shift_ & 1; }

  std::vector<PackedCommand> slots_;
  int shift_;
  alignas(128) std::atomic<uint64_t> ticket_;
  std::atomic<uint64_t> cached_tail_;
  alignas(128) std::atomic<uint64_t> tail_;
  alignas(128) uint64_t head_;
};

}  // namespace uccl_ep
