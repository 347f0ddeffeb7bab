/* sdpa-tune: attention kernels for NVIDIA GPUs. Generated from c/src; docs/c.md is the manual. */

#ifndef SDPA_TUNE_H
#define SDPA_TUNE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// After any but the first, `sdpa_tune_last_error` has the cause and the remedy. Later releases may add more.
typedef enum sdpa_tune_status {
  SDPA_TUNE_STATUS_OK = 0,
  // The arguments contradict each other, or describe no attention.
  SDPA_TUNE_STATUS_INVALID = 1,
  // A valid call that no kernel serves on this GPU.
  SDPA_TUNE_STATUS_UNSUPPORTED = 2,
  SDPA_TUNE_STATUS_OUT_OF_MEMORY = 3,
  // The driver, the GPU or NVRTC is missing, or a kernel is not in the bundle and may not be compiled.
  SDPA_TUNE_STATUS_UNAVAILABLE = 4,
  // NVRTC rejected a kernel.
  SDPA_TUNE_STATUS_COMPILE = 5,
  // A call of the driver failed.
  SDPA_TUNE_STATUS_DRIVER = 6,
  // A database, suite or bundle could not be read.
  SDPA_TUNE_STATUS_FILE = 7,
  // A fault of this library. The handles are still safe to use and to free.
  SDPA_TUNE_STATUS_INTERNAL = 8,
} sdpa_tune_status;

typedef enum sdpa_tune_level {
  SDPA_TUNE_LEVEL_ERROR = 1,
  // Such as a fallback to a lesser kernel.
  SDPA_TUNE_LEVEL_WARNING = 2,
  // Such as a kernel that is compiled.
  SDPA_TUNE_LEVEL_INFO = 3,
} sdpa_tune_level;

// The settings of a runtime. What is not set comes from the environment's `SDPA_TUNE_` variables.
typedef struct sdpa_tune_builder sdpa_tune_builder;

// A call with its kernels loaded. It keeps no state between runs, so any threads, streams and CUDA graphs may use
// it at once, each with a workspace of its own.
typedef struct sdpa_tune_plan sdpa_tune_plan;

// Finds and loads the kernels of one GPU. Make one, and share it between threads.
typedef struct sdpa_tune_runtime sdpa_tune_runtime;

// `message` is valid during the call. It may come on any thread, and must not call this library or throw.
typedef void (*sdpa_tune_log_callback)(enum sdpa_tune_level level, const char *message, void *user);

// A buffer of device memory.
typedef struct sdpa_tune_tensor {
  // Such as "q", "page_table" or "workspace".
  const char *name;
  // Of its first element. With null, the tensor is not given.
  const void *address;
  // How many lie there, which must cover its shape and strides.
  size_t bytes;
} sdpa_tune_tensor;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The release of this library, as in "0.1.0".
const char *sdpa_tune_version(void);

enum sdpa_tune_status sdpa_tune_builder_new(struct sdpa_tune_builder **out);

// Does nothing with null. Its runtimes live on.
void sdpa_tune_builder_free(struct sdpa_tune_builder *builder);

// Runs in the primary context of this GPU, as the CUDA runtime does. The default is GPU 0.
enum sdpa_tune_status sdpa_tune_builder_device(struct sdpa_tune_builder *builder, size_t ordinal);

// Runs in this `CUcontext`, which must outlive the runtime and its plans.
enum sdpa_tune_status sdpa_tune_builder_context(struct sdpa_tune_builder *builder, void *context);

// No environment variable has a say, nothing in the home folder is read or written, and no process is started.
enum sdpa_tune_status sdpa_tune_builder_ignore_environment(struct sdpa_tune_builder *builder);

// A file of records and compiled kernels. A bundle is code: trust it as you would a library.
enum sdpa_tune_status sdpa_tune_builder_bundle(struct sdpa_tune_builder *builder, const char *path);

// A bundle in memory, which is copied.
enum sdpa_tune_status sdpa_tune_builder_bundle_bytes(struct sdpa_tune_builder *builder,
                                                     const void *bytes,
                                                     size_t size);

// A tuning database, whose records come before a bundle's and the shipped ones.
enum sdpa_tune_status sdpa_tune_builder_database(struct sdpa_tune_builder *builder, const char *path);

