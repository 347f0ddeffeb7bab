//! Databases and caches that are merged, shared, full or out of reach.

use std::{os::unix::process::ExitStatusExt, thread};

use super::*;

const FILL: &str = "cache fill --sizes-only --gpu sm_90 --batch 1 --heads 1 --len-q 16 --head-dim";
/// The kernel ends a process in the write that takes any file past 512 bytes.
const KILLED_WHILE_WRITING: &str = "ulimit -c 0; ulimit -f 1; exec sdpa-tune";
/// That write fails instead, as on a full disk.
const DISK_FULL: &str = "trap '' XFSZ; ulimit -f 1; exec sdpa-tune";

impl Sandbox {
    /// Copies of the record in `mine.toml`, for these numbers of keys.
    fn write_records(&self, name: &str, lengths: impl Iterator<Item = u32>) {
        let mine = Database::read(&self.path("mine.toml")).unwrap();
        let record = mine.records().next().unwrap();
        let with = |len_k| Record { workload: Outline { len_k, ..workload() }.into(), ..record.clone() };
        fs::write(self.path(name), lengths.map(with).collect::<Database>().to_string()).unwrap();
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// With the cache in the sandbox.
    fn script(&self, script: &str) -> Command {
        let mut command = self.shell(script);
        // Its kernels are large enough to meet the limits on files.
        command.env("SDPA_TUNE_CACHE", "cache").env("SDPA_TUNE_NVRTC", Compiler::load().unwrap().path());
        command
    }
}

#[test]
fn merging_gives_one_result_in_any_order_and_in_any_steps() {
    let sandbox = Sandbox::with_record();
    let text = fs::read_to_string(sandbox.path("mine.toml")).unwrap();
    fs::write(sandbox.path("faster"), text.replace("time_us = 1.0", "time_us = 0.5")).unwrap();
    fs::write(sandbox.path("tied"), text.replace("time_us = 1.0", "time_us = 0.5001\ndefault_us = 2.0"))
        .unwrap();
    fs::write(sandbox.path("longer"), text.replace("2000", "4000")).unwrap();
    let merged = sandbox.json("merge mine.toml faster tied longer --db one");
    assert_eq!((&merged["records"], &merged["added"]), (&2.into(), &2.into()));
    sandbox.run("merge longer tied faster mine.toml --db two").succeeded();
    for file in ["tied", "mine.toml", "longer", "faster", "three"] {
        sandbox.run(&format!("merge {file} --db three")).succeeded();
    }
    let read = |name| fs::read_to_string(sandbox.path(name)).unwrap();
    assert!(read("one").contains("time_us = 0.5\n") && read("one").contains("4000"));
    assert_eq!((read("two"), read("three")), (read("one"), read("one")));

    sandbox.run("merge faster absent --db mine.toml").refused("cannot read absent");
    assert_eq!(read("mine.toml"), text);
    assert_eq!(sandbox.json("merge faster --db mine.toml")["replaced"], 1);
}

#[test]
fn sixteen_processes_lose_no_record_though_one_is_killed_while_writing() {
    let sandbox = &Sandbox::with_record();
    let shared = sandbox.path("shared/db.toml");
    sandbox.write_records("start", 1..=200);
    sandbox.run("merge start --db shared/db.toml").succeeded();
    let kill = |line: &str| {
        let status = sandbox.script(&format!("{KILLED_WHILE_WRITING} {line}")).output().unwrap().status;
        assert!(status.signal().is_some(), "{status}");
    };
    thread::scope(|scope| {
        let writers = (1..=16).map(|writer| {
            scope.spawn(move || {
                for round in 0..3 {
                    sandbox.write_records(&format!("own-{writer}"), [1000 * writer + round].into_iter());
                    let merge = format!("merge own-{writer} --db shared/db.toml");
                    match (writer, round) {
                        (8, _) => kill(&merge),
                        _ => drop(sandbox.run(&merge).succeeded()),
                    }
                }
                match writer {
                    8 => kill(&format!("{FILL} 32")),
                    _ => drop(finish(&mut sandbox.script(&format!("sdpa-tune {FILL} 16"))).succeeded()),
                }
            })
        });
        let (writers, mut seen) = (writers.collect::<Vec<_>>(), 200);
        while !writers.iter().all(|writer| writer.is_finished()) {
            let count = Database::read(&shared).unwrap().records().len();
            assert!(count >= seen, "a reader saw {count} records after {seen}");
            seen = count;
            thread::sleep(std::time::Duration::from_millis(20));
        }
    });
    assert_eq!(Database::read(&shared).unwrap().records().len(), 200 + 15 * 3);

    kill("merge own-8 --db shared/db.toml");
    assert_eq!(sandbox.names_in("shared").len(), 3, "the killed writer leaves part of a file");
    assert_eq!(sandbox.json("merge own-8 --db shared/db.toml")["added"], 1);
    assert_eq!(sandbox.names_in("shared"), [".db.toml.lock", "db.toml"]);

    let kernels = sandbox.names_in("cache/kernels");
    assert!(kernels.len() == 3 && kernels[1].starts_with(".tmp"), "{kernels:?}");
    // It would be killed if it found the entry damaged, and wrote another.
    finish(&mut sandbox.script(&format!("{KILLED_WHILE_WRITING} {FILL} 16"))).succeeded();
    assert!(finish(&mut sandbox.script("sdpa-tune cache clear")).succeeded().out.contains("0 kernels"));
    assert!(sandbox.names_in("cache/kernels").is_empty());
}

#[test]
fn a_full_disk_costs_no_file_and_stops_no_compiling() {
    let sandbox = Sandbox::with_record();
    sandbox.write_records("more", 1..=10);
    let (before, names) = (fs::read(sandbox.path("mine.toml")).unwrap(), sandbox.names_in(""));
    finish(&mut sandbox.script(&format!("{DISK_FULL} merge more --db mine.toml")))
        .refused("cannot write mine.toml");
    assert_eq!((fs::read(sandbox.path("mine.toml")).unwrap(), sandbox.names_in("")), (before, names));

    // It gets as far as writing the bundle, with its kernel in memory.
    let bundle = format!("{DISK_FULL} bundle --sizes-only --gpu sm_90 --len-q 16 --head-dim 16 --out packed");
    finish(&mut sandbox.script(&bundle)).refused("cannot write packed");
    assert!(sandbox.names_in("cache/kernels").is_empty() && !sandbox.path("packed").exists());
    finish(&mut sandbox.script(&format!("{DISK_FULL} {FILL} 16"))).refused("1 kernel could not be stored");
}

#[test]
fn a_home_that_cannot_be_written_is_no_obstacle() {
    let sandbox = Sandbox::with_record();
    // Not even root makes a folder in a file.
    let homeless = |line: &str| {
        let mut command = sandbox.command(line);
        for name in ["SDPA_TUNE_CACHE", "XDG_CACHE_HOME", "XDG_DATA_HOME"] {
            command.env_remove(name);
        }
        finish(command.env("HOME", sandbox.path("mine.toml")))
    };
    let packed = homeless("bundle --gpu sm_90 --len-q 16 --head-dim 16").succeeded();
    assert!(packed.notes.contains("keeping kernels in memory"), "{}", packed.notes);
    homeless("merge mine.toml").refused("cannot write");
    homeless("cache").refused("set SDPA_TUNE_CACHE");
}

#[test]
fn the_cache_keeps_to_the_size_that_it_is_given() {
    let sandbox = Sandbox::new();
    let fill = |mebibytes: &str| {
        finish(sandbox.script(&format!("sdpa-tune {FILL} 16 --json")).env("SDPA_TUNE_CACHE_MIB", mebibytes))
    };
    fill("0").refused("could not be stored");
    let shown: Value = serde_json::from_str(&fill("2").succeeded().out).unwrap();
    assert_eq!((&shown["kernel_count"], &shown["limit_bytes"]), (&1.into(), &(2 << 20).into()));
    assert!(fill("lots").succeeded().notes.contains("SDPA_TUNE_CACHE_MIB is `lots`"));
}

#[test]
fn an_edited_record_is_skipped_with_a_warning() {
    let sandbox = Sandbox::with_record();
    let text = fs::read_to_string(sandbox.path("mine.toml")).unwrap();
    fs::write(sandbox.path("mine.toml"), text.replace(" stages = ", " stages = 10")).unwrap();
    let explained = sandbox.run(&format!("explain {PROBLEM} --db mine.toml")).succeeded();
    assert!(explained.notes.contains("skipping the record") && !explained.out.contains("user's database"));
}

#[test]
fn a_knob_that_this_release_lacks_is_ignored_and_named() {
    let sandbox = Sandbox::with_record();
    let text = fs::read_to_string(sandbox.path("mine.toml")).unwrap();
    fs::write(sandbox.path("mine.toml"), text.replace(" stages = ", " bygone = 1, stages = ")).unwrap();
    let explained = sandbox.run(&format!("explain {PROBLEM} --db mine.toml")).succeeded();
    assert!(explained.notes.contains("ignoring `bygone`") && explained.out.contains("user's database"));
    assert!(sandbox.run("doctor --db mine.toml").out.contains("1 record; knobs that this release lacks"));
}

#[test]
fn the_slurm_job_compiles_in_shards_and_then_merges_and_packs() {
    let sandbox = Sandbox::with_record();
    let suite = "problem = [{ batch = 1, heads = 2, len_q = 16, head_dim = [16, 32] }]";
    fs::write(sandbox.path("my shapes.toml"), suite).unwrap();
    fs::write(sandbox.path("job"), include_str!("../../examples/tune.sbatch")).unwrap();
    let job = |variables: &str| {
        finish(&mut sandbox.shell(&format!("GPU=sm_90 SUITE='my shapes.toml' {variables} bash job")))
            .succeeded()
    };
    for (id, own, other) in [(1, "d16", "d32"), (2, "d32", "d16")] {
        let table = job(&format!("$ID={id} $MIN=1 $MAX=2 $COUNT=2").replace('$', "SLURM_ARRAY_TASK_")).out;
        assert!(table.contains(own) && !table.contains(other), "{table}");
    }
    fs::rename(sandbox.path("mine.toml"), sandbox.path("shards/2.toml")).unwrap();
    let last = job("");
    assert!(last.notes.contains("shards/1.toml has no records"), "{}", last.notes);
    assert!(last.out.contains("tuning.toml holds 1 record") && last.out.contains("2 shapes"), "{}", last.out);
}
