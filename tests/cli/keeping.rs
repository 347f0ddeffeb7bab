//! No command loses a user's tuning, shapes or comments.

use std::{collections::BTreeSet, thread};

use super::*;

const ONE: &str = "--batch 1 --heads 2 --head-dim 16 --len-q";

impl Sandbox {
    fn shapes_in(&self, bundle: &str) -> BTreeSet<String> {
        self.run_on_fakes(&format!("bundle --verify {bundle}")).succeeded();
        let bundle = Bundle::read(&self.path(bundle)).unwrap();
        bundle.shapes().iter().map(|shape| format!("{} {}", shape.arch, shape.name)).collect()
    }

    fn write_record(&self, file: &str, gpu: &str, workload: Outline, config: &Config) -> Record {
        let record = Record::placeholder(workload, config, Machine::new(gpu, target(), "13.0"));
        Database::update(&self.path(file), |database| database.insert(record.clone())).unwrap();
        record
    }
}

#[test]
fn a_mistyped_database_stops_what_would_publish_without_it() {
    let sandbox = Sandbox::faked();
    let mistyped = |line: &str| finish(sandbox.on_fakes(line).env("SDPA_TUNE_DB", "mien.toml"));
    mistyped(&format!("bundle {PROBLEM}")).refused("SDPA_TUNE_DB is mien.toml: No such file");
    mistyped("report").refused("SDPA_TUNE_DB is mien.toml");
    assert!(!sandbox.path("out").exists());
    assert_eq!(finding(&mistyped("doctor --json"), "database")["ok"], false);

    for command in ["explain", "emit", "cache fill", ""] {
        let notes = mistyped(&format!("{command} {PROBLEM}")).succeeded().notes;
        assert_eq!(notes.matches("going on without your tuning").count(), 1, "{command}: {notes}");
    }
    sandbox.write_record("mine.toml", "H100", workload(), &other_config());
    mistyped(&format!("explain {PROBLEM} --db mine.toml")).succeeded();
    mistyped("merge mine.toml").succeeded();
    mistyped("report").succeeded();
}

#[test]
fn doctor_fails_on_a_bad_variable() {
    let sandbox = Sandbox::faked();
    sandbox.add_driver(13000, 0, 90);
    let doctor =
        |variables: &[(&str, &str)]| finish(sandbox.on_fakes("doctor").envs(variables.iter().copied()));
    let serving = doctor(&[("SDPA_TUNE_ON_MISS", "fail"), ("SDPA_TUNE_WARM_UP", "dense")]).succeeded();
    assert!(serving.out.contains("warms up 18 shapes, and fails on a miss"), "{}", serving.out);
    for (name, value) in [
        ("SDPA_TUNE_ON_MISS", "fial"),
        ("SDPA_TUNE_ON_MISS", "fail"),
        ("SDPA_TUNE_WARM_UP", "absent.toml"),
        ("SDPA_TUNE_CACHE_MIB", "1G"),
        ("SDPA_TUNE_LOG", "loud"),
        ("SDPA_TUNE_INVARIANT", "maybe"),
    ] {
        let found = doctor(&[(name, value)]);
        assert!(found.out.contains(&format!("PROBLEM  variables {name}")), "{}", found.out);
        found.refused("found 1 problem");
    }
}

#[test]
fn every_write_keeps_the_shapes_of_the_bundle_that_is_there() {
    let (sandbox, file) = (Sandbox::faked(), "out/sm_90.bundle");
    sandbox.run_on_fakes(&format!("bundle --gpu sm_89 {ONE} 16 --out other")).succeeded();
    let mut before = BTreeSet::new();
    for (line, added) in [
        (format!("--gpu sm_90 {ONE} 1,2,3,4,5,6,7,8,9,10,11,12,13"), 13),
        (format!("--gpu sm_90 {ONE} 16"), 1),
        (format!("--gpu sm_90 {ONE} 16 --mask random"), 1),
        (format!("--gpu sm_90 {ONE} 16 --mask documents:2"), 1),
        (format!("bundle --gpu sm_80 {ONE} 16 --backward --out {file}"), 2),
        (format!("bundle --upgrade other --out {file}"), 1),
        (format!("--gpu sm_90 {ONE} 16"), 0),
    ] {
        sandbox.run_on_fakes(&line).succeeded();
        let after = sandbox.shapes_in(file);
        assert!(after.is_superset(&before) && after.len() == before.len() + added, "{line}: {after:#?}");
        before = after;
    }
}

#[test]
fn writers_of_one_bundle_take_turns() {
    let sandbox = &Sandbox::faked();
    thread::scope(|scope| {
        for length in 1..=8 {
            scope.spawn(move || sandbox.run_on_fakes(&format!("--gpu sm_90 {ONE} {length}")).succeeded());
        }
    });
    assert_eq!(sandbox.shapes_in("out/sm_90.bundle").len(), 8);
}

#[test]
fn kept_shapes_get_the_kernels_of_this_release() {
    let sandbox = Sandbox::faked();
    sandbox.add_nvrtc("quick/libnvrtc.so.13", "13.7");
    fs::write(sandbox.path("old"), RELEASED_BUNDLE).unwrap();
    let before = Bundle::read(&sandbox.path("old")).unwrap();
    let packed = sandbox.run_on_fakes(&format!("bundle --gpu sm_90 {ONE} 5 --out old")).succeeded();
    assert!(packed.notes.contains("Keeping 8 other shapes of old"), "{}", packed.notes);
    assert_eq!(sandbox.shapes_in("old").len(), 9);
    let after = Bundle::read(&sandbox.path("old")).unwrap();
    assert!(before.database().records().all(|record| after.database().contains(record)));
    assert!(after.listings().all(|listing| listing.nvrtc == "13.7"));
}

