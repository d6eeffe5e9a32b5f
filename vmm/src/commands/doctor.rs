//! `ebb doctor`. It changes nothing on the host, but may unpack a kernel package into the cache.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use ebb_api::{Client, RuntimeDir, ServiceState};
use ebb_cgroup::Placement;
use ebb_host::{Gap, Manager, host_gaps};
use ebb_image::{Kernel, Needs, NoProgress};
use ebb_machine::{KvmError, arch};
use ebb_units::Size;
use rustix::process::{Resource, geteuid, getrlimit};

use crate::cli::ManageArgs;
use crate::display::printable;

/// An `RLIMIT_MEMLOCK` that is enough to lock a distribution's kernel and the VMM's code.
const MEMLOCK: Size = Size::mib(128);
/// An `RLIMIT_NOFILE` that is enough for `ebb host` to watch several hundred guests.
const OPEN_FILES: u64 = 4096;
/// A `vm.max_map_count` that is enough for a VMM, whose guest can split its RAM into 2,048
/// mappings.
const MAPPINGS: u64 = 4096;

enum Finding {
    Fine(String),
    /// A problem that degrades ebb: its effect, and the remedy.
    Lacking(String, String),
    /// A problem that stops any guest from running: its cause, and the remedy.
    Fatal(String, String),
}

use Finding::*;

fn lacking(effect: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Lacking(effect.into(), remedy.into())
}

pub async fn run(args: &ManageArgs, kernel: Option<&Path>) -> anyhow::Result<ExitCode> {
    let gaps = host_gaps();
    let guests = check_guests(args).await?;
    // Reports `gap` if the host has it, and `otherwise` if not.
    let gap_or = |gap: Gap, otherwise: Finding| {
        if gaps.contains(&gap) { lacking(gap.effect(), gap.remedy()) } else { otherwise }
    };
    let findings = [
        ("KVM", check_kvm()),
        ("huge pages", check_huge_pages()),
        (
            "cgroup v2",
            gap_or(
                Gap::CgroupV2,
                gap_or(
                    Gap::MemoryReclaim,
                    Fine("with the memory controller and memory.reclaim".into()),
                ),
            ),
        ),
        ("own cgroup", check_own_cgroup()),
        ("PSI", gap_or(Gap::Psi, Fine("memory stalls are measured".into()))),
        ("swap", gap_or(Gap::Swap, check_swap())),
        ("swappiness", gap_or(Gap::Swappiness, Fine("it does not keep guests out of swap".into()))),
        (
            "lazy drop",
            gap_or(Gap::ReclaimSwappiness, Fine("memory.reclaim takes a swappiness".into())),
        ),
        ("refaults", gap_or(Gap::RefaultCounts, Fine("the kernel counts all of them".into()))),
        ("Landlock", check_landlock()),
        ("overcommit", check_overcommit()),
        ("memlock", check_memlock()),
        ("open files", check_open_files()),
        ("mappings", check_mappings()),
        ("kernel", check_kernel(kernel)),
    ];
    let mut findings = Vec::from(findings.map(|(what, finding)| (what.to_owned(), finding)));
    if !guests.is_empty() {
        findings.push(("khugepaged".into(), check_khugepaged()));
    }
    findings.extend(guests);

    let mut output = std::io::stdout().lock();
    for (what, finding) in &findings {
        let (label, text, remedy) = match finding {
            Fine(text) => ("ok", text, None),
            Lacking(text, remedy) => ("warn", text, Some(remedy)),
            Fatal(text, remedy) => ("FAIL", text, Some(remedy)),
        };
        writeln!(output, "{label:4}  {what:10}  {text}")?;
        if let Some(remedy) = remedy {
            writeln!(output, "{:18}to fix: {remedy}", "")?;
        }
    }
    let has_failed = findings.iter().any(|(_, finding)| matches!(finding, Fatal(..)));
    Ok(ExitCode::from(u8::from(has_failed)))
}

/// Checks the guests that `--manage` names, or else those that a running `ebb host` manages. Each
/// finding comes with its guest's name.
async fn check_guests(args: &ManageArgs) -> anyhow::Result<Vec<(String, Finding)>> {
    let mut guests = Manager::survey(&args.manage, &args.rules()?).await;
    if args.manage.is_empty()
        && let Some(runtime) = RuntimeDir::existing()
        && let ServiceState::Running(host) = Client::overview(&runtime).await
    {
        let managed = host.guests.into_iter().filter(|guest| guest.managed);
        guests.extend(managed.map(|guest| {
            (guest.name, guest.status.ok_or(anyhow::anyhow!("its VMM does not answer")))
        }));
    }
    let mut findings = Vec::new();
    for (name, status) in guests {
        let mut add = |finding| findings.push((printable(&name), finding));
        match status.map(|status| status.managed) {
            Ok(Some(managed)) if managed.missing.is_empty() => {
                add(Fine(format!("runs under {}, and lacks nothing", managed.vmm)))
            }
            Ok(managed) => {
                for missing in managed.into_iter().flat_map(|managed| managed.missing) {
                    add(lacking(printable(&missing.effect), printable(&missing.remedy)));
                }
            }
            Err(error) => add(lacking(
                printable(&format!("{error:#}")),
                "check that it runs, and that --manage names the right VMM and place",
            )),
        }
    }
    Ok(findings)
}

