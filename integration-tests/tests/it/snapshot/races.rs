//! Saves and restores that race for one folder, and signals that interrupt them.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_integration_tests::TIMEOUT;
use ebb_integration_tests::api::Api;
use ebb_integration_tests::faults::under_strace;
use ebb_integration_tests::lab::{with_kvm, with_kvm_and};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{ebb, run, runtime_dir};
use ebb_integration_tests::{eventually, number_after};
use fastrand::Rng;
use rustix::process::Signal;

use super::{filled, finish, save, stalled_save};
use crate::bad_input::refuses;

/// Where a disk has its guest's tag. This is past the start of the disk, so that the disks of all
/// guests begin with the same bytes.
const TAG_OFFSET: u64 = 512 << 10;

/// Several guests, and one folder that they are all saved to. Each guest has a tag, which is a
/// number that shows in both its memory and its disk. So a test can tell whether a clone's memory
/// and disk came from the same guest.
struct Fixture {
    work: tempfile::TempDir,
    runtime: PathBuf,
    /// The guests' VMMs. The mutex is there only to make the fixture `Sync`.
    _guests: Mutex<Vec<Running>>,
}

impl Fixture {
    /// Starts a guest named `gTAG` for each tag. The guest keeps filling and checking that many
    /// MiB, and its disk has 1 MiB of bytes with the tag's value.
    fn new(tags: &[u8]) -> Self {
        let work = tempfile::tempdir().unwrap();
        let start = |&tag: &u8| {
            let path = work.path().join(format!("disk{tag}"));
            let disk = fs::File::create(&path).unwrap();
            disk.set_len(8 << 20).unwrap();
            disk.write_all_at(&vec![tag; 1 << 20], TAG_OFFSET).unwrap();
            let mut guest = run(&format!(
                "--name g{tag} --memory 64M --disk {} --workload burst,size={tag}M,hold=100ms,idle=20ms",
                path.display()
            ));
            guest.expect("filled");
            guest
        };
        Self { _guests: Mutex::new(tags.iter().map(start).collect()), work, runtime: runtime_dir() }
    }

    fn folder(&self) -> PathBuf {
        self.work.path().join("saved")
    }

    fn save(&self, tag: u8) -> std::process::Command {
        let mut command = ebb(&format!("snapshot g{tag}"));
        command.arg(self.folder()).env("EBB_RUNTIME_DIR", &self.runtime);
        command
    }

    fn restore(&self, disk: &Path) -> std::process::Command {
        let mut command = ebb("run --restore");
        command.arg(self.folder()).arg("--disk").arg(disk);
        command
    }

    /// Checks that a clone's memory is intact, and that its disk is from the same guest. Returns
    /// that guest's tag.
    #[track_caller]
    fn check(mut clone: Running, disk: &Path) -> u8 {
        // The guest may have been saved in the middle of a line, and `expect` then skips the rest
        // of that line.
        let line = clone.expect(": freed ");
        assert!(line.ends_with("every page intact"), "{line}");
        let tag = number_after(&line, "freed");
        assert_eq!(Self::take_disk(disk), tag);
        tag
    }

    /// Removes a clone's disk, which must be whole, and returns its tag.
    #[track_caller]
    fn take_disk(disk: &Path) -> u8 {
        let bytes = fs::read(disk).unwrap();
        fs::remove_file(disk).unwrap();
        assert_eq!(bytes.len(), 8 << 20);
        let tagged = &bytes[usize::try_from(TAG_OFFSET).unwrap()..][..1 << 20];
        assert!(tagged[0] != 0 && tagged == vec![tagged[0]; 1 << 20]);
        tagged[0]
    }

    /// Restores the folder's snapshot with the new disk `name`, checks the clone, and returns its
    /// tag.
    #[track_caller]
    fn restored_tag(&self, name: &str) -> u8 {
        let disk = self.work.path().join(name);
        Self::check(Running::start(&mut self.restore(&disk)), &disk)
    }

    /// The hidden files and folders that saves have left.
    fn leftovers(&self) -> Vec<String> {
        let names = fs::read_dir(&self.work).unwrap().map(|entry| entry.unwrap().file_name());
        names.map(|name| name.into_string().unwrap()).filter(|name| name.starts_with('.')).collect()
    }
}

