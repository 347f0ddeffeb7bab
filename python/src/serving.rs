//! Schedulers and merges. Each runs as a `Plan` does, so that a `Launcher` can start it.

use std::ffi::c_void;

use pyo3::prelude::*;
use sdpa_tune::{Operand, RawTensors};

use crate::exception;

#[pyclass(frozen, module = "sdpa_tune._native")]
pub struct Scheduler {
    pub scheduler: sdpa_tune::Scheduler,
    pub lengths: Vec<Operand>,
}

#[pymethods]
impl Scheduler {
    #[getter]
    fn schedule_bytes(&self) -> usize {
        self.scheduler.schedule_bytes()
    }

    #[getter]
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// `addresses` are those of the schedule and then of the `lengths`.
    fn run(&self, python: Python<'_>, stream: usize, addresses: Vec<u64>, _workspace: u64) -> PyResult<()> {
        let (schedule, others) =
            addresses.split_first().map_or((0, &[][..]), |(first, others)| (*first, others));
        let given = self.lengths.iter().zip(others);
        let lengths =
            given.fold(RawTensors::new(0, 0, 0, 0), |all, (&operand, &address)| all.with(operand, address));
        // SAFETY: as for `Plan::run`.
        python
            .detach(|| unsafe { self.scheduler.run_raw(stream as *mut c_void, &lengths, schedule) })
            .map_err(exception)
    }
}

#[pyclass(frozen, module = "sdpa_tune._native")]
pub struct Merge(pub sdpa_tune::Merge);

#[pymethods]
impl Merge {
    #[getter]
    fn workspace_bytes(&self) -> usize {
        0
    }

    fn run(&self, python: Python<'_>, stream: usize, addresses: [u64; 4], _workspace: u64) -> PyResult<()> {
        // SAFETY: as for `Plan::run`.
        python.detach(|| unsafe { self.0.run_raw(stream as *mut c_void, addresses) }).map_err(exception)
    }
}
