//! A build on a volume beside the same build on the scratch disk, by the counted clock.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;

use ebb_integration_tests::debian;
use ebb_integration_tests::environment::{checkout, is_in_lab};
use ebb_integration_tests::lab::{Clock, Lab, host};
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::{cache_dir, ebb};
use ebb_integration_tests::report::Goal::AtMost;
use ebb_integration_tests::report::Section;

use crate::Args;

/// zlib's example programs, as `integration-tests/setup` has unpacked them.
const EXAMPLES: &str = "target/lab/debian/usr/share/doc/zlib1g-dev/examples";
/// The tree has its own copy of the C library's headers, so that those come from the volume too.
/// Without optimization the compiler does the least work for each file that it reads.
const MAKEFILE: &str = "\
CFLAGS = -O0 -g -w -MD -nostdinc -Iinclude -Iinclude/x86_64-linux-gnu -I$(shell gcc -print-file-name=include)
CC = gcc
LDLIBS = -lz
PROGRAMS = enough example fitblk gun gzappend gzjoin gznorm minigzip zpipe
test: $(PROGRAMS) gzlog.o zran.o
\t./example
$(PROGRAMS): %: %.o
-include *.d
";
const BUILD: &str = "compile, link and test, s";
/// Each row, with its script. They run in this order, in one folder.
const STEPS: [(&str, &str); 5] = [
    ("unpack the sources, s", "tar -xf /sources/all.tar"),
    (BUILD, "make -s >/dev/null"),
    ("write 64 MiB, s", "dd if=/dev/zero of=large bs=1M count=64 2>/dev/null"),
    ("read every file, s", "tar -c . | cat >/dev/null"),
    ("delete the tree, s", "rm -r *"),
];

pub fn beside_scratch(args: &Args) -> Section {
    if is_in_lab() {
        return measure(args);
    }
    let mut lab = Lab { clock: Clock::BENCHMARK, ..Lab::default() };
    debian::provide_archive(&mut lab);
    for entry in fs::read_dir(checkout().join(EXAMPLES)).unwrap().map(Result::unwrap) {
        let path = format!("/project/{}", entry.file_name().display());
        lab.root.add(path, fs::read(entry.path()).unwrap());
    }
    lab.root.add("/project/Makefile", MAKEFILE);
    serde_json::from_str(&lab.run_self(&format!("volume --rounds {}", args.rounds))).unwrap()
}

fn as_user(arguments: &str) -> Command {
    let mut command = ebb(arguments);
    command.uid(1000).gid(36);
    command
}

/// Runs a script in the guest, and returns the seconds that this took.
fn time(script: &str) -> f64 {
    let started = Instant::now();
    output_of(as_user("exec guest --no-stdin -- sh -ec").arg(script));
    started.elapsed().as_secs_f64()
}

fn measure(args: &Args) -> Section {
    let mut section = Section::new("A build on a volume");
    host::add_user();
    let cache = cache_dir();
    host::change(&format!("mkdir /shared {0}; chown 1000:36 /shared {0}", cache.display()));
    let run = "run --detach --name guest -v /project:/project:ro -v /shared:/volume -v /scratch";
    output_of(as_user(run).arg("--image").arg(debian::archive()));
    time(
        "mkdir /sources; cp -r /project /usr/include /sources; cd /sources/project
          mv ../include .; tar -cf ../all.tar .; make -s >/dev/null",
    );
    for _ in section.rounds(args.rounds.div_ceil(2)) {
        for (column, folder) in [("scratch disk", "/scratch"), ("volume", "/volume")] {
            for (row, script) in STEPS {
                // Each step starts with the tree in neither the guest's cache nor its write buffers.
                time("sync; echo 3 >/proc/sys/vm/drop_caches");
                let overhead = time("true");
                section.add(row, column, time(&format!("cd {folder}; {script}")) - overhead);
            }
        }
    }
    output_of(&mut as_user("stop guest"));
    let ratio = section.median(BUILD, "volume") / section.median(BUILD, "scratch disk");
    section.target("the build on a volume, over the scratch disk", ratio, AtMost(1.5));
    section
}
