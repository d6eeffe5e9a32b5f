//! CPU templates, on a lab host whose CPU is a Milan.

use ebb_integration_tests::firecracker::{self, boot};
use ebb_integration_tests::lab::{self, Lab, Shell};
use ebb_integration_tests::linux;
use serde_json::json;

use super::{refused, start};

const CPU: &str =
    "grep -m 4 -E '^(cpu family|model|stepping|flags)\\s*:' /proc/cpuinfo | tr -d '\\t'";

#[test]
fn lab_a_template_is_applied_and_saved_or_refused_at_the_start() {
    let prepare = |lab: &mut Lab| {
        linux::provide(lab);
        lab.cpu = "EPYC-Milan";
    };
    lab::counted(prepare, || {
        let (vmm, api) = start("/tmp/api".as_ref(), "");
        api.change("PUT", "/boot-source", firecracker::linux());
        let change = |leaf, register, bitmap| {
            let modifiers = [json!({ "register": register, "bitmap": bitmap })];
            json!({ "cpuid_modifiers": [{ "leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": modifiers }] })
        };
        for (path, body, cause) in [
            (
                "/machine-config",
                json!({ "vcpu_count": 1, "mem_size_mib": 256, "cpu_template": "T2" }),
                "is for Skylake or",
            ),
            ("/cpu-config", change("0x70000000", "eax", "0b0"), "leaf 0x70000000"),
            ("/cpu-config", change("0x80000001", "ecx", "0b1xx"), "turns on the feature nested"),
            (
                "/cpu-config",
                json!({ "msr_modifiers": [{ "addr": "0x12345", "bitmap": "0b0" }] }),
                "MSR 0x12345",
            ),
            ("/cpu-config", json!({ "kvm_capabilities": ["60000"] }), "capability 60000"),
        ] {
            api.change("PUT", path, body);
            refused(&api, "PUT /actions", json!({ "action_type": "InstanceStart" }), cause);
        }

        api.change("PATCH", "/machine-config", json!({ "cpu_template": "T2A" }));
        boot(&api);
        let mut guest = Shell::attach(vmm);
        let cpu = guest.run(CPU);
        assert!(cpu.starts_with("cpu family: 6\nmodel: 63\nstepping: 2\n"), "{cpu}");
        assert!(
            cpu.contains(" bmi2 ") && !cpu.contains(" adx ") && !cpu.contains(" sse4a "),
            "{cpu}"
        );

        // The template shows bits that this KVM does not, and those must not keep a clone from starting.
        api.change("PATCH", "/vm", json!({ "state": "Paused" }));
        let files = json!({ "snapshot_path": "/tmp/state", "mem_file_path": "/tmp/memory" });
        api.change("PUT", "/snapshot/create", files.clone());
        let (vmm, api) = start("/tmp/clone".as_ref(), "");
        api.change("PUT", "/snapshot/load", files);
        api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        assert_eq!(api.get("/machine-config")["cpu_template"], "T2A");
        assert_eq!(Shell { vmm }.run(CPU), cpu);

        // This hides POPCNT, and sets the revision of the microcode.
        let (vmm, api) = start("/tmp/custom".as_ref(), "");
        let mut template = change("0x1", "ecx", "0b0xxx_xxxx_xxxx_xxxx_xxxx_xxxx");
        template["msr_modifiers"] =
            json!([{ "addr": "0x8b", "bitmap": format!("0b{:032b}", 0xebb) }]);
        api.change("PUT", "/cpu-config", template);
        api.change("PUT", "/boot-source", firecracker::linux());
        boot(&api);
        let cpu = Shell::attach(vmm).run("tr -d '\\t' </proc/cpuinfo");
        assert!(
            cpu.contains("microcode: 0xebb\n")
                && cpu.contains(" adx ")
                && !cpu.contains(" popcnt "),
            "{cpu}"
        );
    });
}
