//! A call's arguments, their checks, and the problem that they describe.

use candle_core::{DType, Result, Tensor, backend::BackendStorage, bail};
use sdpa_tune::{Causal, Problem, ProblemBuilder};

use crate::memory::View;

/// All of a call but Q, K and V.
pub struct Call {
    pub scale: f32,
    /// The keys seen before and after the diagonal. `None` leaves a side open.
    pub window: [Option<usize>; 2],
    pub slopes: Option<Tensor>,
    pub softcap: Option<f32>,
    /// `None` for a rectangular batch.
    pub packing: Option<Packing>,
}

pub struct Packing {
    sequences: usize,
    pub query_offsets: Tensor,
    pub keys: Keys,
    max_len_q: usize,
    max_len_k: usize,
}

pub enum Keys {
    Packed { offsets: Tensor },
    Paged { lengths: Tensor, table: Tensor },
}

impl Packing {
    pub fn new(seqlens_q: &Tensor, seqlens_k: &Tensor, max_len_q: usize, max_len_k: usize) -> Result<Self> {
        for (name, offsets) in [("seqlens_q", seqlens_q), ("seqlens_k", seqlens_k)] {
            let (dtype, dims) = (offsets.dtype(), offsets.dims());
            if dtype != DType::U32 || !matches!(dims, &[count] if count >= 2) {
                bail!("{name} is {dtype:?} of shape {dims:?}; give U32 offsets of shape [sequences + 1]");
            }
            if !offsets.device().is_cuda() {
                bail!("{name} is not on a CUDA device; move it to that of q");
            }
            if !offsets.is_contiguous() {
                bail!("{name} has the strides {:?}; make it contiguous", offsets.stride());
            }
        }
        let [count_q, count_k] = [seqlens_q, seqlens_k].map(|it| it.elem_count());
        if count_q != count_k {
            bail!("seqlens_q has {count_q} offsets and seqlens_k has {count_k}; give as many");
        }
        let keys = Keys::Packed { offsets: seqlens_k.clone() };
        Ok(Self { sequences: count_q - 1, query_offsets: seqlens_q.clone(), keys, max_len_q, max_len_k })
    }

    /// With the keys in the pages of `table`. Only the differences of their `offsets` then count.
    pub fn paged(self, offsets: &Tensor, table: &Tensor) -> Result<Self> {
        let (dtype, dims, sequences) = (table.dtype(), table.dims(), self.sequences);
        if !matches!((dtype, dims), (DType::U32 | DType::I32, &[rows, _]) if rows >= sequences) {
            bail!(
                "block_table is {dtype:?} of shape {dims:?}; give U32 or I32 of shape [{sequences}, pages]"
            );
        }
        let lengths = (offsets.narrow(0, 1, sequences)? - offsets.narrow(0, 0, sequences)?)?;
        Ok(Self { keys: Keys::Paged { lengths, table: table.clone() }, ..self })
    }
}

impl Call {
    pub fn page_table(&self) -> Option<&Tensor> {
        match &self.packing {
            Some(Packing { keys: Keys::Paged { table, .. }, .. }) => Some(table),
            _ => None,
        }
    }

    /// The forward problem, but for where its tensors lie. Kernels take their bounds from it, so all that it
    /// implies about a tensor is checked here.
    pub fn problem(&self, [q, k, v]: [View; 3]) -> Result<ProblemBuilder> {
        let dtype = shared_dtype([q, k, v])?;
        let (axes_q, axes_kv): (&[_], &[_]) = match (&self.packing, self.page_table()) {
            (None, _) => (&["batch", "queries", "heads", "dim"], &["batch", "keys", "heads", "dim"]),
            (_, None) => (&["queries", "heads", "dim"], &["keys", "heads", "dim"]),
            (_, Some(_)) => (&["queries", "heads", "dim"], &["pages", "page_block_size", "heads", "dim"]),
        };
        let shape @ [batch, heads, _, dim] = sizes(q, axes_q)?;
        let [entries_k, heads_k, len_k, dim_k] = sizes(k, axes_kv)?;
        let [entries_v, heads_v, len_v, dim_v] = sizes(v, axes_kv)?;
        let shapes = |a: View, b: View| {
            format!("{} has shape {:?} and {} {:?}", a.name, a.layout.dims(), b.name, b.layout.dims())
        };
        if dim != dim_k {
            bail!("{}; give them the same head dim", shapes(q, k));
        }
        if self.packing.is_none() && batch != entries_k {
            bail!("{}; give them the same batch", shapes(q, k));
        }
        if (entries_k, len_k) != (entries_v, len_v) {
            bail!("{}; give a value for each key", shapes(k, v));
        }

        let mut problem = Problem::builder(dtype, shape).heads_k_and_v(heads_k, heads_v).head_dim_v(dim_v);
        if let Some(Packing { sequences, max_len_q, max_len_k, .. }) = self.packing {
            problem = problem.packed(sequences).max_lengths(max_len_q, max_len_k);
        }
        problem = match self.page_table() {
            Some(table) => {
                problem.paged(entries_k, len_k).key_lengths().len_k(table.dim(1)?.saturating_mul(len_k))
            }
            None => problem.len_k(len_k),
        };
        self.with_scores(problem, heads)
    }

    fn with_scores(&self, problem: ProblemBuilder, heads: usize) -> Result<ProblemBuilder> {
        let [before, after] = self.window.map(|keys| keys.unwrap_or(usize::MAX));
        let mut problem = problem.scale(self.scale).diagonal(Causal::BottomRight).window(before, after);
        if after == 0 {
            problem = problem.causal(Causal::BottomRight);
        }
        // As in FlashAttention, a cap of 0 or less is none. NaN goes on to be refused.
        if let Some(cap) = self.softcap.filter(|&cap| cap > 0.0 || cap.is_nan()) {
            problem = problem.softcap(cap);
        }
        if let Some(slopes) = &self.slopes {
            let (dtype, dims) = (slopes.dtype(), slopes.dims());
            if dtype != DType::F32 || dims != [heads] {
                bail!("alibi_slopes is {dtype:?} of shape {dims:?}; give F32 of shape [{heads}]");
            }
            problem = problem.alibi();
        }
        Ok(problem)
    }
}

fn shared_dtype(inputs: [View; 3]) -> Result<sdpa_tune::DType> {
    match inputs.map(|it| it.storage.dtype()) {
        [DType::F16, DType::F16, DType::F16] => Ok(sdpa_tune::DType::F16),
        [DType::BF16, DType::BF16, DType::BF16] => Ok(sdpa_tune::DType::Bf16),
        [DType::F32, DType::F32, DType::F32] => Ok(sdpa_tune::DType::F32),
        dtypes => bail!("q, k and v are {dtypes:?}; make them all F16, all BF16 or all F32"),
    }
}

fn sizes(view: View, axes: &[&str]) -> Result<[usize; 4]> {
    let dims = view.layout.dims();
    if dims.len() != axes.len() {
        bail!("{} has shape {dims:?}; give it as [{}]", view.name, axes.join(", "));
    }
    heads_first(dims, 1)
}

/// From candle's (batch, rows, heads, dim) to a problem's (batch, heads, rows, dim). A packed tensor has no
/// batch axis, and gets `missing` for it.
pub fn heads_first(axes: &[usize], missing: usize) -> Result<[usize; 4]> {
    match *axes {
        [batch, rows, heads, dim] => Ok([batch, heads, rows, dim]),
        [rows, heads, dim] => Ok([missing, heads, rows, dim]),
        _ => bail!("attention takes tensors of rank 3 or 4, not {}", axes.len()),
    }
}
