//! Device memory. An allocation has an address that no pointer has, and every access to it is checked.
//! Any other address is the process's own, as those of PyTorch's CPU tensors are.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use cudarc::driver::sys::CUresult::CUDA_ERROR_ILLEGAL_ADDRESS;

use super::{Outcome, failure, give, require, require_context, streams::enqueue};
use crate::Buffer;

/// Each allocation lies in the middle of a range of this many bits.
const RANGE_BITS: u32 = 44;
/// The first range above all that a process can map.
const FIRST_RANGE: u64 = 1 << (57 - RANGE_BITS);

/// By the number of their range.
type Allocations = BTreeMap<u64, Vec<u8>>;

fn allocations() -> MutexGuard<'static, Allocations> {
    static ALLOCATIONS: Mutex<Allocations> = Mutex::new(BTreeMap::new());
    ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn start_of(range: u64) -> u64 {
    (2 * range + 1) << (RANGE_BITS - 1)
}

/// Nothing is freed meanwhile.
pub fn with_buffers<T>(body: impl FnOnce(&[Buffer]) -> T) -> T {
    let describe = |(&range, contents): (&u64, &mut Vec<u8>)| Buffer {
        name: c"an allocation".as_ptr(),
        memory: contents.as_mut_ptr(),
        address: start_of(range),
        bytes: contents.len() as u64,
        writable: true,
    };
    let mut allocations = allocations();
    body(&allocations.iter_mut().map(describe).collect::<Vec<_>>())
}

/// Where the host has those bytes.
fn on_host(address: u64, bytes: usize) -> Outcome<*mut u8> {
    let range = address >> RANGE_BITS;
    let found = match allocations().get_mut(&range) {
        None => (address != 0 && range < FIRST_RANGE).then_some(address as *mut u8),
        Some(contents) => {
            let rest = contents.get_mut(address.wrapping_sub(start_of(range)) as usize..);
            rest.filter(|rest| bytes <= rest.len()).map(<[u8]>::as_mut_ptr)
        }
    };
    let reason = || format!("{bytes} bytes at {address:#x} are not within an allocation");
    found.ok_or_else(|| failure(CUDA_ERROR_ILLEGAL_ADDRESS, reason()))
}

/// # Safety
/// An address of the host stays valid until the copy has run.
unsafe fn copy(to: u64, from: u64, bytes: usize, stream: usize) -> Outcome {
    enqueue(stream, move || {
        // SAFETY: the caller's promise.
        unsafe { on_host(to, bytes)?.copy_from(on_host(from, bytes)?, bytes) };
        Ok(())
    })
}

entry_points! {
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize) {
        require_context()?;
        require(bytes > 0, "a size above zero")?;
        let mut allocations = allocations();
        let range = allocations.last_key_value().map_or(FIRST_RANGE, |(last, _)| last + 1);
        // NaN in every float format.
        allocations.insert(range, vec![0xff; bytes]);
        give(address, start_of(range))
    }
    fn cuMemFree_v2(address: u64) {
        require(allocations().remove(&(address >> RANGE_BITS)).is_some(), "the address of an allocation")
    }
    fn cuMemsetD8Async(address: u64, byte: u8, bytes: usize, stream: usize) {
        enqueue(stream, move || on_host(address, bytes).map(|to| to.write_bytes(byte, bytes)))
    }
    fn cuMemsetD32Async(address: u64, word: u32, words: usize, stream: usize) {
        require(address.is_multiple_of(4), "an address aligned to 4 bytes")?;
        let fill = move |to: *mut u8| std::slice::from_raw_parts_mut(to.cast(), words).fill(word);
        enqueue(stream, move || on_host(address, 4 * words).map(fill))
    }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) { copy(to, from, bytes, stream) }
    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) { copy(to, from, bytes, stream) }
}
