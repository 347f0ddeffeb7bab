//! Unfused attention in any dtype, of operations that candle differentiates.

use candle_core::{D, DType, Device, Result, Tensor};

pub const SCALE: f32 = 0.2;

#[derive(Clone, Copy, Default)]
pub struct Rules<'a> {
    pub left: Option<usize>,
    pub right: Option<usize>,
    pub slopes: Option<&'a [f32]>,
    pub softcap: Option<f64>,
}

pub const PLAIN: Rules = Rules { left: None, right: None, slopes: None, softcap: None };
pub const CAUSAL: Rules = Rules { right: Some(0), ..PLAIN };

impl Rules<'_> {
    /// Of tensors of (batch, rows, heads, dim).
    pub fn fixed(self, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
        let entry = |index| self.sequence([&q.get(index)?, &k.get(index)?, &v.get(index)?]);
        Tensor::stack(&(0..q.dim(0)?).map(entry).collect::<Result<Vec<_>>>()?, 0)
    }

    /// Of tensors of (rows, heads, dim), whose first sequence starts at row 0.
    pub fn packed(self, [q, k, v]: [&Tensor; 3], offsets_q: &[u32], offsets_k: &[u32]) -> Result<Tensor> {
        let rows = |it: &Tensor, ends: &[u32]| it.narrow(0, ends[0] as usize, (ends[1] - ends[0]) as usize);
        let zeros = |count| Tensor::zeros((count, q.dim(1)?, v.dim(2)?), q.dtype(), q.device());
        let mut parts = Vec::new();
        for (queries, keys) in offsets_q.windows(2).zip(offsets_k.windows(2)) {
            parts.push(match queries[0] == queries[1] || keys[0] == keys[1] {
                true => zeros((queries[1] - queries[0]) as usize)?,
                false => self.sequence([&rows(q, queries)?, &rows(k, keys)?, &rows(v, keys)?])?,
            });
        }
        parts.push(zeros(q.dim(0)? - offsets_q[offsets_q.len() - 1] as usize)?);
        parts.retain(|part| part.elem_count() > 0);
        Tensor::cat(&parts, 0)
    }

    fn sequence(self, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
        let ((len_q, heads, _), len_k, dtype) = (q.dims3()?, k.dim(0)?, q.dtype());
        let by_head = |it: &Tensor| {
            let group = heads / it.dim(1)?;
            let of_each = (0..heads).map(|head| it.narrow(1, head / group, 1)?.squeeze(1)?.contiguous());
            Tensor::stack(&of_each.collect::<Result<Vec<_>>>()?, 0)
        };
        let mut scores = (product(&by_head(q)?, &by_head(k)?.t()?)? * f64::from(SCALE))?;
        if let Some(cap) = self.softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }

        let (mut bias, mut visible) = (Vec::new(), Vec::new());
        for head in 0..heads {
            for (query, key) in (0..len_q).flat_map(|query| (0..len_k).map(move |key| (query, key))) {
                let ahead = (key + len_q) as f64 - (query + len_k) as f64;
                let is_within = |side: Option<usize>, keys: f64| side.is_none_or(|most| keys <= most as f64);
                let is_visible = is_within(self.left, -ahead) && is_within(self.right, ahead);
                let slope = self.slopes.map_or(0.0, |slopes| f64::from(slopes[head]));
                bias.push(if is_visible { -slope * ahead.abs() } else { -1e4 });
                visible.push(f64::from(is_visible));
            }
        }
        let matrices =
            |values| Tensor::from_vec(values, (heads, len_q, len_k), &Device::Cpu)?.to_dtype(dtype);
        let scores = (scores + matrices(bias)?)?;
        let powers = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?.detach())?.exp()?;
        let sums = widened(&powers)?.sum_keepdim(D::Minus1)?.to_dtype(dtype)?;
        // That leaves zeros in a row that sees no key.
        let weights = (powers.broadcast_div(&sums)? * matrices(visible)?)?;
        product(&weights, &by_head(v)?)?.transpose(0, 1)?.contiguous()
    }
}

/// A GPU adds up 16-bit numbers in f32.
fn widened(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}

fn product(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    widened(left)?.matmul(&widened(right)?)?.to_dtype(left.dtype())
}
