//! Which driver, NVRTC, architecture and context are used, on fake ones.

use std::ptr;

use sdpa_tune::{Problem, RawTensors, Runtime, cudarc::driver::sys};

use super::{
    fakes::{IS_PROGRAM, MISMATCHED, NO_GPU, STUB},
    *,
};

impl Sandbox {
    /// The version that compiles for `gpu`, with `nvrtc` for `SDPA_TUNE_NVRTC`.
    fn compiling(&self, gpu: &str, nvrtc: &str, variables: &[(&str, &str)]) -> String {
        let mut command = self.isolate(self.command(&format!("bundle --gpu {gpu} {TINY} --out one")), nvrtc);
        finish(command.envs(variables.iter().copied())).succeeded();
        let bundle = Bundle::read(&self.path("one")).unwrap();
        fs::remove_file(self.path("one")).unwrap();
        bundle.listings().next().unwrap().nvrtc.clone()
    }

    /// With wheels to fetch, unless this machine has an NVRTC in one of the places that cannot be hidden.
    fn without_nvrtc() -> Option<Self> {
        let sandbox = Self::faked();
        sandbox.add_wheels();
        let doctor = finish(&mut sandbox.isolate(sandbox.command("doctor --json"), ""));
        let found = finding(&doctor, "NVRTC");
        if found["ok"] == true {
            // The harness would swallow `eprintln`, and cannot mark a running test as ignored.
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            let note = format!("SKIPPED {test}, as nothing is fetched beside {}\n", found["detail"]);
            std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
            return None;
        }
        Some(sandbox)
    }
}

#[test]
fn a_driver_that_cannot_be_used_fails_tuning_and_nothing_that_needs_no_gpu() {
    let sandbox = Sandbox::faked();
    for (cuda, start, words) in [
        (13000, STUB, "loader/libcuda.so is a toolkit's stub, not a driver; take its folder out of"),
        (13000, MISMATCHED, "does not start"),
        (11080, 0, "install one for 12.0 or later"),
    ] {
        sandbox.add_driver(cuda, start, 90);
        for command in ["", "probe", "verify"] {
            let problem = if command == "verify" { "" } else { TINY };
            sandbox.run_on_fakes(&format!("{command} --gpu sm_90 {problem}")).refused(words);
        }
        sandbox.run_on_fakes(&format!("bundle --gpu sm_90 {TINY}")).succeeded();
    }
    sandbox.add_driver(13000, NO_GPU, 0);
    assert!(
        sandbox.run_on_fakes(&format!("--gpu sm_90 {TINY}")).succeeded().notes.contains("Measured nothing")
    );
}

#[test]
fn a_gpu_is_compiled_for_by_its_own_architecture_or_refused() {
    let sandbox = Sandbox::faked();
    for (sm, arch) in [(87, "sm_87"), (103, "sm_100"), (110, "sm_110")] {
        sandbox.add_driver(13000, 0, sm);
        sandbox.run_on_fakes(&format!("bundle {TINY} --out {arch}")).succeeded();
        let bundle = Bundle::read(&sandbox.path(arch)).unwrap();
        assert_eq!(bundle.listings().next().unwrap().arch.to_string(), arch);
    }
    for sm in [91, 101, 130] {
        sandbox.add_driver(13000, 0, sm);
        sandbox.run_on_fakes(&format!("bundle {TINY}")).refused(&format!("no kernels for sm_{sm}"));
    }
}

#[test]
fn a_program_learns_what_keeps_it_from_a_gpu() {
    if env::var_os(IS_PROGRAM).is_some() {
        eprintln!("{}", sdpa_tune::bindings::device_obstacle(0).unwrap_or("served".to_owned()));
        return assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("stubs/"));
    }
    let sandbox = Sandbox::faked();
    sandbox.add_nvrtc("old/libnvrtc.so.12", "12.9");
    sandbox.run_on_fakes(&format!("bundle --gpu sm_110 {TINY} --out thor")).succeeded();
    for (sm, nvrtc, bundle, words) in [
        (87, "old", "", "served"),
        (110, "quick", "", "served"),
        (110, "old", "", "is NVRTC 12.9, and sm_110 needs 13.0 or later"),
        (110, "old", "thor", "served"),
        (130, "quick", "", "on a GPU that sdpa-tune cannot use (there are no kernels for sm_130"),
    ] {
        sandbox.add_driver(13000, 0, sm);
        let said = finish(sandbox.program(nvrtc).env("SDPA_TUNE_BUNDLE", bundle)).succeeded().notes;
        assert!(said.contains(words), "sm_{sm}: {said}");
    }
    // It must not stay loaded, or the loader would give it to others in place of the driver.
    sandbox.add_driver(13000, STUB, 0);
    fs::rename(sandbox.path("loader"), sandbox.path("stubs")).unwrap();
    let said =
        finish(sandbox.program("quick").env("LD_LIBRARY_PATH", sandbox.path("stubs"))).succeeded().notes;
    assert!(said.contains("stubs/libcuda.so is a toolkit's stub"), "{said}");
}

