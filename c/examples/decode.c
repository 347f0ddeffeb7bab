// One decoding step of two sequences on a paged cache, from a bundle and with no NVRTC.
//
//     sdpa-tune bundle --gpu sm_90 --heads 8 --heads-kv 2 --head-dim 64 --page 16 --out decode.bundle
//     cc decode.c $(pkg-config --cflags --libs sdpa-tune) -lcuda -lm -o decode
//     ./decode decode.bundle

#include <cuda.h>
#include <math.h>
#include <sdpa_tune.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SEQUENCES = 2, HEADS = 8, HEADS_KV = 2, DIM = 64, PAGES = 8, PAGE = 16, TABLE_WIDTH = 3 };

static const char CALL[] =
    "{ dtype = 'bf16', shape = [2, 8, 1, 64], heads_k = 2, heads_v = 2, "
    "pages = 8, page = 16, len_k = 48, key_lengths = true }";

static const int32_t lengths[SEQUENCES] = {20, 45}, table[SEQUENCES][TABLE_WIDTH] = {{7, 3, -1}, {1, 6, 0}};
static uint16_t q[SEQUENCES][HEADS][DIM], out[SEQUENCES][HEADS][DIM];
static uint16_t k[PAGES][PAGE][HEADS_KV][DIM], v[PAGES][PAGE][HEADS_KV][DIM];

static void require(bool holds, const char* message) {
  if (holds) return;
  fprintf(stderr, "decode: %s\n", message);
  exit(1);
}

static void check(sdpa_tune_status status) { require(status == SDPA_TUNE_STATUS_OK, sdpa_tune_last_error()); }

static void check_cuda(CUresult result) {
  const char* message = "the driver failed";
  if (result != CUDA_SUCCESS) cuGetErrorString(result, &message);
  require(result == CUDA_SUCCESS, message);
}

static void log_line(sdpa_tune_level level, const char* message, void* file) {
  if (level <= SDPA_TUNE_LEVEL_WARNING) fprintf((FILE*)file, "attention: %s\n", message);
}

static float from_bf16(uint16_t number) {
  const uint32_t bits = (uint32_t)number << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void fill_at_random(void* numbers, size_t bytes) {
  for (size_t i = 0; i < bytes / 2; ++i) {
    const float value = 4.f * (float)rand() / (float)RAND_MAX - 2.f;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    ((uint16_t*)numbers)[i] = (uint16_t)(bits >> 16);
  }
}

// An engine would embed the bundle, or have it among its weights.
static sdpa_tune_runtime* open_runtime(const char* path, CUcontext context) {
  FILE* file = fopen(path, "rb");
  require(file && fseek(file, 0, SEEK_END) == 0 && ftell(file) > 0, "cannot read the bundle");
  const size_t size = (size_t)ftell(file);
  void* bundle = malloc(size);
  rewind(file);
  require(bundle && fread(bundle, 1, size, file) == size, "cannot read the bundle");
  fclose(file);

  sdpa_tune_builder* builder;
  sdpa_tune_runtime* runtime;
  check(sdpa_tune_builder_new(&builder));
  check(sdpa_tune_builder_context(builder, context));
  check(sdpa_tune_builder_ignore_environment(builder));
  check(sdpa_tune_builder_bundle_bytes(builder, bundle, size));
  check(sdpa_tune_builder_compile_on_miss(builder, false));
  check(sdpa_tune_runtime_new(builder, &runtime));
  sdpa_tune_builder_free(builder);
  free(bundle);
  return runtime;
}

// Device memory of the size that the plan needs, with a copy of `contents` if there are any.
static sdpa_tune_tensor upload(const sdpa_tune_plan* plan, const char* name, const void* contents) {
  size_t bytes;
  CUdeviceptr address = 0;
  check(sdpa_tune_plan_bytes(plan, name, &bytes));
  if (bytes > 0) check_cuda(cuMemAlloc(&address, bytes));
  if (contents) check_cuda(cuMemcpyHtoDAsync(address, contents, bytes, NULL));
  return (sdpa_tune_tensor){name, (const void*)(uintptr_t)address, bytes};
}

// The largest difference of one head's output from plain attention.
static double error_of(int sequence, int head) {
  double total = 0, sums[DIM] = {0}, worst = 0;
  for (int key = 0; key < lengths[sequence]; ++key) {
    const int page = table[sequence][key / PAGE], shared = head / (HEADS / HEADS_KV);
    double score = 0;
    for (int i = 0; i < DIM; ++i)
      score += from_bf16(q[sequence][head][i]) * from_bf16(k[page][key % PAGE][shared][i]);
    const double weight = exp(score / sqrt(DIM));
    total += weight;
    for (int i = 0; i < DIM; ++i) sums[i] += weight * from_bf16(v[page][key % PAGE][shared][i]);
  }
  for (int i = 0; i < DIM; ++i) {
    const double error = fabs(from_bf16(out[sequence][head][i]) - sums[i] / total);
    worst = isnan(error) ? INFINITY : fmax(worst, error);
  }
  return worst;
}

int main(int count, char** arguments) {
  require(count == 2, "usage: decode BUNDLE");
  CUdevice device;
  CUcontext context;
  check_cuda(cuInit(0));
  check_cuda(cuDeviceGet(&device, 0));
  check_cuda(cuDevicePrimaryCtxRetain(&context, device));
  check_cuda(cuCtxSetCurrent(context));

  sdpa_tune_set_log_callback(log_line, stderr);
  sdpa_tune_runtime* runtime = open_runtime(arguments[1], context);
  sdpa_tune_plan* plan;
  check(sdpa_tune_plan_call(runtime, CALL, &plan));

  fill_at_random(q, sizeof q), fill_at_random(k, sizeof k), fill_at_random(v, sizeof v);
  const sdpa_tune_tensor tensors[] = {
      upload(plan, "out", NULL),
      upload(plan, "q", q),
      upload(plan, "k", k),
      upload(plan, "v", v),
      upload(plan, "key_lengths", lengths),
      upload(plan, "page_table", table),
      upload(plan, "workspace", NULL),
  };
  const size_t tensor_count = sizeof tensors / sizeof *tensors;
  check(sdpa_tune_plan_run(plan, NULL, tensors, tensor_count));
  check_cuda(cuMemcpyDtoHAsync(out, (uintptr_t)tensors[0].address, sizeof out, NULL));
  check_cuda(cuStreamSynchronize(NULL));

  double worst = 0;
  for (int row = 0; row < SEQUENCES * HEADS; ++row) worst = fmax(worst, error_of(row / HEADS, row % HEADS));
  printf("The largest difference from plain attention is %.4f.\n", worst);

  for (size_t i = 0; i < tensor_count; ++i) {
    if (tensors[i].address) check_cuda(cuMemFree((uintptr_t)tensors[i].address));
  }
  sdpa_tune_plan_free(plan);
  sdpa_tune_runtime_free(runtime);
  return worst < 0.02 ? 0 : 1;
}
