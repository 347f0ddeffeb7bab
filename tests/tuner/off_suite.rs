//! How well the default suite's records serve shapes that it does not have.

use sdpa_tune::{
    Causal, DType,
    internals::{
        arch::{Arch, Target},
        cuda::Device,
        db::{Database, Dispatcher, Machine, Record, Source},
        kernels,
        workload::{LengthPattern, Outline, Packing, Workload, suite},
    },
};

use crate::sandbox::Sandbox;

/// The two that most models have, and then as many others. The suite lacks some of those.
const HEAD_DIMS: [[u32; 12]; 2] = [
    [64, 64, 64, 64, 64, 64, 128, 128, 128, 128, 128, 128],
    [16, 32, 40, 48, 72, 80, 96, 112, 160, 192, 224, 256],
];

/// Of every ten, three are plain forward calls. The others are packed or paged, decode, train, have a mask tensor
/// or are in fp32.
fn draw(index: u32, random: &mut fastrand::Rng) -> Outline {
    let between =
        |random: &mut fastrand::Rng, low: f64, high: f64| (low * (high / low).powf(random.f64())) as u32;
    let (kind, length) = (index % 10, between(random, 200.0, 16000.0));
    let batch = between(random, 4000.0, 32000.0).div_ceil(length);
    let (heads, is_usual) = (4 * random.u32(2..=8), kind >= 3 || random.bool());
    let head_dim = random.choice(HEAD_DIMS[usize::from(!is_usual)]).unwrap();
    let dtype = if kind == 9 { DType::F32 } else { random.choice([DType::Bf16, DType::F16]).unwrap() };
    let plain = Outline {
        heads_kv: heads / random.choice([1, 4]).unwrap(),
        ..Outline::new(dtype, [batch, heads, length, head_dim])
    };
    let causal = random.bool().then_some(Causal::TopLeft);
    let spread = |tokens| Some(Packing { pattern: LengthPattern::Spread(None), tokens });
    match kind {
        3 => {
            let (batch, backward) = (3 * batch + 2, random.bool());
            Outline { batch, packing: spread([batch * length / 3; 2]), causal, backward, ..plain }
        }
        4 => {
            let (batch, len_k) = (between(random, 2.0, 200.0), length.max(512).next_multiple_of(256));
            let page = random.choice([1, 16, 32, 64, 256]);
            Outline { batch, len_q: 1, len_k, page, packing: spread([batch, batch * len_k / 3]), ..plain }
        }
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
    (0..)
        .map(|index| Workload::from(draw(index, &mut random)))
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
    // Such a family borrows only from very near shapes, by design.
    let is_alone = |it: &Workload| {
        let choice = dispatcher.lookup(&it.problem().unwrap(), None).unwrap();
        choice.origin.source() == Source::RuleOfThumb && !choice.config.family().has_close_rule_of_thumb()
    };
    let alone: Vec<_> = shapes(500).into_iter().filter(is_alone).map(|it| it.to_string()).collect();
    assert!(alone.len() <= 25, "{} of 500 have none:\n{}", alone.len(), alone.join("\n"));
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
    assert!(mean <= 1.03 && worst <= 1.12);
}
