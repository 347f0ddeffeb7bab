//! Plans, and their runs.

use std::ffi::{c_char, c_void};

use sdpa_tune::{
    Result,
    bindings::{Buffer, Planned},
};

use crate::{
    Runtime,
    status::{Status, free, give, guarded, hand_out, items, required, text},
};

/// A call with its kernels loaded. It keeps no state between runs, so any threads, streams and CUDA graphs may use
/// it at once, each with a workspace of its own.
pub struct Plan(Planned);

/// A buffer of device memory.
#[repr(C)]
pub struct Tensor {
    /// Such as "q", "page_table" or "workspace".
    pub name: *const c_char,
    /// Of its first element. With null, the tensor is not given.
    pub address: *const c_void,
    /// How many lie there, which must cover its shape and strides.
    pub bytes: usize,
}

unsafe fn plan(
    runtime: Option<&Runtime>,
    description: *const c_char,
    out: *mut *mut Plan,
    make: fn(&sdpa_tune::Runtime, &str) -> Result<Planned>,
) -> Status {
    // SAFETY: the library's terms.
    unsafe { hand_out(out, || make(&required(runtime, "runtime")?.0, text(description, "call")?).map(Plan)) }
}

/// Plans a call, which is a TOML table such as `{ dtype = "bf16", shape = [2, 32, 4096, 128], heads_k = 8,
/// heads_v = 8, causal = "top-left" }`. It never tunes, but may compile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_plan_call(
    runtime: Option<&Runtime>,
    call: *const c_char,
    out: *mut *mut Plan,
) -> Status {
    // SAFETY: the library's terms.
    unsafe { plan(runtime, call, out, |runtime, call| runtime.plan(&call.parse()?).map(Planned::Call)) }
}

/// Plans the making of a "schedule", for a call on a cache that has `schedule = true`. Of the other tensors, a run
/// reads only the lengths, starts and offsets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_plan_schedule(
    runtime: Option<&Runtime>,
    call: *const c_char,
    out: *mut *mut Plan,
) -> Status {
    // SAFETY: the library's terms.
    unsafe {
        plan(runtime, call, out, |runtime, call| {
            runtime.plan_scheduler(&call.parse()?).map(Planned::Schedule)
        })
    }
}

/// Plans the making of a "mask_summary" from the "mask", for a call that has `mask_prepared = true`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_plan_mask_scan(
    runtime: Option<&Runtime>,
    call: *const c_char,
    out: *mut *mut Plan,
) -> Status {
    // SAFETY: the library's terms.
    unsafe {
        plan(runtime, call, out, |runtime, call| {
            runtime.plan_mask_scan(&call.parse()?).map(Planned::MaskScan)
        })
    }
}

/// Plans the merging of partial results "outs" and "lses" into "out" and, if it is given, "lse". The call is such
/// as `{ dtype = "bf16", shape = [parts, batch, heads, rows, dim] }`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_plan_merge(
    runtime: Option<&Runtime>,
    call: *const c_char,
    out: *mut *mut Plan,
) -> Status {
    // SAFETY: the library's terms.
    unsafe { plan(runtime, call, out, Planned::merge) }
}

/// Does nothing with null. Runs and graphs that it has enqueued are not affected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_plan_free(plan: *mut Plan) {
    // SAFETY: the library's terms.
    unsafe { free(plan) }
}

/// The least size of a tensor, such as the "workspace". It is 0 if the call has no such tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_plan_bytes(
    plan: Option<&Plan>,
    name: *const c_char,
    out: *mut usize,
) -> Status {
    // SAFETY: the library's terms.
    guarded(|| unsafe { give(out, required(plan, "plan")?.0.bytes_of(text(name, "name")?)? as usize) })
}

/// Enqueues the plan on a `CUstream` or `cudaStream_t`, where null is the legacy default stream. What it writes must
/// overlap no other tensor.
///
/// It checks the tensors' names, sizes and alignment, and enqueues nothing if one fails. It does not allocate,
/// compile or wait, leaves the thread's context as it was, and can be captured in a CUDA graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_plan_run(
    plan: Option<&Plan>,
    stream: *mut c_void,
    tensors: *const Tensor,
    count: usize,
) -> Status {
    // SAFETY: the library's terms, and the caller's promise.
    guarded(|| unsafe {
        let buffer = |it: &Tensor| {
            Ok(Buffer { name: text(it.name, "name")?, address: it.address.addr() as u64, bytes: it.bytes })
        };
        required(plan, "plan")?.0.run(stream, items(tensors, count, "tensors")?.iter().map(buffer))
    })
}
