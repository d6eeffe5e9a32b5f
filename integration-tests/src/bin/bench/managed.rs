//! `ebb host --manage`, with stock Linux under each of the other VMMs.

use std::time::Duration;

use clap::ValueEnum;
use ebb_integration_tests::lab::Lab;
use ebb_integration_tests::libvirt;
use ebb_integration_tests::report::Goal::AtLeast;
use ebb_integration_tests::report::{Figures, Section};
use ebb_integration_tests::trials::managed::{self, Guest, Peer, Size};

use crate::Args;

/// Measures a guest of `peer`. This runs inside the lab host.
pub fn trial(peer: Peer) -> Vec<Figures> {
    let mut guest = Guest::boot(peer, Size { memory_mib: 1024, cache_mib: 400 });
    guest.fill();
    let mut all = vec![guest.reread()];
    // Cloud Hypervisor's balloon has no statistics, so the service cannot trim its guest, and only
    // moves memory to swap.
    if peer == Peer::CloudHypervisor {
        all.push(guest.idle(Duration::from_secs(240)));
        return all;
    }
    guest.outlive_service();
    all.push(guest.idle(Duration::from_secs(180)));
    guest.override_a_trim();
    all
}

pub fn peers(args: &Args) -> Section {
    let mut section = Section::new(
        "A Debian guest of 1 GiB with 400 MiB of cache, under another VMM and `ebb host --manage`",
    );
    for &peer in if args.peers.is_empty() { Peer::value_variants() } else { &args.peers } {
        let mut lab = Lab::default();
        let name = peer.to_possible_value().unwrap().get_name().to_owned();
        managed::provide(&mut lab);
        match (peer, &args.firecracker, &args.cloud_hypervisor) {
            (Peer::Libvirt, ..) => libvirt::provide(&mut lab),
            (Peer::Firecracker, Some(binary), _) | (Peer::CloudHypervisor, _, Some(binary)) => {
                lab.root.add_program(&format!("/bin/{name}"), binary)
            }
            _ => {
                eprintln!("{name} is left out, since --{name} does not give its binary");
                continue;
            }
        }
        let all: Vec<Figures> =
            serde_json::from_str(&lab.run_self(&format!("managed --peers {name}"))).unwrap();
        all.iter().for_each(|figures| section.add_all(&name, figures));
        let mut goals = vec![("rereading: cache kept, %", 95.0)];
        if peer != Peer::CloudHypervisor {
            goals.push(("idle: cache back with the host in the end, %", 80.0));
        }
        for (row, least) in goals {
            section.target(&format!("{name}: {row}"), section.median(row, &name), AtLeast(least));
        }
    }
    section
}
