//! Hands a program's steps to the driver.

use std::{ffi::c_void, ptr, sync::Arc};

use cudarc::driver::sys;

use super::{
    Device, Function, Version,
    driver::{During, entry_point},
    entry_points::{self, LaunchAttribute, LaunchConfig, MapElement, TensorMapBytes},
};
use crate::{
    error::Result,
    plan::{Binder, Launch, PackedParams, Program, Step, TensorMap},
    problem::{DType, Operand},
};

/// A `CUstream`. Null is the default stream.
pub type RawStream = sys::CUstream;

/// The device address of each operand. One that is not set is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses([u64; Operand::COUNT]);

impl Default for Addresses {
    fn default() -> Self {
        Self([0; Operand::COUNT])
    }
}

impl Addresses {
    #[must_use]
    pub fn with(mut self, operand: Operand, address: u64) -> Self {
        self.set(operand, address);
        self
    }

    pub fn set(&mut self, operand: Operand, address: u64) {
        self.0[operand as usize] = address;
    }
}

impl FromIterator<(Operand, u64)> for Addresses {
    fn from_iter<I: IntoIterator<Item = (Operand, u64)>>(pairs: I) -> Self {
        pairs
            .into_iter()
            .fold(Self::default(), |addresses, (operand, address)| addresses.with(operand, address))
    }
}

/// Encoding needs a current context.
impl Binder for Addresses {
    fn address(&self, operand: Operand) -> u64 {
        self.0[operand as usize]
    }

    fn encode(&self, map: &TensorMap) -> Result<[u8; 128]> {
        let TensorMap { at, layout, .. } = map;
        let element = match layout.dtype {
            DType::F16 => MapElement::F16,
            DType::Bf16 => MapElement::Bf16,
            DType::F32 => MapElement::F32,
            DType::F8E4M3 | DType::F8E5M2 | DType::Bool => MapElement::U8,
            DType::I32 => MapElement::I32,
            DType::I64 | DType::U64 => MapElement::U64,
        };
        let (axes, steps) = (map.axes(), [1_u32; 5]);
        let address = self.address(at.operand) + at.offset;
        let (mut encoded, encode) =
            (TensorMapBytes([0; 128]), entry_point(|it| it.encode_tiled).during("finding the tensor maps")?);
        // SAFETY: the arrays have the lengths that the rank needs, and the address is not read.
        unsafe {
            encode(
                &mut encoded,
                element,
                axes.rank,
                address as *mut c_void,
                axes.sizes.as_ptr(),
                // The driver takes the innermost stride to be one element.
                axes.byte_strides[1..].as_ptr(),
                axes.box_sizes.as_ptr(),
                steps.as_ptr(),
                entry_points::NO_INTERLEAVE,
                entry_points::SWIZZLE_128_BYTES,
                entry_points::PROMOTE_128_BYTES,
                entry_points::FILL_WITH_ZEROS,
            )
        }
        .during(format_args!("encoding {map:?} at {address:#x}"))?;
        Ok(encoded.0)
    }
}

/// A program with its kernels loaded.
#[derive(Clone, Debug)]
pub struct Executable {
    device: Device,
    program: Arc<Program>,
    /// One for each launch, in order.
    functions: Vec<Arc<Function>>,
}

impl Executable {
    /// `function` gives each launch's kernel, loaded on `device`.
    pub fn new(
        device: &Device,
        program: impl Into<Arc<Program>>,
        function: impl FnMut(&Launch) -> Result<Arc<Function>>,
    ) -> Result<Self> {
        let program = program.into();
        let functions = program.launches().map(function).collect::<Result<_>>()?;
        Ok(Self { device: device.clone(), program, functions })
    }

    /// `cubin` gives each launch's machine code.
    pub fn load<B: AsRef<[u8]>>(
        device: &Device,
        program: impl Into<Arc<Program>>,
        mut cubin: impl FnMut(&Launch) -> Result<B>,
    ) -> Result<Self> {
        Self::new(device, program, |launch| {
            device.load(&launch.kernel, cubin(launch)?.as_ref()).map(Arc::new)
        })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    #[cfg(feature = "internals")]
    pub fn functions(&self) -> &[Arc<Function>] {
        &self.functions
    }

    /// Enqueues every step, without allocating, locking or waiting.
    ///
    /// # Safety
    /// `stream` belongs to the device's context, or to a green context within it. Each operand that the program
    /// uses has memory of the size and alignment that its problem states, valid until the steps have run.
    pub unsafe fn run(&self, stream: RawStream, addresses: &Addresses) -> Result<()> {
        let _current = self.device.enter_for(stream)?;
        let mut launched = 0;
        for step in &self.program.steps {
            match step {
                Step::Fill { words: 0, .. } => {}
                Step::Fill { at, words, value } => {
                    let address = addresses.address(at.operand) + at.offset;
                    let fill = entry_point(|it| it.fill_words).during("finding cuMemsetD32Async")?;
                    // SAFETY: the caller's promise.
                    unsafe { fill(address, *value, *words as usize, stream) }
                        .during(format_args!("filling {words} words of {:?}", at.operand))?;
                }
                Step::Launch(launch) => {
                    if launch.blocks > 0 {
                        let params = launch.params.pack(addresses);
                        let params = params.as_ref().map_err(Clone::clone)?;
                        // SAFETY: the caller's promise.
                        unsafe { self.launch(launch, &self.functions[launched], params, stream) }?;
                    }
                    launched += 1;
                }
            }
        }
        Ok(())
    }

    /// One `cuLaunchKernelEx` and nothing else.
    ///
    /// # Safety
    /// As for [`run`](Self::run). The device's context is current, and `function` and `params` are
    /// those of `launch`.
    pub unsafe fn launch(
        &self,
        launch: &Launch,
        function: &Function,
        params: &PackedParams,
        stream: RawStream,
    ) -> Result<()> {
        let (kernel, blocks) = (&launch.kernel, launch.blocks);
        // Earlier drivers cannot capture a dependent launch in a graph.
        let dependent =
            kernel.arch.has_dependent_launch() && self.device.driver_version() >= Version::new(12, 3);
        let config = LaunchConfig {
            grid: [blocks, 1, 1],
            block: [kernel.threads, 1, 1],
            shared_bytes: kernel.shared_bytes,
            stream,
            attributes: &LaunchAttribute::DEPENDENT,
            attribute_count: dependent.into(),
        };
        let launch = entry_point(|it| it.launch).during("finding cuLaunchKernelEx")?;
        let mut arguments = [params.bytes.as_ptr().cast_mut().cast::<c_void>()];
        // SAFETY: the kernel's one argument is the struct, which the driver copies before it returns.
        unsafe { launch(&config, function.handle(), arguments.as_mut_ptr(), ptr::null_mut()) }.during(
            format_args!(
                "launching {} as {blocks} blocks of {} threads with {} bytes of shared memory",
                kernel.name, kernel.threads, kernel.shared_bytes
            ),
        )
    }
}
