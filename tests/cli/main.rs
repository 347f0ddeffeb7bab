//! The command line as a user without a GPU meets it. Any real GPU is hidden.

mod bundle;
mod fakes;
mod files;
mod functions;
mod keeping;
mod libraries;
mod memory;
mod newcomer;
mod packed;
mod paged;
mod report;
mod stored;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use assert_cmd::Command;
use sdpa_tune::{
    Causal, DType,
    internals::{
        arch::{Arch, Target},
        bundle::{Bundle, PackedShape},
        cuda::Compiler,
        db::{Database, Machine, Record},
        kernels::{self, Config},
        workload::Outline,
    },
};
use serde_json::Value;
use tempfile::TempDir;

const PROBLEM: &str = "--gpu sm_90 --batch 2 --heads 8 --len-q 2000 --head-dim 64 --causal";
/// Quick to compile.
const TINY: &str = "--batch 1 --heads 2 --len-q 16 --head-dim 16";
const RELEASED_BUNDLE: &[u8] = include_bytes!("../formats/released/bundle-1.bundle");

fn workload() -> Outline {
    Outline { causal: Some(Causal::TopLeft), ..Outline::new(DType::Bf16, [2, 8, 2000, 64]) }
}

fn target() -> Target {
    Target::typical(Arch::SM_90)
}

/// A legal config that the rule of thumb does not pick.
fn other_config() -> Config {
    kernels::candidates(&workload().problem().unwrap(), &target()).unwrap().remove(1)
}

/// An empty working folder and database.
struct Sandbox(TempDir);

struct Finished {
    status: i32,
    out: String,
    notes: String,
}

impl Sandbox {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With a record of [`other_config`] in `mine.toml`.
    fn with_record() -> Self {
        let measured_on = Machine::new("a test's GPU", target(), "13.0");
        let record = Record::placeholder(workload(), &other_config(), measured_on);
        let sandbox = Self::new();
        Database::update(&sandbox.path("mine.toml"), |database| database.insert(record)).unwrap();
        sandbox
    }

    /// With records in `mine.toml` of one shape, which an H100 and an H200 won with different kernels.
    fn with_two_gpus() -> Self {
        let sandbox = Self::new();
        for (gpu, config) in
            [("NVIDIA H100 80GB HBM3", "hopper block_k=64"), ("NVIDIA H200", "hopper block_k=80")]
        {
            let measured_on = Machine::new(gpu, target(), "13.0");
            let record = Record::placeholder(workload(), &config.parse().unwrap(), measured_on);
            Database::update(&sandbox.path("mine.toml"), |database| database.insert(record)).unwrap();
        }
        sandbox
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.environment(env!("CARGO_BIN_EXE_sdpa-tune"));
        command.args(line.split_whitespace());
        command
    }

    /// A shell in which `sdpa-tune` is ours.
    fn shell(&self, script: &str) -> Command {
        let ours = Path::new(env!("CARGO_BIN_EXE_sdpa-tune")).parent().unwrap();
        let mut command = self.environment("sh");
        command.args(["-c", script]).env("PATH", format!("{}:{}", ours.display(), env::var("PATH").unwrap()));
        command
    }

    fn environment(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0);
        command.env("CUDA_VISIBLE_DEVICES", "").env_remove("SDPA_TUNE_BUNDLE").env_remove("SDPA_TUNE_LOG");
        command.env_remove("SDPA_TUNE_DB").env("XDG_DATA_HOME", self.path("data"));
        command.env("SDPA_TUNE_CACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/cli-cache"));
        command.env("SDPA_TUNE_NVRTC", fakes::quick_nvrtc());
        command
    }

    fn run(&self, line: &str) -> Finished {
        finish(&mut self.command(line))
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json")).succeeded().out).unwrap()
    }
}

fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished { status: output.status.code().unwrap(), out: text(output.stdout), notes: text(output.stderr) }
}

impl Finished {
    #[track_caller]
    fn succeeded(self) -> Self {
        assert_eq!(self.status, 0, "{}", self.notes);
        self
    }

    #[track_caller]
    fn refused(self, words: &str) {
        assert!([1, 2].contains(&self.status), "status {}: {}", self.status, self.notes);
        assert!(self.notes.contains(words), "no `{words}` in: {}", self.notes);
    }
}

