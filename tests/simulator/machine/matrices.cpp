// The tensor cores, and the instructions that move their fragments.
//
// A fragment of an 8×8 matrix of 16-bit values is one register a lane: lane `l` has row `l / 4`,
// columns `2 (l % 4)` and the next. Accumulators come in fours for each 8 columns: that pair, then
// the pair 8 rows down.

#include <array>
#include <cmath>

#include "state.h"

namespace sim {

constexpr u32 DEPTH = 16, MOST_COLUMNS = 256;
using Four = float __attribute__((vector_size(16), aligned(4)));
using Eight = float __attribute__((vector_size(32), aligned(4)));

template <class Operands>
static Operands& operands_of(u32 lane) {
  return *static_cast<Operands*>(self().warp->lanes[lane].operands);
}

namespace {
struct Move {
  u32* registers;
  u32 address;
};
}  // namespace

template <u32 BYTES>
static void move(u8* fragment, u8* shared, Access access) {
  access == READ ? std::memcpy(fragment, shared, BYTES) : std::memcpy(shared, fragment, BYTES);
}

// Lanes `8 m` to `8 m + 7` give the addresses of the rows of matrix `m`.
static void move_matrices(const char* instruction, Move own, u32 count, bool transposed, Access access) {
  if (!meet_whole_warp(instruction, &own)) return;
  for (u32 matrix = 0; matrix < count; ++matrix) {
    u8* rows[8];
    for (u32 row = 0; row < 8; ++row)
      rows[row] = shared_at(operands_of<Move>(8 * matrix + row).address, 16, 16, access);
    for (u32 lane = 0; lane < WARP; ++lane) {
      u8* fragment = reinterpret_cast<u8*>(operands_of<Move>(lane).registers + matrix);
      const u32 row = lane / 4, column = lane % 4 * 2;
      if (transposed) {
        move<2>(fragment, rows[column] + 2 * row, access);
        move<2>(fragment + 2, rows[column + 1] + 2 * row, access);
      } else {
        move<4>(fragment, rows[row] + 2 * column, access);
      }
    }
  }
}

void load_matrices(u32* registers, u32 count, u32 address, bool transposed) {
  move_matrices("ldmatrix", {registers, address}, count, transposed, READ);
}

void store_matrices(const u32* registers, u32 count, u32 address, bool transposed) {
  move_matrices("stmatrix", {const_cast<u32*>(registers), address}, count, transposed, WRITE);
}

namespace {
// Every value of a 16-bit format. Looking one up is quicker than converting it.
struct Widened {
  float values[1 << 16];

  explicit Widened(Format format) {
    for (u32 bits = 0; bits < 1 << 16; ++bits) values[bits] = widen(format, bits);
  }

  static const float* of(Format format) {
    static const Widened f16(Format::F16), bf16(Format::Bf16);
    return (format == Format::F16 ? f16 : bf16).values;
  }
};

template <u32 ROWS>
struct LeftOperand {
  float rows[ROWS][DEPTH];

  void set(u32 row, u32 k, float value) { rows[row][k] = value; }

  // Four registers: upper rows, lower rows, then the same for the second half of the depth.
  void set_fragment(const float* widened, u32 thread, const u32* registers) {
    float* first = &rows[thread / WARP * 16 + thread % WARP / 4][thread % 4 * 2];
#pragma GCC unroll 8
    for (u32 i = 0; i < 8; ++i)
      first[i / 2 % 2 * 8 * DEPTH + i / 4 * 8 + i % 2] = widened[registers[i / 2] >> i % 2 * 16 & 0xffff];
  }
};

template <u32 COLUMNS>
struct RightOperand {
  float groups[COLUMNS / 8][DEPTH][8];

