//! The table of a call's tensors. Validation, binding, test buffers and Python's operands all follow it.

use super::{
    Layout, Options, named,
    spec::{Axis::*, Element::*, Spec, Use::*},
};
use crate::{
    error::Result,
    function::MOST_TABLES,
    problem::DType::{F32, I32, U64},
};

/// Hands the table to `$declare`. A row is a variant of [`Operand`], the tensor's name, and its [`Spec`]. With
/// `reads` or `writes` and an element type, `Tensors` and `RawTensors` get a setter of that name.
macro_rules! tensors {
    ($declare:ident) => {
        $declare! {
            /// Queries: (batch, heads, len_q, head_dim).
            Q q = Spec::input(OfQ, [Batch, Heads, Queries, Dim]).strided();
            /// Keys: (batch, K's heads, len_k, head_dim). [Paged](crate::ProblemBuilder::paged) ones are (pages,
            /// K's heads, keys of a page, head_dim).
            K k = Spec::input(OfKv, [Pages, KeyHeads, PageKeys, Dim]).strided();
            /// Values: like the keys, with V's heads and head_dim_v.
            V v = Spec::input(OfKv, [Pages, ValueHeads, PageKeys, ValueDim]).strided();
            /// The result: (batch, heads, len_q, head_dim_v).
            Out out = Spec::result(OfOut, [Batch, Heads, Queries, ValueDim]).strided().in_backward(Read);
            /// A mask tensor: (batch, heads, len_q, len_k), with stride 0 where it is broadcast.
            Mask mask = Spec::input(OfMask, [Batch, Heads, Queries, Keys]).strided().when(|it| it.mask.is_some());
            /// The attention weights that a forward call [returns](crate::ProblemBuilder::weights): (batch,
            /// heads, len_q, len_k), with one head if they are averaged.
            Weights weights: writes T =
                Spec::result(OfOut, [Batch, WeightHeads, Queries, Keys]).strided().when(|it| it.weights.is_some());
            /// The gradient of the output, of its shape. An input of backward.
            OutGrad out_grad = Spec::gradient(Operand::Out);
            /// The gradient of the weights, of their shape, if a backward problem has them.
            WeightsGrad weights_grad: reads T = Spec::gradient(Operand::Weights);
            /// The gradient of Q, of its shape.
            QGrad q_grad = Spec::gradient(Operand::Q);
            /// The gradient of K, of its shape.
            KGrad k_grad = Spec::gradient(Operand::K);
            /// The gradient of V, of its shape.
            VGrad v_grad = Spec::gradient(Operand::V);
            /// The gradient of a float mask, of the shape given to
            /// [`ProblemBuilder::mask_grad`](crate::ProblemBuilder::mask_grad).
            MaskGrad mask_grad: writes T = Spec::gradient(Operand::Mask).when(|it| it.mask_grad.is_some());

            /// The number of keys of each sequence, if the problem
            /// [has them](crate::ProblemBuilder::key_lengths).
            KeyLengths key_lengths: reads i32 =
                Spec::input(Fixed(I32), [Sequences, One, One, One]).when(|it| it.key_lengths);
            /// How many queries each sequence of a packed batch uses, if the problem
            /// [says so](crate::ProblemBuilder::query_lengths).
            QueryLengths query_lengths: reads i32 =
                Spec::input(Fixed(I32), [Sequences, One, One, One]).when(|it| it.query_lengths);
            /// The first query of each sequence of a [packed](crate::ProblemBuilder::packed) batch, and then the end
            /// of the last.
            QueryOffsets query_offsets: reads i32 =
                Spec::input(Fixed(I32), [Offsets, One, One, One]).when(|it| it.sequences.is_some());
            /// The same for the keys, unless they are in a cache. For self-attention, give the same tensor.
            KeyOffsets key_offsets: reads i32 =
                Spec::input(Fixed(I32), [Offsets, One, One, One]).when(|it| it.sequences.is_some() && !it.cache);
            /// A seed and an offset, if the problem has dropout. The same two numbers drop the same weights, so
            /// change either between steps. They are read on the device, where a graph's replay can change them.
            Seed seed: reads u64 = Spec::input(Fixed(U64), [One, One, One, Two]).when(|it| *it.dropout > 0.0);
            /// The row statistics, contiguous as (batch, heads, len_q, 2): a maximum `m` and the sum of
            /// `exp(score - m)`. A row's log-sum-exp is `m + ln(sum)`. A forward call writes them on request,
            /// and needs them if it returns the weights. Backward reads them.
            Stats stats: writes f32 = Spec::result(Fixed(F32), [Batch, Heads, Queries, Two])
                .aligned(8)
                .in_backward(Read)
                .optional(|it| !it.backward && it.weights.is_none());
            /// Each row's log-sum-exp, contiguous as (batch, heads, len_q), which a forward call writes on
            /// request. It is that of the scores before dropout, and `-inf` for a row that sees no key.
            Lse lse: writes f32 = Spec::result(Fixed(F32), [Batch, Heads, Queries, One]).optional(|_| true);
            /// For a backward call, the gradient of the log-sum-exp, of its shape. The default is zeros.
            LseGrad lse_grad: reads f32 = Spec::gradient(Operand::Lse);

            /// A score for each head, if the problem has [sinks](crate::ProblemBuilder::sinks). It is neither
            /// scaled nor capped, and the row statistics and the log-sum-exp include it.
            Sinks sinks: reads f32 = Spec::input(Fixed(F32), [One, Heads, One, One]).when(|it| it.sinks);
            /// The gradient of the sinks, of their shape, which a backward call writes.
            SinksGrad sinks_grad: writes f32 = Spec::gradient(Operand::Sinks);
            /// The slopes of [ALiBi](crate::ProblemBuilder::alibi), if the problem has it: (batch, heads, 1, 1).
            AlibiSlopes alibi_slopes: reads f32 =
                Spec::input(Fixed(F32), [Sequences, Heads, One, One]).strided().when(|it| it.alibi_slopes);
            /// The largest score that the softmax sees, contiguous as (batch, heads), if a forward problem
            /// [asks for it](crate::ProblemBuilder::max_scores). It includes any bias, but no sink, hidden key or
            /// NaN, and is `-inf` where nothing is left.
            MaxScores max_scores: writes f32 =
                Spec::result(Fixed(F32), [Sequences, Heads, One, One]).when(|it| it.max_scores);
            /// The [scales](crate::ProblemBuilder::k_scales) of 8-bit keys: (batch, K's heads, 1, 1).
            KScales k_scales: reads f32 =
                Spec::input(Fixed(F32), [Sequences, KeyHeads, One, One]).strided().when(|it| it.k_scales);
            /// The [scales](crate::ProblemBuilder::v_scales) of 8-bit values: (batch, V's heads, 1, 1).
            VScales v_scales: reads f32 =
                Spec::input(Fixed(F32), [Sequences, ValueHeads, One, One]).strided().when(|it| it.v_scales);

            /// The pages of each sequence of a [paged](crate::ProblemBuilder::paged) cache, in the order of its keys:
            /// (sequences, 1, 1, as many pages as hold len_k keys).
            PageTable page_table: reads i32 = Spec::input(Fixed(I32), [Sequences, One, One, TableColumns])
                .strided()
                .on_cache(|it| it.page.is_some());
            /// Where each sequence's keys [start](crate::ProblemBuilder::key_starts) in its cache.
            KeyStarts key_starts: reads i32 =
                Spec::input(Fixed(I32), [Sequences, One, One, One]).on_cache(|it| it.key_starts);
            /// The part of the queries that meets V in [latent](crate::ProblemBuilder::latent) attention: (batch,
            /// heads, len_q, head_dim_v).
            QLatent q_latent: reads T =
                Spec::input(OfOut, [Batch, Heads, Queries, ValueDim]).strided().on_cache(|it| it.q_latent);
            /// The keys to [append](crate::ProblemBuilder::append), in Q's dtype: (sequences or 1, K's heads, rows,
            /// head_dim).
            NewK new_k: reads T =
                Spec::input(OfOut, [NewBatch, KeyHeads, NewKeys, Dim]).strided().on_cache(|it| it.new_keys.is_some());
            /// The values to append: like the keys, with V's heads and head_dim_v.
            NewV new_v: reads T = Spec::input(OfOut, [NewBatch, ValueHeads, NewKeys, ValueDim])
                .strided()
                .on_cache(|it| it.new_keys.is_some());
            /// The first of each sequence's [packed](crate::ProblemBuilder::append_packed) new keys, and then the
            /// end of the last.
            NewOffsets new_offsets: reads i32 =
                Spec::input(Fixed(I32), [Offsets, One, One, One]).on_cache(|it| it.new_offsets);
            /// The cosines of a [rotary](crate::ProblemBuilder::rotary) embedding: (1, 1, positions, dims / 2).
            RotaryCos rotary_cos: reads T = Spec::input(OfRotary, [One, One, RotaryPositions, RotaryPairs])
                .strided()
                .on_cache(|it| it.rotary.is_some());
            /// Its sines, of the same shape.
            RotarySin rotary_sin: reads T = Operand::RotaryCos.declared();
            /// The [position](crate::ProblemBuilder::rotary_positions) of each sequence's first new key.
            RotaryPositions rotary_positions: reads i32 =
                Spec::input(Fixed(I32), [Sequences, One, One, One]).on_cache(|it| it.rotary_positions);
            /// What a [`Scheduler`](crate::Scheduler) wrote, if the problem is
            /// [`scheduled`](crate::ProblemBuilder::scheduled).
            Schedule schedule: reads u8 = Spec::opaque(Read).on_cache(|it| it.schedule);

            /// What a [`MaskScan`](crate::MaskScan) found in a prepared mask.
            MaskSummary mask_summary = Spec::opaque(Read).when(|it| it.mask_prepared);
            /// Scratch memory of any contents.
            Workspace workspace = Spec::opaque(Write);

            /// How many partial blocks each row of a [block mask](crate::ProblemBuilder::block_mask) lists: (batch,
            /// heads, rows of blocks, 1).
            PartialCounts partial_counts: reads i32 = Spec::block_list(One);
            /// Which those are, in any order: (batch, heads, rows of blocks, listed blocks).
            PartialBlocks partial_blocks: reads i32 = Spec::block_list(ListedBlocks);
            /// How many full blocks each row lists.
            FullCounts full_counts: reads i32 = Spec::block_list(One);
            /// Which those are.
            FullBlocks full_blocks: reads i32 = Spec::block_list(ListedBlocks);
            /// The first of the [tables](crate::ProblemBuilder::table) of the functions.
            Table0 table0 = Spec::table::<0>();
            /// Table 1.
            Table1 table1 = Spec::table::<1>();
            /// Table 2.
            Table2 table2 = Spec::table::<2>();
            /// Table 3.
            Table3 table3 = Spec::table::<3>();
            /// Table 4.
            Table4 table4 = Spec::table::<4>();
            /// Table 5.
            Table5 table5 = Spec::table::<5>();
            /// Table 6.
            Table6 table6 = Spec::table::<6>();
            /// Table 7.
            Table7 table7 = Spec::table::<7>();
            /// The [gradient](crate::ProblemBuilder::table_grad) of the first table.
            Table0Grad table0_grad = Spec::table_gradient::<0>();
            /// That of table 1.
            Table1Grad table1_grad = Spec::table_gradient::<1>();
            /// That of table 2.
            Table2Grad table2_grad = Spec::table_gradient::<2>();
            /// That of table 3.
            Table3Grad table3_grad = Spec::table_gradient::<3>();
            /// That of table 4.
            Table4Grad table4_grad = Spec::table_gradient::<4>();
            /// That of table 5.
            Table5Grad table5_grad = Spec::table_gradient::<5>();
            /// That of table 6.
            Table6Grad table6_grad = Spec::table_gradient::<6>();
            /// That of table 7.
            Table7Grad table7_grad = Spec::table_gradient::<7>();
            /// The [scales](crate::ProblemBuilder::q_scales) of 8-bit queries: (batch, K's heads, 1, 1).
            QScales q_scales: reads f32 =
                Spec::input(Fixed(F32), [Sequences, KeyHeads, One, One]).strided().when(|it| it.q_scales);
        }
    };
}
pub(crate) use tensors;

