//! The public API on a GPU. Without one, it runs on the simulated driver.

mod cache;
mod engines;
mod functions;
mod kinds;
mod manual;

use std::{
    env, mem,
    process::Command,
    ptr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use libtest_mimic::{Arguments, Failed, Trial};
use sdpa_tune::{
    Causal, DType, ErrorKind, Operand, Plan, Problem, ProblemBuilder, RawTensors, Runtime, Source, Tensors,
    Weights,
    cudarc::driver::{CudaSlice, CudaStream, DevicePtr, result::ctx, sys},
    half::{bf16, f16},
    internals::{
        bundle::Bundle,
        cache::Cache,
        cuda::Device,
        db::{Database, Machine, Record},
        kernels,
        problem::Dropout,
        workload::Outline,
    },
};

type Outcome = Result<(), Failed>;

const SHAPE: [usize; 4] = [2, 2, 200, 64];
const ROWS: usize = SHAPE[0] * SHAPE[1] * SHAPE[2];
const ELEMENTS: usize = ROWS * SHAPE[3];
/// Set for the child process that has a bundle and no NVRTC.
const BUNDLE_ONLY: &str = "RUNTIME_TEST_BUNDLE_ONLY";

fn causal() -> ProblemBuilder {
    Problem::builder(DType::Bf16, SHAPE).causal(Causal::TopLeft)
}

/// With a mask of one row for each batch entry.
fn padded(batch_stride: usize) -> ProblemBuilder {
    let builder = Problem::builder(DType::Bf16, SHAPE).prepared_mask(DType::Bool);
    builder.strides(Operand::Mask, [batch_stride, 0, 0, 1])
}

fn padding(lengths: [usize; 2]) -> Vec<u8> {
    lengths.iter().flat_map(|&length| (0..SHAPE[2]).map(move |key| u8::from(key < length))).collect()
}

/// A record that makes dispatch scan the masks of [`padded`], small as they are, or not.
fn padded_record(device: &Device, scan: bool) -> Result<Record, Failed> {
    let config = kernels::Config::from_names("portable", [("scan", scan.into())])?;
    let workload = Outline { mask: "padding".parse()?, ..workload() };
    record(device, workload, &config)
}

fn workload() -> Outline {
    Outline::new(DType::Bf16, SHAPE.map(|size| size as u32))
}

fn record(device: &Device, workload: Outline, config: &kernels::Config) -> Result<Record, Failed> {
    let measured_on = Machine::new(device.name(), device.target(), device.compiler()?.version());
    Ok(Record::placeholder(workload, config, measured_on))
}

fn bundle_of(device: &Device, records: &[Record]) -> Result<Bundle, Failed> {
    let (mut bundle, compiler) = (Bundle::new(records.iter().cloned().collect()), device.compiler()?);
    for record in records {
        let (problem, config) = record.checked()?;
        for launch in kernels::program(&problem, &config, &device.target())?.launches() {
            bundle.add(launch, &Cache::new(None).cubin(compiler, launch)?.bytes, compiler.version())?;
        }
    }
    Ok(bundle)
}

fn scanning_runtime() -> Result<Runtime, Failed> {
    let records = Database::from_iter([padded_record(&Device::open(0)?, true)?]);
    Ok(Runtime::builder().bundle_bytes(Bundle::new(records).to_bytes()?).build()?)
}

/// Every score is 0 and each value is its key's position, so a row that sees `n` keys is `(n - 1) / 2`.
struct Buffers {
    stream: Arc<CudaStream>,
    zeros: CudaSlice<bf16>,
    values: CudaSlice<bf16>,
    out: CudaSlice<bf16>,
    workspace: CudaSlice<u8>,
}

impl Buffers {
    fn new(runtime: &Runtime) -> Result<Self, Failed> {
        let stream = runtime.context().new_stream()?;
        let positions: Vec<_> =
            (0..ELEMENTS).map(|at| bf16::from_f32((at / SHAPE[3] % SHAPE[2]) as f32)).collect();
        Ok(Self {
            zeros: stream.alloc_zeros(ELEMENTS)?,
            values: stream.clone_htod(&positions)?,
            out: stream.clone_htod(&vec![bf16::NAN; ELEMENTS])?,
            workspace: stream.alloc_zeros(1 << 24)?,
            stream,
        })
    }

    fn tensors(&mut self) -> Tensors<'_> {
        Tensors::new(&self.zeros, &self.zeros, &self.values, &mut self.out).workspace(&mut self.workspace)
    }

    fn run(&mut self, plan: &Plan) -> sdpa_tune::Result<()> {
        plan.run(&self.stream.clone(), self.tensors())
    }

    fn check(&self, keys_of_row: impl Fn(usize) -> usize) -> Outcome {
        for (at, got) in self.stream.clone_dtoh(&self.out)?.into_iter().enumerate() {
            let (got, expected) = (got.to_f32(), (keys_of_row(at / SHAPE[3]) - 1) as f32 / 2.0);
            assert!((got - expected).abs() <= expected / 128.0, "element {at} is {got}, not {expected}");
        }
        Ok(())
    }

    fn check_causal(&self) -> Outcome {
        self.check(|row| row % SHAPE[2] + 1)
    }

    fn check_padded(&self, lengths: [usize; 2]) -> Outcome {
        self.check(|row| lengths[row / (ROWS / 2)])
    }
}

