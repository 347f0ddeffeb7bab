//! Every kernel's own source against the f64 reference, with no GPU.

mod simulator;

use std::{collections::HashSet, error::Error, process::ExitCode, sync::Arc};

use libtest_mimic::{Arguments, Trial};
use sdpa_tune::internals::{
    arch::Arch,
    verify::{Backend, Check, Invariance, Stop},
};
use simulator::{Simulator, harness};

/// What is also run for an architecture with less shared memory and none of Hopper's instructions.
const ON_OLDER_GPUS: [&str; 4] = ["::contiguous", "::d128_", "::d256_", "::d1024_"];

/// These groups are large, and mostly test headers that both families of a direction include.
const SHARED_GROUPS: &str = "dims masks layout sizes rules mask_grad weights functions invariant sinks alibi max_scores dropout nested";

/// Each costs about a third of a second to compile. `docs/testing.md` states these.
const MOST_KERNELS: [(&str, usize); 2] = [("", 1500), ("::pairs::", 250)];

/// A mistake that kernels are prone to, made in the source of one that is right.
struct Fault {
    name: &'static str,
    check: &'static str,
    config: &'static str,
    /// The call's other kernels stay as they are.
    kernel: &'static str,
    right: &'static str,
    wrong: &'static str,
    /// Part of the message that must report it. Empty where the seed decides how it shows.
    report: &'static str,
}

const PLAIN: Fault = Fault {
    name: "",
    check: "hopper::layout::contiguous::ragged",
    config: "hopper block_q=128 block_k=64 o_shared",
    kernel: "hopper_forward",
    right: "",
    wrong: "",
    report: "rows are wrong",
};

const BACKWARD: Fault = Fault {
    check: "hopper-backward::layout::contiguous::backward",
    config: "hopper-backward one_pass late_dq late_send",
    kernel: "hopper_backward",
    report: "",
    ..PLAIN
};

const SPLITS_MERGED: Fault = Fault {
    check: "hopper::cache::steps::ragged",
    config: "hopper block_q=128 block_k=64",
    kernel: "finish_spans",
    right: "if (!is_malformed) merge_queries(p, tally);",
    report: "",
    ..PLAIN
};

const FAULTS: [Fault; 23] = [
    Fault {
        name: "causal_bound_off_by_one",
        check: "hopper::rules::top_left::ragged",
        right: "diagonal + p.keys_after + 1",
        wrong: "diagonal + p.keys_after + 2",
        ..PLAIN
    },
    Fault { name: "dropped_barrier_wait", right: "await_keys(v_ring);", wrong: "", report: "", ..PLAIN },
    Fault {
        name: "buffer_released_early",
        right: "wgmma_wait<0>(); pin(o); v_ring.release();",
        wrong: "v_ring.release(); wgmma_wait<0>(); pin(o);",
        ..PLAIN
    },
    Fault {
        name: "wrong_descriptor_stride",
        right: "STRIDE_BYTES = 8 * PANEL_ROW_BYTES",
        wrong: "STRIDE_BYTES = 4 * PANEL_ROW_BYTES",
        ..PLAIN
    },
    Fault {
        name: "store_past_the_last_row",
        config: "hopper block_q=128 block_k=64",
        right: "if (rows.index[half] < height) store_rounded",
        wrong: "if (rows.index[half] <= height) store_rounded",
        report: "of Out, outside its",
        ..PLAIN
    },
    Fault {
        name: "scores_read_before_their_wait",
        right: "wgmma_wait<PENDING>();",
        wrong: "wgmma_wait<PENDING + 1>();",
        report: "wgmma",
        ..PLAIN
    },
    Fault {
        name: "output_not_rescaled",
        check: "hopper::scores::spikes::ragged",
        right: "scale_rows(o, shrink);",
        wrong: ";",
        ..PLAIN
    },
    Fault {
        name: "heavy_weights_summed_unrounded",
        check: "hopper::dominance::bf16::ragged",
        right: "sum[half] + surplus_of(half)",
        wrong: "sum[half]",
        ..PLAIN
    },
    Fault {
        name: "maxima_raised_by_the_whole_warp",
        check: "hopper::isolation::sharp::ragged",
        right: "raised = !rises(half) ?",
        wrong: "raised = !(highest > row_max[half]) ?",
        report: "other rows and unseen keys",
        ..PLAIN
    },
    Fault {
        name: "smallest_corrections_dropped",
        check: "hopper-fp32::dtypes::fp32_sharp::ragged",
        config: "hopper-fp32",
        kernel: "hopper_fp32_forward",
        right: "use(part, pair);",
        wrong: "use(part, part < 2 ? pair : 0);",
        ..PLAIN
    },
    Fault {
        name: "buffer_never_released",
        right: "k_ring.release();",
        wrong: "k_ring.advance();",
        report: "deadlock",
        ..PLAIN
    },
    Fault {
        name: "dropped_proxy_fence",
        right: "fence_async_proxy(); sync_warp();",
        wrong: "sync_warp();",
        report: "no proxy fence",
        ..PLAIN
    },
    Fault {
        name: "buffer_refilled_under_a_load",
        config: "hopper block_q=128 block_k=64 q_regs",
        right: "fence_async_proxy(); sync_warp(); release();",
        wrong: "sync_warp(); release();",
        report: "no proxy fence",
        ..PLAIN
    },
    Fault {
        name: "exit_before_the_last_store",
        right: "if (O_SHARED) tma_await_store_reads();",
        wrong: "",
        report: "tensor copies still use its shared memory",
        ..PLAIN
    },
    Fault {
        name: "dropped_wait_for_the_previous_kernel",
        right: "await_previous_kernel();",
        wrong: "",
        report: "waited for the previous kernel",
        ..PLAIN
    },
    Fault {
        name: "no_wait_after_working_beside_the_previous_kernel",
        right: "await_previous_kernel();",
        report: "no block has waited",
        ..SPLITS_MERGED
    },
    Fault {
        name: "tile_past_shared_memory",
        right: "shared_base() + O_AT",
        wrong: "shared_base() + 2 * O_AT",
        report: "bytes of shared memory",
        ..PLAIN
    },
    Fault {
        name: "dq_staged_over_the_one_in_flight",
        right: "pin(dq); tma_await_store_reads();",
        wrong: "pin(dq);",
        ..BACKWARD
    },
    Fault {
        name: "last_dq_never_sent",
        right: "stage_dq(); if (LATE_SEND) send_dq();",
        wrong: "stage_dq(); staged_block = NO_BLOCK;",
        report: "rows are wrong",
        ..BACKWARD
    },
    // These also show that the device splits keys in their cases.
    Fault { name: "steps_never_merged", ..SPLITS_MERGED },
    Fault { name: "prompt_never_merged", check: "hopper::cache::split_prompt::ragged", ..SPLITS_MERGED },
    Fault {
        name: "no_schedule_where_splits_round_down",
        check: "hopper::cache::whole_waves::ragged",
        kernel: "list_spans",
        right: "const Splitter shares(p);",
        wrong: "const Splitter shares(p); if (shares.tenths_added == 0) return;",
        ..SPLITS_MERGED
    },
    Fault {
        name: "balanced_keys_never_merged",
        check: "decode::cache::balanced::one_long::ragged",
        config: "decode block_k=32 stages=3",
        kernel: "combine_portions",
        right: "if (!any_lane(splits > 0)) return;",
        wrong: "if (portion.count > 4) return;",
        ..SPLITS_MERGED
    },
];

