//! `--model`: the flags that say how a model is run, and the report of what was understood.

use std::path::PathBuf;

use clap::Args;

use super::output;
use crate::{
    error::{Result, ensure},
    problem::DType,
    workload::{
        Grid, Workload,
        model::{Model, Usage},
        spelling::count,
    },
};

#[derive(Args, Debug, Default, PartialEq)]
#[command(next_help_heading = "Model")]
#[group(skip)]
pub struct Arguments {
    /// A model's config.json, or its folder. Of the problem's flags it takes --dtype, --kv-dtype, --page and --invariant
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,

    /// The GPUs that share its heads under tensor parallelism [default: 1]
    #[arg(long, value_name = "N", requires = "model", value_parser = size)]
    tp: Option<u32>,

    /// The longest sequence to tune for [default: the model's, up to 32k]
    #[arg(long, value_name = "N", requires = "model", value_parser = size)]
    max_len: Option<u32>,

    /// The largest batch to tune for [default: 256]
    #[arg(long, value_name = "N", requires = "model", value_parser = size)]
    max_batch: Option<u32>,

    /// Training too: forward and backward, padded and packed
    #[arg(long, requires = "model")]
    train: bool,
}

fn size(text: &str) -> Result<u32> {
    let size = count(text)?;
    ensure!((1..=1 << 24).contains(&size), Invalid, "give a number from 1 to 16M");
    Ok(size)
}

impl Arguments {
    /// Tells on standard error what it understood. `None` without `--model`.
    pub fn read(&self, grid: &Grid) -> Result<Option<(Model, Vec<Workload>)>> {
        let Some(path) = &self.model else { return Ok(None) };
        let (gpus, (dtype, kv_dtype, pages)) = (self.tp.unwrap_or(1), grid.for_model()?);
        let model = Model::read(path)?.sharded(gpus)?;
        let q_dtype = dtype.or(model.dtype).unwrap_or(DType::Bf16);
        if let Some(kv_dtype) = kv_dtype {
            ensure!(
                kv_dtype == q_dtype || kv_dtype.is_fp8() && q_dtype.is_half(),
                Invalid,
                "the cache is {kv_dtype} and the model {q_dtype}; give --kv-dtype fp8, under a --dtype of bf16 or fp16"
            );
        }
        let usage = Usage {
            dtype: q_dtype,
            kv_dtype: kv_dtype.filter(|it| it.is_fp8()),
            pages,
            max_len: self.max_len,
            max_batch: self.max_batch.unwrap_or(256),
            train: self.train,
        };
        let workloads = grid.with_invariance(model.workloads(&usage)?)?;

        let source = match (dtype, model.dtype) {
            (Some(_), _) => "",
            (None, Some(_)) => ", as the config says (--dtype changes that)",
            (None, None) => ", as the config names no dtype (--dtype changes that)",
        };
        let share = if gpus > 1 { format!("Each of {gpus} GPUs has") } else { "It has".to_owned() };
        output::note(format_args!("This is {}, in {}{source}. {share}:", model.name, usage.dtype));
        model.layers.iter().for_each(|layers| output::note(format_args!("  {layers}")));
        for part in &model.left_out {
            tracing::warn!(
                "leaving out its `{part}`, whose attention is not known; `sdpa-tune run --record` finds that"
            );
        }
        let longest = model.layers.iter().map(|it| usage.max_len_of(it)).max().unwrap_or(0);
        output::note(format_args!(
            "That makes {} for inference{}, with up to {longest} tokens and a batch of up to {}.",
            output::count(workloads.len(), "shape"),
            if usage.train { " and training" } else { "" },
            usage.max_batch
        ));
        Ok(Some((model, workloads)))
    }
}
