//! `sdpa_tune._native`: the public Rust API, on addresses. `_native.pyi` has its types.

use pyo3::{import_exception, prelude::*};
use sdpa_tune::{Causal, DType, ErrorKind, Operand, RawTensors, cudarc::driver::sys::CUstream};
use tracing_subscriber::filter::LevelFilter;

import_exception!(sdpa_tune._errors, Error);
import_exception!(sdpa_tune._errors, InvalidInputError);
import_exception!(sdpa_tune._errors, OutOfMemoryError);
import_exception!(sdpa_tune._errors, UnsupportedError);

fn exception(error: sdpa_tune::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => InvalidInputError::new_err(message),
        ErrorKind::Unsupported => UnsupportedError::new_err(message),
        ErrorKind::OutOfMemory => OutOfMemoryError::new_err(message),
        _ => Error::new_err(message),
    }
}

fn parse_dtype(name: &str) -> PyResult<DType> {
    name.parse().map_err(exception)
}

#[pyclass(frozen, module = "sdpa_tune._native")]
struct Problem(sdpa_tune::Problem);

#[pymethods]
impl Problem {
    /// `layouts` has the strides and the alignment of Q, K, V, the output and the mask.
    #[new]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn new(
        dtype: &str,
        q_shape: [usize; 4],
        heads_kv: [usize; 2],
        len_k: usize,
        head_dim_v: usize,
        layouts: [([usize; 4], usize); 5],
        mask_dtype: Option<&str>,
        mask_prepared: bool,
        causal: bool,
        scale: Option<f32>,
        lowp_kv: Option<(String, f32, f32)>,
    ) -> PyResult<Self> {
        let mut builder = sdpa_tune::Problem::builder(parse_dtype(dtype)?, q_shape)
            .heads_k_and_v(heads_kv[0], heads_kv[1])
            .len_k(len_k)
            .head_dim_v(head_dim_v);
        let operands = [Operand::Q, Operand::K, Operand::V, Operand::Out, Operand::Mask];
        for (operand, (strides, alignment)) in operands.into_iter().zip(layouts) {
            builder = builder.strides(operand, strides).alignment(operand, alignment);
        }
        if let Some(dtype) = mask_dtype {
            let dtype = parse_dtype(dtype)?;
            builder = if mask_prepared { builder.prepared_mask(dtype) } else { builder.mask(dtype) };
        }
        if causal {
            builder = builder.causal(Causal::TopLeft);
        }
        if let Some(scale) = scale {
            builder = builder.scale(scale);
        }
        if let Some((dtype, k_scale, v_scale)) = lowp_kv {
            builder = builder.allow_lowp_kv(parse_dtype(&dtype)?, k_scale, v_scale);
        }
        builder.build().map(Self).map_err(exception)
    }
}

#[pyclass(frozen, module = "sdpa_tune._native")]
struct Runtime(sdpa_tune::Runtime);

#[pymethods]
impl Runtime {
    #[new]
    fn new(python: Python<'_>, device: usize) -> PyResult<Self> {
        log_to_stderr();
        python.detach(|| sdpa_tune::Runtime::new(device)).map(Self).map_err(exception)
    }

    fn plan(&self, python: Python<'_>, problem: &Problem) -> PyResult<Plan> {
        python.detach(|| self.0.plan(&problem.0)).map(Plan).map_err(exception)
    }

    fn plan_mask_scan(&self, python: Python<'_>, problem: &Problem) -> PyResult<MaskScan> {
        python.detach(|| self.0.plan_mask_scan(&problem.0)).map(MaskScan).map_err(exception)
    }
}

/// At the level that `SDPA_TUNE_LOG` names, or else warnings.
fn log_to_stderr() {
    let asked = std::env::var("SDPA_TUNE_LOG").ok().filter(|level| !level.is_empty());
    let level = asked.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::WARN);
    // This fails from the second GPU on, as the first one's subscriber is in place.
    let _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .without_time()
        .try_init();
}

#[pyclass(frozen, module = "sdpa_tune._native")]
struct Plan(sdpa_tune::Plan);

#[pymethods]
impl Plan {
    #[getter]
    fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes()
    }

    /// `addresses` are those of Q, K, V, the output and the mask, or 0 for none. `summary` is the
    /// address and the size of a prepared mask's.
    fn run(
        &self,
        python: Python<'_>,
        stream: usize,
        addresses: (u64, u64, u64, u64, u64),
        workspace: u64,
        summary: (u64, usize),
    ) -> PyResult<()> {
        let (q, k, v, out, mask) = addresses;
        let tensors = RawTensors::new(q, k, v, out)
            .mask(mask)
            .mask_summary(summary.0, summary.1)
            .workspace(workspace, self.0.workspace_bytes());
        // SAFETY: this module is private to the package, which takes the problem and the addresses
        // from the same live tensors. Detached, because a launch blocks while the queue is full.
        python.detach(|| unsafe { self.0.run_raw(stream as CUstream, &tensors) }).map_err(exception)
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
        python.detach(|| unsafe { self.0.run_raw(stream as CUstream, mask, summary) }).map_err(exception)
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Problem>()?;
    module.add_class::<Runtime>()?;
    module.add_class::<MaskScan>()?;
    module.add_class::<Plan>()
}
