//! How well the default suite's records serve shapes that it does not have.

use std::iter;

use sdpa_tune::{
    Causal, DType,
    internals::{
        arch::{Arch, Target},
        cuda::Device,
        db::{Database, Dispatcher, Machine, Record, Source},
        kernels,
        workload::{Outline, Workload, suite},
    },
};

use crate::sandbox::Sandbox;

/// The two that most models have, and then as many others. The suite lacks some of those.
const HEAD_DIMS: [[u32; 12]; 2] = [
    [64, 64, 64, 64, 64, 64, 128, 128, 128, 128, 128, 128],
    [16, 32, 40, 48, 72, 80, 96, 112, 160, 192, 224, 256],
];

/// Half are plain forward calls. The others decode, train, have a mask tensor or are in fp32.
fn draw(random: &mut fastrand::Rng) -> Outline {
    let between =
        |random: &mut fastrand::Rng, low: f64, high: f64| (low * (high / low).powf(random.f64())) as u32;
    let (kind, length) = (random.u32(..10), between(random, 200.0, 16000.0));
    let batch = between(random, 4000.0, 32000.0).div_ceil(length);
    let (heads, is_usual) = (4 * random.u32(2..=8), kind >= 5 || random.bool());
    let head_dim = random.choice(HEAD_DIMS[usize::from(!is_usual)]).unwrap();
    let dtype = if kind == 9 { DType::F32 } else { random.choice([DType::Bf16, DType::F16]).unwrap() };
    let plain = Outline {
        heads_kv: heads / random.choice([1, 4]).unwrap(),
        ..Outline::new(dtype, [batch, heads, length, head_dim])
    };
    let causal = random.bool().then_some(Causal::TopLeft);
    match kind {
        5 => Outline { batch: between(random, 1.0, 64.0), len_q: 1, len_k: length.max(512), ..plain },
        6 | 7 => Outline { backward: true, causal, ..plain },
        8 => {
            let mask = random.choice(["padding", "documents:5", "causal-tensor:min"]).unwrap();
            Outline { mask: mask.parse().unwrap(), ..plain }
        }
        _ => Outline { causal, ..plain },
    }
}

fn shapes(count: usize) -> Vec<Workload> {
    let (mut random, suite) = (fastrand::Rng::with_seed(crate::seed()), suite::load("default").unwrap());
    iter::repeat_with(|| Workload::from(draw(&mut random)))
        .filter(|it| !suite.contains(it))
        .take(count)
        .collect()
}

pub fn most_shapes_have_a_neighbour_in_the_default_suite() {
    let target = Target::typical(Arch::SM_90);
    let untimed = |workload: Workload| {
        let config = kernels::default_config(&workload.problem().unwrap(), &target).unwrap();
        Record::placeholder(workload, &config, Machine::new("none", target, "none"))
    };
    let records: Database = suite::load("default").unwrap().into_iter().map(untimed).collect();
    let dispatcher = Dispatcher::new(target, None, [(Source::Shipped, &records)]);
    let source = |it: &Workload| dispatcher.lookup(&it.problem().unwrap(), None).unwrap().origin.source();
    let alone: Vec<_> =
        shapes(500).iter().filter(|it| source(it) == Source::RuleOfThumb).map(Workload::to_string).collect();
    assert!(alone.len() <= 50, "{} of 500 have none:\n{}", alone.len(), alone.join("\n"));
}

/// Dispatch has the shipped records, and those in `SDPA_TUNE_DB`.
pub fn lookup_lands_near_tuning(target: Target) {
    let (user, gpu) = (Database::of_user(None).unwrap(), Device::open(0).unwrap().name().to_owned());
    let databases = [(Source::User, &user), (Source::Shipped, Database::shipped().unwrap())];
    let dispatcher = Dispatcher::new(target, Some(&gpu), databases);
    let pick = |shape: Workload| {
        let choice = dispatcher.lookup(&shape.problem().unwrap(), None).unwrap();
        (shape, choice.config.clone(), choice.origin.to_string())
    };
    let [mean, worst] = Sandbox::new().behind_tuning(&Vec::from_iter(shapes(20).into_iter().map(pick)));
    assert!(mean <= 1.04 && worst <= 1.12);
}
