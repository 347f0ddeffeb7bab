//! What the tuner and a worker say to each other, over a socket that is the worker's standard input.
//!
//! The worker opens with a [`Hello`]. Then it answers each [`Request`] with a `Result<_, Rejection>`.
//! A message is a count of parts, and each part after its length: JSON, then any attachments.

use std::{
    io::{self, Read, Write},
    os::unix::net::UnixStream,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    arch::{Arch, Target},
    kernels::Config,
    problem::DType,
    workload::Workload,
};

/// Makes a process a worker, and holds its GPU's ordinal.
pub const WORKER_VARIABLE: &str = "SDPA_TUNE_WORKER";
/// Both sides plan every call for themselves, so they must be of one release.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// The worker's [`RELEASE`].
    pub release: String,
    pub gpu_count: usize,
    /// Or why it cannot be used.
    pub gpu: Result<GpuFacts, String>,
    /// Whether a GPU that we may serve is there, and did not open.
    pub is_broken: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuFacts {
    pub name: String,
    pub arch: Arch,
    pub sm_count: u32,
    /// As `nvidia-smi` spells it.
    pub uuid: String,
    pub total_bytes: u64,
    /// Before the worker has allocated anything.
    pub free_bytes: u64,
}

impl GpuFacts {
    pub fn target(&self) -> Target {
        Target { arch: self.arch, sm_count: self.sm_count }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Start on a job's inputs and reference, in the background. Its own mask is attached.
    Prepare { workload: Workload, own_mask: Option<MaskLayout> },
    /// Wait for that job, and make it the present one.
    Take,
    /// Put the present job on the GPU afresh, with no entrants. The inspector's cubin is attached, and
    /// for a backward job those of the forward call's default config.
    Open,
    /// Check a candidate, whose cubins are attached. If it is right, it is the next entrant.
    Enter {
        config: Config,
        /// The hash of its kernels, in which two builds of one release may differ.
        kernels: String,
    },
    /// Time one round of each of these entrants.
    Lap(Vec<usize>),
}

#[derive(Serialize, Deserialize)]
pub struct MaskLayout {
    pub dtype: DType,
    pub strides: [u64; 4],
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize, attachments: &[&[u8]]) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    socket.write_all(&(1 + attachments.len() as u64).to_le_bytes())?;
    for part in [&json[..]].iter().chain(attachments) {
        socket.write_all(&(part.len() as u64).to_le_bytes())?;
        socket.write_all(part)?;
    }
    Ok(())
}

/// A message and its attachments.
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<(T, Vec<Vec<u8>>)> {
    let count = read_number(socket)?;
    let message = serde_json::from_slice(&read_part(socket)?)?;
    Ok((message, (1..count).map(|_| read_part(socket)).collect::<io::Result<_>>()?))
}

fn read_part(socket: &UnixStream) -> io::Result<Vec<u8>> {
    let (length, mut part) = (read_number(socket)?, Vec::new());
    if socket.take(length).read_to_end(&mut part)? as u64 != length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(part)
}

fn read_number(mut socket: &UnixStream) -> io::Result<u64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}
