//! What to compute: shapes, strides, dtypes and masks, validated once.

mod builder;
mod dropout;
mod dtype;
mod layout;
mod rule;

pub use builder::{ProblemBuilder, usual_scale};
pub use dropout::Dropout;
pub use dtype::DType;
pub use layout::Layout;
pub use rule::{Causal, Rules};

/// One of the tensors of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operand {
    /// Queries: (batch, heads, len_q, head_dim).
    Q,
    /// Keys: (batch, K's heads, len_k, head_dim).
    K,
    /// Values: (batch, V's heads, len_k, head_dim_v).
    V,
    /// The result: (batch, heads, len_q, head_dim_v).
    Out,
    /// A mask tensor: (batch, heads, len_q, len_k), with stride 0 where it is broadcast.
    Mask,
    /// The attention weights: (batch, heads, len_q, len_k), with one head if they are averaged.
    Weights,
    /// The gradient of the output, of its shape. An input of backward.
    OutGrad,
    /// The gradient of the weights, of their shape. An input of backward.
    WeightsGrad,
    /// The gradient of Q, of its shape.
    QGrad,
    /// The gradient of K, of its shape.
    KGrad,
    /// The gradient of V, of its shape.
    VGrad,
    /// The gradient of a float mask, of the shape given to [`ProblemBuilder::mask_grad`].
    MaskGrad,
}

impl Operand {
    pub(crate) const COUNT: usize = Self::MaskGrad as usize + 1;
}

/// Which attention weights a call returns. They are those that multiply V, so dropout shows in them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Weights {
    /// A matrix for each head.
    PerHead,
    /// Their mean over the heads, computed without storing each head's.
    Averaged,
}

/// What makes a problem a backward one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backward {
    pub out_grad: Layout,
    pub weights_grad: Option<Layout>,
    pub q_grad: Layout,
    pub k_grad: Layout,
    pub v_grad: Layout,
    /// Summed over its axes of size 1.
    pub mask_grad: Option<Layout>,
    pub deterministic: bool,
}

/// A validated description of `softmax(scale · Q Kᵀ + mask) V`, or of its gradients. It holds no data.
///
/// ```
/// use sdpa_tune::{Causal, DType, Problem};
///
/// let problem = Problem::builder(DType::Bf16, [2, 32, 1024, 128]).heads_kv(8).causal(Causal::TopLeft).build()?;
/// # Ok::<(), sdpa_tune::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Problem {
    pub(crate) q: Layout,
    pub(crate) k: Layout,
    pub(crate) v: Layout,
    pub(crate) out: Layout,
    pub(crate) mask: Option<Layout>,
    /// The caller supplies the mask's summary, so no call scans it.
    pub(crate) mask_prepared: bool,
    pub(crate) rules: Rules,
    /// Includes the scale of fp8 keys.
    pub(crate) scale: f32,
    /// The scale of fp8 values.
    pub(crate) v_scale: f32,
    pub(crate) softcap: Option<f32>,
    /// The share of weights that are dropped, or 0.
    pub(crate) dropout: f32,
    /// Only in a forward problem. With fewer heads than Q, they are averaged.
    pub(crate) weights: Option<Layout>,
    pub(crate) backward: Option<Backward>,
}

impl Problem {
    /// Starts from Q's dtype and shape, `[batch, heads, len_q, head_dim]`. Until told otherwise, K
    /// and V are like Q, every tensor is contiguous and 16-byte aligned, and nothing is masked.
    pub fn builder(dtype: DType, q_shape: [usize; 4]) -> ProblemBuilder {
        ProblemBuilder::new(dtype, q_shape)
    }

    pub(crate) fn layout(&self, operand: Operand) -> Option<&Layout> {
        let backward = self.backward.as_ref();
        match operand {
            Operand::Q => Some(&self.q),
            Operand::K => Some(&self.k),
            Operand::V => Some(&self.v),
            Operand::Out => Some(&self.out),
            Operand::Mask => self.mask.as_ref(),
            Operand::Weights => self.weights.as_ref(),
            Operand::OutGrad => backward.map(|it| &it.out_grad),
            Operand::WeightsGrad => backward.and_then(|it| it.weights_grad.as_ref()),
            Operand::QGrad => backward.map(|it| &it.q_grad),
            Operand::KGrad => backward.map(|it| &it.k_grad),
            Operand::VGrad => backward.map(|it| &it.v_grad),
            Operand::MaskGrad => backward.and_then(|it| it.mask_grad.as_ref()),
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.q.dtype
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

    pub(crate) fn len_k(&self) -> u32 {
        self.k.sizes[2]
    }

    pub(crate) fn head_dim(&self) -> u32 {
        self.q.sizes[3]
    }

    pub(crate) fn head_dim_v(&self) -> u32 {
        self.v.sizes[3]
    }

    /// Query rows over all batch entries and heads.
    pub(crate) fn rows(&self) -> u64 {
        u64::from(self.batch()) * u64::from(self.heads()) * u64::from(self.len_q())
    }

    /// The size of the row statistics: a maximum and a sum for each row, as `f32`.
    pub(crate) fn stats_bytes(&self) -> u64 {
        8 * self.rows()
    }
}
