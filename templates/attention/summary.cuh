// ---- The summary of a mask tensor. It depends on the mask alone: not on rules, nor on any config.
//
// A cell is 64 rows by 64 keys; a segment is 8 cells side by side. Each part is a Tensor with the
// mask's own broadcasting:
//   mask_cells    a byte a cell: the kinds of element in it
//   mask_bits     8 bytes for each row of a cell: which keys attend, unless the cell has values
//   mask_anchors  2 bytes for each row of a segment: a key that makes fills negligible, if one was seen

constexpr int CELL = 64, SEGMENT_CELLS = 8, SEGMENT = CELL * SEGMENT_CELLS;
constexpr u32 NO_ANCHOR = 0xffff;

enum Kinds : u32 {
  HAS_OPEN = 1,    // true, or a number above the fills
  HAS_CLOSED = 2,  // false, minus infinity or a fill
  HAS_VALUE = 4,   // an open number that is not zero
  HAS_FILL = 8,    // a finite number so low that it is meant to hide
};
