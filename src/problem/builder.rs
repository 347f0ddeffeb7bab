//! Building and validating a [`Problem`].

use super::{Backward, Causal, DType, Layout, Operand, Problem, Rules, Weights};
use crate::error::{Result, ensure, error};

/// Kernels index rows, keys and tiles with 32-bit integers, and add a few of them.
const MAX_COUNT: usize = 1 << 29;
const MAX_HEAD_DIM: usize = 1024;
/// The copy engine's limit for a stride, and more than any GPU's memory.
const MAX_SPAN_BYTES: u64 = 1 << 40;

pub fn usual_scale(head_dim: usize) -> f32 {
    (head_dim.max(1) as f64).sqrt().recip() as f32
}

/// Describes a [`Problem`]. Nothing is checked until [`build`](Self::build).
///
/// What concerns only the other direction, or a tensor that the problem lacks, is ignored. So one builder
/// can describe a forward call and, with [`backward`](Self::backward), its gradients.
#[derive(Clone, Debug)]
#[must_use]
pub struct ProblemBuilder {
    dtype: DType,
    q_shape: [usize; 4],
    heads_k: usize,
    heads_v: usize,
    len_k: usize,
    head_dim_v: usize,
    lowp_kv: Option<(DType, f32, f32)>,
    mask: Option<DType>,
    mask_prepared: bool,
    rules: Rules,
    scale: Option<f32>,
    softcap: Option<f32>,
    dropout: f32,
    weights: Option<Weights>,
    backward: bool,
    deterministic: bool,
    mask_grad: Option<[usize; 4]>,
    strides: [Option<[usize; 4]>; Operand::COUNT],
    alignments: [usize; Operand::COUNT],
}

impl ProblemBuilder {
    pub(super) fn new(dtype: DType, q_shape: [usize; 4]) -> Self {
        let [_, heads, len_q, head_dim] = q_shape;
        Self {
            dtype,
            q_shape,
            heads_k: heads,
            heads_v: heads,
            len_k: len_q,
            head_dim_v: head_dim,
            lowp_kv: None,
            mask: None,
            mask_prepared: false,
            rules: Rules::default(),
            scale: None,
            softcap: None,
            dropout: 0.0,
            weights: None,
            backward: false,
            deterministic: false,
            mask_grad: None,
            strides: [None; Operand::COUNT],
            alignments: [16; Operand::COUNT],
        }
    }

    /// The number of heads of K and of V. Consecutive query heads share one.
    pub fn heads_kv(self, heads: usize) -> Self {
        self.heads_k_and_v(heads, heads)
    }

    /// Like [`heads_kv`](Self::heads_kv), where K and V differ.
    pub fn heads_k_and_v(self, heads_k: usize, heads_v: usize) -> Self {
        Self { heads_k, heads_v, ..self }
    }

    /// The number of keys and values.
    pub fn len_k(self, len_k: usize) -> Self {
        Self { len_k, ..self }
    }

    /// The head dim of V and of the output.
    pub fn head_dim_v(self, head_dim_v: usize) -> Self {
        Self { head_dim_v, ..self }
    }

    /// K and V are stored in an 8-bit float `dtype`, and stand for their elements times these scales.
    pub fn allow_lowp_kv(self, dtype: DType, k_scale: f32, v_scale: f32) -> Self {
        Self { lowp_kv: Some((dtype, k_scale, v_scale)), ..self }
    }

    /// Hides the keys after each query's diagonal.
    pub fn causal(mut self, corner: Causal) -> Self {
        self.rules.causal = Some(corner);
        self
    }

    /// Each query sees the key on its diagonal, `before` earlier keys and `after` later ones. The
    /// diagonal starts at the top left. With [`causal`](Self::causal) it starts at that corner, and no later
    /// key is seen.
    pub fn window(mut self, before: usize, after: usize) -> Self {
        let bounded = |keys: usize| keys.min(MAX_COUNT) as u32;
        self.rules.window = Some((bounded(before), bounded(after)));
        self
    }

    /// Each batch entry has its own number of keys, read at run time from an `i32` array on the
    /// device and clamped to `0..=len_k`.
    pub fn key_lengths(mut self) -> Self {
        self.rules.key_lengths = true;
        self
    }

