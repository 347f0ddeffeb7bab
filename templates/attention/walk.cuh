// ---- A tile's blocks: those that the rules leave, or those that the mask's list names.

class Walk {
 public:
  int count;

  DEV Walk(const Params& p, const Tile& tile, Interval keys) {
    // clang-format off
    {%- if SCANNED %}
    list = p.lists.row(tile.batch, tile.head, tile.row / BLOCK_Q);
    count = load_global<int>(list);
    {%- else %}
    const BlockRange range(keys);
    last_key = range.last_key, count = range.count;
    {%- endif %}
    // clang-format on
  }

  DEV Block operator[](int index) const {
    if constexpr (SCANNED) return {load_global<u32>(list + 4 + 4 * index)};
    return {u32(last_key - index * BLOCK_K) | (MASKED ? VALUES : NOTHING)};
  }

 private:
  const char* list;
  int last_key;
};
