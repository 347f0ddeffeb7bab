fn main() {
    // Once it is loaded, the loader gives it to whoever asks for the driver.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so");
    for embedded in ["../machine", "../ptx", "../../../templates/ptx"] {
        println!("cargo::rerun-if-changed={embedded}");
    }
}