#[test]
fn a_default_stream_stays_in_a_green_context_of_its_gpu() {
    if env::var_os(IS_PROGRAM).is_some() {
        let problem = Problem::builder(DType::Bf16, [1, 2, 16, 16]).build().unwrap();
        let plan = Runtime::new(0).unwrap().plan(&problem).unwrap();
        let tensors = RawTensors::new(256, 256, 256, 256).workspace(256, plan.workspace_bytes());
        // SAFETY: the fake driver follows no address or handle, and has that variable.
        let launch = |(context, stream)| unsafe {
            let mut after = ptr::null_mut();
            sys::cuCtxSetCurrent(ptr::without_provenance_mut(context));
            plan.run_raw(ptr::without_provenance_mut(stream), &tensors).unwrap();
            sys::cuCtxGetCurrent(&mut after);
            assert_eq!(after.addr(), context);
            **sys::culib().get::<*const usize>("context_of_last_launch").unwrap()
        };
        return eprintln!("{:?}", [(0, 0), (1, 0), (2, 0), (2, 1), (2, 2), (3, 0), (4, 0)].map(launch));
    }
    let sandbox = Sandbox::faked();
    sandbox.add_nvrtc("old/libnvrtc.so.12", "12.9");
    for (cuda, contexts) in [(13000, "[1, 1, 2, 2, 1, 1, 1]"), (12020, "[1, 1, 1, 1, 1, 1, 1]")] {
        sandbox.add_driver(cuda, 0, 80);
        assert_eq!(finish(&mut sandbox.program("old")).succeeded().notes.trim(), contexts);
    }
}

#[test]
fn a_program_is_warned_once_of_a_database_that_is_not_there() {
    if env::var_os(IS_PROGRAM).is_some() {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        return (0..2).for_each(|_| drop(Runtime::new(0).unwrap()));
    }
    let sandbox = Sandbox::faked();
    sandbox.add_driver(13000, 0, 80);
    let said = finish(sandbox.program("quick").env("SDPA_TUNE_DB", "mien.toml")).succeeded().notes;
    assert_eq!(said.matches("SDPA_TUNE_DB is mien.toml").count(), 1, "{said}");
}

#[test]
fn the_chosen_nvrtc_is_called_whatever_the_loader_finds_first() {
    let sandbox = Sandbox::faked();
    sandbox.add_nvrtc("toolkit/lib64/libnvrtc.so.12", "12.9");
    let toolkit = sandbox.path("toolkit");
    for intruder in ["11.8", "12.4"] {
        sandbox.add_nvrtc("loader/libnvrtc.so", intruder);
        assert_eq!(sandbox.compiling("sm_90", "quick", &[]), "13.0");
        assert_eq!(sandbox.compiling("sm_90", "", &[("CUDA_HOME", toolkit.to_str().unwrap())]), "12.9");
    }
}

#[test]
fn the_search_passes_over_an_nvrtc_that_fits_less_well() {
    let sandbox = Sandbox::faked();
    let places = [("CUDA_HOME", "first"), ("CUDA_PATH", "second")];
    for (cuda, gpu, first, second, chosen) in [
        (13000, "sm_90", "12.8", "13.0", "12.8"),
        (13000, "sm_90", "12.4", "12.8", "12.8"),
        (13000, "sm_110", "12.9", "13.1", "13.1"),
        (12080, "sm_90", "13.0", "12.9", "12.9"),
        (12080, "sm_110", "12.9", "13.1", "13.1"),
    ] {
        sandbox.add_driver(cuda, NO_GPU, 0);
        for (place, version) in [("first", first), ("second", second)] {
            drop(fs::remove_dir_all(sandbox.path(place)));
            sandbox.add_nvrtc(&format!("{place}/libnvrtc.so.{}", &version[..2]), version);
        }
        assert_eq!(sandbox.compiling(gpu, "", &places), chosen, "{gpu} under CUDA {cuda}");
    }
}

#[test]
fn nvrtc_is_fetched_once_whatever_pip_is_set_to_and_the_folder_holds() {
    let Some(sandbox) = Sandbox::without_nvrtc() else { return };
    for module in ["pip", "zipfile", "runpy"] {
        fs::write(sandbox.path(&format!("{module}.py")), "open('ran', 'w')").unwrap();
    }
    let settings = [("PIP_USER", "1"), ("PIP_PREFIX", "elsewhere"), ("PIP_REQUIRE_VIRTUALENV", "1")];
    let fetch = || sandbox.compiling("sm_90 --fetch-nvrtc", "", &settings);
    assert_eq!(fetch(), "13.0");
    fs::write(sandbox.path("cache/nvrtc/nvidia/cu13/lib/libnvrtc.so.13"), "damaged").unwrap();
    assert_eq!(fetch(), "13.0");
    fs::remove_dir_all(sandbox.path("wheels")).unwrap();
    assert_eq!(fetch(), "13.0");
    assert!(!sandbox.path("ran").exists() && !sandbox.path("elsewhere").exists());
}

#[test]
fn fetching_heeds_the_driver_the_architecture_and_spills() {
    let Some(sandbox) = Sandbox::without_nvrtc() else { return };
    sandbox.add_driver(12040, NO_GPU, 0);
    sandbox.add_nvrtc("loader/libnvrtc.so.12", "12.4");
    assert_eq!(sandbox.compiling("sm_90 --fetch-nvrtc", "", &[("PIP_FIND_LINKS", "quick")]), "12.4");
    assert_eq!(sandbox.compiling("sm_90 --fetch-nvrtc", "", &[]), "12.9");
    assert_eq!(sandbox.compiling("sm_120", "", &[]), "12.9");
    let thor = |flag| {
        finish(&mut sandbox.isolate(sandbox.command(&format!("bundle --arch sm_110 {TINY} {flag}")), ""))
    };
    thor("").refused("sm_110 needs 13.0 or later; run sdpa-tune with --fetch-nvrtc");
    thor("--fetch-nvrtc").succeeded();
}
