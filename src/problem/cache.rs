//! Calls on a cache of keys and values: their setters and their checks.

use super::{Axis, Call, DType, Operand, Options, Problem, ProblemBuilder, validate::MAX_COUNT};
use crate::error::{Result, ensure};

/// A thread block holds whole rows of the output.
const MAX_VALUE_DIM: usize = 512;
/// With the widest V, a block of such keys fits every GPU's shared memory.
const MAX_LATENT_KEY_DIM: usize = 256;
const LARGEST_USUAL_PAGE: u32 = 256;

impl ProblemBuilder {
    /// K and V are a KV cache, with room for [`len_k`](Self::len_k) keys for each sequence. The queries may be
    /// [`packed`](Self::packed), and any mix of prefill, chunked prefill and decode. How many keys each sequence has
    /// is read from [`key_lengths`](Self::key_lengths), if the call has those. One whose length is negative has
    /// none, and gets none appended.
    ///
    /// The work is divided on the device, so one plan or CUDA graph serves every batch within the problem's sizes.
    /// Its workspace also serves any problem that differs only in having fewer sequences, queries or keys. Such a
    /// call has no gradients, mask tensor or weights. Q, K, V and the output lie as (rows, heads, dim) unless they
    /// are given [`strides`](Self::strides).
    ///
    /// If a sequence has more keys than room, or offsets are malformed, all results of the call are NaN.
    pub fn cache(self) -> Self {
        self.with(|it| it.cache = true)
    }

    /// A [`cache`](Self::cache) of so many `pages` of `page_keys` keys each, which sequences find through a
    /// [table](Operand::PageTable) and may share. [`len_k`](Self::len_k) is the most keys that a row of it reaches.
    ///
    /// Entries past a sequence's last key, or wholly before its window, are never followed. A query that sees a
    /// page outside the cache gets NaN, and so may the others of its sequence.
    ///
    /// ```no_run
    /// use sdpa_tune::{Causal, DType, Problem, Runtime, Tensors, half::bf16};
    ///
    /// // A prompt of 20 tokens, and one step of a sequence that has 40.
    /// let problem = Problem::builder(DType::Bf16, [1, 32, 21, 128]).heads_kv(8).packed(2).key_lengths();
    /// let problem = problem.paged(100, 16).len_k(48).causal(Causal::BottomRight);
    /// let runtime = Runtime::new(0)?;
    /// let plan = runtime.plan(&problem.build()?)?;
    ///
    /// let stream = runtime.context().default_stream();
    /// let (offsets, lengths) = (stream.clone_htod(&[0, 20, 21])?, stream.clone_htod(&[20, 40])?);
    /// let table = stream.clone_htod(&[7, 3, -1, 12, 99, 0])?;
    /// let zeros = |rows: usize| stream.alloc_zeros::<bf16>(rows * 128);
    /// let (q, k, v, mut out) = (zeros(21 * 32)?, zeros(1600 * 8)?, zeros(1600 * 8)?, zeros(21 * 32)?);
    /// let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes())?;
    /// let tensors = Tensors::new(&q, &k, &v, &mut out).query_offsets(&offsets).key_lengths(&lengths);
    /// plan.run(&stream, tensors.page_table(&table).workspace(&mut workspace))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn paged(self, pages: usize, page_keys: usize) -> Self {
        self.with(|it| (it.pages, it.page) = (Some(pages), Some(page_keys)))
    }

    /// Each sequence's keys [start](Operand::KeyStarts) some way into its cache, as after left padding. Its
    /// [length](Self::key_lengths) includes what lies before.
    pub fn key_starts(self) -> Self {
        self.with(|it| it.key_starts = true)
    }

    /// Latent attention (MLA) on a cache: the scores are `Q Kᵀ + QLatent Vᵀ`, and V is read once for both products.
    /// Q and K are the rotary parts, and may be views of the tensors that hold [`Operand::QLatent`] and V. The
    /// default scale is that of both head dims together. In 8 bits, K's scale applies to the whole score.
    pub fn latent(self) -> Self {
        self.with(|it| it.q_latent = true)
    }

    /// The call first writes so many [new keys](Operand::NewK) and values behind each sequence's
    /// [length](Self::key_lengths), and attends to them too. It leaves the lengths as they are. An 8-bit cache gets
    /// them divided by its scales, and saturated. Nothing is written past a sequence's room, or to a page outside
    /// the cache. Start its tensors from [`Tensors::appending`](crate::Tensors::appending).
    pub fn append(self, keys: usize) -> Self {
        self.with(|it| (it.new_keys, it.new_offsets) = (Some(keys), false))
    }

    /// Like [`append`](Self::append), where `rows` new keys lie end to end, between [offsets](Operand::NewOffsets).
    pub fn append_packed(self, rows: usize) -> Self {
        self.with(|it| (it.new_keys, it.new_offsets) = (Some(rows), true))
    }

    /// A rotary embedding (RoPE) of the first `dims` dims of the queries and of [appended](Self::append) keys, by
    /// [tables](Operand::RotaryCos) of so many `positions` in Q's dtype or `f32`. Dim `i` pairs with `i + dims / 2`.
    ///
    /// A key's position is its place in the cache. Under causality, a window or chunks, query `i` has that of new
    /// key `i`; otherwise all have that of the first. A position outside the tables gives NaN.
    pub fn rotary(self, dtype: DType, positions: usize, dims: usize) -> Self {
        self.with(|it| (it.rotary, it.rotary_dtype) = (Some([positions, dims]), Some(dtype)))
    }

    /// [`rotary`](Self::rotary) pairs neighbouring dims.
    pub fn rotary_interleaved(self) -> Self {
        self.with(|it| it.rotary_interleaved = true)
    }

    /// [`rotary`](Self::rotary) counts from each sequence's [own position](Operand::RotaryPositions), and not from
    /// its length.
    pub fn rotary_positions(self) -> Self {
        self.with(|it| it.rotary_positions = true)
    }

    /// A [`Scheduler`](crate::Scheduler) divides the work of this call on a cache, once for all layers of a step.
    /// The config and the result's bits are the same.
    pub fn scheduled(self) -> Self {
        self.with(|it| it.schedule = true)
    }
}

