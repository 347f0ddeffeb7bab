// Inspects an output where it lies: looks for elements that are not finite, digests its bits,
// and gathers the sampled rows. Everything is counted in 16-bit words, whatever the dtype.

using u16 = unsigned short;
using u64 = unsigned long long;

struct Request {
  u64 words;
  u64 words_per_row;
  u64 words_per_column;  // from an element to the next of its row
  // 1 where an element is two words, of which the second holds the exponent; otherwise 0.
  u64 exponent_word;
  u64 exponent_bits;
  u64 sampled_rows;
};

// Starts as zeros.
struct Findings {
  u64 not_finite;
  u64 digest;
};

struct Params {
  const u16* out;
  const Request* request;
  const u64* row_starts;
  Findings* findings;
  u16* gathered;
};

extern "C" __global__ void inspect(Params params) {
#if __CUDA_ARCH__ >= 900
  // Like every kernel, this is launched without waiting for the step before it.
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const Request request = *params.request;
  const u64 first = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 threads = u64(gridDim.x) * blockDim.x;

  u64 not_finite = 0, digest = 0;
#pragma unroll 8
  for (u64 at = first; at < request.words; at += threads) {
    const u64 word = params.out[at];
    const bool has_exponent = (at & request.exponent_word) == request.exponent_word;
    not_finite += has_exponent && (word & request.exponent_bits) == request.exponent_bits;
    // A sum of hashes, so the order of the threads has no bearing on it.
    const u64 mixed = (at << 16 | word) * 0x9e3779b97f4a7c15;
    digest += (mixed ^ mixed >> 29) * mixed;
  }
  if (not_finite > 0) atomicAdd(&params.findings->not_finite, not_finite);
  if (digest > 0) atomicAdd(&params.findings->digest, digest);

  for (u64 at = first; at < request.sampled_rows * request.words_per_row; at += threads) {
    const u64 row = at / request.words_per_row, word = at % request.words_per_row;
    const u64 column = word >> request.exponent_word;
    params.gathered[at] =
        params
            .out[params.row_starts[row] + column * request.words_per_column + (word & request.exponent_word)];
  }
}
