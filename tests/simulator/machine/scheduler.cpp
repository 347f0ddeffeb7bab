// Runs a launch: picks, by the seed, which warp goes next and when asynchronous work finishes.

#include <cstdarg>
#include <cstdio>
#include <numeric>

#include "state.h"

namespace sim {

// A launch that takes more turns than this is taken to spin for ever.
constexpr u64 MOST_TURNS = 1 << 27;

u32 Machine::random_below(u64 limit) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * limit >> 32;
}

static std::string formatted_list(const char* format, va_list arguments) {
  char text[512];
  vsnprintf(text, sizeof text, format, arguments);
  return text;
}

std::string formatted(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = formatted_list(format, arguments);
  va_end(arguments);
  return text;
}

// Kernels hold nothing that needs unwinding, so the fibers are simply never resumed.
void fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  machine->fault = formatted("block %u, thread %u: ", own_block().index, self().index);
  machine->fault += formatted_list(format, arguments);
  va_end(arguments);
  sim_switch(&self().context, machine->scheduler);
  __builtin_unreachable();
}

Place place() { return {self().index, machine->launch.threads, own_block().index, machine->launch.blocks}; }

// In a turn, each ready lane of one warp runs until it yields. Lanes hand over to each other directly.
static void next_lane(Machine& gpu, Warp& warp, Context* save) {
  if (gpu.lanes_to_run == 0) return sim_switch(save, gpu.scheduler);
  u32 lane = gpu.descending ? 31 - __builtin_clz(gpu.lanes_to_run) : __builtin_ctz(gpu.lanes_to_run);
  gpu.lanes_to_run ^= 1u << lane;
  gpu.current = warp.lanes + lane;
  sim_switch(save, gpu.current->context);
}

void sleep() {
  Thread& thread = self();
  thread.warp->ready &= ~(1u << thread.lane);
  next_lane(*machine, *thread.warp, &thread.context);
}

void let_others_run() { next_lane(*machine, *self().warp, &self().context); }

void Progress::await(u64 target, const char* what, u32 which) {
  if (count >= target) return;
  self().waits_at = what;
  self().waits_for = which;
  waiters.emplace_back(&self(), target);
  sleep();
}

void Progress::advance() {
  ++count;
  size_t kept = 0;
  for (auto [thread, target] : waiters) {
    if (count < target) {
      waiters[kept++] = {thread, target};
    } else {
      thread->warp->ready |= 1u << thread->lane;
      machine->woke_a_warp = true;
    }
  }
  waiters.resize(kept);
}

void defer(Engine engine, const Progress& progress, std::function<void()> finish) {
  u64 due = machine->turns + machine->random_below(machine->latencies[engine]);
  machine->pending.push_back({due, &progress, &self(), std::move(finish)});
}

static void run_thread() {
  machine->launch.kernel(machine->launch.params);
  before_exit();
  sleep();
}

static std::unique_ptr<Block> start_block(const Launch& launch, u32 index) {
  auto block = std::make_unique<Block>();
  block->index = index;
  block->alive_warps = launch.threads / WARP;
  block->may_touch_global = !launch.starts_early;
  block->threads = std::vector<Thread>(launch.threads);
  block->warps.resize(launch.threads / WARP);
  block->warpgroups.resize((launch.threads + WARPGROUP - 1) / WARPGROUP);
  block->shared.assign(launch.shared_bytes, POISON);
  block->reads.resize((launch.shared_bytes + 15) / 16);
  block->writes.resize(block->reads.size());
  for (u32 i = 0; i < launch.threads; ++i) {
    Thread& thread = block->threads[i];
    thread.context = thread.stack.start(run_thread, i);
    thread.warp = &block->warps[i / WARP];
    thread.index = i;
    thread.lane = i % WARP;
    if (thread.lane == 0) *thread.warp = {block.get(), &thread, ALL_LANES, ALL_LANES};
  }
  return block;
}

// Races hide under fair scheduling. So for a while some warps all but starve and some engines
// finish only what is waited for; then the roles are dealt again.
static void deal_speeds(Machine& gpu) {
  constexpr u32 LATENCIES[] = {1, 64, 1 << 16, 1 << 16};
  for (u32& latency : gpu.latencies) latency = LATENCIES[gpu.random_below(4)];
  for (auto& block : gpu.blocks)
    for (Warp& warp : block->warps) warp.weight = 1 << 5 * gpu.random_below(3);
  gpu.descending = gpu.random_below(2);
}

static Warp* pick_warp(Machine& gpu) {
  Warp* chosen = nullptr;
  u32 total = 0;
  for (auto& block : gpu.blocks)
    for (Warp& warp : block->warps)
      if (warp.ready && gpu.random_below(total += warp.weight) < warp.weight) chosen = &warp;
  return chosen;
}