impl Options {
    pub(super) fn has_cache(&self) -> bool {
        self.cache || self.page.is_some()
    }

    pub(super) fn check_cache(&self) -> Result<()> {
        ensure!(
            self.pages.is_some() == self.page.is_some(),
            Invalid,
            "give both `pages` and `page`, or neither"
        );
        if !self.has_cache() {
            let is_stray =
                |it: &Operand| it.spec().needs_cache && it.spec().use_in(self) != super::Use::Unused;
            let stray = Operand::ALL.into_iter().find(is_stray).map(Operand::name);
            ensure!(
                stray.is_none(),
                Invalid,
                "only a call on a cache has {}; declare one",
                stray.unwrap_or("")
            );
        } else {
            ensure!(
                !self.backward && self.mask.is_none() && self.weights.is_none(),
                Unsupported,
                "a call on a cache has no gradients, mask tensor or weights; for those, gather its keys"
            );
            ensure!(self.page != Some(0), Invalid, "a page has 0 keys; give 1 or more");
            for (name, count) in [("pages", self.pages), ("page", self.page), ("new_keys", self.new_keys)] {
                let count = count.unwrap_or(0);
                ensure!(count <= MAX_COUNT, Unsupported, "{name} is {count}; keep it within 2^29");
            }
            let dim = Axis::ValueDim.size(self);
            ensure!(
                dim <= MAX_VALUE_DIM,
                Unsupported,
                "head_dim_v is {dim}; on a cache the most is {MAX_VALUE_DIM}"
            );
            self.check_latent()?;
        }
        self.check_appending()
    }

    fn check_latent(&self) -> Result<()> {
        if !self.q_latent {
            return Ok(());
        }
        let (dtype, dim) = (self.dtype, self.shape[3]);
        ensure!(dtype != DType::F32, Unsupported, "latent attention takes fp16 or bf16, not {dtype}");
        ensure!(
            dim <= MAX_LATENT_KEY_DIM,
            Unsupported,
            "latent attention has a Q and K of up to {MAX_LATENT_KEY_DIM} dims, not {dim}; give just their rotary parts"
        );
        let [heads_k, heads_v] = [Axis::KeyHeads, Axis::ValueHeads].map(|it| it.size(self));
        ensure!(
            heads_k == heads_v,
            Invalid,
            "K has {heads_k} heads and V has {heads_v}; in latent attention, give as many"
        );
        let [k_scale, v_scale] =
            [self.k_scale, self.v_scale].map(|it| self.kv_dtype.and(it).map_or(1.0, f32::from));
        ensure!(
            k_scale == v_scale && self.k_scales == self.v_scales,
            Invalid,
            "K and V have different scales, and in latent attention both make the scores; give them the same"
        );
        Ok(())
    }

    fn check_appending(&self) -> Result<()> {
        let appends = self.new_keys.is_some();
        ensure!(
            !appends || self.key_lengths,
            Invalid,
            "new keys go behind each sequence's length; give key lengths"
        );
        ensure!(
            appends || !self.new_offsets,
            Invalid,
            "new_offsets is given with no new keys; give those too"
        );
        let Some([positions, dims]) = self.rotary else {
            let is_plain = !self.rotary_interleaved && !self.rotary_positions;
            ensure!(is_plain, Invalid, "a rotary option is given with no tables; give cosines and sines");
            return Ok(());
        };
        ensure!(
            appends,
            Invalid,
            "a rotary embedding rotates new keys, and there are none; give some to append"
        );
        let head_dim = self.shape[3];
        ensure!(
            dims.is_multiple_of(2) && dims <= head_dim,
            Invalid,
            "the rotary embedding rotates {dims} dims of {head_dim}; give an even number up to that"
        );
        ensure!(
            positions <= MAX_COUNT,
            Unsupported,
            "the rotary tables have {positions} positions; the most is 2^29"
        );
        let dtype = self.rotary_dtype.unwrap_or(self.dtype);
        ensure!(
            [self.dtype, DType::F32].contains(&dtype),
            Invalid,
            "the rotary tables are {dtype} and Q is {}; make them that, or fp32",
            self.dtype
        );
        Ok(())
    }
}