    /// The call has a mask tensor: [`DType::Bool`], where true attends, or floats to add to the
    /// scores, as `f32` or in Q's dtype. Broadcast it with zeros in its [`strides`](Self::strides).
    pub fn mask(self, dtype: DType) -> Self {
        Self { mask: Some(dtype), mask_prepared: false, ..self }
    }

    /// Like [`mask`](Self::mask), for a mask that a [`MaskScan`](crate::MaskScan) reads once for many
    /// calls. The config and the result's bits are the same.
    pub fn prepared_mask(self, dtype: DType) -> Self {
        Self { mask_prepared: true, ..self.mask(dtype) }
    }

    /// Multiplies `Q Kᵀ`. The default is `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Replaces each scaled score `s` by `cap · tanh(s / cap)`, before any mask.
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// Drops this share of the weights, and divides the rest by `1 - rate`. Which ones depends only
    /// on a seed and an offset in device memory, and on the batch entry, head, query and key.
    pub fn dropout(self, rate: f32) -> Self {
        Self { dropout: rate, ..self }
    }

    /// The call also returns the attention weights, in Q's dtype. A [`backward`](Self::backward) call
    /// takes their gradient instead.
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Computes the gradients of Q, K and V, from the forward call's output and row statistics and
    /// the output's gradient.
    pub fn backward(self) -> Self {
        Self { backward: true, ..self }
    }

    /// A backward call gives the same bits every time, as a forward call always does.
    pub fn deterministic(self) -> Self {
        Self { deterministic: true, ..self }
    }

    /// A backward call also computes the gradient of its float mask, in the mask's dtype. It is summed
    /// over the axes on which `shape` is 1.
    pub fn mask_grad(self, shape: [usize; 4]) -> Self {
        Self { mask_grad: Some(shape), ..self }
    }

    /// A tensor's strides in elements, in the order of its shape.
    pub fn strides(mut self, operand: Operand, strides: [usize; 4]) -> Self {
        self.strides[operand as usize] = Some(strides);
        self
    }

    /// What a tensor's address will be a multiple of, in bytes. Only powers of two count, so the
    /// address itself will do. The default, 16, is what the fastest kernels need.
    pub fn alignment(mut self, operand: Operand, bytes: usize) -> Self {
        self.alignments[operand as usize] = bytes;
        self
    }

    /// Checks the description. One that contradicts itself is [`Invalid`](crate::ErrorKind::Invalid), and
    /// one past a limit [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn build(&self) -> Result<Problem> {
        self.check_sizes()?;
        self.check_dtypes()?;
        let [batch, heads, len_q, head_dim] = self.q_shape;
        let (kv_dtype, k_scale, v_scale) = self.lowp_kv.unwrap_or((self.dtype, 1.0, 1.0));
        let scale = self.scale.unwrap_or(usual_scale(head_dim));
        for (name, value) in [("scale", scale), ("k_scale", k_scale * scale), ("v_scale", v_scale)] {
            ensure!(value.is_finite(), Invalid, "{name} is {value}; give a finite number");
        }
        if let Some(cap) = self.softcap {
            ensure!(cap.is_normal() && cap > 0.0, Invalid, "softcap is {cap}; give a finite number above 0");
        }

        let rate = self.dropout;
        ensure!((0.0..=1.0).contains(&rate), Invalid, "the dropout rate is {rate}; give one from 0 to 1");

