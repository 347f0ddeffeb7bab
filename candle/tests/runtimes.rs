//! Which runtime serves a call. That is state of the process, so this is a program of its own.

use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor};
use sdpa_tune_candle::{
    flash_attn, runtime,
    sdpa_tune::{self, ErrorKind, OnMiss, Runtime},
    set_runtime,
};

#[test]
fn a_gpu_has_one_runtime_which_a_program_may_replace() -> Result<()> {
    let (first, second) = (Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?);
    let usual = runtime(&first)?;
    assert!(Arc::ptr_eq(&usual, &runtime(&second)?) && runtime(&Device::Cpu).is_err());

    let x = Tensor::zeros((2, 37, 4, 64), DType::F16, &second)?;
    let attend = || flash_attn(&x, &x, &x, 0.2, false);
    let with_no_kernels = Runtime::builder().device(0).ignore_environment().on_miss(OnMiss::Fail);
    set_runtime(with_no_kernels.build().map_err(Error::wrap)?);
    let Err(Error::Cuda(cause)) = attend() else { panic!("another runtime served the call") };
    assert_eq!(cause.downcast_ref::<sdpa_tune::Error>().map(|it| it.kind()), Some(ErrorKind::Unavailable));

    set_runtime(usual);
    assert_eq!(attend()?.dims(), x.dims());
    Ok(())
}
