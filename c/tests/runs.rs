//! The exported functions called from Rust, where allocations can be counted.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    ffi::{CStr, c_char},
    ptr,
    sync::Arc,
};

use sdpa_tune::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceRepr};
use sdpa_tune_c::*;

use super::Outcome;

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: it only passes the calls on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

type Planner = unsafe extern "C" fn(Option<&Runtime>, *const c_char, *mut *mut Plan) -> Status;

struct Engine {
    runtime: *mut Runtime,
    stream: Arc<CudaStream>,
}

fn last_error() -> String {
    // SAFETY: it is a string until the next failure.
    unsafe { CStr::from_ptr(sdpa_tune_last_error()) }.to_string_lossy().into_owned()
}

#[track_caller]
fn check(status: Status) {
    assert_eq!(status, Status::Ok, "{}", last_error());
}

impl Engine {
    fn new() -> Self {
        let (mut builder, mut runtime) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the library's terms hold.
        unsafe {
            check(sdpa_tune_builder_new(&mut builder));
            check(sdpa_tune_builder_compile_threads(builder.as_mut(), 0));
            check(sdpa_tune_runtime_new(builder.as_ref(), &mut runtime));
            sdpa_tune_builder_free(builder);
        }
        Self { runtime, stream: CudaContext::new(0).unwrap().default_stream() }
    }

    fn plan(&self, planner: Planner, call: &CStr) -> &'static Plan {
        let mut plan = ptr::null_mut();
        // SAFETY: the library's terms hold, and the plan is never freed.
        unsafe {
            check(planner(self.runtime.as_ref(), call.as_ptr(), &mut plan));
            &*plan
        }
    }

    fn room(&self, plan: &Plan, name: &CStr) -> CudaSlice<u8> {
        let mut bytes = 0;
        // SAFETY: the library's terms hold.
        check(unsafe { sdpa_tune_plan_bytes(Some(plan), name.as_ptr(), &mut bytes) });
        self.stream.alloc_zeros(bytes.max(16)).unwrap()
    }

    fn upload<T: DeviceRepr>(&self, items: impl IntoIterator<Item = T>) -> CudaSlice<T> {
        self.stream.clone_htod(&Vec::from_iter(items)).unwrap()
    }

    fn tensor<T>(&self, name: &'static CStr, slice: &CudaSlice<T>) -> Tensor {
        let address = ptr::without_provenance(slice.device_ptr(&self.stream).0 as usize);
        Tensor { name: name.as_ptr(), address, bytes: slice.num_bytes() }
    }

    fn run(&self, plan: &Plan, tensors: &[Tensor]) {
        let before = ALLOCATIONS.get();
        // SAFETY: each tensor is a whole slice of this context.
        check(unsafe { sdpa_tune_plan_run(Some(plan), ptr::null_mut(), tensors.as_ptr(), tensors.len()) });
        assert_eq!(ALLOCATIONS.get(), before);
    }

    #[track_caller]
    fn assert_all(&self, slice: &CudaSlice<f32>, expected: f32) {
        let values = self.stream.clone_dtoh(slice).unwrap();
        assert!(values.iter().all(|value| (value - expected).abs() < 1e-4), "{values:?}");
    }
}

/// Every score is 0 and each value is its key's position, so a row that sees `n` keys is `(n - 1) / 2`.
fn positions(engine: &Engine, keys: usize) -> CudaSlice<f32> {
    engine.upload((0..16 * keys).map(|at| (at / 16) as f32))
}

