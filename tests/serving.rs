//! A server's start on a GPU: from a bundle alone, or by warming up. Without one, these show as ignored.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use libtest_mimic::{Arguments, Failed, Trial};
use sdpa_tune::{
    DType, ErrorKind, OnMiss, Problem, Runtime, Source, Tensors,
    cudarc::driver::CudaContext,
    half::bf16,
    internals::{
        arch::Arch,
        bundle::Bundle,
        cuda::Device,
        kernels::Config,
        plan::Launch,
        workload::{Outline, Workload, suite},
    },
};

type Outcome = Result<(), Failed>;

/// Set to the suite's file for the child process that has only a driver and a bundle.
const SERVER: &str = "SERVING_TEST_SUITE";
/// Set for the child process that serves the released bundle.
const RELEASED_SERVER: &str = "SERVING_TEST_RELEASED";
const RELEASED_BUNDLE: &[u8] = include_bytes!("formats/released/bundle-1.bundle");
const FIRST_CALL: Duration = Duration::from_millis(100);
/// About what the default suite takes on every architecture.
const LARGE: u32 = 300;

/// One launch; a scan and lists; split keys; a backward call, whose forward is the first.
const SUITE: &str = "
problem = [
  { batch = 2, heads = 2, len_q = 200, head_dim = 64, causal = true, backward = true },
  { batch = 2, heads = 2, len_q = 2048, head_dim = 64, mask = 'padding' },
  { batch = 1, heads = 8, len_q = 1, len_k = 4096, head_dim = 64 },
]";

fn workloads(suite: &Path) -> Result<Vec<Workload>, Failed> {
    let with_forward = |it: Workload| [it.forward(), Ok(it)];
    Ok(suite::load(&suite.to_string_lossy())?.into_iter().flat_map(with_forward).collect::<Result<_, _>>()?)
}

fn outside_the_suite() -> Result<Problem, Failed> {
    Ok(Problem::builder(DType::F16, [2, 2, 200, 32]).build()?)
}

/// Pads a bundle with copies of its first kernel that no call needs.
fn enlarge(path: &Path) -> Outcome {
    let mut bundle = Bundle::read(path)?;
    let programs = bundle.shapes().first().ok_or("the bundle has no shapes")?.programs()?;
    let launch = programs[0].launches().last().ok_or("the shape has no launch")?;
    let cubin = bundle.cubin(launch)?.ok_or("the bundle lacks a kernel")?.into_owned();
    for number in 0..LARGE {
        let mut copy = Launch::clone(launch);
        copy.kernel.constants.push(("COPY", number.into()));
        bundle.add(&copy, &[&cubin[..], &number.to_le_bytes()].concat(), "13.0")?;
    }
    Ok(bundle.write(path)?)
}

fn a_driver_and_a_bundle_serve_the_first_call_within_100_ms() -> Outcome {
    let folder = tempfile::tempdir()?;
    let [suite, bundle, home, nowhere] =
        ["suite.toml", "all.bundle", "home", "nowhere"].map(|it| folder.path().join(it));
    fs::write(&suite, SUITE)?;
    let line =
        ["sdpa-tune", "bundle", "--suite", &suite.to_string_lossy(), "--out", &bundle.to_string_lossy()];
    assert_eq!(sdpa_tune::command_line(std::env::current_exe().ok(), line), 0);
    enlarge(&bundle)?;
    fs::create_dir(&home)?;
    fs::set_permissions(&home, fs::Permissions::from_mode(0o555))?;

    let for_the_driver =
        |(name, _): &(String, _)| ["LD_", "CUDA_", "NVIDIA_"].iter().any(|it| name.starts_with(it));
    let mut server = Command::new(env::current_exe()?);
    server.env_clear().envs(env::vars().filter(for_the_driver));
    server.envs([
        (SERVER, &suite),
        ("HOME", &home),
        ("SDPA_TUNE_BUNDLE", &bundle),
        ("SDPA_TUNE_NVRTC", &nowhere),
    ]);
    let mut times = Vec::new();
    // A busy machine can only add time.
    while times.len() < 3 && times.last().is_none_or(|&last| last > FIRST_CALL) {
        let served = server.output()?;
        assert!(served.status.success(), "{}", String::from_utf8_lossy(&served.stderr));
        times.push(Duration::from_micros(String::from_utf8(served.stdout)?.trim().parse()?));
    }
    println!("the first call ended {times:.1?} after the context was ready");
    assert!(times.iter().any(|&time| time <= FIRST_CALL));
    // Permissions do not hold root back.
    assert!(!home.join(".cache").exists() && !home.join(".local").exists());
    Ok(())
}

/// Prints the microseconds from a ready context to the end of the first call.
fn serve(suite: &Path) -> Outcome {
    let (workloads, context) = (workloads(suite)?, CudaContext::new(0)?);
    let Outline { batch, heads, len_q, head_dim, .. } = *workloads[0];
    let (stream, elements) = (context.default_stream(), (batch * heads * len_q * head_dim) as usize);
    let ones = stream.clone_htod(&vec![bf16::ONE; elements])?;
    let (mut out, mut workspace) =
        (stream.alloc_zeros::<bf16>(elements)?, stream.alloc_zeros::<u8>(1 << 20)?);
    stream.synchronize()?;

    let start = Instant::now();
    let runtime = Runtime::builder().context(context).build()?;
    let plan = runtime.plan(&workloads[0].problem()?)?;
    plan.run(&stream, Tensors::new(&ones, &ones, &ones, &mut out).workspace(&mut workspace))?;
    stream.synchronize()?;
    println!("{}", start.elapsed().as_micros());

    for workload in workloads {
        assert_eq!(runtime.plan(&workload.problem()?)?.origin().source(), Source::Bundle, "{workload}");
    }
    let miss = runtime.plan(&outside_the_suite()?).unwrap_err();
    assert_eq!(miss.kind(), ErrorKind::Unavailable);
    assert!(miss.to_string().contains("all.bundle --gpu sm_"), "{miss}");
    assert!(!fs::read_to_string("/proc/self/maps")?.contains("libnvrtc"));
    assert!(stream.clone_dtoh(&out)?.iter().all(|value| (value.to_f32() - 1.0).abs() < 0.01));
    Ok(())
}

