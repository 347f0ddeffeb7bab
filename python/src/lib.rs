//! `sdpa_tune._native`: the public Rust API, on addresses. `_native.pyi` has its types.

mod launcher;
mod problem;
mod tensors;

use std::ffi::{OsString, c_void};

use problem::Problem;
use pyo3::{import_exception, prelude::*};
use sdpa_tune::{ErrorKind, RawTensors};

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

    fn plan(&self, python: Python<'_>, problem: &Problem, family: Option<&str>) -> PyResult<Plan> {
        let plan = python.detach(|| match family {
            Some(family) => self.0.plan_with_family(&problem.inner, family),
            None => self.0.plan(&problem.inner),
        });
        Ok(Plan { inner: plan.map_err(exception)?, backward: problem.backward })
    }

    fn plan_mask_scan(&self, python: Python<'_>, problem: &Problem) -> PyResult<MaskScan> {
        python.detach(|| self.0.plan_mask_scan(&problem.inner)).map(MaskScan).map_err(exception)
    }
}

#[pyclass(frozen, module = "sdpa_tune._native")]
struct Plan {
    inner: sdpa_tune::Plan,
    backward: bool,
}

#[pymethods]
impl Plan {
    #[getter]
    fn workspace_bytes(&self) -> usize {
        self.inner.workspace_bytes()
    }

    /// `addresses` are in the order of `_problem.py`, with 0 for none. `summary` is the address and the
    /// size of a prepared mask's.
    fn run(
        &self,
        python: Python<'_>,
        stream: usize,
        addresses: [u64; 15],
        workspace: u64,
        summary: (u64, usize),
    ) -> PyResult<()> {
        let [q, k, v, out, mask, weights, rest @ ..] = addresses;
        let [out_grad, q_grad, k_grad, v_grad, mask_grad, stats, lse, key_lengths, seed] = rest;
        let tensors = if self.backward {
            let tensors = RawTensors::backward([q, k, v], out, stats, out_grad).grads(q_grad, k_grad, v_grad);
            tensors.mask_grad(mask_grad).weights_grad(weights).lse_grad(lse)
        } else {
            RawTensors::new(q, k, v, out).stats(stats).weights(weights).lse(lse)
        };
        let tensors = tensors
            .mask(mask)
            .mask_summary(summary.0, summary.1)
            .key_lengths(key_lengths)
            .seed(seed)
            .workspace(workspace, self.inner.workspace_bytes());
        // SAFETY: this module is private to the package, which takes the problem and the addresses
        // from the same live tensors. Detached, because a launch blocks while the queue is full.
        python.detach(|| unsafe { self.inner.run_raw(stream as *mut c_void, &tensors) }).map_err(exception)
    }
}

#[pyclass(frozen, module = "sdpa_tune._native")]
struct MaskScan(sdpa_tune::MaskScan);

#[pymethods]
impl MaskScan {
    #[getter]
    fn summary_bytes(&self) -> usize {
        self.0.summary_bytes()
    }

    fn run(&self, python: Python<'_>, stream: usize, mask: u64, summary: u64) -> PyResult<()> {
        // SAFETY: as for `Plan::run`.
        python.detach(|| unsafe { self.0.run_raw(stream as *mut c_void, mask, summary) }).map_err(exception)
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
    python.detach(|| sdpa_tune::device_obstacle(ordinal))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(command_line, module)?)?;
    module.add_function(wrap_pyfunction!(device_obstacle, module)?)?;
    module.add_function(wrap_pyfunction!(tensors::first_match, module)?)?;
    module.add_class::<launcher::Launcher>()?;
    module.add_class::<Problem>()?;
    module.add_class::<Runtime>()?;
    module.add_class::<MaskScan>()?;
    module.add_class::<Plan>()
}
