//! Which record a call gets.

use std::collections::HashSet;

use super::*;
use crate::{
    kernels,
    problem::{Causal, Operand, Problem},
    workload::{LengthPattern, Packing, Workload, suite},
};

const SHIPPED_GPUS: [&str; 2] = ["NVIDIA H100 80GB HBM3", "NVIDIA H200"];

#[test]
fn sources_and_gpus_have_their_order() {
    let on = |gpu: &str, length| {
        let mut record = record(square(length));
        record.measured_on.gpu = gpu.to_owned();
        record
    };
    let user = Database::from_iter([on("Another", 1024), on(GPU, 1024)]);
    let bundle = Database::from_iter([on(GPU, 1024), on("Another", 2048)]);
    let shipped = Database::from_iter([on(GPU, 2048), on("Another", 8192), on(GPU, 8192)]);
    let layers = [(Source::Shipped, &shipped), (Source::User, &user), (Source::Bundle, &bundle)];
    let dispatcher = Dispatcher::new(target(), Some(GPU), layers);
    for (length, source, exact, gpu) in [
        (1024, Source::User, true, GPU),
        (2048, Source::Bundle, true, "Another"),
        (8192, Source::Shipped, true, GPU),
        (9216, Source::Shipped, false, GPU),
    ] {
        let origin = dispatcher.lookup(&square(length).problem().unwrap(), None).unwrap().origin.clone();
        assert_eq!((origin.source(), origin.is_exact()), (source, exact), "{origin}");
        assert!(origin.to_string().ends_with(gpu), "{origin}");
    }
}

#[test]
fn a_few_queries_at_the_end_of_a_cache_are_like_unmasked_ones() {
    let plain = Outline { len_q: 4, ..square(8192) };
    let [top_left, bottom_right] =
        [Causal::TopLeft, Causal::BottomRight].map(|corner| Outline { causal: Some(corner), ..plain });
    let borrowing = dispatcher([record(plain)]);
    assert_eq!([top_left, bottom_right].map(|it| found(&borrowing, it)), [None, Some(plain)]);
    let tuned = dispatcher([plain, bottom_right].map(record));
    assert_eq!([plain, bottom_right].map(|it| found(&tuned, it)), [Some(plain), Some(bottom_right)]);
}

#[test]
fn only_near_shapes_of_like_regime_are_borrowed() {
    let dispatcher = dispatcher([1024, 8192].map(square).map(record));
    let near = square(2048);
    assert_eq!(found(&dispatcher, near), Some(square(1024)));
    assert_eq!(found(&dispatcher, square(4096)), Some(square(8192)));
    for like in [
        Outline { dtype: DType::F16, kv_dtype: DType::F16, ..near },
        Outline { softcap: true, heads_kv: 4, ..near },
        Outline { mask: "key-lengths".parse().unwrap(), ..near },
        Outline { head_dim: 112, head_dim_v: 96, ..near },
    ] {
        assert_eq!(found(&dispatcher, like), Some(square(1024)), "{like}");
    }
    for unlike in [
        square(1 << 17),
        Outline { causal: Some(Causal::TopLeft), ..near },
        Outline { head_dim_v: 64, ..near },
        Outline { mask: "window:256".parse().unwrap(), ..near },
        Outline { len_q: 1, ..near },
    ] {
        assert_eq!(found(&dispatcher, unlike), None, "{unlike}");
    }
}

#[test]
fn a_head_dim_borrows_from_the_next_wider_one_that_has_its_tiles() {
    let of = |dim| Outline::new(DType::Bf16, [4, 16, 1024, dim]);
    let dispatcher = dispatcher([80, 96, 128].map(of).map(record));
    let lenders = [64, 72, 88, 104, 136].map(|dim| found(&dispatcher, of(dim)));
    assert_eq!(lenders, [None, Some(of(80)), Some(of(96)), Some(of(128)), None]);
    let exact = |dim| dispatcher.lookup(&of(dim).problem().unwrap(), None).unwrap().origin.is_exact();
    assert_eq!([88, 96].map(exact), [false, true]);
}

#[test]
fn tiles_that_would_pad_lose_to_a_farther_record() {
    let hopper = |block_k| SHORT.replace("block_k=128", &format!("block_k={block_k}"));
    let of = |len_q, len_k| Outline { len_k, ..Outline::new(DType::Bf16, [33, 16, len_q, 128]) };
    let dispatcher = dispatcher([won_by(of(256, 288), &hopper(96)), won_by(of(256, 384), &hopper(128))]);
    assert_eq!(found(&dispatcher, of(256, 192)), Some(of(256, 288)));
    assert_eq!(found(&dispatcher, of(256, 256)), Some(of(256, 384)));
}

