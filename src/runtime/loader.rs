//! Gets a kernel onto the device, from memory, the bundle, the disk cache or NVRTC.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use foldhash::HashMap;

use crate::{
    bundle::{Bundle, Identity},
    cache::Cache,
    cuda::{Compiler, Device, Function},
    error::{Error, Result, error},
    plan::{Kernel, Launch, Program},
};

pub(super) struct Loader {
    device: Device,
    bundle: Bundle,
    cache: Cache,
    /// A failure is kept too: the search starts processes, and a decode loop would repeat it.
    compiler: OnceLock<Result<&'static Compiler>>,
    /// A slot is locked while its kernel is made, so that other kernels need not wait.
    slots: RwLock<HashMap<Kernel, Arc<Slot>>>,
}

type Slot = Mutex<Option<Arc<Function>>>;

impl Loader {
    pub fn new(device: Device, bundle: Bundle, cache: Cache) -> Self {
        Self { device, bundle, cache, compiler: OnceLock::new(), slots: RwLock::default() }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn has_bundled(&self, program: &Program) -> bool {
        program.launches().all(|launch| self.bundle.cubin(launch).is_some())
    }

    /// Whether there is no NVRTC, and the bundle has the kernel from no release.
    pub fn is_out_of_reach(&self, launch: &Launch) -> bool {
        let is_listed = || self.bundle.cubin(launch).is_some() || self.bundle.has_outdated(launch);
        // In this order, as a bundled kernel must not start the search for NVRTC.
        !is_listed() && self.compiler().is_err()
    }

    fn compiler(&self) -> &Result<&'static Compiler> {
        self.compiler.get_or_init(|| self.device.compiler())
    }

    pub fn function(&self, launch: &Launch) -> Result<Arc<Function>> {
        let known = self.slots.read().unwrap_or_else(PoisonError::into_inner).get(&launch.kernel).cloned();
        let slot = known.unwrap_or_else(|| {
            let mut slots = self.slots.write().unwrap_or_else(PoisonError::into_inner);
            slots.entry(launch.kernel.clone()).or_default().clone()
        });
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        match &*slot {
            Some(function) => Ok(function.clone()),
            None => Ok(slot.insert(Arc::new(self.load(launch)?.never_unloaded())).clone()),
        }
    }

    fn load(&self, launch: &Launch) -> Result<Function> {
        let kernel = &launch.kernel;
        if let Some(cubin) = self.bundle.cubin(launch) {
            match self.device.load(kernel, cubin) {
                // As when the bundle's NVRTC was a major version ahead of this driver.
                Err(cause) if self.compiler().is_ok() => {
                    tracing::warn!("compiling in place of the bundle's: {cause}")
                }
                loaded => return loaded,
            }
        }
        let compiler = self.compiler().as_ref().map_err(|cause| self.cannot_compile(launch, cause))?;
        tracing::info!("getting {} from the cache or NVRTC: {}", kernel.name, Identity::of(launch).constants);
        self.device.load(kernel, &self.cache.cubin(compiler, launch)?.bytes)
    }

    fn cannot_compile(&self, launch: &Launch, cause: &Error) -> Error {
        let Identity { arch, name, constants } = Identity::of(launch);
        let remedy = if self.bundle.has_outdated(launch) {
            "has it from another release; run `sdpa-tune bundle --upgrade` on it"
        } else if self.bundle.listings().next().is_some() {
            "lacks it; add this shape with `sdpa-tune bundle`"
        } else {
            return cause.clone();
        };
        error!(
            Unavailable,
            "this call needs {name} for {arch} ({constants}). The bundle {remedy}. Compiling failed: {cause}"
        )
    }
}
