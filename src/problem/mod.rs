//! What to compute: shapes, strides, dtypes and masks, validated once.

mod batch;
mod cache;
mod call;
mod dropout;
mod dtype;
mod fp8;
mod functions;
mod layout;
mod merging;
mod operand;
mod packed;
mod rule;
mod spec;
mod spelling;
mod validate;

use std::hash::{Hash, Hasher};

pub use batch::BatchAxes;
pub use call::{Call, Options, ProblemBuilder, Weights};
pub use dropout::Dropout;
pub use dtype::DType;
pub use layout::Layout;
pub use merging::{MergeBuilder, MergeTensor, Merging};
pub use operand::Operand;
pub(crate) use operand::tensors;
pub use rule::{Causal, OPEN, Rules};
pub use spec::{Axis, Use};

use crate::{
    error::{Result, error, suggestion},
    function::Functions,
};

/// A validated description of `softmax(scale · Q Kᵀ + mask) V`, or of its gradients. It holds no data.
///
/// ```
/// use sdpa_tune::{Causal, DType, Problem};
///
/// let problem = Problem::builder(DType::Bf16, [2, 32, 1024, 128]).heads_kv(8).causal(Causal::TopLeft).build()?;
/// # Ok::<(), sdpa_tune::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Problem {
    /// Spelled one way for all calls that mean the same.
    pub(crate) options: Options,
    layouts: [Option<Layout>; Operand::COUNT],
    // The rest follows from those two, and is read often.
    pub(crate) q: Layout,
    pub(crate) k: Layout,
    pub(crate) v: Layout,
    pub(crate) out: Layout,
    /// The tensor, or what [stands for](Self::has_mask_of_functions) one.
    pub(crate) mask: Option<Layout>,
    pub(crate) functions: Option<&'static Functions>,
    pub(crate) rules: Rules,
    /// Includes the scale of fp8 keys.
    pub(crate) scale: f32,
    /// Whether it is a rectangular call [as one on a cache](Self::as_cache), in which no key length is malformed.
    pub(crate) clamps_lengths: bool,
}

impl PartialEq for Problem {
    fn eq(&self, other: &Self) -> bool {
        self.options == other.options && self.layouts == other.layouts
    }
}

impl Eq for Problem {}

impl Hash for Problem {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.options.hash(state);
        self.strided().for_each(|(_, layout)| (layout.strides, layout.alignment).hash(state));
    }
}

impl std::fmt::Debug for Problem {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Problem {self}")
    }
}

impl Problem {
    /// Starts from Q's dtype and shape, `[batch, heads, len_q, head_dim]`. Until told otherwise, K
    /// and V are like Q, every tensor is contiguous and 16-byte aligned, and nothing is masked.
    pub fn builder(dtype: DType, q_shape: [usize; 4]) -> ProblemBuilder {
        ProblemBuilder(Options::new(dtype, q_shape).into())
    }

    /// The shortest call that builds it.
    pub(crate) fn call(&self) -> Call {
        let mut call = Call::from(self.options);
        for (operand, layout) in self.strided() {
            let usual = Layout::new(layout.dtype, layout.sizes, operand.usual_strides(&self.options), 16);
            if layout.strides != usual.strides {
                call.strides.insert(operand, layout.strides.map(|stride| stride as usize));
            }
            if layout.alignment != usual.alignment {
                call.alignment.insert(operand, layout.alignment as usize);
            }
            call.set_batch_axes(operand, layout.nested);
        }
        call
    }

    /// The same call, but for a change.
    pub(crate) fn changed(&self, change: impl FnOnce(&mut Options)) -> Result<Self> {
        ProblemBuilder(self.call()).with(change).build()
    }

    /// The call that has to come before a backward one. A forward problem is its own.
    pub(crate) fn forward(&self) -> Result<Self> {
        self.changed(|it| it.backward = false)
    }

    /// If its mask may be one of padding, the call that a model makes of a batch with none. transformers then drops
    /// the mask, and states causality instead.
    pub(crate) fn unpadded(&self) -> Option<Self> {
        let mask =
            self.mask.filter(|it| it.dtype == DType::Bool && it.strides[0] != 0 && it.strides[1] == 0)?;
        let mut call = self.call();
        call.strides.remove(&Operand::Mask);
        call.alignment.remove(&Operand::Mask);
        call.batch_axes.remove(&Operand::Mask);
        let causal = self.options.causal.or((mask.strides[2] != 0).then_some(Causal::TopLeft));
        call.options = Options { mask: None, mask_prepared: false, causal, ..call.options };
        call.build().ok()
    }

