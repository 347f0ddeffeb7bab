//! A GPU, and kernels loaded on it.

use std::{ffi::CString, mem::ManuallyDrop, ptr, sync::Arc};

use cudarc::driver::{
    CudaContext, result,
    sys::{self, CUdevice_attribute, CUdevice_attribute_enum::*, CUfunction_attribute},
};

use super::{
    Compiler, RawStream, Version,
    driver::{self, During, RelaxedCapture, RestoreContext},
};
use crate::{
    arch::{Arch, Capability, Target},
    error::{Result, ensure, error},
    plan::Kernel,
};

const ASKING: &str = "asking for the GPU's properties";
/// Null and `CU_STREAM_LEGACY`. A green context has no `CU_STREAM_PER_THREAD`.
const DEFAULT_STREAMS: [usize; 2] = [0, 1];

/// A context on a GPU, cheap to clone. No call here changes the thread's current context.
#[derive(Clone, Debug)]
pub struct Device(Arc<Opened>);

#[derive(Debug)]
struct Opened {
    context: ManuallyDrop<Arc<CudaContext>>,
    name: String,
    target: Target,
    driver: Version,
}

impl Drop for Opened {
    fn drop(&mut self) {
        let _restore = RestoreContext::save();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.context) };
    }
}

impl Device {
    /// How many GPUs this process can see.
    pub fn count() -> Result<usize> {
        driver::start()?;
        Ok(result::device::get_count().during("counting the GPUs")? as usize)
    }

    /// The architecture whose kernels a GPU runs. This makes no context.
    pub fn arch_of(ordinal: usize) -> Result<Arch> {
        let count = Self::count()?;
        ensure!(
            ordinal < count,
            Unavailable,
            "there is no GPU {ordinal}, as {count} are visible; see CUDA_VISIBLE_DEVICES"
        );
        arch(result::device::get(ordinal as i32).during(ASKING)?)
    }

