//! Jobs start as clones of a template.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, Clock, Lab, host};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{COLD, cache_dir};
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, number_after, page_cache};
use serde_json::{Value, json};

use crate::user::{Detached, NO_MITIGATIONS, USERS_CGROUP, as_user, inside, log_in, outcome};

const IMAGE: &str = "/busybox.tar";
/// Prints the boot ID and some random bytes.
const RANDOM: &str = "cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | base64";
/// Prints where the kernel is, which only clones of one template agree on.
const LAYOUT: &str = "grep -m 1 ' _text$' /proc/kallsyms; grep 'Kernel code' /proc/iomem";

fn prepare(lab: &mut Lab) {
    lab.root.install_kernel(lab.root.kernel());
    lab.root.add_program("/sbin/ip", &lab::program("ip"));
    lab.root.add_programs(&["curl"]);
    lab.root.add_modules(&["bridge"]);
    lab.disk_mib = Some(4096);
    lab.clock = Clock::BENCHMARK;
}

fn set_up() {
    log_in();
    host::change(&format!(
        "mkdir -p /busybox/bin; cd /busybox; cp /bin/busybox bin
         for name in $(busybox --list | grep -vx busybox); do ln -s busybox bin/$name; done
         tar -cf {IMAGE} ."
    ));
}

fn run(flags: &str) -> Command {
    let mut command = as_user(&format!("run --cmdline {NO_MITIGATIONS} --image {IMAGE} {flags}"));
    command.env_remove(COLD);
    command
}

/// Runs a job, which must succeed with no word from ebb, and returns its output.
#[track_caller]
fn job(flags: &str, script: &str) -> String {
    let ended = outcome(run(flags).args(["--", "sh", "-ec", script]));
    assert!(ended.status == Some(0) && ended.stderr.is_empty(), "{ended:?}");
    ended.stdout
}

fn templates() -> Vec<PathBuf> {
    let paths = fs::read_dir(cache_dir()).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|kind| kind == "template")).collect()
}

#[track_caller]
fn only_template() -> PathBuf {
    let [template] = templates().try_into().unwrap();
    template
}

#[test]
fn lab_one_template_serves_every_job_of_an_image_and_is_made_again_when_it_is_unfit() {
    lab::inside_with(prepare, || {
        set_up();
        host::add_swap();
        output_of(&mut as_user(&format!("image add {IMAGE}")));
        first_jobs_make_one_template_and_differ(4);
        let layout = job("", LAYOUT);
        a_clone_has_the_devices_of_its_job(&layout);
        a_clone_is_small_and_is_listed();
        assert_eq!(job("", LAYOUT), layout);
        an_unfit_template_is_replaced();
        a_job_boots_if_it_asks_to_or_if_no_template_can_be_made();
        a_template_outlasts_a_short_timeout_and_is_evicted_before_its_image();
        // This guest has RAM above the hole for devices. ebb would warn if it had to boot.
        job("--memory 3200M", "true");
    });
}

#[test]
#[ignore = "takes two minutes of a lab host"]
fn lab_100_first_jobs_at_once_make_one_template_and_differ() {
    lab::inside_with(prepare, || {
        set_up();
        first_jobs_make_one_template_and_differ(100);
    });
}

fn first_jobs_make_one_template_and_differ(count: usize) {
    const SECRET: &str = "a-secret-of-the-first-job";
    let script = format!("{RANDOM}; {LAYOUT}");
    let start =
        |_| Running::start(run(&format!("--env KEY={SECRET}")).args(["--", "sh", "-ec", &script]));
    let jobs: Vec<_> = (0..count).map(start).collect();
    let outputs: Vec<_> = jobs.into_iter().map(Running::succeed).collect();
    let distinct = |line| {
        outputs
            .iter()
            .map(|output| output.lines().nth(line).unwrap())
            .collect::<BTreeSet<_>>()
            .len()
    };
    assert_eq!([0, 1, 2, 3].map(distinct), [count, count, 1, 1], "{outputs:?}");

    let template = only_template();
    let metadata = template.metadata().unwrap();
    assert_eq!((metadata.uid(), metadata.mode() & 0o777), (1000, 0o600));
    let mut has_secret = false;
    let search = |_, bytes: &[u8]| {
        has_secret |= memchr::memmem::find(bytes, SECRET.as_bytes()).is_some();
        Ok(())
    };
    ebb_files::read_data(&File::open(template).unwrap(), search).unwrap();
    assert!(!has_secret);
}

