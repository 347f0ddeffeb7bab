//! Where a tensor's batch entries lie, if they do not lie one stride apart.

/// A size and a stride.
pub type BatchAxis = (u32, u64);

/// A batch index, split over a few axes. None has size 1, and no two neighbours could be one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchAxes {
    // From the innermost. Those that are not in use have size 1 and stride 0.
    sizes: [u32; Self::MOST],
    strides: [u64; Self::MOST],
}

impl BatchAxes {
    pub const MOST: usize = 3;

    pub fn flat(size: u32, stride: u64) -> Self {
        Self { sizes: [size, 1, 1], strides: [if size > 1 { stride } else { 0 }, 0, 0] }
    }

    /// From the innermost. `None` if too many remain, or if there are 2^32 entries or more.
    pub fn of(axes: impl IntoIterator<Item = BatchAxis>) -> Option<Self> {
        let (mut found, mut used, mut entries) = (Self::flat(1, 0), 0_usize, 1_u32);
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            if size == 0 {
                return Some(Self::flat(0, 0));
            }
            entries = entries.checked_mul(size)?;
            match used.checked_sub(1) {
                Some(last) if found.strides[last].checked_mul(found.sizes[last].into()) == Some(stride) => {
                    found.sizes[last] *= size;
                }
                _ => {
                    *found.sizes.get_mut(used)? = size;
                    found.strides[used] = stride;
                    used += 1;
                }
            }
        }
        Some(found)
    }

    /// From the innermost.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = BatchAxis> + use<> {
        self.sizes.into_iter().zip(self.strides).filter(|&(size, _)| size != 1)
    }

    /// It has size 1 if the tensor has no such axis.
    pub fn axis(&self, from_innermost: usize) -> BatchAxis {
        (self.sizes[from_innermost], self.strides[from_innermost])
    }

    pub fn rank(&self) -> usize {
        self.iter().count()
    }

    pub fn entries(&self) -> u32 {
        self.sizes.iter().product()
    }

    pub fn offset(&self, mut entry: u32) -> u64 {
        let along = |(size, stride): BatchAxis| {
            let index = entry % size;
            entry /= size;
            u64::from(index) * stride
        };
        self.iter().map(along).sum()
    }

    /// Without the axes that it is broadcast over.
    pub fn distinct(&self) -> Self {
        Self::of_own(self.iter().filter(|&(_, stride)| stride != 0))
    }

    /// Those of a tensor that is broadcast alike, and has its distinct entries `stride` apart in their order.
    pub fn packed(&self, mut stride: u64) -> Self {
        Self::of_own(self.iter().map(|(size, own)| {
            if own == 0 {
                return (size, 0);
            }
            let axis = (size, stride);
            stride = stride.saturating_mul(size.into());
            axis
        }))
    }

    /// The offsets of these two number the first entry of each distinct kind, and how far on its repeats are.
    pub fn firsts_and_repeats(&self) -> [Self; 2] {
        [false, true].map(|is_broadcast| {
            let mut entries = 1;
            Self::of_own(self.iter().filter_map(|(size, stride)| {
                entries *= u64::from(size);
                (is_broadcast == (stride == 0)).then_some((size, entries / u64::from(size.max(1))))
            }))
        })
    }

    /// Saturates.
    pub fn scaled(&self, factor: u64) -> Self {
        Self { strides: self.strides.map(|stride| stride.saturating_mul(factor)), ..*self }
    }

    fn of_own(axes: impl Iterator<Item = BatchAxis>) -> Self {
        Self::of(axes).expect("they are no more than there were")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn axes_that_one_stride_walks_are_joined() {
        assert_eq!(BatchAxes::of([(2, 5), (1, 99), (3, 10), (4, 30)]), Some(BatchAxes::flat(24, 5)));
        assert_eq!(
            BatchAxes::of([(2, 0), (3, 0), (4, 7)]).unwrap().iter().collect::<Vec<_>>(),
            [(6, 0), (4, 7)]
        );
        assert_eq!(BatchAxes::of([(2, 0), (3, 1), (2, 0), (3, 3)]), None);
        assert_eq!(BatchAxes::of([(1 << 16, 0), (1 << 16, 0)]), None);
    }

    proptest! {
        #[test]
        fn firsts_and_repeats_reach_each_entry_once(
            axes in prop::collection::vec((1_u32..4, prop::sample::select(&[0_u64, 0, 1, 3, 100])), 0..4)
        ) {
            let axes = BatchAxes::of(axes).unwrap();
            let [firsts, repeats] = axes.firsts_and_repeats();
            let mut reached = Vec::new();
            for kind in 0..firsts.entries() {
                for repeat in 0..repeats.entries() {
                    let entry = (firsts.offset(kind) + repeats.offset(repeat)) as u32;
                    prop_assert_eq!(axes.offset(entry), axes.distinct().offset(kind));
                    prop_assert_eq!(axes.packed(7).offset(entry), 7 * u64::from(kind));
                    reached.push(entry);
                }
            }
            reached.sort_unstable();
            prop_assert_eq!(reached, Vec::from_iter(0..axes.entries()));
        }
    }
}
