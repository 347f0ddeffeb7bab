//! Tensors on the host.

use std::{collections::BTreeMap, ops::Range};

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use rayon::prelude::*;

use crate::{
    problem::{DType, Layout},
    reference::Row,
};

/// Bytes of this value are NaN in every float type. Outputs start as them, and so do gaps in inputs.
pub const POISON: u8 = 0xff;

/// A prime, so that no stride and no overflowed offset leads to the same elements again.
const PERIOD: u64 = 262_139;

/// A tensor's memory: [`period`](Self::period), repeated until it covers the layout's span.
#[derive(Clone, Debug)]
pub struct HostTensor {
    layout: Layout,
    period: Vec<u8>,
    /// Bytes that stand in place of the period's, by where they start.
    patches: BTreeMap<u64, Vec<u8>>,
}

impl HostTensor {
    /// Holds the whole span. Along a broadcast axis, `element` is asked only about index 0.
    pub fn from_fn(layout: Layout, element: impl Fn([u32; 4]) -> f32 + Sync) -> Self {
        let mut period = vec![POISON; layout.span_bytes() as usize];
        if layout.is_empty() {
            return Self::from_bytes(layout, period);
        }
        let mut distinct = layout.distinct();
        distinct.sizes[3] = if layout.strides[3] == 0 { 1 } else { layout.sizes[3] };
        let (sizes, [firsts, _]) = (distinct.sizes, layout.batch_axes().firsts_and_repeats());
        let step = distinct.byte_strides()[3] as usize;
        let write = |[batch, head, row]: Row, bytes: &mut [u8]| {
            for column in 0..sizes[3] {
                encode(
                    layout.dtype,
                    element([firsts.offset(batch) as u32, head, row, column]),
                    &mut bytes[column as usize * step..],
                );
            }
        };
        if distinct == Layout::new(layout.dtype, sizes, Layout::contiguous_strides(sizes), layout.alignment) {
            let rows = period.par_chunks_mut(step * sizes[3] as usize).enumerate();
            rows.for_each(|(index, bytes)| write(nth_row(&distinct, index as u64), bytes));
        } else {
            rows(&distinct).for_each(|row| write(row, &mut period[row_offset(&distinct, row) as usize..]));
        }
        Self::from_bytes(layout, period)
    }

    /// Costs at most a megabyte, whatever the span. `element` is given a position in memory.
    pub fn repeating(layout: Layout, element: impl Fn(u64) -> f32 + Sync) -> Self {
        let width = u64::from(layout.dtype.bytes());
        let mut period = vec![0; layout.span_bytes().min(PERIOD * width) as usize];
        let elements = period.par_chunks_mut(width as usize).enumerate();
        elements.for_each(|(position, bytes)| encode(layout.dtype, element(position as u64), bytes));
        Self::from_bytes(layout, period)
    }

    /// Row by row, and repeated as needed. Along a broadcast axis, the last stand.
    pub fn of_integers(layout: Layout, numbers: &[i32]) -> Self {
        let mut span = vec![POISON; layout.span_bytes() as usize];
        for (index, number) in (0..layout.sizes[0] * layout.sizes[3]).zip(numbers.iter().cycle()) {
            span[integer_offset(&layout, index)..][..4].copy_from_slice(&number.to_ne_bytes());
        }
        Self::from_bytes(layout, span)
    }

    pub fn integer(&self, index: u32) -> i32 {
        bytemuck::pod_read_unaligned(&self.period[integer_offset(&self.layout, index)..][..4])
    }