#[test]
fn a_winner_in_a_bundle_outlives_that_of_another_gpu_and_a_shipped_one() {
    let sandbox = Sandbox::faked();
    let shipped = Database::shipped().unwrap().records().find(|it| it.config.family == "hopper").unwrap();
    let suite = format!("[[problem]]\n{}", toml::to_string(&shipped.workload).unwrap());
    fs::write(sandbox.path("shape.toml"), suite).unwrap();
    let (problem, gpu) = (shipped.workload.problem().unwrap(), &shipped.measured_on.gpu);
    let configs = [32, 64].map(|block_k| Config::from_names("portable", [("block_k", block_k)]).unwrap());
    let records = [("one", gpu.as_str(), &configs[0]), ("two", "another", &configs[1])]
        .map(|(file, gpu, config)| sandbox.write_record(file, gpu, *shipped.workload, config));
    for database in ["--db one", "--db two", ""] {
        sandbox
            .run_on_fakes(&format!("bundle --gpu H100 --suite shape.toml --out all {database}"))
            .succeeded();
    }
    for packing in ["--db one --out added", "--db two --upgrade added"] {
        sandbox.run_on_fakes(&format!("bundle --gpu H100 --suite shape.toml {packing}")).succeeded();
    }
    for file in ["all", "added"] {
        let bundle = Bundle::read(&sandbox.path(file)).unwrap();
        for (record, config) in records.iter().zip(&configs) {
            let program = kernels::program(&problem, config, &target()).unwrap();
            let is_listed = bundle.shapes().iter().any(|it| it.config().is_ok_and(|it| it == *config));
            assert!(is_listed && bundle.database().contains(record), "{file}: {config}");
            assert!(program.launches().all(|it| bundle.has(it)), "{file}: {config}");
        }
    }
}

#[test]
fn tuning_stops_before_its_work_at_a_bundle_that_it_cannot_read() {
    let (sandbox, cut) = (Sandbox::faked(), &RELEASED_BUNDLE[..999]);
    fs::create_dir(sandbox.path("out")).unwrap();
    fs::write(sandbox.path("out/sm_90.bundle"), cut).unwrap();
    sandbox.run_on_fakes(PROBLEM).refused("It is left as it is");
    assert!(
        fs::read(sandbox.path("out/sm_90.bundle")).unwrap() == cut && !sandbox.path("out/sm_90").exists()
    );
}

/// A record of so many queries, whose lines are the canonical ones.
fn record(len_q: u32, time_us: f64) -> String {
    let record = Record::placeholder(
        Outline { len_q, ..workload() },
        &other_config(),
        Machine::new("a", target(), "13.0"),
    );
    Record { time_us, ..record }.to_string()
}

#[test]
fn comments_stay_with_their_record_through_merging_and_a_new_measurement() {
    let sandbox = Sandbox::new();
    let noted = |record: String| {
        let record =
            record.replace("]]\n", "]] # header\n").replace("\ntime_us", " # config\n# over time\ntime_us");
        format!("# Above,\n# twice.\n{record}# below\n\n# apart\n")
    };
    let head = "# Ours.\n\nformat = 1 # beside\n\n# section\n";
    let slow = noted(record(20, 9.0)).replace("measured_on", "default_us = 10.0 # gone\nmeasured_on");
    fs::write(sandbox.path("mine"), format!("{head}\n{slow}").replace('\n', "\r\n")).unwrap();
    let theirs =
        format!("# Theirs.\nformat = 1\n\n# new\n{}\n# faster\n{}", record(10, 1.0), record(20, 2.0));
    fs::write(sandbox.path("theirs"), theirs).unwrap();
    let expected = |time_us| {
        let replaced = noted(record(20, time_us)).replace("twice.\n", "twice.\n# faster\n# gone\n");
        format!("{head}\n# new\n{}\n{replaced}", record(10, 1.0))
    };
    for _ in 0..2 {
        sandbox.run("merge theirs --db mine").succeeded();
        assert_eq!(fs::read_to_string(sandbox.path("mine")).unwrap(), expected(2.0));
    }

    let measure_again = |database: &mut Database| {
        database.insert(Record { time_us: 3.0, ..database.records().last().unwrap().clone() })
    };
    Database::update(&sandbox.path("mine"), measure_again).unwrap();
    assert_eq!(fs::read_to_string(sandbox.path("mine")).unwrap(), expected(3.0));
}

#[test]
fn comments_outlive_any_layout_of_a_record() {
    let (sandbox, record) = (Sandbox::new(), record(20, 1.0));
    let [_, problem, _, time, machine] = record.lines().collect::<Vec<_>>()[..] else { panic!("{record}") };
    let config = "family = 'portable'";
    for layout in [
        format!("[[record]] #1\n{problem}\n{time}\n{machine} #2\n#3\n[record.config] #4\n{config} #5"),
        format!(
            "#1\nrecord = [ #2\n  #3\n  {{ {problem}, {time}, {machine}, config = {{ {config} }} }}, #4\n] #5"
        ),
        format!("[[record]]\n{problem} #1\nconfig = {{ #2\n{config}, #3\n#4\n}} #5\n{time}\n{machine}"),
    ] {
        fs::write(sandbox.path("mine"), format!("format = 1\n{layout}")).unwrap();
        let before = Database::read(&sandbox.path("mine")).unwrap();
        sandbox.run("merge mine --db mine").succeeded();
        let text = fs::read_to_string(sandbox.path("mine")).unwrap();
        assert!((1..=5).all(|number| text.matches(&format!("#{number}")).count() == 1), "{text}");
        assert_eq!(Database::parse(&text, "mine").unwrap(), before);
    }
}
