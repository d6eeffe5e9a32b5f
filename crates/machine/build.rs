//! Builds the built-in guest, which is embedded in the binary.

mod nested_build;

fn main() {
    nested_build::build(
        "ebb-guest",
        "kernel",
        "kernel",
        &["crates/guest", "crates/units", "guest-driver/src"],
    );
}
