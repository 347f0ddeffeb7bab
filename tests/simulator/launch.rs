//! The part of the driver: memory, tensor maps and launches, with the checks that it makes.

use std::{
    ffi::{CString, c_char},
    ops::Range,
};

use sdpa_tune::internals::{
    plan::{self, Binder, Role, Value},
    verify::{Contents, Writer},
};

pub type KernelEntry = unsafe extern "C" fn(params: *const u8);
pub type MachineEntry =
    unsafe extern "C" fn(launch: *const Launch, message: *mut u8, capacity: usize) -> usize;

/// More would only repeat the interleavings that this many give.
const RESIDENT_BLOCKS: u32 = 3;

// These three match the structs of the same names in `machine/state.h`.
#[repr(C)]
struct Buffer {
    name: *const c_char,
    memory: *mut u8,
    address: u64,
    bytes: u64,
    writable: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct TensorMap {
    signature: [u8; 8],
    address: u64,
    byte_strides: [u64; 4],
    sizes: [u32; 4],
    box_rows: u32,
    unused: [u32; 15],
}

#[repr(C)]
pub struct Launch {
    kernel: KernelEntry,
    params: *const u8,
    buffers: *const Buffer,
    seed: u64,
    buffer_count: u32,
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    resident_blocks: u32,
    starts_early: bool,
}

struct Allocation {
    role: Role,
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
                role: buffer.role,
                name: CString::new(format!("{:?}", buffer.role)).expect("no role has a zero in its name"),
                // In the middle of a range of 2^44 bytes, and aligned no better than promised.
                address: ((2 * buffer.role as u64 + 3) << 43) + 16 + u64::from(buffer.misalignment),
                contents,
                writable: buffer.writer == Writer::Call,
            }
        };
        Self(buffers.iter().map(allocate).collect())
    }

    /// Takes what a forward call left for a backward one.
    pub fn inherit(&mut self, forward: Self) {
        for theirs in forward.0.into_iter().filter(|it| matches!(it.role, Role::Out | Role::Stats)) {
            if let Some(ours) = self.0.iter_mut().find(|it| it.role == theirs.role) {
                ours.contents = theirs.contents;
            }
        }
    }

    pub fn bytes(&mut self, role: Role, range: Range<u64>) -> Result<&mut [u8], String> {
        let allocation = self.0.iter_mut().find(|it| it.role == role);
        let bytes = allocation.and_then(|it| it.contents.get_mut(range.start as usize..range.end as usize));
        bytes.ok_or_else(|| format!("bytes {range:?} lie outside {role:?}"))
    }

    /// The limits of `cuTensorMapEncodeTiled`.
    fn check(&self, map: &plan::TensorMap) -> Result<(), String> {
        let [batch, head, row, _] = map.layout.byte_strides();
        let rules = [
            (self.address(map.role).is_multiple_of(16), "an address aligned to 16 bytes"),
            (
                [batch, head, row].iter().all(|it| it % 16 == 0 && it >> 40 == 0),
                "strides of 16 n bytes, below 2^40",
            ),
            (map.layout.strides[3] == 1, "contiguous rows"),
            (!map.layout.is_empty(), "no empty axis"),
            ((1..=256).contains(&map.box_rows), "a box of 1 to 256 rows"),
        ];
        rules
            .iter()
            .find(|(holds, _)| !holds)
            .map_or(Ok(()), |(_, rule)| Err(format!("{map:?} needs {rule}")))
    }
}

impl Binder for Memory {
    fn address(&self, role: Role) -> u64 {
        self.0.iter().find(|it| it.role == role).map_or(0, |it| it.address)
    }

    fn encode(&self, map: &plan::TensorMap) -> sdpa_tune::Result<[u8; 128]> {
        let (mut byte_strides, mut sizes) = (map.layout.byte_strides(), map.layout.sizes);
        byte_strides.reverse();
        sizes.reverse();
        let (address, box_rows) = (self.address(map.role), map.box_rows);
        let map =
            TensorMap { signature: *b"tensor m", address, byte_strides, sizes, box_rows, unused: [0; 15] };
        // SAFETY: the struct is 128 bytes of integers, with no padding.
        Ok(unsafe { std::mem::transmute::<TensorMap, [u8; 128]>(map) })
    }
}

pub fn run(
    machine: MachineEntry,
    kernel: KernelEntry,
    launch: &plan::Launch,
    memory: &mut Memory,
    seed: u64,
) -> Result<(), String> {
    let plan::Kernel { arch, threads, shared_bytes, .. } = launch.kernel;
    if !(1..=1024).contains(&threads) || threads % 32 != 0 || shared_bytes > arch.shared_bytes() {
        return Err(format!(
            "{arch} runs no block of {threads} threads and {shared_bytes} bytes of shared memory"
        ));
    }
    for (_, value) in &launch.params.0 {
        if let Value::Map(map) = value {
            memory.check(map)?;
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
    let launch = Launch {
        kernel,
        params: params.bytes.as_ptr(),
        buffers: buffers.as_ptr(),
        seed,
        buffer_count: buffers.len() as u32,
        blocks: launch.blocks,
        threads,
        shared_bytes,
        resident_blocks: RESIDENT_BLOCKS,
        starts_early: arch.has_dependent_launch(),
    };
    let mut message = [0; 4096];
    // SAFETY: all that `launch` points to outlives the call, and the machine checks each access.
    match unsafe { machine(&launch, message.as_mut_ptr(), message.len()) } {
        0 => Ok(()),
        length => Err(String::from_utf8_lossy(&message[..length]).into_owned()),
    }
}
