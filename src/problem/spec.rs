//! What the [table of tensors](super::operand) says of each.

use super::{DType, Operand, Options, Weights};

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub element: Element,
    pub axes: [Axis; 4],
    /// Whether a call gives its strides and alignment. Otherwise it is contiguous.
    pub is_strided: bool,
    /// Of a contiguous one, in bytes, where that is more than an element's size.
    pub alignment: u32,
    pub forward: Use,
    pub backward: Use,
    pub gradient_of: Option<Operand>,
    is_declared: fn(&Options) -> bool,
    may_be_null: fn(&Options) -> bool,
    /// Whether only calls on a cache have it.
    pub needs_cache: bool,
    /// Whether it is a table, the gradient of one, or a list of a block mask.
    pub is_of_functions: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// The call's dtype, which Q has unless it is 8-bit.
    OfOut,
    OfQ,
    OfKv,
    OfMask,
    OfRotary,
    OfTable(usize),
    Fixed(DType),
    /// Bytes that only kernels understand. The program says how many.
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    One,
    Two,
    Batch,
    /// The batch entries, or the sequences of a packed batch.
    Sequences,
    /// One more than those.
    Offsets,
    Heads,
    KeyHeads,
    ValueHeads,
    /// Q's heads, or one if the weights are averaged.
    WeightHeads,
    Queries,
    Keys,
    Dim,
    ValueDim,
    /// The batch entries of K and V: the pages, or in any other cache the sequences.
    Pages,
    /// The keys of each of those.
    PageKeys,
    /// The pages that a sequence's keys may take.
    TableColumns,
    /// The sequences, or one if their new keys are packed.
    NewBatch,
    NewKeys,
    RotaryPositions,
    RotaryPairs,
    /// Of a block mask.
    QueryBlocks,
    KeyBlocks,
    ListedBlocks,
    /// A table's place, and one of four axes.
    OfTable(usize, usize),
}

/// What a call of one direction does with a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Unused,
    Read,
    Write,
}

impl Spec {
    /// Both directions read it.
    pub(super) const fn input(element: Element, axes: [Axis; 4]) -> Self {
        Self {
            element,
            axes,
            is_strided: false,
            alignment: 1,
            forward: Use::Read,
            backward: Use::Read,
            gradient_of: None,
            is_declared: |_| true,
            may_be_null: |_| false,
            needs_cache: false,
            is_of_functions: false,
        }
    }

    /// Forward writes it.
    pub(super) const fn result(element: Element, axes: [Axis; 4]) -> Self {
        Self { forward: Use::Write, backward: Use::Unused, ..Self::input(element, axes) }
    }

    /// Backward writes that of an input, and reads that of a result. In all else it is like `of`.
    pub(super) const fn gradient(of: Operand) -> Self {
        let theirs = of.declared();
        let backward = if matches!(theirs.forward, Use::Read) { Use::Write } else { Use::Read };
        Self { forward: Use::Unused, backward, gradient_of: Some(of), ..theirs }
    }

    pub(super) const fn table<const PLACE: usize>() -> Self {
        let axes = [
            Axis::OfTable(PLACE, 0),
            Axis::OfTable(PLACE, 1),
            Axis::OfTable(PLACE, 2),
            Axis::OfTable(PLACE, 3),
        ];
        let table = Self::input(Element::OfTable(PLACE), axes).strided().when(|it| PLACE < it.tables.len());
        Self { is_of_functions: true, ..table }
    }

    pub(super) const fn table_gradient<const PLACE: usize>() -> Self {
        let gradient = Self::gradient(Operand::TABLES[PLACE]).when(|it| it.table_grads.contains(&PLACE));
        Self { element: Element::Fixed(DType::F32), is_strided: false, ..gradient }
    }

    pub(super) const fn block_list(columns: Axis) -> Self {
        let list =
            Self::input(Element::Fixed(DType::I32), [Axis::Batch, Axis::Heads, Axis::QueryBlocks, columns]);
        Self { is_of_functions: true, ..list.strided().when(|it| it.block_mask.is_some()) }
    }

    pub(super) const fn opaque(both: Use) -> Self {
        Self { forward: both, backward: both, ..Self::input(Element::Opaque, [Axis::One; 4]).aligned(16) }
    }

    pub(super) const fn strided(self) -> Self {
        Self { is_strided: true, ..self }
    }

