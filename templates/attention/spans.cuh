#include "attention/sequence.cuh"

// ---- The schedule of a call on a cache. It lists spans: some queries of one sequence, with a share of their
// keys. It knows of no tile size, so it serves every kernel, and all layers of a step.
//
// A sequence with few queries has them all in one span for each share, in the SHORT list. The others are cut
// into spans of SPAN_QUERIES. Each list starts with the sequences whose jobs take longest.
//
// The caller may hand in any bytes as a schedule, so its readers check whatever leads to an address.

enum List { SHORT, LONG };

// Its partial results are numbered from `part`: by query, then head, then split. The list of merged queries
// has the same entries, each with a query as its `index`.
struct alignas(16) Span {
  int batch, index, part;
  u16 split, splits;

  DEV bool names_a_sequence(const Params& p) const { return u32(batch) < u32(p.sequences) && split < splits; }

  DEV bool has_room_for(const Params& p, int queries) const {
    return splits == 1 || part >= 0 && i64(queries) * int(p.heads) <= (p.most_parts - part) / splits;
  }
};

// What a schedule starts with. Its `signature` stands for the sizes that decide its layout.
struct alignas(16) Tally {
  int signature, short_spans, long_spans, merged, most_splits;

  DEV bool suits(const Params& p) const {
    return signature == p.signature && u32(short_spans) <= u32(p.most_spans[SHORT]) &&
           u32(long_spans) <= u32(p.most_spans[LONG]) && u32(merged) <= u32(p.most_merged);
  }
};

DEV Tally tally_of(const Params& p) { return load_global<Tally>(p.tally); }
