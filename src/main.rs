use std::process::ExitCode;

fn main() -> ExitCode {
    sdpa_tune::command_line(std::env::args_os()).into()
}
