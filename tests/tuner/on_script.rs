//! The tests that need no GPU. Kernels are compiled and references computed as ever.

use std::{
    collections::HashSet,
    env, fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::{Command, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process_group};
use safetensors::{Dtype, tensor::TensorView};
use sdpa_tune::internals::db::Search;

use crate::{
    sandbox::{Finished, Sandbox, finish},
    scripted::{self, Part, Script},
};

/// Its kernels are small, and its batch size is not compiled into them.
const PROBLEM: &str = "--heads 4 --len-q 1 --len-k 1024 --head-dim 32";

macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        vec![$(Trial::test(concat!("scripted::", stringify!($test)), || {
            // So that only one test compiles.
            LazyLock::force(&SOUND);
            $test();
            Ok(())
        })),*]
    };
}

pub fn trials() -> Vec<Trial> {
    trials![
        each_bad_candidate_costs_only_itself,
        a_fault_or_hang_in_the_race_is_traced_to_its_candidate,
        a_family_that_only_faults_is_given_up,
        an_invariant_call_admits_no_other_bits,
        a_shape_with_no_sound_candidate_fails_the_run_but_not_the_others,
        a_search_starts_from_the_winners_of_like_shapes,
        chosen_configs_race_alone_and_displace_no_faster_record,
        a_record_that_proves_wrong_gives_way_to_a_slower_one,
        an_exhaustive_search_is_not_satisfied_by_a_usual_one,
        an_interrupted_run_keeps_its_shapes_and_the_next_goes_on,
        a_budget_is_kept_and_shared_among_all_shapes,
        a_budget_ends_a_wait_and_leaves_shapes_for_the_next_run,
        every_gpu_of_the_model_takes_shapes,
        other_gpus_take_over_from_one_that_is_lost,
        shards_merge_into_the_whole,
        a_gpu_in_use_is_warned_of,
        probe_takes_its_own_mask_to_the_worker,
        probe_counts_a_mask_function_as_a_mask,
        listed_lengths_reach_the_worker_and_the_record,
    ]
}

/// The configs that compile well, the default first.
static SOUND: LazyLock<Vec<String>> = LazyLock::new(|| {
    let run = tune(&Sandbox::new(), &Script::default(), "").succeeded();
    let sound = run.candidates(0).iter().filter(|it| it["rejected"].is_null());
    sound.map(|it| it["config"].as_str().unwrap().to_owned()).collect()
});

fn command(sandbox: &Sandbox, script: &Script, flags: &str) -> Command {
    let mut command = sandbox.command(&format!("{flags} {PROBLEM}"));
    command.env(scripted::VARIABLE, serde_json::to_string(script).unwrap());
    command.env("SDPA_TUNE_CACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/tuner-cache"));
    command
}

fn tune(sandbox: &Sandbox, script: &Script, flags: &str) -> Finished {
    finish(&mut command(sandbox, script, flags))
}

/// Each part goes to the sound config at that place.
fn cast(parts: &[(usize, Part)]) -> Script {
    Script {
        parts: parts.iter().map(|&(place, part)| (SOUND[place].clone(), part)).collect(),
        ..Script::default()
    }
}

fn batches(count: u32) -> String {
    format!("--batch {}", (1..=count).map(|batch| batch.to_string()).collect::<Vec<_>>().join(","))
}

fn gpus(names: &[&str]) -> Script {
    Script { gpus: names.iter().map(|&name| name.to_owned()).collect(), ..Script::default() }
}

/// One word of each line of the workers' log.
fn logged(sandbox: &Sandbox, word: usize) -> Vec<String> {
    let log = fs::read_to_string(sandbox.path(scripted::LOG)).unwrap_or_default();
    log.lines().filter_map(|line| line.split(' ').nth(word)).map(str::to_owned).collect()
}

#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        thread::sleep(Duration::from_millis(20));
    }
}

fn workers_have_ended(sandbox: &Sandbox) -> bool {
    // One that nobody has reaped has no command line.
    logged(sandbox, 0).iter().all(|id| fs::read(format!("/proc/{id}/cmdline")).unwrap_or_default().is_empty())
}

