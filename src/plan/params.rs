//! A kernel's parameter struct: declared by the renderer and filled at run time from one list.

use super::Address;
use crate::{
    error::Result,
    problem::{BatchAxes, Layout, Operand, Problem},
};

/// No kernel's parameters are larger than this.
const PARAMS_CAPACITY: usize = 3840;

/// A tensor as TMA sees it: boxes of `box_rows` rows by 128 bytes, swizzled in shared
/// memory by 128 bytes. Elements out of range load as zeros and are not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMap {
    pub at: Address,
    pub layout: Layout,
    pub box_rows: u32,
    /// How many heads alternate in those rows. If several do, their axis comes before that of the rows.
    pub box_heads: u32,
    /// Whether each copy says where the rows end. Then the map has 2^30 rows, of which a sequence takes the
    /// last. A fourth axis moves those to the sequence's end, or to that of some rows of a page, and a fifth takes the 2^30 rows back off the
    /// address, by overflowing its 64 bits: the base itself must be mapped memory.
    pub is_packed: bool,
    /// Whether the batch takes two axes. If one of a kernel's maps needs that, all have them.
    pub is_nested: bool,
}

/// The axes of a map, from the innermost. Those past its rank mean nothing.
#[derive(Clone, Copy, Debug)]
pub struct MapAxes {
    pub rank: u32,
    pub sizes: [u64; 5],
    pub byte_strides: [u64; 5],
    pub box_sizes: [u32; 5],
}

impl TensorMap {
    /// `PACKED_MAP_ROWS` in `templates/prelude.cuh`.
    const PACKED_ROWS: u64 = 1 << 30;
    /// The rows of a packed batch must lie closer than this.
    pub const WRAPPING_STRIDE: u64 = 1 << 34;

    /// The most axes that a map has for the batch.
    pub const BATCH_AXES: usize = 2;

    /// The stride of a packed map's fourth axis in bytes, and how many of those a batch entry and a row are.
    pub fn units(layout: &Layout) -> (u64, [u64; 2]) {
        let [entry, _, row, _] = layout.byte_strides();
        match common_divisor(entry, row) {
            0 => (0, [0, 1]),
            unit => (unit, [entry / unit, row / unit]),
        }
    }

    /// The size of that axis.
    pub fn ends(layout: &Layout) -> u64 {
        let ((_, [entry, row]), [entries, _, rows, _]) = (Self::units(layout), layout.sizes.map(u64::from));
        entries.saturating_sub(1) * entry + rows * row + 1
    }

    pub fn axes(&self) -> MapAxes {
        let [_, heads, rows, columns] = self.layout.sizes.map(u64::from);
        let [_, head_stride, row_stride, element_bytes] = self.layout.byte_strides();
        let batch = self.layout.batch_axes().scaled(self.layout.dtype.bytes().into());
        let [(inner, inner_stride), (outer, outer_stride)] = [0, 1].map(|axis| batch.axis(axis));
        let mut axes = MapAxes {
            rank: 4 + u32::from(self.is_nested),
            sizes: [columns, rows, heads, inner.into(), outer.into()],
            byte_strides: [element_bytes, row_stride, head_stride, inner_stride, outer_stride],
            box_sizes: [
                128 / self.layout.dtype.bytes(),
                self.box_rows / self.box_heads,
                self.box_heads,
                1,
                1,
            ],
        };
        if self.is_packed {
            axes.rank = 5;
            axes.sizes = [columns, Self::PACKED_ROWS, heads, Self::ends(&self.layout), Self::PACKED_ROWS + 1];
            axes.byte_strides[3..]
                .copy_from_slice(&[Self::units(&self.layout).0, Self::WRAPPING_STRIDE - row_stride]);
        }
        if self.box_heads > 1 {
            axes.sizes.swap(1, 2);
            axes.byte_strides.swap(1, 2);
            axes.box_sizes.swap(1, 2);
        }
        axes
    }
}

