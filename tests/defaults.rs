//! The rule of thumb serves every GPU that nobody has measured, so its kernels must compile well.

use std::collections::HashMap;

use rayon::prelude::*;
use sdpa_tune::{
    Causal, DType, Operand, Problem, ProblemBuilder,
    internals::{
        arch::{Arch, Target},
        cache::Cache,
        cuda::Compiler,
        kernels::{self, families},
        plan::{Kernel, Launch},
        workload::{LengthPattern, Outline, Packing},
    },
};

fn common_workloads() -> Vec<Outline> {
    let prefill = |dtype, head_dim| Outline::new(dtype, [4, 16, 4096, head_dim]);
    let in_half_precision = [64, 128, 256].into_iter().flat_map(|head_dim| {
        [
            prefill(DType::Bf16, head_dim),
            Outline { causal: Some(Causal::TopLeft), ..prefill(DType::F16, head_dim) },
            Outline { len_q: 1, heads_kv: 4, ..prefill(DType::Bf16, head_dim) },
            // Short caches, whose splits share a thread block.
            Outline { len_q: 1, len_k: 128, ..prefill(DType::Bf16, head_dim) },
            Outline { len_q: 1, len_k: 512, batch: 12, ..prefill(DType::Bf16, head_dim) },
        ]
    });
    let forward = in_half_precision.chain([64, 128].map(|head_dim| prefill(DType::F32, head_dim)));
    let backward = forward.clone().filter(|it| it.len_q > 1).map(|it| Outline { backward: true, ..it });
    let dropping = Outline { dropout: true, causal: Some(Causal::TopLeft), ..prefill(DType::Bf16, 64) };
    let training = [
        dropping,
        Outline { backward: true, ..dropping },
        Outline { backward: true, deterministic: true, ..prefill(DType::Bf16, 128) },
    ];
    let packed = |sequences, longest, head_dim| Outline {
        packing: Some(Packing::new(LengthPattern::Spread(None), 16384, [longest; 2])),
        ..Outline::new(DType::Bf16, [sequences, 16, longest, head_dim])
    };
    let documents = Outline { causal: Some(Causal::TopLeft), heads_kv: 4, ..packed(20, 2560, 128) };
    let packed =
        [documents, packed(480, 96, 64)].into_iter().flat_map(|it| [it, Outline { backward: true, ..it }]);
    // Few tiles on a long cache, whose keys are split.
    let split = [64, 128]
        .map(|head_dim| Outline { len_k: 65536, ..Outline::new(DType::Bf16, [1, 2, 500, head_dim]) });
    let paged = |page, [tokens, len_q]: [u32; 2], head_dim| Outline {
        page: Some(page),
        packing: Some(Packing { pattern: LengthPattern::Spread(None), tokens: [tokens, 100_000] }),
        causal: Some(Causal::BottomRight),
        heads_kv: 8,
        len_k: 8192,
        ..Outline::new(DType::Bf16, [64, 32, len_q, head_dim])
    };
    let (steps, mixed) = ([64, 1], [2111, 2048]);
    let latent = |page| Outline { latent: true, heads_kv: 1, head_dim_v: 512, ..paged(page, steps, 64) };
    let serving = [
        paged(16, steps, 128),
        paged(16, mixed, 128),
        paged(1, mixed, 128),
        paged(16, mixed, 256),
        paged(256, mixed, 64),
        Outline { kv_dtype: DType::F8E4M3, ..paged(16, steps, 128) },
        latent(64),
        latent(1),
    ];
    forward.chain(backward).chain(training).chain(packed).chain(split).chain(serving).collect()
}

/// Every workload on sm_90, and every third on each other architecture. A head dim has five forward workloads,
/// so each architecture gets each of the five at one head dim.
#[test]
fn defaults_compile_without_spills() {
    assert_no_spills(|arch, turn| arch == Arch::SM_90 || turn % 3 == 0);
}

#[test]
#[ignore = "compiles hundreds of kernels"]
fn every_default_compiles_without_spills_for_every_architecture() {
    assert_no_spills(|_, _| true);
}

/// `is_chosen` is given a number that rises by one with each workload and each architecture.
fn assert_no_spills(is_chosen: impl Fn(Arch, usize) -> bool) {
    let mut launches = HashMap::new();
    for family in families() {
        let mut served = 0;
        for (first, target) in Arch::all().map(Target::typical).enumerate() {
            let turns = (first..).zip(common_workloads());
            for (_, workload) in turns.filter(|(turn, _)| is_chosen(target.arch, *turn)) {
                let problem = workload.problem().unwrap();
                if family.is_backward() == workload.backward && family.supports(&problem, &target).is_ok() {
                    served += 1;
                    let config = family.default_config(&problem, &target);
                    let name = format!("{} {workload} `{config}`", target.arch);
                    let program = family.program(&problem, &config, &target).expect(&name);
                    launches
                        .extend(program.launches().map(|it| (it.kernel.clone(), (name.clone(), it.clone()))));
                }
            }
        }
        assert!(served > 0, "{} serves none of these workloads", family.name());
    }

    assert_compile_well(&launches);
}