fn each_bad_candidate_costs_only_itself() {
    let (sandbox, last) = (Sandbox::new(), SOUND.len() - 1);
    let script = cast(&[
        (1, Part::Takes(60.0)),
        (2, Part::Scribbles),
        (3, Part::Faults),
        (4, Part::Hangs),
        (5, Part::Takes(70.0)),
        (last, Part::Crashes),
    ]);
    let run = tune(&sandbox, &script, "--time-limit 2s").succeeded().says("4 of");
    let causes = [2, 3, 4, last].map(|place| run.cause(&SOUND[place]).unwrap());
    assert_eq!((run.winner(0), causes), (&SOUND[1][..], ["wrong", "faults", "hangs", "faults"]));

    let record = sandbox.records("user.toml").remove(0);
    assert_eq!((record.time_us, record.runner_up_us), (60.0, Some(70.0)));
    assert!((100.0..140.0).contains(&record.default_us.unwrap()));
    assert_eq!(
        (record.candidates.timed as usize, record.candidates.search),
        (SOUND.len() - 4, Search::Usual)
    );
    assert_eq!(["wrong", "faults", "hangs"].map(|cause| record.candidates.rejected[cause]), [1, 2, 1]);
    assert!(workers_have_ended(&sandbox));
}

fn a_fault_or_hang_in_the_race_is_traced_to_its_candidate() {
    let script = cast(&[(3, Part::FaultsInTheRace), (7, Part::HangsInTheRace), (5, Part::Takes(60.0))]);
    let run = tune(&Sandbox::new(), &script, "--time-limit 1s").succeeded();
    assert_eq!([3, 7].map(|place| run.cause(&SOUND[place])), [Some("faults"), Some("hangs")]);
    assert_eq!(SOUND.iter().filter(|config| run.cause(config).is_some()).count(), 2);
    assert_eq!(run.winner(0), SOUND[5]);
}

fn an_invariant_call_admits_no_other_bits() {
    let odd = "portable block_q=16 block_k=64 warp_rows=16 sides=1 stages=2 teams=2 tiles_per_sm=0";
    let script = Script { parts: [(odd.to_owned(), Part::RoundsOtherwise)].into(), ..Script::default() };
    let run =
        |flags: &[&str]| finish(command(&Sandbox::new(), &script, "").args(flags).args(["--config", odd]));
    assert_eq!(run(&[]).succeeded().winner(0), odd);
    let invariant = run(&["--invariant"]).succeeded();
    assert!(invariant.winner(0) != odd && invariant.cause(odd) == Some("wrong"));
}

fn a_family_that_only_faults_is_given_up() {
    let script = Script { parts: [("decode".to_owned(), Part::Faults)].into(), ..Script::default() };
    let sandbox = Sandbox::new();
    let run = tune(&sandbox, &script, "").succeeded();
    assert!(SOUND[0].starts_with("decode") && run.winner(0).starts_with("portable"));
    let count = |cause| SOUND.iter().filter(|config| run.cause(config) == Some(cause)).count();
    assert!(count("faults") == 4 && count("untried") > 10);
    assert_eq!(sandbox.records("user.toml")[0].default_us, None);
}

fn a_shape_with_no_sound_candidate_fails_the_run_but_not_the_others() {
    let script = Script { parts: [("decode".to_owned(), Part::Scribbles)].into(), ..Script::default() };
    let (sandbox, flags) = (Sandbox::new(), "--batch 4,1000000 --config portable");
    let run = tune(&sandbox, &script, flags).says("no winner for 1 shape");
    assert_eq!((run.status, sandbox.records("user.toml").len()), (Some(1), 1));
    assert_eq!(run.shapes()[1]["rejected"]["cause"], "out-of-memory");

    // Only the decode family takes 8-bit keys.
    let run = tune(&sandbox, &script, "--kv-dtype e4m3 --config decode").says("no winner for 1 shape");
    assert_eq!((run.status, &run.shapes()[0]["rejected"]["cause"]), (Some(1), &"wrong".into()));
}

