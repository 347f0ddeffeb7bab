//! What to merge: results of attention over disjoint keys.

use super::{
    DType, Layout, Operand, named,
    validate::{MAX_COUNT, MAX_HEAD_DIM, MAX_SPAN_BYTES},
};
use crate::error::{Result, ensure};

/// One of the tensors of a [`Merge`](crate::Merge).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MergeTensor {
    /// Each part's output: (parts, batch, heads, rows, dim).
    Outs,
    /// Each part's log-sum-exp, in `f32`: (parts, batch, heads, rows, 1).
    Lses,
    /// The merged output: (1, batch, heads, rows, dim).
    Out,
    /// Its log-sum-exp, in `f32`: (1, batch, heads, rows, 1).
    Lse,
}

impl MergeTensor {
    pub(crate) const ALL: [Self; 4] = [Self::Outs, Self::Lses, Self::Out, Self::Lse];

    pub(crate) fn name(self) -> &'static str {
        ["outs", "lses", "out", "lse"][self as usize]
    }

    pub(crate) fn named(name: &str) -> Result<Self> {
        named(name, Self::ALL, Self::name)
    }

    /// The place of its address among a run's.
    pub(crate) fn operand(self) -> Operand {
        [Operand::V, Operand::Stats, Operand::Out, Operand::Lse][self as usize]
    }
}

/// Describes a [`Merge`](crate::Merge). Nothing is checked until it is [planned](crate::Runtime::plan_merge).
#[derive(Clone, Debug)]
#[must_use]
pub struct MergeBuilder {
    dtypes: [DType; 2],
    shape: [usize; 5],
    strides: [Option<[usize; 5]>; 4],
    alignment: usize,
}

impl MergeBuilder {
    /// `shape` is that of the parts' outputs, `[parts, batch, heads, rows, dim]`. Until told otherwise, the
    /// result has their dtype, and every tensor is contiguous and 16-byte aligned.
    pub fn new(dtype: DType, shape: [usize; 5]) -> Self {
        Self { dtypes: [dtype; 2], shape, strides: [None; 4], alignment: 16 }
    }

    /// The dtype of the merged output.
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.dtypes[1] = dtype;
        self
    }

    /// A tensor's strides in elements, in the order of its shape.
    pub fn strides(mut self, tensor: MergeTensor, strides: [usize; 5]) -> Self {
        self.strides[tensor as usize] = Some(strides);
        self
    }

    /// What the addresses of the parts' outputs and of the merged one will be a multiple of, in bytes.
    pub fn alignment(self, bytes: usize) -> Self {
        Self { alignment: bytes, ..self }
    }

    pub(crate) fn build(&self) -> Result<Merging> {
        let [parts, batch, heads, rows, dim] = self.shape;
        for dtype in self.dtypes {
            ensure!(
                dtype.is_half() || dtype == DType::F32,
                Invalid,
                "an output is {dtype}; use fp16, bf16 or fp32"
            );
        }
        let [of_parts, of_out] = self.dtypes;
        ensure!(
            of_parts == of_out || self.dtypes.contains(&DType::F32),
            Invalid,
            "the parts are {of_parts} and the result {of_out}; make them agree, or one of them fp32"
        );
        let all_rows =
            [batch, heads, rows].into_iter().fold(1, |all: usize, it| all.saturating_mul(it.max(1)));
        ensure!(
            parts <= MAX_COUNT && all_rows <= MAX_COUNT && dim <= MAX_HEAD_DIM,
            Unsupported,
            "the outputs are {:?}; keep the parts and all rows within 2^29, and the dim within {MAX_HEAD_DIM}",
            self.shape
        );
        let alignment = 1 << (self.alignment | 16).trailing_zeros();
        let describe = |tensor: MergeTensor| {
            let (dtype, width, alignment) = match tensor {
                MergeTensor::Outs => (self.dtypes[0], dim, alignment),
                MergeTensor::Out => (self.dtypes[1], dim, alignment),
                _ => (DType::F32, 1, 4),
            };
            let sizes = [batch, heads, rows, width].map(|size| size as u32);
            let usual = Layout::contiguous_strides(sizes);
            let [part, strides @ ..] = self.strides[tensor as usize]
                .map_or([usual[0] * batch as u64, usual[0], usual[1], usual[2], 1], |it| {
                    it.map(|it| it as u64)
                });
            let has_parts = matches!(tensor, MergeTensor::Outs | MergeTensor::Lses) && parts > 1;
            (Layout::new(dtype, sizes, strides, alignment), if has_parts { part } else { 0 })
        };
        let merging = Merging { parts: parts as u32, tensors: MergeTensor::ALL.map(describe) };
        for tensor in MergeTensor::ALL {
            let is_written = matches!(tensor, MergeTensor::Out | MergeTensor::Lse);
            ensure!(
                merging.span_bytes(tensor) < MAX_SPAN_BYTES
                    && !(is_written && merging.layout(tensor).may_overlap_itself()),
                Invalid,
                "{tensor:?} overlaps itself, or spans 1 TiB or more; check its strides"
            );
        }
        Ok(merging)
    }
}

/// A [`MergeBuilder`] that has passed the checks.
#[derive(Clone, Debug)]
pub struct Merging {
    parts: u32,
    /// Of one part, and the stride of the parts.
    tensors: [(Layout, u64); 4],
}

impl Merging {
    pub fn parts(&self) -> u32 {
        self.parts
    }

    /// Of the parts and of the result.
    pub fn dtypes(&self) -> [DType; 2] {
        [MergeTensor::Outs, MergeTensor::Out].map(|it| self.layout(it).dtype)
    }

    pub fn sizes(&self) -> [u32; 4] {
        self.layout(MergeTensor::Out).sizes
    }

    pub fn layout(&self, tensor: MergeTensor) -> &Layout {
        &self.tensors[tensor as usize].0
    }

    pub fn part_bytes(&self, tensor: MergeTensor) -> u64 {
        let (layout, stride) = &self.tensors[tensor as usize];
        stride.saturating_mul(layout.dtype.bytes().into())
    }

    pub fn span_bytes(&self, tensor: MergeTensor) -> u64 {
        let is_read = matches!(tensor, MergeTensor::Outs | MergeTensor::Lses);
        match self.layout(tensor).span_bytes() {
            own if own == 0 || is_read && self.parts == 0 => 0,
            own => self
                .part_bytes(tensor)
                .saturating_mul(self.parts.saturating_sub(1).into())
                .saturating_add(own),
        }
    }

    pub fn has_aligned_fours(&self) -> bool {
        let (outs, part_stride) = self.tensors[MergeTensor::Outs as usize];
        outs.has_aligned_fours()
            && part_stride.is_multiple_of(4)
            && self.layout(MergeTensor::Out).has_aligned_fours()
    }
}
