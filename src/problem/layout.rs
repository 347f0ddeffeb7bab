//! Where a tensor's elements lie.

use super::{BatchAxes, DType};

/// A tensor of four axes: batch, head, row, column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub dtype: DType,
    pub sizes: [u32; 4],
    /// In elements. An axis of size 1 has stride 0 (the last: 1), so equal layouts compare equal.
    pub strides: [u64; 4],
    /// What the first element's address is a multiple of, in bytes, up to 16.
    pub alignment: u32,
    /// If the batch has several axes. Its stride above is then the largest of theirs, and so never 0.
    pub nested: Option<BatchAxes>,
}

impl Layout {
    pub fn new(dtype: DType, sizes: [u32; 4], mut strides: [u64; 4], alignment: u32) -> Self {
        for axis in 0..4 {
            if sizes[axis] <= 1 {
                strides[axis] = u64::from(axis == 3);
            }
        }
        Self { dtype, sizes, strides, alignment: alignment.clamp(dtype.bytes(), 16), nested: None }
    }

    /// With as many batch entries as these axes have.
    pub fn with_batch(mut self, axes: BatchAxes) -> Self {
        self.sizes[0] = axes.entries();
        self.strides[0] = axes.iter().map(|(_, stride)| stride).max().unwrap_or(0);
        Self { nested: (axes.rank() > 1).then_some(axes), ..self }
    }

    pub fn batch_axes(&self) -> BatchAxes {
        self.nested.unwrap_or(BatchAxes::flat(self.sizes[0], self.strides[0]))
    }

    /// Without the batch entries, heads and rows that repeat others.
    pub fn distinct(&self) -> Self {
        let mut distinct = self.with_batch(self.batch_axes().distinct());
        for axis in (0..3).filter(|&axis| self.strides[axis] == 0) {
            distinct.sizes[axis] = self.sizes[axis].min(1);
        }
        distinct
    }

    /// The size and the stride of each axis, those of the batch included.
    fn axes(&self) -> impl Iterator<Item = (u32, u64)> {
        self.batch_axes().iter().chain((1..4).map(|axis| (self.sizes[axis], self.strides[axis])))
    }

    /// Row-major strides for `sizes`.
    pub fn contiguous_strides(sizes: [u32; 4]) -> [u64; 4] {
        let [_, heads, rows, columns] = sizes.map(u64::from);
        [heads.saturating_mul(rows * columns), rows * columns, columns, 1]
    }

    pub fn is_empty(&self) -> bool {
        self.sizes.contains(&0)
    }

    /// From the first byte of the first element to the last byte of the last. Saturates.
    pub fn span_bytes(&self) -> u64 {
        if self.is_empty() {
            return 0;
        }
        let reach = |(size, stride): (u32, u64)| stride.saturating_mul(u64::from(size - 1));
        self.axes().map(reach).fold(1, u64::saturating_add).saturating_mul(self.dtype.bytes().into())
    }

    pub fn byte_strides(&self) -> [u64; 4] {
        self.strides.map(|stride| stride.saturating_mul(self.dtype.bytes().into()))
    }

    /// What every row's address is a multiple of, up to 16 bytes; one element's size if rows have gaps.
    pub fn row_alignment(&self) -> u32 {
        if self.strides[3] != 1 {
            return self.dtype.bytes();
        }
        let [_, head, row, _] = self.strides;
        let strides = self.batch_axes().iter().fold(head | row, |bits, (_, stride)| bits | stride);
        1 << (u64::from(self.alignment) | strides.wrapping_mul(self.dtype.bytes().into())).trailing_zeros()
    }

    /// The widest access, in bytes, that is aligned in every row and divides it into whole pieces.
    pub fn vector_bytes(&self) -> u32 {
        1 << (self.row_alignment() | self.sizes[3].wrapping_mul(self.dtype.bytes())).trailing_zeros()
    }

    /// Whether a kernel may store four elements at a time.
    pub fn has_aligned_fours(&self) -> bool {
        self.vector_bytes() >= 4 * self.dtype.bytes()
    }

    /// Whether the two differ at most in alignment, and in how often they repeat a broadcast batch
    /// entry, head or row.
    pub fn has_the_elements_of(&self, other: &Self) -> bool {
        Self { alignment: other.alignment, ..self.distinct() } == other.distinct()
    }

    /// False only if no two elements share an address. Axes that interleave count as overlapping.
    pub fn may_overlap_itself(&self) -> bool {
        let mut axes = [(0, 1); BatchAxes::MOST + 3];
        for (slot, (size, stride)) in axes.iter_mut().zip(self.axes()) {
            *slot = (stride, size);
        }
        axes.sort_unstable();
        let mut covered = 1_u64;
        for (stride, size) in axes.into_iter().filter(|&(_, size)| size > 1) {
            if stride < covered {
                return !self.is_empty();
            }
            covered = covered.saturating_add(stride.saturating_mul(u64::from(size - 1)));
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(strides: [u64; 4], alignment: u32) -> Layout {
        Layout::new(DType::Bf16, [2, 3, 5, 8], strides, alignment)
    }

    #[test]
    fn the_span_ends_at_the_last_element() {
        assert_eq!(layout([120, 40, 8, 1], 16).span_bytes(), 480);
        assert_eq!(layout([0, 0, 100, 2], 16).span_bytes(), 2 * (400 + 14 + 1));
        assert_eq!(layout([u64::MAX, 40, 8, 1], 16).span_bytes(), u64::MAX);
    }

    #[test]
    fn vectors_shrink_with_the_pointer_or_any_stride() {
        assert_eq!(layout([120, 40, 8, 1], 256).vector_bytes(), 16);
        assert_eq!(layout([120, 40, 8, 1], 4).vector_bytes(), 4);
        assert_eq!(layout([180, 60, 12, 1], 16).vector_bytes(), 8);
        assert_eq!(layout([240, 80, 16, 2], 16).vector_bytes(), 2);
    }

    #[test]
    fn every_axis_of_the_batch_counts() {
        let nested =
            |axes: [(u32, u64); 2]| layout([0, 40, 8, 1], 16).with_batch(BatchAxes::of(axes).unwrap());
        assert_eq!(nested([(2, 1000), (3, 120)]).span_bytes(), 2 * (1000 + 3 * 120));
        assert_eq!(nested([(2, 1000), (3, 122)]).vector_bytes(), 4);
        assert!(!nested([(2, 360), (3, 120)]).may_overlap_itself());
        assert!(nested([(2, 0), (3, 120)]).may_overlap_itself());
        assert!(nested([(2, 0), (3, 120)]).has_the_elements_of(&nested([(3, 120), (9, 0)])));
        assert!(!nested([(2, 360), (3, 120)]).has_the_elements_of(&nested([(3, 120), (2, 360)])));
    }

    #[test]
    fn permuted_axes_do_not_overlap_but_broadcast_ones_do() {
        assert!(!layout([120, 8, 24, 1], 16).may_overlap_itself());
        assert!(layout([0, 40, 8, 1], 16).may_overlap_itself());
        assert!(layout([120, 40, 7, 1], 16).may_overlap_itself());
    }
}
