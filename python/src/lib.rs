//! `sdpa_tune._native`: the Rust API, on addresses. `_native.pyi` has its types.

mod launcher;
mod runs;
mod serving;
mod table;
mod tensors;

use std::{ffi::OsString, path::PathBuf};

use pyo3::{import_exception, prelude::*, types::PyDict};
use runs::{Plan, Runs, Scans};
use sdpa_tune::{ErrorKind, MergeBuilder, MergeTensor, bindings};
use serving::{Merge, Scheduler};

import_exception!(sdpa_tune._errors, Error);
import_exception!(sdpa_tune._errors, InvalidInputError);
import_exception!(sdpa_tune._errors, UnsupportedError);
import_exception!(torch, OutOfMemoryError);

fn exception(error: sdpa_tune::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => InvalidInputError::new_err(message),
        ErrorKind::Unsupported => UnsupportedError::new_err(message),
        ErrorKind::OutOfMemory => OutOfMemoryError::new_err(message),
        _ => Error::new_err(message),
    }
}

#[pyclass(frozen, module = "sdpa_tune._native")]
struct Runtime(sdpa_tune::Runtime);

#[pymethods]
impl Runtime {
    #[new]
    fn new(python: Python<'_>, device: usize) -> PyResult<Self> {
        sdpa_tune::start_logging(true);
        python.detach(|| sdpa_tune::Runtime::new(device)).map(Self).map_err(exception)
    }

    fn fallback_count(&self) -> u64 {
        self.0.fallback_count()
    }

    fn plan(&self, python: Python<'_>, runs: Py<Runs>, family: Option<&str>) -> PyResult<Plan> {
        let problem = runs.get().0.problem();
        let plan = python.detach(|| match family {
            Some(family) => self.0.plan_with_family(problem, family),
            None => self.0.plan(problem),
        });
        Ok(Plan { plan: plan.map_err(exception)?, runs })
    }

    /// `call` has the keys of one, and `lengths` the names of the tensors that a run is given.
    fn plan_scheduler(
        &self,
        python: Python<'_>,
        call: &Bound<'_, PyDict>,
        lengths: Vec<String>,
    ) -> PyResult<Scheduler> {
        let problem = bindings::problem_of(runs::table(call)?).map_err(exception)?;
        let lengths = lengths.iter().map(|name| table::operand(name)).collect::<PyResult<_>>()?;
        Ok(Scheduler {
            scheduler: python.detach(|| self.0.plan_scheduler(&problem)).map_err(exception)?,
            lengths,
        })
    }

    /// The strides are those of the parts' outputs and log-sum-exps, and then of the result's.
    fn plan_merge(
        &self,
        python: Python<'_>,
        dtypes: [String; 2],
        shape: [usize; 5],
        strides: [[usize; 5]; 4],
        address: usize,
    ) -> PyResult<Merge> {
        let plan = || {
            let merge =
                MergeBuilder::new(dtypes[0].parse()?, shape).out_dtype(dtypes[1].parse()?).alignment(address);
            let tensors = [MergeTensor::Outs, MergeTensor::Lses, MergeTensor::Out, MergeTensor::Lse];
            self.0.plan_merge(
                &tensors.into_iter().zip(strides).fold(merge, |all, (it, own)| all.strides(it, own)),
            )
        };
        python.detach(plan).map(Merge).map_err(exception)
    }

    fn plan_scans(
        &self,
        python: Python<'_>,
        dtype: &str,
        shape: Vec<usize>,
        strides: Vec<usize>,
    ) -> PyResult<Scans> {
        let mask = bindings::View { shape, strides, address: 0 };
        python.detach(|| bindings::Scans::new(&self.0, dtype.parse()?, &mask)).map(Scans).map_err(exception)
    }
}

#[pyclass(frozen, module = "sdpa_tune._native")]
struct Recorder(bindings::Recorder);

#[pymethods]
impl Recorder {
    #[new]
    fn new(python: Python<'_>, path: PathBuf) -> PyResult<Self> {
        python.detach(|| bindings::Recorder::new(&path)).map(Self).map_err(exception)
    }

    fn add(
        &self,
        python: Python<'_>,
        runs: &Runs,
        pattern: Option<&str>,
        key_offsets: Vec<i64>,
    ) -> PyResult<()> {
        python.detach(|| self.0.add(runs.0.problem(), pattern, &key_offsets)).map_err(exception)
    }
}

/// The `sdpa-tune` command. `own_command` starts it afresh, as tuning does for its workers.
#[pyfunction]
fn command_line(python: Python<'_>, own_command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    python.detach(|| sdpa_tune::command_line(own_command, arguments))
}

/// Why no kernel of ours can run on that GPU, as a phrase that completes "a tensor is".
#[pyfunction]
fn device_obstacle(python: Python<'_>, ordinal: usize) -> Option<String> {
    python.detach(|| bindings::device_obstacle(ordinal))
}

/// Whether the kernels of a call with so many query rows in all, and keys, scan a boolean mask.
#[pyfunction]
fn is_worth_scanning(rows: u64, keys: u64) -> bool {
    bindings::is_worth_scanning(rows, keys)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(command_line, module)?)?;
    module.add_function(wrap_pyfunction!(device_obstacle, module)?)?;
    module.add_function(wrap_pyfunction!(is_worth_scanning, module)?)?;
    module.add_function(wrap_pyfunction!(table::operands, module)?)?;
    module.add_function(wrap_pyfunction!(tensors::first_match, module)?)?;
    module.add_class::<launcher::Launcher>()?;
    module.add_class::<Merge>()?;
    module.add_class::<Recorder>()?;
    module.add_class::<Runs>()?;
    module.add_class::<Runtime>()?;
    module.add_class::<Scans>()?;
    module.add_class::<Scheduler>()?;
    module.add_class::<Plan>()
}
