//! A call's buffers on the GPU.

use std::ops::Range;

use super::{
    inputs::{Contents, Inputs},
    tensor::POISON,
};
use crate::{
    cuda::{Addresses, Buffer, Stream},
    error::{Result, error},
    plan::Role,
};

/// Each buffer is an allocation of its own that ends where the tensor does, so that
/// compute-sanitizer sees any access past it.
#[derive(Debug)]
pub struct DeviceTensors(Vec<Allocation>);

#[derive(Debug)]
struct Allocation {
    role: Role,
    buffer: Buffer,
    offset: usize,
    is_input: bool,
}

impl DeviceTensors {
    /// Uploads the inputs, and poisons the output, the workspace and the statistics.
    pub fn new(stream: &Stream, inputs: &Inputs, workspace_bytes: u64, with_stats: bool) -> Result<Self> {
        let allocate = |contents: Contents| {
            let offset = contents.misalignment as usize;
            let buffer = Buffer::new(stream.device(), offset + contents.bytes as usize)?;
            if contents.is_input() {
                stream.write(&buffer, offset, contents.period)?;
                stream.repeat(&buffer, offset, contents.period.len())?;
            }
            Ok(Allocation { role: contents.role, buffer, offset, is_input: contents.is_input() })
        };
        let tensors = Self(
            inputs.buffers(workspace_bytes, with_stats).into_iter().map(allocate).collect::<Result<_>>()?,
        );
        tensors.poison(stream)?;
        Ok(tensors)
    }

    /// Makes all that a call writes NaN again.
    pub fn poison(&self, stream: &Stream) -> Result<()> {
        self.0.iter().filter(|it| !it.is_input).try_for_each(|it| stream.fill(&it.buffer, POISON))
    }

    pub fn addresses(&self) -> Addresses {
        self.0.iter().map(|it| (it.role, it.buffer.address() + it.offset as u64)).collect()
    }

    /// Once all work so far has run.
    pub fn read(&self, stream: &Stream, role: Role, range: Range<u64>) -> Result<Vec<u8>> {
        let allocation = self.allocation(role)?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        stream.read(&allocation.buffer, allocation.offset + range.start as usize, &mut bytes)?;
        Ok(bytes)
    }

    fn allocation(&self, role: Role) -> Result<&Allocation> {
        self.0.iter().find(|it| it.role == role).ok_or_else(|| error!(Invalid, "the call has no {role:?}"))
    }
}
