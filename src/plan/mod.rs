//! The steps of a call, as plain data. The CUDA driver runs them, and so does the tests' simulator.

mod params;

use std::collections::HashSet;

pub use params::{Binder, PackedParams, Params, TensorMap, Value, common_divisor};

use crate::{
    arch::Arch,
    function::Code,
    problem::{DType, Operand},
};

/// A byte offset into a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub operand: Operand,
    pub offset: u64,
}

impl From<Operand> for Address {
    fn from(operand: Operand) -> Self {
        Self { operand, offset: 0 }
    }
}

/// Everything that one call does, in stream order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Program {
    pub workspace_bytes: u64,
    /// How much of [`Operand::MaskSummary`] it reads.
    pub summary_bytes: u64,
    /// The same for [`Operand::Schedule`].
    pub schedule_bytes: u64,
    /// Whether a call reads its mask tensor. The summary of a boolean one holds every element.
    pub reads_mask: bool,
    pub steps: Vec<Step>,
}

impl Program {
    /// Sets aside a part of the workspace.
    pub fn reserve(&mut self, bytes: u64) -> Address {
        let offset = self.workspace_bytes.next_multiple_of(128);
        self.workspace_bytes = offset + bytes;
        Address { operand: Operand::Workspace, offset }
    }

    /// Has every step so far find a tensor in `room`, and not where the caller gives it.
    pub fn relocate(&mut self, operand: Operand, room: Address) {
        for at in self.addresses_mut().filter(|at| at.operand == operand) {
            *at = Address { offset: room.offset + at.offset, ..room };
        }
    }

    fn addresses_mut(&mut self) -> impl Iterator<Item = &mut Address> {
        self.steps.iter_mut().flat_map(|step| {
            let (filled, params) = match step {
                Step::Fill { at, .. } => (Some(at), &mut [][..]),
                Step::Launch(launch) => (None, &mut launch.params.0[..]),
            };
            params.iter_mut().filter_map(|(_, value)| value.address_mut()).chain(filled)
        })
    }

    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.steps.iter().filter_map(|step| match step {
            Step::Launch(launch) => Some(launch),
            Step::Fill { .. } => None,
        })
    }
}

/// The first launch of each kernel of these programs, in order.
pub fn distinct_launches<'a>(programs: impl IntoIterator<Item = &'a Program>) -> Vec<&'a Launch> {
    let mut kernels = HashSet::new();
    programs.into_iter().flat_map(Program::launches).filter(|launch| kernels.insert(&launch.kernel)).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Sets `words` of 32 bits to `value`.
    Fill {
        at: Address,
        words: u64,
        value: u32,
    },
    Launch(Launch),
}

/// A launch on a one-dimensional grid, with `params` as the kernel's only argument.
///
/// Every kernel waits for its predecessor before it touches what that may use, so it is launched as a
/// programmatic dependent wherever [`Arch::has_dependent_launch`].
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub kernel: Kernel,
    pub blocks: u32,
    /// Its names and types follow from `kernel`; only its values depend on the problem.
    pub params: Params,
}

/// All that is compiled into a kernel: equal kernels have equal source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The entry point, and the template `kernels/<name>.cu`.
    pub name: &'static str,
    pub arch: Arch,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether the memory that it does not share should be L1 cache. The others all take the same
    /// division, which saves a masked decoding step a microsecond between its short launches.
    pub wants_l1: bool,
    pub constants: Vec<(&'static str, Constant)>,
}

/// A compile-time value. It holds no text from a file, so none can reach CUDA source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Int(u32),
    Bool(bool),
    Type(DType),
    Code(Code),
}

impl From<u32> for Constant {
    fn from(value: u32) -> Self {
        Self::Int(value)
    }
}

impl From<bool> for Constant {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<DType> for Constant {
    fn from(value: DType) -> Self {
        Self::Type(value)
    }
}
