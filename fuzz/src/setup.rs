//! Fuzzes the requests that configure a VM of `ebb firecracker` before its boot, in any sequence.

use std::path::Path;

use arbitrary::Arbitrary;
use ebb_control::config::describe;
use ebb_control::firecracker::Setup;
use ebb_control::json::{parse, without_nulls};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::driver::Number;
use crate::files::check_error_message;

/// A value that replaces one field of a request's body. It is never a string, so every path stays
/// in the temporary folder, no tap gets a valid name, and nothing else on the host is touched.
#[derive(Arbitrary, Debug)]
enum Field {
    Object(u8),
    Absent,
    Number(Number),
    Flag(bool),
}

/// One request.
#[derive(Arbitrary, Debug)]
struct Step {
    route: u8,
    /// The bytes from which the body's values are chosen.
    choices: [u8; 6],
    /// The index of a field to replace, and its new value.
    change: Option<(u8, Field)>,
}

/// Parses a body, and passes it to one of the methods of [`Setup`].
type Apply = fn(&mut Setup, &[u8]) -> anyhow::Result<()>;

fn request<T: DeserializeOwned>(
    setup: &mut Setup,
    body: &[u8],
    apply: fn(&mut Setup, T) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    apply(setup, parse(body)?)
}

/// Makes a plausible body for the step's route, and returns it with that route's handler.
fn plausible_request(folder: &Path, step: &Step) -> (Value, Apply) {
    let [id_choice, path_choice, flag_choice, read_only_choice, number, other_number] =
        step.choices;
    let id = ["a", "b", "c", "\u{1b}-"][usize::from(id_choice % 4)];
    let path_choice = usize::from(path_choice % 4);
    let path = folder.join(["one", "two", "", "absent/\n"][path_choice]);
    let socket = folder.join(["x.sock", "y.sock", "one", "absent/z"][path_choice]);
    let refill_time = u64::MAX >> (other_number % 64);
    let bucket = json!({ "size": number, "refill_time": refill_time, "one_time_burst": u64::MAX });
    let limiter = json!({ "ops": bucket, "bandwidth": bucket });
    let is_on = flag_choice % 2 == 0;
    let is_read_only = read_only_choice % 4 > 0;
    let machine = json!({ "vcpu_count": number % 40, "mem_size_mib": other_number, "smt": is_on });
    match step.route % 12 {
        0 => (machine, |it, body| request(it, body, Setup::set_machine_config)),
        1 => (machine, |it, body| request(it, body, Setup::update_machine_config)),
        2 => (json!({ "kernel_image_path": path, "boot_args": id }), |it, body| {
            request(it, body, Setup::set_boot_source)
        }),
        3 => (json!({ "amount_mib": number, "deflate_on_oom": is_on }), |it, body| {
            request(it, body, Setup::set_balloon)
        }),
        4 => (
            json!({ "id": id, "path_on_host": path, "root_device": is_on, "read_only": is_read_only }),
            |it, body| request(it, body, Setup::set_pmem),
        ),
        5 => (
            json!({ "iface_id": id, "host_dev_name": "a name that is too long", "mtu": number }),
            |it, body| request(it, body, Setup::set_interface),
        ),
        6 => (json!({ "guest_cid": number % 8, "uds_path": socket }), |it, body| {
            request(it, body, Setup::set_vsock)
        }),
        7 => (json!({ "rate_limiter": limiter }), |it, body| request(it, body, Setup::set_entropy)),
        8 => (json!({ "serial_out_path": path, "rate_limiter": bucket }), |it, body| {
            request(it, body, Setup::set_serial)
        }),
        9 => (json!({ "metrics_path": path, "emit_id": is_on }), |it, body| {
            request(it, body, Setup::set_metrics)
        }),
        _ => (
            json!({ "drive_id": id, "path_on_host": path, "is_root_device": is_on, "rate_limiter": limiter }),
            |it, body| request(it, body, Setup::set_drive),
        ),
    }
}

/// A request that fails must say why in one line, and change nothing. A request that succeeds must
/// leave a valid configuration, and any drive that it names must be configured as it asked.
pub fn setup(input: &[u8]) {
    let Some(((), steps)) = crate::script::<(), Step>(input) else { return };
    let folder = tempfile::tempdir().unwrap();
    for name in ["one", "two"] {
        std::fs::write(folder.path().join(name), [0; 512]).unwrap();
    }
    let mut setup = Setup::new("fuzzed".into(), |_| Ok(()));
    let state = |setup: &Setup| without_nulls(describe::vm_config(&setup.config().unwrap()));
    for step in steps {
        let (mut body, apply) = plausible_request(folder.path(), &step);
        let before = state(&setup);
        if let Some((index, field)) = step.change {
            let fields = body.as_object_mut().unwrap();
            let count = fields.len();
            *fields.values_mut().nth(usize::from(index) % count).unwrap() = match field {
                Field::Object(number) => json!({ "ops": number }),
                Field::Absent => Value::Null,
                Field::Number(number) => number.wide().into(),
                Field::Flag(is_on) => is_on.into(),
            };
        }
        let outcome = apply(&mut setup, body.to_string().as_bytes());
        let after = state(&setup);
        if let Err(error) = outcome {
            check_error_message(&format!("{error:#}"));
            assert_eq!(after, before, "{body}");
        } else if let Some(id) = body.get("drive_id") {
            let drives = after["drives"].as_array().unwrap().iter();
            let named: Vec<_> = drives.filter(|drive| drive["drive_id"] == *id).collect();
            assert_eq!(named.len(), 1, "{after}");
            assert!(
                ["path_on_host", "is_root_device"].iter().all(|key| named[0][key] == body[key]),
                "{after}"
            );
        }
    }
}