fn after_warming_up_a_miss_can_fail_at_once() -> Outcome {
    let suite = tempfile::NamedTempFile::new()?;
    fs::write(&suite, SUITE)?;
    let runtime = Runtime::builder().warm_up(suite.path()).on_miss(OnMiss::Fail).build()?;
    for workload in workloads(suite.path())? {
        runtime.plan(&workload.problem()?)?;
        runtime.plan(&Outline { len_k: workload.len_k - 8, ..*workload }.problem()?)?;
    }
    let miss = runtime.plan(&outside_the_suite()?).unwrap_err();
    assert!(miss.kind() == ErrorKind::Unavailable && miss.to_string().contains("OnMiss::Fail"), "{miss}");
    Ok(())
}

fn the_released_bundle_serves_through_nvrtc_and_once_upgraded_without() -> Outcome {
    let folder = tempfile::tempdir()?;
    let [bundle, records, nowhere] =
        ["released.bundle", "none.toml", "nowhere"].map(|it| folder.path().join(it));
    fs::write(&bundle, RELEASED_BUNDLE)?;
    fs::write(&records, "")?;
    let serve = |has_nvrtc: bool| -> Result<_, Failed> {
        let mut server = Command::new(env::current_exe()?);
        server.env(RELEASED_SERVER, "1").env("SDPA_TUNE_BUNDLE", &bundle).env("SDPA_TUNE_DB", &records);
        let served = server.envs((!has_nvrtc).then_some(("SDPA_TUNE_NVRTC", &nowhere))).output()?;
        Ok(if served.status.success() { Ok(()) } else { Err(String::from_utf8(served.stderr)?) })
    };
    assert_eq!(serve(true)?, Ok(()));
    let refusal = serve(false)?.unwrap_err();
    assert!(refusal.contains("sdpa-tune bundle --upgrade"), "{refusal}");
    let line = ["sdpa-tune", "bundle", "--upgrade", &bundle.to_string_lossy()];
    assert_eq!(sdpa_tune::command_line(env::current_exe().ok(), line), 0);
    assert_eq!(serve(false)?, Ok(()));
    assert!(fs::read(folder.path().join("released.bundle.v1"))? == RELEASED_BUNDLE);
    Ok(())
}

/// Plans every shape of the released bundle, and runs those that need only Q, K and V.
fn serve_released() -> Outcome {
    let (runtime, bundle) = (Runtime::new(0)?, Bundle::from_bytes(RELEASED_BUNDLE, "the fixture")?);
    let stream = runtime.context().default_stream();
    for shape in bundle.shapes() {
        let plan = runtime.plan(&shape.problem()?)?;
        assert_eq!(Config::from_names(plan.family(), plan.knobs())?, shape.config()?, "{}", shape.name);
        let call: toml::Value = shape.call.parse()?;
        if call.get("backward").or(call.get("dropout")).is_some() {
            continue;
        }
        // K and V are no larger than Q.
        let q_shape: [usize; 4] = call["shape"].clone().try_into()?;
        let elements = q_shape.iter().product();
        let ones = stream.clone_htod(&vec![bf16::ONE; elements])?;
        let mut out = stream.alloc_zeros::<bf16>(elements)?;
        let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;
        plan.run(&stream, Tensors::new(&ones, &ones, &ones, &mut out).workspace(&mut workspace))?;
        let out = stream.clone_dtoh(&out)?;
        assert!(out.iter().all(|value| (value.to_f32() - 1.0).abs() < 0.01), "{}", shape.name);
    }
    Ok(())
}

fn main() {
    if env::var_os(RELEASED_SERVER).is_some() {
        return serve_released().unwrap();
    }
    if let Some(suite) = env::var_os(SERVER) {
        return serve(suite.as_ref()).unwrap();
    }
    let no_gpu = !Device::count().is_ok_and(|count| count > 0);
    let trials = [
        Trial::test(
            "a_driver_and_a_bundle_serve_the_first_call_within_100_ms",
            a_driver_and_a_bundle_serve_the_first_call_within_100_ms,
        ),
        Trial::test("after_warming_up_a_miss_can_fail_at_once", after_warming_up_a_miss_can_fail_at_once),
    ];
    let mut trials = Vec::from(trials.map(|trial| trial.with_ignored_flag(no_gpu)));
    let released = Trial::test(
        "the_released_bundle_serves_through_nvrtc_and_once_upgraded_without",
        the_released_bundle_serves_through_nvrtc_and_once_upgraded_without,
    );
    trials.push(released.with_ignored_flag(!Device::arch_of(0).is_ok_and(|arch| arch == Arch::SM_90)));
    // One is timed.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit();
}
