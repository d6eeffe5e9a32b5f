//! The static binary in the environment that Firecracker's jailer makes: a chroot with `/dev/kvm`,
//! and an unprivileged user.

use std::os::unix::process::CommandExt;
use std::process::Command;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::firecracker::{self, boot};
use ebb_integration_tests::lab::{self, Kernel, Lab, Shell, host};
use ebb_integration_tests::process::Running;
use ebb_integration_tests::{eventually, linux, product};
use serde_json::json;

use crate::stock_linux::fill_and_free;

const USER: u32 = 123;

#[test]
fn lab_linux_returns_memory_from_a_bare_chroot() {
    let prepare = |lab: &mut Lab| {
        linux::provide(lab);
        lab.root.add("/jail/firecracker", std::fs::read(product::static_binary()).unwrap());
    };
    lab::inside_with(prepare, || {
        host::add_swap();
        host::change(&format!(
            "cd /jail; mkdir dev run guest; mknod dev/kvm c 10 232; cp {:?} {} guest; chown -R {USER} .",
            Kernel::Cloud.path(),
            linux::INITRAMFS
        ));
        let mut command = Command::new("/firecracker");
        command.args(["--id", "jailed", "--start-time-us", "1"]).env_clear();
        let enter = || {
            rustix::process::chroot(c"/jail")?;
            rustix::process::chdir(c"/")?;
            Ok(rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(USER))?)
        };
        // SAFETY: this only makes system calls, which is safe between fork and exec.
        let vmm = Running::start(unsafe { command.pre_exec(enter) });
        let api = Api("/jail/run/firecracker.socket".into());
        eventually("the API", || api.fetch("/machine-config"), Option::is_some);
        api.change("PUT", "/machine-config", json!({ "vcpu_count": 1, "mem_size_mib": 1024 }));
        api.change("PUT", "/boot-source", firecracker::linux());
        boot(&api);

        let mut guest = Shell::attach(vmm);
        fill_and_free(&mut guest, 512);
        api.change("PATCH", "/balloon", json!({ "amount_mib": 64 }));
        eventually("the balloon", || api.get("/balloon/statistics"), |now| now["actual_mib"] == 64);
        assert!(api.get("/ebb/v1/guest").get("resident_bytes").is_none());
        let log = guest.vmm.log();
        assert_eq!(log.matches("/proc").count(), 1, "{log}");
        guest.begin("reboot -f");
        guest.vmm.succeed();
    });
}
