//! One runtime for each CUDA context. candle's devices on one GPU share its primary context.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Result};
use sdpa_tune::{Runtime, cudarc::driver::CudaContext};

use crate::from_core;

/// It has a lock of its own, so that a GPU that warms up holds up no other.
type Slot = Arc<Mutex<Option<Arc<Runtime>>>>;

/// Has `runtime` serve all later calls on its GPU, in place of one with the defaults.
///
/// ```no_run
/// use sdpa_tune_candle::{sdpa_tune::Runtime, set_runtime};
///
/// set_runtime(Runtime::builder().device(0).bundle("kernels.bundle").build()?);
/// # Ok::<(), sdpa_tune_candle::sdpa_tune::Error>(())
/// ```
pub fn set_runtime(runtime: impl Into<Arc<Runtime>>) {
    let runtime = runtime.into();
    let slot = slot_of(runtime.context());
    // Dropping a runtime waits for its compilers, so that comes after the lock is released.
    let _previous = lock(&slot).replace(runtime);
}

/// The runtime that serves `device`. If there is none yet, it is made with the defaults of
/// [`RuntimeBuilder`](sdpa_tune::RuntimeBuilder).
pub fn runtime(device: &Device) -> Result<Arc<Runtime>> {
    of_context(device.as_cuda_device()?.cuda_stream().context())
}

pub fn of_context(context: &Arc<CudaContext>) -> Result<Arc<Runtime>> {
    let slot = slot_of(context);
    let mut slot = lock(&slot);
    if let Some(runtime) = &*slot {
        return Ok(runtime.clone());
    }
    let runtime = Runtime::builder().context(context.clone()).build().map_err(from_core)?;
    Ok(slot.insert(Arc::new(runtime)).clone())
}

fn slot_of(context: &Arc<CudaContext>) -> Slot {
    static SLOTS: Mutex<Vec<(Arc<CudaContext>, Slot)>> = Mutex::new(Vec::new());
    let mut slots = lock(&SLOTS);
    let index = slots.iter().position(|(known, _)| known == context).unwrap_or_else(|| {
        slots.push((context.clone(), Slot::default()));
        slots.len() - 1
    });
    slots[index].1.clone()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
