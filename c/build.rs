fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libsdpa_tune.so");
    println!("cargo::rerun-if-changed=build.rs");
}