static void finish(Machine& gpu, size_t index) {
  Pending work = std::move(gpu.pending[index]);
  gpu.pending.erase(gpu.pending.begin() + index);
  gpu.current = work.issuer;
  work.finish();
}

// With every thread asleep, finishes one piece of work: one that is waited for, if there is any.
static void finish_any(Machine& gpu) {
  size_t count = gpu.pending.size(), first = gpu.random_below(count);
  for (size_t i = 0; i < count; ++i)
    if (!gpu.pending[(first + i) % count].progress->waiters.empty()) return finish(gpu, (first + i) % count);
  finish(gpu, first);
}

static std::string describe_wait(const Block& block, const Thread& thread) {
  if (!(thread.warp->alive >> thread.lane & 1)) return "exited";
  if (thread.warp->ready >> thread.lane & 1) return "running";
  if (thread.warp->meeting >> thread.lane & 1) return formatted("at %s, for other lanes", thread.waits_at);
  std::string text = formatted("at %s %u", thread.waits_at, thread.waits_for);
  auto found = block.mbarriers.find(thread.waits_for + SHARED_BASE);
  if (found == block.mbarriers.end() || !strstr(thread.waits_at, "mbarrier")) return text;
  const Mbarrier& barrier = found->second;
  return text + formatted(", whose phase %llu lacks %u of %u arrivals and %lld bytes", barrier.phases.count,
                          barrier.missing, barrier.arrivals, barrier.pending_bytes);
}

static std::string describe_waits(const Block& block) {
  std::string text;
  for (size_t first = 0, end = 0; first < block.threads.size(); first = end) {
    std::string wait = describe_wait(block, block.threads[first]);
    while (end < block.threads.size() && describe_wait(block, block.threads[end]) == wait) ++end;
    text += formatted("\n  block %u, threads %zu to %zu: %s", block.index, first, end - 1, wait.c_str());
  }
  return text;
}

static void run_until_a_block_ends(Machine& gpu) {
  Warp* warp = nullptr;
  while (gpu.fault.empty()) {
    if (gpu.random_below(512) == 0) deal_speeds(gpu);
    ++gpu.turns;
    for (size_t i = 0; i < gpu.pending.size();) gpu.pending[i].due <= gpu.turns ? finish(gpu, i) : void(++i);

    if (!warp || !warp->ready || gpu.woke_a_warp || gpu.random_below(4) == 0) warp = pick_warp(gpu);
    gpu.woke_a_warp = false;
    if (gpu.turns > MOST_TURNS || (!warp && gpu.pending.empty())) {
      gpu.fault = (warp ? "the launch does not end" : "deadlock") + describe_waits(*gpu.blocks.front());
    } else if (!warp) {
      finish_any(gpu);
    } else {
      gpu.lanes_to_run = warp->ready;
      next_lane(gpu, *warp, &gpu.scheduler);
      if (warp->block->alive_warps == 0) return;
    }
  }
}

static void run(Machine& gpu) {
  std::vector<u32> waiting(gpu.launch.blocks);
  std::iota(waiting.begin(), waiting.end(), 0);
  for (size_t i = waiting.size(); i > 1; --i) std::swap(waiting[i - 1], waiting[gpu.random_below(i)]);
  u32 resident = 1 + gpu.random_below(gpu.launch.resident_blocks);
  while (gpu.fault.empty() && !(waiting.empty() && gpu.blocks.empty())) {
    for (; gpu.blocks.size() < resident && !waiting.empty(); waiting.pop_back())
      gpu.blocks.push_back(start_block(gpu.launch, waiting.back()));
    deal_speeds(gpu);
    run_until_a_block_ends(gpu);
    auto ended = [](auto& block) { return block->alive_warps == 0; };
    gpu.blocks.erase(std::remove_if(gpu.blocks.begin(), gpu.blocks.end(), ended), gpu.blocks.end());
  }
  if (gpu.fault.empty() && gpu.works_beside && !gpu.has_waited)
    gpu.fault = "the launch ends, and no block has waited for the previous kernel";
}

// Writes the fault, if any, to `message`, and returns its length.
extern "C" __attribute__((visibility("default"))) size_t sim_launch(const Launch* launch, char* message,
                                                                    size_t capacity) {
  Machine gpu;
  gpu.launch = *launch;
  gpu.random_state = (launch->seed + 1) * 0x9e3779b97f4a7c15ull;
  machine = &gpu;
  run(gpu);
  return gpu.fault.copy(message, capacity);
}

}  // namespace sim
