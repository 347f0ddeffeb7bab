//! A call's memory, with a buffer for each tensor, and launches on it.

use std::{ffi::CString, ops::Range};

use sdpa_tune::internals::{
    plan::{self, Binder, Value},
    problem::Operand,
    verify::{Contents, Writer},
};
use simulated_gpu::{Buffer, Grid, Kernel, TensorMap};

struct Allocation {
    operand: Operand,
    name: CString,
    address: u64,
    contents: Vec<u8>,
    writable: bool,
}

pub struct Memory(Vec<Allocation>);

impl Memory {
    pub fn new(buffers: &[Contents]) -> Self {
        let allocate = |buffer: &Contents| {
            let mut contents =
                buffer.period.repeat((buffer.bytes as usize).div_ceil(buffer.period.len().max(1)));
            contents.truncate(buffer.bytes as usize);
            for (&at, bytes) in buffer.patches {
                contents[at as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            Allocation {
                operand: buffer.operand,
                name: CString::new(format!("{:?}", buffer.operand))
                    .expect("no operand has a zero in its name"),
                // In the middle of a range of 2^44 bytes, and aligned no better than promised.
                address: ((2 * buffer.operand as u64 + 3) << 43) + 16 + u64::from(buffer.misalignment),
                contents,
                writable: buffer.writer == Writer::Call || buffer.is_appended_to,
            }
        };
        Self(buffers.iter().map(allocate).collect())
    }

    /// Takes what a forward call left for a backward one.
    pub fn inherit(&mut self, forward: Self) {
        for theirs in forward.0.into_iter().filter(|it| matches!(it.operand, Operand::Out | Operand::Stats)) {
            if let Some(ours) = self.0.iter_mut().find(|it| it.operand == theirs.operand) {
                ours.contents = theirs.contents;
            }
        }
    }

    pub fn bytes(&mut self, operand: Operand, range: Range<u64>) -> Result<&mut [u8], String> {
        let allocation = self.0.iter_mut().find(|it| it.operand == operand);
        let bytes = allocation.and_then(|it| it.contents.get_mut(range.start as usize..range.end as usize));
        bytes.ok_or_else(|| format!("bytes {range:?} lie outside {operand:?}"))
    }

    fn encoded(&self, map: &plan::TensorMap) -> Result<[u8; 128], String> {
        if map.layout.strides[3] != 1 {
            return Err(format!("{map:?} needs contiguous rows"));
        }
        let axes = map.axes();
        let (rank, byte_strides, box_sizes) = (axes.rank, axes.byte_strides, axes.box_sizes);
        let (address, sizes) =
            (self.address(map.at.operand) + map.at.offset, axes.sizes.map(|size| size as u32));
        TensorMap { address, rank, byte_strides, sizes, box_sizes }.encode()
    }
}

impl Binder for Memory {
    fn address(&self, operand: Operand) -> u64 {
        self.0.iter().find(|it| it.operand == operand).map_or(0, |it| it.address)
    }

    fn encode(&self, map: &plan::TensorMap) -> sdpa_tune::Result<[u8; 128]> {
        Ok(self.encoded(map).expect("`run` has checked each map"))
    }
}

pub fn run(kernel: Kernel, launch: &plan::Launch, memory: &mut Memory, seed: u64) -> Result<(), String> {
    let plan::Kernel { arch, threads, shared_bytes, .. } = launch.kernel;
    if shared_bytes > arch.shared_bytes() {
        return Err(format!("{arch} runs no block of {shared_bytes} bytes of shared memory"));
    }
    for (_, value) in &launch.params.0 {
        if let Value::Map(map) = value {
            memory.encoded(map)?;
        }
    }
    let params = launch.params.pack(memory).map_err(|error| error.to_string())?;
    let describe = |it: &mut Allocation| Buffer {
        name: it.name.as_ptr(),
        memory: it.contents.as_mut_ptr(),
        address: it.address,
        bytes: it.contents.len() as u64,
        writable: it.writable,
    };
    let buffers: Vec<_> = memory.0.iter_mut().map(describe).collect();
    let starts_early = arch.has_dependent_launch();
    let grid = Grid { blocks: launch.blocks, threads, shared_bytes, starts_early, reaches_host: false };
    // SAFETY: `memory` is borrowed until the launch ends.
    unsafe { kernel.launch(grid, &params.bytes, &buffers, seed) }
}
