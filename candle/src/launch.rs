//! Binds a call's tensors and enqueues it, forward or backward.

use candle_core::{
    CudaDevice, CudaStorage, DType, Layout, Result, Shape, Storage, Tensor,
    backend::{BackendDevice, BackendStorage},
    bail,
    op::BackpropOp,
};
use sdpa_tune::{Operand, ProblemBuilder, RawTensors, cudarc::driver::DevicePtrMut};

use crate::{
    call::{Call, Keys, heads_first},
    from_core,
    memory::{Binder, Locked, View},
    runtimes,
};

pub struct Forward {
    pub out: CudaStorage,
    pub shape: Shape,
    /// The row statistics, which backward needs.
    pub stats: Option<CudaStorage>,
}

pub fn forward(call: &Call, inputs @ [q, _, v]: [View; 3], keeps_stats: bool) -> Result<Forward> {
    let (problem, device) = (call.problem(inputs)?, &q.storage.device);
    // Before anything is allocated for sizes that are past the limits.
    problem.build().map_err(from_core)?;
    let shape = out_shape(q, v);
    let mut out = unwritten(device, &shape, q.storage.dtype())?;
    let mut stats = keeps_stats.then(|| unwritten(device, &stats_shape(q), DType::F32)).transpose()?;

    let stream = device.cuda_stream();
    let mut launch = Launch { problem, device, binder: Binder::new(device, &stream) };
    let [q, k, v] = launch.read_inputs(inputs)?;
    let mut tensors = RawTensors::new(q, k, v, launch.write(Operand::Out, &mut out, &shape)?);
    if let Some(stats) = &mut stats {
        tensors = tensors.stats(launch.binder.write(stats)?);
    }
    launch.run(call, tensors)?;
    Ok(Forward { out, shape, stats })
}

/// The gradients of Q, K and V. Without `stats`, it runs the forward call again for them.
pub fn backward(
    call: &Call,
    [q, k, v]: [&Tensor; 3],
    out: &Tensor,
    out_grad: &Tensor,
    stats: Option<&CudaStorage>,
) -> Result<[Tensor; 3]> {
    if call.page_table().is_some() {
        bail!("a paged call has no gradients; gather its keys and values, and call flash_attn_varlen");
    }
    if call.slopes.as_ref().is_some_and(|slopes| slopes.track_op()) {
        bail!("alibi_slopes get no gradient; detach them");
    }
    let named = [("q", q), ("k", k), ("v", v), ("the output", out), ("the output's gradient", out_grad)];
    let [q, k, v, out, out_grad] = named.map(|(name, tensor)| Locked::new(name, tensor));
    let (inputs @ [q, k, v], out, out_grad) =
        ([q.view()?, k.view()?, v.view()?], out.view()?, out_grad.view()?);
    let (problem, device, dtype) = (call.problem(inputs)?.backward(), &q.storage.device, q.storage.dtype());
    let shape = out_shape(q, v);
    for View { name, storage, layout } in [out, out_grad] {
        if storage.dtype() != dtype || *layout.shape() != shape {
            let given = storage.dtype();
            bail!("{name} is {given:?} of shape {:?}; give {dtype:?} of shape {shape:?}", layout.dims());
        }
    }
    let repeated = if stats.is_none() { forward(call, inputs, true)?.stats } else { None };
    let Some(stats) = stats.or(repeated.as_ref()) else { bail!("the forward call gave no row statistics") };
    let stats =
        View { name: "the row statistics", storage: stats, layout: &Layout::contiguous(stats_shape(q)) };
    let like = |input: View| unwritten(device, input.layout.shape(), dtype);
    let (mut q_grad, mut k_grad, mut v_grad) = (like(q)?, like(k)?, like(v)?);

    let stream = device.cuda_stream();
    let mut launch = Launch { problem, device, binder: Binder::new(device, &stream) };
    let tensors = RawTensors::backward(
        launch.read_inputs(inputs)?,
        launch.read(Operand::Out, out)?,
        launch.binder.read(stats)?,
        launch.read(Operand::OutGrad, out_grad)?,
    );
    let tensors = tensors.grads(
        launch.write(Operand::QGrad, &mut q_grad, q.layout.shape())?,
        launch.write(Operand::KGrad, &mut k_grad, k.layout.shape())?,
        launch.write(Operand::VGrad, &mut v_grad, v.layout.shape())?,
    );
    launch.run(call, tensors)?;
    Ok([(q_grad, q), (k_grad, k), (v_grad, v)].map(|(grad, input)| {
        Tensor::from_storage(Storage::Cuda(grad), input.layout.shape(), BackpropOp::none(), false)
    }))
}