/// A field of the struct. The C++ types are in `templates/prelude.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Int(i32),
    Float(f32),
    /// A divisor of at least 1, with its reciprocal.
    Divisor(u32),
    Pointer(Address),
    /// A pointer and four strides in bytes.
    Tensor(Address, [u64; 4]),
    /// The same, with these axes in place of the first stride.
    NestedTensor(Address, [u64; 4], BatchAxes),
    Batch(BatchAxes),
    Map(TensorMap),
}

impl Value {
    /// A count that validation has kept within `i32`.
    pub fn count(count: u32) -> Self {
        Self::Int(count as i32)
    }

    pub fn tensor(operand: Operand, layout: &Layout) -> Self {
        let batch = layout.batch_axes().scaled(layout.dtype.bytes().into());
        Self::tensor_over(batch, operand.into(), layout.byte_strides())
    }

    /// Its address is null if the call has none.
    pub fn tensor_if_any(problem: &Problem, operand: Operand) -> Self {
        problem.layout(operand).map_or(Self::Tensor(operand.into(), [0; 4]), |it| Self::tensor(operand, it))
    }

    /// `batch` takes the place of the first stride.
    pub fn tensor_over(batch: BatchAxes, at: Address, [_, head, row, column]: [u64; 4]) -> Self {
        let strides = [batch.axis(0).1, head, row, column];
        if batch.rank() > 1 { Self::NestedTensor(at, strides, batch) } else { Self::Tensor(at, strides) }
    }

    pub fn address_mut(&mut self) -> Option<&mut Address> {
        match self {
            Self::Pointer(at) | Self::Tensor(at, _) | Self::NestedTensor(at, ..) => Some(at),
            Self::Map(map) => Some(&mut map.at),
            Self::Int(_) | Self::Float(_) | Self::Divisor(_) | Self::Batch(_) => None,
        }
    }

    /// Boxes of one head.
    pub fn map(problem: &Problem, operand: Operand, box_rows: u32) -> Self {
        Self::map_of_heads(problem, operand, box_rows, 1)
    }

    pub fn map_of_heads(problem: &Problem, operand: Operand, box_rows: u32, box_heads: u32) -> Self {
        let (layout, is_packed) = (problem.tensor(operand), problem.is_ragged());
        Self::Map(TensorMap {
            at: operand.into(),
            layout,
            box_rows,
            box_heads,
            is_packed,
            is_nested: layout.nested.is_some(),
        })
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Int(_) => "int",
            Self::Float(_) => "float",
            Self::Divisor(_) => "Divisor",
            Self::Pointer(_) => "char*",
            Self::Tensor(..) | Self::NestedTensor(..) => "Tensor",
            Self::Batch(_) => "BatchAxes",
            Self::Map(_) => "TensorMap",
        }
    }

    fn alignment(&self) -> usize {
        match self {
            Self::Int(_) | Self::Float(_) | Self::Divisor(_) => 4,
            Self::Pointer(_) | Self::Tensor(..) | Self::NestedTensor(..) | Self::Batch(_) => 8,
            Self::Map(_) => 64,
        }
    }
}

/// Gives symbolic values their meaning for one run.
pub trait Binder {
    fn address(&self, operand: Operand) -> u64;
    fn encode(&self, map: &TensorMap) -> Result<[u8; 128]>;
}

/// Neighbours of one name are an array.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Params(pub Vec<(&'static str, Value)>);

/// The bytes of the C++ struct, followed by zeros.
#[repr(C, align(64))]
pub struct PackedParams {
    pub bytes: [u8; PARAMS_CAPACITY],
    end: usize,
}

