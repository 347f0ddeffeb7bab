//! Builds a problem from the package's description of one.

use pyo3::prelude::*;
use sdpa_tune::{Causal, Operand, ProblemBuilder, Weights};

use crate::exception;

/// `Description` in `_problem.py`.
#[derive(FromPyObject)]
struct Description {
    dtype: String,
    q_shape: [usize; 4],
    heads_kv: [usize; 2],
    len_k: usize,
    head_dim_v: usize,
    layouts: Vec<([usize; 4], usize)>,
    mask_dtype: Option<String>,
    mask_prepared: bool,
    causal: Option<String>,
    window: Option<(usize, usize)>,
    key_lengths: bool,
    scale: Option<f32>,
    softcap: Option<f32>,
    dropout: f32,
    lowp_kv: Option<(String, f32, f32)>,
    weights: Option<String>,
    backward: bool,
    deterministic: bool,
    mask_grad: Option<[usize; 4]>,
}

impl Description {
    fn forward(&self) -> sdpa_tune::Result<ProblemBuilder> {
        let mut builder = sdpa_tune::Problem::builder(self.dtype.parse()?, self.q_shape)
            .heads_k_and_v(self.heads_kv[0], self.heads_kv[1])
            .len_k(self.len_k)
            .head_dim_v(self.head_dim_v)
            .dropout(self.dropout);
        if let Some(dtype) = &self.mask_dtype {
            let dtype = dtype.parse()?;
            builder = if self.mask_prepared { builder.prepared_mask(dtype) } else { builder.mask(dtype) };
        }
        if let Some(corner) = &self.causal {
            builder =
                builder.causal(if corner == "top_left" { Causal::TopLeft } else { Causal::BottomRight });
        }
        if let Some((before, after)) = self.window {
            builder = builder.window(before, after);
        }
        if self.key_lengths {
            builder = builder.key_lengths();
        }
        if let Some(scale) = self.scale {
            builder = builder.scale(scale);
        }
        if let Some(cap) = self.softcap {
            builder = builder.softcap(cap);
        }
        if let Some((dtype, k_scale, v_scale)) = &self.lowp_kv {
            builder = builder.allow_lowp_kv(dtype.parse()?, *k_scale, *v_scale);
        }
        if let Some(kind) = &self.weights {
            builder = builder.weights(if kind == "averaged" { Weights::Averaged } else { Weights::PerHead });
        }
        Ok(builder)
    }

    fn build(&self) -> sdpa_tune::Result<sdpa_tune::Problem> {
        use Operand::{K, KGrad, Mask, MaskGrad, Out, OutGrad, Q, QGrad, V, VGrad};

        let mut builder = self.forward()?;
        if self.backward {
            builder = builder.backward();
        }
        if self.deterministic {
            builder = builder.deterministic();
        }
        if let Some(shape) = self.mask_grad {
            builder = builder.mask_grad(shape);
        }
        let weights = if self.backward { Operand::WeightsGrad } else { Operand::Weights };
        let operands = [Q, K, V, Out, Mask, weights, OutGrad, QGrad, KGrad, VGrad, MaskGrad];
        for (operand, &(strides, alignment)) in operands.into_iter().zip(&self.layouts) {
            builder = builder.strides(operand, strides).alignment(operand, alignment);
        }
        builder.build()
    }
}

#[pyclass(frozen, module = "sdpa_tune._native")]
pub struct Problem {
    pub inner: sdpa_tune::Problem,
    pub backward: bool,
}

#[pymethods]
impl Problem {
    #[new]
    fn new(description: Description) -> PyResult<Self> {
        Ok(Self { inner: description.build().map_err(exception)?, backward: description.backward })
    }
}
