//! Runs the command in a folder of its own, and reads what it says.

use std::{
    env, fs,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use sdpa_tune::internals::{
    cuda::Compiler,
    db::{Database, Record},
    kernels::Config,
    workload::Workload,
};
use serde_json::Value;
use tempfile::TempDir;

/// Makes this executable the command.
pub const IS_COMMAND: &str = "SDPA_TUNE_TEST_IS_COMMAND";

pub struct Sandbox(TempDir);

pub struct Finished {
    pub status: Option<i32>,
    /// Null if it printed none.
    pub json: Value,
    pub notes: String,
    pub took: Duration,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        fs::write(sandbox.path("user.toml"), "").unwrap();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command.current_dir(&self.0).args(line.split_whitespace()).arg("--json").env(IS_COMMAND, "1");
        for name in ["SDPA_TUNE_BUNDLE", "SDPA_TUNE_LOG", "SLURM_ARRAY_TASK_ID", "JOB_COMPLETION_INDEX"] {
            command.env_remove(name);
        }
        command.env("SDPA_TUNE_DB", self.path("user.toml"));
        command.env("SDPA_TUNE_CACHE", env::var_os("SDPA_TUNE_CACHE").unwrap_or(self.path("cache").into()));
        command.env("SDPA_TUNE_NVRTC", Compiler::load().unwrap().path());
        command
    }

    pub fn records(&self, file: &str) -> Vec<Record> {
        Database::read_or_empty(&self.path(file)).unwrap().records().cloned().collect()
    }

    /// How many times as long each shape takes under its config, which has an origin, as when it is tuned: the
    /// geometric mean and the worst.
    pub fn behind_tuning(&self, picks: &[(Workload, Config, String)]) -> [f64; 2] {
        let write_suite = |file: &str, picks: &[(Workload, Config, String)]| {
            let tables = picks.iter().map(|it| format!("[[problem]]\n{}", toml::to_string(&it.0).unwrap()));
            fs::write(self.path(file), tables.collect::<String>()).unwrap();
        };
        write_suite("all.toml", picks);
        let tuned = finish(&mut self.command("--suite all.toml --sizes-only --out all")).succeeded();
        let behind = |(index, (shape, config, origin)): (usize, &(Workload, Config, String))| {
            let configs = [config.to_string(), tuned.winner(index).to_owned()];
            let mut ratio = 1.0;
            if configs[0] != configs[1] {
                // Afresh and side by side, as a winner's own time has had luck on its side.
                write_suite("one.toml", &picks[index..=index]);
                let mut command = self.command("--suite one.toml --sizes-only --out one");
                let race = finish(command.args(configs.iter().flat_map(|it| ["--config", it]))).succeeded();
                let [ours, best] =
                    configs.each_ref().map(|it| race.candidate(0, it)["final_us"].as_f64().unwrap());
                ratio = ours / best;
            }
            eprintln!("{shape}: {ratio:.3}\n  {config}, from {origin}\n  {} won", configs[1]);
            ratio
        };
        let ratios: Vec<_> = picks.iter().enumerate().map(behind).collect();
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let worst = ratios.into_iter().fold(0.0, f64::max);
        eprintln!("dispatch takes {mean:.3} of the tuned time, and at worst {worst:.3}");
        [mean, worst]
    }
}

pub fn finish(command: &mut Command) -> Finished {
    let start = Instant::now();
    let output = command.output().unwrap();
    Finished {
        took: start.elapsed(),
        status: output.status.code(),
        json: serde_json::from_slice(&output.stdout).unwrap_or_default(),
        notes: String::from_utf8(output.stderr).unwrap(),
    }
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}\n{:#}", self.notes, self.json);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.notes.contains(words), "no `{words}` in: {}", self.notes);
        self
    }

    pub fn shapes(&self) -> &[Value] {
        self.json["shapes"].as_array().expect(&self.notes)
    }

    pub fn winner(&self, shape: usize) -> &str {
        self.shapes()[shape]["winner"].as_str().expect(&self.notes)
    }

    pub fn candidates(&self, shape: usize) -> &[Value] {
        self.shapes()[shape]["candidates"].as_array().unwrap()
    }

    pub fn candidate(&self, shape: usize, config: &str) -> &Value {
        self.candidates(shape).iter().find(|it| it["config"] == config).expect(config)
    }

    /// Why a candidate of the first shape was rejected, if it was.
    pub fn cause(&self, config: &str) -> Option<&str> {
        self.candidate(0, config)["rejected"]["cause"].as_str()
    }
}
