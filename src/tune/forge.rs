//! Compiles ahead of the GPUs: each distinct kernel once, and none that would come too late.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use super::build::{Built, Toolchain};
use crate::{
    cuda::Cubin,
    error::Result,
    plan::{Kernel, Launch, Program},
};

type Cell = Arc<OnceLock<Result<Arc<Cubin>>>>;

pub struct Forge<'a> {
    toolchain: Toolchain<'a>,
    /// Every kernel that some thread has started on.
    cells: Mutex<HashMap<Kernel, Cell>>,
    /// How long the slower of the latest kernels took.
    pace: Mutex<Duration>,
}

/// The guarded values here are whole at every moment, so a panic elsewhere spoils none.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> Forge<'a> {
    pub fn new(toolchain: Toolchain<'a>) -> Self {
        Self { toolchain, cells: Mutex::default(), pace: Mutex::default() }
    }

    /// Compiles the kernel, unless another thread has started on it or it would be ready too late.
    pub fn compile_ahead(&self, launch: &Launch, needed_by: Option<Instant>) {
        let is_started = lock(&self.cells).contains_key(&launch.kernel);
        if !is_started && needed_by.is_none_or(|moment| self.could_compile_by(moment)) {
            // Whoever needs the kernel gets the error.
            let _ = self.cubin(launch);
        }
    }

    /// NVRTC cannot be interrupted, so this is asked beforehand.
    pub fn could_compile_by(&self, moment: Instant) -> bool {
        Instant::now() + *lock(&self.pace) < moment
    }

    /// Whether [`build`](Self::build) would return at once.
    pub fn is_ready(&self, program: &Program) -> bool {
        let cells = lock(&self.cells);
        program.launches().all(|launch| cells.get(&launch.kernel).is_some_and(|cell| cell.get().is_some()))
    }

    /// Waits for kernels that are under way, and compiles any that are not.
    pub fn build(&self, program: &Arc<Program>) -> Result<Built> {
        Built::new(program, |launch| self.cubin(launch))
    }

    fn cubin(&self, launch: &Launch) -> Result<Arc<Cubin>> {
        let cell = lock(&self.cells).entry(launch.kernel.clone()).or_default().clone();
        let compile = || {
            let (Toolchain { compiler, cache }, start) = (self.toolchain, Instant::now());
            let cubin = cache.cubin(compiler, launch).map(Arc::new);
            let mut pace = lock(&self.pace);
            *pace = start.elapsed().max(pace.mul_f64(0.9));
            cubin
        };
        cell.get_or_init(compile).clone()
    }
}
