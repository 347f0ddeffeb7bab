//! Planning must work for any valid problem, on any architecture, far past the sizes that tests can run.

use proptest::{array, option, prelude::*, sample::select};

use super::inputs::written;
use crate::{
    arch::{Arch, Target},
    error::{ErrorKind, Result},
    kernels::{self, Config},
    plan::{Binder, Program, TensorMap, Value},
    problem::{
        Causal,
        DType::{Bf16, Bool, F8E4M3, F8E5M2, F16, F32},
        Operand, Problem, ProblemBuilder, Weights,
    },
};

/// Pairs of one shape. Only the first of each may be broadcast.
const OPERANDS: [(Operand, Operand); 5] = [
    (Operand::Q, Operand::QGrad),
    (Operand::K, Operand::KGrad),
    (Operand::V, Operand::VGrad),
    (Operand::OutGrad, Operand::Out),
    (Operand::Mask, Operand::MaskGrad),
];

/// Empty, tiny, or beside a power of two up to `2^bits`.
fn count(bits: u32) -> impl Strategy<Value = usize> {
    prop_oneof![
        1 => Just(0),
        12 => 1..=9_usize,
        6 => 1..=1_usize << bits.min(13),
        8 => (1..=bits, 0..3_usize).prop_map(|(power, beside)| (1 << power) + beside - 1),
    ]
}

fn head_dim() -> impl Strategy<Value = usize> {
    prop_oneof![2 => (1..=32_usize).prop_map(|eights| 8 * eights), 1 => 0..=1024_usize, 1 => count(10)]
}

/// Mostly what the fastest kernels need.
fn alignment() -> impl Strategy<Value = usize> {
    prop_oneof![24 => Just(16), 1 => select(&[1, 2, 4, 8])]
}

/// Which axes are broadcast, and an alignment.
fn storage() -> impl Strategy<Value = ([bool; 4], usize)> {
    let broadcast = [0.3, 0.3, 0.2, 0.05].map(proptest::bool::weighted);
    (broadcast, alignment())
}

/// What training adds to a problem.
#[derive(Clone, Copy, Debug)]
struct Training {
    backward: bool,
    deterministic: bool,
    dropout: f32,
    weights: Option<Weights>,
    /// The axes that a float mask's gradient is summed over.
    mask_grad: Option<[bool; 4]>,
}

impl Training {
    fn add_to(self, mut builder: ProblemBuilder) -> ProblemBuilder {
        builder = if self.backward { builder.backward() } else { builder };
        builder = if self.deterministic { builder.deterministic() } else { builder };
        self.weights.into_iter().fold(builder.dropout(self.dropout), ProblemBuilder::weights)
    }
}

prop_compose! {
    fn training()(
        (backward, deterministic) in (any::<bool>(), any::<bool>()),
        dropout in select(&[0.0, 0.0, 0.0, 0.1, 1.0]),
        weights in option::weighted(0.15, select(&[Weights::PerHead, Weights::Averaged])),
        mask_grad in option::weighted(0.4, any::<[bool; 4]>()),
    ) -> Training {
        Training { backward, deterministic, dropout, weights, mask_grad }
    }
}

/// Row-major, with stride 0 on the `broadcast` axes.
fn strides(shape: [usize; 4], broadcast: [bool; 4]) -> [usize; 4] {
    let (mut strides, mut stride) = ([0; 4], 1_usize);
    for axis in (0..4).rev().filter(|&axis| !broadcast[axis]) {
        strides[axis] = stride;
        stride = stride.saturating_mul(shape[axis]);
    }
    strides
}

