//! What to compute: shapes, strides, dtypes and masks, validated once.

mod builder;
mod dtype;
mod layout;
mod rule;

pub use builder::ProblemBuilder;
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
}

/// A validated description of `softmax(scale · Q Kᵀ + mask) V`. It holds no data.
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
}

impl Problem {
    /// Starts from Q's dtype and shape, `[batch, heads, len_q, head_dim]`. Until told otherwise, K
    /// and V are like Q, every tensor is contiguous and 16-byte aligned, and nothing is masked.
    pub fn builder(dtype: DType, q_shape: [usize; 4]) -> ProblemBuilder {
        ProblemBuilder::new(dtype, q_shape)
    }

    pub(crate) fn layout(&self, operand: Operand) -> Option<&Layout> {
        match operand {
            Operand::Q => Some(&self.q),
            Operand::K => Some(&self.k),
            Operand::V => Some(&self.v),
            Operand::Out => Some(&self.out),
            Operand::Mask => self.mask.as_ref(),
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
