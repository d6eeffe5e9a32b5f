//! Builds the init, which is embedded in the binary.

#[path = "../machine/nested_build.rs"]
mod nested_build;

fn main() {
    nested_build::build(
        "ebb-init",
        "program",
        "init",
        &["crates/init", "crates/guest/kernel/builtins.s"],
    );
}
