//! Compiling ahead with the real NVRTC: a process may fork or exit meanwhile, and ranks share the work.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Child, Command},
    sync::Arc,
    thread,
    time::Duration,
};

use libtest_mimic::{Arguments, Failed, Trial};
use sdpa_tune::{
    DType, Problem,
    internals::{
        arch::{Arch, Target},
        cache::{Cache, background},
        cuda::Compiler,
        kernels,
        plan::Launch,
    },
};

/// Makes this executable a program that ends in the named way.
const ENDING: &str = "BACKGROUND_TEST_ENDING";

fn launch(head_dim: usize) -> Launch {
    let (problem, target) =
        (Problem::builder(DType::Bf16, [1, 1, 16, head_dim]).build().unwrap(), Target::typical(Arch::SM_90));
    let program = kernels::program(&problem, &"portable".parse().unwrap(), &target).unwrap();
    program.launches().next().unwrap().clone()
}

fn program(ending: &str, folder: PathBuf) {
    let (cache, compiler) = (Arc::new(Cache::new(Some(folder.clone()))), Compiler::load().unwrap());
    if ending == "rank" {
        // Each compile replaces the entry's file.
        cache.cubin(compiler, &launch(32)).unwrap();
        let entry =
            fs::read_dir(folder.join("kernels")).unwrap().flatten().find(|it| it.file_name().len() == 64);
        return println!("{}", std::os::unix::fs::DirEntryExt::ino(&entry.unwrap()));
    }
    if ending == "thread" {
        cache.cubin(compiler, &launch(16)).unwrap();
    }
    let launches = (2..40).map(|eights| launch(8 * eights)).collect();
    // As from a server's worker, so that the main thread has never come here.
    thread::spawn(move || background::start(&cache, compiler, vec![launches], 2)).join().unwrap();
    thread::sleep(Duration::from_millis(400));
    match ending {
        "thread" => thread::spawn(|| process::exit(0)).join().unwrap(),
        // SAFETY: the child only exits, and the pointer is to a local.
        "fork" => unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(20);
                process::exit(0);
            }
            libc::waitpid(child, &mut status, 0);
            assert_eq!(status, 0);
        },
        _ => {}
    }
}

fn start(ending: &str, folder: &Path) -> Result<Child, Failed> {
    Ok(Command::new(env::current_exe()?)
        .env(ENDING, ending)
        .arg(folder)
        .stdout(process::Stdio::piped())
        .spawn()?)
}

fn ends_cleanly_and_leaves_the_rest(ending: &str) -> Result<(), Failed> {
    let folder = tempfile::tempdir()?;
    let status = start(ending, folder.path())?.wait()?;
    let names: Vec<_> =
        fs::read_dir(folder.path().join("kernels"))?.flatten().map(|it| it.file_name()).collect();
    assert!(status.success(), "{status}");
    assert!(names.len() < 20 && names.iter().all(|name| name.len() == 64), "{names:?}");
    Ok(())
}

fn eight_ranks_compile_a_kernel_once() -> Result<(), Failed> {
    let folder = tempfile::tempdir()?;
    let ranks = (0..8).map(|_| start("rank", folder.path())).collect::<Result<Vec<_>, _>>()?;
    let files = ranks
        .into_iter()
        .map(|rank| Ok(rank.wait_with_output()?.stdout))
        .collect::<Result<Vec<_>, Failed>>()?;
    assert!(!files[0].is_empty() && files.iter().all(|file| *file == files[0]), "{files:?}");
    Ok(())
}

fn main() {
    if let Ok(ending) = env::var(ENDING) {
        return program(&ending, env::args_os().nth(1).unwrap().into());
    }
    let ending = |name: &'static str| {
        Trial::test(format!("ends_cleanly::{name}"), move || ends_cleanly_and_leaves_the_rest(name))
    };
    let mut trials = Vec::from(["return", "thread", "fork"].map(ending));
    trials.push(Trial::test("eight_ranks_compile_a_kernel_once", eight_ranks_compile_a_kernel_once));
    // A rank that waits too long for a core compiles for itself.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit();
}
