//! The table of tensors, as `_operands.py` reads it.

use pyo3::prelude::*;
use sdpa_tune::Operand;

use crate::exception;

/// A tensor's `Spec`, with variants as their names.
#[derive(IntoPyObject)]
pub struct Row {
    name: &'static str,
    element: String,
    axes: [String; 4],
    is_strided: bool,
    needs_cache: bool,
    forward: String,
    gradient_of: Option<&'static str>,
}

/// Every tensor but the workspace, which the launcher allocates, and those of functions, which no operator takes.
#[pyfunction]
pub fn operands() -> Vec<Row> {
    let row = |operand: Operand| {
        let spec = operand.spec();
        Row {
            name: operand.name(),
            element: format!("{:?}", spec.element),
            axes: spec.axes.map(|axis| format!("{axis:?}")),
            is_strided: spec.is_strided,
            needs_cache: spec.needs_cache,
            forward: format!("{:?}", spec.forward),
            gradient_of: spec.gradient_of.map(Operand::name),
        }
    };
    Operand::ALL
        .into_iter()
        .filter(|&it| it != Operand::Workspace && !it.spec().is_of_functions)
        .map(row)
        .collect()
}

pub fn operand(name: &str) -> PyResult<Operand> {
    Operand::named(name).map_err(exception)
}