fn key_lengths_go_in_and_stats_come_out() -> Outcome {
    let runtime = Runtime::new(0)?;
    let plan = runtime.plan(&Problem::builder(DType::Bf16, SHAPE).key_lengths().build()?)?;
    let mut buffers = Buffers::new(&runtime)?;
    let stream = buffers.stream.clone();
    let (lengths, mut stats) = (stream.clone_htod(&[7, 131])?, stream.clone_htod(&vec![f32::NAN; 2 * ROWS])?);
    plan.run(&stream, buffers.tensors().key_lengths(&lengths).stats(&mut stats))?;
    let keys = |row| if row < ROWS / 2 { 7 } else { 131 };
    for (row, pair) in stream.clone_dtoh(&stats)?.chunks(2).enumerate() {
        assert!((pair[0] + pair[1].ln() - (keys(row) as f32).ln()).abs() < 1e-2, "row {row} has {pair:?}");
    }
    buffers.check(keys)
}

fn assert_near(stream: &Arc<CudaStream>, got: &CudaSlice<bf16>, expected: impl Fn(usize) -> f32) -> Outcome {
    for (at, got) in stream.clone_dtoh(got)?.into_iter().enumerate() {
        let (got, expected) = (got.to_f32(), expected(at));
        assert!(
            (got - expected).abs() <= expected.abs() / 64.0 + 1e-4,
            "element {at} is {got}, not {expected}"
        );
    }
    Ok(())
}

