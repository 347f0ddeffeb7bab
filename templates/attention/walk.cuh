// ---- A tile's blocks: those that the rules leave, or those that the mask's list names.

class Walk {
 public:
  int count;

  Walk() = default;

  DEV Walk(const Params& p, const Tile& tile, Interval columns) {
    // clang-format off
    {%- if SCANNED %}
    list = p.lists.row(tile.batch, tile.head, tile.row / TILE_ROWS);
    count = load_global<int>(list);
    {%- else %}
    const BlockRange range(columns);
    origin = range.origin, count = range.count;
    {%- endif %}
    // clang-format on
  }

  DEV Block operator[](int index) const {
    if constexpr (SCANNED) return {load_global<u32>(list + 4 + 4 * index)};
    return {u32(BlockRange::start(origin, index)) | (MASKED ? VALUES : NOTHING)};
  }

 private:
  const char* list;
  int origin;
};
