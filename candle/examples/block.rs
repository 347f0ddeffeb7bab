//! A small transformer block, forward and backward, with sdpa-tune's attention and with candle's unfused one.
//! It fails if they differ.
//!
//!     cargo run --release --example block

use candle_core::{D, DType, Device, Result, Tensor, Var, bail};

const BATCH: usize = 2;
const LENGTH: usize = 200;
const HEADS: usize = 8;
const HEADS_KV: usize = 2;
const HEAD_DIM: usize = 64;
const WIDTH: usize = HEADS * HEAD_DIM;
const SCALE: f32 = 0.125;

/// The block's input and weights, with their shapes.
const VARIABLES: [(&str, [usize; 2]); 5] = [
    ("input", [BATCH * LENGTH, WIDTH]),
    ("qkv", [WIDTH, (HEADS + 2 * HEADS_KV) * HEAD_DIM]),
    ("projection", [WIDTH, WIDTH]),
    ("up", [WIDTH, 2 * WIDTH]),
    ("down", [2 * WIDTH, WIDTH]),
];

/// Causal attention on tensors of (batch, length, heads, dim).
type Attention = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

fn fused(q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    sdpa_tune_candle::flash_attn(q, k, v, SCALE, true)
}

fn unfused(q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    let by_head = |it: &Tensor| {
        let heads = it.dim(2)?;
        let shared = it.transpose(1, 2)?.unsqueeze(2)?;
        let repeated = shared.broadcast_as((BATCH, heads, HEADS / heads, LENGTH, HEAD_DIM))?;
        repeated.contiguous()?.reshape((BATCH, HEADS, LENGTH, HEAD_DIM))
    };
    let scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? * f64::from(SCALE))?;
    let mask = Tensor::tril2(LENGTH, DType::F32, q.device())?.log()?;
    let scores = scores.to_dtype(DType::F32)?.broadcast_add(&mask)?;
    let powers = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?.detach())?.exp()?;
    let weights = powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?;
    weights.to_dtype(q.dtype())?.matmul(&by_head(v)?)?.transpose(1, 2)
}

fn normalised(x: &Tensor) -> Result<Tensor> {
    let wide = x.to_dtype(DType::F32)?;
    wide.broadcast_div(&(wide.sqr()?.mean_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)?.to_dtype(x.dtype())
}

fn block(variables: &[Var], attention: Attention) -> Result<Tensor> {
    let [input, qkv, projection, up, down] = variables else { bail!("a block has five variables") };
    let heads = normalised(input)?.matmul(qkv)?.reshape((BATCH, LENGTH, (), HEAD_DIM))?;
    // These are views, and `flash_attn` copies none of them.
    let q = heads.narrow(2, 0, HEADS)?;
    let k = heads.narrow(2, HEADS, HEADS_KV)?;
    let v = heads.narrow(2, HEADS + HEADS_KV, HEADS_KV)?;
    let attended = attention(&q, &k, &v)?.reshape((BATCH * LENGTH, WIDTH))?;
    let x = input.add(&attended.matmul(projection)?)?;
    &x + normalised(&x)?.matmul(up)?.silu()?.matmul(down)?
}

/// The output, and then the gradient of each variable.
fn step(values: &[Tensor], dtype: DType, attention: Attention) -> Result<Vec<Tensor>> {
    let variables =
        values.iter().map(|it| Var::from_tensor(&it.to_dtype(dtype)?)).collect::<Result<Vec<_>>>()?;
    let out = block(&variables, attention)?.to_dtype(DType::F32)?;
    let grads = out.sqr()?.sum_all()?.backward()?;
    let mut results = vec![out];
    for variable in &variables {
        let Some(grad) = grads.get(variable) else { bail!("a variable has no gradient") };
        results.push(grad.to_dtype(DType::F32)?);
    }
    Ok(results)
}

fn relative_error(result: &Tensor, exact: &Tensor) -> Result<f32> {
    ((result - exact)?.sqr()?.sum_all()? / exact.sqr()?.sum_all()?)?.sqrt()?.to_scalar()
}

fn main() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let random = |&(name, shape): &(&str, [usize; 2])| {
        let deviation = if name == "input" { 1.0 } else { (shape[0] as f32).sqrt().recip() };
        Tensor::randn(0.0, deviation, &shape, &device)
    };
    let values = VARIABLES.iter().map(random).collect::<Result<Vec<_>>>()?;
    let exact = step(&values, DType::F32, unfused)?;

    let mut differences = 0;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let (ours, theirs) = (step(&values, dtype, fused)?, step(&values, dtype, unfused)?);
        let names = ["output".to_owned()].into_iter().chain(VARIABLES.map(|(name, _)| format!("d {name}")));
        for (index, name) in names.enumerate() {
            let error = relative_error(&ours[index], &exact[index])?;
            // Rounding alone takes unfused attention some way from f32's results.
            let limit = 2.0 * relative_error(&theirs[index], &exact[index])? + 2e-5;
            let verdict = if error <= limit { "ok" } else { "DIFFERS" };
            println!("{:<5} {name:<13} error {error:.1e}, limit {limit:.1e}  {verdict}", dtype.as_str());
            differences += usize::from(verdict != "ok");
        }
    }
    if differences > 0 {
        bail!("{differences} results differ from those of unfused attention");
    }
    Ok(())
}
