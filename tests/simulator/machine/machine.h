// What a simulated CUDA thread can ask of the GPU. It includes nothing, so kernels compile quickly.
// Each function follows the PTX ISA's description of the instruction that its comment names.
#pragma once

namespace sim {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = ~0u;

struct Place {
  u32 thread, threads, block, blocks;
};
__attribute__((const)) Place place();

// Ends the launch with a message, to which the machine adds the block and the thread.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

// Numbers.

enum class Format { F16, Bf16, Tf32, E4M3, E5M2 };
float widen(Format format, u32 bits);
u32 narrow(Format format, float value);  // cvt.rn to 16 bits and (satfinite) to E4M3, cvt.rna to tf32

// Memory. An access must be aligned and lie inside a buffer. No global address is a host pointer.

// The hardware keeps the first KiB of a block's shared memory.
constexpr u32 SHARED_BASE = 1024;
void load_shared(void* to, u32 address, u32 bytes, u32 alignment);
void store_shared(u32 address, const void* from, u32 bytes, u32 alignment);
void load_global(void* to, const void* from, u32 bytes, u32 alignment);
void store_global(void* to, const void* from, u32 bytes, u32 alignment);
void let_others_run();        // Around an atomic, whose order is the point of it.
void wait_for_predecessor();  // griddepcontrol.wait
void work_beside_predecessor();
void fence_async_proxy();  // fence.proxy.async

// Warps and blocks.

void sync_warp(u32 mask);                                   // bar.warp.sync
u32 shuffle(u32 mask, u32 value, u32 source);               // shfl.sync.idx
u32 ballot(u32 mask, bool vote);                            // vote.sync.ballot
u32 reduce(u32 mask, u32 value, u32 (*combine)(u32, u32));  // redux.sync
// bar.red.popc, and so bar.sync. No count of threads means all that have not exited.
u32 barrier_sync(u32 id, u32 threads = 0, bool vote = false);
void barrier_arrive(u32 id, u32 threads);  // bar.arrive
void set_registers(u32 count, bool more);  // setmaxnreg

void mbarrier_init(u32 address, u32 arrivals);
void mbarrier_arrive(u32 address, u32 expected_bytes);  // mbarrier.arrive.expect_tx
void mbarrier_wait(u32 address, u32 parity);            // mbarrier.try_wait.parity, until it holds

// Asynchronous copies. Coordinates go from the innermost axis outwards.

void copy_async(u32 to, const void* from, u32 bytes, u32 source_bytes);  // cp.async
void copy_commit();
void copy_wait(u32 groups_left);
void copy_arrive(u32 mbarrier);  // cp.async.mbarrier.arrive.noinc

void tensor_load(u32 to, const void* map, u32 rank, const int (&at)[5],
                 u32 mbarrier);  // cp.async.bulk.tensor
void tensor_store(u32 from, const void* map, u32 rank, const int (&at)[5]);
void bulk_load(u32 to, const void* from, u32 bytes, u32 mbarrier);  // cp.async.bulk
void bulk_add(void* to, u32 from, u32 bytes);  // cp.reduce.async.bulk.add.f32, in the stores' groups
void tensor_store_commit();
void tensor_store_wait(u32 groups_left);

// Matrices.

void load_matrices(u32* registers, u32 count, u32 address, bool transposed);         // ldmatrix
void store_matrices(const u32* registers, u32 count, u32 address, bool transposed);  // stmatrix
// mma.sync: m16n8k16 for 16-bit formats, m16n8k8 for tf32. Adds to `sums`.
void mma(Format format, float* sums, const u32* a, const u32* b);

// wgmma.mma_async of shape m64 n`columns` k16, or for E4M3 k32.
struct Wgmma {
  Format format;
  u32 columns;
  bool accumulate, transpose_a, transpose_b;
  u64 a, b;  // Descriptors. `a` is unused where A is in registers.

  bool operator==(const Wgmma& other) const;
};
void wgmma(const Wgmma& product, float* sums, const u32* a_registers);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(u32 groups_left);

}  // namespace sim