#[test]
fn a_save_that_starts_while_another_swaps_the_folder_cannot_damage_it() {
    with_kvm_and(&["strace"], || {
        let fixture = Fixture::new(&[4, 6]);
        output_of(&mut fixture.save(6));
        let before = fs::read(fixture.folder().join("state")).unwrap();
        let first =
            Running::start(&mut under_strace(&fixture.save(4), "inject=renameat2:delay_exit=2s"));
        eventually(
            "the swap",
            || fs::read(fixture.folder().join("state")).unwrap() != before,
            |&has_changed| has_changed,
        );
        let second =
            Running::start(&mut under_strace(&fixture.save(6), "inject=renameat2:delay_enter=4s"));
        first.succeed();
        let second = second.wait();
        let has_saved = second.status == Some(0);
        assert!(has_saved || second.stderr.contains("another snapshot is being written"));
        assert_eq!(fixture.restored_tag("copy"), if has_saved { 6 } else { 4 });
    });
}

#[test]
fn a_restore_that_overlaps_a_save_gets_the_memory_and_the_disk_of_one_snapshot() {
    with_kvm_and(&["strace"], || {
        let fixture = Fixture::new(&[4, 6]);
        output_of(&mut fixture.save(4));
        let disk = fixture.work.path().join("copy");
        let delay = format!(
            "inject=openat:delay_enter=3s:when=1 --trace-path={}",
            fixture.folder().join("disk0.img").display()
        );
        let clone = Running::start(&mut under_strace(&fixture.restore(&disk), &delay));
        sleep(Duration::from_secs(1));
        output_of(&mut fixture.save(6));
        Fixture::check(clone, &disk);
    });
}

#[test]
fn a_save_or_a_restore_that_is_killed_leaves_no_part_of_a_file() {
    with_kvm_and(&["strace"], || {
        let fixture = Fixture::new(&[4]);
        // The second option makes a reflink fail. A reflink copies the disk in one step, which
        // would leave no write to kill the restore in.
        let kill = "inject=pwrite64:signal=KILL:when=2 --inject=ioctl:error=EOPNOTSUPP";
        Running::start(&mut under_strace(&fixture.save(4), "inject=pwrite64:signal=KILL:when=2"))
            .wait();
        assert!(!fixture.folder().exists());
        assert_eq!(fixture.leftovers(), [".saved.lock"]);

        output_of(&mut fixture.save(4));
        assert_eq!(fixture.leftovers(), [""; 0]);
        let disk = fixture.work.path().join("copy");
        let ended = Running::start(&mut under_strace(&fixture.restore(&disk), kill)).wait();
        assert!(ended.status.is_none() && !disk.exists(), "{ended:?}");
    });
}

#[test]
fn commands_wait_for_a_save_and_resume_ends_any_other_pause() {
    with_kvm_and(&["curl"], || {
        let guest = filled("--name busy");
        let api = Api::of("busy");
        for command in ["wake busy", "park busy", "balloon busy 8M", "resume busy"] {
            let saving = stalled_save(&api);
            let mut waiting = Running::start(&mut ebb(command));
            sleep(Duration::from_millis(300));
            assert!(!waiting.has_ended(), "{command}: {:?}", waiting.wait());
            assert!(output_of(&mut ebb("ls")).contains("busy  saving"));
            drop(saving);
            assert!(!waiting.succeed().contains("paused"));
        }

        api.change("PATCH", "/vm", serde_json::json!({ "state": "Paused" }));
        refuses(&mut ebb("wake busy"), 1, &["paused", "ebb resume"]);
        let folder = tempfile::tempdir().unwrap();
        save("busy", folder.path());
        assert_eq!(api.get("/")["state"], "Paused");
        assert_eq!(output_of(&mut ebb("resume busy")), "busy is running\n");
        finish(guest);
    });
}

