fn main() {
    // Embedded by `include_dir!`, which does not tell Cargo about new files.
    println!("cargo::rerun-if-changed=templates");
    println!("cargo::rerun-if-changed=tuning");
}
