//! `sdpa-tune bundle`.

use sdpa_tune::{Causal, Operand, Problem, internals::db::Dispatcher};

use super::*;

fn kernel_names(listed: &Value, arch: &str) -> Vec<String> {
    let kernels = listed["kernels"].as_array().unwrap().iter();
    kernels.filter(|it| it["arch"] == arch).map(|it| it["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_bundle_is_reproducible_and_stands_in_for_the_database() {
    let sandbox = Sandbox::with_record();
    let [first, second] = ["first", "second"].map(|name| {
        let line = format!("bundle {PROBLEM} --db mine.toml --out {name}");
        finish(sandbox.command(&line).env("SDPA_TUNE_CACHE", format!("{name}-cache"))).succeeded();
        fs::read(sandbox.path(name)).unwrap()
    });
    assert_eq!(first, second);
    let explained = finish(sandbox.command(&format!("explain {PROBLEM}")).env("SDPA_TUNE_BUNDLE", "first"));
    assert!(explained.succeeded().out.contains("the bundle: this shape"));
}

#[test]
fn upgrading_builds_the_kernels_of_a_bundles_records() {
    let sandbox = Sandbox::with_record();
    let path = sandbox.path("old.bundle");
    Bundle::new(Database::read(&sandbox.path("mine.toml")).unwrap()).write(&path).unwrap();
    sandbox.run("bundle --verify old.bundle").refused("run `sdpa-tune bundle --upgrade old.bundle`");
    sandbox.run("bundle --upgrade old.bundle").succeeded();
    sandbox.run("bundle --verify old.bundle").succeeded();
    let (bundle, problem) = (Bundle::read(&path).unwrap(), workload().problem().unwrap());
    let program = kernels::program(&problem, &other_config(), &target()).unwrap();
    assert!(program.launches().all(|launch| bundle.has(launch)));
    assert_eq!(bundle.database().records().len(), 1);
}

#[test]
fn a_bundle_replaces_only_a_bundle() {
    let sandbox = Sandbox::with_record();
    let records = fs::read(sandbox.path("mine.toml")).unwrap();
    sandbox.run(&format!("bundle {PROBLEM} --out mine.toml")).refused("mine.toml exists and is no bundle");
    sandbox.run("bundle --upgrade mine.toml").refused("mine.toml is no bundle");
    assert_eq!(fs::read(sandbox.path("mine.toml")).unwrap(), records);
    for _ in 0..2 {
        sandbox.run(&format!("bundle {PROBLEM} --out again")).succeeded();
    }
}

#[test]
fn a_version_1_bundle_can_be_upgraded_and_a_second_upgrade_changes_nothing() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("old"), RELEASED_BUNDLE).unwrap();
    sandbox.run("bundle --upgrade old --out new").succeeded();
    sandbox.run("bundle --verify new").succeeded();
    assert!(fs::read(sandbox.path("old")).unwrap() == RELEASED_BUNDLE && !sandbox.path("old.v1").exists());
    sandbox.run("bundle --upgrade new --out newer").succeeded();
    assert!(fs::read(sandbox.path("new")).unwrap() == fs::read(sandbox.path("newer")).unwrap());
}

