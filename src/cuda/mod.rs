//! NVRTC and the CUDA driver. Both are loaded on first use, and a missing one is an ordinary error.

mod compiler;
mod device;
mod discovery;
mod driver;
mod entry_points;
mod executable;
mod nvrtc;
mod stream;

pub use compiler::{COMMON_FLAGS, Compiler, Cubin};
pub use device::{Device, Function};
pub use discovery::{Demand, Fit, Places, Wheel};
pub use driver::{Version, check_driver, driver_version};
pub use executable::{Addresses, Executable, RawStream};
pub use stream::{Buffer, Event, Graph, Stream};