#[test]
fn padding_counts_in_a_family_with_no_estimate_too() {
    let of = |length| Outline::new(DType::F32, [32, 16, length, 64]);
    let dispatcher =
        dispatcher([won_by(of(256), "portable block_q=128"), won_by(of(448), "portable block_q=64")]);
    assert_eq!([250, 300].map(|length| found(&dispatcher, of(length))), [Some(of(256)), Some(of(448))]);
}

fn won_by(workload: Outline, config: &str) -> Record {
    Record { config: (&config.parse::<Config>().unwrap()).into(), ..record(workload) }
}

const TALL: &str = "hopper block_q=192 block_k=64 q_stages=2 o_shared pingpong chain";
const SHORT: &str = "hopper block_q=128 block_k=128 q_stages=2 o_shared pingpong chain";

#[test]
fn tiles_that_would_leave_a_wave_nearly_empty_lose_to_a_farther_record() {
    let of = |heads| Outline::new(DType::Bf16, [1, heads, 1152, 128]);
    let dispatcher = dispatcher([won_by(of(14), SHORT), won_by(of(22), TALL)]);
    // Nine short tiles a head, or six tall ones, on 132 SMs.
    assert_eq!([13, 15].map(|heads| found(&dispatcher, of(heads))), [Some(of(14)), Some(of(22))]);
}

#[test]
fn a_measurement_outweighs_the_estimate_near_its_shape() {
    let of = |length| Outline::new(DType::Bf16, [64, 16, length, 128]);
    let estimate =
        |config: &str| kernels::estimate(&of(250).problem().unwrap(), &config.parse().unwrap(), &target());
    assert!(estimate(TALL).unwrap() > 1.1 * estimate(SHORT).unwrap());
    let dispatcher = dispatcher([won_by(of(256), TALL), won_by(of(512), SHORT)]);
    assert_eq!(found(&dispatcher, of(250)), Some(of(256)));
}

#[test]
fn a_decoding_step_borrows_only_from_close_by_and_only_splits_that_suit_it() {
    let step =
        |batch, len_k| Outline { len_k, heads_kv: 8, ..Outline::new(DType::Bf16, [batch, 32, 1, 128]) };
    let dispatcher =
        dispatcher([won_by(step(32, 4096), "decode block_k=32 stages=4 tiles_per_sm=2 teams=1")]);
    assert_eq!(found(&dispatcher, step(32, 5000)), Some(step(32, 4096)));
    assert_eq!(found(&dispatcher, step(32, 32768)), None);
    // One split each of 136 heads, which leaves most of the bandwidth idle.
    assert_eq!(found(&dispatcher, step(17, 4096)), None);
}

#[test]
fn a_record_that_is_illegal_for_the_problem_displaces_no_other() {
    let step =
        |len_q, len_k| Outline { len_k, heads_kv: 1, ..Outline::new(DType::Bf16, [16, 32, len_q, 64]) };
    let legal = won_by(step(2, 1024), "decode block_k=32 stages=3 tiles_per_sm=2 teams=2");
    let too_many_warps = won_by(step(1, 512), "decode block_k=32 stages=3 tiles_per_sm=4 teams=4");
    assert_eq!(found(&dispatcher([legal, too_many_warps]), step(2, 512)), Some(step(2, 1024)));
}

fn packed(sequences: u32, tokens: u32, longest: u32) -> Outline {
    let packing = Some(Packing::new(LengthPattern::Spread(None), tokens, [longest; 2]));
    Outline { packing, ..Outline::new(DType::Bf16, [sequences, 32, longest, 128]) }
}

#[test]
fn packed_and_rectangular_batches_share_no_record() {
    let rectangular = Outline::new(DType::Bf16, [8, 32, 2048, 128]);
    assert_eq!(found(&dispatcher([record(rectangular)]), packed(8, 16384, 2048)), None);
    assert_eq!(found(&dispatcher([record(packed(8, 16384, 2048))]), rectangular), None);
}

