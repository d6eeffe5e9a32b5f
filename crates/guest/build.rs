//! Links the kernel as a static image with no C runtime.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/kernel/link.ld");
    for argument in
        ["-nostartfiles", "-nostdlib", "-static", "-no-pie", "-Wl,--build-id=none", "-T", script]
    {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    println!("cargo::rerun-if-changed=kernel/link.ld");
}
