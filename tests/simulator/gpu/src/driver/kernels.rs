//! Modules, tensor maps and launches.

use std::{
    ffi::{CStr, c_char, c_int},
    slice,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use cudarc::driver::sys::{
    CUfunction_attribute, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUresult::*,
    CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapSwizzle,
};

use super::{SHARED_BYTES, failure, give, memory, nvrtc::MAGIC, require, require_context, streams::enqueue};
use crate::{Grid, Kernel, TensorMap, seed, with_plain_instructions};

/// Neither is ever freed, as a graph may hold them.
struct Module(String);

struct Function {
    name: String,
    module: &'static Module,
    kernel: OnceLock<Result<Kernel, String>>,
    most_shared_bytes: AtomicU32,
}

impl Function {
    fn kernel(&self) -> Result<Kernel, String> {
        let compile = || Kernel::compile(&self.name, &with_plain_instructions(&self.module.0)?);
        self.kernel.get_or_init(compile).clone()
    }
}

entry_points! {
    fn cuModuleLoadData(module: *mut &Module, cubin: *const c_char) {
        require_context()?;
        let source = CStr::from_ptr(cubin).to_str().ok().and_then(|it| it.get(MAGIC.len()..));
        let source = source.filter(|it| it.contains("__global__")).ok_or_else(|| {
            failure(CUDA_ERROR_INVALID_IMAGE, "the simulator runs only what its own NVRTC made".to_owned())
        })?;
        give(module, Box::leak(Box::new(Module(source.to_owned()))))
    }

    fn cuModuleUnload(_: usize) { require_context() }

    fn cuModuleGetFunction(function: *mut &Function, module: &'static Module, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy().into_owned();
        require(module.0.contains(&format!("{name}(")), "the name of the module's kernel")?;
        let found = Function { name, module, kernel: OnceLock::new(), most_shared_bytes: (48 << 10).into() };
        give(function, Box::leak(Box::new(found)))
    }

    fn cuFuncSetAttribute(function: &Function, attribute: CUfunction_attribute, value: c_int) {
        if attribute != CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES {
            return require((-1..=100).contains(&value), "a carve-out in percent");
        }
        require((0..=SHARED_BYTES).contains(&value), "no more shared memory than it has")?;
        function.most_shared_bytes.store(value as u32, Relaxed);
        Ok(())
    }

    fn cuTensorMapEncodeTiled(
        encoded: *mut [u8; 128],
        element: CUtensorMapDataType,
        rank: u32,
        address: u64,
        sizes: &[u64; 5],
        strides: &[u64; 4],
        box_sizes: &[u32; 5],
        steps: &[u32; 5],
        interleave: CUtensorMapInterleave,
        swizzle: CUtensorMapSwizzle,
        _: c_int,
        fill: CUtensorMapFloatOOBfill,
    ) {
        use CUtensorMapDataType::*;
        require_context()?;
        let element_bytes: u32 = match element {
            CU_TENSOR_MAP_DATA_TYPE_UINT8 => 1,
            CU_TENSOR_MAP_DATA_TYPE_FLOAT16 | CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 => 2,
            CU_TENSOR_MAP_DATA_TYPE_FLOAT32 => 4,
            _ => return require(false, "bytes or floats"),
        };
        let is_modelled = (4..=5).contains(&rank)
            && *steps == [1; 5]
            && interleave == CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE
            && swizzle == CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B
            && fill == CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
        require(is_modelled, "four or five axes, and swizzled boxes that are filled with zeros")?;
        require(sizes.iter().all(|size| size >> 32 == 0), "sizes below 2^32")?;
        let byte_strides = [element_bytes.into(), strides[0], strides[1], strides[2], strides[3]];
        let map = TensorMap { address, rank, byte_strides, sizes: sizes.map(|it| it as u32), box_sizes: *box_sizes };
        give(encoded, map.encode().map_err(|reason| failure(CUDA_ERROR_INVALID_VALUE, reason))?)
    }

    fn cuLaunchKernelEx(config: &CUlaunchConfig, function: &Function, arguments: &*const u8, _: usize) {
        let CUlaunchConfig { gridDimX: blocks, blockDimX: threads, sharedMemBytes: shared_bytes, .. } = *config;
        let other_axes = [config.gridDimY, config.gridDimZ, config.blockDimY, config.blockDimZ];
        require((1..1 << 31).contains(&blocks) && other_axes == [1; 4], "a grid and blocks of one axis")?;
        require(shared_bytes <= function.most_shared_bytes.load(Relaxed), "that shared memory asked for first")?;
        let overlaps = |it: &CUlaunchAttribute| {
            it.id == CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
                && it.value.programmaticStreamSerializationAllowed != 0
        };
        let starts_early = (0..config.numAttrs as usize).any(|index| overlaps(&*config.attrs.add(index)));
        let grid = Grid { blocks, threads, shared_bytes, starts_early, reaches_host: true };
        let failed = |reason| failure(CUDA_ERROR_LAUNCH_FAILED, reason);
        let (kernel, seed) = (function.kernel().map_err(failed)?, seed().map_err(failed)?);
        let params = slice::from_raw_parts(*arguments, kernel.params_bytes).to_vec();
        enqueue(config.hStream.addr(), move || {
            memory::with_buffers(|buffers| kernel.launch(grid, &params, buffers, seed)).map_err(failed)
        })
    }
}
