//! An ordinary user's job works on volumes, as a user of its own.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::{debian, number_after};

use crate::user::{Detached, NO_MITIGATIONS, as_user, exec, inside, log_in, outcome};

#[test]
fn lab_an_ordinary_users_job_works_on_volumes_as_on_a_local_folder() {
    let prepare = |lab: &mut lab::Lab| {
        debian::provide_archive(lab);
        lab.root.add_programs(&["git"]);
        lab.root.add("/tools/compare.py", include_str!("compare.py"));
    };
    lab::inside_with(prepare, || {
        log_in();
        host::change(
            "cd /home; mkdir work locked; echo old >work/mine; echo one >note; echo kept >locked/file
             echo secret >secret; chown -R 1000:36 .; echo theirs >work/theirs",
        );
        // The guest's `/local` is a folder on its scratch disk.
        let volumes = "-v ./work:/work -v ./locked:/locked:ro -v ./note:/etc/note -v /local \
                       -v /tools:/tools:ro -v /bin/git:/usr/bin/git:ro";
        let flags = format!("--name box --user 1234:56 --cmdline {NO_MITIGATIONS} {volumes}");
        output_of(as_user(&format!("run --detach {flags} --image")).arg(debian::archive()));
        let _guest = Detached("box");
        files_belong_to_the_jobs_user_in_the_guest_and_to_the_vmms_on_the_host();
        the_guests_root_needs_no_permission_bits();
        the_host_refuses_what_the_guests_root_tries();
        a_change_on_the_host_shows_within_two_seconds();
        git_make_and_sqlite_work();
        locks_hold_between_host_and_guest_and_a_waiter_can_be_killed();
        two_guests_that_write_under_locks_lose_nothing();
        random_calls_have_the_same_results_as_on_the_scratch_disk();
    });
}

fn as_root(script: &str) -> Command {
    let mut command = as_user("exec box --user 0 -- sh -c");
    command.arg(script).stdin(Stdio::null());
    command
}

fn files_belong_to_the_jobs_user_in_the_guest_and_to_the_vmms_on_the_host() {
    inside("box", "cd /work; umask 0; echo new >new; echo two >>/etc/note");
    output_of(&mut as_root("cd /work; touch roots given; chown 7:8 given"));
    let owners = "stat -c %u:%g mine new roots given theirs | xargs";
    assert_eq!(
        inside("box", &format!("cd /work; {owners}")),
        "1234:56 1234:56 0:0 7:8 65534:65534\n"
    );
    assert_eq!(
        shell(&format!("cd /home/work; {owners}; stat -c %a new; cat ../note")),
        "1000:36 1000:36 1000:36 1000:36 0:0\n666\none\ntwo\n"
    );
}

fn the_guests_root_needs_no_permission_bits() {
    let script = r#"set -e; mkdir -m 555 /work/fixed; cd /work/fixed
        echo a >file; chmod 0 file; echo b >>file
        python3 -c '
import fcntl
reader, writer = open("file"), open("file", "a")
fcntl.lockf(reader, fcntl.LOCK_SH)
fcntl.lockf(writer, fcntl.LOCK_EX)'"#;
    output_of(&mut as_root(script));
    assert_eq!(shell("cd /home/work/fixed; stat -c %a . file; cat file"), "555\n0\na\nb\n");
}

fn the_host_refuses_what_the_guests_root_tries() {
    for (script, error) in [
        ("mount -o remount,bind,rw /locked && echo x >/locked/file", "Read-only file system"),
        ("mknod /work/device c 1 3", "Operation not permitted"),
        ("chmod u+s /work/mine", "Operation not permitted"),
        ("ln -s ../secret /work/link && cat /work/link", "No such file"),
    ] {
        let ended = outcome(&mut as_root(script));
        assert!(ended.status != Some(0) && ended.stderr.contains(error), "{script}: {ended:?}");
    }
    assert_eq!(fs::read("/home/locked/file").unwrap(), b"kept\n");
}

fn a_change_on_the_host_shows_within_two_seconds() {
    let names = "edited replaced deleted shortened mapped open added";
    shell(&format!(
        "cd /home/work; mkdir watch; cd watch; for f in {names}; do echo old >$f; done; rm added"
    ));
    // The guest reads again as soon as it gets a line, and it keeps its cache fresh until then.
    let script = format!(
        r#"
import mmap, os, select, sys
os.chdir("/work/watch")
held = os.open("open", os.O_RDONLY)
mapping = mmap.mmap(os.open("mapped", os.O_RDONLY), 0, prot=mmap.PROT_READ)
def look():
    texts = [open(name).read() if os.path.exists(name) else "none" for name in "{names}".split()]
    return " ".join(texts + [os.pread(held, 9, 0).decode(), mapping[:].decode()]).split()
print(*look(), "ready", flush=True)
while not select.select([sys.stdin], [], [], 0.2)[0]:
    look()
print(*look(), *sorted(os.listdir()))
"#
    );
    let mut watcher = Running::start(as_user("exec box -- python3 -c").arg(script));
    watcher.expect("old old old old old old none old old ready");
    shell(
        "cd /home/work/watch; for f in edited mapped open; do echo new 1<>$f; done
         echo new >added; echo new >next; mv next replaced; rm deleted; truncate -s 1 shortened",
    );
    sleep(Duration::from_secs(2));
    watcher.send("\n");
    watcher
        .expect("new new none o new new new new new added edited mapped open replaced shortened");
    watcher.succeed();
}