/// With Q and K all zeros, each kept weight is `gain / keys`, and a key's gradient of V is their sum.
fn dropout_is_the_same_in_the_weights_and_in_backward() -> Outcome {
    let (runtime, keys) = (Runtime::new(0)?, SHAPE[2]);
    let problem = Problem::builder(DType::Bf16, SHAPE).dropout(0.5);
    let forward = runtime.plan(&problem.clone().weights(Weights::PerHead).build()?)?;
    let backward = runtime.plan(&problem.backward().build()?)?;
    let mut buffers = Buffers::new(&runtime)?;
    let stream = buffers.stream.clone();
    let filled = |value, count| stream.clone_htod(&vec![bf16::from_f32(value); count]);
    let (seed, mut weights) = (stream.clone_htod(&[3_u64, 4])?, filled(f32::NAN, ROWS * keys)?);
    let (mut stats, mut lse) = (stream.alloc_zeros(2 * ROWS)?, stream.alloc_zeros(ROWS)?);
    forward
        .run(&stream, buffers.tensors().seed(&seed).stats(&mut stats).lse(&mut lse).weights(&mut weights))?;

    let weight = |matrix: usize, row: usize, key: usize| {
        let kept = Dropout::of(0.5).keeps([3, 4], matrix as u32)(row as u32, key as u32);
        if kept { 2.0 / keys as f32 } else { 0.0 }
    };
    assert_near(&stream, &weights, |at| weight(at / keys / keys, at / keys % keys, at % keys))?;
    assert!(stream.clone_dtoh(&lse)?.iter().all(|lse| (lse - (keys as f32).ln()).abs() < 1e-2));

    let Buffers { zeros, values, out, workspace, .. } = &mut buffers;
    let (ones, nan) = (filled(1.0, ELEMENTS)?, || filled(f32::NAN, ELEMENTS));
    let (mut dq, mut dk, mut dv) = (nan()?, nan()?, nan()?);
    let inputs = || Tensors::backward(&*zeros, &*zeros, &*values, &*out, &stats, &ones).seed(&seed);
    let error = forward.run(&stream, inputs()).unwrap_err();
    assert!(error.to_string().contains("start from `Tensors::new`"), "{error}");
    backward.run(&stream, inputs().grads(&mut dq, &mut dk, &mut dv).workspace(workspace))?;
    assert_near(&stream, &dq, |_| 0.0)?;
    assert_near(&stream, &dk, |_| 0.0)?;
    assert_near(&stream, &dv, |at| {
        (0..keys).map(|row| weight(at / SHAPE[3] / keys, row, at / SHAPE[3] % keys)).sum()
    })
}

/// Every weight is `1 / keys` and the output's gradient is 0, so a score's is
/// `(weights_grad - its mean + lse_grad) / keys`.
fn gradients_flow_from_the_weights_and_lse_to_the_mask() -> Outcome {
    let (runtime, keys) = (Runtime::new(0)?, SHAPE[2]);
    let problem = Problem::builder(DType::Bf16, SHAPE).mask(DType::Bf16).strides(Operand::Mask, [0, 0, 0, 1]);
    let forward = runtime.plan(&problem.build()?)?;
    let problem = problem.backward().weights(Weights::PerHead).strides(Operand::WeightsGrad, [0, 0, 0, 1]);
    let backward = runtime.plan(&problem.mask_grad([1, 1, 1, keys]).build()?)?;
    let mut buffers = Buffers::new(&runtime)?;
    let stream = buffers.stream.clone();
    let (mask, mut stats) = (stream.alloc_zeros::<bf16>(keys)?, stream.alloc_zeros(2 * ROWS)?);
    forward.run(&stream, buffers.tensors().mask(&mask).stats(&mut stats))?;

    let Buffers { zeros, values, out, workspace, .. } = &mut buffers;
    let odd: Vec<_> = (0..keys).map(|key| bf16::from_f32((key % 2) as f32)).collect();
    let (weights_grad, lse_grad) = (stream.clone_htod(&odd)?, stream.clone_htod(&vec![2.0; ROWS])?);
    let nan = |count| stream.clone_htod(&vec![bf16::NAN; count]);
    let (mut dq, mut dk, mut dv, mut mask_grad) =
        (nan(ELEMENTS)?, nan(ELEMENTS)?, nan(ELEMENTS)?, nan(keys)?);
    let tensors = Tensors::backward(&*zeros, &*zeros, &*values, &*out, &stats, &*zeros).mask(&mask);
    let tensors = tensors.weights_grad(&weights_grad).lse_grad(&lse_grad).mask_grad(&mut mask_grad);
    backward.run(&stream, tensors.grads(&mut dq, &mut dk, &mut dv).workspace(workspace))?;
    assert_near(&stream, &dv, |_| 0.0)?;
    assert_near(&stream, &mask_grad, |key| (ROWS / keys) as f32 * ((key % 2) as f32 - 0.5 + 2.0))
}