fn a_clone_has_the_devices_of_its_job(layout: &str) {
    host::change(
        "cd /home; mkdir shared; echo shared >shared/file; echo first >one; echo second >two; echo third >three
         truncate -s 2M one two three; chown -R 1000 .",
    );
    let flags = "--name tailored --scratch 256M --disk one --disk two,ro --pmem three -v ./shared:/src --network user -u 0:7";
    let script = format!(
        "{LAYOUT}; hostname; id -g; for device in vdb vdc pmem1; do head -n 1 /dev/$device; done
         cat /src/file /sys/block/vda/size; grep -c '^/dev/vdd /lib/modules/' /proc/mounts
         ip -o -4 address show eth0 | grep -o '10[.0-9]*/24'; echo written | dd of=/dev/vdb 2>/dev/null"
    );
    let expected =
        format!("{layout}tailored\n7\nfirst\nsecond\nthird\nshared\n524288\n1\n10.0.2.15/24\n");
    assert_eq!(job(flags, &script), expected);
    assert!(fs::read("/home/one").unwrap().starts_with(b"written\n"));

    sleep(Duration::from_secs(100));
    let time: u64 = job("", "date +%s").trim_end().parse().unwrap();
    assert!(UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(time) <= 1);
}

fn a_clone_is_small_and_is_listed() {
    output_of(&mut run("--detach --name box"));
    let _guest = Detached("box");
    let own = || Cgroup::of(USERS_CGROUP.as_ref(), "box").stat("anon");
    inside("box", "dd if=/dev/zero of=/file bs=1M count=100 2>/dev/null");
    assert!(own() > 100 * MIB);
    inside("box", "rm /file");
    sleep(Duration::from_secs(40));
    assert!(own() < 16 * MIB, "{}", own());
    writes_do_not_grow_the_guest_while_drop_behind_is_leased(own);

    // A park leaves the template's pages in the host's cache.
    let cached = page_cache::cached(&only_template());
    output_of(&mut as_user("park box"));
    assert!(cached > 30 * MIB && page_cache::cached(&only_template()) >= cached, "{cached}");

    let listing: Value = serde_json::from_str(&output_of(&mut as_user("image ls --json"))).unwrap();
    let template = &listing[0]["templates"][0];
    assert_eq!(template["bytes"], only_template().metadata().unwrap().blocks() * 512);
    assert_eq!(template["in_use"], true);
    assert!(output_of(&mut as_user("image ls")).contains("with 1 GiB and 1 vCPU"));
    output_of(&mut as_user("image prune"));
    only_template();
}

fn writes_do_not_grow_the_guest_while_drop_behind_is_leased(own: impl Fn() -> u64) {
    let thresholds = || inside("box", "cd /proc/sys/vm; cat dirty_background_*");
    let usual = thresholds();
    Api::of("box").change("PUT", "/ebb/v1/drop-behind", json!({ "ttl_ms": 10_000 }));
    inside("box", "yes | dd of=/file bs=1M count=100 iflag=fullblock 2>/dev/null");
    assert!(own() < 50 * MIB, "{}", own());
    assert_ne!(thresholds(), usual);
    inside("box", "yes | head -c 104857600 | cmp - /file");
    sleep(Duration::from_secs(10));
    assert_eq!(thresholds(), usual);
}

fn an_unfit_template_is_replaced() {
    let changes: [fn(File); 4] = [
        |file| std::os::unix::fs::FileExt::write_all_at(&file, b"damage", 20 << 20).unwrap(),
        |file| file.set_len(1 << 20).unwrap(),
        |file| file.set_modified(SystemTime::now() - Duration::from_hours(25)).unwrap(),
        |file| rustix::fs::fchmod(file, 0o666.into()).unwrap(),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let old = File::options().write(true).open(only_template()).unwrap();
        change(old.try_clone().unwrap());
        assert_eq!(job("", "echo ran"), "ran\n");
        assert_eq!(old.metadata().unwrap().nlink(), 0, "change {number}");
    }
}

fn a_job_boots_if_it_asks_to_or_if_no_template_can_be_made() {
    let removed = output_of(&mut as_user(&format!("image rm {IMAGE}")));
    assert!(templates().is_empty(), "{removed}");
    output_of(&mut as_user(&format!("image add {IMAGE}")));
    assert_eq!(job("--cold", "echo ran"), "ran\n");
    assert!(templates().is_empty());

    // The scratch disk is within this limit, and a template is not.
    let mut limited = run("--scratch 128M -- echo ran");
    let limit = rustix::process::Rlimit { current: Some(200 * MIB), maximum: None };
    // SAFETY: this makes one system call, which is safe between fork and exec.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut limited, move || {
            Ok(rustix::process::setrlimit(rustix::process::Resource::Fsize, limit)?)
        })
    };
    let ended = outcome(&mut limited);
    assert!(
        ended.stdout == "ran\n" && ended.stderr.contains("no template could be made"),
        "{ended:?}"
    );
    assert!(templates().is_empty());
}