        let scores = [batch, heads, len_q, self.len_k];
        let out_shape = [batch, heads, len_q, self.head_dim_v];
        let k_shape = [batch, self.heads_k, self.len_k, head_dim];
        let v_shape = [batch, self.heads_v, self.len_k, self.head_dim_v];
        let weights_shape = self.weights.map(|weights| match weights {
            Weights::PerHead => scores,
            Weights::Averaged => [batch, 1, len_q, self.len_k],
        });
        let (read, written) = (
            |operand, shape| self.layout(operand, self.dtype, shape),
            |operand, shape| self.written(operand, self.dtype, shape),
        );
        let backward = || -> Result<Backward> {
            ensure!(
                self.lowp_kv.is_none(),
                Unsupported,
                "K and V are {kv_dtype}, which has no gradients; convert them to {}",
                self.dtype
            );
            Ok(Backward {
                out_grad: read(Operand::OutGrad, out_shape)?,
                weights_grad: weights_shape.map(|shape| read(Operand::WeightsGrad, shape)).transpose()?,
                q_grad: written(Operand::QGrad, self.q_shape)?,
                k_grad: written(Operand::KGrad, k_shape)?,
                v_grad: written(Operand::VGrad, v_shape)?,
                mask_grad: self.mask_grad.map(|shape| self.mask_grad_layout(shape, scores)).transpose()?,
                deterministic: self.deterministic,
            })
        };
        let weights_shape = weights_shape.filter(|_| !self.backward);
        Ok(Problem {
            q: read(Operand::Q, self.q_shape)?,
            k: self.layout(Operand::K, kv_dtype, k_shape)?,
            v: self.layout(Operand::V, kv_dtype, v_shape)?,
            out: if self.backward {
                read(Operand::Out, out_shape)
            } else {
                written(Operand::Out, out_shape)
            }?,
            mask: self.mask.map(|dtype| self.layout(Operand::Mask, dtype, scores)).transpose()?,
            mask_prepared: self.mask_prepared,
            rules: self.rules,
            scale: scale * k_scale,
            v_scale,
            softcap: self.softcap,
            dropout: rate,
            weights: weights_shape.map(|shape| written(Operand::Weights, shape)).transpose()?,
            backward: self.backward.then(backward).transpose()?,
        })
    }

    fn mask_grad_layout(&self, shape: [usize; 4], scores: [usize; 4]) -> Result<Layout> {
        let dtype = self.mask.filter(|&dtype| dtype != DType::Bool);
        let dtype = dtype.ok_or_else(|| error!(Invalid, "only a float mask has a gradient; declare one"))?;
        ensure!(
            shape.iter().zip(scores).all(|(&size, full)| size == 1 || size == full),
            Invalid,
            "the mask's gradient has shape {shape:?} and the scores {scores:?}; make each size equal, or 1"
        );
        self.written(Operand::MaskGrad, dtype, shape)
    }

    fn written(&self, operand: Operand, dtype: DType, shape: [usize; 4]) -> Result<Layout> {
        let layout = self.layout(operand, dtype, shape)?;
        ensure!(
            !layout.may_overlap_itself(),
            Invalid,
            "{operand:?} of shape {shape:?} overlaps itself with strides {:?}; give each element its own address",
            layout.strides
        );
        Ok(layout)
    }

    fn check_sizes(&self) -> Result<()> {
        let [batch, heads, len_q, head_dim] = self.q_shape;
        for (name, count) in [("batch", batch), ("heads", heads), ("len_q", len_q), ("len_k", self.len_k)] {
            ensure!(
                count <= MAX_COUNT,
                Unsupported,
                "{name} is {count}; split the call to keep it within 2^29"
            );
        }
        for (name, dim) in [("head_dim", head_dim), ("head_dim_v", self.head_dim_v)] {
            ensure!(dim <= MAX_HEAD_DIM, Unsupported, "{name} is {dim}; the most is {MAX_HEAD_DIM}");
        }
        ensure!(
            (batch * heads).saturating_mul(len_q.div_ceil(16).max(1)) <= MAX_COUNT,
            Unsupported,
            "batch {batch} × heads {heads} × len_q {len_q} is more than 2^29 tiles of 16 rows; split the batch"
        );
        for (name, shared) in [("K", self.heads_k), ("V", self.heads_v)] {
            ensure!(
                heads.is_multiple_of(shared) && shared <= MAX_COUNT,
                Invalid,
                "Q has {heads} heads and {name} has {shared}; {name}'s count must divide Q's"
            );
        }
        Ok(())
    }

    fn check_dtypes(&self) -> Result<()> {
        let dtype = self.dtype;
        ensure!(dtype.is_half() || dtype == DType::F32, Invalid, "Q is {dtype}; use fp16, bf16 or fp32");
        if let Some((kv_dtype, ..)) = self.lowp_kv {
            ensure!(
                kv_dtype.is_fp8() && dtype.is_half(),
                Invalid,
                "K and V are {kv_dtype} under a Q of {dtype}; allow_lowp_kv takes e4m3 or e5m2 under fp16 or bf16"
            );
        }
        if let Some(mask) = self.mask {
            ensure!(
                [DType::Bool, DType::F32, dtype].contains(&mask),
                Invalid,
                "the mask is {mask} and Q is {dtype}; make the mask bool, fp32 or {dtype}"
            );
        }
        Ok(())
    }

    fn layout(&self, operand: Operand, dtype: DType, shape: [usize; 4]) -> Result<Layout> {
        let sizes = shape.map(|size| size as u32);
        let strides = match self.strides[operand as usize] {
            Some(strides) => strides.map(|stride| stride as u64),
            None => Layout::contiguous_strides(sizes),
        };
        let alignment = 1 << (self.alignments[operand as usize] | 16).trailing_zeros();
        ensure!(
            alignment >= dtype.bytes(),
            Invalid,
            "{operand:?} is aligned to {alignment} bytes; {dtype} elements need {}",
            dtype.bytes()
        );
        let layout = Layout::new(dtype, sizes, strides, alignment);
        ensure!(
            layout.span_bytes() < MAX_SPAN_BYTES,
            Unsupported,
            "{operand:?} of shape {shape:?} and strides {strides:?} spans 1 TiB or more; check the strides"
        );
        Ok(layout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind::{self, Invalid, Unsupported};

    fn plain() -> ProblemBuilder {
        Problem::builder(DType::Bf16, [2, 8, 100, 64])
    }

    #[test]
    fn refusals_name_the_value() {
        let cases: [(ProblemBuilder, ErrorKind, &str); 18] = [
            (Problem::builder(DType::Bf16, [65536, 65536, 0, 64]).backward(), Unsupported, "split the batch"),
            (plain().heads_kv(3), Invalid, "Q has 8 heads and K has 3"),
            (plain().heads_k_and_v(2, 0), Invalid, "V has 0"),
            (plain().head_dim_v(1025), Unsupported, "head_dim_v is 1025"),
            (plain().len_k(usize::MAX), Unsupported, "len_k is"),
            (plain().scale(f32::NAN), Invalid, "scale is NaN"),
            (plain().softcap(0.0), Invalid, "softcap is 0"),
            (plain().mask(DType::F16), Invalid, "the mask is fp16"),
            (plain().allow_lowp_kv(DType::F16, 1.0, 1.0), Invalid, "K and V are fp16"),
            (plain().strides(Operand::Out, [0, 6400, 64, 1]), Invalid, "overlaps itself"),
            (plain().strides(Operand::K, [usize::MAX, 0, 64, 1]), Unsupported, "K of shape"),
            (plain().dropout(1.5), Invalid, "rate is 1.5"),
            (plain().dropout(f32::NAN), Invalid, "rate is NaN"),
            (plain().backward().strides(Operand::KGrad, [0, 6400, 64, 1]), Invalid, "KGrad of shape"),
            (plain().backward().allow_lowp_kv(DType::F8E4M3, 1.0, 1.0), Unsupported, "has no gradients"),
            (plain().backward().mask(DType::Bool).mask_grad([1; 4]), Invalid, "only a float mask"),
            (plain().backward().mask(DType::F32).mask_grad([1, 4, 1, 1]), Invalid, "shape [1, 4, 1, 1]"),
            (plain().alignment(Operand::V, 1), Invalid, "V is aligned to 1 bytes"),
        ];
        for (builder, kind, words) in cases {
            let error = builder.build().unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
        }
    }

    #[test]
    fn the_default_scale_uses_the_head_dim_of_q() {
        assert_eq!(plain().head_dim_v(256).build().unwrap().scale, 0.125);
    }

    #[test]
    fn an_address_gives_its_alignment() {
        assert_eq!(plain().alignment(Operand::Q, 0x7f00_0004).build().unwrap().q.alignment, 4);
        assert_eq!(plain().alignment(Operand::Q, 0).build().unwrap().q.alignment, 16);
    }
}
