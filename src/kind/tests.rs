use std::sync::LazyLock;

use proptest::prelude::*;

use super::*;
use crate::{
    arch::Target,
    db::{Database, Dispatcher, Source},
    kernels,
    plan::{Kernel, distinct_launches},
    problem::{ProblemBuilder, Weights},
};

const CORNERS: [Causal; 2] = [Causal::TopLeft, Causal::BottomRight];

fn grouped([batch, len_q, len_k]: [usize; 3]) -> ProblemBuilder {
    Problem::builder(DType::Bf16, [batch, 32, len_q, 128]).heads_kv(8).len_k(len_k)
}

fn packed([batch, len_q, len_k]: [usize; 3]) -> ProblemBuilder {
    let tokens = |longest: usize| longest + (batch - 1) * longest.div_ceil(2);
    grouped([1, tokens(len_q), tokens(len_k)]).packed(batch).max_lengths(len_q, len_k)
}

/// Its rows are as long as the keys, of whichever parity.
fn masked(sizes @ [_, len_q, len_k]: [usize; 3], dtype: DType, has_one_row: bool) -> ProblemBuilder {
    let strides = if has_one_row { [len_k, 0, 0, 1] } else { [len_q * len_k, 0, len_k, 1] };
    grouped(sizes).mask(dtype).strides(Operand::Mask, strides)
}

/// Each makes calls of one kind as a program would, and the flag picks between two ways to.
const KINDS: &[fn([usize; 3], bool) -> ProblemBuilder] = &[
    |sizes, way| grouped(sizes).causal(CORNERS[usize::from(way)]),
    |sizes, way| grouped(sizes).scale(if way { 0.3 } else { 2.0 }),
    |sizes, way| masked(sizes, DType::Bool, way),
    |sizes, way| masked(sizes, DType::Bf16, way).causal(Causal::BottomRight).softcap(50.0),
    |sizes, way| grouped(sizes).causal(CORNERS[usize::from(way)]).window(127, 0).sinks(),
    |sizes, _| grouped(sizes).causal(Causal::BottomRight).key_lengths(),
    |sizes, _| grouped(sizes).alignment(Operand::K, 2),
    |sizes, _| grouped(sizes).heads_kv(32).weights(Weights::Averaged),
    |sizes, way| packed(sizes).causal(Causal::BottomRight).with(|it| it.key_lengths = way),
    |sizes, way| {
        let queries = if way { packed(sizes) } else { grouped(sizes).key_lengths().append(1) };
        let call = queries.paged(999, 16).len_k(sizes[2]).causal(Causal::BottomRight);
        call.with(|it| it.schedule = sizes[2].is_multiple_of(2))
    },
    |sizes, way| grouped(sizes).causal(CORNERS[usize::from(way)]).backward(),
    |sizes, way| masked(sizes, DType::Bool, way).dropout(0.1).backward(),
    |sizes, _| packed(sizes).causal(Causal::TopLeft).backward(),
    |sizes, way| grouped(sizes).causal(CORNERS[usize::from(way)]).invariant(),
    |sizes, _| packed(sizes).causal(Causal::BottomRight).invariant(),
    |sizes, _| packed(sizes).paged(999, 16).len_k(sizes[2]).causal(Causal::BottomRight).invariant(),
    |sizes, way| grouped(sizes).causal(CORNERS[usize::from(way)]).fp8(1.0, 1.0, 1.0),
    |sizes, _| grouped(sizes).allow_fp8(),
    |sizes, way| grouped(sizes).causal(CORNERS[usize::from(way)]).with(|it| it.dtype = DType::F32),
    |sizes, way| masked(sizes, DType::Bool, way).with(|it| it.dtype = DType::F32).backward(),
    |sizes, _| packed(sizes).with(|it| it.dtype = DType::F32),
];

static DISPATCHERS: LazyLock<[Dispatcher; 3]> = LazyLock::new(|| {
    [("sm_90", 132, Some("NVIDIA H200")), ("sm_90", 78, None), ("sm_80", 108, None)].map(
        |(arch, sm_count, gpu)| {
            let target = Target { arch: arch.parse().unwrap(), sm_count };
            Dispatcher::new(target, gpu, [(Source::Shipped, Database::shipped().unwrap())])
        },
    )
});

fn kernels_of(kind: &Kind, dispatcher: &Dispatcher) -> Vec<Kernel> {
    let variants = dispatcher.variants_of(kind);
    distinct_launches(variants.iter().map(|it| &*it.program))
        .into_iter()
        .map(|it| it.kernel.clone())
        .collect()
}

fn kind_of(builder: ProblemBuilder) -> Kind {
    Kind::of(&builder.build().unwrap())
}