macro_rules! declare_operands {
    ($($(#[$doc:meta])* $variant:ident $name:ident $(: $access:ident $type:ident)? = $spec:expr;)*) => {
        /// One of the tensors of a call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Operand {
            $($(#[$doc])* $variant,)*
        }

        impl Operand {
            pub(crate) const COUNT: usize = [$(Self::$variant),*].len();
            #[doc(hidden)]
            pub const ALL: [Self; Self::COUNT] = [$(Self::$variant),*];
            const NAMES: [&str; Self::COUNT] = [$(stringify!($name)),*];

            pub(super) const fn declared(self) -> Spec {
                match self {
                    $(Self::$variant => $spec,)*
                }
            }
        }
    };
}
tensors!(declare_operands);

impl Operand {
    /// In the order that a problem declares them.
    pub const TABLES: [Self; MOST_TABLES] = [
        Self::Table0,
        Self::Table1,
        Self::Table2,
        Self::Table3,
        Self::Table4,
        Self::Table5,
        Self::Table6,
        Self::Table7,
    ];
    /// Their gradients.
    pub(crate) const TABLE_GRADS: [Self; MOST_TABLES] = [
        Self::Table0Grad,
        Self::Table1Grad,
        Self::Table2Grad,
        Self::Table3Grad,
        Self::Table4Grad,
        Self::Table5Grad,
        Self::Table6Grad,
        Self::Table7Grad,
    ];
    pub(crate) const BLOCK_LISTS: [Self; 4] =
        [Self::PartialCounts, Self::PartialBlocks, Self::FullCounts, Self::FullBlocks];

    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    #[doc(hidden)]
    pub fn named(name: &str) -> Result<Self> {
        named(name, Self::ALL, Self::name)
    }

    #[doc(hidden)]
    pub fn spec(self) -> &'static Spec {
        static SPECS: [Spec; Operand::COUNT] = {
            let (mut specs, mut index) = ([Operand::Q.declared(); Operand::COUNT], 0);
            while index < Operand::COUNT {
                specs[index] = Operand::ALL[index].declared();
                index += 1;
            }
            specs
        };
        &SPECS[self as usize]
    }

    /// Those of a call that gives none: contiguous, in a packed batch or on a cache as (rows, heads, dim).
    pub(crate) fn usual_strides(self, options: &Options) -> [u64; 4] {
        let sizes @ [batch, heads, rows, columns] = self.shape(options).map(|size| size as u32);
        if options.sequences.is_none() && !options.cache || !self.spec().has_head_dim() {
            return Layout::contiguous_strides(sizes);
        }
        let [batch, row, head, column] = Layout::contiguous_strides([batch, rows, heads, columns]);
        [batch, head, row, column]
    }

    /// Its four sizes in a call. They mean nothing if it is opaque.
    pub(crate) fn shape(self, options: &Options) -> [usize; 4] {
        let summed = options.mask_grad.filter(|_| self == Self::MaskGrad);
        summed.unwrap_or_else(|| self.spec().axes.map(|axis| axis.size(options)))
    }
}