fn check_kernel(flag: Option<&Path>) -> Finding {
    let kernel = Kernel::find(ebb_jobs::chosen_kernel(flag).as_deref(), None, &NoProgress);
    match kernel.and_then(|mut kernel| {
        let needs = Needs { network: true, volumes: true, spare_drivers: false };
        kernel.load(&NoProgress)?.initramfs(needs).map(|_| kernel.source)
    }) {
        Ok(path) => Fine(format!("guests of --image boot {path:?}")),
        Err(error) => {
            let text = format!("{error:#}");
            // By convention, an error's remedy follows its last semicolon.
            let (cause, remedy) = text.rsplit_once("; ").unwrap_or((&text, "give --kernel"));
            lacking(format!("--image needs another kernel: {cause}"), remedy)
        }
    }
}

fn check_own_cgroup() -> Finding {
    match Placement::find() {
        Ok(Placement::Scope) => Fine("a guest gets a scope of this user's systemd".into()),
        Ok(_) => Fine("a guest can have one".into()),
        Err(_) if geteuid().is_root() => Fine("root can give a guest one with --cgroup".into()),
        Err(obstacle) => lacking(
            format!("a guest gets none, and so is not offloaded: {obstacle}"),
            obstacle.remedy(),
        ),
    }
}

fn check_khugepaged() -> Finding {
    const PATH: &str = "/sys/kernel/mm/transparent_hugepage/khugepaged/max_ptes_none";
    match setting(PATH).as_deref() {
        None | Some("0") => {
            Fine("it does not fill in what other VMMs' balloons have returned".into())
        }
        Some(_) => lacking(
            "it fills in a part of what other VMMs' balloons have returned",
            format!("echo 0 >{PATH}"),
        ),
    }
}

/// Reads a file of `/proc` or `/sys`.
fn setting(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

fn check_kvm() -> Finding {
    match ebb_machine::probe_kvm() {
        Err(KvmError { cause, remedy }) => Fatal(cause, remedy.into()),
        Ok(()) if !arch::has_hardware_support() => lacking(
            "it has no VMX or SVM under it, so only the built-in guest boots",
            "use bare metal, or turn on nested virtualisation for this machine",
        ),
        Ok(()) if arch::is_nested() => Fine("with VMX or SVM, nested in another hypervisor".into()),
        Ok(()) => Fine("with VMX or SVM".into()),
    }
}

fn check_huge_pages() -> Finding {
    const PATH: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let effect =
        "transparent huge pages are off, so guests are far slower to reuse returned memory";
    // The file lists every mode, with the current one in brackets.
    let modes = setting(PATH);
    let mode = modes.as_deref().and_then(|modes| Some(modes.split_once('[')?.1.split_once(']')?.0));
    match mode {
        None => lacking(effect, "use a kernel that has CONFIG_TRANSPARENT_HUGEPAGE"),
        Some("never") => lacking(effect, format!("echo madvise >{PATH}")),
        Some(mode) => Fine(format!("transparent, in the mode {mode}")),
    }
}

fn check_swap() -> Finding {
    let swap = ebb_host::swap();
    let amounts = format!("{} free of {}", Size(swap.free), Size(swap.total));
    if swap.obstacle().is_none() {
        Fine(amounts)
    } else {
        lacking(format!("only {amounts}, so cold memory is not offloaded"), Gap::Swap.remedy())
    }
}

fn check_landlock() -> Finding {
    if ebb_control::has_landlock() {
        Fine("a VMM can open only its guest's files".into())
    } else {
        lacking(
            "it is off, so a VMM that its guest took over could open all its user's files",
            "use Linux 5.13 or later, with landlock in its lsm= list",
        )
    }
}

fn check_overcommit() -> Finding {
    match setting("/proc/sys/vm/overcommit_memory").as_deref() {
        Some("2") => lacking(
            "the kernel counts every guest at its full size",
            "sysctl vm.overcommit_memory=0",
        ),
        _ => Fine("guests may add up to more than the host has".into()),
    }
}

fn check_memlock() -> Finding {
    match getrlimit(Resource::Memlock).current.filter(|_| !geteuid().is_root()) {
        None => Fine("no limit".into()),
        Some(limit) if limit >= MEMLOCK.0 => Fine(Size(limit).to_string()),
        Some(limit) => lacking(
            format!("{} is too little to keep a guest's kernel text out of swap", Size(limit)),
            format!(
                "raise it to {MEMLOCK} in /etc/security/limits.conf, or with LimitMEMLOCK= in a unit"
            ),
        ),
    }
}

fn check_open_files() -> Finding {
    match getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) {
        limit @ OPEN_FILES.. => Fine(format!("up to {limit}")),
        limit => lacking(
            format!("{limit} is few for `ebb host`, which takes six for each guest"),
            format!(
                "raise the hard limit to {OPEN_FILES} in /etc/security/limits.conf, or with LimitNOFILE= in a unit"
            ),
        ),
    }
}

fn check_mappings() -> Finding {
    let remedy = "sysctl vm.max_map_count=65530";
    match setting("/proc/sys/vm/max_map_count").and_then(|text| text.parse::<u64>().ok()) {
        Some(limit @ MAPPINGS..) => Fine(format!("up to {limit} in a process")),
        Some(limit) => lacking(
            format!("{limit} in a process is too few to keep ballooned memory returned"),
            remedy,
        ),
        None => lacking("the limit cannot be read", "mount /proc"),
    }
}
