//! `sdpa-tune bundle`: records and cubins in one file.

use std::path::PathBuf;

use clap::Args;

use super::{
    artifacts::{Artifacts, Pick},
    nvrtc,
    options::Options,
    output,
    suite::Selection,
};
use crate::{
    bundle::Bundle,
    cuda::Compiler,
    db::{Database, Record},
    error::{Result, ensure},
};

/// With a suite or a problem it packs what dispatch picks for those. Otherwise it packs every record
/// of the database and every shipped one, of the architecture that --gpu names or of all.
#[derive(Args, Debug)]
#[group(skip)]
pub struct Arguments {
    /// The file to write [default: out/kernels.bundle, or the one to upgrade]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// Start from this bundle, and add the kernels that its records need under this release
    #[arg(long, value_name = "FILE")]
    upgrade: Option<PathBuf>,

    #[command(flatten)]
    selection: Selection,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let mut bundle = arguments.upgrade.as_deref().map(Bundle::read).transpose()?.unwrap_or_default();
    let mut picks = Pick::of_records(bundle.database().records());
    picks.retain(|pick| pick.program.launches().any(|launch| bundle.cubin(launch).is_none()));

    if let Some(workloads) = arguments.selection.workloads()? {
        let dispatcher = options.dispatcher(&options.find_gpu()?)?;
        for workload in workloads {
            picks.push(Pick::of_dispatch(workload, &dispatcher)?);
        }
    } else if arguments.upgrade.is_none() {
        let mut all = Database::shipped()?.clone();
        options.database()?.records().for_each(|record| all.insert(record.clone()));
        let is_wanted =
            |record: &&Record| options.gpu.as_ref().is_none_or(|gpu| gpu.arch == record.measured_on.arch);
        picks = Pick::of_records(all.records().filter(is_wanted));
        ensure!(
            !picks.is_empty(),
            Invalid,
            "there are no records to pack; tune first, or give --suite or a problem"
        );
    }
    Artifacts::compile(nvrtc::toolchain(Compiler::load())?, &picks)?.add_to(&mut bundle);

    let path =
        arguments.out.as_deref().or(arguments.upgrade.as_deref()).unwrap_or("out/kernels.bundle".as_ref());
    bundle.write(path)?;
    let (records, kernels) = (bundle.database().records().len(), bundle.listings().count());
    if options.json {
        let file = path.display().to_string();
        return output::print_json(
            &serde_json::json!({ "file": file, "records": records, "kernels": kernels }),
        );
    }
    let (records, kernels) = (output::count(records, "record"), output::count(kernels, "kernel"));
    output::print(format_args!("{} holds {records} and {kernels}.", path.display()))
}
