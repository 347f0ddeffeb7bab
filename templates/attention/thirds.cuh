#include "attention/rules.cuh"

// ---- fp32 numbers as three bf16 parts, which sum to them exactly. Six products of parts are as good as one
// of fp32: the leading term, and five corrections that are at least 256 times smaller.

constexpr int THIRDS = 3, CORRECTIONS = 5;

// Calls `use(part, pair)`, from the largest part on.
template <class Use>
DEV void split_pair(float first, float second, Use use) {
#pragma unroll
  for (int part = 0; part < THIRDS; ++part) {
    const u32 pair = pack_pair<Bf16>(first, second);
    use(part, pair);
    first -= to_float(Bf16{u16(pair)}), second -= to_float(Bf16{u16(pair >> 16)});
  }
}

// Which parts a term multiplies: of the operand that has the rows, and of the other.
struct Term {
  int left, right;
};

// The smallest come first. Where the rows are keys the operands swap places, so that a score has the bits of
// forward's.
DEV constexpr Term correction(int index) {
  const int rank = index < 3 ? 2 : 1, part = index % 3;
  return BY_KEYS ? Term{rank - part, part} : Term{part, rank - part};
}