fn git_make_and_sqlite_work() {
    let script = r#"set -e; mkdir /work/project; cd /work/project; export HOME=/work CC=gcc
        git config --global user.name a; git config --global user.email a@example.org
        echo 'int main(void) { return 0; }' >main.c; printf 'test: main\n\t./main\n' >Makefile
        git init -q; git add .; git commit -qm first; git mv Makefile GNUmakefile; git commit -qm second
        make -s; make -q main; touch main.c; make -q main || echo outdated
        python3 -c '
import os, sqlite3
sqlite3.connect("db").executescript("pragma journal_mode=wal; create table rows(n)").connection.close()
child = os.fork()
base = sqlite3.connect("db", timeout=60, isolation_level=None)
for _ in range(20):
    base.execute("insert into rows select count(*) from rows")
if child:
    os.wait()
    print(*base.execute("select count(distinct n) from rows").fetchone())'"#;
    assert_eq!(inside("box", script), "outdated\n40\n");
    let git = "git -c safe.directory=/home/work/project -C /home/work/project";
    assert_eq!(shell(&format!("{git} fsck; {git} log --format=%s")), "second\nfirst\n");
}

fn locks_hold_between_host_and_guest_and_a_waiter_can_be_killed() {
    let on_host = File::open("/home/work/mine").unwrap();
    on_host.lock().unwrap();
    let waiter = r#"python3 -c '
import fcntl, signal, sys
file = open("/work/mine")
signal.alarm(int(sys.argv[1]))
print("waiting", flush=True)
fcntl.flock(file, fcntl.LOCK_EX)
print("locked", flush=True)
input()'"#;
    let mut patient = Running::start(&mut exec("box", &format!("{waiter} 0")));
    patient.expect("waiting");
    let killed = inside("box", &format!("{waiter} 1; echo status $?"));
    assert_eq!(number_after::<i32>(&killed, "status"), 128 + libc::SIGALRM);

    on_host.unlock().unwrap();
    patient.expect("locked");
    assert!(on_host.try_lock().is_err());
    patient.send("\n");
    patient.succeed();
    on_host.try_lock().unwrap();
}

/// The second guest's command is PID 1, and has an orphan to reap while it waits for a lock. The
/// holder of that lock goes on only if its output is still relayed.
fn two_guests_that_write_under_locks_lose_nothing() {
    let writer = r#"
import fcntl, os, sqlite3, time
os.chdir("/work/both")
held = os.open("held", os.O_RDWR)
base = sqlite3.connect("db", timeout=600, isolation_level=None)
os.pread(held, 8, 0)
print("ready", flush=True); input()
for _ in range(40):
    base.execute("insert into rows select count(*) from rows")
    fcntl.lockf(held, fcntl.LOCK_EX)
    os.pwrite(held, b"%08d" % (int(os.pread(held, 8, 0)) + 1), 0)
    with open("reopened", "r+") as file:
        file.seek(len(file.read())); file.write("x")
    fcntl.lockf(held, fcntl.LOCK_UN)
    time.sleep(0.02)
"#;
    let orphan = r#"
fcntl.flock(held, fcntl.LOCK_EX)
if not os.fork():
    time.sleep(1); os.system("sleep 0.1 &"); time.sleep(3); print("x" * 300000, flush=True); os._exit(0)
os.close(held); fcntl.flock(os.open("held", os.O_RDWR), fcntl.LOCK_EX)
"#;
    let query = |sql: &str| {
        let program = "import sqlite3, sys; print(*sqlite3.connect(\"db\").execute(sys.argv[1]))";
        inside("box", &format!("cd /work/both; python3 -c '{program}' '{sql}'"))
    };
    inside("box", "mkdir /work/both; cd /work/both; printf 00000000 >held; touch reopened");
    query("create table rows(n)");
    let mut second = as_user(&format!("run --cmdline {NO_MITIGATIONS} -v ./work:/work"));
    second.arg(debian::archive()).args(["python3", "-c", &[writer, orphan].concat()]);
    let mut writers =
        [&mut second, as_user("exec box -- python3 -c").arg(writer)].map(Running::start);
    writers.iter_mut().for_each(|writer| drop(writer.expect("ready")));
    writers.iter_mut().for_each(|writer| writer.send("\n"));
    writers.into_iter().for_each(|writer| drop(writer.succeed()));
    assert_eq!(query("select count(distinct n) from rows"), "(80,)\n");
    assert_eq!(shell("cd /home/work/both; cat held; wc -c <reopened"), "0000008080\n");
}

fn random_calls_have_the_same_results_as_on_the_scratch_disk() {
    output_of(&mut as_root("chmod 777 /local"));
    let contents = "find . | sort; find . -type f | sort | xargs -r md5sum";
    for (seed, user) in [(1, "1234:56"), (2, "0:0")] {
        let script = format!(
            "set -e; mkdir /work/{seed} /local/{seed}; cd /local/{seed}
             python3 /tools/compare.py /work/{seed} . {seed} 1500; {contents}"
        );
        let local = output_of(as_user(&format!("exec box --user {user} -- sh -c")).arg(script));
        assert_eq!(shell(&format!("cd /home/work/{seed}; {contents}")), local);
    }
}
