//! Bundles that users have stored, in a program's own `Runtime` on a fake GPU.

use std::os::unix::fs::PermissionsExt;

use sdpa_tune::{ErrorKind, Runtime, Source, internals::workload::suite};

use super::{fakes::IS_PROGRAM, *};

const SUITE: &[u8] = include_bytes!("../formats/released/suite-1.toml");
const BUNDLE_2: &[u8] = include_bytes!("../formats/bundle-2.bundle");

/// Plans every shape of `SDPA_TUNE_BUNDLE`, and prints `served` or the error for each.
fn plan_every_shape() {
    let bundle = Bundle::read(env::var("SDPA_TUNE_BUNDLE").unwrap().as_ref()).unwrap();
    let runtime = Runtime::new(0).unwrap();
    for shape in bundle.shapes() {
        match runtime.plan(&shape.problem().unwrap()) {
            Ok(plan) => {
                let config = Config::from_names(plan.family(), plan.knobs()).unwrap();
                assert_eq!((config, plan.origin().source()), (shape.config().unwrap(), Source::Bundle));
                eprintln!("served");
            }
            Err(miss) => {
                assert_eq!(miss.kind(), ErrorKind::Unavailable);
                eprintln!("{miss}");
            }
        }
    }
}

impl Sandbox {
    fn with_gpu_and_bundle(bytes: &[u8]) -> Self {
        let sandbox = Self::faked();
        sandbox.add_driver(13000, 0, 90);
        fs::write(sandbox.path("mine"), bytes).unwrap();
        sandbox
    }

    /// What the running test says as a program with the bundle `mine`.
    fn serve(&self, nvrtc: &str) -> String {
        finish(self.program(nvrtc).env("SDPA_TUNE_BUNDLE", "mine")).succeeded().notes
    }
}

#[test]
fn a_released_bundle_serves_through_nvrtc_and_once_upgraded_without() {
    if env::var_os(IS_PROGRAM).is_some() {
        return plan_every_shape();
    }
    let sandbox = Sandbox::with_gpu_and_bundle(RELEASED_BUNDLE);
    assert_eq!(sandbox.serve("quick"), "served\n".repeat(8));

    let refusals = sandbox.serve("nowhere");
    assert_eq!(refusals.matches("only from another release").count(), 8, "{refusals}");
    assert_eq!(refusals.matches("\nsdpa-tune bundle --upgrade mine ").count(), 8, "{refusals}");
    sandbox.run_on_fakes("bundle --verify mine").refused("run `sdpa-tune bundle --upgrade mine`");

    sandbox.run_on_fakes("bundle --upgrade mine").succeeded();
    assert_eq!(sandbox.serve("nowhere"), "served\n".repeat(8));
    let (before, after) = (Bundle::read(&sandbox.path("mine.v1")), Bundle::read(&sandbox.path("mine")));
    let (before, after) = (before.unwrap(), after.unwrap());
    assert_eq!(after.database(), before.database());
    assert!(after.listings().all(|listing| listing.id.is_some()));
    fs::write(sandbox.path("suite"), SUITE).unwrap();
    sandbox.run_on_fakes("bundle --verify mine --suite suite").succeeded();
}

#[test]
fn a_version_2_bundle_serves_through_nvrtc_and_once_upgraded_without() {
    if env::var_os(IS_PROGRAM).is_some() {
        return plan_every_shape();
    }
    let sandbox = Sandbox::with_gpu_and_bundle(BUNDLE_2);
    assert_eq!(sandbox.serve("quick"), "served\n".repeat(2));
    sandbox.run_on_fakes("bundle --upgrade mine").succeeded();
    assert_eq!(sandbox.serve("nowhere"), "served\n".repeat(2));

    // It goes on serving the release that wrote it.
    let (before, after) = (Bundle::from_bytes(BUNDLE_2, "fixture"), Bundle::read(&sandbox.path("mine")));
    let (before, after) = (before.unwrap(), after.unwrap());
    assert!(before.listings().all(|old| after.listings().any(|listing| listing == old)));
    assert!(!sandbox.path("mine.v1").exists());
}

#[test]
fn every_write_over_a_version_1_bundle_keeps_it_beside_the_new_one() {
    let (sandbox, file) = (Sandbox::faked(), "out/sm_90.bundle");
    fs::create_dir(sandbox.path("out")).unwrap();
    let named = |ending: &str| sandbox.path(&format!("{file}{ending}"));
    let write_over = |line: &str, ending: &str| {
        fs::write(named(""), RELEASED_BUNDLE).unwrap();
        fs::set_permissions(named(""), fs::Permissions::from_mode(0o640)).unwrap();
        let notes = sandbox.run_on_fakes(line).succeeded().notes;
        assert!(notes.contains(&format!("Kept the old file as {file}{ending},")), "{line}: {notes}");
        assert!(fs::read(named(ending)).unwrap() == RELEASED_BUNDLE, "{line}");
        assert_eq!(fs::metadata(named(ending)).unwrap().permissions().mode() & 0o777, 0o640);
        assert!(!Bundle::read(&named("")).unwrap().is_format_1());
    };
    let upgrade = format!("bundle --upgrade {file}");
    for line in [&upgrade, &format!("bundle --gpu sm_90 {TINY} --out {file}"), &format!("--gpu sm_90 {TINY}")]
    {
        write_over(line, ".v1");
        fs::remove_file(named(".v1")).unwrap();
    }
    fs::write(named(".v1"), "another").unwrap();
    for _ in 0..2 {
        write_over(&upgrade, ".v1.2");
    }
    assert_eq!(fs::read(named(".v1")).unwrap(), b"another");
}

#[test]
fn a_program_renders_only_the_kernels_that_it_plans_and_each_once() {
    if env::var_os(IS_PROGRAM).is_some() {
        tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(std::io::stderr).init();
        let runtime = Runtime::new(0).unwrap();
        let workloads = suite::parse(SUITE, "fixture").unwrap();
        let problem = workloads.last().unwrap().problem().unwrap();
        return (0..3).for_each(|_| drop(runtime.plan(&problem).unwrap()));
    }
    let sandbox = Sandbox::with_gpu_and_bundle(RELEASED_BUNDLE);
    sandbox.run_on_fakes("bundle --upgrade mine").succeeded();
    let log = sandbox.serve("nowhere");
    assert!(log.matches("identifying").count() == 1 && log.contains("identifying hopper_forward"), "{log}");
}