prop_compose! {
    fn description()(
        (batch, heads_kv, groups) in (count(29), count(29), array::uniform2(select(&[1, 1, 1, 2, 3, 8, 71]))),
        (len_q, len_k, dim, dim_v) in (count(29), count(29), head_dim(), head_dim()),
        dtype in select(&[Bf16, F16, F32]),
        fp8 in option::weighted(0.2, select(&[F8E4M3, F8E5M2])),
        (mask, prepared) in (option::of(0..3_usize), any::<bool>()),
        causal in option::of(select(&[Causal::TopLeft, Causal::BottomRight])),
        window in option::weighted(0.3, (count(31), count(31))),
        (key_lengths, softcap, nested) in (any::<bool>(), any::<bool>(), proptest::bool::weighted(0.2)),
        (storages, alignments) in (array::uniform5(storage()), array::uniform5(alignment())),
        training in training(),
    ) -> Result<Problem> {
        let mut builder = Problem::builder(dtype, [batch, heads_kv * groups[0] * groups[1], len_q, dim])
            .heads_k_and_v(heads_kv, heads_kv * groups[1])
            .len_k(len_k)
            .head_dim_v(dim_v);
        builder = fp8.into_iter().fold(builder, |it, fp8| it.allow_lowp_kv(fp8, 1.0, 1.0));
        builder = causal.into_iter().fold(builder, |it, corner| it.causal(corner));
        builder = window.into_iter().fold(builder, |it, (before, after)| it.window(before, after));
        builder = if key_lengths { builder.key_lengths() } else { builder };
        builder = if softcap { builder.softcap(30.0) } else { builder };
        if let Some(mask) = mask.map(|index| [Bool, F32, dtype][index]) {
            builder = if prepared { builder.prepared_mask(mask) } else { builder.mask(mask) };
        }
        let heads = heads_kv * groups[0] * groups[1];
        let shapes = [
            [batch, heads, len_q, dim],
            [batch, heads_kv, len_k, dim],
            [batch, heads_kv * groups[1], len_k, dim_v],
            [batch, heads, len_q, dim_v],
            [batch, heads, len_q, len_k],
        ];
        for (index, (read, written)) in OPERANDS.into_iter().enumerate() {
            let (broadcast, alignment) = storages[index];
            builder = builder.strides(read, strides(shapes[index], broadcast)).alignment(read, alignment);
            builder = builder.alignment(written, alignments[index]);
        }
        if let Some(summed) = training.mask_grad.filter(|_| mask.is_some_and(|index| index > 0)) {
            builder = builder.mask_grad(std::array::from_fn(|axis| if summed[axis] { 1 } else { shapes[4][axis] }));
        }
        // Two axes in the other order, where the batch has a factor to spare.
        for (index, (read, _)) in OPERANDS.into_iter().enumerate().filter(|_| nested && batch % 2 == 0) {
            let stride = strides(shapes[index], storages[index].0)[0];
            builder = builder.batch_axes(read, &[[2, stride], [batch / 2, stride.saturating_mul(2)]]);
        }
        training.add_to(builder).build()
    }
}

/// The sequences, the queries of each, and the keys that each has room for.
fn batch() -> impl Strategy<Value = [usize; 3]> {
    [count(14), count(16), count(29)]
}

prop_compose! {
    /// It still lacks the sizes of its [`batch`].
    fn cache()(
        (heads_kv, group) in (1..=9_usize, select(&[1, 2, 7, 8, 128])),
        (dim, dim_v, latent) in (head_dim(), count(9), proptest::bool::weighted(0.3)),
        (dtype, fp8) in (select(&[Bf16, F16, F32]), option::weighted(0.2, Just(F8E4M3))),
        (page, key_starts, scheduled) in (option::of(count(9)), proptest::bool::weighted(0.2), any::<bool>()),
        (causal, window) in (any::<bool>(), option::weighted(0.3, (count(31), count(31)))),
        (new_keys, rotary, alignment) in (option::of(count(12)), any::<bool>(), alignment()),
    ) -> ProblemBuilder {
        let builder = Problem::builder(dtype, [0, heads_kv * group, 0, dim]).heads_kv(heads_kv).head_dim_v(dim_v);
        let mut builder = builder.cache().key_lengths().alignment(Operand::K, alignment);
        builder = page.into_iter().fold(builder, |it, keys| it.paged(100_000, keys));
        builder = fp8.into_iter().fold(builder, |it, fp8| it.allow_lowp_kv(fp8, 1.0, 1.0));
        builder = window.into_iter().fold(builder, |it, (before, after)| it.window(before, after));
        builder = new_keys.into_iter().fold(builder, ProblemBuilder::append);
        builder = if rotary && new_keys.is_some() { builder.rotary(F32, 99, dim / 2 * 2) } else { builder };
        builder = if causal { builder.causal(Causal::BottomRight) } else { builder };
        builder.with(|it| (it.q_latent, it.key_starts, it.schedule) = (latent, key_starts, scheduled))
    }
}

fn sized(cache: ProblemBuilder, [sequences, queries, keys]: [usize; 3], is_packed: bool) -> Result<Problem> {
    let builder = if is_packed { cache.packed(sequences) } else { cache };
    builder
        .len_k(keys)
        .with(|it| (it.shape[0], it.shape[2]) = (if is_packed { 1 } else { sequences }, queries))
        .build()
}

fn problem() -> impl Strategy<Value = Problem> {
    let on_cache =
        (cache(), batch(), any::<bool>()).prop_map(|(cache, batch, packed)| sized(cache, batch, packed));
    prop_oneof![5 => description(), 1 => on_cache].prop_filter_map("the builder refuses it", Result::ok)
}

fn target() -> impl Strategy<Value = Target> {
    let arch = prop_oneof![Just(Arch::SM_90), select(Arch::all().collect::<Vec<_>>())];
    (arch, 1..=256_u32).prop_map(|(arch, sm_count)| Target { arch, sm_count })
}

struct Unbound;

impl Binder for Unbound {
    fn address(&self, _: Operand) -> u64 {
        0
    }

    fn encode(&self, _: &TensorMap) -> Result<[u8; 128]> {
        Ok([0; 128])
    }
}

