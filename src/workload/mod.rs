//! A problem as files and command lines spell it: sizes and kinds, with no strides or scales.

mod causality;
mod grid;
mod mask;
pub mod suite;

use std::fmt;

pub use causality::Causality;
pub use grid::Grid;
pub use mask::{Fill, Mask, MaskTensor, Pattern};
use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    files::as_text,
    problem::{Causal, DType, Operand, Problem, ProblemBuilder, Rules},
};

/// The cap of a workload with `softcap`. Its value has no bearing on speed.
const SOFTCAP: f32 = 30.0;
/// The rate of a workload with `dropout`. Nor has this.
const DROPOUT: f32 = 0.1;
/// Backward makes five products where forward makes two.
const BACKWARD_FLOPS: f64 = 2.5;

/// What is tuned, and the key of the database. Fields are in the order that records sort by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Spelled", into = "Spelled")]
pub struct Workload {
    /// The gradients of Q, K and V, in place of the output.
    pub backward: bool,
    /// Only with `backward`, as forward always is.
    pub deterministic: bool,
    pub dropout: bool,
    pub dtype: DType,
    pub kv_dtype: DType,
    pub head_dim: u32,
    pub head_dim_v: u32,
    pub mask: Mask,
    pub causal: Option<Causal>,
    pub softcap: bool,
    pub len_q: u32,
    pub len_k: u32,
    pub batch: u32,
    pub heads: u32,
    pub heads_kv: u32,
}

impl Workload {
    /// Unmasked self-attention on `[batch, heads, length, head_dim]`.
    pub fn new(dtype: DType, [batch, heads, length, head_dim]: [u32; 4]) -> Self {
        Self {
            backward: false,
            deterministic: false,
            dropout: false,
            dtype,
            kv_dtype: dtype,
            head_dim,
            head_dim_v: head_dim,
            mask: Mask::default(),
            causal: None,
            softcap: false,
            len_q: length,
            len_k: length,
            batch,
            heads,
            heads_kv: heads,
        }
    }

    /// Q, K, V, the output and their gradients are views of `[batch, length, heads, dim]` memory, as a
    /// projection leaves them. A mask tensor is contiguous in its [`mask_shape`](Self::mask_shape).
    pub fn problem(&self) -> Result<Problem> {
        self.builder().build()
    }

    /// The [`problem`](Self::problem), still open to change.
    pub fn builder(&self) -> ProblemBuilder {
        let q_shape = [self.batch, self.heads, self.len_q, self.head_dim].map(|size| size as usize);
        let mut builder = Problem::builder(self.dtype, q_shape)
            .heads_kv(self.heads_kv as usize)
            .len_k(self.len_k as usize)
            .head_dim_v(self.head_dim_v as usize);
        for (operand, gradient, sizes) in [
            (Operand::Q, Operand::QGrad, [self.len_q, self.heads, self.head_dim]),
            (Operand::K, Operand::KGrad, [self.len_k, self.heads_kv, self.head_dim]),
            (Operand::V, Operand::VGrad, [self.len_k, self.heads_kv, self.head_dim_v]),
            (Operand::Out, Operand::OutGrad, [self.len_q, self.heads, self.head_dim_v]),
        ] {
            let [length, heads, dim] = sizes.map(|size| size as usize);
            let strides = [length.saturating_mul(heads * dim), dim, heads * dim, 1];
            builder = builder.strides(operand, strides).strides(gradient, strides);
        }
        if self.backward {
            builder = builder.backward();
        }
        if self.deterministic {
            builder = builder.deterministic();
        }
        if self.dropout {
            builder = builder.dropout(DROPOUT);
        }
        if self.kv_dtype != self.dtype {
            builder = builder.allow_lowp_kv(self.kv_dtype, 1.0, 1.0);
        }
        if let Some(corner) = self.causal {
            builder = builder.causal(corner);
        }
        if self.softcap {
            builder = builder.softcap(SOFTCAP);
        }
        if let Some((before, after)) = self.mask.window {
            builder = builder.window(before as usize, after as usize);
        }
        if self.mask.key_lengths {
            builder = builder.key_lengths();
        }
        if let Some((tensor, shape)) = self.mask.tensor.zip(self.mask_shape()) {
            let [_, heads, rows, keys] = shape.map(|size| size as usize);
            let mut strides = [heads.saturating_mul(rows * keys), rows * keys, keys, 1];
            (0..3).filter(|&axis| shape[axis] == 1).for_each(|axis| strides[axis] = 0);
            builder = builder.mask(tensor.dtype(self.dtype)).strides(Operand::Mask, strides);
        }
        builder
    }

