//! Inputs, and the comparison of results and gradients with the reference's.

use std::sync::LazyLock;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, Var,
    backend::BackendDevice,
};

pub const HEADS: usize = 4;
pub const HEADS_KV: usize = 2;
pub const DIM: usize = 64;
pub const SLOPES: [f32; HEADS] = [0.5, 0.25, 0.0625, 0.015625];

pub type Attend<'a> = &'a dyn Fn([&Tensor; 3]) -> Result<Tensor>;

pub fn gpu() -> &'static Device {
    static GPU: LazyLock<Device> =
        LazyLock::new(|| Device::new_cuda(0).expect("no GPU; run scripts/test-candle"));
    &GPU
}

/// On the CPU, with a variance of 1.
pub fn random(seed: u64, shape: &[usize], dtype: DType) -> Result<Tensor> {
    let mut numbers = fastrand::Rng::with_seed(seed);
    let values = (0..shape.iter().product()).map(|_| (numbers.f32() - 0.5) * 12f32.sqrt());
    Tensor::from_vec(values.collect(), shape, &Device::Cpu)?.to_dtype(dtype)
}

/// Q, K and V on the CPU, from their axes before the heads.
pub fn inputs(queries: &[usize], keys: &[usize], dtype: DType) -> Result<[Tensor; 3]> {
    let tensor = |seed, rows: &[usize], heads| random(seed, &[rows, &[heads, DIM]].concat(), dtype);
    Ok([tensor(1, queries, HEADS)?, tensor(2, keys, HEADS_KV)?, tensor(3, keys, HEADS_KV)?])
}

pub fn each<T, U>([q, k, v]: &[T; 3], change: impl Fn(&T) -> Result<U>) -> Result<[U; 3]> {
    Ok([change(q)?, change(k)?, change(v)?])
}

pub fn on_gpu(tensors: &[Tensor; 3]) -> Result<[Tensor; 3]> {
    each(tensors, |it| it.to_device(gpu()))
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}

/// Checks what `ours` gives on the GPU for these tensors of the CPU.
pub fn check_forward(inputs: &[Tensor; 3], reference: Attend, ours: Attend) -> Result<()> {
    check_output(inputs, reference, &ours(on_gpu(inputs)?.each_ref())?)
}

pub fn check_output(inputs: &[Tensor; 3], reference: Attend, out: &Tensor) -> Result<()> {
    let exact = reference(each(inputs, |it| it.to_dtype(DType::F64))?.each_ref())?;
    assert!(out.is_contiguous());
    assert_close("the output", out, &reference(inputs.each_ref())?, &exact, 2.0)
}

/// Like [`check_forward`], and also the gradients that candle's autograd gives.
pub fn check_training(inputs: &[Tensor; 3], reference: Attend, ours: Attend) -> Result<()> {
    let out_grad = random(4, reference(inputs.each_ref())?.dims(), inputs[0].dtype())?;
    let (out, grads) = differentiate(&on_gpu(inputs)?, ours, &out_grad)?;
    check_output(inputs, reference, &out)?;
    check_gradients(inputs, reference, &out_grad, &grads)
}

pub fn check_gradients(
    inputs: &[Tensor; 3],
    reference: Attend,
    out_grad: &Tensor,
    grads: &[Tensor; 3],
) -> Result<()> {
    let (_, exact) = differentiate(&each(inputs, |it| it.to_dtype(DType::F64))?, reference, out_grad)?;
    let (_, plain) = differentiate(inputs, reference, out_grad)?;
    let names = ["dQ", "dK", "dV"];
    (0..3).try_for_each(|index| assert_close(names[index], &grads[index], &plain[index], &exact[index], 3.0))
}

fn differentiate(inputs: &[Tensor; 3], attend: Attend, out_grad: &Tensor) -> Result<(Tensor, [Tensor; 3])> {
    let variables = each(inputs, Var::from_tensor)?;
    let out = attend(variables.each_ref().map(Var::as_tensor))?;
    let grads = loss(&out, out_grad)?.backward()?;
    Ok((out, variables.map(|it| grads.get(&it).expect("each input has a gradient").clone())))
}

/// The error may be `factor` times that of `plain` attention in the same dtype, plus a rounding.
fn assert_close(name: &str, ours: &Tensor, plain: &Tensor, exact: &Tensor, factor: f64) -> Result<()> {
    assert_eq!((ours.dims(), ours.dtype()), (plain.dims(), plain.dtype()), "{name}");
    let (factor, rounding) = match ours.dtype() {
        DType::BF16 => (factor, 1.0 / 256.0),
        DType::F16 => (factor, 1.0 / 2048.0),
        _ => (4.0, 2e-6),
    };
    let (ours, plain, exact) = (values(ours)?, values(plain)?, values(exact)?);
    assert!(ours.iter().chain(&plain).all(|it| it.is_finite()), "{name} is not finite");
    let error = |of: &[f64]| of.iter().zip(&exact).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    let largest = exact.iter().map(|it| it.abs()).fold(0.1, f64::max);
    let limit = factor * error(&plain) + rounding * largest;
    assert!(limit < 0.1 * largest, "a limit of {limit} beside {largest} says little of {name}");
    assert!(error(&ours) <= limit, "{name} is off by {}, and may be by {limit}", error(&ours));
    Ok(())
}

/// A scalar whose gradient by `out` is `out_grad`. It launches no kernel.
pub fn loss(out: &Tensor, out_grad: &Tensor) -> Result<Tensor> {
    out.apply_op1(Loss(out_grad.to_dtype(out.dtype())?.to_device(out.device())?))
}

struct Loss(Tensor);

impl CustomOp1 for Loss {
    fn name(&self) -> &'static str {
        "loss"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), ().into()))
    }

    fn cuda_fwd(&self, out: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((out.device.zeros_impl(&().into(), DType::F32)?, ().into()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let Err(error) = result else { panic!("accepted, and should say `{words}`") };
    assert!(error.to_string().contains(words), "should say `{words}`: {error}");
}
