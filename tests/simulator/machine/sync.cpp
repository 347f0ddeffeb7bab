// Everything that makes threads wait for each other: warp instructions, barriers and mbarriers.

#include "state.h"

namespace sim {

static bool is_in(u32 mask, u32 lane) { return mask >> lane & 1; }

bool meet(const char* instruction, u32 mask, void* operands) {
  Thread& thread = self();
  Warp& warp = *thread.warp;
  if (!is_in(mask, thread.lane))
    fault("%s has the mask %#x, which leaves out its own lane", instruction, mask);
  thread.waits_at = instruction;
  thread.waits_for = mask;
  thread.operands = operands;
  warp.meeting |= 1u << thread.lane;

  auto all_here = [&] {
    if (mask & warp.alive & ~warp.meeting) return false;
    for (u32 lane = 0; lane < WARP; ++lane) {
      const Thread& other = warp.lanes[lane];
      if (is_in(mask & warp.alive, lane) && (other.waits_at != instruction || other.waits_for != mask))
        return false;
    }
    return true;
  };
  // A lane that exits wakes the others without ending their meeting, as it may have been the last.
  while (!all_here()) {
    sleep();
    if (!is_in(warp.meeting, thread.lane)) return false;
  }
  warp.meeting &= ~mask;
  warp.ready |= mask & warp.alive;
  return true;
}

bool meet_whole_warp(const char* instruction, void* operands) {
  bool last = meet(instruction, ALL_LANES, operands);
  if (last && self().warp->alive != ALL_LANES)
    fault("%s needs the whole warp, but lanes have exited", instruction);
  return last;
}

namespace {
struct Exchange {
  u32 value, source, result;
};
}  // namespace

template <class Visit>
static void for_each_lane(u32 mask, Visit visit) {
  Warp& warp = *self().warp;
  for (u32 lane = 0; lane < WARP; ++lane)
    if (is_in(mask & warp.alive, lane)) visit(*static_cast<Exchange*>(warp.lanes[lane].operands));
}

void sync_warp(u32 mask) { meet("bar.warp.sync", mask, nullptr); }

u32 shuffle(u32 mask, u32 value, u32 source) {
  Exchange own{value, source % WARP, 0};
  if (meet("shfl.sync", mask, &own)) {
    Warp& warp = *self().warp;
    for_each_lane(mask, [&](Exchange& lane) {
      bool defined = is_in(mask & warp.alive, lane.source);
      lane.result = defined ? static_cast<Exchange*>(warp.lanes[lane.source].operands)->value : ~0u;
    });
  }
  return own.result;
}

static u32 reduce_as(const char* instruction, u32 mask, u32 value, u32 (*combine)(u32, u32)) {
  Exchange own{value, 0, 0};
  if (meet(instruction, mask, &own)) {
    for_each_lane(mask, [&](Exchange& lane) { value = &lane == &own ? value : combine(value, lane.value); });
    for_each_lane(mask, [&](Exchange& lane) { lane.result = value; });
  }
  return own.result;
}

u32 reduce(u32 mask, u32 value, u32 (*combine)(u32, u32)) {
  return reduce_as("redux.sync", mask, value, combine);
}

u32 ballot(u32 mask, bool vote) {
  return reduce_as("vote.sync", mask, u32{vote} << self().lane, [](u32 a, u32 b) { return a | b; });
}

void set_registers(u32 count, bool more) {
  if (count < 24 || count > 256 || count % 8)
    fault("setmaxnreg.%s cannot take %u", more ? "inc" : "dec", count);
  meet_whole_warp("setmaxnreg", nullptr);
}

static void settle(Block& block, NamedBarrier& barrier) {
  u32 needed = barrier.threads ? barrier.threads : WARP * block.alive_warps;
  if (barrier.arrived == 0 || barrier.arrived < needed) return;
  for (u32* tally : barrier.tallies) *tally = barrier.votes;
  barrier.tallies.clear();
  barrier.arrived = barrier.votes = 0;
  barrier.rounds.advance();
}

namespace {
struct Arrival {
  u32 id, threads, vote, tally;
  u64 round;
};
}  // namespace

// Barriers count whole warps, however many of a warp's lanes have exited.
static void arrive(const char* instruction, Arrival& own, bool waits) {
  if (own.id >= 16 || own.threads % WARP) fault("there is no barrier %u of %u threads", own.id, own.threads);
  if (!meet(instruction, ALL_LANES, &own)) return;
  NamedBarrier& barrier = own_block().barriers[own.id];
  if (barrier.arrived && barrier.threads != own.threads)
    fault("barrier %u is in use for %u threads, not %u", own.id, barrier.threads, own.threads);
  for (u32 lane = 0; lane < WARP; ++lane) {
    if (!is_in(self().warp->alive, lane)) continue;
    Arrival& arrival = *static_cast<Arrival*>(self().warp->lanes[lane].operands);
    if (arrival.id != own.id) fault("lanes of one warp are at barriers %u and %u", own.id, arrival.id);
    arrival.round = barrier.rounds.count + 1;
    barrier.votes += arrival.vote;
    if (waits) barrier.tallies.push_back(&arrival.tally);
  }
  barrier.threads = own.threads;
  barrier.arrived += WARP;
  settle(own_block(), barrier);
}

u32 barrier_sync(u32 id, u32 threads, bool vote) {
  Arrival own{id, threads, vote, 0, 0};
  arrive("bar.sync", own, true);
  own_block().barriers[id].rounds.await(own.round, "barrier", id);
  return own.tally;
}

void barrier_arrive(u32 id, u32 threads) {
  Arrival own{id, threads, 0, 0, 0};
  arrive("bar.arrive", own, false);
}

void before_exit() {
  Thread& thread = self();
  Warp& warp = *thread.warp;
  Block& block = *warp.block;
  if (!thread.accumulators.empty()) fault("exits without waiting for a wgmma");
  warp.alive &= ~(1u << thread.lane);
  warp.ready |= warp.meeting;
  if (warp.alive) return;
  if (block.alive_warps == 1 && block.transfers)
    fault("the block exits while %u tensor copies still use its shared memory", block.transfers);
  --block.alive_warps;
  for (NamedBarrier& barrier : block.barriers) settle(block, barrier);
}

// Both counts of an mbarrier have 20 bits.
constexpr u32 MBARRIER_LIMIT = 1 << 20;
// Its state is kept aside. Its bytes hold this, so that a stray store to them shows.
constexpr u8 MBARRIER_MARK = 0xfb;

void mbarrier_init(u32 address, u32 arrivals) {
  if (arrivals == 0 || arrivals >= MBARRIER_LIMIT) fault("an mbarrier cannot count %u arrivals", arrivals);
  std::memset(shared_at(address, 8, 8, ASYNC_WRITE), MBARRIER_MARK, 8);
  Mbarrier& barrier = own_block().mbarriers[address];
  if (!barrier.phases.waiters.empty()) fault("initialises an mbarrier that threads wait at");
  barrier = {arrivals, arrivals, 0, {}};
}

Mbarrier& mbarrier_at(u32 address) {
  const u8* bytes = shared_at(address, 8, 8, READ);
  auto found = own_block().mbarriers.find(address);
  if (found == own_block().mbarriers.end() || std::count(bytes, bytes + 8, MBARRIER_MARK) != 8)
    fault("the mbarrier at shared offset %u is uninitialised or overwritten", address - SHARED_BASE);
  return found->second;
}

void settle(Mbarrier& barrier) {
  if (barrier.missing || barrier.pending_bytes) return;
  barrier.missing = barrier.arrivals;
  barrier.phases.advance();
}

void count_arrival(u32 address, u32 expected_bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  barrier.pending_bytes += expected_bytes;
  if (barrier.missing == 0 || barrier.pending_bytes >= MBARRIER_LIMIT)
    fault("the mbarrier at shared offset %u gets too many arrivals or bytes in one phase",
          address - SHARED_BASE);
  --barrier.missing;
  settle(barrier);
}

void mbarrier_arrive(u32 address, u32 expected_bytes) {
  count_arrival(address, expected_bytes);
  let_others_run();
}

// A thread that sleeps through two phases sees the same parity again, as on the hardware.
void mbarrier_wait(u32 address, u32 parity) {
  if (parity > 1) fault("an mbarrier has no parity %u", parity);
  Progress& phases = mbarrier_at(address).phases;
  while (phases.count % 2 == parity)
    phases.await(phases.count + 1, "the mbarrier at shared offset", address - SHARED_BASE);
}

}  // namespace sim