fn a_search_starts_from_the_winners_of_like_shapes() {
    let (sandbox, last) = (Sandbox::new(), SOUND.len() - 1);
    let script = cast(&[(last, Part::Takes(60.0))]);
    let is_second = |run: &Finished, shape: usize| run.candidates(shape)[1]["config"] == SOUND[last];
    let first_run = tune(&sandbox, &script, "--batch 4,5").succeeded();
    assert!(!is_second(&first_run, 0) && is_second(&first_run, 1));
    assert!(is_second(&tune(&sandbox, &script, "--batch 6").succeeded(), 0));
}

fn chosen_configs_race_alone_and_displace_no_faster_record() {
    let sandbox = Sandbox::new();
    let script = cast(&[(1, Part::Takes(60.0)), (2, Part::Takes(70.0))]);
    let race = || finish(command(&sandbox, &script, "").args(["--config", &SOUND[2]])).succeeded();
    let stored = || sandbox.records("user.toml").remove(0).time_us;
    let run = race();
    assert_eq!((run.candidates(0).len(), run.winner(0), stored()), (2, &SOUND[2][..], 70.0));
    // The winner of a few is no reason to skip the search.
    tune(&sandbox, &script, "").succeeded().says("Tuned 1 shape");
    assert_eq!((race().winner(0), stored()), (&SOUND[1][..], 60.0));
    tune(&sandbox, &script, "").succeeded().says("Kept 1 shape");
    tune(&sandbox, &script, "--config hopper").succeeded().says("did not race: unsupported");
}

fn a_record_that_proves_wrong_gives_way_to_a_slower_one() {
    let sandbox = Sandbox::new();
    tune(&sandbox, &cast(&[(1, Part::Takes(60.0))]), "").succeeded();
    let script = cast(&[(1, Part::Scribbles), (2, Part::Takes(70.0))]);
    finish(command(&sandbox, &script, "").args(["--config", &SOUND[2]])).succeeded().says("is wrong");
    assert_eq!(sandbox.records("user.toml")[0].time_us, 70.0);
}

fn an_exhaustive_search_is_not_satisfied_by_a_usual_one() {
    let sandbox = Sandbox::new();
    for (flags, is_kept) in
        [("", false), ("--exhaustive", false), ("--exhaustive", true), ("", true), ("--again", false)]
    {
        assert_eq!(
            tune(&sandbox, &Script::default(), flags).succeeded().shapes()[0]["kept"],
            is_kept,
            "{flags}"
        );
    }
    // Nor by a search on another GPU, or of other kernels.
    tune(&sandbox, &gpus(&["Other A100"]), "").succeeded().says("Tuned 1 shape");
    let (path, records) = (sandbox.path("user.toml"), sandbox.records("user.toml"));
    assert!(!records.iter().any(|record| record.is_stale()));
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("templates = \"", "templates = \"0"))
        .unwrap();
    tune(&sandbox, &Script::default(), "").succeeded().says("Tuned 1 shape");
}

fn an_interrupted_run_keeps_its_shapes_and_the_next_goes_on() {
    for signal in [Signal::INT, Signal::KILL] {
        let (sandbox, stuck) = (Sandbox::new(), Script { stuck_at_batch: Some(3), ..Script::default() });
        let mut command = command(&sandbox, &stuck, &batches(4));
        // SAFETY: `signal` may be called after a fork. Tests that run in the background inherit SIGINT ignored.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        wait_until(|| sandbox.records("user.toml").len() == 2 && logged(&sandbox, 3).len() == 3);
        // To the whole group, as from a terminal.
        kill_process_group(Pid::from_child(&child), signal).unwrap();
        assert!(!child.wait().unwrap().success());
        wait_until(|| workers_have_ended(&sandbox));

        let before = sandbox.records("user.toml");
        let run = tune(&sandbox, &Script::default(), &batches(4)).succeeded().says("Kept 2 shapes");
        assert_eq!(logged(&sandbox, 3)[3..], ["batch=3", "batch=4"]);
        assert_eq!(sandbox.records("user.toml")[..2], before);
        assert!(run.shapes().len() == 4 && run.shapes().iter().all(|shape| shape["winner"].is_string()));
    }
}