fn assert_launchable(program: &Program, target: &Target) {
    for launch in program.launches() {
        let kernel = &launch.kernel;
        let fewest = u32::from(kernel.name != "clear_counter");
        assert!((fewest..1 << 31).contains(&launch.blocks), "{launch:?}");
        assert!((32..=1024).contains(&kernel.threads) && kernel.threads % 32 == 0, "{kernel:?}");
        assert!(kernel.shared_bytes <= target.arch.shared_bytes(), "{kernel:?}");
        for (name, value) in &launch.params.0 {
            let is_out_of_range = matches!(value, Value::Int(..0) | Value::Divisor(0 | 0x8000_0000..));
            // A window that is moved to the other corner may start after the diagonal, or end before it.
            assert!(!is_out_of_range || ["keys_before", "keys_after"].contains(name), "{name} is {value:?}");
        }
        // This panics on parameters that outgrow their capacity.
        launch.params.pack(&Unbound).unwrap();
    }
}

/// Past this a launch may be unable to number its blocks, which is a refusal like any other.
fn fits_a_gpu(problem: &Problem) -> bool {
    let distinct_rows = |sizes: [u32; 4], strides: [u64; 4]| {
        (0..3).map(|axis| if strides[axis] == 0 { 1 } else { u64::from(sizes[axis]) }).product::<u64>()
    };
    let mask_rows =
        problem.mask.filter(|it| !it.is_empty()).map_or(0, |it| distinct_rows(it.sizes, it.strides));
    let written_bytes: u64 = written(problem).map(|(_, layout)| layout.span_bytes()).sum();
    let has_scores = problem.options.weights.is_some() || problem.options.mask_grad.is_some();
    let cells =
        [problem.batch(), problem.heads(), problem.len_q().div_ceil(16), problem.len_k().div_ceil(16)];
    let longer = problem.len_q().max(problem.len_k()).div_ceil(16).max(1);
    let fits_a_pass = u64::from(problem.batch() * problem.heads()) * u64::from(longer) < 1 << 27;
    (!problem.is_backward() || fits_a_pass)
        && (!has_scores || cells.map(|it| it.max(1)).into_iter().fold(1, u32::saturating_mul) < 1 << 30)
        && written_bytes.max(problem.out.span_bytes()) < 1 << 39
        && mask_rows * u64::from(problem.len_k().div_ceil(512)) < 1 << 31
}

fn assert_defaults_are_legal(problem: &Problem, target: &Target) {
    let able = kernels::families_for(problem)
        .filter(|it| problem.rows() > 0 && it.supports(problem, target).is_ok());
    let defaults = able.map(|family| family.default_config(problem, target));
    for config in defaults.chain([kernels::default_config(problem, target).unwrap()]) {
        match kernels::program(problem, &config, target) {
            Ok(program) => assert_launchable(&program, target),
            Err(error) => assert!(!fits_a_gpu(problem), "`{config}` is illegal: {error}"),
        }
    }
}

#[test]
fn the_most_queries_have_a_default() {
    let builder = Problem::builder(Bf16, [1, 1, 1 << 29, 8]).len_k(16).allow_lowp_kv(F8E4M3, 1.0, 1.0);
    assert_defaults_are_legal(&builder.build().unwrap(), &Target::typical(Arch::SM_90));
}

proptest! {
    #![proptest_config(ProptestConfig {
        failure_persistence: None,
        max_local_rejects: u32::MAX,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        ..ProptestConfig::with_cases(10_000)
    })]

    #[test]
    fn every_default_is_legal(problem in problem(), target in target()) {
        assert_defaults_are_legal(&problem, &target);
    }

    #[test]
    fn the_largest_batchs_memory_serves_all_within_it(
        (cache, is_packed) in (cache(), any::<bool>()),
        (one, other) in (batch(), batch()),
        target in target(),
    ) {
        let needs = |choose: fn(usize, usize) -> usize| {
            let problem = sized(cache.clone(), std::array::from_fn(|axis| choose(one[axis], other[axis])), is_packed).ok()?;
            let able = kernels::families_for(&problem).filter(|it| problem.rows() > 0 && it.supports(&problem, &target).is_ok());
            let programs = able.flat_map(|it| kernels::program(&problem, &it.default_config(&problem, &target), &target));
            Some(programs.map(|it| [it.workspace_bytes, it.schedule_bytes]).collect::<Vec<_>>())
        };
        for large in needs(usize::max).unwrap_or_default() {
            for small in needs(usize::min).unwrap_or_default() {
                assert!(small[0] <= large[0] && small[1] <= large[1], "{small:?} exceeds {large:?}");
            }
        }
    }

    #[test]
    fn any_knob_values_are_launchable_or_refused(problem in problem(), target in target(), seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        for family in kernels::families_for(&problem) {
            let knobs = family.knobs().iter().map(|knob| (knob.name, knob.values[random.usize(..knob.values.len())]));
            let config = Config::from_names(family.name(), knobs).unwrap().with_repack(random.bool());
            match kernels::program(&problem, &config, &target) {
                Ok(program) => assert_launchable(&program, &target),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}"),
            }
            if problem.rows() > 0 && family.supports(&problem, &target).is_ok() {
                for config in random.choose_multiple(family.search_space(&problem, &target), 2) {
                    kernels::program(&problem, &config, &target).iter().for_each(|it| assert_launchable(it, &target));
                }
            }
        }
    }
}
