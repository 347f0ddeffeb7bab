//! What a call costs the host: lookup, planning, and a run beside its bare launch.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use criterion::Criterion;
use sdpa_tune::{
    Causal, DType, Operand, Problem, RawTensors, Runtime, Source, Tensors,
    cudarc::driver::{CudaStream, DevicePtr},
    half::bf16,
    internals::{
        arch::{Arch, Target},
        cuda::Addresses,
        db::{Database, Dispatcher, Machine, Record},
        kernels,
        workload::Outline,
    },
};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Far fewer launches than the driver's queue holds: a full queue would time the GPU.
const BURST: u64 = 128;

/// 288 records with the rule of thumb's configs.
fn made_up_database(target: Target) -> sdpa_tune::Result<Database> {
    let mut database = Database::default();
    for (dtype, causal) in [DType::F16, DType::Bf16]
        .into_iter()
        .flat_map(|dtype| [(dtype, None), (dtype, Some(Causal::TopLeft))])
    {
        for head_dim in [64, 128, 256] {
            for (batch, length) in
                [1, 4, 16].into_iter().flat_map(|batch| (8..16).map(move |log| (batch, 1 << log)))
            {
                let workload = Outline { causal, ..Outline::new(dtype, [batch, 16, length, head_dim]) };
                let config = kernels::default_config(&workload.problem()?, &target)?;
                database.insert(Record::placeholder(workload, &config, Machine::new("none", target, "none")));
            }
        }
    }
    Ok(database)
}

/// Problems that are each new to the memo, as in a decode loop. They are far more than it holds.
fn growing_keys() -> impl FnMut() -> Problem {
    let builder = Problem::builder(DType::Bf16, [4, 16, 2048, 128]);
    let mut lengths = (2048..65536).cycle();
    move || builder.clone().len_k(lengths.next().unwrap()).build().unwrap()
}

fn lookup(criterion: &mut Criterion) -> Outcome {
    let target = Target::typical(Arch::SM_90);
    let dispatcher = Dispatcher::new(target, None, [(Source::User, &made_up_database(target)?)]);
    let (problem, mut next) = (Problem::builder(DType::Bf16, [4, 16, 3072, 128]).build()?, growing_keys());
    criterion.bench_function("lookup/warm", |it| {
        it.iter(|| dispatcher.lookup(black_box(&problem), None).unwrap())
    });
    criterion.bench_function("lookup/new-length", |it| it.iter(|| dispatcher.lookup(&next(), None).unwrap()));
    Ok(())
}

fn plan(criterion: &mut Criterion, runtime: &Runtime) {
    let mut next = growing_keys();
    let problem = next();
    // Outside the timing, as this compiles every kernel that the lengths need.
    (2048..65536).for_each(|_| drop(runtime.plan(&next()).unwrap()));
    criterion.bench_function("plan/warm", |it| it.iter(|| runtime.plan(black_box(&problem)).unwrap()));
    criterion.bench_function("plan/new-length", |it| it.iter(|| runtime.plan(&next()).unwrap()));
}

fn in_bursts(
    criterion: &mut Criterion,
    name: &str,
    stream: &CudaStream,
    mut call: impl FnMut() -> sdpa_tune::Result<()>,
) {
    let mut burst = |calls: u64| {
        stream.synchronize().unwrap();
        let start = Instant::now();
        (0..calls).for_each(|_| call().unwrap());
        start.elapsed()
    };
    criterion.bench_function(name, |it| {
        it.iter_custom(|calls| {
            (0..calls).step_by(BURST as usize).map(|done| burst(BURST.min(calls - done))).sum()
        });
    });
}

fn run(criterion: &mut Criterion, runtime: &Runtime) -> Outcome {
    let shape = [1, 1, 256, 64];
    // The family with the most to do on the host, as it encodes tensor maps.
    let problem = Problem::builder(DType::Bf16, shape).build()?;
    let plan = runtime.plan_with_family(&problem, "hopper").or_else(|_| runtime.plan(&problem))?;
    let executable = plan.executable();
    println!("run: {} kernel, {} step(s)", plan.family(), executable.program().steps.len());

    // SAFETY: one stream does all the work. Tracking would add cudarc's events to each safe run.
    unsafe { runtime.context().disable_event_tracking() };
    let stream = runtime.context().new_stream()?;
    let tensor = || stream.alloc_zeros::<bf16>(shape.iter().product());
    let (input, mut out) = (tensor()?, tensor()?);
    let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;
    let (at, out_at, workspace_at) =
        (input.device_ptr(&stream).0, out.device_ptr(&stream).0, workspace.device_ptr(&stream).0);

    let roles = [
        (Operand::Q, at),
        (Operand::K, at),
        (Operand::V, at),
        (Operand::Out, out_at),
        (Operand::Workspace, workspace_at),
    ];
    let addresses: Addresses = roles.into_iter().collect();
    let launches = executable.program().launches().zip(executable.functions());
    let packed = launches.map(|(launch, function)| Ok((launch, function, launch.params.pack(&addresses)?)));
    let packed = packed.collect::<sdpa_tune::Result<Vec<_>>>()?;
    in_bursts(criterion, "run/bare-launch", &stream, || {
        // SAFETY: the buffers are of the problem's size and outlive the work; `new_stream` set the context.
        packed.iter().try_for_each(|(launch, function, params)| unsafe {
            executable.launch(launch, function, params, stream.cu_stream())
        })
    });
    let raw = RawTensors::new(at, at, at, out_at).workspace(workspace_at, workspace.len());
    // SAFETY: as above.
    in_bursts(criterion, "run/raw", &stream, || unsafe { plan.run_raw(stream.cu_stream().cast(), &raw) });
    in_bursts(criterion, "run/safe", &stream, || {
        plan.run(&stream, Tensors::new(&input, &input, &input, &mut out).workspace(&mut workspace))
    });
    Ok(stream.synchronize()?)
}

fn main() -> Outcome {
    let second = Duration::from_secs(1);
    let mut criterion =
        Criterion::default().warm_up_time(second / 2).measurement_time(second).configure_from_args();
    lookup(&mut criterion)?;
    match Runtime::new(0) {
        Ok(runtime) => {
            run(&mut criterion, &runtime)?;
            plan(&mut criterion, &runtime);
        }
        Err(cause) if cause.kind() == sdpa_tune::ErrorKind::Unavailable => {
            println!("plan and run: skipped: {cause}")
        }
        Err(cause) => return Err(cause.into()),
    }
    criterion.final_summary();
    Ok(())
}
