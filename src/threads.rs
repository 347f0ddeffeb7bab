//! What threads share.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

/// Every guarded value of this crate is whole at every moment, so a panic elsewhere spoils none.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Those that this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}
