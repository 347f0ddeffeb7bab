//! Hands a launch to the machine. The `repr(C)` structs match those of `machine/state.h`.

use std::ffi::c_char;

use crate::Kernel;

pub type KernelEntry = unsafe extern "C" fn(params: *const u8);
pub type MachineEntry =
    unsafe extern "C" fn(launch: *const Launch, message: *mut u8, capacity: usize) -> usize;

/// More would only repeat the interleavings that this many give.
const RESIDENT_BLOCKS: u32 = 3;

/// Device memory. No two are within the same aligned 2^44 bytes.
#[repr(C)]
pub struct Buffer {
    pub name: *const c_char,
    pub memory: *mut u8,
    pub address: u64,
    pub bytes: u64,
    pub writable: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether it may start before the previous kernel has finished.
    pub starts_early: bool,
    /// Whether an address outside the buffers may be one of this process.
    pub reaches_host: bool,
}

#[repr(C)]
pub struct Launch {
    kernel: KernelEntry,
    params: *const u8,
    buffers: *const Buffer,
    seed: u64,
    buffer_count: u32,
    resident_blocks: u32,
    grid: Grid,
}

/// Axes go from the innermost outwards. Those past the rank have a size of 1.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap {
    pub address: u64,
    pub rank: u32,
    /// The first is the size of an element.
    pub byte_strides: [u64; 5],
    pub sizes: [u32; 5],
    pub box_sizes: [u32; 5],
}

impl TensorMap {
    /// Within the limits of `cuTensorMapEncodeTiled`.
    pub fn encode(&self) -> Result<[u8; 128], String> {
        let rules = [
            (self.address != 0 && self.address.is_multiple_of(16), "an address aligned to 16 bytes"),
            (
                self.byte_strides[1..].iter().all(|it| it % 16 == 0 && it >> 40 == 0),
                "strides of 16 n bytes, below 2^40",
            ),
            (!self.sizes.contains(&0), "no empty axis"),
            (self.box_sizes.iter().all(|size| (1..=256).contains(size)), "a box of 1 to 256 on each axis"),
            (
                u64::from(self.box_sizes[0]) * self.byte_strides[0] == 128 && self.box_sizes[3..] == [1, 1],
                "a box of three axes, with rows of 128 bytes",
            ),
        ];
        if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
            return Err(format!("{self:?} needs {rule}"));
        }
        let mut fields = b"tensor m".to_vec();
        fields.extend([self.address].iter().chain(&self.byte_strides).flat_map(|it| it.to_ne_bytes()));
        fields.extend(
            self.sizes.iter().chain(&self.box_sizes).chain([&self.rank]).flat_map(|it| it.to_ne_bytes()),
        );
        Ok(std::array::from_fn(|at| fields.get(at).copied().unwrap_or(0)))
    }
}

impl Kernel {
    /// Runs the kernel to its end, or to the first fault.
    ///
    /// # Safety
    /// Each buffer's memory is valid, and so is whatever else a grid that reaches the host is pointed at.
    pub unsafe fn launch(
        &self,
        grid: Grid,
        params: &[u8],
        buffers: &[Buffer],
        seed: u64,
    ) -> Result<(), String> {
        #[repr(align(64))]
        struct Params([u8; 4096]);

        if !(1..=1024).contains(&grid.threads) || !grid.threads.is_multiple_of(32) {
            return Err(format!("no block has {} threads", grid.threads));
        }
        let mut aligned = Params([0; 4096]);
        aligned.0[..self.params_bytes].copy_from_slice(&params[..self.params_bytes]);
        let launch = Launch {
            kernel: self.entry,
            params: aligned.0.as_ptr(),
            buffers: buffers.as_ptr(),
            seed,
            buffer_count: buffers.len() as u32,
            resident_blocks: RESIDENT_BLOCKS,
            grid,
        };
        let mut message = [0; 4096];
        // SAFETY: all that `launch` points to outlives the call, and the machine checks each access.
        match unsafe { (self.machine)(&launch, message.as_mut_ptr(), message.len()) } {
            0 => Ok(()),
            length => Err(String::from_utf8_lossy(&message[..length]).into_owned()),
        }
    }
}