// The folder for compiled kernels.
enum sdpa_tune_status sdpa_tune_builder_cache(struct sdpa_tune_builder *builder, const char *path);

// The NVRTC library, or its folder.
enum sdpa_tune_status sdpa_tune_builder_nvrtc(struct sdpa_tune_builder *builder, const char *path);

// A suite, as a file or by a built-in name, whose kernels a new runtime loads.
enum sdpa_tune_status sdpa_tune_builder_warm_up(struct sdpa_tune_builder *builder, const char *path);

// Whether planning may compile a kernel that is neither loaded nor bundled. If not, it falls back or fails.
enum sdpa_tune_status sdpa_tune_builder_compile_on_miss(struct sdpa_tune_builder *builder, bool compiles);

// How many threads may compile kernels before a call needs them.
enum sdpa_tune_status sdpa_tune_builder_compile_threads(struct sdpa_tune_builder *builder, size_t threads);

// Reads the files and opens the GPU. NVRTC is not looked for until a kernel needs compiling.
enum sdpa_tune_status sdpa_tune_runtime_new(const struct sdpa_tune_builder *builder,
                                            struct sdpa_tune_runtime **out);

// Does nothing with null. Its plans live on, and its kernels stay loaded for as long as the context.
void sdpa_tune_runtime_free(struct sdpa_tune_runtime *runtime);

// How many plans so far have a lesser kernel, as their own was not bundled and could not be compiled.
enum sdpa_tune_status sdpa_tune_runtime_fallback_count(const struct sdpa_tune_runtime *runtime,
                                                       uint64_t *out);

// Sends the whole process's log to `callback`. Once this returns, the one before is not running, and is never
// called again. With null, as at the start, warnings go to standard error.
void sdpa_tune_set_log_callback(sdpa_tune_log_callback callback, void *user);

// Plans a call, which is a TOML table such as `{ dtype = "bf16", shape = [2, 32, 4096, 128], heads_k = 8,
// heads_v = 8, causal = "top-left" }`. It never tunes, but may compile.
enum sdpa_tune_status sdpa_tune_plan_call(const struct sdpa_tune_runtime *runtime,
                                          const char *call,
                                          struct sdpa_tune_plan **out);

// Plans the making of a "schedule", for a call on a cache that has `schedule = true`. Of the other tensors, a run
// reads only the lengths, starts and offsets.
enum sdpa_tune_status sdpa_tune_plan_schedule(const struct sdpa_tune_runtime *runtime,
                                              const char *call,
                                              struct sdpa_tune_plan **out);

// Plans the making of a "mask_summary" from the "mask", for a call that has `mask_prepared = true`.
enum sdpa_tune_status sdpa_tune_plan_mask_scan(const struct sdpa_tune_runtime *runtime,
                                               const char *call,
                                               struct sdpa_tune_plan **out);

// Plans the merging of partial results "outs" and "lses" into "out" and, if it is given, "lse". The call is such
// as `{ dtype = "bf16", shape = [parts, batch, heads, rows, dim] }`.
enum sdpa_tune_status sdpa_tune_plan_merge(const struct sdpa_tune_runtime *runtime,
                                           const char *call,
                                           struct sdpa_tune_plan **out);

// Does nothing with null. Runs and graphs that it has enqueued are not affected.
void sdpa_tune_plan_free(struct sdpa_tune_plan *plan);

// The least size of a tensor, such as the "workspace". It is 0 if the call has no such tensor.
enum sdpa_tune_status sdpa_tune_plan_bytes(const struct sdpa_tune_plan *plan, const char *name, size_t *out);

// Enqueues the plan on a `CUstream` or `cudaStream_t`, where null is the legacy default stream. What it writes must
// overlap no other tensor.
//
// It checks the tensors' names, sizes and alignment, and enqueues nothing if one fails. It does not allocate,
// compile or wait, leaves the thread's context as it was, and can be captured in a CUDA graph.
enum sdpa_tune_status sdpa_tune_plan_run(const struct sdpa_tune_plan *plan,
                                         void *stream,
                                         const struct sdpa_tune_tensor *tensors,
                                         size_t count);

// The message of this thread's last failure, or "". It is valid until that thread's next failure.
const char *sdpa_tune_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SDPA_TUNE_H */