/// Prompts, single steps, chunks, and any two lengths.
fn sizes() -> impl Strategy<Value = [usize; 3]> {
    let up_to = |doublings: f64| (0.0..doublings).prop_map(|it| it.exp2() as usize);
    (up_to(8.0), up_to(13.0), up_to(16.0), 0..4).prop_map(|(batch, queries, keys, form)| {
        [
            [batch, queries, queries],
            [batch, 1, keys],
            [batch, queries, queries + keys],
            [batch, queries, keys],
        ][form as usize]
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn dispatch_keeps_to_the_kernels_of_the_kind(index in 0..KINDS.len(), gpu in 0..3_usize, sizes in sizes(), way: bool) {
        let (kind, problem) = (kind_of(KINDS[index]([2, 50, 70], false)), KINDS[index](sizes, way).build().unwrap());
        prop_assert_eq!(&Kind::of(&problem), &kind);
        let (choice, kernels) = (DISPATCHERS[gpu].lookup(&problem, None).unwrap(), kernels_of(&kind, &DISPATCHERS[gpu]));
        prop_assert!(choice.program.launches().all(|it| kernels.contains(&it.kernel)), "{problem}: {}", choice.config);
    }
}

#[test]
fn keeping_to_a_kind_costs_next_to_nothing_by_estimate() {
    let (dispatcher, mut random) = (&DISPATCHERS[0], fastrand::Rng::with_seed(0));
    let mut losses = Vec::new();
    for _ in 0..3000 {
        let [batch, queries, keys] =
            [8.0, 13.0, 16.0].map(|doublings| (doublings * random.f64()).exp2() as usize);
        let sizes = [[batch, queries, queries], [batch, 1, keys], [batch, queries, queries + keys]]
            [random.usize(..3)];
        let problem = KINDS[random.usize(..6)](sizes, true).build().unwrap();
        let configs = [
            dispatcher.lookup(&problem, None).unwrap().config.clone(),
            dispatcher.choices(&problem, None).next().unwrap().config,
        ];
        if let [Some(taken), Some(best)] =
            configs.map(|it| kernels::estimate(&problem, &it, &dispatcher.target()))
        {
            losses.push(taken / best);
        }
    }
    losses.sort_by(f32::total_cmp);
    let (mean, rare) = (losses.iter().sum::<f32>() / losses.len() as f32, losses[losses.len() * 99 / 100]);
    assert!(mean < 1.005 && rare < 1.15, "{mean} on average, and {rare} in one of a hundred");
}

#[test]
fn a_kind_has_few_kernels() {
    let counts =
        [0, 2, 9].map(|index| kernels_of(&kind_of(KINDS[index]([2, 50, 70], false)), &DISPATCHERS[0]).len());
    assert!(counts[0] <= 26 && counts[1] <= 38 && counts[2] <= 16, "{counts:?}");
}

#[test]
fn a_single_step_has_the_same_kernels_with_causality_and_without() {
    for step in [grouped([4, 1, 900]), grouped([4, 1, 900]).paged(99, 16), packed([4, 1, 900])] {
        let [plain, causal] = [step.clone(), step.causal(Causal::BottomRight)].map(|it| it.build().unwrap());
        assert_eq!(Part::of(&plain), Part::of(&causal));
        assert_eq!(
            DISPATCHERS[0].lookup(&plain, None).unwrap().program,
            DISPATCHERS[0].lookup(&causal, None).unwrap().program
        );
    }
}

#[test]
fn every_test_case_is_of_the_kind_that_its_kind_makes() {
    for case in crate::verify::cases::all() {
        let kind = Kind::of(&case.problem().unwrap());
        // Some have sizes of 0, and so no example.
        if let Ok(example) = kind.example() {
            assert_eq!(Kind::of(&example), kind, "{}", case.name);
        }
    }
}

#[test]
fn a_kind_tells_a_page_from_a_contiguous_caches_room() {
    let kind = |page, len_k| kind_of(grouped([2, 1, len_k]).paged(99, page));
    for page in [1, 5, 16, 96, 256, 1040, 4096] {
        assert_eq!(Kind::of(&kind(page, 9000).example().unwrap()), kind(page, 9000), "{page}");
    }
    assert_eq!([kind(16, 9), kind(1040, 9000)], [kind(16, 9000), kind(16, 9000)]);
    for room in [100, 200, 4096] {
        assert_eq!(kind(room, room), kind_of(grouped([2, 1, 77]).cache()));
    }
}

#[test]
fn a_difference_is_named_by_its_option() {
    let plain = || grouped([2, 50, 70]);
    for (other, words) in [
        (plain().softcap(50.0), "softcap (true here, none there)"),
        (plain().heads_kv(4), "heads_kv (4 here, 8 there)"),
        (plain().mask(DType::Bool).strides(Operand::Mask, [0, 0, 70, 1]), "mask (bool here, none there)"),
        (plain().alignment(Operand::K, 4), "the layout of k (rows aligned to 4 bytes here, none there)"),
        (packed([2, 50, 70]), "packed (true here, none there)"),
        (plain().causal(Causal::TopLeft), "causal (true here, none there)"),
    ] {
        assert_eq!(kind_of(other).differences(&kind_of(plain())), [words]);
    }
    let names = [0, 2, 9, 12]
        .map(|index| kind_of(KINDS[index]([2, 50, 70], true)).to_string().replace("bf16 h32/8 d128 ", ""));
    assert_eq!(names, ["causal", "bool-mask", "page16 causal=bottom-right", "packed causal backward"]);
}