fn a_budget_is_kept_and_shared_among_all_shapes() {
    // In full this takes some 18 s, besides compiling, which has to start from nothing.
    let (sandbox, script) = (Sandbox::new(), Script { in_real_time: true, ..Script::default() });
    let mut command = command(&sandbox, &script, &format!("{} --budget 12s", batches(14)));
    let run = finish(command.env("SDPA_TUNE_CACHE", sandbox.path("empty")))
        .succeeded()
        .says("cut the search short");
    assert!((10.8..13.2).contains(&run.took.as_secs_f64()), "{:?}", run.took);
    let records = sandbox.records("user.toml");
    assert!(records.len() >= 13, "{}", run.notes);
    assert!(records.iter().all(|record| record.time_us <= record.default_us.unwrap()));
}

fn a_budget_ends_a_wait_and_leaves_shapes_for_the_next_run() {
    let (sandbox, stuck) = (Sandbox::new(), Script { stuck_at_batch: Some(2), ..Script::default() });
    let run = tune(&sandbox, &stuck, "--batch 1,2,3 --budget 6s").succeeded().says("did not reach 2");
    assert!(run.took < Duration::from_millis(6600) && workers_have_ended(&sandbox), "{:?}", run.took);

    let path = sandbox.path("user.toml");
    let hurried = fs::read_to_string(&path).unwrap().replace("{ timed", "{ search = 'partial', timed");
    fs::write(&path, hurried).unwrap();
    // The last has no winner, ever.
    for tuned in ["Tuned 3 shapes", "Tuned 0 shapes"] {
        tune(&sandbox, &Script::default(), "--batch 1,2,3,1000000 --budget 5m").says(tuned);
    }
    assert_eq!(logged(&sandbox, 3)[2..], ["batch=2", "batch=3", "batch=1"]);
}

fn every_gpu_of_the_model_takes_shapes() {
    let script = gpus(&["A100", "A30", "A100"]);
    let used = |sandbox: &Sandbox| logged(sandbox, 1).into_iter().collect::<HashSet<_>>();
    let sandbox = Sandbox::new();
    tune(&sandbox, &script, &batches(5)).succeeded().says("5 shapes on 2 × A100").says("GPU 1 is A30");
    assert_eq!((used(&sandbox), logged(&sandbox, 1).len()), (["0".into(), "2".into()].into(), 5));

    let sandbox = Sandbox::new();
    tune(&sandbox, &script, "--gpu A30").succeeded().says("1 shape on A30");
    assert_eq!(used(&sandbox), ["1".into()].into());
    tune(&sandbox, &script, "--gpu A800")
        .succeeded()
        .says("no visible GPU is A800 (GPU 0 is A100, sm_80; GPU 1");
}

fn other_gpus_take_over_from_one_that_is_lost() {
    let script = Script { breaking_gpu: Some(0), in_real_time: true, ..gpus(&["A100", "A100"]) };
    let sandbox = Sandbox::new();
    // Only the shape that it broke on is lost.
    let run = tune(&sandbox, &script, &batches(4)).says("GPU 0 is lost").says("no winner for 1 shape");
    assert_eq!((run.status, sandbox.records("user.toml").len()), (Some(1), 3));
    tune(&sandbox, &script, &batches(4)).succeeded().says("going on without GPU 0");

    let (sandbox, alone) = (Sandbox::new(), Script { breaking_gpu: Some(0), ..Script::default() });
    assert_eq!(tune(&sandbox, &alone, &batches(3)).says("error: GPU 0 is lost").status, Some(1));
    // It is not taken for an absent one, where compiling alone would be a success.
    assert_eq!(tune(&sandbox, &alone, "--gpu sm_80").says("error: GPU 0: ").status, Some(1));
}