fn out_shape(q: View, v: View) -> Shape {
    with_last(q, v.layout.dims().last().copied().unwrap_or(0))
}

/// Only its size counts: kernels have their own order.
fn stats_shape(q: View) -> Shape {
    with_last(q, 2)
}

fn with_last(view: View, size: usize) -> Shape {
    let mut dims = view.layout.dims().to_vec();
    dims.pop();
    dims.push(size);
    dims.into()
}

fn unwritten(device: &CudaDevice, shape: &Shape, dtype: DType) -> Result<CudaStorage> {
    // SAFETY: a call writes every element of its results, even in rows that no sequence has.
    unsafe { device.alloc_uninit(shape, dtype) }
}

/// A problem that learns each tensor's strides and alignment as that is bound.
struct Launch<'a> {
    problem: ProblemBuilder,
    device: &'a CudaDevice,
    binder: Binder<'a>,
}

impl<'a> Launch<'a> {
    fn read_inputs(&mut self, [q, k, v]: [View<'a>; 3]) -> Result<[u64; 3]> {
        Ok([self.read(Operand::Q, q)?, self.read(Operand::K, k)?, self.read(Operand::V, v)?])
    }

    fn read(&mut self, operand: Operand, view: View<'a>) -> Result<u64> {
        self.read_strided(operand, view, heads_first(view.layout.stride(), 0)?)
    }

    fn read_strided(&mut self, operand: Operand, view: View<'a>, strides: [usize; 4]) -> Result<u64> {
        let address = self.binder.read(view)?;
        Ok(self.place(operand, address, strides))
    }

    fn write(&mut self, operand: Operand, storage: &'a mut CudaStorage, shape: &Shape) -> Result<u64> {
        let address = self.binder.write(storage)?;
        Ok(self.place(operand, address, heads_first(Layout::contiguous(shape).stride(), 0)?))
    }

    fn place(&mut self, operand: Operand, address: u64, strides: [usize; 4]) -> u64 {
        self.problem = self.problem.clone().strides(operand, strides).alignment(operand, address as usize);
        address
    }

    /// Binds the call's own tensors and a workspace, and enqueues it.
    fn run(self, call: &Call, mut tensors: RawTensors) -> Result<()> {
        let (slopes, query_offsets, key_offsets, lengths, table);
        // After the locks, so that it is dropped before them.
        let mut launch = self;
        if let Some(tensor) = &call.slopes {
            slopes = Locked::new("alibi_slopes", tensor);
            let strides = [0, tensor.stride()[0], 0, 0];
            tensors =
                tensors.alibi_slopes(launch.read_strided(Operand::AlibiSlopes, slopes.view()?, strides)?);
        }
        if let Some(packing) = &call.packing {
            query_offsets = Locked::new("seqlens_q", &packing.query_offsets);
            tensors = tensors.query_offsets(launch.binder.read(query_offsets.view()?)?);
            match &packing.keys {
                Keys::Packed { offsets } => {
                    key_offsets = Locked::new("seqlens_k", offsets);
                    tensors = tensors.key_offsets(launch.binder.read(key_offsets.view()?)?);
                }
                Keys::Paged { lengths: counts, table: pages } => {
                    (lengths, table) = (Locked::new("seqlens_k", counts), Locked::new("block_table", pages));
                    let strides = [pages.stride()[0], 0, 0, pages.stride()[1]];
                    tensors = tensors
                        .key_lengths(launch.binder.read(lengths.view()?)?)
                        .page_table(launch.read_strided(Operand::PageTable, table.view()?, strides)?);
                }
            }
        }
        launch.enqueue(tensors)
    }

    fn enqueue(&self, mut tensors: RawTensors) -> Result<()> {
        let (problem, stream) = (self.problem.build().map_err(from_core)?, self.device.cuda_stream());
        let plan = runtimes::of_context(stream.context())?.plan(&problem).map_err(from_core)?;
        let bytes = plan.workspace_bytes();
        // SAFETY: a workspace may have any contents.
        let mut workspace = (bytes > 0).then(|| unsafe { self.device.alloc::<u8>(bytes) }).transpose()?;
        let bound = workspace.as_mut().map(|it| it.device_ptr_mut(&stream));
        if let Some((address, _)) = &bound {
            tensors = tensors.workspace(*address, bytes);
        }
        // SAFETY: the runtime is of the stream's context. Each input was checked against the problem, and
        // covers its layout. The results and the workspace are new. cudarc frees memory in the order of the
        // stream.
        unsafe { plan.run_raw(stream.cu_stream().cast(), &tensors) }.map_err(from_core)
    }
}
