//! How format 1 lists a cubin. Nothing there tells a kernel from its mended successor, so it gets no id.

use serde::Deserialize;

use crate::arch::Arch;

#[derive(Deserialize)]
pub struct Listing {
    checksum: String,
    nvrtc: String,
    identity: Named,
    interface: Launched,
}

#[derive(Deserialize)]
struct Named {
    arch: Arch,
    name: String,
    constants: String,
}

#[derive(Deserialize)]
struct Launched {
    threads: u32,
    shared_bytes: u32,
}

impl From<Listing> for super::Listing {
    fn from(Listing { checksum, nvrtc, identity, interface }: Listing) -> Self {
        let (Named { arch, name, constants }, Launched { threads, shared_bytes }) = (identity, interface);
        Self { arch, name, constants, threads, shared_bytes, id: None, nvrtc, checksum }
    }
}
