//! Runs the command in a folder of its own, and reads what it says.

use std::{
    env,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use sdpa_tune::internals::{
    cuda::Compiler,
    db::{Database, Record},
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
        std::fs::write(sandbox.path("user.toml"), "").unwrap();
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