#[test]
fn a_packed_batch_borrows_by_its_mean_length_whatever_maximum_it_states() {
    let all @ [short, documents, one_long] =
        [packed(176, 16384, 256), packed(20, 16384, 2560), packed(20, 16384, 12000)];
    let dispatcher = dispatcher(all.map(record));
    for own in all {
        let origin = dispatcher.lookup(&own.problem().unwrap(), None).unwrap().origin.clone();
        assert!(origin.is_exact() && *origin.record.unwrap().workload == own, "{own}");
    }
    for (call, nearest) in [
        (packed(1400, 131_072, 300), short),
        (packed(200, 18000, 8192), short),
        (packed(23, 18000, 2300), documents),
        (packed(23, 18000, 18000), documents),
        (packed(23, 18000, 14000), one_long),
    ] {
        assert_eq!(found(&dispatcher, call), Some(nearest), "{call}");
    }
}

#[test]
fn a_winner_on_short_sequences_serves_no_call_that_may_have_a_long_one() {
    for dtype in [DType::Bf16, DType::F32] {
        let of = |sequences, longest| Outline {
            dtype,
            kv_dtype: dtype,
            ..packed(sequences, 34 * sequences, longest)
        };
        let config = kernels::default_config_of(
            &of(960, 96).problem().unwrap(),
            kernels::family("portable").ok(),
            &target(),
        );
        let dispatcher = dispatcher([won_by(of(960, 96), &config.unwrap().to_string())]);
        assert_eq!(found(&dispatcher, of(4000, 128)), Some(of(960, 96)));
        assert_eq!(found(&dispatcher, of(960, 8192)), None);
    }
}

#[test]
fn a_training_run_keeps_to_one_record_as_its_batches_change() {
    let documents = packed(20, 16384, 2560);
    let dispatcher = dispatcher([won_by(documents, TALL), won_by(packed(176, 16384, 256), SHORT)]);
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..100 {
        let step = packed(random.u32(14..40), random.u32(12_000..20_000), random.u32(1500..4096));
        assert_eq!(found(&dispatcher, step), Some(documents), "{step}");
    }
}

#[test]
fn an_awkward_call_borrows_from_its_repacked_form_until_it_has_a_record_of_its_own() {
    let [odd, padded] = [33, 40].map(|head_dim| Outline::new(DType::Bf16, [2, 16, 2048, head_dim]));
    let config =
        |dispatcher: Dispatcher| dispatcher.lookup(&odd.problem().unwrap(), None).unwrap().config.clone();
    assert_eq!(
        config(dispatcher([won_by(padded, SHORT)])),
        SHORT.parse::<Config>().unwrap().with_repack(true)
    );
    let own = dispatcher([won_by(padded, SHORT), won_by(odd, "portable")]);
    assert_eq!(config(own), "portable".parse().unwrap());
}

#[test]
fn each_shipped_gpu_finds_its_own_record_of_the_whole_default_suite() {
    for gpu in SHIPPED_GPUS {
        let dispatcher =
            Dispatcher::new(target(), Some(gpu), [(Source::Shipped, Database::shipped().unwrap())]);
        for workload in suite::load("default").unwrap() {
            let origin = dispatcher.lookup(&workload.problem().unwrap(), None).unwrap().origin.clone();
            assert!(origin.is_exact() && origin.to_string().ends_with(gpu), "{workload} on {gpu}: {origin}");
        }
    }
}

#[test]
fn a_prepared_mask_changes_no_choice_and_needs_no_other_kernel() {
    let workload = |length| Outline { mask: "causal-tensor".parse().unwrap(), ..square(length) };
    let scanning = Config::from_names("hopper", [("block_q", 128), ("block_k", 64), ("scan", 1)]).unwrap();
    let dispatcher = dispatcher([Record { config: (&scanning).into(), ..record(workload(1024)) }]);
    for (length, source) in [(1024, Source::User), (2048, Source::User), (1 << 16, Source::RuleOfThumb)] {
        let plain = workload(length).problem().unwrap();
        let prepared = plain.prepared();
        let scan = kernels::scan_program(&prepared, &target()).unwrap();
        let [plain, prepared] = [plain, prepared].map(|problem| dispatcher.lookup(&problem, None).unwrap());
        assert_eq!((&prepared.config, prepared.origin.source()), (&plain.config, source));
        assert_eq!(prepared.origin.to_string(), plain.origin.to_string());
        assert_eq!(prepared.program.summary_bytes, scan.workspace_bytes);
        let in_two_parts = scan.launches().chain(prepared.program.launches());
        assert!(in_two_parts.map(|it| &it.kernel).eq(plain.program.launches().map(|it| &it.kernel)));
    }
}

