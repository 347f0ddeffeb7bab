//! Gets a kernel onto the device, from memory, the bundle, the disk cache or NVRTC.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};

use foldhash::HashMap;

use crate::{
    bundle::{Bundle, spell_constants},
    cache::Cache,
    cuda::{Compiler, Device, Function},
    error::{Result, error},
    plan::{Kernel, Launch},
    problem::Problem,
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

    pub fn stop_compiling(&mut self) {
        let refusal = error!(Unavailable, "misses are set to fail (OnMiss::Fail, or SDPA_TUNE_ON_MISS=fail)");
        self.compiler = OnceLock::from(Err(refusal));
    }

    /// Whether the kernel is loaded or bundled.
    pub fn is_at_hand(&self, launch: &Launch) -> bool {
        self.slot(&launch.kernel).is_some_and(|slot| lock(&slot).is_some()) || self.bundle.has(launch)
    }

    /// Whether the kernel is not at hand, cannot be compiled, and is in the bundle from no release.
    pub fn is_out_of_reach(&self, launch: &Launch) -> bool {
        // In this order, as a bundled kernel must not start the search for NVRTC.
        !self.is_at_hand(launch) && !self.bundle.has_outdated(launch) && self.compiler().is_err()
    }

    fn compiler(&self) -> &Result<&'static Compiler> {
        self.compiler.get_or_init(|| self.device.compiler())
    }

    fn slot(&self, kernel: &Kernel) -> Option<Arc<Slot>> {
        self.slots.read().unwrap_or_else(PoisonError::into_inner).get(kernel).cloned()
    }

    /// `problem` is for the error of a miss.
    pub fn function(&self, launch: &Launch, problem: &Problem) -> Result<Arc<Function>> {
        let slot = self.slot(&launch.kernel).unwrap_or_else(|| {
            let mut slots = self.slots.write().unwrap_or_else(PoisonError::into_inner);
            slots.entry(launch.kernel.clone()).or_default().clone()
        });
        let mut slot = lock(&slot);
        match &*slot {
            Some(function) => Ok(function.clone()),
            None => Ok(slot.insert(Arc::new(self.load(launch, problem)?.never_unloaded())).clone()),
        }
    }

    fn load(&self, launch: &Launch, problem: &Problem) -> Result<Function> {
        let kernel = &launch.kernel;
        if let Some(cubin) = self.bundle.cubin(launch)? {
            match self.device.load(kernel, &cubin) {
                // As when the bundle's NVRTC was a major version ahead of this driver.
                Err(cause) if self.compiler().is_ok() => {
                    tracing::warn!("compiling in place of the bundle's: {cause}")
                }
                Err(cause) => {
                    self.bundle.check_driver(kernel.arch, self.device.driver_version())?;
                    return Err(cause);
                }
                loaded => return loaded,
            }
        }
        let compiler = self.compiler().as_ref().map_err(|cause| self.bundle.miss(launch, problem, cause))?;
        tracing::info!("getting {} from the cache or NVRTC: {}", kernel.name, spell_constants(kernel));
        self.device.load(kernel, &self.cache.cubin(compiler, launch)?.bytes)
    }
}

fn lock(slot: &Slot) -> MutexGuard<'_, Option<Arc<Function>>> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}