fn bad_slices_are_refused_and_the_next_call_works() -> Outcome {
    let runtime = Runtime::new(0)?;
    let plan = runtime.plan(&causal().build()?)?;
    let mut buffers = Buffers::new(&runtime)?;
    let Buffers { stream, zeros, out, workspace, .. } = &mut buffers;
    let (halves, long) = (stream.alloc_zeros::<f16>(ELEMENTS)?, stream.alloc_zeros::<bf16>(ELEMENTS + 1)?);
    let (zeros, foreign) = (&*zeros, Runtime::new(0)?.context().new_stream()?);
    for (outcome, words) in [
        (plan.run(&foreign, Tensors::new(zeros, zeros, zeros, out)), "two `CudaContext` values"),
        (plan.run(stream, Tensors::new(zeros, &zeros.slice(8..), zeros, out)), "K has"),
        (plan.run(stream, Tensors::new(zeros, &halves, &halves, out)), "K is a slice of f16"),
        (
            plan.run(stream, Tensors::new(&long.slice(1..), zeros, zeros, out).workspace(workspace)),
            "not aligned",
        ),
        (runtime.plan_with_family(&causal().build()?, "hoper").map(drop), "did you mean `hopper`"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error:?}");
    }
    buffers.run(&plan)?;
    buffers.check_causal()
}

fn a_fresh_thread_is_left_without_a_context() -> Outcome {
    let mut buffers = Buffers::new(&Runtime::new(0)?)?;
    let call = || -> Outcome {
        buffers.run(&Runtime::new(0)?.plan(&causal().build()?)?)?;
        assert_eq!(ctx::get_current()?, None);
        Ok(())
    };
    thread::scope(|scope| scope.spawn(call).join().unwrap())?;
    buffers.check_causal()
}

/// The fewest SMs that a green context may have.
const GREEN_SMS: u32 = 8;

/// A green context on GPU 0, as a context. It lives as long as the process.
fn green_context(runtime: &Runtime) -> Result<sys::CUcontext, Failed> {
    let (device, sms) = (runtime.context().cu_device(), sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM);
    let (mut description, mut green, mut context) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    let flags = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
    // SAFETY: the pointers are to locals, and zeros are a resource of no type.
    unsafe {
        let (mut whole, mut part) = (mem::zeroed(), mem::zeroed());
        sys::cuDeviceGetDevResource(device, &mut whole, sms).result()?;
        sys::cuDevSmResourceSplitByCount(&mut part, &mut 1, &whole, ptr::null_mut(), 0, GREEN_SMS)
            .result()?;
        sys::cuDevResourceGenerateDesc(&mut description, &mut part, 1).result()?;
        sys::cuGreenCtxCreate(&mut green, description, device, flags).result()?;
        sys::cuCtxFromGreenCtx(&mut context, green).result()?;
    }
    Ok(context)
}

fn a_call_keeps_to_the_sms_of_a_green_context() -> Outcome {
    let (runtime, shape) = (Runtime::new(0)?, [4, 16, 4096, 64]);
    let plan = runtime.plan(&Problem::builder(DType::Bf16, shape).build()?)?;
    let (stream, elements) = (runtime.context().default_stream(), shape.iter().product());
    let (ones, mut out) =
        (stream.clone_htod(&vec![bf16::ONE; elements])?, stream.alloc_zeros::<bf16>(elements)?);
    let workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;
    let [from, to] = [&ones, &out].map(|slice| slice.device_ptr(&stream).0);
    let tensors =
        RawTensors::new(from, from, from, to).workspace(workspace.device_ptr(&stream).0, workspace.len());

    let mut least_time = |context| -> Result<Duration, Failed> {
        stream.memset_zeros(&mut out)?;
        stream.synchronize()?;
        // SAFETY: the context is alive.
        unsafe { ctx::set_current(context) }?;
        let mut least = Duration::MAX;
        for _ in 0..10 {
            let start = Instant::now();
            // SAFETY: the slices are those of the problem, and outlive the wait.
            unsafe { plan.run_raw(ptr::null_mut(), &tensors) }?;
            assert_eq!(ctx::get_current()?, Some(context));
            // SAFETY: null is the default stream.
            unsafe { sys::cuStreamSynchronize(ptr::null_mut()) }.result()?;
            least = least.min(start.elapsed());
        }
        runtime.context().bind_to_thread()?;
        assert_near(&stream, &out, |_| 1.0)?;
        Ok(least)
    };
    let (on_all, on_few) = (least_time(runtime.context().cu_ctx())?, least_time(green_context(&runtime)?)?);
    let fewer = Device::open(0)?.target().sm_count / GREEN_SMS;
    assert!(on_few > on_all * fewer / 4, "{on_few:?} on {GREEN_SMS} SMs, and {on_all:?} on all");
    Ok(())
}