impl PackedParams {
    fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.end..self.end + bytes.len()].copy_from_slice(bytes);
        self.end += bytes.len();
    }

    /// `BatchAxes` in `templates/prelude.cuh`.
    fn push_batch(&mut self, axes: &BatchAxes, is_nested: bool) {
        self.push(&axes.axis(0).1.to_ne_bytes());
        let mut period = 1;
        for inner in (0..BatchAxes::MOST - 1).filter(|_| is_nested) {
            let [(size, stride), (outer_size, outer_stride)] = [inner, inner + 1].map(|it| axes.axis(it));
            let jump =
                if outer_size > 1 { outer_stride.wrapping_sub(stride.wrapping_mul(size.into())) } else { 0 };
            period *= size.max(1);
            self.push(&jump.to_ne_bytes());
            self.push(bytemuck::bytes_of(&with_reciprocal(period)));
            self.end = self.end.next_multiple_of(8);
        }
    }
}

impl Params {
    /// Whether some tensor's batch has several axes. The kernel then has room for those in all.
    pub fn has_nested_tensors(&self) -> bool {
        self.0.iter().any(|(_, value)| match value {
            Value::Batch(axes) => axes.rank() > 1,
            other => matches!(other, Value::NestedTensor(..)),
        })
    }

    /// Gives all maps two axes for the batch if one has them, and tells whether they do.
    pub fn unify_maps(&mut self) -> bool {
        let is_nested = self.0.iter().any(|(_, value)| matches!(value, Value::Map(map) if map.is_nested));
        for (_, value) in &mut self.0 {
            if let Value::Map(map) = value {
                map.is_nested = is_nested;
            }
        }
        is_nested
    }

    /// Lays the fields out as a C++ compiler does.
    pub fn pack(&self, binder: &impl Binder) -> Result<PackedParams> {
        let mut packed = PackedParams { bytes: [0; PARAMS_CAPACITY], end: 0 };
        let resolve = |at: &Address| (binder.address(at.operand) + at.offset).to_ne_bytes();
        let is_nested = self.has_nested_tensors();
        for (_, value) in &self.0 {
            packed.end = packed.end.next_multiple_of(value.alignment());
            match value {
                Value::Int(number) => packed.push(&number.to_ne_bytes()),
                Value::Float(number) => packed.push(&number.to_ne_bytes()),
                Value::Divisor(divisor) => packed.push(bytemuck::bytes_of(&with_reciprocal(*divisor))),
                Value::Pointer(at) => packed.push(&resolve(at)),
                Value::Tensor(at, [batch, others @ ..]) => {
                    packed.push(&resolve(at));
                    packed.push_batch(&BatchAxes::flat(2, *batch), is_nested);
                    packed.push(bytemuck::bytes_of(others));
                }
                Value::NestedTensor(at, [_, others @ ..], batch) => {
                    packed.push(&resolve(at));
                    packed.push_batch(batch, is_nested);
                    packed.push(bytemuck::bytes_of(others));
                }
                Value::Batch(axes) => packed.push_batch(axes, is_nested),
                Value::Map(map) => {
                    packed.push(&binder.encode(map)?);
                    if map.is_nested {
                        packed.push(bytemuck::bytes_of(&with_reciprocal(map.layout.batch_axes().axis(0).0)));
                        packed.end = packed.end.next_multiple_of(value.alignment());
                    }
                }
            }
        }
        Ok(packed)
    }
}

/// The greatest. That of 0 and a number is the number.
pub fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// `[divisor, multiplier, shift]` such that `x / divisor == x * multiplier >> shift` for `x < 2^31`.
fn with_reciprocal(divisor: u32) -> [u32; 3] {
    let shift = 31 + divisor.next_power_of_two().ilog2();
    [divisor, (1_u64 << shift).div_ceil(divisor.into()) as u32, shift]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_reciprocal_divides_exactly(divisor in 1_u32..1 << 31, narrow in 0_u32..31, x in 0_u32..1 << 31) {
            let divisor = (divisor >> narrow).max(1);
            let [_, multiplier, shift] = with_reciprocal(divisor);
            let multiple = x - x % divisor;
            for x in [x, multiple, multiple.saturating_sub(1), (1 << 31) - 1] {
                prop_assert_eq!((u64::from(x) * u64::from(multiplier)) >> shift, u64::from(x / divisor));
            }
        }
    }
}