    /// Where the caller supplies the mask's summary or the cache's schedule, so that no call makes them.
    pub(crate) fn prepared(mut self) -> Self {
        (self.options.mask_prepared, self.options.schedule) =
            (self.options.mask.is_some(), self.is_on_cache());
        self
    }

    /// `None` for a tensor that the call lacks, or that is opaque.
    pub(crate) fn layout(&self, operand: Operand) -> Option<&Layout> {
        self.layouts[operand as usize].as_ref()
    }

    /// Of a tensor that every call of this direction has.
    pub(crate) fn tensor(&self, operand: Operand) -> Layout {
        *self.layout(operand).unwrap_or_else(|| panic!("{self:?} has no {operand:?}"))
    }

    pub(crate) fn layouts(&self) -> impl Iterator<Item = (Operand, &Layout)> {
        Operand::ALL
            .iter()
            .zip(&self.layouts)
            .filter_map(|(&operand, layout)| Some((operand, layout.as_ref()?)))
    }

    fn strided(&self) -> impl Iterator<Item = (Operand, &Layout)> {
        self.layouts().filter(|(operand, _)| operand.spec().is_strided)
    }

    /// Leads from a batch entry to its entry in the mask's gradient.
    pub(crate) fn mask_grad_entries(&self) -> BatchAxes {
        match (self.mask, self.layout(Operand::MaskGrad).map_or(1, |it| it.sizes[0])) {
            (Some(mask), entries @ 2..) if entries < self.batch() => mask.batch_axes().packed(1),
            (_, entries) => BatchAxes::flat(self.batch(), (entries > 1).into()),
        }
    }

    /// Whether it is a forward call that must sum its keys in the invariant way.
    pub(crate) fn is_invariant(&self) -> bool {
        self.options.invariant && !self.options.backward
    }

    pub(crate) fn is_backward(&self) -> bool {
        self.options.backward
    }

    /// Whether some rows may see more keys than others.
    pub(crate) fn is_uneven(&self) -> bool {
        self.rules.differ_by_query() || self.rules.key_lengths || self.mask.is_some() || self.is_ragged()
    }

    /// Whether a size of 0 leaves no product to compute.
    pub(crate) fn is_empty(&self) -> bool {
        self.q.is_empty() || self.v.is_empty()
    }

    pub(crate) fn softcap(&self) -> Option<f32> {
        self.options.softcap.map(f32::from)
    }

    /// Whether the softmax can fold the scale into its exponentials. It must keep the order of scores, and leave
    /// minus infinity what it is.
    pub(crate) fn has_usual_scale(&self) -> bool {
        (1e-20..1e20).contains(&self.scale)
    }

    /// The share of weights that are dropped, or 0.
    pub(crate) fn dropout(&self) -> f32 {
        *self.options.dropout
    }

    /// The scale of fp8 keys in a cache. Elsewhere only `scale` has it.
    pub(crate) fn k_scale(&self) -> f32 {
        self.options.k_scale.map_or(1.0, f32::from)
    }

    /// The scale of fp8 values.
    pub(crate) fn v_scale(&self) -> f32 {
        self.options.v_scale.map_or(1.0, f32::from)
    }

    /// That of the output, and of Q unless it is 8-bit.
    pub(crate) fn dtype(&self) -> DType {
        self.options.dtype
    }

    pub(crate) fn batch(&self) -> u32 {
        self.q.sizes[0]
    }

    pub(crate) fn heads(&self) -> u32 {
        self.q.sizes[1]
    }

    pub(crate) fn len_q(&self) -> u32 {
        self.q.sizes[2]
    }

    /// Of K or of V, whichever has more.
    pub(crate) fn heads_kv(&self) -> u32 {
        self.k.sizes[1].max(self.v.sizes[1])
    }

    /// On a cache, the most that a sequence has room for.
    pub(crate) fn len_k(&self) -> u32 {
        Axis::Keys.size(&self.options) as u32
    }

    pub(crate) fn head_dim(&self) -> u32 {
        self.q.sizes[3]
    }

    pub(crate) fn head_dim_v(&self) -> u32 {
        self.v.sizes[3]
    }

    pub(crate) fn widest_head_dim(&self) -> u32 {
        self.head_dim().max(self.head_dim_v())
    }

    /// Query rows over all batch entries and heads.
    pub(crate) fn rows(&self) -> u64 {
        u64::from(self.batch()) * u64::from(self.heads()) * u64::from(self.len_q())
    }
}

/// The tensor of this name.
fn named<T: Copy, const N: usize>(name: &str, all: [T; N], name_of: fn(T) -> &'static str) -> Result<T> {
    let unknown = || error!(Invalid, "unknown tensor `{name}`; {}", suggestion(name, &all.map(name_of)));
    all.into_iter().find(|&it| name_of(it) == name).ok_or_else(unknown)
}