    pub(super) const fn aligned(self, alignment: u32) -> Self {
        Self { alignment, ..self }
    }

    pub(super) const fn in_backward(self, backward: Use) -> Self {
        Self { backward, ..self }
    }

    /// Only such calls have it.
    pub(super) const fn when(self, is_declared: fn(&Options) -> bool) -> Self {
        Self { is_declared, ..self }
    }

    /// Only such calls on a cache have it.
    pub(super) const fn on_cache(self, is_declared: fn(&Options) -> bool) -> Self {
        Self { needs_cache: true, ..self.when(is_declared) }
    }

    /// A run of such calls may do without it.
    pub(super) const fn optional(self, may_be_null: fn(&Options) -> bool) -> Self {
        Self { may_be_null, ..self }
    }

    /// [`Use::Unused`] if the call has no place for it.
    pub fn use_in(&self, options: &Options) -> Use {
        match options.backward {
            _ if !(self.is_declared)(options) => Use::Unused,
            true => self.backward,
            false => self.forward,
        }
    }

    pub fn is_optional(&self, options: &Options) -> bool {
        (self.may_be_null)(options)
    }

    /// Whether the call reads it, and also writes some of its rows.
    pub fn is_appended_to(&self, options: &Options) -> bool {
        self.axes[0] == Axis::Pages && self.gradient_of.is_none() && options.new_keys.is_some()
    }

    pub fn has_head_dim(&self) -> bool {
        matches!(self.axes[3], Axis::Dim | Axis::ValueDim)
    }

    /// Whether it has one row for all of a head's queries and keys.
    pub fn is_per_head(&self) -> bool {
        self.axes[2] == Axis::One
    }
}

impl Element {
    pub fn dtype(self, options: &Options) -> Option<DType> {
        match self {
            Self::OfQ if options.fp8_q => Some(DType::F8E4M3),
            Self::OfQ | Self::OfOut => Some(options.dtype),
            Self::OfKv => Some(options.kv_dtype.unwrap_or(options.dtype)),
            Self::OfMask => options.mask,
            Self::OfRotary => Some(options.rotary_dtype.unwrap_or(options.dtype)),
            Self::OfTable(place) => options.tables.get(place).map(|it| it.dtype),
            Self::Fixed(dtype) => Some(dtype),
            Self::Opaque => None,
        }
    }
}

impl Axis {
    pub fn size(self, options: &Options) -> usize {
        let [batch, heads, len_q, head_dim] = options.shape;
        match self {
            Self::One => 1,
            Self::Two => 2,
            Self::Batch => batch,
            Self::Sequences => options.sequences.unwrap_or(batch),
            Self::Offsets => Self::Sequences.size(options) + 1,
            Self::WeightHeads if options.weights == Some(Weights::Averaged) => 1,
            Self::Heads | Self::WeightHeads => heads,
            Self::KeyHeads => options.heads_k.unwrap_or(heads),
            Self::ValueHeads => options.heads_v.unwrap_or(heads),
            Self::Queries => len_q,
            Self::Keys => options.len_k.unwrap_or(len_q),
            Self::Dim => head_dim,
            Self::ValueDim => options.head_dim_v.unwrap_or(head_dim),
            Self::Pages if options.cache => options.pages.unwrap_or(Self::Sequences.size(options)),
            Self::Pages => batch,
            Self::PageKeys => options.page.unwrap_or(Self::Keys.size(options)),
            Self::TableColumns => Self::Keys.size(options).div_ceil(Self::PageKeys.size(options).max(1)),
            Self::NewBatch if options.new_offsets => 1,
            Self::NewBatch => Self::Sequences.size(options),
            Self::NewKeys => options.new_keys.unwrap_or(0),
            Self::RotaryPositions => options.rotary.map_or(0, |[positions, _]| positions),
            Self::RotaryPairs => options.rotary.map_or(0, |[_, dims]| dims / 2),
            Self::QueryBlocks => options.block_mask.map_or(0, |[queries, _]| len_q.div_ceil(queries.max(1))),
            Self::KeyBlocks => {
                options.block_mask.map_or(0, |[_, keys]| Self::Keys.size(options).div_ceil(keys.max(1)))
            }
            Self::ListedBlocks => options.listed_blocks.unwrap_or(Self::KeyBlocks.size(options)),
            Self::OfTable(place, axis) => options.tables.get(place).map_or(0, |it| it.sizes()[axis] as usize),
        }
    }
}