pub fn a_scheduled_step_and_its_merge_allocate_nothing() -> Outcome {
    let (it, call) = (Engine::new(), c"{ dtype = 'fp32', shape = [1, 1, 1, 16], len_k = 40, cache = true, key_lengths = true, schedule = true }");
    let [scheduler, step] =
        [sdpa_tune_plan_schedule, sdpa_tune_plan_call].map(|planner: Planner| it.plan(planner, call));
    let (schedule, workspace) = (it.room(scheduler, c"schedule"), it.room(step, c"workspace"));
    let (zeros, values, lengths) = (it.upload([0.0_f32; 640]), positions(&it, 40), it.upload([9]));
    let (part, lse, out) = (it.upload([f32::NAN; 16]), it.upload([f32::NAN]), it.upload([f32::NAN; 16]));
    let tensors = [
        it.tensor(c"q", &zeros),
        it.tensor(c"k", &zeros),
        it.tensor(c"v", &values),
        it.tensor(c"out", &part),
        it.tensor(c"lse", &lse),
        it.tensor(c"key_lengths", &lengths),
        it.tensor(c"schedule", &schedule),
        it.tensor(c"workspace", &workspace),
    ];
    it.run(scheduler, &tensors);
    it.run(step, &tensors);
    it.assert_all(&lse, 9_f32.ln());

    // The one part, twice.
    let twice = c"{ dtype = 'fp32', shape = [2, 1, 1, 1, 16], strides = { outs = [0, 0, 0, 0, 1], lses = [0, 0, 0, 0, 1] } }";
    let tensors = [it.tensor(c"outs", &part), it.tensor(c"lses", &lse), it.tensor(c"out", &out)];
    it.run(it.plan(sdpa_tune_plan_merge, twice), &tensors);
    it.assert_all(&out, 4.0);
    Ok(())
}

pub fn a_prepared_mask_hides_its_keys() -> Outcome {
    let (it, call) = (
        Engine::new(),
        c"{ dtype = 'fp32', shape = [1, 1, 1, 16], len_k = 1100, mask = 'bool', mask_prepared = true }",
    );
    let [scan, plan] =
        [sdpa_tune_plan_mask_scan, sdpa_tune_plan_call].map(|planner: Planner| it.plan(planner, call));
    let (summary, workspace) = (it.room(scan, c"mask_summary"), it.room(plan, c"workspace"));
    let (zeros, values) = (it.upload([0.0_f32; 16 * 1100]), positions(&it, 1100));
    let (mask, out) = (it.upload((0..1100).map(|key| u8::from(key < 7))), it.upload([f32::NAN; 16]));
    let tensors = [
        it.tensor(c"q", &zeros),
        it.tensor(c"k", &zeros),
        it.tensor(c"v", &values),
        it.tensor(c"out", &out),
        it.tensor(c"mask", &mask),
        it.tensor(c"mask_summary", &summary),
        it.tensor(c"workspace", &workspace),
    ];
    it.run(scan, &tensors);
    it.run(plan, &tensors);
    it.assert_all(&out, 3.0);
    Ok(())
}

pub fn a_panic_becomes_a_status() -> Outcome {
    assert_eq!(guarded(|| std::panic::resume_unwind(Box::new("planted"))), Status::Internal);
    assert!(last_error().contains("has a fault: planted"));
    Ok(())
}

pub fn functions_are_text_and_their_tables_go_by_name() -> Outcome {
    let call = c"{ dtype = 'fp32', shape = [1, 1, 1, 16], len_k = 40, score = 'score + log(table0[key])', \
        tables = ['fp32[40]'], keep = 'key < number0', numbers = [11] }";
    let it = Engine::new();
    let plan = it.plan(sdpa_tune_plan_call, call);
    let (zeros, values, out) = (it.upload([0.0_f32; 640]), positions(&it, 40), it.upload([f32::NAN; 16]));
    let (weights, workspace) = (it.upload((0..40).map(|key| key as f32)), it.room(plan, c"workspace"));
    let tensors = [
        it.tensor(c"q", &zeros),
        it.tensor(c"k", &zeros),
        it.tensor(c"v", &values),
        it.tensor(c"out", &out),
        it.tensor(c"table0", &weights),
        it.tensor(c"workspace", &workspace),
    ];
    it.run(plan, &tensors);
    // Σ j² / Σ j
    it.assert_all(&out, 7.0);
    Ok(())
}
