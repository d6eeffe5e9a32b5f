//! Any sequence of the requests that configure a VM before its boot.

use std::path::Path;

use arbitrary::Arbitrary;
use ebb_control::config::describe;
use ebb_control::firecracker::Setup;
use ebb_control::json::{parse, without_nulls};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::driver::Number;
use crate::files::check_error_message;

/// A field's value. Each path is in a temporary folder, and no tap has a valid name, so nothing else is touched.
#[derive(Arbitrary, Debug)]
enum Field {
    Object(u8),
    Absent,
    Number(Number),
    Flag(bool),
}

#[derive(Arbitrary, Debug)]
struct Step {
    route: u8,
    choices: [u8; 6],
    /// A field to replace, and with what.
    change: Option<(u8, Field)>,
}

type Apply = fn(&mut Setup, &[u8]) -> anyhow::Result<()>;

fn request<T: DeserializeOwned>(
    setup: &mut Setup,
    body: &[u8],
    apply: fn(&mut Setup, T) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    apply(setup, parse(body)?)
}

/// A plausible body for one of the routes.
fn plausible(
    folder: &Path,
    Step { route, choices: [a, b, c, d, e, f], .. }: &Step,
) -> (Value, Apply) {
    let id = ["a", "b", "c", "\u{1b}-"][usize::from(a % 4)];
    let path = folder.join(["one", "two", "", "absent/\n"][usize::from(b % 4)]);
    let bucket =
        json!({ "size": e, "refill_time": u64::MAX >> (f % 64), "one_time_burst": u64::MAX });
    let limiter = json!({ "ops": bucket, "bandwidth": bucket });
    let is_on = c % 2 == 0;
    let is_other_on = d % 4 > 0;
    let machine = json!({ "vcpu_count": e % 40, "mem_size_mib": f, "smt": is_on });
    match route % 12 {
        0 => (machine, |it, body| request(it, body, Setup::set_machine_config)),
        1 => (machine, |it, body| request(it, body, Setup::update_machine_config)),
        2 => (json!({ "kernel_image_path": path, "boot_args": id }), |it, body| {
            request(it, body, Setup::set_boot_source)
        }),
        3 => (json!({ "amount_mib": e, "deflate_on_oom": is_on }), |it, body| {
            request(it, body, Setup::set_balloon)
        }),
        4 => (
            json!({ "id": id, "path_on_host": path, "root_device": is_on, "read_only": is_other_on }),
            |it, body| request(it, body, Setup::set_pmem),
        ),
        5 => (
            json!({ "iface_id": id, "host_dev_name": "a name that is too long", "mtu": e }),
            |it, body| request(it, body, Setup::set_interface),
        ),
        6 => (
            json!({ "guest_cid": e % 8, "uds_path": folder.join(["x.sock", "y.sock", "one", "absent/z"][usize::from(b % 4)]) }),
            |it, body| request(it, body, Setup::set_vsock),
        ),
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

/// A request that fails must say why in one line, and change nothing. One that succeeds must leave a valid
/// configuration, in which a drive that it names is as it was stated.
pub fn setup(input: &[u8]) {
    let Some(((), steps)) = crate::script::<(), Step>(input) else { return };
    let folder = tempfile::tempdir().unwrap();
    ["one", "two"]
        .iter()
        .for_each(|name| std::fs::write(folder.path().join(name), [0; 512]).unwrap());
    let mut setup = Setup::new("fuzzed".into(), |_| Ok(()));
    let state = |setup: &Setup| without_nulls(describe::vm_config(&setup.config().unwrap()));
    for step in steps {
        let (mut body, apply) = plausible(folder.path(), &step);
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
