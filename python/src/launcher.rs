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
    results: [Option<Allocation>; 4],
    /// Takes what `Plan::run` does. Without it the results are only allocated.
    run: Option<Py<PyAny>>,
    /// Where each operand is among the results and the inputs that follow them.
    places: [Option<usize>; 15],
    workspace: Option<Allocation>,
    /// The place and size of a prepared mask's summary, if the plan reads it.
    summary: Option<(usize, usize)>,
}

#[pymethods]
impl Launcher {
    #[new]
    #[pyo3(signature = (access, results, *, run = None, places = [None; 15], workspace = None, summary = None))]
    fn new(
        access: Access,
        results: [Option<Allocation>; 4],
        run: Option<Py<PyAny>>,
        places: [Option<usize>; 15],
        workspace: Option<Allocation>,
        summary: Option<(usize, usize)>,
    ) -> Self {
        Self { access, results, run, places, workspace, summary }
    }

    fn __call__<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let (python, access) = (inputs.py(), &self.access);
        let is_current = access.current_device.bind(python).call0()?.extract::<i64>()? == access.device;
        let empty = if is_current { &access.empty_if_current } else { &access.empty }.bind(python);
        let allocate =
            |it: &Option<Allocation>| it.as_ref().map(|it| empty.call1(it.bind(python))).transpose();
        let [first, second, third, fourth] = &self.results;
        let results = [allocate(first)?, allocate(second)?, allocate(third)?, allocate(fourth)?];
        let Some(run) = &self.run else { return PyTuple::new(python, results) };

        let start = |tensor: Option<&Bound<'py, PyAny>>| tensor.map_or(Ok(0), data_ptr);
        let start_at = |place: usize| match results.get(place) {
            Some(result) => start(result.as_ref()),
            None => start(Some(&inputs.get_item(place - results.len())?).filter(|it| !it.is_none())),
        };
        let mut addresses = [0; 15];
        for (address, place) in addresses.iter_mut().zip(self.places) {
            *address = place.map_or(Ok(0), start_at)?;
        }
        let summary =
            self.summary.map_or(Ok((0, 0)), |(place, bytes)| start_at(place).map(|at| (at, bytes)))?;
        // PyTorch's allocator hands this out again only to later work on the same stream.
        let workspace = allocate(&self.workspace)?;
        let stream = access.current_stream.call1(python, (access.device,))?;
        run.call1(python, (stream, PyTuple::new(python, addresses)?, start(workspace.as_ref())?, summary))?;
        PyTuple::new(python, results)
    }
}