#[test]
fn a_growing_cache_needs_few_kernels() {
    let (shipped, empty) = (Database::shipped().unwrap(), &Database::default());
    let gpus = SHIPPED_GPUS.into_iter().chain([GPU]).map(Some).chain([None]);
    for (gpu, database) in gpus.map(|gpu| (gpu, shipped)).chain([(None, empty)]) {
        let name = format!("{gpu:?} with {} records", database.records().len());
        let dispatcher = Dispatcher::new(target(), gpu, [(Source::Shipped, database)]);
        for (batch, head_dim) in
            [1, 2, 3, 4, 8, 20, 32, 64].into_iter().flat_map(|batch| [(batch, 64), (batch, 128)])
        {
            let step = Outline { heads_kv: 8, ..Outline::new(DType::Bf16, [batch, 32, 1, head_dim]) };
            let (mut kernels, mut firsts) = (HashSet::new(), Vec::new());
            // Every short length, and two within each of the smallest blocks after those.
            for len_k in (1..512).chain((512..=8192).step_by(7)) {
                let choice = dispatcher.lookup(&Outline { len_k, ..step }.problem().unwrap(), None).unwrap();
                for launch in choice.program.launches().filter(|it| kernels.insert(it.kernel.clone())) {
                    firsts.push(format!("{} of `{}` at {len_k} keys", launch.kernel.name, choice.config));
                }
            }
            assert!(kernels.len() <= 6, "batch {batch}, d{head_dim}, on {name}: {firsts:#?}");
        }
    }
}

#[test]
fn the_memo_tells_close_problems_apart() {
    let dispatcher = dispatcher([record(square(1024))]);
    let builder = Problem::builder(DType::Bf16, [4, 16, 1024, 128]);
    let others =
        [builder.clone().softcap(5.0), builder.clone().strides(Operand::Out, [1 << 21, 128, 2048, 1])];
    for other in others {
        for problem in [&builder, &other, &builder].map(|builder| builder.build().unwrap()) {
            let choice = dispatcher.lookup(&problem, None).unwrap();
            assert_eq!(*choice.program, kernels::program(&problem, &choice.config, &target()).unwrap());
            assert!(Arc::ptr_eq(&choice, &dispatcher.lookup(&problem, None).unwrap()));
        }
    }
}

#[test]
fn calls_of_one_shape_each_find_their_own_record() {
    let plain = square(1024);
    let contiguous = Problem::builder(DType::Bf16, [4, 16, 1024, 128]).build().unwrap();
    let workloads = [
        plain.into(),
        Outline { sinks: true, ..plain }.into(),
        Outline { max_scores: true, ..plain }.into(),
        Workload::exact(&contiguous, None).unwrap(),
    ];
    let all = dispatcher(workloads.clone().map(|workload| Record { workload, ..record(plain) }));
    for workload in workloads {
        let origin = all.lookup(&workload.problem().unwrap(), None).unwrap().origin.clone();
        assert!(origin.is_exact() && origin.record.unwrap().workload == workload, "{workload}");
    }
    let with_sinks = Outline { sinks: true, ..plain };
    for (measured, called) in [(plain, with_sinks), (with_sinks, plain)] {
        let choice = dispatcher([record(measured)]).lookup(&called.problem().unwrap(), None).unwrap();
        assert!(!choice.origin.is_exact(), "{called}");
    }
}

#[test]
fn a_call_that_is_not_worth_rounding_keeps_the_records_of_16_bits() {
    let target = Target::typical(Arch::SM_90);
    let dispatcher = Dispatcher::new(target, None, [(Source::Shipped, Database::shipped().unwrap())]);
    let choice = |call: crate::ProblemBuilder| dispatcher.lookup(&call.build().unwrap(), None).unwrap();
    let call = |head_dim| Problem::builder(DType::Bf16, [1, 32, 16384, head_dim]);
    let [allowed, plain] = [call(64).allow_fp8(), call(64)].map(choice);
    assert!(plain.origin.record.is_some() && allowed.origin.record == plain.origin.record);
    assert!(!allowed.config.to_string().contains("quantise"));
    assert!(choice(call(256).allow_fp8()).config.to_string().contains("quantise"));

    let is_rounded = |length| {
        let call = Problem::builder(DType::Bf16, [1, 32, length, 128]).allow_fp8();
        choice(call).config.to_string().contains("quantise")
    };
    assert_eq!([6000, 32768].map(is_rounded), [false, true]);
}
