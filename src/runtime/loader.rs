//! Gets a kernel onto the device, from memory, the bundle, the disk cache or NVRTC.

use std::{
    sync::{Arc, Mutex, OnceLock, PoisonError, RwLock},
    thread,
};

use foldhash::HashMap;

use crate::{
    bundle::{Bundle, spell_constants},
    cache::{Cache, background},
    cuda::{Compiler, Device, Function, Places},
    error::{Result, error},
    plan::{Kernel, Launch, Program, distinct_launches},
    problem::Problem,
    threads::lock,
};

pub(super) struct Loader {
    device: Device,
    bundle: Bundle,
    cache: Arc<Cache>,
    /// For the kernels that no call needs yet.
    spare_threads: usize,
    nvrtc: Places,
    /// A failure is kept too: the search starts processes, and a decode loop would repeat it.
    compiler: OnceLock<Result<&'static Compiler>>,
    /// A slot is locked while its kernel is made, so that other kernels need not wait.
    slots: RwLock<HashMap<Kernel, Arc<Slot>>>,
}

type Slot = Mutex<Option<Arc<Function>>>;

impl Loader {
    pub fn new(device: Device, bundle: Bundle, cache: Cache, nvrtc: Places) -> Self {
        let (compiler, slots) = Default::default();
        Self { device, bundle, cache: Arc::new(cache), spare_threads: 0, nvrtc, compiler, slots }
    }

    pub fn compile_ahead_on(&mut self, spare_threads: usize) {
        self.spare_threads = spare_threads;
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

    /// Compiles side by side those of the program's kernels that are not at hand. If there are any, it first sets
    /// those of the kinds that may come `later` compiling. What fails here fails again in [`function`](Self::function).
    pub fn prepare(&self, program: &Program, later: impl FnOnce() -> Vec<Vec<Arc<Program>>>) {
        if program.launches().all(|launch| self.is_at_hand(launch)) {
            return;
        }
        let Ok(compiler) = *self.compiler() else { return };
        let mut lacking = distinct_launches([program]);
        lacking.retain(|launch| !self.is_at_hand(launch));
        let later = if self.spare_threads > 0 { later() } else { Vec::new() };
        let ahead = later.iter().map(|kind| {
            let mut ahead = distinct_launches(kind.iter().map(Arc::as_ref));
            ahead
                .retain(|it| lacking.iter().all(|launch| launch.kernel != it.kernel) && !self.bundle.has(it));
            ahead.into_iter().cloned().collect()
        });
        background::start(&self.cache, compiler, ahead.collect(), self.spare_threads);
        if lacking.len() > 1 {
            thread::scope(|scope| {
                for launch in lacking {
                    let _ = background::compiling_thread()
                        .spawn_scoped(scope, || self.cache.add(compiler, launch));
                }
            });
        }
    }

    fn compiler(&self) -> &Result<&'static Compiler> {
        self.compiler.get_or_init(|| Compiler::for_gpu_in(self.device.target().arch, &self.nvrtc))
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

impl Drop for Loader {
    fn drop(&mut self) {
        background::stop(&self.cache);
    }
}
