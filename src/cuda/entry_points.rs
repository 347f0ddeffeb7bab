//! The driver's calls that cudarc has only under some of its CUDA versions, which a program chooses. We find them
//! in the driver itself, so that any choice builds, links and runs on any driver that we support.
//!
//! So we do with the others that only a run makes, as cudarc allocates when it first looks for one.

use std::ffi::{c_int, c_uint, c_void};

use cudarc::driver::sys::{CUevent, CUfunction, CUresult, CUstream};
use libloading::Library;

/// `CUtensorMap`
#[repr(C, align(128))]
pub struct TensorMapBytes(pub [u8; 128]);

/// `CUtensorMapDataType`
#[repr(C)]
pub enum MapElement {
    U8 = 0,
    I32 = 3,
    U64 = 4,
    F16 = 6,
    F32 = 7,
    Bf16 = 9,
}

/// Of `CUtensorMapInterleave`, `CUtensorMapSwizzle`, `CUtensorMapL2promotion` and `CUtensorMapFloatOOBfill`.
pub const NO_INTERLEAVE: c_uint = 0;
pub const SWIZZLE_128_BYTES: c_uint = 3;
pub const PROMOTE_128_BYTES: c_uint = 2;
pub const FILL_WITH_ZEROS: c_uint = 0;

/// `CUlaunchAttribute`
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: c_uint,
    padding: c_uint,
    value: [c_int; 16],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, turned on.
    pub const DEPENDENT: Self = {
        let mut value = [0; 16];
        value[0] = 1;
        Self { id: 6, padding: 0, value }
    };
}

/// `CUlaunchConfig`
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

type EncodeTiled = unsafe extern "C" fn(
    map: *mut TensorMapBytes,
    element: MapElement,
    rank: c_uint,
    address: *mut c_void,
    sizes: *const u64,
    byte_strides: *const u64,
    box_sizes: *const c_uint,
    steps: *const c_uint,
    interleave: c_uint,
    swizzle: c_uint,
    promotion: c_uint,
    fill: c_uint,
) -> CUresult;
type Launch =
    unsafe extern "C" fn(*const LaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void) -> CUresult;

/// Each is `None` if the driver is older than it.
#[derive(Clone, Copy, Default)]
pub struct EntryPoints {
    pub encode_tiled: Option<EncodeTiled>,
    pub launch: Option<Launch>,
    pub fill_words: Option<unsafe extern "C" fn(u64, c_uint, usize, CUstream) -> CUresult>,
    pub current_device: Option<unsafe extern "C" fn(*mut c_int) -> CUresult>,
    pub green_context_of: Option<unsafe extern "C" fn(CUstream, *mut *mut c_void) -> CUresult>,
    pub elapsed_milliseconds: Option<unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult>,
}

impl EntryPoints {
    /// They are valid while the driver stays loaded.
    pub fn of(driver: &Library) -> Self {
        fn find<T: Copy>(driver: &Library, name: &str) -> Option<T> {
            // SAFETY: each field has the type that cuda.h gives its function.
            unsafe { driver.get(name) }.ok().map(|symbol| *symbol)
        }
        Self {
            encode_tiled: find(driver, "cuTensorMapEncodeTiled"),
            launch: find(driver, "cuLaunchKernelEx"),
            fill_words: find(driver, "cuMemsetD32Async"),
            current_device: find(driver, "cuCtxGetDevice"),
            green_context_of: find(driver, "cuStreamGetGreenCtx"),
            elapsed_milliseconds: find(driver, "cuEventElapsedTime_v2")
                .or_else(|| find(driver, "cuEventElapsedTime")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys::{self, CUtensorMapDataType::*};

    use super::*;

    #[test]
    fn the_types_are_those_of_the_drivers_header() {
        use MapElement::*;
        assert_eq!(
            [U8, I32, U64, F16, F32, Bf16].map(|it| it as u32),
            [
                CU_TENSOR_MAP_DATA_TYPE_UINT8,
                CU_TENSOR_MAP_DATA_TYPE_INT32,
                CU_TENSOR_MAP_DATA_TYPE_UINT64,
                CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
            ]
            .map(|it| it as u32)
        );
        assert_eq!(
            [
                NO_INTERLEAVE,
                SWIZZLE_128_BYTES,
                PROMOTE_128_BYTES,
                FILL_WITH_ZEROS,
                LaunchAttribute::DEPENDENT.id
            ],
            [
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE as u32,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B as u32,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B as u32,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE as u32,
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION as u32,
            ]
        );
        assert_eq!(
            [
                size_of::<TensorMapBytes>(),
                size_of::<LaunchAttribute>(),
                offset_of!(LaunchAttribute, value),
                size_of::<LaunchConfig>(),
                offset_of!(LaunchConfig, stream)
            ],
            [
                size_of::<sys::CUtensorMap>(),
                size_of::<sys::CUlaunchAttribute>(),
                offset_of!(sys::CUlaunchAttribute, value),
                size_of::<sys::CUlaunchConfig>(),
                offset_of!(sys::CUlaunchConfig, hStream)
            ]
        );
    }
}