#[test]
fn without_a_gpu_tuning_compiles_and_says_that_it_measured_nothing() {
    let sandbox = Sandbox::new();
    let Finished { out, notes, .. } = finish(
        sandbox.command("--gpu sm_90 --fetch-nvrtc").env("SDPA_TUNE_NVRTC", Compiler::load().unwrap().path()),
    )
    .succeeded();
    assert!(notes.contains("Measured nothing"), "{notes}");
    assert!(out.contains("registers") && out.contains("KiB") && !out.contains("TFLOP"), "{out}");
    assert!(!sandbox.path("data").exists());

    let kernels = Bundle::read(&sandbox.path("out/sm_90.bundle")).unwrap().listings().count();
    let sources = fs::read_dir(sandbox.path("out/sm_90")).unwrap().count();
    assert!((2..=32).contains(&sources) && kernels >= sources, "{sources} sources and {kernels} kernels");
    sandbox.run("bundle --verify out/sm_90.bundle").succeeded();
}

#[test]
fn a_suite_file_and_flags_name_the_same_problems() {
    let sandbox = Sandbox::new();
    let suite = "[[problem]]\nbatch = 2\nhidden = 512\nhead_dim = 64\nlen_q = [2000, 3000]\ncausal = true\n";
    fs::write(sandbox.path("shapes.toml"), suite).unwrap();
    let from_file = sandbox.json("--gpu H100 --suite shapes.toml --out elsewhere");
    assert_eq!(from_file["measured"], false);
    assert_eq!(from_file["shapes"][1]["shape"], "bf16 b2 h8 s3000 d64 causal");
    assert!(sandbox.path("elsewhere/sm_90.bundle").exists() && !sandbox.path("out").exists());
    assert_eq!(from_file["shapes"], sandbox.json(&PROBLEM.replace("2000", "2000,3000"))["shapes"]);
}

#[test]
fn backward_emits_the_kernel_that_attends() {
    let source = Sandbox::with_record().run("emit --gpu sm_90 --backward").succeeded().out;
    assert!(source.contains("hopper_backward(const __grid_constant__"));
}

#[test]
fn emitted_source_compiles_by_itself_and_follows_the_config() {
    let (sandbox, config) = (Sandbox::with_record(), other_config().to_string());
    let forced = finish(sandbox.command(&format!("emit {PROBLEM} --config")).arg(&config)).succeeded().out;
    assert!(forced.contains(&config));
    assert!(Compiler::load().unwrap().compile(&forced, Arch::SM_90).unwrap().registers > 0);
    assert_eq!(sandbox.run(&format!("emit {PROBLEM} --db mine.toml")).succeeded().out, forced);
}

#[test]
fn explain_names_the_record_that_it_used() {
    let sandbox = Sandbox::with_record();
    let exact = sandbox.json(&format!("explain {PROBLEM} --db mine.toml"));
    assert_eq!((&exact["config"], &exact["exact"]), (&other_config().to_string().into(), &true.into()));
    let near =
        sandbox.run(&format!("--db mine.toml explain {}", PROBLEM.replace("2000", "2001"))).succeeded();
    assert!(near.out.contains("the user's database: the nearest shape, bf16 b2 h8 s2000"), "{}", near.out);
}

#[test]
fn a_product_that_is_not_here_gets_its_own_records() {
    for product in ["H100", "H200"] {
        let problem = PROBLEM.replace("sm_90", product);
        let explained = Sandbox::with_two_gpus().json(&format!("--db mine.toml explain {problem}"));
        assert!(explained["origin"].as_str().unwrap().contains(product), "{explained}");
    }
}

#[test]
fn filling_for_an_architecture_serves_each_of_its_gpus() {
    let sandbox = Sandbox::with_two_gpus();
    let kernels = |gpu: &str| {
        let problem = PROBLEM.replace("sm_90", gpu);
        let mut command =
            sandbox.command(&format!("--db mine.toml cache fill --json --sizes-only {problem}"));
        let filled = finish(command.env("SDPA_TUNE_CACHE", sandbox.path("cache"))).succeeded();
        serde_json::from_str::<Value>(&filled.out).unwrap()["kernel_count"].as_u64().unwrap()
    };
    let [one, all, other] = ["H100", "sm_90", "H200"].map(kernels);
    assert!(one < all && all == other, "{one}, {all} and {other} kernels");
}

