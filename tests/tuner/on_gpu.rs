//! The tests that need a GPU, and the worker that plants bad kernels on it.

use std::{fs, sync::Arc};

use libtest_mimic::{Completion, Trial};
use sdpa_tune::{
    DType, Result,
    internals::{
        arch::{Arch, Target},
        cuda::{Compiler, Device},
        kernels::{self, Config},
        plan::Program,
        tune::{Admitted, Code, GpuFacts, GpuRig, Prepared, Rejection, Rig},
        workload::Outline,
    },
};

use crate::{
    from_model, off_suite,
    sandbox::{Finished, Sandbox, finish},
};

const PROBLEM: &str = "--batch 2 --heads 8 --len-q 2048 --head-dim 64";

/// The causes that the planted candidates must be rejected with, and the bodies of their kernels. The
/// first has the real kernel. The one that hangs ends by itself, in case its process is not killed.
const PLANTS: [(&str, Option<&str>); 4] = [
    ("wrong", None),
    ("wrong", Some("")),
    ("faults", Some(r#"if (blockIdx.x + threadIdx.x == 0) asm volatile("trap;");"#)),
    (
        "hangs",
        Some(
            r#"auto now = [] {
                 unsigned long long nanoseconds;
                 asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
                 return nanoseconds;
               };
               if (blockIdx.x + threadIdx.x == 0) for (auto start = now(); now() - start < 5'000'000'000ull;) {}"#,
        ),
    ),
];

fn workload() -> Outline {
    Outline::new(DType::Bf16, [2, 8, 2048, 64])
}

/// The configs to race: one for each plant, and then one that is left alone.
fn configs(target: &Target) -> Vec<Config> {
    kernels::candidates(&workload().problem().unwrap(), target).unwrap()[1..=PLANTS.len() + 1].to_vec()
}

/// Twice as fast and finite, as it leaves out half the keys.
fn hasty_program(config: &Config, target: &Target) -> Program {
    kernels::program(&Outline { len_k: 1024, ..workload() }.problem().unwrap(), config, target).unwrap()
}

fn planted_cubin(program: &Program, body: &str, arch: Arch) -> Vec<u8> {
    let name = program.launches().last().unwrap().kernel.name;
    let source = format!("extern \"C\" __global__ void {name}() {{ {body} }}");
    Compiler::load().unwrap().compile(&source, arch).unwrap().bytes
}

/// The real GPU. Where the working folder has a file named `plant`, it swaps some candidates' code.
pub struct Planted(GpuRig, Target);

impl Rig for Planted {
    fn count() -> Result<usize> {
        GpuRig::count()
    }

    fn start(ordinal: usize) -> Result<(Self, GpuFacts)> {
        // Now, as this would count against a candidate's time limit.
        Compiler::load()?;
        GpuRig::start(ordinal).map(|(rig, facts)| (Self(rig, facts.target()), facts))
    }

    fn open(&mut self, job: &Arc<Prepared>, inspector: &[u8], forward: Option<&Code>) -> Result<()> {
        self.0.open(job, inspector, forward)
    }

    fn enter(&mut self, config: &Config, code: &Code) -> Result<Result<Admitted, Rejection>> {
        let (mut code, target) = (code.clone(), &self.1);
        if fs::exists("plant").unwrap() {
            match configs(target).iter().zip(PLANTS).find(|(planted, _)| *planted == config) {
                Some((_, (_, None))) => code.program = hasty_program(config, target),
                Some((_, (_, Some(body)))) => {
                    *code.cubins.last_mut().unwrap() = planted_cubin(&code.program, body, target.arch)
                }
                None => {}
            }
        }
        self.0.enter(config, &code)
    }

    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>> {
        self.0.lap(order)
    }
}

pub fn trials() -> Vec<Trial> {
    let on_gpu = |name: &str, test: fn(Target)| {
        // The context is gone again before the test starts.
        Trial::ignorable_test(format!("gpu::{name}"), move || match Device::open(0).map(|it| it.target()) {
            Ok(target) => {
                test(target);
                Ok(Completion::Completed)
            }
            Err(_) => Ok(Completion::ignored_with("no GPU")),
        })
    };
    vec![
        Trial::test("the_plants_compile", || {
            the_plants_compile();
            Ok(())
        }),
        Trial::test("most_shapes_have_a_neighbour_in_the_default_suite", || {
            off_suite::most_shapes_have_a_neighbour_in_the_default_suite();
            Ok(())
        }),
        on_gpu("planted_candidates_lose", planted_candidates_lose),
        // These need the GPU to themselves.
        on_gpu("a_budget_lands_near_the_exhaustive_search", a_budget_lands_near_the_exhaustive_search)
            .with_ignored_flag(true),
        on_gpu("lookup_lands_near_tuning", off_suite::lookup_lands_near_tuning).with_ignored_flag(true),
        on_gpu(
            "a_model_is_tuned_soon_and_then_served_from_its_bundle",
            from_model::a_model_is_tuned_soon_and_then_served_from_its_bundle,
        )
        .with_ignored_flag(true),
    ]
}

fn the_plants_compile() {
    for target in ["sm_80", "sm_90"].map(|arch| Target::typical(arch.parse().unwrap())) {
        for (config, (_, body)) in configs(&target).iter().zip(PLANTS) {
            let program = kernels::program(&workload().problem().unwrap(), config, &target).unwrap();
            let kernels =
                |program: &Program| program.launches().map(|it| it.kernel.clone()).collect::<Vec<_>>();
            match body {
                Some(body) => assert!(planted_cubin(&program, body, target.arch).starts_with(b"\x7fELF")),
                None => assert_eq!(kernels(&hasty_program(config, &target)), kernels(&program)),
            }
        }
    }
}

fn planted_candidates_lose(target: Target) {
    let (sandbox, configs) =
        (Sandbox::new(), configs(&target).iter().map(Config::to_string).collect::<Vec<_>>());
    fs::write(sandbox.path("plant"), "").unwrap();
    let mut command = sandbox.command(&format!("{PROBLEM} --time-limit 2s"));
    let run = finish(command.args(configs.iter().flat_map(|config| ["--config", config]))).succeeded();
    for config in &configs {
        eprintln!("{config}: {}", run.candidate(0, config)["rejected"]);
    }
    let causes: Vec<_> = configs.iter().map(|config| run.cause(config)).collect();
    assert_eq!(causes, [&PLANTS.map(|(cause, _)| Some(cause))[..], &[None]].concat());

    let record = sandbox.records("user.toml").remove(0);
    assert!(run.cause(run.winner(0)).is_none() && record.time_us <= record.default_us.unwrap());
    assert_eq!(record.candidates.timed as usize, run.candidates(0).len() - PLANTS.len());
    eprintln!("`{}` won in {:.1} µs, after {:.1?}", run.winner(0), record.time_us, run.took);
}

/// None has a shipped record.
const THREE_SHAPES: &str = "problem = [
  { batch = 8, heads = 16, len_q = 2048, head_dim = 64 },
  { batch = 2, heads = 16, len_q = 3000, head_dim = 128, causal = true },
  { batch = 4, heads = 16, len_q = 4096, head_dim = 64, mask = 'documents:8' },
]";

/// The kernels are compiled beforehand, so that the result does not depend on the machine's cores.
fn a_budget_lands_near_the_exhaustive_search(target: Target) {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("three.toml"), THREE_SHAPES).unwrap();
    let search = |line: &str| finish(&mut sandbox.command(&format!("{line} --suite three.toml"))).succeeded();
    search(&format!("cache fill --candidates --gpu {}", target.arch));
    let exhaustive = search("--exhaustive --db exhaustive.toml");
    eprintln!("the exhaustive search took {:.1?}", exhaustive.took);
    let budget = (exhaustive.took / 4).div_f64(1.1);
    let budgeted = search(&format!("--budget {}ms", budget.as_millis()));
    eprintln!("that with a budget of {budget:.1?} took {:.1?}", budgeted.took);

    // The exhaustive search timed both winners side by side: in its final, or else in its heat.
    let behind = |shape: usize| {
        let [ours, best] = [&budgeted, &exhaustive].map(|run| exhaustive.candidate(shape, run.winner(shape)));
        let stage = if ours["final_us"].is_null() { "heat_us" } else { "final_us" };
        let ratio = ours[stage].as_f64().unwrap() / best[stage].as_f64().unwrap();
        let timed =
            |run: &Finished| run.candidates(shape).iter().filter(|it| it["rejected"].is_null()).count();
        let (name, few, all) = (&budgeted.shapes()[shape]["shape"], timed(&budgeted), timed(&exhaustive));
        eprintln!("{name}: the winner of {few} takes {ratio:.3} of the time of the winner of {all}");
        ratio
    };
    assert!([0, 1, 2].map(behind).iter().all(|&ratio| ratio <= 1.02));
    assert!(budgeted.took <= exhaustive.took / 4);
}