fn a_cold_call_can_be_captured() -> Outcome {
    let runtime = Runtime::new(0)?;
    // SAFETY: one stream does all the work.
    unsafe { runtime.context().disable_event_tracking() };
    let mut buffers = Buffers::new(&runtime)?;
    buffers.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let enqueued = Runtime::new(0).and_then(|cold| buffers.run(&cold.plan(&causal().build()?)?));
    let graph = buffers.stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
    enqueued?;
    graph?.ok_or("nothing was captured")?.launch()?;
    buffers.check_causal()
}

fn a_prepared_mask_serves_every_problem_that_has_it() -> Outcome {
    let runtime = scanning_runtime()?;
    let mut buffers = Buffers::new(&runtime)?;
    let (problem, stream) = (padded(SHAPE[2]), runtime.context().new_stream()?);
    let scan = runtime.plan_mask_scan(&problem.build()?)?;
    let mask = stream.clone_htod(&padding([7, 131]))?;
    let mut summary = stream.alloc_zeros::<u8>(scan.summary_bytes())?;
    let too_small = scan.run(&stream, &mask, &mut summary.slice_mut(16..)).map(drop);
    let prepared = scan.run(&stream, &mask, &mut summary)?;

    let (stream, plan) = (buffers.stream.clone(), runtime.plan(&problem.build()?)?);
    assert!(plan.knobs().any(|knob| knob == ("scan", 1)), "{}", plan.origin());
    let other = runtime.plan(&padded(0).build()?)?;
    for (outcome, words) in [
        (too_small, "MaskSummary has"),
        (other.run(&stream, buffers.tensors().prepared_mask(&prepared)), "the mask was prepared as"),
        (plan.run(&stream, buffers.tensors().mask(&mask)), "the problem has a prepared mask"),
        (runtime.plan_mask_scan(&causal().build()?).map(drop), "the problem has no mask tensor"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error:?}");
    }
    plan.run(&stream, buffers.tensors().prepared_mask(&prepared))?;
    buffers.check_padded([7, 131])?;
    let plan = runtime.plan(&problem.causal(Causal::TopLeft).build()?)?;
    plan.run(&stream, buffers.tensors().prepared_mask(&prepared))?;
    buffers.check(|row| [7, 131][row / (ROWS / 2)].min(row % SHAPE[2] + 1))
}

fn a_replay_prepares_the_new_mask() -> Outcome {
    let (runtime, problem) = (scanning_runtime()?, padded(SHAPE[2]).build()?);
    // SAFETY: one stream does all the work.
    unsafe { runtime.context().disable_event_tracking() };
    let (scan, plan) = (runtime.plan_mask_scan(&problem)?, runtime.plan(&problem)?);
    let mut buffers = Buffers::new(&runtime)?;
    let stream = buffers.stream.clone();
    let mut mask = stream.clone_htod(&padding([0, 0]))?;
    let mut summary = stream.alloc_zeros::<u8>(scan.summary_bytes())?;
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let enqueued = scan
        .run(&stream, &mask, &mut summary)
        .and_then(|prepared| plan.run(&stream, buffers.tensors().prepared_mask(&prepared)));
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
    enqueued?;
    let graph = graph?.ok_or("nothing was captured")?;
    for lengths in [[7, 131], [200, 64]] {
        stream.memcpy_htod(&padding(lengths), &mut mask)?;
        graph.launch()?;
        buffers.check_padded(lengths)?;
    }
    Ok(())
}