/// Head dims that need padding, the gradient of a sum, and a batch of two axes.
#[test]
fn defaults_for_awkward_layouts_compile_without_spills() {
    let bf16 = |shape| Problem::builder(DType::Bf16, shape);
    let windows = bf16([512, 12, 49, 32]).mask(DType::Bool).strides(Operand::Mask, [0, 0, 49, 1]);
    let windows = windows.batch_axes(Operand::Mask, &[[128, 0], [4, 49 * 49]]);
    let swap = |all: ProblemBuilder, it| all.batch_axes(it, &[[2, 1 << 22], [4, 2 << 22]]);
    let swapped = [Operand::Q, Operand::K, Operand::V].into_iter().fold(bf16([8, 8, 4096, 128]), swap);
    let calls = [bf16([4, 16, 4096, 61]).strides(Operand::OutGrad, [0; 4]), windows, swapped];
    assert_compile_well(&default_launches(calls.into_iter().flat_map(|it| [it.clone(), it.backward()])));
}

#[test]
fn defaults_with_functions_compile_without_spills() {
    let call = Problem::builder(DType::Bf16, [4, 16, 4096, 128]).table(DType::F32, &[16]).number(1024);
    let [score, keep] =
        ["s + table0[h] * (j - i)", "j <= i and i - j < number0"].map(|it| it.parse().unwrap());
    let call = call.score(score).keep(keep);
    assert_compile_well(&default_launches([call.clone().block_mask(128, 128), call.backward()]));
}

/// Both products are then the same instruction, which the simulator has its own version of.
#[test]
fn fp8_compiles_where_a_block_is_as_wide_as_the_values() {
    let workload = Outline {
        fp8_q: true,
        kv_dtype: DType::F8E4M3,
        head_dim_v: 64,
        ..Outline::new(DType::Bf16, [4, 16, 1024, 192])
    };
    let (config, target) = ("hopper block_k=64 q_regs".parse().unwrap(), Target::typical(Arch::SM_90));
    let program = kernels::program(&workload.problem().unwrap(), &config, &target).unwrap();
    let launches = program.launches().map(|it| (it.kernel.clone(), (workload.to_string(), it.clone())));
    assert_compile_well(&launches.collect());
}

/// Copied for each score, these took minutes to compile.
#[test]
fn costly_functions_make_small_kernels() {
    let [score, keep] = ["sin(s) + i / (j + 1)", "j * 0.5 % 2.5 < i // j"].map(|it| it.parse().unwrap());
    let call = Problem::builder(DType::Bf16, [4, 16, 4096, 128]).score(score).keep(keep);
    let (compiler, cache) = (Compiler::load().unwrap(), kernel_cache());
    for (_, launch) in default_launches([call]).values() {
        assert!(cache.cubin(compiler, launch).unwrap().bytes.len() < 200_000, "{}", launch.kernel.name);
    }
}

#[test]
fn appending_and_merging_compile_without_spills() {
    let step = Problem::builder(DType::Bf16, [8, 32, 1, 128]).heads_kv(8).paged(99, 16).len_k(160);
    let step = step.key_lengths().append(1);
    let turned = step.clone().rotary(DType::F32, 160, 64);
    let (target, mut launches) = (Target::typical("sm_80".parse().unwrap()), HashMap::new());
    let appends = [step, turned.clone(), turned.allow_lowp_kv(DType::F8E4M3, 1.0, 1.0)].map(|builder| {
        let problem = builder.build().unwrap();
        kernels::program(&problem, &kernels::default_config(&problem, &target).unwrap(), &target).unwrap()
    });
    for program in appends.into_iter().chain(kernels::merge_programs(DType::F16, &target)) {
        launches.extend(program.launches().map(|it| (it.kernel.clone(), ("sm_80".to_owned(), it.clone()))));
    }
    assert_compile_well(&launches);
}

/// On sm_90, by the rule of thumb.
fn default_launches(calls: impl IntoIterator<Item = ProblemBuilder>) -> HashMap<Kernel, (String, Launch)> {
    let (target, mut launches) = (Target::typical(Arch::SM_90), HashMap::new());
    for problem in calls.into_iter().map(|it| it.build().unwrap()) {
        let program =
            kernels::program(&problem, &kernels::default_config(&problem, &target).unwrap(), &target);
        launches.extend(
            program.unwrap().launches().map(|it| (it.kernel.clone(), (problem.to_string(), it.clone()))),
        );
    }
    launches
}

fn kernel_cache() -> Cache {
    Cache::new(Some(concat!(env!("CARGO_TARGET_TMPDIR"), "/cache").into()))
}

/// Each with the name of a call that launches it.
fn assert_compile_well(launches: &HashMap<Kernel, (String, Launch)>) {
    let cache = kernel_cache();
    let compiler = Compiler::load().unwrap();
    let faults = launches.par_iter().filter_map(|(kernel, (name, launch))| {
        let fault = match cache.cubin(compiler, launch) {
            Err(cause) => cause.to_string(),
            Ok(cubin) if cubin.spilled_bytes > 0 => format!("spills {} bytes", cubin.spilled_bytes),
            Ok(cubin) if cubin.serialized => cubin.log,
            Ok(_) => return None,
        };
        Some(format!("{name}: {}: {fault}", kernel.name))
    });
    let faults: Vec<_> = faults.collect();
    assert!(faults.is_empty(), "{} of {} kernels:\n{}", faults.len(), launches.len(), faults.join("\n"));
}
