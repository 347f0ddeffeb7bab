// The state of a launch, shared by the parts of the machine.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "fiber.h"
#include "machine.h"

#pragma GCC visibility push(hidden)
namespace sim {

// NaN in every float format.
constexpr u8 POISON = 0xff;
constexpr u32 WARPGROUP = 4 * WARP;

// These three match the structs of the same names in `gpu/src/launch.rs`.
struct Buffer {
  const char* name;
  u8* memory;
  u64 address, bytes;
  bool writable;
};

struct TensorMap {
  char signature[8];
  const u8* address;
  u64 byte_strides[5];  // From the innermost axis outwards, like the sizes.
  u32 sizes[5], box_sizes[5], rank;
};

struct Launch {
  void (*kernel)(const void* params);
  const void* params;
  const Buffer* buffers;
  u64 seed;
  u32 buffer_count, resident_blocks, blocks, threads, shared_bytes;
  bool starts_early;  // Whether it may start before the previous kernel has finished.
  bool reaches_host;  // Whether an address outside the buffers may be one of this process.
};

struct Thread;
struct Warp;
struct Block;

// A count that only rises, and the threads that wait for it to get somewhere.
struct Progress {
  u64 count = 0;
  std::vector<std::pair<Thread*, u64>> waiters;

  void advance();
  void await(u64 target, const char* what, u32 which);
};

// One thread's asynchronous operations of one kind, which it waits for in committed groups.
struct Groups {
  u64 issued = 0, retired = 0;
  std::vector<u64> ends;

  void commit() { ends.push_back(issued); }

  // How many operations have finished once only the newest `groups_left` groups may be pending.
  u64 due(u32 groups_left) {
    if (ends.size() <= groups_left) return retired;
    u64 end = ends[ends.size() - groups_left - 1];
    ends.erase(ends.begin(), ends.end() - groups_left);
    return end;
  }
};

struct Copy {
  u8* to;
  const u8* from;
  u32 bytes, source_bytes;
};

struct Accumulators {
  float* registers;
  u32 count;
};

struct Thread {
  Context context;
  Warp* warp;
  u32 index, lane;

  // What it waits at, for meetings and for the report of a deadlock.
  const char* waits_at = nullptr;
  u32 waits_for = 0;
  void* operands = nullptr;

  u64 last_proxy_fence = 0;
  bool wgmma_fenced = false;
  Groups copy_groups, store_groups, wgmma_groups;
  std::vector<Copy> copies;
  std::vector<std::function<void()>> stores;
  std::vector<Accumulators> accumulators;
  Progress stores_done;
  Stack stack;
};

struct Warp {
  Block* block;
  Thread* lanes;
  u32 alive, ready, meeting = 0;
  u32 weight = 1;
};

// A wgmma that some or all threads of its warpgroup have issued.
struct Product {
  Wgmma instruction;
  u32 issuers = 0;
  std::array<float*, WARPGROUP> sums;
  std::array<const u32*, WARPGROUP> a_registers;
};

struct Warpgroup {
  std::deque<Product> products;
  Progress done;
};

struct NamedBarrier {
  u32 threads = 0, arrived = 0, votes = 0;
  std::vector<u32*> tallies;
  Progress rounds;
};

struct Mbarrier {
  u32 arrivals, missing;
  long long pending_bytes = 0;
  Progress phases;
};

// The last ordinary store to 16 bytes of shared memory.
struct SharedUse {
  u64 time = 0;
  const Thread* thread = nullptr;
};

struct Block {
  u32 index, alive_warps;
  bool may_touch_global;
  u32 transfers = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<NamedBarrier, 16> barriers;
  std::map<u32, Mbarrier> mbarriers;
  std::vector<u8> shared;
  std::vector<SharedUse> reads, writes;
};

enum Engine { TENSOR_LOAD, TENSOR_STORE, TENSOR_CORE, ENGINES };

// Asynchronous work: it finishes at `due`, or sooner if no thread can run without it.
struct Pending {
  u64 due;
  const Progress* progress;
  Thread* issuer;
  std::function<void()> finish;
};

struct Machine {
  Launch launch;
  u64 random_state;
  u64 turns = 0, memory_clock = 0;
  Context scheduler;
  Thread* current = nullptr;
  u32 lanes_to_run = 0;
  bool descending = false, woke_a_warp = false;
  bool has_waited = false, works_beside = false;  // as to the previous kernel
  std::array<u32, ENGINES> latencies;
  std::vector<std::unique_ptr<Block>> blocks;
  std::vector<Pending> pending;
  std::unordered_set<u64> mapped_pages;
  std::string fault;

  u32 random_below(u64 limit);
};

inline thread_local Machine* machine __attribute__((tls_model("initial-exec")));
inline Thread& self() { return *machine->current; }
inline Block& own_block() { return *self().warp->block; }

std::string formatted(const char* format, ...) __attribute__((format(printf, 1, 2)));

// scheduler.cpp
void sleep();
void defer(Engine engine, const Progress& progress, std::function<void()> finish);

// sync.cpp
// Waits until every live lane of `mask` has come to the same instruction. Returns true in the last
// lane to come, which must then act for all, on each lane's `operands`.
bool meet(const char* instruction, u32 mask, void* operands);
// The same, for an instruction that needs all 32 lanes.
bool meet_whole_warp(const char* instruction, void* operands);
void before_exit();
Mbarrier& mbarrier_at(u32 address);
void settle(Mbarrier& barrier);
void count_arrival(u32 address, u32 expected_bytes);

// memory.cpp
// ASYNC_READ is checked when a read is issued; LATE_READ is that read taking place.
enum Access { READ, WRITE, ASYNC_READ, LATE_READ, ASYNC_WRITE };
u8* shared_at(u32 address, u32 bytes, u32 alignment, Access access);
u8* global_at(const void* address, u64 bytes, u32 alignment, Access access);

// The 16-byte chunks of a `width`-byte row are permuted by the address bits above 128 bytes.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

}  // namespace sim
#pragma GCC visibility pop
