use std::{env, process::ExitCode};

fn main() -> ExitCode {
    sdpa_tune::command_line(env::current_exe().ok(), env::args_os()).into()
}
