//! Calls as operations in candle's graph.

use std::sync::OnceLock;

use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Tensor, bail};

use crate::{
    FlashAttn,
    call::Call,
    launch::{self, Forward},
    memory::View,
};

type Gradients = (Option<Tensor>, Option<Tensor>, Option<Tensor>);

impl Call {
    pub fn apply(self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let keeps_stats = [q, k, v].iter().any(|it| it.track_op()) && self.page_table().is_none();
        q.apply_op3(k, v, Attention { call: self, keeps_stats, stats: OnceLock::new() })
    }
}

/// Each is applied once, and so can keep what its backward pass needs.
struct Attention {
    call: Call,
    keeps_stats: bool,
    stats: OnceLock<CudaStorage>,
}

impl Attention {
    fn forward(&self, inputs: [View; 3]) -> Result<(CudaStorage, Shape)> {
        let Forward { out, shape, stats } = launch::forward(&self.call, inputs, self.keeps_stats)?;
        if let Some(stats) = stats {
            self.stats.get_or_init(|| stats);
        }
        Ok((out, shape))
    }

    fn backward(&self, inputs: [&Tensor; 3], out: &Tensor, out_grad: &Tensor) -> Result<[Tensor; 3]> {
        launch::backward(&self.call, inputs, out, out_grad, self.stats.get())
    }
}

impl FlashAttn {
    fn forward(&self, inputs: [View; 3]) -> Result<(CudaStorage, Shape)> {
        launch::forward(&self.call(), inputs, false).map(|it| (it.out, it.shape))
    }

    fn backward(&self, inputs: [&Tensor; 3], out: &Tensor, out_grad: &Tensor) -> Result<[Tensor; 3]> {
        launch::backward(&self.call(), inputs, out, out_grad, None)
    }
}

/// Implements candle's trait by a type's `forward` and `backward`.
macro_rules! custom_op {
    ($type:ty) => {
        impl CustomOp3 for $type {
            fn name(&self) -> &'static str {
                "sdpa-tune"
            }

            fn cpu_fwd(
                &self,
                _: &CpuStorage,
                _: &Layout,
                _: &CpuStorage,
                _: &Layout,
                _: &CpuStorage,
                _: &Layout,
            ) -> Result<(CpuStorage, Shape)> {
                bail!("q, k and v are on the CPU; move them to a CUDA device")
            }

            fn cuda_fwd(
                &self,
                q: &CudaStorage,
                q_layout: &Layout,
                k: &CudaStorage,
                k_layout: &Layout,
                v: &CudaStorage,
                v_layout: &Layout,
            ) -> Result<(CudaStorage, Shape)> {
                let inputs = [("q", q, q_layout), ("k", k, k_layout), ("v", v, v_layout)];
                self.forward(inputs.map(|(name, storage, layout)| View { name, storage, layout }))
            }

            fn bwd(
                &self,
                q: &Tensor,
                k: &Tensor,
                v: &Tensor,
                out: &Tensor,
                grad: &Tensor,
            ) -> Result<Gradients> {
                let [q_grad, k_grad, v_grad] = self.backward([q, k, v], out, grad)?;
                Ok((Some(q_grad), Some(k_grad), Some(v_grad)))
            }
        }
    };
}

custom_op!(Attention);
custom_op!(FlashAttn);
