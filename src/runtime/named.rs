//! All that a runtime plans, from text and on buffers that go by their names. The C library is built on it.
#![allow(missing_docs, reason = "only the hidden `bindings` export it")]

use std::{collections::BTreeMap, ffi::c_void};

use serde::Deserialize;

use super::{MaskScan, Merge, Plan, RawTensors, Runtime, Scheduler, raw::Needs};
use crate::{
    error::{Result, ensure, error},
    files::toml_complaint,
    plan::Binder,
    problem::{DType, MergeBuilder, MergeTensor, Operand},
};

#[derive(Debug)]
pub enum Planned {
    Call(Plan),
    Schedule(Scheduler),
    MaskScan(MaskScan),
    Merge(Merge),
}

/// One whose address is 0 is not given.
#[derive(Clone, Copy)]
pub struct Buffer<'a> {
    pub name: &'a str,
    pub address: u64,
    pub bytes: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SpelledMerge {
    dtype: DType,
    shape: [usize; 5],
    out_dtype: Option<DType>,
    #[serde(default)]
    strides: BTreeMap<String, [usize; 5]>,
    alignment: Option<usize>,
}

impl Planned {
    pub fn merge(runtime: &Runtime, text: &str) -> Result<Self> {
        let spelled = toml::de::ValueDeserializer::parse(text.trim()).and_then(SpelledMerge::deserialize);
        let SpelledMerge { dtype, shape, out_dtype, strides, alignment } = spelled
            .map_err(|cause| error!(Invalid, "cannot read the merge `{text}`: {}", toml_complaint(&cause)))?;
        let mut merge = MergeBuilder::new(dtype, shape)
            .out_dtype(out_dtype.unwrap_or(dtype))
            .alignment(alignment.unwrap_or(16));
        for (name, strides) in strides {
            merge = merge.strides(MergeTensor::named(&name)?, strides);
        }
        runtime.plan_merge(&merge).map(Self::Merge)
    }

    /// The least size of a buffer, which is 0 if a run has no use for it.
    pub fn bytes_of(&self, name: &str) -> Result<u64> {
        Ok(match self {
            Self::Call(plan) => plan.needs().bytes(Operand::named(name)?).unwrap_or(0),
            Self::Schedule(scheduler) => scheduler.needs().bytes(Operand::named(name)?).unwrap_or(0),
            Self::MaskScan(scan) => scan.needs().bytes(Operand::named(name)?).unwrap_or(0),
            Self::Merge(merge) => merge.merging.span_bytes(MergeTensor::named(name)?),
        })
    }

    /// Checks each buffer's size too. It allocates only for an error.
    ///
    /// # Safety
    /// As for [`Plan::run_raw`].
    pub unsafe fn run<'a>(
        &self,
        stream: *mut c_void,
        buffers: impl Iterator<Item = Result<Buffer<'a>>>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Call(plan) => plan.run_raw(stream, &tensors(&plan.needs(), buffers)?),
                Self::Schedule(scheduler) => {
                    let tensors = tensors(&scheduler.needs(), buffers)?;
                    scheduler.run_raw(stream, &tensors, tensors.addresses.address(Operand::Schedule))
                }
                Self::MaskScan(scan) => {
                    let addresses = tensors(&scan.needs(), buffers)?.addresses;
                    scan.run_raw(
                        stream,
                        addresses.address(Operand::Mask),
                        addresses.address(Operand::MaskSummary),
                    )
                }
                Self::Merge(merge) => merge.run_raw(stream, merged(merge, buffers)?),
            }
        }
    }
}

fn check_first(name: &str, earlier: u64) -> Result<()> {
    ensure!(earlier == 0, Invalid, "`{name}` is given twice; give each tensor once");
    Ok(())
}

fn tensors<'a>(needs: &Needs<'_>, buffers: impl Iterator<Item = Result<Buffer<'a>>>) -> Result<RawTensors> {
    let mut tensors = RawTensors::new(0, 0, 0, 0);
    for buffer in buffers {
        let Buffer { name, address, bytes } = buffer?;
        let operand = Operand::named(name)?;
        if address != 0 {
            check_first(name, tensors.addresses.address(operand))?;
            needs.check_size(operand, bytes)?;
            tensors = match operand {
                Operand::Workspace => tensors.workspace(address, bytes),
                Operand::MaskSummary => tensors.mask_summary(address, bytes),
                _ => tensors.with(operand, address),
            };
        }
    }
    Ok(tensors)
}

fn merged<'a>(merge: &Merge, buffers: impl Iterator<Item = Result<Buffer<'a>>>) -> Result<[u64; 4]> {
    let mut addresses = [0; 4];
    for buffer in buffers {
        let Buffer { name, address, bytes } = buffer?;
        let tensor = MergeTensor::named(name)?;
        if address != 0 {
            check_first(name, addresses[tensor as usize])?;
            merge.check_size(tensor, bytes)?;
            addresses[tensor as usize] = address;
        }
    }
    Ok(addresses)
}