    /// The call that comes before a backward one. A forward workload is its own.
    pub fn forward(&self) -> Self {
        Self { backward: false, deterministic: false, ..*self }
    }

    /// The shape of the mask tensor before it is broadcast, if there is one.
    pub fn mask_shape(&self) -> Option<[u32; 4]> {
        let Self { batch, heads, len_q, len_k, .. } = *self;
        self.mask.tensor.map(|tensor| match tensor.pattern {
            Pattern::AllTrue => [batch, 1, len_q, len_k],
            Pattern::Padding => [batch, 1, 1, len_k],
            Pattern::Bias => [1, heads, len_q, len_k],
            Pattern::Window(_) | Pattern::Causal | Pattern::Documents(_) | Pattern::Random => {
                [1, 1, len_q, len_k]
            }
        })
    }

    /// The operations of both products on the scores that causality and a window rule leave. What
    /// hides keys by its contents (a tensor, key lengths) does not lower the count. Backward counts as
    /// 2.5 forwards.
    pub fn flops(&self) -> f64 {
        let rules = Rules { causal: self.causal, window: self.mask.window, ..Rules::default() };
        let scores: u64 =
            (0..self.len_q).map(|row| rules.visible(row, self.len_q, self.len_k).len() as u64).sum();
        let per_score = 2.0 * (f64::from(self.head_dim) + f64::from(self.head_dim_v));
        let forwards = if self.backward { BACKWARD_FLOPS } else { 1.0 };
        forwards * per_score * scores as f64 * f64::from(self.batch) * f64::from(self.heads)
    }
}

/// `bf16 b2 h32/8 s1x4096 d192/128 causal padding`: a second number shows only where it differs.
impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn pair<T: fmt::Display + PartialEq>(first: T, separator: char, second: T) -> String {
            if first == second { first.to_string() } else { format!("{first}{separator}{second}") }
        }
        let mut words = vec![
            pair(self.dtype, '/', self.kv_dtype),
            format!("b{}", self.batch),
            format!("h{}", pair(self.heads, '/', self.heads_kv)),
            format!("s{}", pair(self.len_q, 'x', self.len_k)),
            format!("d{}", pair(self.head_dim, '/', self.head_dim_v)),
        ];
        words.extend(Causality(self.causal).label().map(str::to_owned));
        words.extend(self.softcap.then(|| "softcap".to_owned()));
        words.extend((!self.mask.is_none()).then(|| self.mask.to_string()));
        words.extend(self.dropout.then(|| "dropout".to_owned()));
        words.extend(self.backward.then(|| "backward".to_owned()));
        words.extend(self.deterministic.then(|| "deterministic".to_owned()));
        formatter.pad(&words.join(" "))
    }
}

