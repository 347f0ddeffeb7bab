//! A call's score and mask functions, with what they read: the setters and the checks.

use super::{Axis, DType, Layout, Operand, Options, Problem, ProblemBuilder, validate::MAX_COUNT};
use crate::{
    error::{Result, ensure},
    function::{Expr, Functions, MOST_NUMBERS, MOST_TABLES, Scalar, Signature, Table, Variable},
};

impl ProblemBuilder {
    /// Replaces each score by this function of it and its position, like FlexAttention's `score_mod`. That comes after
    /// the scale and a softcap, and before ALiBi and any masking.
    ///
    /// ```no_run
    /// use sdpa_tune::{DType, Expr, Problem, Runtime, Tensors};
    ///
    /// // A learned bias for each head and distance, within a window whose width needs no compile to change.
    /// let distance = Expr::key() - Expr::query();
    /// let bias = Expr::table(0, [Expr::head(), distance.clone().clamp(-128, 128) + 128]);
    /// let problem = Problem::builder(DType::F32, [2, 8, 1024, 64])
    ///     .score(Expr::score() + bias)
    ///     .table(DType::F32, &[8, 257])
    ///     .keep(distance.abs().less_than(Expr::number(0)))
    ///     .number(300);
    /// let runtime = Runtime::new(0)?;
    /// let plan = runtime.plan(&problem.build()?)?;
    ///
    /// let stream = runtime.context().default_stream();
    /// let (qkv, mut out) = (stream.alloc_zeros::<f32>(1 << 20)?, stream.alloc_zeros::<f32>(1 << 20)?);
    /// let (table, mut workspace) = (stream.alloc_zeros::<f32>(8 * 257)?, stream.alloc_zeros::<u8>(plan.workspace_bytes())?);
    /// plan.run(&stream, Tensors::new(&qkv, &qkv, &qkv, &mut out).table(0, &table).workspace(&mut workspace))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn score(self, function: Expr) -> Self {
        self.with(|it| it.score = Some(function.into()))
    }

    /// Hides the keys for which this function is false, like FlexAttention's `mask_mod`. Blocks that it hides
    /// altogether are skipped, unless the call is packed, is on a cache or has a mask tensor.
    pub fn keep(self, function: Expr) -> Self {
        self.with(|it| it.keep = Some(function.into()))
    }

    /// Adds a tensor of up to four axes for functions to [index](Expr::table). There may be 8. Its
    /// [`strides`](Self::strides) are those of its shape with ones in front.
    pub fn table(self, dtype: DType, shape: &[usize]) -> Self {
        self.with(|it| it.tables.push(Table::new(dtype, shape.iter().copied())))
    }

    /// A [`backward`](Self::backward) call also computes the gradient of this table, contiguous and in `f32`. Its
    /// terms are added in no fixed order.
    pub fn table_grad(self, place: usize) -> Self {
        self.with(|it| it.table_grads.push(place))
    }

    /// Adds a number for functions to [read](Expr::number). There may be 32. Unlike one that is written into a
    /// function, it can change with no compile.
    pub fn number(self, value: impl Into<Scalar>) -> Self {
        self.with(|it| it.numbers.push(value.into()))
    }

    /// The scores are cut into blocks of so many queries and keys, and each row of blocks has two lists on the
    /// device. All of a [full](Operand::FullBlocks) block is kept, in a [partial](Operand::PartialBlocks) one
    /// [`keep`](Self::keep) decides, and any other is hidden. Broadcast the lists with zeros in their
    /// [`strides`](Self::strides).
    pub fn block_mask(self, queries: usize, keys: usize) -> Self {
        self.with(|it| it.block_mask = Some([queries, keys]))
    }

    /// The room in each list of a [`block_mask`](Self::block_mask). The default is a whole row of blocks.
    pub fn listed_blocks(self, most: usize) -> Self {
        self.with(|it| it.listed_blocks = Some(most))
    }
}

impl Options {
    pub fn has_keep(&self) -> bool {
        self.keep.is_some() || self.block_mask.is_some()
    }