    /// `span` is the memory of the layout's whole span.
    pub fn from_bytes(layout: Layout, span: Vec<u8>) -> Self {
        Self { layout, period: span, patches: BTreeMap::new() }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn period(&self) -> &[u8] {
        &self.period
    }

    pub fn patches(&self) -> &BTreeMap<u64, Vec<u8>> {
        &self.patches
    }

    /// Changes this row alone, where others repeat its memory. Its elements must be adjacent.
    pub fn replace_row(&mut self, row: Row, elements: impl Iterator<Item = f32>) {
        let (dtype, span) = (self.layout.dtype, row_bytes(&self.layout, row));
        let mut bytes = vec![0; (span.end - span.start) as usize];
        bytes.chunks_mut(dtype.bytes() as usize).zip(elements).for_each(|(to, it)| encode(dtype, it, to));
        self.patches.insert(span.start, bytes);
    }

    /// The first `count` elements of a row.
    pub fn row(&self, row: Row, count: u32) -> Vec<f32> {
        self.columns(row, 0..count)
    }

    pub fn columns(&self, row: Row, columns: Range<u32>) -> Vec<f32> {
        let (start, step) = (row_offset(&self.layout, row), self.layout.byte_strides()[3]);
        let (start, bytes) = self.patches.get(&start).map_or((start, &self.period), |patch| (0, patch));
        let at = |column| (start + u64::from(column) * step) % bytes.len() as u64;
        columns.map(|column| decode(self.layout.dtype, &bytes[at(column) as usize..])).collect()
    }
}

fn integer_offset(layout: &Layout, index: u32) -> usize {
    let (row, column) = (index / layout.sizes[3], index % layout.sizes[3]);
    (row_offset(layout, [row, 0, 0]) + u64::from(column) * layout.byte_strides()[3]) as usize
}

/// Sets a row's elements in the bytes of the layout's whole span.
pub fn write_row(layout: &Layout, span: &mut [u8], row: Row, elements: &[f32]) {
    let (start, step) = (row_offset(layout, row) as usize, layout.byte_strides()[3] as usize);
    for (column, &element) in elements.iter().enumerate() {
        encode(layout.dtype, element, &mut span[start + column * step..]);
    }
}

/// As a tensor holds it. 8-bit floats saturate.
pub fn stored(dtype: DType, value: f32) -> f32 {
    let most = match dtype {
        DType::F8E4M3 => 448.0,
        DType::F8E5M2 => 57344.0,
        _ => f32::INFINITY,
    };
    let mut bytes = [0; 4];
    encode(dtype, value.clamp(-most, most), &mut bytes);
    decode(dtype, &bytes)
}

/// Every row of a layout, in row-major order.
pub fn rows(layout: &Layout) -> impl Iterator<Item = Row> {
    (0..row_count(layout)).map(|index| nth_row(layout, index))
}

pub fn row_count(layout: &Layout) -> u64 {
    layout.sizes[..3].iter().copied().map(u64::from).product()
}

pub fn nth_row(layout: &Layout, index: u64) -> Row {
    let [_, heads, rows, _] = layout.sizes.map(u64::from);
    [index / rows / heads, index / rows % heads, index % rows].map(|index| index as u32)
}

/// In bytes.
pub fn row_offset(layout: &Layout, [batch, head, row]: Row) -> u64 {
    let [batch_stride, head_stride, row_stride, _] = layout.strides;
    let entry = layout.nested.map_or(u64::from(batch) * batch_stride, |axes| axes.offset(batch));
    (entry + u64::from(head) * head_stride + u64::from(row) * row_stride) * u64::from(layout.dtype.bytes())
}

/// From the first byte of a row to its last.
pub fn row_bytes(layout: &Layout, row: Row) -> Range<u64> {
    let Some(last) = layout.sizes[3].checked_sub(1) else { return 0..0 };
    let start = row_offset(layout, row);
    start..start + u64::from(last) * layout.byte_strides()[3] + u64::from(layout.dtype.bytes())
}

/// The elements in a row's [bytes](row_bytes).
pub fn decode_row(layout: &Layout, bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.chunks(layout.byte_strides()[3] as usize).map(|element| decode(layout.dtype, element))
}

/// The elements of a row, out of the bytes of the layout's whole span.
pub fn read_row(layout: &Layout, span: &[u8], row: Row) -> impl Iterator<Item = f32> {
    let Range { start, end } = row_bytes(layout, row);
    decode_row(layout, &span[start as usize..end as usize])
}

/// The most negative finite number of a mask's dtype: PyTorch's `finfo.min`.
pub fn lowest(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::MIN.to_f32(),
        DType::Bf16 => bf16::MIN.to_f32(),
        _ => f32::MIN,
    }
}

#[inline]
fn encode(dtype: DType, value: f32, bytes: &mut [u8]) {
    match dtype {
        DType::F16 => bytes[..2].copy_from_slice(&f16::from_f32(value).to_ne_bytes()),
        DType::Bf16 => bytes[..2].copy_from_slice(&bf16::from_f32(value).to_ne_bytes()),
        DType::F32 => bytes[..4].copy_from_slice(&value.to_ne_bytes()),
        DType::F8E4M3 => bytes[0] = if value.is_nan() { POISON } else { F8E4M3::from_f32(value).to_bits() },
        DType::F8E5M2 => bytes[0] = if value.is_nan() { POISON } else { F8E5M2::from_f32(value).to_bits() },
        DType::Bool => bytes[0] = value as u8,
        DType::I32 => bytes[..4].copy_from_slice(&(value as i32).to_ne_bytes()),
        DType::I64 | DType::U64 => bytes[..8].copy_from_slice(&(value as i64).to_ne_bytes()),
    }
}

#[inline]
fn decode(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::F16 => f16::from_ne_bytes([bytes[0], bytes[1]]).to_f32(),
        DType::Bf16 => bf16::from_ne_bytes([bytes[0], bytes[1]]).to_f32(),
        DType::F32 => f32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        DType::F8E4M3 => F8E4M3::from_bits(bytes[0]).to_f32(),
        // E5M2 is the upper byte of an fp16.
        DType::F8E5M2 => f16::from_bits(u16::from(bytes[0]) << 8).to_f32(),
        DType::Bool => f32::from(bytes[0] != 0),
        DType::I32 => bytemuck::pod_read_unaligned::<i32>(&bytes[..4]) as f32,
        DType::I64 | DType::U64 => bytemuck::pod_read_unaligned::<i64>(&bytes[..8]) as f32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_read_back_through_any_strides_and_gaps_are_poison() {
        let value = |[batch, _, row, column]: [u32; 4]| (8 * batch + 2 * row + column) as f32;
        for (strides, gaps) in [([6, 0, 2, 1], false), ([1, 0, 9, 4], true)] {
            let tensor = HostTensor::from_fn(Layout::new(DType::F16, [2, 5, 3, 2], strides, 16), value);
            assert_eq!(tensor.row([1, 4, 2], 2), [12.0, 13.0]);
            assert_eq!(tensor.period().contains(&POISON), gaps);
        }
    }

    #[test]
    fn a_huge_tensor_repeats_a_small_period() {
        let layout = Layout::new(DType::F32, [2, 1, 1, 2], [(1 << 15) * PERIOD + 5, 0, 0, 1], 16);
        let tensor = HostTensor::repeating(layout, |position| position as f32);
        assert!(tensor.period().len() <= 1 << 20);
        assert_eq!(tensor.row([1, 0, 0], 2), [5.0, 6.0]);
    }
}