#[test]
fn a_suite_is_covered_whole_on_several_architectures() {
    let sandbox = Sandbox::new();
    let suite = "problem = [
      { batch = 1, heads = 2, len_q = 1, len_k = 2048, head_dim = 16, mask = 'padding' },
      { batch = 1, heads = 2, len_q = 16, head_dim = 16, backward = true },
    ]";
    fs::write(sandbox.path("shapes.toml"), suite).unwrap();
    assert_eq!(sandbox.json("bundle --arch A100,sm_90 --suite shapes.toml --out all")["shape_count"], 6);
    let without_nvrtc = |line: &str| finish(sandbox.command(line).env("SDPA_TUNE_NVRTC", "nowhere"));
    let listed = serde_json::from_str(&without_nvrtc("bundle --list all --json").succeeded().out).unwrap();
    for names in ["sm_80", "sm_90"].map(|arch| kernel_names(&listed, arch)) {
        for part in ["scan_mask", "list_blocks", "combine_splits", "_forward", "backward"] {
            assert!(names.iter().any(|name| name.contains(part)), "no {part} in {names:?}");
        }
    }
    assert!(
        without_nvrtc("bundle --list all").succeeded().out.contains("forward of bf16 b1 h2 s16 d16 backward")
    );
    without_nvrtc("bundle --verify all --arch sm_80,sm_90 --suite shapes.toml").succeeded();
    without_nvrtc(&format!("bundle --verify all --gpu sm_80 {TINY}")).succeeded();
    without_nvrtc("bundle --verify all --arch sm_80,sm_90").succeeded();
    for flag in ["--verify", "--upgrade"] {
        without_nvrtc(&format!("bundle {flag} all --arch sm_80,sm_89")).refused("nothing for sm_89");
    }
    let elsewhere = without_nvrtc("bundle --verify all --gpu sm_89 --suite shapes.toml");
    assert!(
        elsewhere.out.contains("padding on sm_89: the bundle has nothing for sm_89"),
        "{}",
        elsewhere.out
    );
    elsewhere.refused("does not serve 2 shapes");
}

#[test]
fn each_kind_of_gpu_in_a_fleet_gets_its_own_winner() {
    let sandbox = Sandbox::with_record();
    let default = kernels::default_config(&workload().problem().unwrap(), &target()).unwrap();
    let add_another = |database: &mut Database| {
        let mut record = database.records().next().unwrap().clone();
        (record.config, record.measured_on.gpu) = ((&default).into(), "another".to_owned());
        database.insert(record);
    };
    Database::update(&sandbox.path("mine.toml"), add_another).unwrap();
    let packed = sandbox.json(&format!("bundle {PROBLEM} --db mine.toml"));
    assert_eq!((&packed["record_count"], &packed["shape_count"]), (&2.into(), &2.into()));
}

#[test]
fn the_command_in_the_error_of_a_miss_adds_the_kernel() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("it's mine");
    finish(sandbox.command(&format!("bundle --gpu sm_90 {TINY} --out")).arg(&path)).succeeded();
    // No suite can spell this.
    let problem = Problem::builder(DType::Bf16, [1, 2, 16, 16]).causal(Causal::BottomRight);
    let problem = problem.alignment(Operand::K, 2).build().unwrap();
    let miss = || {
        let bundle = Bundle::read(&path).unwrap();
        let dispatcher = Dispatcher::new(target(), None, []).with_packed(bundle.packed(Arch::SM_90));
        let choice = dispatcher.lookup(&problem, None).unwrap();
        let launch = choice.program.launches().find(|launch| !bundle.has(launch))?;
        let cause = "any error".parse::<DType>().unwrap_err();
        Some(bundle.miss(launch, &problem, &cause).to_string())
    };
    let message = miss().unwrap();
    assert!(message.contains("warp_forward for sm_90") && message.contains("differs in causal"), "{message}");
    finish(&mut sandbox.shell(message.lines().last().unwrap())).succeeded();
    assert_eq!(miss(), None);
    assert_eq!(Bundle::read(&path).unwrap().shapes().len(), 2);
}

#[test]
fn a_damaged_bundle_is_named_and_left_alone() {
    let sandbox = Sandbox::new();
    let mut bytes = RELEASED_BUNDLE.to_vec();
    *bytes.iter_mut().nth_back(200).unwrap() ^= 4;
    fs::write(sandbox.path("bad"), &bytes).unwrap();
    for flag in ["--list", "--verify", "--upgrade", "--out"] {
        sandbox.run(&format!("bundle {flag} bad")).refused("bad is not a sound bundle");
    }
    assert!(fs::read(sandbox.path("bad")).unwrap() == bytes);
}