    /// The primary context of a GPU, which the CUDA runtime and PyTorch use too.
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::arch_of(ordinal)?;
        let _restore = RestoreContext::save()?;
        let _relaxed = RelaxedCapture::enter()?;
        Self::of_context(CudaContext::new(ordinal).during(format_args!("opening GPU {ordinal}"))?)
    }

    /// A context that its owner keeps.
    ///
    /// # Safety
    /// It is alive for as long as the result and its clones.
    pub unsafe fn of_raw_context(context: sys::CUcontext) -> Result<Self> {
        ensure!(!context.is_null(), Invalid, "the context is null; give a CUcontext, or a GPU's ordinal");
        let (count, mut device, mut flags, mut is_active) = (Self::count()?, 0, 0, 0);
        let _restore = RestoreContext::save()?;
        // SAFETY: the caller's promise, and the pointers are to locals.
        unsafe {
            sys::cuCtxSetCurrent(context).during("switching to the given context")?;
            sys::cuCtxGetDevice(&mut device).during(ASKING)?;
            sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active).during(ASKING)?;
        }
        let ordinal = (0..count).find(|&it| result::device::get(it as i32) == Ok(device)).unwrap_or(0);
        // Only the primary one is known to have green contexts. Opening an idle one would take its memory.
        let primary = (is_active != 0).then(|| Self::open(ordinal)).transpose()?;
        if let Some(primary) = primary.filter(|it| it.context().cu_ctx() == context) {
            return Ok(primary);
        }
        // SAFETY: the caller's promise.
        let wrapped = unsafe { CudaContext::from_raw_context(ordinal, device, context) }.during(ASKING)?;
        // Dropping the last one would destroy the context.
        std::mem::forget(wrapped.clone());
        Self::of_context(wrapped)
    }

    pub fn of_context(context: Arc<CudaContext>) -> Result<Self> {
        let driver = driver::start()?;
        let sm_count = attribute(context.cu_device(), CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let target = Target { arch: arch(context.cu_device())?, sm_count };
        let name = context.name().during(ASKING)?;
        Ok(Self(Arc::new(Opened { context: ManuallyDrop::new(context), name, target, driver })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn target(&self) -> Target {
        self.0.target
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.0.context
    }

    pub fn driver_version(&self) -> Version {
        self.0.driver
    }

    /// Free and total memory, in bytes.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let _current = self.enter()?;
        let (free, total) = result::mem_get_info().during("asking for the GPU's free memory")?;
        Ok((free as u64, total as u64))
    }

    /// An NVRTC that knows this device, and whose cubins its driver runs.
    pub fn compiler(&self) -> Result<&'static Compiler> {
        Compiler::for_gpu(self.target().arch)
    }

    /// Makes this the thread's context until the result is dropped.
    pub fn enter(&self) -> Result<RestoreContext> {
        // SAFETY: `self` keeps the context alive.
        unsafe { RestoreContext::switch_to(self.context().cu_ctx(), || false) }
    }

    /// Like [`enter`](Self::enter), for work on `stream`. A default stream is that of the thread's context, so
    /// a green context stays current: it has the primary one's memory and kernels, and only some of its SMs.
    pub(super) fn enter_for(&self, stream: RawStream) -> Result<RestoreContext> {
        let serves = || DEFAULT_STREAMS.contains(&stream.addr()) && self.is_green_context_current();
        // SAFETY: `self` keeps the context alive.
        unsafe { RestoreContext::switch_to(self.context().cu_ctx(), serves) }
    }

    /// Whether the thread's context is a part of this one.
    fn is_green_context_current(&self) -> bool {
        let calls = driver::entry_point(|it| it.green_context_of.zip(it.current_device)).ok();
        let Some((green_context_of, current_device)) = calls.filter(|_| self.context().is_primary()) else {
            return false;
        };
        let (mut green, mut device) = (ptr::null_mut(), 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            green_context_of(ptr::null_mut(), &mut green).result().is_ok()
                && !green.is_null()
                && current_device(&mut device).result().is_ok()
                && device == self.context().cu_device()
        }
    }

    /// Loads the cubin of `kernel`, also while a graph is being captured.
    pub fn load(&self, kernel: &Kernel, cubin: &[u8]) -> Result<Function> {
        let (name, arch, driver) = (kernel.name, self.target().arch, self.driver_version());
        ensure!(
            kernel.arch == arch,
            Invalid,
            "{name} is built for {}, and {} is {arch}",
            kernel.arch,
            self.name()
        );
        ensure!(cubin.starts_with(b"\x7fELF"), Invalid, "the code of {name} is no cubin; build it again");
        let entry =
            CString::new(name).map_err(|_| error!(Invalid, "the kernel name {name:?} has a zero byte"))?;
        let _current = self.enter()?;
        let _relaxed = RelaxedCapture::enter()?;
        // SAFETY: the bytes are a whole cubin, from NVRTC or checked against its checksum.
        let module = unsafe { result::module::load_data(cubin.as_ptr().cast()) }
            .during(format_args!("loading {name} for {arch} under a CUDA {driver} driver"))?;
        let mut function = Function { device: self.clone(), module: Some(module), handle: ptr::null_mut() };
        // SAFETY: the module was just loaded.
        function.handle =
            unsafe { result::module::get_function(module, entry) }.during(format_args!("finding {name}"))?;
        // In percent of the most shared memory; -1 leaves it to the driver.
        let carve_out = if kernel.wants_l1 { -1 } else { 100 };
        for (attribute, value) in [
            (
                CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                kernel.shared_bytes as i32,
            ),
            (CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, carve_out),
        ] {
            // SAFETY: the function belongs to that module.
            unsafe { sys::cuFuncSetAttribute(function.handle, attribute, value) }
                .during(format_args!("giving {name} {} bytes of shared memory", kernel.shared_bytes))?;
        }
        Ok(function)
    }
}

fn attribute(device: sys::CUdevice, attribute: CUdevice_attribute) -> Result<u32> {
    // SAFETY: the handle is the driver's.
    Ok(unsafe { result::device::get_attribute(device, attribute) }.during(ASKING)? as u32)
}

fn arch(device: sys::CUdevice) -> Result<Arch> {
    Arch::of_device(Capability {
        major: attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        minor: attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        is_integrated: attribute(device, CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        shared_bytes: attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
    })
}

/// A kernel on a device. Dropping it unloads it, so it must outlive every graph that launches it.
#[derive(Debug)]
pub struct Function {
    device: Device,
    /// What to unload.
    module: Option<sys::CUmodule>,
    handle: sys::CUfunction,
}

// SAFETY: any thread may use a module and its functions.
unsafe impl Send for Function {}
// SAFETY: as above, and nothing changes them after loading.
unsafe impl Sync for Function {}

impl Function {
    /// Leaves the kernel loaded for as long as its context lives, for graphs that we cannot see.
    pub fn never_unloaded(mut self) -> Self {
        self.module = None;
        self
    }

    pub fn handle(&self) -> sys::CUfunction {
        self.handle
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        if let Some(module) = self.module {
            let _guards = (self.device.enter(), RelaxedCapture::enter());
            // SAFETY: the module is ours, and not used again.
            let _ = unsafe { result::module::unload(module) };
        }
    }
}
