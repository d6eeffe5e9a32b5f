//! Text and images that come from outside.

use ebb_api::firecracker::{
    BalloonUpdate, DriveUpdate, InterfaceUpdate, Logger, StatisticsUpdate, VmUpdate,
};
use ebb_api::{Lease, Name, Overview, Status, Stop};
use ebb_cgroup::parse;
use ebb_control::{Config, ConfigBuilder};
use ebb_machine::{Boot, BootFiles, Machine, MachineConfig, SnapshotSource, Source};
use ebb_memory::{Backing, Options};
use ebb_metrics::Format;
use ebb_snapshot::{Snapshot, format};
use serde::de::DeserializeOwned;

/// An error message goes to a terminal or a log, so it must be one line without control characters.
#[track_caller]
pub fn check_error_message(message: &str) {
    assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
}

fn body<T: DeserializeOwned>(input: &[u8]) -> Option<T> {
    ebb_control::json::parse(input)
        .inspect_err(|error| check_error_message(&format!("{error:#}")))
        .ok()
}

/// The config file, the body of each request, and the replies that the service and `ebb top` read.
pub fn json(input: &[u8]) {
    let (_file, path) = crate::file_of(input);
    match ConfigBuilder::default().fill_from_file(&path).and_then(|builder| Ok(builder.build()?)) {
        Ok(config) => assert!(
            config.machine.cpus > 0 && config.balloon_target.0 <= config.machine.memory.size
        ),
        Err(error) => check_error_message(&format!("{error:#}")),
    }

    body::<BalloonUpdate>(input);
    body::<StatisticsUpdate>(input);
    body::<VmUpdate>(input);
    body::<DriveUpdate>(input);
    body::<InterfaceUpdate>(input);
    body::<Logger>(input);
    body::<Lease>(input);
    body::<Stop>(input);
    body::<Overview>(input);
    if let Some(status) = body::<Status>(input) {
        let page = ebb_metrics::encode_guest(status, Format::OpenMetrics);
        assert!(
            page.lines().all(|line| line.starts_with("ebb_") || line.starts_with("# ")),
            "{page}"
        );
    }
    if let Ok(name) = String::from_utf8_lossy(input).parse::<Name>() {
        assert!(!name.to_string().contains(|c: char| c == '/' || c.is_control()));
    }
}

/// Fuzzes the parsers of cgroup and PSI files. Any value that they return must appear in the input.
pub fn cgroup(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let counts = parse::workingset(&text)
        .map(|counts| [counts.refaults, counts.activations, counts.restores]);
    let stall = parse::stall(&text).map(|stall| stall.as_micros().try_into().unwrap());
    let amount = parse::amount(&text).filter(|_| text.trim() != "max");
    for number in counts
        .into_iter()
        .flatten()
        .chain(stall)
        .chain(amount)
        .chain(parse::keyed(&text, "pgmajfault"))
    {
        assert!(text.contains(&number.to_string()));
    }
    if let Some(path) = parse::membership(&text) {
        let path = std::path::Path::new(ebb_cgroup::ROOT).join(path);
        assert!(
            path.starts_with(ebb_cgroup::ROOT) && !path.iter().any(|part| part == ".."),
            "{path:?}"
        );
    }
}

/// A kernel image, which is also given as its own initrd.
pub fn kernel(input: &[u8]) {
    let (_file, path) = crate::file_of(input);
    let options = Options { size: 32 << 20, backing: Backing::Small, ..Options::default() };
    let boot =
        Boot::Kernel { kernel: path.clone(), initrd: Some(path), command_line: "nokaslr".into() };
    let config = MachineConfig::plain(boot, options);
    let machine = Machine::build(&config, Default::default()).unwrap();
    match BootFiles::open(&config.boot).and_then(|files| machine.load_kernel(files)) {
        Ok(text) => assert!(text.is_some_and(|text| text.end <= options.size)),
        Err(error) => check_error_message(&format!("{error:#}")),
    }
}

/// A state file, as it is and with its checksum put right. One that is accepted has its memory mapped, and is
/// restored if there is KVM. Its images and sockets are left out, so that no path in it is opened.
pub fn snapshot(input: &[u8]) {
    const HEADER_BYTES: usize = 24;
    const MAX_RAM: u64 = 1 << 30;
    let decode = |bytes: &[u8]| {
        Snapshot::decode(bytes).inspect_err(|error| check_error_message(&format!("{error:#}")))
    };
    let json = input.get(HEADER_BYTES..).unwrap_or_default();
    let reframed = |version| decode(&format::frame(version, json)).ok();
    let Some(snapshot) = decode(input).ok().or_else(|| (1..=format::VERSION).find_map(reframed))
    else {
        return;
    };
    let config = Config::of_clone(&snapshot);
    let config = config.inspect_err(|error| check_error_message(&format!("{error:#}")));
    let Ok(Config { machine, .. }) = config else { return };
    let memory = crate::file_of(&[]).0;
    let mut state = snapshot.machine;
    if machine.memory.size <= MAX_RAM {
        memory.set_len(machine.memory.size).unwrap();
        let boot = Boot::BuiltIn("burst".parse().unwrap());
        let config =
            MachineConfig { cpus: machine.cpus, ..MachineConfig::plain(boot, machine.memory) };
        state.config.disks.clear();
        state.config.pmem.clear();
        state.devices.truncate(1);
        let source = Source::Snapshot(Box::new(SnapshotSource {
            state,
            memory,
            advances_clock: true,
            is_template: false,
        }));
        if let Err(error) = Machine::new(&config, Default::default(), source) {
            check_error_message(&format!("{error:#}"));
        }
    }
}
