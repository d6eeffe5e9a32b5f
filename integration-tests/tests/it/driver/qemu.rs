//! The built-in guest under QEMU's balloon device.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::guest_image;
use ebb_integration_tests::{MIB, eventually, peers};
use serde_json::{Value, json};

struct QmpClient(BufReader<UnixStream>);

impl QmpClient {
    fn execute(&mut self, command: &str, arguments: Value) -> Value {
        writeln!(self.0.get_mut(), "{}", json!({ "execute": command, "arguments": arguments }))
            .unwrap();
        let mut messages = (&mut self.0)
            .lines()
            .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let reply = messages
            .find(|message| message.get("return").or(message.get("error")).is_some())
            .unwrap();
        reply.get("return").unwrap_or_else(|| panic!("{command}: {reply}")).clone()
    }
}

#[test]
fn the_built_in_guest_reports_inflates_and_gives_statistics_under_qemu() {
    let image = guest_image();
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("qmp");
    let mut command = peers::qemu(image.path(), 512, "burst,size=256M,hold=3s,idle=1h");
    let mut qemu =
        Running::start(command.args(["-qmp", &format!("unix:{},server,nowait", socket.display())]));
    qemu.expect("free page reporting on");
    qemu.expect("burst 1: filled");
    let full = qemu.resident();
    qemu.expect("every page intact");
    eventually("the reports", || qemu.resident(), |&now| now < full - 240 * MIB);

    let mut vmm = QmpClient(BufReader::new(UnixStream::connect(socket).unwrap()));
    vmm.execute("qmp_capabilities", json!({}));
    let path = "/machine/peripheral/balloon";
    vmm.execute(
        "qom-set",
        json!({ "path": path, "property": "guest-stats-polling-interval", "value": 1 }),
    );
    for size in [200 * MIB + 4096, 400 * MIB] {
        vmm.execute("balloon", json!({ "value": size }));
        eventually(
            "the new size",
            || vmm.execute("query-balloon", json!({})),
            |reply| reply["actual"] == size,
        );
        let free = || {
            vmm.execute("qom-get", json!({ "path": path, "property": "guest-stats" }))["stats"]
                ["stat-free-memory"]
                .as_u64()
        };
        eventually("statistics", free, |free| {
            free.is_some_and(|free| (size - 16 * MIB..size).contains(&free))
        });
    }
}