impl Fault {
    /// Replaces `right` wherever it stands, however it is laid out on lines.
    fn plant(&self, source: &str) -> Result<String, String> {
        if !source.contains(&format!(" {}(", self.kernel)) {
            return Ok(source.to_owned());
        }
        let words: Vec<_> = self.right.split_whitespace().collect();
        let (mut planted, mut rest) = (String::new(), source);
        while let Some(at) = rest.find(words[0]) {
            let end = words.iter().try_fold(&rest[at..], |text, word| text.trim_start().strip_prefix(word));
            planted += &rest[..at];
            planted += if end.is_some() { self.wrong } else { words[0] };
            rest = end.unwrap_or(&rest[at + words[0].len()..]);
        }
        planted += rest;
        if planted == source {
            Err(format!("the kernel has no `{}` any more", self.right))
        } else {
            Ok(planted)
        }
    }

    /// The kernel must pass as it is, and be reported once it is changed.
    fn must_be_caught(&'static self, seed: u64, sound: &Simulator) -> Result<(), Stop> {
        let checks = Check::all_under(Arch::SM_90, &self.config.parse()?);
        let check = checks.iter().find(|check| check.name() == self.check).expect("a fault names a check");
        check.run(sound)?;
        let faulty = Simulator::new(seed, Box::new(|source| self.plant(&source)));
        check.program()?.launches().try_for_each(|launch| faulty.compile(launch))?;
        match check.run(&faulty) {
            Err(Stop::Failed(report)) if report.contains(self.report) => Ok(()),
            other => Err(Stop::Failed(format!("expected a failure with `{}`, got {other:?}", self.report))),
        }
    }
}

