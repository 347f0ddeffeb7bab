//! The C library as an engine meets it: installed, found by pkg-config, and called from C and C++. Without a GPU
//! it runs on the simulated driver.

mod runs;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use libtest_mimic::{Arguments, Failed, Trial};
use sdpa_tune::internals::cuda::Device;
use tempfile::TempDir;

type Outcome = Result<(), Failed>;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const DECODING: &str = "--heads 8 --heads-kv 2 --head-dim 64 --page 16";

fn the_header_is_that_of_the_source() -> Outcome {
    let (config, path) =
        (cbindgen::Config::from_root_or_default(CRATE), format!("{CRATE}/include/sdpa_tune.h"));
    let mut header = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(format!("{CRATE}/src/lib.rs"))
        .generate()?
        .write(&mut header);
    if env::var_os("UPDATE_GENERATED").is_some() {
        fs::write(&path, &header)?;
    }
    assert!(fs::read(path)? == header, "run this test with UPDATE_GENERATED=1");
    let version = format!("Version: {}\n", env!("CARGO_PKG_VERSION"));
    assert!(fs::read_to_string(format!("{CRATE}/sdpa-tune.pc"))?.contains(&version));
    Ok(())
}

/// A folder outside the checkout, laid out as by `scripts/pack c`.
struct Prefix(TempDir);

impl Prefix {
    fn install() -> Result<Self, Failed> {
        let (prefix, built) = (Self(TempDir::new()?), env::current_exe()?);
        // Where there is no driver, the simulated one has its soname.
        let simulated = env::var_os("LD_PRELOAD").map(|library| (PathBuf::from(library), "lib/libcuda.so"));
        let ours = [
            (built.with_file_name("libsdpa_tune_c.so"), "lib/libsdpa_tune.so"),
            (Path::new(CRATE).join("include/sdpa_tune.h"), "include/sdpa_tune.h"),
            (Path::new(CRATE).join("sdpa-tune.pc"), "lib/pkgconfig/sdpa-tune.pc"),
        ];
        for (from, to) in ours.into_iter().chain(simulated) {
            let to = prefix.0.path().join(to);
            fs::create_dir_all(to.parent().ok_or("it is in a folder")?)?;
            fs::copy(from, to)?;
        }
        Ok(prefix)
    }

    fn bundle(&self, flags: &str) {
        let line =
            format!("sdpa-tune bundle {flags} --out {}", self.0.path().join("decode.bundle").display());
        assert_eq!(sdpa_tune::command_line(env::current_exe().ok(), line.split_whitespace()), 0);
    }

    /// The program gets no NVRTC, and variables that would fail it if they were read.
    fn build_and_run(&self, source: &str, compile: &str) -> Result<String, Failed> {
        let folder = self.0.path();
        fs::copy(
            Path::new(CRATE).join(source),
            folder.join(Path::new(source).file_name().ok_or("it is a file")?),
        )?;
        let script = format!(
            "{compile} -Wall -Wextra -pedantic -Werror $(pkg-config --cflags --libs sdpa-tune) -o program &&
             LD_LIBRARY_PATH=$PWD/lib:$LD_LIBRARY_PATH ./program decode.bundle"
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]).current_dir(folder).env("PKG_CONFIG_PATH", folder.join("lib/pkgconfig"));
        let variables = ["NVRTC", "BUNDLE", "WARM_UP", "ON_MISS", "COMPILE_THREADS"]
            .map(|it| (format!("SDPA_TUNE_{it}"), "absent"));
        let ran = shell.env_remove("LD_PRELOAD").envs(variables).output()?;
        assert!(
            ran.status.success() && ran.stderr.is_empty(),
            "{}: {}",
            ran.status,
            String::from_utf8_lossy(&ran.stderr)
        );
        Ok(String::from_utf8(ran.stdout)?)
    }
}

fn the_example_decodes_from_a_bundle() -> Outcome {
    let prefix = Prefix::install()?;
    prefix.bundle(DECODING);
    // NVIDIA's wheel has cuda.h, and `scripts/test` installs that.
    let headers = format!("-isystem {CRATE}/../.venv/lib/python*/site-packages/nvidia/cu13/include");
    let compile = format!("cc -std=c11 decode.c {headers} -Llib -lcuda -lm");
    assert!(prefix.build_and_run("examples/decode.c", &compile)?.starts_with("The largest difference"));
    Ok(())
}

fn misuse_gets_a_status_and_a_message() -> Outcome {
    let prefix = Prefix::install()?;
    prefix.bundle(&format!("{DECODING} --len-q 40 --sizes-only"));
    prefix.build_and_run("tests/errors.cpp", "c++ -std=c++17 -pthread errors.cpp").map(drop)
}

fn main() -> Outcome {
    if !Device::count().is_ok_and(|count| count > 0) {
        return Err(simulated_gpu::restart_on_it().into());
    }
    macro_rules! trials {
        ($($test:path,)*) => { vec![$(Trial::test(stringify!($test), $test)),*] };
    }
    let trials = trials![
        the_header_is_that_of_the_source,
        the_example_decodes_from_a_bundle,
        misuse_gets_a_status_and_a_message,
        runs::functions_are_text_and_their_tables_go_by_name,
        runs::a_scheduled_step_and_its_merge_allocate_nothing,
        runs::a_prepared_mask_hides_its_keys,
        runs::a_panic_becomes_a_status,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