fn a_template_outlasts_a_short_timeout_and_is_evicted_before_its_image() {
    let ended = outcome(&mut run("--timeout 1s -- echo ran"));
    assert_eq!((ended.status, &*ended.stdout, &*ended.stderr), (Some(0), "ran\n", ""));
    let bytes = |path: PathBuf| path.symlink_metadata().unwrap().blocks() * 512;
    let all: u64 = fs::read_dir(cache_dir()).unwrap().map(|one| bytes(one.unwrap().path())).sum();
    let limit = format!("{}M", (all - bytes(only_template()) / 2) / MIB);
    host::change("tar -cf /other.tar -C /busybox bin/busybox");
    output_of(as_user("image add /other.tar").env("EBB_CACHE_LIMIT", limit));
    assert!(templates().is_empty());
    assert!(output_of(&mut as_user("image ls")).contains(IMAGE));
}

#[test]
fn lab_clones_have_their_kernels_text_locked_and_reach_each_other_on_a_bridge() {
    lab::inside_with(prepare, || {
        let unlimited = rustix::process::Rlimit { current: None, maximum: None };
        rustix::process::setrlimit(rustix::process::Resource::Memlock, unlimited).unwrap();
        set_up();
        host::change(
            "load tun bridge; chmod 666 /dev/net/tun
             for bridge in br0 br1; do /sbin/ip link add $bridge up type bridge; done
             for tap in 0 1 2 3 4; do /sbin/ip tuntap add tap$tap mode tap user 1000; done
             for tap in 0 1 4; do /sbin/ip link set tap$tap master br0 up; done
             for tap in 2 3; do /sbin/ip link set tap$tap master br1 up; done
             /sbin/ip address add 10.9.0.1/24 dev br0",
        );
        let _guests = ["parent", "cold", "one", "two", "moved"].map(Detached);
        output_of(&mut run(
            "--detach --name parent --net tap0 --ip 10.9.0.2/24 --gateway 10.9.0.1",
        ));
        output_of(&mut run("--detach --name cold --cold --net tap1 --ip 10.9.0.3/24"));
        inside(
            "parent",
            "ping -c 1 10.9.0.3; ping -c 1 10.9.0.1; ip address add fd00::2/64 dev eth0",
        );
        for guest in ["parent", "cold"] {
            let cgroup = Cgroup::of(USERS_CGROUP.as_ref(), guest);
            let status = fs::read_to_string(format!(
                "/proc/{}/status",
                cgroup.read("cgroup.procs").trim_end()
            ));
            let locked = Api::of(guest).status("/locked_bytes");
            assert!((10 * MIB..30 * MIB).contains(&locked), "{guest}: {locked}");
            assert!(number_after::<u64>(&status.unwrap(), "VmLck:") << 10 > locked);
        }
        output_of(&mut as_user("snapshot parent saved"));

        // A peer of the saved guest learns the MAC address of a clone that takes its place.
        output_of(&mut as_user("stop parent"));
        inside("cold", "grep -q '^10.9.0.2 ' /proc/net/arp");
        output_of(&mut as_user("run --restore saved --detach --name moved --net tap4"));
        inside("cold", "ping -c 1 -W 1 10.9.0.2");

        // The clones' gateway has the same address, on another bridge.
        host::change("/sbin/ip address flush br0; /sbin/ip address add 10.9.0.1/24 dev br1");
        output_of(&mut as_user("run --restore saved --detach --name one --net tap2"));
        assert_eq!(inside("one", "cat /proc/net/arp").lines().count(), 1);
        let flags = "--net tap3,mac=02:00:00:00:00:07 --ip 10.9.0.4/24";
        output_of(&mut as_user(&format!("run --restore saved --detach --name two {flags}")));
        inside("one", "ping -c 1 -W 1 10.9.0.1; ping -c 1 -W 1 10.9.0.4");
        let addresses = inside("two", "ip address show eth0");
        for text in ["02:00:00:00:00:07", "fe80:", "fe80::ff:fe00:7/", "fd00::2/"] {
            assert_eq!(addresses.matches(text).count(), 1, "{addresses}");
        }
    });
}
