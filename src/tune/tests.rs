//! A contest on a scripted device.

use std::collections::HashMap;

use super::{outcome::Cause, *};
use crate::{
    arch::{Arch, Target},
    cuda::Cubin,
    db::{Machine, Record},
    error::error,
    problem::DType,
};

#[derive(Clone, Copy)]
enum Script {
    Takes(f64),
    /// Would take this long, and the assembler says this of it.
    Flawed(f64, &'static str),
    Wrong,
    DoesNotCompile,
    Faults,
}

const SPILLS: &str = "8 bytes spill stores";

struct Scripted {
    scripts: HashMap<String, Script>,
    entrants: Vec<f64>,
}

impl Venue for Scripted {
    fn enter(&mut self, name: &str, _: &Built) -> Result<Result<Inspected, Rejection>> {
        match self.scripts[name] {
            Script::Takes(us) | Script::Flawed(us, _) => {
                self.entrants.push(us);
                Ok(Ok(Inspected { error: 0.0, digest: 0 }))
            }
            Script::Wrong => Ok(Err(Rejection::new(Cause::Wrong, "out[0] is NaN"))),
            Script::Faults | Script::DoesNotCompile => Err(error!(Driver, "illegal address")),
        }
    }
}

impl Track for Scripted {
    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>> {
        Ok(order.iter().map(|&entrant| self.entrants[entrant]).collect())
    }
}

fn workload() -> Workload {
    Workload::new(DType::Bf16, [4, 16, 4096, 128])
}

/// The first script is the default's.
fn scripted(scripts: &[Script]) -> Result<Outcome> {
    let (problem, target) = (workload().problem()?, Target::typical(Arch::SM_90));
    let configs = kernels::candidates(&problem, &target)?[..scripts.len()].to_vec();
    let build = |(config, script): (&Config, &Script)| {
        let log = match script {
            Script::DoesNotCompile => return Err(error!(Compile, "expected a `;`")),
            Script::Flawed(_, log) => log,
            _ => "",
        };
        let program = Arc::new(kernels::program(&problem, config, &target)?);
        Built::new(&program, |_| Ok(Arc::new(Cubin::new(Vec::new(), log.to_owned()))))
    };
    let builds: Vec<_> = configs.iter().zip(scripts).map(build).collect();
    let scripts = configs.iter().map(Config::to_string).zip(scripts.iter().copied()).collect();
    contest(&mut Scripted { scripts, entrants: Vec::new() }, &Job::new(workload(), configs), &builds)
}

fn winner(outcome: &Outcome) -> Result<(Config, Record), Rejection> {
    outcome.winner(workload(), &Machine::new("scripted", Target::typical(Arch::SM_90), "13.0"))
}

#[test]
fn the_fastest_sound_candidate_wins_and_the_others_keep_their_reasons() {
    let outcome = scripted(&[
        Script::Takes(120.0),
        Script::Wrong,
        Script::Flawed(10.0, SPILLS),
        Script::Takes(100.0),
        Script::Flawed(10.0, "Potential Performance Loss"),
        Script::DoesNotCompile,
        Script::Takes(110.0),
    ])
    .unwrap();
    let (config, record) = winner(&outcome).unwrap();
    assert_eq!(config, outcome.0[3].config);
    assert_eq!((record.time_us, record.runner_up_us, record.default_us), (100.0, Some(110.0), Some(120.0)));
    assert_eq!(record.checked().unwrap().1, config);
    let causes: Vec<_> = outcome.0.iter().filter_map(|it| Some(it.verdict.as_ref().err()?.cause)).collect();
    assert_eq!(causes, [Cause::Wrong, Cause::Spills, Cause::Serialized, Cause::DoesNotCompile]);
}

#[test]
fn a_default_that_spills_is_timed_and_may_win() {
    let outcome = scripted(&[Script::Flawed(90.0, SPILLS), Script::Takes(100.0)]).unwrap();
    assert_eq!(winner(&outcome).unwrap().0, outcome.0[0].config);
}

#[test]
fn a_wrong_default_has_no_time() {
    let (_, record) = winner(&scripted(&[Script::Wrong, Script::Takes(100.0)]).unwrap()).unwrap();
    assert_eq!((record.time_us, record.runner_up_us, record.default_us), (100.0, None, None));
}

#[test]
fn with_no_sound_candidate_there_is_no_record() {
    let outcome = scripted(&[Script::Wrong, Script::DoesNotCompile]).unwrap();
    assert_eq!(winner(&outcome).unwrap_err().to_string(), "is wrong: out[0] is NaN");
}

#[test]
fn a_fault_ends_the_contest() {
    assert_eq!(scripted(&[Script::Takes(100.0), Script::Faults]).unwrap_err().kind(), ErrorKind::Driver);
}

#[test]
fn a_mask_past_the_gpus_memory_is_never_made() {
    let job = |length| {
        let workload = Workload::new(DType::Bf16, [1, 1, length, 8]);
        Job::new(Workload { mask: "random".parse().unwrap(), ..workload }, Vec::new())
    };
    let refusal = |length| job(length).prepare(80 << 30).err().map(|cause| cause.kind());
    assert_eq!((refusal(64), refusal(1_000_000)), (None, Some(ErrorKind::OutOfMemory)));
}