/// `EBB_TEST_RACE_SECONDS` sets how long this runs, and `EBB_TEST_SEED` its seed.
#[test]
fn every_snapshot_that_is_reported_as_saved_restores_whole_among_saves_restores_and_signals() {
    const TAGS: [u8; 3] = [4, 6, 8];
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let time = Duration::from_secs(setting("EBB_TEST_RACE_SECONDS", 12));
    let seed = setting("EBB_TEST_SEED", 22);
    with_kvm(|| {
        let fixture = Fixture::new(&TAGS);
        output_of(&mut fixture.save(TAGS[0]));
        let [saved, refused, interrupted, restored] = [(); 4].map(|()| AtomicU64::new(0));
        let started = Instant::now();
        // A thread runs for `time`. If nothing has succeeded by then, as can happen on a busy
        // machine, it goes on for up to `TIMEOUT` more.
        let needs_more = |successes: &AtomicU64| {
            started.elapsed() < if successes.load(Relaxed) == 0 { time + TIMEOUT } else { time }
        };
        // Sends the command a signal in three cases out of seven, and returns whether it did. Short
        // delays are more likely than long ones, so that some signals hit even a quick command.
        let maybe_signal = |command: &Running, random: &mut Rng| {
            let signal = [Signal::INT, Signal::TERM, Signal::KILL].get(random.usize(..7));
            if let Some(&signal) = signal {
                let longest = 1 << random.u32(12..18);
                sleep(Duration::from_micros(random.u64(..longest)));
                command.signal(signal);
            }
            signal.is_some()
        };
        let keep_saving = |number: u64| {
            let mut random = Rng::with_seed(seed + number);
            while needs_more(&saved) {
                sleep(Duration::from_millis(random.u64(..100)));
                let command = Running::start(&mut fixture.save(TAGS[random.usize(..TAGS.len())]));
                let is_signalled = maybe_signal(&command, &mut random);
                let ended = command.wait();
                let count = if ended.status == Some(0) {
                    // Another save may have replaced this snapshot already, but whichever one is in
                    // the folder must be whole.
                    fixture.restored_tag(&format!("check{number}"));
                    &saved
                } else if ended.stderr.contains("another snapshot is being written") {
                    &refused
                } else {
                    // A signal can kill the command while it prints a refusal, so an error message
                    // counts as a failure only if the command exited by itself.
                    let has_failed = ended.status.is_some() && !ended.stderr.is_empty();
                    assert!(is_signalled && !has_failed, "seed {seed}: {ended:?}");
                    &interrupted
                };
                count.fetch_add(1, Relaxed);
            }
        };
        let keep_restoring = |number: u64| {
            let mut random = Rng::with_seed(seed + number);
            let disk = fixture.work.path().join(format!("copy{number}"));
            while needs_more(&restored) {
                let clone = Running::start(&mut fixture.restore(&disk));
                if maybe_signal(&clone, &mut random) {
                    // A test that a script runs in the background ignores `SIGINT`, and the clone
                    // inherits that. So `SIGKILL` follows.
                    sleep(Duration::from_millis(50));
                    clone.signal(Signal::KILL);
                    let ended = clone.wait();
                    assert_ne!(ended.status, Some(1), "seed {seed}: {ended:?}");
                    if disk.exists() {
                        Fixture::take_disk(&disk);
                    }
                } else {
                    Fixture::check(clone, &disk);
                    restored.fetch_add(1, Relaxed);
                }
            }
        };
        std::thread::scope(|scope| {
            for number in 0..3 {
                scope.spawn(move || keep_saving(number));
            }
            for number in 3..5 {
                scope.spawn(move || keep_restoring(number));
            }
        });

        // Check that no guest was left paused, and that a later save removes what the killed ones
        // left.
        for tag in TAGS {
            output_of(&mut fixture.save(tag));
            assert_eq!(fixture.restored_tag("last"), tag);
            assert_eq!(
                Api::of(&format!("g{tag}")).fetch("/").map(|reply| reply.contains("Running")),
                Some(true)
            );
        }
        assert_eq!(fixture.leftovers(), [""; 0]);
        println!(
            "saved {saved:?}, refused {refused:?}, interrupted {interrupted:?}, restored {restored:?}"
        );
        assert!(saved.into_inner() > 0 && restored.into_inner() > 0);
    });
}
