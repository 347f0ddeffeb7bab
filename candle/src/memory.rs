//! candle's memory as device addresses.

use candle_core::{
    CudaDevice, CudaStorage, Layout, Result, Storage, StorageRef, Tensor,
    backend::{BackendDevice, BackendStorage},
    bail,
    cuda_backend::CudaStorageSlice as Slice,
};
use sdpa_tune::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

/// A tensor that a call reads.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub name: &'static str,
    pub storage: &'a CudaStorage,
    pub layout: &'a Layout,
}

/// A tensor whose storage nothing can change meanwhile.
pub struct Locked<'a> {
    name: &'static str,
    storage: StorageRef<'a>,
    layout: &'a Layout,
}

impl<'a> Locked<'a> {
    pub fn new(name: &'static str, tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self { name, storage, layout }
    }

    pub fn view(&self) -> Result<View<'_>> {
        match &*self.storage {
            Storage::Cuda(storage) => Ok(View { name: self.name, storage, layout: self.layout }),
            _ => bail!("{} is not on a CUDA device; move it to one", self.name),
        }
    }
}

/// Gives out the addresses of one launch, and must outlive it: dropping this records the events by which
/// cudarc orders other streams' uses of that memory.
pub struct Binder<'a> {
    device: &'a CudaDevice,
    stream: &'a CudaStream,
    uses: Vec<SyncOnDrop<'a>>,
}

impl<'a> Binder<'a> {
    pub fn new(device: &'a CudaDevice, stream: &'a CudaStream) -> Self {
        Self { device, stream, uses: Vec::new() }
    }

    /// The address of the view's first element.
    pub fn read(&mut self, View { name, storage, layout }: View<'a>) -> Result<u64> {
        if !storage.device.same_device(self.device) {
            bail!("{name} is on {:?} and q on {:?}; move it there", storage.device, self.device);
        }
        let (elements, (address, usage)) = match &storage.slice {
            Slice::F16(slice) => (slice.len(), slice.device_ptr(self.stream)),
            Slice::BF16(slice) => (slice.len(), slice.device_ptr(self.stream)),
            Slice::F32(slice) => (slice.len(), slice.device_ptr(self.stream)),
            Slice::U32(slice) => (slice.len(), slice.device_ptr(self.stream)),
            Slice::I32(slice) => (slice.len(), slice.device_ptr(self.stream)),
            _ => bail!("{name} is {:?}, which no kernel reads", storage.dtype()),
        };
        self.uses.push(usage);
        // `Tensor::from_storage` believes any shape.
        if last_index(layout).is_some_and(|last| last >= elements) {
            bail!("{name} has {layout:?}, which leaves its storage of {elements} elements");
        }
        Ok(address + (layout.start_offset() * storage.dtype().size_in_bytes()) as u64)
    }

    pub fn write(&mut self, storage: &'a mut CudaStorage) -> Result<u64> {
        let dtype = storage.dtype();
        let (address, usage) = match &mut storage.slice {
            Slice::F16(slice) => slice.device_ptr_mut(self.stream),
            Slice::BF16(slice) => slice.device_ptr_mut(self.stream),
            Slice::F32(slice) => slice.device_ptr_mut(self.stream),
            _ => bail!("no kernel writes {dtype:?}"),
        };
        self.uses.push(usage);
        Ok(address)
    }
}

/// `None` if it has no elements.
fn last_index(layout: &Layout) -> Option<usize> {
    layout.dims().iter().zip(layout.stride()).try_fold(layout.start_offset(), |index, (size, stride)| {
        Some(index.saturating_add(size.checked_sub(1)?.saturating_mul(*stride)))
    })
}