fn shards_merge_into_the_whole() {
    let (sandbox, script) = (Sandbox::new(), Script::default());
    let shard = |flags: &str| command(&sandbox, &script, &format!("{} {flags}", batches(5)));
    finish(&mut shard("--db whole.toml")).succeeded();
    finish(shard("--db 1.toml --shard 1/3").env("JOB_COMPLETION_INDEX", "2")).succeeded().says("shard 1/3");
    let slurm = [("ID", "1"), ("MIN", "0"), ("MAX", "2"), ("COUNT", "3")];
    finish(shard("--db 2.toml").envs(slurm.map(|(name, it)| (format!("SLURM_ARRAY_TASK_{name}"), it))))
        .succeeded();
    finish(shard("--db 3.toml").envs([("JOB_COMPLETION_INDEX", "2"), ("SDPA_TUNE_SHARDS", "3")])).succeeded();
    finish(&mut shard("--db 4.toml --shard 8/8")).succeeded().says("Tuned 0 shapes");
    assert_eq!(["1.toml", "2.toml", "3.toml"].map(|file| sandbox.records(file).len()), [2, 2, 1]);

    finish(&mut sandbox.command("merge 3.toml 4.toml 1.toml 2.toml --db merged.toml")).succeeded();
    let winners =
        |file| sandbox.records(file).into_iter().map(|it| (it.workload, it.config)).collect::<Vec<_>>();
    assert_eq!(winners("merged.toml"), winners("whole.toml"));
}

fn a_gpu_in_use_is_warned_of() {
    let notes = |listing: &str, taken_bytes| {
        let sandbox = Sandbox::new();
        let tool = sandbox.path("nvidia-smi");
        // Written by another process, as a file that a forking thread holds open cannot be run.
        let write = format!("printf '%s\\n' '#!/bin/sh' 'printf \"{listing}\"' > {}", tool.display());
        assert!(Command::new("sh").args(["-c", &write]).status().unwrap().success());
        fs::set_permissions(&tool, fs::Permissions::from_mode(0o755)).unwrap();
        let script = Script { taken_bytes, ..Script::default() };
        finish(command(&sandbox, &script, "").env("PATH", sandbox.path(""))).succeeded().notes
    };
    assert!(!notes(r"GPU-0\nGPU-1\nGPU-1\n", 0).contains("something else"));
    assert!(notes(r"GPU-0\nGPU-0\n", 0).contains("using GPU 0, as nvidia-smi lists 2 processes"));
    assert!(notes("", 9 << 30).contains("using GPU 0, as 10240 MiB"));
}

fn probe_takes_its_own_mask_to_the_worker() {
    let (sandbox, keys) = (Sandbox::new(), (0..1024).map(|key| u8::from(key < 700)).collect::<Vec<_>>());
    let mask = TensorView::new(Dtype::BOOL, vec![1024], &keys).unwrap();
    fs::write(sandbox.path("mine.safetensors"), safetensors::serialize([("mask", mask)], None).unwrap())
        .unwrap();
    let run = tune(&sandbox, &gpus(&["A100", "A100"]), "probe --mask mine.safetensors").succeeded();
    assert_eq!(
        (logged(&sandbox, 4), logged(&sandbox, 1)),
        (vec!["mask=700".into(), "mask=0".into()], vec!["0".into(); 2])
    );
    let lines = run.json["lines"].as_array().unwrap();
    assert_eq!(lines.iter().filter(|line| line["measured"]["time_us"].is_f64()).count(), 4, "{lines:?}");
    assert!(sandbox.records("user.toml").is_empty());
}

fn probe_counts_a_mask_function_as_a_mask() {
    let run = tune(&Sandbox::new(), &Script::default(), "probe --keep key<256").succeeded();
    let dispatched = run.json["lines"].as_array().unwrap().iter().filter(|line| line["dispatched"] == true);
    assert_eq!(Vec::from_iter(dispatched.map(|line| &line["mask"])), ["keep", "none"]);
}

fn listed_lengths_reach_the_worker_and_the_record() {
    let (sandbox, script) = (Sandbox::new(), Script::default());
    tune(&sandbox, &script, "--lengths 1,0,0,1 --config portable").succeeded();
    tune(&sandbox, &script, "probe --lengths 1,0,0,1").succeeded();
    assert_eq!(logged(&sandbox, 5), ["offsets=0,1,1,1,2"; 2]);
    assert_eq!(sandbox.records("user.toml")[0].workload.sequences(), [[1, 1], [0, 0], [0, 0], [1, 1]]);
}
