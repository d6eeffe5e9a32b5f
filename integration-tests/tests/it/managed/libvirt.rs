//! Stock Linux under real libvirtd and QEMU.

use std::time::Duration;

use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::trials::managed::{self, Guest, Peer, Size};
use ebb_integration_tests::{lab, libvirt};

#[test]
fn lab_a_libvirt_guest_keeps_a_busy_cache_gives_up_an_idle_one_and_yields_to_the_operator() {
    let prepare = |lab: &mut lab::Lab| {
        managed::provide(lab);
        libvirt::provide(lab);
    };
    lab::counted(prepare, || {
        let mut guest = Guest::boot(Peer::Libvirt, Size { memory_mib: 512, cache_mib: 256 });
        let report = output_of(&mut ebb(&format!("doctor {}", guest.flags())));
        assert!(report.contains("runs under libvirt, and lacks nothing"), "{report}");
        guest.fill();
        let busy = guest.reread();
        eprintln!("{busy:?}");
        assert!(
            busy["rereading: cache kept, %"] > 95.0 && busy["rereading: trims"] == 0.0,
            "{busy:?}"
        );
        guest.outlive_service();
        let idle = guest.idle(Duration::from_secs(180));
        eprintln!("{idle:?}");
        assert!(idle["idle: cache back with the host in the end, %"] >= 80.0, "{idle:?}");
        assert_eq!(idle["OOM kills in the guest"], 0.0);
        guest.override_a_trim();
    });
}
