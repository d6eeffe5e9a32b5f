//! `ebb firecracker` beside Firecracker, with the same requests to both.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use ebb_integration_tests::firecracker::{self, boot, built_in};
use ebb_integration_tests::lab::{Lab, Shell};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{self, ebb, guest_image};
use ebb_integration_tests::report::Goal::AtLeast;
use ebb_integration_tests::report::Section;
use ebb_integration_tests::vsock::{self, Port, check_echo, connect};
use ebb_integration_tests::{GIB, MIB, environment};
use serde_json::json;

use crate::Args;
use crate::host::millis;

pub const PEER: &str = "Firecracker";

/// Returns the name and the command of ebb, and of Firecracker if the flags give its binary.
pub fn vmms(args: &Args) -> impl Iterator<Item = (&'static str, Command)> {
    let peer = args.firecracker.as_ref().map(|binary| (PEER, Command::new(binary)));
    [("ebb", ebb("firecracker"))].into_iter().chain(peer)
}

pub fn start_up(args: &Args) -> Section {
    const ROWS: [(&str, Option<&str>); 2] =
        [("default pages", None), ("huge pages", Some("Transparent"))];
    let mut section =
        Section::new("Milliseconds from exec to the built-in guest's first output, by config file");
    let image = guest_image();
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config");
    let socket = folder.path().join("socket");
    for _ in section.rounds(args.rounds) {
        for (row, pages) in ROWS.repeat(5) {
            let mut machine = json!({ "vcpu_count": 1, "mem_size_mib": 512 });
            if let Some(pages) = pages {
                machine["huge_pages"] = pages.into();
            }
            let source = built_in(image.path(), "burst,size=2M");
            let text = json!({ "boot-source": source, "drives": [], "machine-config": machine });
            std::fs::write(&config, text.to_string()).unwrap();
            for (name, mut vmm) in vmms(args) {
                // Firecracker would log to the console, in the middle of the guest's line.
                vmm.args(["--level", "Error"]);
                vmm.arg("--config-file").arg(&config).arg("--api-sock").arg(&socket);
                let started = Instant::now();
                let mut guest = Running::start(&mut vmm);
                guest.expect("guest: started");
                section.add(row, name, millis(started.elapsed()));
                drop(guest);
                std::fs::remove_file(&socket).unwrap();
            }
        }
    }
    for (row, _) in ROWS.into_iter().filter(|_| args.firecracker.is_some()) {
        let ratio = section.median(row, PEER) / section.median(row, "ebb");
        section.target(&format!("{row}: Firecracker ÷ ebb"), ratio, AtLeast(1.0));
    }
    section
}

pub fn vsock(args: &Args) -> Section {
    const ROWS: [&str; 2] = ["host to guest", "guest to host"];
    const BYTES: u64 = 128 * MIB;
    if !environment::is_in_lab() {
        eprintln!("Measuring vsock in the lab host; this takes some minutes");
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args([
            "build",
            "--locked",
            "--release",
            "--package=ebb-integration-tests",
            "--bin=vsock",
        ]);
        let mut lab = Lab::default();
        let mut flags = format!("vsock --rounds {}", args.rounds);
        let program = std::env::current_exe().unwrap().with_file_name("vsock");
        if !program.exists() {
            output_of(product::outside_cargo(&mut cargo));
        }
        vsock::provide(&mut lab, &program);
        if let Some(binary) = &args.firecracker {
            lab.root.add_program("/bin/firecracker", binary);
            flags += " --firecracker /bin/firecracker";
        }
        return serde_json::from_str(&lab.run_self(&flags)).unwrap();
    }

    let mut section = Section::new("MiB/s through vsock, with Debian's kernel in the lab host");
    let guests = vmms(args).map(|(name, mut vmm)| {
        let socket = Path::new("/tmp").join(name);
        let (vmm, api) = firecracker::start(&mut vmm, &socket.with_extension("api"));
        let machine = json!({ "vcpu_count": 1, "mem_size_mib": 512, "huge_pages": "Transparent" });
        api.change("PUT", "/machine-config", machine);
        api.change("PUT", "/boot-source", firecracker::linux());
        api.change("PUT", "/vsock", json!({ "guest_cid": 3, "uds_path": socket }));
        boot(&api);
        let mut guest = Shell::attach(vmm);
        vsock::serve(&mut guest);
        (name, socket, guest)
    });
    let guests: Vec<_> = guests.collect();
    for _ in section.rounds(args.rounds) {
        for (name, socket, _) in &guests {
            for (row, port) in ROWS.into_iter().zip([Port::Discard, Port::Send]) {
                let mut stream = connect(socket, port).unwrap();
                let started = Instant::now();
                transfer(&mut stream, port, BYTES).unwrap();
                section.add(row, name, (BYTES / MIB) as f64 / started.elapsed().as_secs_f64());
            }
        }
    }
    eprintln!("Checking that ebb carries 1 GiB each way intact");
    check_echo(&connect(&guests[0].1, Port::Echo).unwrap(), 1, GIB >> 16);
    for row in ROWS.into_iter().filter(|_| args.firecracker.is_some()) {
        let ratio = section.median(row, "ebb") / section.median(row, PEER);
        section.target(&format!("{row}: ebb ÷ Firecracker"), ratio, AtLeast(1.0));
    }
    section
}

fn transfer(stream: &mut (impl Read + Write), port: Port, bytes: u64) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    (0..bytes >> 16).try_for_each(|_| match port {
        Port::Discard => stream.write_all(&buffer),
        _ => stream.read_exact(&mut buffer),
    })
}