/// A workload in a file, where whatever equals its default is left out.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Spelled {
    batch: u32,
    heads: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    heads_kv: Option<u32>,
    len_q: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    len_k: Option<u32>,
    head_dim: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    head_dim_v: Option<u32>,
    dtype: Option<SpelledDType>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_dtype: Option<SpelledDType>,
    #[serde(default, skip_serializing_if = "Causality::is_none")]
    causal: Causality,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    softcap: bool,
    #[serde(default, skip_serializing_if = "Mask::is_none", with = "as_text")]
    mask: Mask,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    dropout: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    backward: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    deterministic: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct SpelledDType(#[serde(with = "as_text")] DType);

impl From<Spelled> for Workload {
    fn from(spelled: Spelled) -> Self {
        let Spelled { batch, heads, len_q, head_dim, causal, softcap, mask, dropout, backward, .. } = spelled;
        let dtype = spelled.dtype.map_or(DType::Bf16, |dtype| dtype.0);
        Self {
            kv_dtype: spelled.kv_dtype.map_or(dtype, |dtype| dtype.0),
            head_dim_v: spelled.head_dim_v.unwrap_or(head_dim),
            len_k: spelled.len_k.unwrap_or(len_q),
            heads_kv: spelled.heads_kv.unwrap_or(heads),
            mask,
            causal: causal.0,
            softcap,
            dropout,
            backward,
            deterministic: backward && spelled.deterministic,
            ..Self::new(dtype, [batch, heads, len_q, head_dim])
        }
    }
}

impl From<Workload> for Spelled {
    fn from(workload: Workload) -> Self {
        let Workload { batch, heads, len_q, head_dim, dtype, kv_dtype, causal, softcap, mask, .. } = workload;
        let unless = |value: u32, default: u32| (value != default).then_some(value);
        Self {
            batch,
            heads,
            heads_kv: unless(workload.heads_kv, heads),
            len_q,
            len_k: unless(workload.len_k, len_q),
            head_dim,
            head_dim_v: unless(workload.head_dim_v, head_dim),
            dtype: Some(SpelledDType(dtype)),
            kv_dtype: (kv_dtype != dtype).then_some(SpelledDType(kv_dtype)),
            causal: Causality(causal),
            softcap,
            mask,
            dropout: workload.dropout,
            backward: workload.backward,
            deterministic: workload.deterministic,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::parse_toml;

    fn masked(mask: &str) -> Workload {
        Workload { len_k: 7, mask: mask.parse().unwrap(), ..Workload::new(DType::Bf16, [2, 3, 5, 8]) }
    }

    #[test]
    fn tensors_are_sequence_major_and_masks_broadcast() {
        assert_eq!(masked("none").problem().unwrap().k.strides, [168, 8, 24, 1]);
        let mask = |text| masked(text).problem().unwrap().mask.map(|mask| (mask.dtype, mask.strides));
        assert_eq!(mask("all-true"), Some((DType::Bool, [35, 0, 7, 1])));
        assert_eq!(mask("padding:min"), Some((DType::Bf16, [7, 0, 0, 1])));
        assert_eq!(mask("bias"), Some((DType::Bf16, [0, 35, 7, 1])));
        assert_eq!(mask("window:2"), None);
    }

    #[test]
    fn absurd_sizes_are_an_error() {
        assert!(
            Workload { mask: masked("bias").mask, ..Workload::new(DType::F16, [u32::MAX; 4]) }
                .problem()
                .is_err()
        );
    }

    #[test]
    fn flops_count_what_the_rules_leave() {
        let per_score = 2.0 * 16.0 * 6.0;
        assert_eq!(masked("random").flops(), per_score * 35.0);
        assert_eq!(Workload { causal: Some(Causal::TopLeft), ..masked("none") }.flops(), per_score * 15.0);
        assert_eq!(masked("window:2").flops(), per_score * 9.0);
        assert_eq!(Workload { backward: true, ..masked("none") }.flops(), 2.5 * per_score * 35.0);
    }

    #[test]
    fn training_keys_reach_the_problem_the_name_and_the_file() {
        let workload = Workload { backward: true, deterministic: true, dropout: true, ..masked("none") };
        let (problem, text) = (workload.problem().unwrap(), toml::to_string(&workload).unwrap());
        let backward = problem.backward.unwrap();
        assert!(backward.deterministic && problem.dropout > 0.0);
        assert_eq!([backward.out_grad, backward.k_grad], [problem.out, problem.k]);
        assert_eq!(workload.to_string(), "bf16 b2 h3 s5x7 d8 dropout backward deterministic");
        assert_eq!(toml::from_str::<Workload>(&text).unwrap(), workload);
        let forward = text.replace("backward = true", "");
        assert_eq!(toml::from_str::<Workload>(&forward).unwrap(), workload.forward());
    }

    #[test]
    fn a_file_may_leave_defaults_out() {
        let text =
            "batch = 2\nheads = 3\nlen_q = 5\nlen_k = 7\nhead_dim = 8\ndtype = 'BFloat16'\nmask = 'bias'";
        let workload: Workload = parse_toml(text, "suite", || 1).unwrap();
        assert_eq!(workload, masked("bias"));
        assert_eq!(workload.to_string(), "bf16 b2 h3 s5x7 d8 bias");
        assert_eq!(toml::from_str::<Workload>(&toml::to_string(&workload).unwrap()).unwrap(), workload);
    }
}
