// Shared and global memory, with every access checked.

#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

namespace sim {

static const char* verb(Access access) {
  return access == WRITE || access == ASYNC_WRITE ? "writes" : "reads";
}

// Only a proxy fence orders an ordinary access before one by the copy engine or wgmma. Without it
// they may miss a store, or overwrite what a load has yet to read.
static void check_fenced(const SharedUse& use, u32 offset, Access access, const char* what) {
  if (use.thread && std::max(use.thread->last_proxy_fence, self().last_proxy_fence) < use.time)
    fault("%s shared offset %u asynchronously, with no proxy fence since thread %u %s it", verb(access),
          offset, use.thread->index, what);
}

u8* shared_at(u32 address, u32 bytes, u32 alignment, Access access) {
  Block& block = own_block();
  const u32 offset = address - SHARED_BASE;
  if (u64{offset} + bytes > block.shared.size())
    fault("%s %u bytes at offset %d, outside the %zu bytes of shared memory", verb(access), bytes, offset,
          block.shared.size());
  if (address & (alignment - 1))
    fault("%s shared offset %u, which is not aligned to %u bytes", verb(access), offset, alignment);
  for (u32 chunk = offset / 16; 16 * chunk < offset + bytes; ++chunk) {
    SharedUse &read = block.reads[chunk], &write = block.writes[chunk];
    if (access == READ) read = {++machine->memory_clock, &self()};
    if (access == WRITE) write = {++machine->memory_clock, &self()};
    if (access == ASYNC_READ) check_fenced(write, 16 * chunk, access, "wrote");
    if (access == ASYNC_WRITE) {
      check_fenced(read, 16 * chunk, access, "read");
      read = write = {};
    }
  }
  return block.shared.data() + offset;
}

// Buffers lie so far apart that the upper bits of a stray address still say which one was meant.
constexpr int BUFFER_SHIFT = 44;

// The host's own tensors have no bounds that the machine knows, but a wild address need not be a crash.
static bool is_mapped(u64 address) {
  static const u64 PAGE_BYTES = sysconf(_SC_PAGESIZE);
  const u64 page = address & -PAGE_BYTES;
  u8 is_resident;
  return !machine->mapped_pages.insert(page).second ||
         mincore(reinterpret_cast<void*>(page), 1, &is_resident) == 0;
}

u8* global_at(const void* pointer, u64 bytes, u32 alignment, Access access) {
  const u64 address = reinterpret_cast<u64>(pointer);
  const Buffer *first = machine->launch.buffers, *end = first + machine->launch.buffer_count;
  const Buffer* buffer =
      std::find_if(first, end, [&](const Buffer& it) { return (it.address ^ address) >> BUFFER_SHIFT == 0; });
  const Buffer host = {"the host's memory", nullptr, 0, ~0ull, true};
  if (buffer == end) {
    if (!machine->launch.reaches_host || !is_mapped(address))
      fault("%s address %#llx, outside every buffer", verb(access), address);
    buffer = &host;
  }
  const u64 offset = address - buffer->address;
  auto refuse = [&](const std::string& reason) {
    fault("%s %llu bytes at offset %lld of %s, %s", verb(access), bytes, offset, buffer->name,
          reason.c_str());
  };
  if (offset > buffer->bytes || bytes > buffer->bytes - offset)
    refuse(formatted("outside its %llu bytes", buffer->bytes));
  if (address & (alignment - 1)) refuse(formatted("which is not aligned to %u bytes", alignment));
  if (access == WRITE && !buffer->writable) refuse("which is an input");
  if (!own_block().may_touch_global) refuse("before the block has waited for the previous kernel");
  return reinterpret_cast<u8*>(reinterpret_cast<u64>(buffer->memory) + offset);
}

void load_shared(void* to, u32 address, u32 bytes, u32 alignment) {
  std::memcpy(to, shared_at(address, bytes, alignment, READ), bytes);
}

void store_shared(u32 address, const void* from, u32 bytes, u32 alignment) {
  std::memcpy(shared_at(address, bytes, alignment, WRITE), from, bytes);
}

void load_global(void* to, const void* from, u32 bytes, u32 alignment) {
  std::memcpy(to, global_at(from, bytes, alignment, READ), bytes);
}

void store_global(void* to, const void* from, u32 bytes, u32 alignment) {
  std::memcpy(global_at(to, bytes, alignment, WRITE), from, bytes);
}

void wait_for_predecessor() { own_block().may_touch_global = machine->has_waited = true; }

void work_beside_predecessor() { own_block().may_touch_global = machine->works_beside = true; }

void fence_async_proxy() { self().last_proxy_fence = machine->memory_clock; }

}  // namespace sim