/// Whether a check is left to `--ignored` and to the GPU, as a near twin of it runs. Names take turns by
/// their hashes, so a new case changes no other's turn.
fn is_spared(name: &str, names: &HashSet<String>) -> bool {
    let plain = name.trim_end_matches("::scanned");
    let (family, case) = plain.split_once("::").unwrap_or_default();
    let group = case.split("::").next().unwrap_or_default();
    let turn = |text: &str, turns: u8| usize::from(blake3::hash(text.as_bytes()).as_bytes()[0] % turns);
    let has = |family: &str, case: &str| names.contains(&format!("{family}::{case}"));

    // The family on warpgroup products that serves the case, and the one on warp products.
    let direction = if family.ends_with("backward") { "-backward" } else { "" };
    let is_fp32 = has(&format!("hopper-fp32{direction}"), case);
    let rivals =
        [if is_fp32 { "hopper-fp32" } else { "hopper" }, "portable"].map(|it| format!("{it}{direction}"));
    // `decode` is what serves few queries. The rivals still run the case in its other shape.
    let stands_by = has("decode", case)
        && case.strip_suffix("decoding").is_some_and(|it| has(family, &format!("{it}ragged")));
    let is_shared = SHARED_GROUPS.split(' ').any(|it| it == group) && rivals.iter().all(|it| has(it, case));
    let resting = match group {
        _ if stands_by => rivals.get(turn(case, 2)),
        "pairs" if is_fp32 => rivals.get(turn(case, 2)),
        _ => rivals.get(turn(case, 3)).filter(|_| is_shared),
    };

    let must_meet_both = group == "pairs" && !case.contains("functions") && !family.contains("fp32");
    let has_twin = names.contains(&format!("{plain}::scanned")) && !must_meet_both;
    let is_left_out = match group {
        "space" => turn(plain, 3) > 0,
        "random" => turn(case, 10) > 0,
        "winners" => turn(case, 6) > 0,
        _ => false,
    };
    resting.is_some_and(|it| it == family)
        || has_twin && turn(plain, 2) == usize::from(name == plain)
        || is_left_out
}

/// It only plans, so it is quick however many there are.
fn kernels_are_few(checks: &[Check]) -> Result<(), Stop> {
    for (part, most) in MOST_KERNELS {
        let programs: Vec<_> =
            checks.iter().filter(|it| it.name().contains(part)).flat_map(Check::programs).collect();
        let kernels: HashSet<_> = programs.iter().flat_map(|it| it.launches()).map(|it| &it.kernel).collect();
        if kernels.len() > most {
            let count = kernels.len();
            return Err(Stop::Failed(format!(
                "the checks with `{part}` in their names need {count} kernels, and may have {most}; give new \
                 cases the dtypes, head dims and rules of others"
            )));
        }
    }
    Ok(())
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let (arguments, seed) = (Arguments::from_args(), simulated_gpu::seed()?);
    let simulator = Arc::new(Simulator::new(seed, Box::new(Ok)));
    let small: Vec<_> = harness::checks(Arch::SM_90)?.into_iter().filter(|check| !check.is_huge()).collect();
    let names = small.iter().map(|check| check.name().to_owned()).collect();
    let test = |name: String, check: Check| {
        let is_ignored = is_spared(&name, &names);
        let (simulator, own) = (simulator.clone(), check.clone());
        let with_seed = move |stop| match stop {
            Stop::Failed(reason) => Stop::Failed(format!("{reason}\n  SDPA_TUNE_TEST_SEED={seed}")),
            skipped => skipped,
        };
        (
            harness::trial(name, move || own.run(&*simulator).map_err(with_seed))
                .with_ignored_flag(is_ignored),
            check,
        )
    };

    let mut tests: Vec<_> = small.into_iter().map(|check| test(check.name().to_owned(), check)).collect();
    let mut older = harness::checks("sm_86".parse()?)?;
    older.retain(|check| ON_OLDER_GPUS.iter().any(|part| check.name().contains(part)));
    tests.extend(older.into_iter().map(|check| test(format!("sm_86::{}", check.name()), check)));
    harness::compile_selected(&arguments, &tests, &*simulator);

    let planted = FAULTS.iter().map(|fault| {
        let simulator = simulator.clone();
        harness::trial(format!("planted::{}", fault.name), move || fault.must_be_caught(seed, &simulator))
    });
    let usual = tests.iter().filter(|(trial, _)| !trial.has_ignored_flag());
    let checks: Vec<_> = usual.map(|(_, check)| check.clone()).collect();
    let mut trials: Vec<Trial> = tests.into_iter().map(|(trial, _)| trial).collect();
    trials.extend(planted);
    trials.push(harness::trial("planted::stretches_merged_out_of_order".to_owned(), move || {
        let fault = Fault {
            kernel: "finish_spans",
            right: "first_part + split",
            wrong: "first_part + splits - 1 - split",
            ..PLAIN
        };
        let faulty = Simulator::new(seed, Box::new(move |source| fault.plant(&source)));
        match Invariance::all(Arch::SM_90, 0, false)[0].run(&faulty) {
            Err(Stop::Failed(report)) if report.contains("has other bits") => Ok(()),
            other => Err(Stop::Failed(format!("expected other bits, got {other:?}"))),
        }
    }));
    trials.extend(Invariance::all(Arch::SM_90, seed, false).into_iter().map(|property| {
        let simulator = simulator.clone();
        harness::trial(property.name(), move || property.run(&*simulator))
    }));
    trials.push(harness::trial("kernels_are_few".to_owned(), move || kernels_are_few(&checks)));
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}