    /// For the names of shapes and kinds.
    pub fn function_words(&self) -> impl Iterator<Item = &'static str> + use<> {
        let traits = [
            (self.score.is_some(), "score"),
            (self.keep.is_some(), "keep"),
            (self.block_mask.is_some(), "block-mask"),
            (!self.table_grads.is_empty(), "table-grads"),
        ];
        traits.into_iter().filter_map(|(has, word)| has.then_some(word))
    }

    /// Checks them too. `None` if there are neither functions nor a block mask.
    pub(super) fn functions(&self) -> Result<Option<&'static Functions>> {
        if self.score.is_none() && !self.has_keep() {
            let is_bare = self.tables.is_empty() && self.numbers.is_empty() && self.table_grads.is_empty();
            ensure!(is_bare, Invalid, "only functions read tables and numbers; give `score` or `keep`");
            return Ok(None);
        }
        self.check_captures()?;
        self.check_block_mask()?;
        let functions = Functions::of(Signature {
            score: self.score,
            keep: self.keep,
            tables: self.tables.iter().map(Table::less_sizes).collect(),
            numbers: self.numbers.iter().map(|it| it.less_value()).collect(),
            trained: self.table_grads.to_vec(),
        })?;
        for (place, number) in self.numbers.iter().enumerate() {
            if let &Scalar::Int(value @ ..=0) = number {
                ensure!(
                    !functions.divides_by(place),
                    Invalid,
                    "number{place} is a divisor, and is {value}; give 1 or more, or write it into the function"
                );
            }
        }
        Ok(Some(functions))
    }

    fn check_captures(&self) -> Result<()> {
        for (name, count, most) in
            [("tables", self.tables.count, MOST_TABLES), ("numbers", self.numbers.count, MOST_NUMBERS)]
        {
            ensure!(
                count <= most,
                Unsupported,
                "the functions have {count} {name}, and the most is {most}; join some in one table"
            );
        }
        for (place, table @ Table { dtype, shape }) in self.tables.iter().enumerate() {
            ensure!(
                shape.count <= 4,
                Unsupported,
                "table{place} has {} axes, and the most is 4; join some",
                shape.count
            );
            ensure!(
                DType::OF_TABLES.contains(dtype),
                Invalid,
                "table{place} is {dtype}; make it fp16, bf16, fp32, bool, i32 or i64"
            );
            let fits = shape.iter().all(|&size| (1..=MAX_COUNT).contains(&(size as usize)));
            ensure!(fits, Invalid, "table{place} is {table}; give each axis a size from 1 to 2^29");
        }
        for &place in self.table_grads.iter() {
            let is_float =
                self.tables.get(place).is_some_and(|it| it.dtype.is_half() || it.dtype == DType::F32);
            ensure!(
                is_float,
                Invalid,
                "table{place} is to have a gradient, and is no table of floats; declare one"
            );
            ensure!(
                !self.deterministic,
                Unsupported,
                "the gradient of table{place} is added up in no fixed order; leave it out, or `deterministic`"
            );
        }
        Ok(())
    }

    fn check_block_mask(&self) -> Result<()> {
        let Some(sizes) = self.block_mask else { return Ok(()) };
        ensure!(
            !sizes.contains(&0),
            Invalid,
            "the block mask has blocks of {sizes:?}; give 1 or more queries and keys"
        );
        ensure!(
            Axis::ListedBlocks.size(self) <= MAX_COUNT,
            Unsupported,
            "listed_blocks is past 2^29; give fewer"
        );
        ensure!(
            self.sequences.is_none() && !self.has_cache(),
            Unsupported,
            "only a rectangular batch takes a block mask; give `keep` alone"
        );
        Ok(())
    }

    /// Where no tensor is the mask, `keep` and the block mask stand in for a boolean one. Its strides only tell which
    /// axes it varies along.
    pub(super) fn mask_of_functions(
        &self,
        functions: &Functions,
        layouts: &[Option<Layout>],
    ) -> Option<Layout> {
        let reads = |variable| functions.keep_reads(variable);
        let lists_differ = |axis| {
            Operand::BLOCK_LISTS
                .iter()
                .any(|&it| layouts[it as usize].is_some_and(|it| it.strides[axis] != 0))
        };
        let varies = [
            reads(Variable::Batch) || reads(Variable::Keys) && self.key_lengths || lists_differ(0),
            reads(Variable::Head) || lists_differ(1),
            reads(Variable::Query) || lists_differ(2),
            true,
        ];
        let sizes = Operand::Mask.shape(self).map(|size| size as u32);
        (self.has_keep() && self.sequences.is_none() && !self.cache)
            .then(|| Layout::new(DType::Bool, sizes, varies.map(u64::from), 16))
    }
}

impl Problem {
    /// Whether its [`mask`](Self::mask) stands for functions.
    pub(crate) fn has_mask_of_functions(&self) -> bool {
        self.mask.is_some() && self.options.mask.is_none()
    }
}
