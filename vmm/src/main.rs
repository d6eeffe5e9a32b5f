//! The `ebb` command.

fn main() -> std::process::ExitCode {
    ebb_vmm::main()
}