impl Problem {
    pub(crate) fn is_on_cache(&self) -> bool {
        self.options.cache
    }

    /// `None` unless the cache is paged. A table that only picks each sequence's row of a contiguous cache makes
    /// no pages. It is told from the table of a short sequence by a page that no engine has.
    pub(crate) fn page_keys(&self) -> Option<u32> {
        let page = self.options.page.map(|keys| keys as u32);
        page.filter(|&keys| keys < self.len_k() || LARGEST_USUAL_PAGE.is_multiple_of(keys))
    }

    /// A power of two that stands for all pages with the same kernels.
    pub(crate) fn usual_page_keys(&self) -> Option<u32> {
        let keys = 1 << (self.page_keys()? | LARGEST_USUAL_PAGE).trailing_zeros();
        Some(if keys < 8 { 1 } else { keys })
    }

    pub(crate) fn is_latent(&self) -> bool {
        self.options.q_latent
    }

    /// The same tensors as a contiguous cache, if a rectangular call can be one.
    pub(crate) fn as_cache(&self) -> Option<Self> {
        let mut call = Call { options: Options { cache: true, ..self.options }, ..self.call() };
        call.strides
            .extend(self.strided().map(|(operand, it)| (operand, it.strides.map(|stride| stride as usize))));
        call.build().ok().filter(|_| !self.is_ragged()).map(|it| Self { clamps_lengths: true, ..it })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind::{Invalid, Unsupported};

    fn plain() -> ProblemBuilder {
        Problem::builder(DType::Bf16, [3, 8, 2, 64]).heads_kv(2).len_k(100)
    }

    fn paged() -> ProblemBuilder {
        plain().paged(9, 16).key_lengths()
    }

    #[test]
    fn refusals_name_the_cause() {
        let fp8 = |k_scale, v_scale| paged().allow_lowp_kv(DType::F8E4M3, k_scale, v_scale);
        for (builder, kind, words) in [
            (plain().latent(), Invalid, "only a call on a cache has q_latent"),
            (plain().scheduled(), Invalid, "only a call on a cache has schedule"),
            (plain().paged(9, 0), Invalid, "0 keys"),
            (plain().paged(usize::MAX, 1), Unsupported, "pages is"),
            (paged().backward(), Unsupported, "no gradients"),
            (paged().mask(DType::Bool), Unsupported, "mask tensor"),
            (paged().head_dim_v(513), Unsupported, "head_dim_v is 513"),
            (paged().batch_axes(Operand::Q, &[[3, 0]]), Unsupported, "Q has batch axes"),
            (paged().latent().heads_k_and_v(1, 2), Invalid, "K has 1 heads and V has 2"),
            (fp8(1.0, 2.0).latent(), Invalid, "different scales"),
            (plain().cache().append(1), Invalid, "give key lengths"),
            (paged().append(1).strides(Operand::K, [0, 64, 128, 1]), Invalid, "K of shape"),
            (paged().rotary(DType::Bf16, 9, 64), Invalid, "there are none"),
            (paged().append(1).rotary(DType::Bf16, 9, 66), Invalid, "66 dims of 64"),
            (paged().append(1).rotary(DType::F16, 9, 64), Invalid, "tables are fp16"),
            (paged().rotary_interleaved(), Invalid, "no tables"),
        ] {
            let error = builder.build().unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
        }
    }

    #[test]
    fn a_cache_has_pages_and_a_table_that_reaches_all_keys() {
        let problem = paged().build().unwrap();
        assert_eq!((problem.k.sizes, problem.k.strides), ([9, 2, 16, 64], [2048, 64, 128, 1]));
        assert_eq!((problem.tensor(Operand::PageTable).sizes, problem.len_k()), ([3, 1, 1, 7], 100));
        let packed =
            Problem::builder(DType::Bf16, [1, 8, 50, 64]).packed(5).len_k(100).cache().build().unwrap();
        assert_eq!((packed.k.sizes, packed.layout(Operand::KeyOffsets)), ([5, 8, 100, 64], None));
    }

    #[test]
    fn every_part_reads_back() {
        let builder = paged().latent().head_dim_v(192).key_starts().allow_lowp_kv(DType::F8E4M3, 0.5, 0.5);
        let builder =
            builder.append_packed(7).rotary(DType::F32, 128, 32).rotary_interleaved().rotary_positions();
        let problem = builder.max_lengths(2, 70).build().unwrap();
        assert_eq!(problem.to_string().parse::<Problem>().unwrap(), problem);
        assert_eq!((problem.scale, problem.max_lengths()), (0.5 / 16.0, [2, 70]));
    }
}
