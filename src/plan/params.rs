//! A kernel's parameter struct: declared by the renderer and filled at run time from one list.

use super::Address;
use crate::{
    error::Result,
    problem::{Layout, Operand},
};

/// No kernel's parameters are larger than this.
const PARAMS_CAPACITY: usize = 1536;

/// A tensor as the copy engine sees it: boxes of `box_rows` rows by 128 bytes, swizzled in shared
/// memory by 128 bytes. Elements out of range load as zeros and are not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMap {
    pub operand: Operand,
    pub layout: Layout,
    pub box_rows: u32,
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
    Map(TensorMap),
}

impl Value {
    /// A count that validation has kept within `i32`.
    pub fn count(count: u32) -> Self {
        Self::Int(count as i32)
    }

    pub fn tensor(operand: Operand, layout: &Layout) -> Self {
        Self::Tensor(operand.into(), layout.byte_strides())
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Int(_) => "int",
            Self::Float(_) => "float",
            Self::Divisor(_) => "Divisor",
            Self::Pointer(_) => "char*",
            Self::Tensor(..) => "Tensor",
            Self::Map(_) => "TensorMap",
        }
    }

    fn alignment(&self) -> usize {
        match self {
            Self::Int(_) | Self::Float(_) | Self::Divisor(_) => 4,
            Self::Pointer(_) | Self::Tensor(..) => 8,
            Self::Map(_) => 64,
        }
    }
}

/// Gives symbolic values their meaning for one run.
pub trait Binder {
    fn address(&self, operand: Operand) -> u64;
    fn encode(&self, map: &TensorMap) -> Result<[u8; 128]>;
}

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
}

impl Params {
    /// Lays the fields out as a C++ compiler does.
    pub fn pack(&self, binder: &impl Binder) -> Result<PackedParams> {
        let mut packed = PackedParams { bytes: [0; PARAMS_CAPACITY], end: 0 };
        let resolve = |at: &Address| (binder.address(at.operand) + at.offset).to_ne_bytes();
        for (_, value) in &self.0 {
            packed.end = packed.end.next_multiple_of(value.alignment());
            match value {
                Value::Int(number) => packed.push(&number.to_ne_bytes()),
                Value::Float(number) => packed.push(&number.to_ne_bytes()),
                Value::Divisor(divisor) => packed.push(bytemuck::bytes_of(&with_reciprocal(*divisor))),
                Value::Pointer(at) => packed.push(&resolve(at)),
                Value::Tensor(at, strides) => {
                    packed.push(&resolve(at));
                    packed.push(bytemuck::bytes_of(strides));
                }
                Value::Map(map) => packed.push(&binder.encode(map)?),
            }
        }
        Ok(packed)
    }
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
