//! The loop over tensors that recognises an eager call. It costs several times as much in Python.

use pyo3::{intern, prelude::*, types::PyTuple};

pub fn data_ptr(tensor: &Bound<'_, PyAny>) -> PyResult<u64> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

/// The value of the first candidate that accepts `tensors`, unless an address has one of `low_bits` set.
///
/// A candidate has a bit for each place that must not be `None`, a predicate on the tensors in those
/// places, and its value. Until a predicate has accepted them, they need not be tensors.
#[pyfunction]
pub fn first_match<'py>(
    candidates: &Bound<'py, PyTuple>,
    tensors: &Bound<'py, PyTuple>,
    low_bits: u64,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (mut places, mut given) = (0_u64, Vec::with_capacity(tensors.len()));
    for (place, tensor) in tensors.iter().enumerate().filter(|(_, tensor)| !tensor.is_none()) {
        // PyTorch's guard asks for its sizes, and lets the C++ exception end the process.
        let is_nested = tensor.getattr(intern!(tensors.py(), "is_nested"));
        if is_nested.and_then(|it| it.is_truthy()).unwrap_or(true) {
            return Ok(None);
        }
        places |= 1 << place;
        given.push(tensor);
    }
    let given = PyTuple::new(tensors.py(), given)?;
    for candidate in candidates {
        let (wanted, accepts, value): (u64, Bound<'py, PyAny>, Bound<'py, PyAny>) = candidate.extract()?;
        if wanted == places && accepts.call1(&given)?.is_truthy()? {
            let mut bits = 0;
            for tensor in &given {
                bits |= data_ptr(&tensor)?;
            }
            return Ok((bits & low_bits == 0).then_some(value));
        }
    }
    Ok(None)
}
