//! Allocates a planned call's results and starts its kernels.

use pyo3::{prelude::*, types::PyTuple};

use crate::tensors::data_ptr;

/// The arguments of an allocator.
type Allocation = Py<PyTuple>;

/// `_devices.Access`.
#[derive(FromPyObject)]
struct Access {
    device: i64,
    current_device: Py<PyAny>,
    current_stream: Py<PyAny>,
    empty_if_current: Py<PyAny>,
    empty: Py<PyAny>,
}

/// Called with a tuple of inputs, it returns one of results.
#[pyclass(frozen, module = "sdpa_tune._native")]
pub struct Launcher {
    access: Access,
    results: Vec<Allocation>,
    /// Takes what `Plan::run` does.
    run: Py<PyAny>,
    /// Where each of the plan's operands is, among the results and the inputs that follow them.
    places: Vec<usize>,
    workspace: Option<Allocation>,
}

#[pymethods]
impl Launcher {
    #[new]
    fn new(
        access: Access,
        results: Vec<Allocation>,
        run: Py<PyAny>,
        places: Vec<usize>,
        workspace: Option<Allocation>,
    ) -> Self {
        Self { access, results, run, places, workspace }
    }

    fn __call__<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let (python, access) = (inputs.py(), &self.access);
        let is_current = access.current_device.bind(python).call0()?.extract::<i64>()? == access.device;
        let empty = if is_current { &access.empty_if_current } else { &access.empty }.bind(python);
        let allocate = |it: &Allocation| empty.call1(it.bind(python));
        let results = self.results.iter().map(allocate).collect::<PyResult<Vec<_>>>()?;
        let mut addresses = Vec::with_capacity(self.places.len());
        for &place in &self.places {
            addresses.push(match results.get(place) {
                Some(result) => data_ptr(result)?,
                None => data_ptr(&inputs.get_item(place - results.len())?)?,
            });
        }
        // PyTorch's allocator hands this out again only to later work on the same stream.
        let workspace = self.workspace.as_ref().map(allocate).transpose()?;
        let stream = access.current_stream.call1(python, (access.device,))?;
        let scratch = workspace.as_ref().map_or(Ok(0), data_ptr)?;
        self.run.call1(python, (stream, PyTuple::new(python, addresses)?, scratch))?;
        PyTuple::new(python, results)
    }
}