fn a_bundle_needs_no_nvrtc() -> Outcome {
    let (device, folder) = (Device::open(0)?, tempfile::tempdir()?);
    let workload = Outline { causal: Some(Causal::TopLeft), ..workload() };
    let causal =
        record(&device, workload, &kernels::default_config(&workload.problem()?, &device.target())?)?;
    let (path, missing) = (folder.path().join("test.bundle"), folder.path().join("missing"));
    let variables = [("SDPA_TUNE_BUNDLE", &path), ("SDPA_TUNE_NVRTC", &missing), ("SDPA_TUNE_DB", &missing)];
    for scan in [true, false] {
        bundle_of(&device, &[causal.clone(), padded_record(&device, scan)?])?.write(&path)?;
        let child = Command::new(env::current_exe()?).env(BUNDLE_ONLY, "1").envs(variables).output()?;
        assert!(child.status.success(), "with scan = {scan}: {}", String::from_utf8_lossy(&child.stderr));
    }
    Ok(())
}

fn with_only_a_bundle() -> Outcome {
    let runtime = Runtime::new(0)?;
    let error = runtime.plan(&Problem::builder(DType::F16, SHAPE).build()?).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("The bundle has nothing"),
        "{error}"
    );
    let plan = runtime.plan(&causal().build()?)?;
    assert!(plan.origin().source() == Source::Bundle && plan.origin().is_exact(), "{}", plan.origin());
    let mut buffers = Buffers::new(&runtime)?;
    buffers.run(&plan)?;
    buffers.check_causal()?;

    let (problem, stream) = (padded(SHAPE[2]).build()?, buffers.stream.clone());
    let (scan, plan) = (runtime.plan_mask_scan(&problem)?, runtime.plan(&problem)?);
    assert_eq!(scan.summary_bytes() > 0, plan.knobs().any(|knob| knob == ("scan", 1)));
    let mask = stream.clone_htod(&padding([7, 131]))?;
    let mut summary = stream.alloc_zeros::<u8>(scan.summary_bytes().max(1))?;
    let prepared = scan.run(&stream, &mask, &mut summary)?;
    plan.run(&stream, buffers.tensors().prepared_mask(&prepared))?;
    buffers.check_padded([7, 131])
}

fn main() -> Outcome {
    if env::var_os(BUNDLE_ONLY).is_some() {
        return with_only_a_bundle();
    }
    if !Device::count().is_ok_and(|count| count > 0) {
        return Err(simulated_gpu::restart_on_it().into());
    }
    macro_rules! trials {
        ($($test:path,)*) => { vec![$(Trial::test(stringify!($test), $test)),*] };
    }
    let mut trials = trials![
        key_lengths_go_in_and_stats_come_out,
        dropout_is_the_same_in_the_weights_and_in_backward,
        gradients_flow_from_the_weights_and_lse_to_the_mask,
        bad_slices_are_refused_and_the_next_call_works,
        engines::unsigned_lengths_and_fp8_slices_are_taken,
        a_fresh_thread_is_left_without_a_context,
        a_cold_call_can_be_captured,
        a_prepared_mask_serves_every_problem_that_has_it,
        a_replay_prepares_the_new_mask,
        a_bundle_needs_no_nvrtc,
        functions::a_bundle_serves_any_numbers_tables_and_lengths,
        kinds::a_bundle_serves_every_size_of_its_kind_as_nvrtc_would,
        kinds::a_fallback_is_told_and_counted,
        kinds::a_first_call_sets_the_rest_of_its_kind_compiling,
        kinds::a_padded_batch_sets_the_kernels_of_an_unpadded_one_compiling,
        cache::one_graph_schedules_and_serves_any_lengths,
        cache::a_step_appends_and_sees_its_own_key,
        cache::bad_schedules_and_tables_are_refused,
        cache::parts_merge_by_their_log_sum_exp,
        manual::the_page_on_embedding_shows_an_example_that_runs,
    ];
    let is_simulated = Device::open(0)?.name() == simulated_gpu::NAME;
    let of_real_gpus =
        trials![a_call_keeps_to_the_sms_of_a_green_context, engines::a_raw_context_stays_its_owners,];
    trials.extend(of_real_gpus.into_iter().map(|trial| trial.with_ignored_flag(is_simulated)));
    // A capture in global mode forbids other threads to allocate or wait.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit();
}
