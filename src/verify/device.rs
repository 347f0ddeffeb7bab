//! A call's buffers on the GPU.

use super::{
    expected::Piece,
    inputs::{Contents, Inputs, Writer},
    tensor::POISON,
};
use crate::{
    cuda::{Addresses, Buffer, Stream},
    error::{Result, error},
    problem::Operand,
};

/// Each buffer is an allocation of its own that ends where the tensor does, so that
/// compute-sanitizer sees any access past it.
#[derive(Debug)]
pub struct DeviceTensors(Vec<Allocation>);

#[derive(Debug)]
struct Allocation {
    operand: Operand,
    buffer: Buffer,
    offset: usize,
    writer: Writer,
}

impl DeviceTensors {
    /// Uploads the inputs, and poisons all else. For a backward problem, next run its
    /// [forward program](super::forward_program) on these addresses, with a workspace of its own.
    pub fn new(stream: &Stream, inputs: &Inputs, workspace_bytes: u64, with_stats: bool) -> Result<Self> {
        Self::of(stream, inputs.buffers(workspace_bytes, with_stats))
    }

    /// Just K and V, in memory of their own.
    pub fn keys_and_values(stream: &Stream, inputs: &Inputs) -> Result<Self> {
        let mut buffers = inputs.buffers(0, false);
        buffers.retain(|it| matches!(it.operand, Operand::K | Operand::V));
        Self::of(stream, buffers)
    }

    fn of(stream: &Stream, buffers: Vec<Contents>) -> Result<Self> {
        let allocate = |contents: Contents| {
            let offset = contents.misalignment as usize;
            let buffer = Buffer::new(stream.device(), offset + contents.bytes as usize)?;
            if contents.writer == Writer::Host {
                stream.write(&buffer, offset, contents.period)?;
                stream.repeat(&buffer, offset, contents.period.len())?;
                for (&at, bytes) in contents.patches {
                    stream.write(&buffer, offset + at as usize, bytes)?;
                }
            } else {
                stream.fill(&buffer, POISON)?;
            }
            Ok(Allocation { operand: contents.operand, buffer, offset, writer: contents.writer })
        };
        buffers.into_iter().map(allocate).collect::<Result<_>>().map(Self)
    }

    /// Makes all that a call writes NaN again. What a backward call has from forward stays.
    pub fn poison(&self, stream: &Stream) -> Result<()> {
        self.0
            .iter()
            .filter(|it| it.writer == Writer::Call)
            .try_for_each(|it| stream.fill(&it.buffer, POISON))
    }

    pub fn addresses(&self) -> Addresses {
        self.in_place_of(Addresses::default())
    }

    /// `others`, but for the buffers that this has.
    pub fn in_place_of(&self, others: Addresses) -> Addresses {
        self.0.iter().fold(others, |all, it| all.with(it.operand, it.buffer.address() + it.offset as u64))
    }

    /// Once all work so far has run.
    pub fn read(&self, stream: &Stream, pieces: &[Piece]) -> Result<Vec<Vec<u8>>> {
        let read = |(operand, range): &Piece| {
            let allocation = self.allocation(*operand)?;
            let mut bytes = vec![0; (range.end - range.start) as usize];
            stream.read(&allocation.buffer, allocation.offset + range.start as usize, &mut bytes)?;
            Ok(bytes)
        };
        pieces.iter().map(read).collect()
    }

    fn allocation(&self, operand: Operand) -> Result<&Allocation> {
        self.0
            .iter()
            .find(|it| it.operand == operand)
            .ok_or_else(|| error!(Invalid, "the call has no {operand:?}"))
    }
}
