//! A machine whose driver, NVRTC and package index are made by the test.

use std::sync::LazyLock;

use super::*;

/// What `cuInit` returns.
pub const STUB: u32 = 34;
pub const NO_GPU: u32 = 100;
pub const MISMATCHED: u32 = 803;

/// Set for a test that runs itself again as a program, as the loader reads its path only at the start.
pub const IS_PROGRAM: &str = "CLI_TEST_IS_PROGRAM";

/// One that takes no time, as a bundle has dozens of kernels for each kind.
pub fn quick_nvrtc() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libquick-nvrtc.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/fakes/nvrtc.c");
        // Renamed into place, as a test that runs itself again makes it anew.
        let new = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
        finish(
            Command::new("cc").args(["-shared", "-fPIC", "-DMAJOR=13", "-DMINOR=0", source, "-o"]).arg(&new),
        )
        .succeeded();
        new.persist(&library).unwrap();
        library
    });
    &LIBRARY
}

impl Sandbox {
    /// With no GPU, and an NVRTC that takes no time in `quick/`.
    pub fn faked() -> Self {
        let sandbox = Self::new();
        sandbox.add_driver(13000, NO_GPU, 0);
        sandbox.add_nvrtc("quick/libnvrtc.so.13", "13.0");
        sandbox
    }

    fn compile(&self, fake: &str, library: &str, macros: &str) {
        let source = format!("{}/tests/cli/fakes/{fake}.c", env!("CARGO_MANIFEST_DIR"));
        let script =
            format!("mkdir -p $(dirname {library}) && cc -shared -fPIC {macros} -o {library} '{source}'");
        finish(&mut self.shell(&script)).succeeded();
    }

    pub fn add_driver(&self, cuda: u32, start: u32, sm: u32) {
        self.compile("driver", "loader/libcuda.so", &format!("-DCUDA={cuda} -DSTART={start} -DSM={sm}"));
    }

    pub fn add_nvrtc(&self, library: &str, version: &str) {
        let (major, minor) = version.split_once('.').unwrap();
        let macros = format!("-DMAJOR={major} -DMINOR={minor} -Wl,-soname,libnvrtc.so.{major}");
        self.compile("nvrtc", library, &macros);
    }

    /// Both pinned wheels in `wheels/`, and a `python3` that has pip and tells of no packages of its own.
    pub fn add_wheels(&self) {
        for (name, release, library) in [
            ("nvidia_cuda_nvrtc", "13.0.88", "cu13/lib/libnvrtc.so.13"),
            ("nvidia_cuda_nvrtc_cu12", "12.9.86", "cuda_nvrtc/lib/libnvrtc.so.12"),
        ] {
            self.add_nvrtc(&format!("{name}/nvidia/{library}"), &release[..4]);
            let script = format!(
                r"mkdir -p wheels && cd {name} && info={name}-{release}.dist-info && mkdir $info && : > $info/RECORD
                  printf 'Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n' > $info/METADATA
                  printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > $info/WHEEL
                  python3 -m zipfile -c ../wheels/{name}-{release}-py3-none-any.whl *"
            );
            finish(&mut self.shell(&script)).succeeded();
        }
        let script = r#"mkdir bin && printf '#!/bin/sh\ncase $2 in *sys.prefix*) exit;; esac\nexec "%s" "$@"\n' \
            "$(python3 -c 'import sys; print(sys.executable)')" > bin/python3 && chmod +x bin/python3"#;
        finish(&mut self.shell(script)).succeeded();
    }

    /// Has a command see the fakes, and as little as can be of this machine's own. `nvrtc` is
    /// `SDPA_TUNE_NVRTC`.
    pub fn isolate(&self, mut command: Command, nvrtc: &str) -> Command {
        for name in ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"] {
            command.env_remove(name);
        }
        command.env("PATH", self.path("bin")).env("LD_LIBRARY_PATH", self.path("loader"));
        command.env("XDG_CACHE_HOME", self.path("caches")).env("SDPA_TUNE_CACHE", self.path("cache"));
        command.env("SDPA_TUNE_NVRTC", nvrtc).env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", "wheels");
        command
    }

    /// The running test, in a process of its own.
    pub fn program(&self, nvrtc: &str) -> Command {
        let mut command = self.environment(env::current_exe().unwrap().to_str().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(IS_PROGRAM, "1");
        self.isolate(command, nvrtc)
    }

    pub fn on_fakes(&self, line: &str) -> Command {
        self.isolate(self.command(line), "quick")
    }

    pub fn run_on_fakes(&self, line: &str) -> Finished {
        finish(&mut self.on_fakes(line))
    }
}