#[test]
fn doctor_reports_every_check_and_fails_without_a_gpu() {
    let sandbox = Sandbox::with_record();
    let doctor = sandbox.run("doctor --db mine.toml --json");
    let is_ok = |name| finding(&doctor, name)["ok"] == true;
    assert!(["NVRTC", "cache", "database", "shipped"].into_iter().all(is_ok), "{}", doctor.out);
    doctor.refused("problem");
}

fn finding(doctor: &Finished, name: &str) -> Value {
    let report: Value = serde_json::from_str(&doctor.out).unwrap();
    report["checks"].as_array().unwrap().iter().find(|check| check["check"] == name).unwrap().clone()
}

#[test]
fn doctor_misses_nvrtc_only_where_there_is_no_bundle() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("bundle {PROBLEM} --out mine")).succeeded();
    for (bundle, is_ok) in [("", false), ("mine", true)] {
        let variables = [("SDPA_TUNE_NVRTC", "nowhere"), ("SDPA_TUNE_BUNDLE", bundle)];
        assert_eq!(finding(&finish(sandbox.command("doctor --json").envs(variables)), "NVRTC")["ok"], is_ok);
    }
}

#[test]
fn a_missing_nvrtc_is_an_ordinary_error() {
    let sandbox = Sandbox::new();
    finish(sandbox.command(PROBLEM).env("SDPA_TUNE_NVRTC", sandbox.path("nowhere"))).refused("no NVRTC at");
}

#[test]
fn a_damaged_database_is_named_and_left_alone() {
    let (sandbox, text) = (Sandbox::new(), "format = 1\n[[record]\n");
    fs::write(sandbox.path("bad.toml"), text).unwrap();
    for command in ["", "explain", "emit", "bundle"] {
        sandbox.run(&format!("{command} {PROBLEM} --db bad.toml")).refused("bad.toml, line 2");
    }
    assert_eq!(fs::read_to_string(sandbox.path("bad.toml")).unwrap(), text);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let sandbox = Sandbox::new();
    for (line, words) in [
        ("", "--gpu sm_90"),
        ("--gpu sm_75", "unknown GPU `sm_75`"),
        ("--gpu sm_90 --suite dens", "did you mean `dense`"),
        ("--gpu sm_90 --suite absent.toml", "cannot read absent.toml"),
        ("--gpu sm_90 --suite dense --causal", "cannot be used with"),
        ("--gpu sm_90 --heads 8 --heads-kv 3", "K has 3"),
        ("--gpu sm_90 --len-q 0", "len_q is 0"),
        ("--gpu sm_90 --dtype bf61", "did you mean `bf16`"),
        ("--gpu sm_90 --mask paddng", "did you mean `padding`"),
        ("--gpu sm_90 --config hoper", "did you mean `hopper`"),
        ("--again emit --gpu sm_90", "put them after the command"),
        ("emit --gpu sm_90 --len-q 64,128", "2 problems"),
        ("emit --gpu sm_90 --kernel other", "no kernel `other`"),
        ("emit --gpu sm_80 --config hopper", "sm_80"),
        ("explain --gpu sm_90 --db absent.toml", "cannot read absent.toml"),
        ("bundle --gpu sm_120", "no records to pack"),
        ("bundle --gpu sm_90 --arch sm_80", "one of --gpu and --arch"),
        ("bundle --arch sm_90,sm_75", "unknown GPU `sm_75`"),
        ("bundle --gpu sm_90 --call {}", "missing field `dtype`"),
        ("bundle --list absent --causal", "cannot be used with"),
        ("bundle --verify absent", "cannot read absent"),
        ("merge", "<FILE>"),
        ("report --gpu sm_120", "no records of sm_120"),
        ("cache fill --gpu sm_90", "nothing to compile"),
        ("probe --gpu sm_90", "needs the GPU"),
        ("probe --mask absent.safetensors", "cannot read absent.safetensors"),
        ("probe --mask random+mine.safetensors", "2 tensors"),
        ("verify", "needs the GPU"),
    ] {
        sandbox.run(line).refused(words);
    }
    assert_eq!(fs::read_dir(&sandbox.0).unwrap().count(), 0);
}

#[test]
fn completions_know_the_flags() {
    assert!(Sandbox::new().run("completions bash").succeeded().out.contains("--head-dim-v"));
}
