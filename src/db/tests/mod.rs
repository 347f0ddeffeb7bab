//! The records and dispatchers that the tests of the database share.

mod files;
mod lookup;

use super::*;
use crate::{arch::Target, kernels::Config, problem::DType, workload::Outline};

const GPU: &str = "Test GPU";

fn target() -> Target {
    Target::typical(Arch::SM_90)
}

fn square(length: u32) -> Outline {
    Outline::new(DType::Bf16, [4, 16, length, 128])
}

fn tiled(block_k: u32) -> Config {
    Config::from_names("hopper", [("block_q", 128), ("block_k", block_k)]).unwrap()
}

fn record(workload: Outline) -> Record {
    let config = (&tiled(128)).into();
    let measured_on = Machine::new(GPU, target(), "13.0");
    Record {
        workload: workload.into(),
        config,
        time_us: 10.0,
        runner_up_us: Some(11.5),
        default_us: None,
        candidates: Candidates::default(),
        measured_on,
    }
}

fn dispatcher(records: impl IntoIterator<Item = Record>) -> Dispatcher {
    Dispatcher::new(target(), Some(GPU), [(Source::User, &records.into_iter().collect())])
}

/// The workload of the record that lookup takes.
fn found(dispatcher: &Dispatcher, workload: Outline) -> Option<Outline> {
    let choice = dispatcher.lookup(&workload.problem().unwrap(), None).unwrap();
    choice.origin.record.as_ref().map(|record| *record.workload)
}