  void set(u32 column, u32 k, float value) { groups[column / 8][k][column % 8] = value; }
};

struct Fragments {
  float* sums;
  const u32 *a, *b;
};
}  // namespace

// For the four threads from `4 quad` on, which hold two rows between them.
template <u32 ROWS, u32 COLUMNS>
static void accumulate(const LeftOperand<ROWS>& a, const RightOperand<COLUMNS>& b, u32 columns, u32 quad,
                       float* const* sums) {
  const u32 row = quad / 8 * 16 + quad % 8;
  for (u32 group = 0; group < columns / 8; ++group) {
    Eight upper = {}, lower = {};
#pragma GCC unroll 16
    for (u32 k = 0; k < DEPTH; ++k) {
      const Eight right = *reinterpret_cast<const Eight*>(b.groups[group][k]);
      upper += a.rows[row][k] * right, lower += a.rows[row + 8][k] * right;
    }
#pragma GCC unroll 4
    for (u32 i = 0; i < 4; ++i)
      *reinterpret_cast<Four*>(sums[i] + 4 * group) +=
          Four{upper[2 * i], upper[2 * i + 1], lower[2 * i], lower[2 * i + 1]};
  }
}

static void mma_16_bits(Format format) {
  const float* widened = Widened::of(format);
  LeftOperand<16> a;
  RightOperand<8> b;
  float* sums[WARP];
  for (u32 lane = 0; lane < WARP; ++lane) {
    const Fragments& fragments = operands_of<Fragments>(lane);
    a.set_fragment(widened, lane, fragments.a);
#pragma GCC unroll 4
    for (u32 i = 0; i < 4; ++i)
      b.set(lane / 4, i / 2 * 8 + lane % 4 * 2 + i % 2, widened[fragments.b[i / 2] >> i % 2 * 16 & 0xffff]);
    sums[lane] = fragments.sums;
  }
  for (u32 quad = 0; quad < WARP / 4; ++quad) accumulate(a, b, 8, quad, sums + 4 * quad);
}

// Tensor cores truncate their sums. Only fp32 results are fine enough to show it.
static float truncated(double value) {
  u64 bits;
  std::memcpy(&bits, &value, 8);
  bits = bits >> 29 << 29;
  std::memcpy(&value, &bits, 8);
  return value;
}

static void mma_tf32() {
  double a[16][8], b[8][8];
  for (u32 lane = 0; lane < WARP; ++lane) {
    const Fragments& fragments = operands_of<Fragments>(lane);
    for (u32 i = 0; i < 4; ++i)
      a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = widen(Format::Tf32, fragments.a[i]);
    for (u32 i = 0; i < 2; ++i) b[lane / 4][lane % 4 + i * 4] = widen(Format::Tf32, fragments.b[i]);
  }
  for (u32 lane = 0; lane < WARP; ++lane) {
    float* sums = operands_of<Fragments>(lane).sums;
    for (u32 i = 0; i < 4; ++i) {
      double total = sums[i];
      for (u32 k = 0; k < 8; ++k) total += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
      sums[i] = truncated(total);
    }
  }
}

void mma(Format format, float* sums, const u32* a, const u32* b) {
  Fragments own{sums, a, b};
  if (meet_whole_warp("mma.sync", &own)) format == Format::Tf32 ? mma_tf32() : mma_16_bits(format);
}

// Calls `visit(address, index, k)` for each 16-byte chunk of an operand with `count` rows (of A) or
// columns (of B). A chunk runs along the depth, or along the index if the operand is transposed.
template <class Visit>
static void for_each_chunk(u64 descriptor, u32 count, bool transposed, Visit visit) {
  constexpr u32 SWIZZLE_BYTES[] = {16, 128, 64, 32};
  auto field = [&](int shift) { return static_cast<u32>(descriptor >> shift & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32),
            width = SWIZZLE_BYTES[descriptor >> 62];
  if (descriptor & 0x3fffc000c000c000)
    fault("the descriptor %#llx sets reserved bits or a base offset", descriptor);
  for (u32 index = 0; index < count; index += transposed ? 8 : 1) {
    for (u32 k = 0; k < DEPTH; k += transposed ? 1 : 8) {
      u32 offset;
      if (width == 16)
        offset = index / 8 * stride + k / 8 * leading + (transposed ? k : index) % 8 * 16;
      else if (transposed)
        offset = 2 * index / width * leading + 2 * index % width + k / 8 * stride + k % 8 * width;
      else
        offset = index / 8 * stride + index % 8 * width + 2 * k;
      visit(swizzled(start + offset, width), index, k);
    }
  }
}

template <class Operand>
static void read_operand(Operand& operand, const float* widened, u64 descriptor, u32 count, bool transposed) {
  for_each_chunk(descriptor, count, transposed, [&](u32 address, u32 index, u32 k) {
    u16 chunk[8];
    std::memcpy(chunk, shared_at(address, 16, 16, LATE_READ), 16);
#pragma GCC unroll 8
    for (u32 i = 0; i < 8; ++i)
      transposed ? operand.set(index + i, k, widened[chunk[i]])
                 : operand.set(index, k + i, widened[chunk[i]]);
  });
}

static Warpgroup& own_warpgroup() { return own_block().warpgroups[self().index / WARPGROUP]; }

// Hopper aligns 32 products of 8-bit floats and the sum so far to the largest, and keeps 13 bits behind its
// first.
static Eight lossy_sums(Eight sums, const float* row, const float (&columns)[2 * DEPTH][8]) {
  using Integers = int __attribute__((vector_size(32), aligned(4)));
  const auto exponents = [](Eight x) { return reinterpret_cast<Integers>(x) & 0x7f800000; };
  Eight terms[2 * DEPTH + 1];
  Integers most = Integers{} + (14 << 23);
  for (u32 k = 0; k <= 2 * DEPTH; ++k) {
    terms[k] = k < 2 * DEPTH ? row[k] * *reinterpret_cast<const Eight*>(columns[k]) : sums;
    most = exponents(terms[k]) > most ? exponents(terms[k]) : most;
  }
  const Eight unit = reinterpret_cast<Eight>(most - (13 << 23)), inverse = 1.f / unit;
  Integers units = {};
  for (const Eight& term : terms) units += __builtin_convertvector(term * inverse, Integers);
  return most == 0x7f800000 ? Eight{} + NAN : __builtin_convertvector(units, Eight) * unit;
}

static void multiply_8_bits(const Product& product, float* const* sums) {
  const Wgmma& instruction = product.instruction;
  if (instruction.transpose_a || instruction.transpose_b) fault("no wgmma transposes 8-bit operands");
  static const auto widened = [] {
    std::array<float, 256> values;
    for (u32 bits = 0; bits < 256; ++bits) values[bits] = widen(Format::E4M3, bits);
    return values;
  }();
  float a[64][2 * DEPTH], b[MOST_COLUMNS / 8][2 * DEPTH][8];
  const auto read = [&](u64 descriptor, u32 count, auto element) {
    for_each_chunk(descriptor, count, false, [&](u32 address, u32 index, u32 k) {
      const u8* chunk = shared_at(address, 16, 16, LATE_READ);
      for (u32 i = 0; i < 16; ++i) *element(index, 2 * k + i) = widened[chunk[i]];
    });
  };
  read(instruction.b, instruction.columns, [&](u32 column, u32 k) { return &b[column / 8][k][column % 8]; });
  if (!product.a_registers[0]) read(instruction.a, 64, [&](u32 row, u32 k) { return &a[row][k]; });
  const auto row_of = [](u32 thread) { return thread / WARP * 16 + thread % WARP / 4; };
  for (u32 thread = 0; product.a_registers[0] && thread < WARPGROUP; ++thread) {
    for (u32 i = 0; i < 16; ++i)
      a[row_of(thread) + i / 4 % 2 * 8][i / 8 * 16 + thread % 4 * 4 + i % 4] =
          widened[product.a_registers[thread][i / 4] >> i % 4 * 8 & 0xff];
  }
  for (u32 quad = 0; quad < WARPGROUP; quad += 4) {
    for (u32 i = 0; i < instruction.columns / 2; i += 2) {
      Eight eight;
      for (u32 column = 0; column < 8; ++column) eight[column] = sums[quad + column / 2][i + column % 2];
      eight = lossy_sums(eight, a[row_of(quad) + i / 2 % 2 * 8], b[i / 4]);
      for (u32 column = 0; column < 8; ++column) sums[quad + column / 2][i + column % 2] = eight[column];
    }
  }
}

static void multiply_16_bits(const Product& product, float* const* sums) {
  const Wgmma& instruction = product.instruction;
  LeftOperand<64> a;
  RightOperand<MOST_COLUMNS> b;
  const float* widened = Widened::of(instruction.format);
  read_operand(b, widened, instruction.b, instruction.columns, instruction.transpose_b);
  if (product.a_registers[0]) {
    for (u32 thread = 0; thread < WARPGROUP; ++thread)
      a.set_fragment(widened, thread, product.a_registers[thread]);
  } else {
    read_operand(a, widened, instruction.a, 64, instruction.transpose_a);
  }
  for (u32 quad = 0; quad < WARPGROUP / 4; ++quad)
    accumulate(a, b, instruction.columns, quad, sums + 4 * quad);
}

static void finish_oldest_product() {
  Warpgroup& group = own_warpgroup();
  const Product& product = group.products.front();
  const Wgmma& instruction = product.instruction;
  float* sums[WARPGROUP];
  for (u32 thread = 0; thread < WARPGROUP; ++thread) {
    sums[thread] = Stack::twin(product.sums[thread]);
    if (!instruction.accumulate) std::fill_n(sums[thread], instruction.columns / 2, 0.f);
  }
  (instruction.format == Format::E4M3 ? multiply_8_bits : multiply_16_bits)(product, sums);
  group.products.pop_front();
  group.done.advance();
}

bool Wgmma::operator==(const Wgmma& other) const {
  return std::tie(format, columns, accumulate, transpose_a, transpose_b, a, b) ==
         std::tie(other.format, other.columns, other.accumulate, other.transpose_a, other.transpose_b,
                  other.a, other.b);
}

// From a wgmma's issue to the wait that retires it, its sums live in the twins of its accumulators.
// The accumulators hold this signalling NaN, which no arithmetic leaves as it is.
constexpr u32 IN_FLIGHT = 0x7fa5a5a5;

static bool in_flight(const Thread& thread, const float* sums) {
  auto covers = [&](const Accumulators& other) {
    return other.registers <= sums && sums < other.registers + other.count;
  };
  return std::any_of(thread.accumulators.begin(), thread.accumulators.end(), covers);
}

void wgmma(const Wgmma& instruction, float* sums, const u32* a_registers) {
  Thread& thread = self();
  const u32 count = instruction.columns / 2;
  if (instruction.columns % 8 || instruction.columns - 1 >= MOST_COLUMNS)
    fault("no wgmma has %u columns", instruction.columns);
  if (!in_flight(thread, sums)) {
    if (!thread.wgmma_fenced) fault("no wgmma.fence stands between the last wait and this wgmma");
    std::copy_n(sums, count, Stack::twin(sums));
    std::fill_n(reinterpret_cast<u32*>(sums), count, IN_FLIGHT);
  }
  thread.accumulators.push_back({sums, count});

  Warpgroup& group = own_warpgroup();
  u64 position = thread.wgmma_groups.issued++ - group.done.count;
  if (position == group.products.size()) group.products.emplace_back().instruction = instruction;
  Product& product = group.products[position];
  if (!(product.instruction == instruction))
    fault("threads of a warpgroup differ in a wgmma's shape or descriptors");
  product.sums[thread.index % WARPGROUP] = sums;
  product.a_registers[thread.index % WARPGROUP] = a_registers;
  if (++product.issuers < WARPGROUP) return;

  auto check = [](u32 address, u32, u32) { shared_at(address, 16, 16, ASYNC_READ); };
  for_each_chunk(instruction.b, instruction.columns, instruction.transpose_b, check);
  if (!a_registers) for_each_chunk(instruction.a, 64, instruction.transpose_a, check);
  defer(TENSOR_CORE, group.done, finish_oldest_product);
}

void wgmma_fence() {
  meet_whole_warp("wgmma.fence", nullptr);
  self().wgmma_fenced = true;
}

void wgmma_commit() { self().wgmma_groups.commit(); }

void wgmma_wait(u32 groups_left) {
  Thread& thread = self();
  Groups& groups = thread.wgmma_groups;
  meet_whole_warp("wgmma.wait_group", nullptr);
  u64 due = groups.due(groups_left);
  own_warpgroup().done.await(due, "wgmma.wait_group", groups_left);
  for (; groups.retired < due; ++groups.retired) {
    auto [sums, count] = thread.accumulators.front();
    thread.accumulators.erase(thread.accumulators.begin());
    thread.wgmma_fenced = false;
    if (in_flight(thread, sums)) continue;
    const u32* registers = reinterpret_cast<const u32*>(sums);
    if (std::count(registers, registers + count, IN_FLIGHT) != count)
      fault("changes the accumulators of a running wgmma");
    std::copy_n(Stack::twin(sums), count, sums);
  }
}

}  // namespace sim
