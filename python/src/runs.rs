//! A call on PyTorch's tensors, and its plan.

use std::ffi::c_void;

use pyo3::{
    prelude::*,
    types::{PyBool, PyDict, PyFloat, PyInt, PyString},
};
use sdpa_tune::{
    Operand,
    bindings::{self, Table, Value, View},
};

use crate::{exception, table::operand};

/// Its name, shape, strides and address.
type Tensor<'py> = (Bound<'py, PyString>, Vec<usize>, Vec<usize>, usize);

#[pyclass(frozen, module = "sdpa_tune._native")]
pub struct Runs(pub bindings::Runs);

#[pymethods]
impl Runs {
    /// `settings` are keys of a call.
    #[new]
    fn new(settings: &Bound<'_, PyDict>, tensors: Vec<Tensor<'_>>) -> PyResult<Self> {
        bindings::Runs::new(table(settings)?, &views(tensors)?).map(Self).map_err(exception)
    }

    #[staticmethod]
    fn on_cache(settings: &Bound<'_, PyDict>, tensors: Vec<Tensor<'_>>) -> PyResult<Self> {
        bindings::Runs::on_cache(table(settings)?, &views(tensors)?).map(Self).map_err(exception)
    }

    #[staticmethod]
    fn with_functions(settings: &Bound<'_, PyDict>, tensors: Vec<Tensor<'_>>) -> PyResult<Self> {
        bindings::Runs::with_functions(table(settings)?, &views(tensors)?).map(Self).map_err(exception)
    }

    #[getter]
    fn operands(&self) -> Vec<&'static str> {
        self.0.operands().iter().map(|operand| operand.name()).collect()
    }

    #[getter]
    fn collide(&self) -> bool {
        self.0.collide()
    }

    fn layout(&self, name: &str) -> PyResult<Option<([u32; 4], [u64; 4])>> {
        Ok(self.0.layout(operand(name)?))
    }

    /// The call of each run, as `sdpa-tune bundle --call` takes it.
    fn __str__(&self) -> String {
        self.0.problem().to_string()
    }
}

fn views(tensors: Vec<Tensor<'_>>) -> PyResult<Vec<(Operand, View)>> {
    let view = |(name, shape, strides, address): Tensor<'_>| {
        Ok((operand(name.to_str()?)?, View { shape, strides, address }))
    };
    tensors.into_iter().map(view).collect()
}

pub fn table(settings: &Bound<'_, PyDict>) -> PyResult<Table> {
    settings.iter().map(|(key, value)| Ok((key.extract()?, setting(&value)?))).collect()
}

fn setting(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    Ok(if value.is_instance_of::<PyBool>() {
        Value::Boolean(value.extract()?)
    } else if value.is_instance_of::<PyInt>() {
        Value::Integer(value.extract()?)
    } else if value.is_instance_of::<PyFloat>() {
        Value::Float(value.extract()?)
    } else if value.is_instance_of::<PyString>() {
        Value::String(value.extract()?)
    } else {
        Value::Array(value.try_iter()?.map(|item| setting(&item?)).collect::<PyResult<_>>()?)
    })
}

#[pyclass(frozen, module = "sdpa_tune._native")]
pub struct Plan {
    pub plan: sdpa_tune::Plan,
    pub runs: Py<Runs>,
}

#[pymethods]
impl Plan {
    #[getter]
    fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    #[getter]
    fn schedule_bytes(&self) -> usize {
        self.plan.schedule_bytes()
    }

    #[getter]
    fn reads_mask(&self) -> bool {
        bindings::reads_mask(&self.plan)
    }

    /// `addresses` are those of `Runs.operands`.
    fn run(&self, python: Python<'_>, stream: usize, addresses: Vec<u64>, workspace: u64) -> PyResult<()> {
        let runs = &self.runs.get().0;
        // SAFETY: this module is private to the package, which takes the views and the addresses from the
        // same live tensors. Detached, because a launch blocks while the queue is full.
        let run = || unsafe { runs.run(&self.plan, stream as *mut c_void, &addresses, workspace) };
        python.detach(run).map_err(exception)
    }
}

#[pyclass(frozen, module = "sdpa_tune._native")]
pub struct Scans(pub bindings::Scans);

#[pymethods]
impl Scans {
    #[getter]
    fn matrix_bytes(&self) -> usize {
        self.0.matrix_bytes()
    }

    fn run(&self, python: Python<'_>, stream: usize, mask: u64, summary: u64) -> PyResult<()> {
        // SAFETY: as for `Plan::run`.
        python.detach(|| unsafe { self.0.run(stream as *mut c_void, mask, summary) }).map_err(exception)
    }
}
