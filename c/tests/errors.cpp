// Misuses the library from C++, and checks each status and message. Its argument is a bundle of prompts.

#include <sdpa_tune.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

static void expect(bool holds, int line) {
  if (holds) return;
  std::fprintf(stderr, "line %d, with the last error: %s\n", line, sdpa_tune_last_error());
  std::_Exit(1);
}

static bool has(const std::string& text, const char* words) { return text.find(words) != text.npos; }

#define EXPECT(holds) expect(holds, __LINE__)
#define OK(call) EXPECT((call) == SDPA_TUNE_STATUS_OK)
#define FAILS(call, status, words) \
  EXPECT((call) == SDPA_TUNE_STATUS_##status && has(sdpa_tune_last_error(), words))

static std::string paged(int queries, const char* more = "") {
  return "{ dtype = 'bf16', shape = [2, 8, " + std::to_string(queries) +
         ", 64], heads_k = 2, heads_v = 2, pages = 8, page = 16, len_k = 48" + more + " }";
}

static sdpa_tune_runtime* refuse_bad_settings(const char* bundle) {
  sdpa_tune_builder* builder;
  FAILS(sdpa_tune_builder_new(nullptr), INVALID, "`out` is null");
  OK(sdpa_tune_builder_new(&builder));
  OK(sdpa_tune_builder_ignore_environment(builder));
  FAILS(sdpa_tune_builder_device(nullptr, 0), INVALID, "`builder` is null");
  FAILS(sdpa_tune_builder_bundle(builder, nullptr), INVALID, "`path` is null");
  FAILS(sdpa_tune_builder_bundle_bytes(builder, nullptr, 9), INVALID, "`bytes` is null");
  FAILS(sdpa_tune_builder_bundle_bytes(builder, "", size_t(-1)), INVALID, "pass its length");

  auto* runtime = reinterpret_cast<sdpa_tune_runtime*>(1);
  OK(sdpa_tune_builder_bundle_bytes(builder, "text", 4));
  FAILS(sdpa_tune_runtime_new(builder, &runtime), FILE, "is no bundle");
  EXPECT(runtime == nullptr);
  OK(sdpa_tune_builder_bundle(builder, bundle));
  OK(sdpa_tune_builder_device(builder, 99));
  FAILS(sdpa_tune_runtime_new(builder, &runtime), UNAVAILABLE, "there is no GPU 99");
  FAILS(sdpa_tune_builder_context(builder, nullptr), INVALID, "`context` is null");

  OK(sdpa_tune_builder_device(builder, 0));
  OK(sdpa_tune_builder_compile_on_miss(builder, false));
  OK(sdpa_tune_runtime_new(builder, &runtime));
  sdpa_tune_builder_free(builder);
  return runtime;
}

static void refuse_bad_calls(const sdpa_tune_runtime* runtime) {
  sdpa_tune_plan* plan;
  const auto planning = [&](const std::string& call) {
    return sdpa_tune_plan_call(runtime, call.c_str(), &plan);
  };
  FAILS(sdpa_tune_plan_call(runtime, nullptr, &plan), INVALID, "`call` is null");
  FAILS(planning("\xff"), INVALID, "not UTF-8");
  FAILS(planning(paged(1, ", casual = 'top-left'")), INVALID, "did you mean `causal`");
  FAILS(planning(paged(1, ", backward = true")), UNSUPPORTED, "no gradients");
  FAILS(planning(paged(1, ", softcap = 50")), UNAVAILABLE, "differs in softcap");
  FAILS(sdpa_tune_plan_merge(runtime, "{ dtype = 'bf16' }", &plan), INVALID, "missing field `shape`");
  EXPECT(plan == nullptr);
  std::thread([] { EXPECT(*sdpa_tune_last_error() == 0); }).join();
}

// No address here is ever followed, as each run is refused.
static void refuse_bad_tensors(const sdpa_tune_plan* plan) {
  const auto at = [](size_t address) { return reinterpret_cast<const void*>(address); };
  const auto running = [&](std::vector<sdpa_tune_tensor> tensors) {
    tensors.push_back({"workspace", at(256), size_t(1) << 30});
    return sdpa_tune_plan_run(plan, nullptr, tensors.data(), tensors.size());
  };
  size_t bytes;
  OK(sdpa_tune_plan_bytes(plan, "q", &bytes));
  EXPECT(bytes == 2 * 8 * 64 * 2);
  FAILS(sdpa_tune_plan_bytes(plan, "workspase", &bytes), INVALID, "did you mean `workspace`");
  FAILS(sdpa_tune_plan_run(nullptr, nullptr, nullptr, 0), INVALID, "`plan` is null");
  FAILS(sdpa_tune_plan_run(plan, nullptr, nullptr, 1), INVALID, "`tensors` is null");
  FAILS(running({}), INVALID, "Q is missing");
  FAILS(running({{nullptr, at(256), 2048}}), INVALID, "`name` is null");
  FAILS(running({{"q", at(256), 2047}}), INVALID, "has 2047 bytes and needs 2048");
  FAILS(running({{"q", at(258), 2048}}), INVALID, "not aligned");
  FAILS(running({{"q", at(256), 2048}, {"q", at(512), 2048}}), INVALID, "given twice");
}

int main(int, char** arguments) {
  std::atexit([] { FAILS(sdpa_tune_builder_device(nullptr, 0), INVALID, "`builder` is null"); });
  std::string warnings;
  const auto keep = [](sdpa_tune_level level, const char* message, void* kept) {
    if (level == SDPA_TUNE_LEVEL_WARNING) *static_cast<std::string*>(kept) += message;
  };
  sdpa_tune_set_log_callback(keep, &warnings);
  sdpa_tune_runtime* runtime = refuse_bad_settings(arguments[1]);
  refuse_bad_calls(runtime);

  sdpa_tune_plan *step, *prompt;
  uint64_t fallbacks;
  OK(sdpa_tune_plan_call(runtime, paged(40).c_str(), &prompt));
  EXPECT(warnings.empty());
  OK(sdpa_tune_plan_call(runtime, paged(1).c_str(), &step));
  OK(sdpa_tune_runtime_fallback_count(runtime, &fallbacks));
  EXPECT(fallbacks == 1 && has(warnings, "falling back"));

  sdpa_tune_runtime_free(runtime);
  refuse_bad_tensors(step);
  for (sdpa_tune_plan* plan : {step, prompt, static_cast<sdpa_tune_plan*>(nullptr)})
    sdpa_tune_plan_free(plan);
  sdpa_tune_set_log_callback(nullptr, nullptr);
}
