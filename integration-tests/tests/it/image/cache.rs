//! The cache: one conversion for each image, nothing half made, and pruning.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use ebb_integration_tests::eventually;
use ebb_integration_tests::faults::{damage, without_unnamed_files};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{self, cache_dir, ebb};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::archives::Item::File;
use super::archives::{docker_archive, saved, tar};
use super::{add, cache_files, outcome, unpack};

fn listing() -> Vec<Value> {
    serde_json::from_str(&output_of(&mut ebb("image ls --json"))).unwrap()
}

#[test]
fn an_image_is_identified_by_its_contents_and_is_converted_once() {
    let bytes = tar(&[("file", File(&vec![1; 32 << 20]))]);
    let source = saved(&bytes);
    let copy = saved(&bytes);
    let racers =
        [&source, &copy, &source].map(|file| Running::start(ebb("image add").arg(file.path())));
    let ended = racers.map(Running::wait);
    assert!(
        ended.iter().all(|one| one.status == Some(0) && one.stdout == ended[0].stdout),
        "{ended:?}"
    );
    assert_eq!(
        ended.iter().filter(|one| one.stderr.contains("converting")).count(),
        1,
        "{ended:?}"
    );

    let piped = outcome(
        Command::new("sh")
            .arg("-c")
            .arg("cat \"$1\" | \"$0\" image add /dev/stdin")
            .arg(product::binary())
            .arg(copy.path())
            .env("EBB_CACHE_DIR", cache_dir()),
    );
    assert_eq!(
        (piped.stdout.trim_end(), &*piped.stderr, listing().len()),
        (ended[0].stdout.trim_end(), "", 1)
    );

    fs::write(&source, tar(&[("file", File(&vec![2; 32 << 20]))])).unwrap();
    assert_ne!(add(source.path()).to_str(), Some(ended[0].stdout.trim_end()));
}

#[test]
fn a_prune_keeps_images_that_are_in_use_or_recent_and_unrelated_files() {
    let folder = tempfile::tempdir().unwrap();
    let [used, idle] = ["used", "idle\x1b[2J"].map(|name| {
        fs::write(folder.path().join(name), tar(&[(name, File(b""))])).unwrap();
        add(&folder.path().join(name))
    });
    fs::write(cache_dir().join("notes.json"), "").unwrap();
    let guest = fs::File::open(&used).unwrap();
    guest.lock_shared().unwrap();
    let table = output_of(&mut ebb("image ls"));
    assert!(table.contains("in use") && table.contains("idle [2J"), "{table}");

    output_of(&mut ebb("image prune --keep 1h"));
    assert_eq!(listing().len(), 2);
    assert!(output_of(&mut ebb("image prune")).contains("idle [2J"));
    assert!(used.exists() && !idle.exists());
    guest.unlock().unwrap();
    output_of(&mut ebb("image prune"));
    assert_eq!(cache_files(), ["json"]);
}

#[test]
fn a_cache_over_its_limit_evicts_the_least_recently_used_and_nothing_that_is_in_use() {
    let sources = [1, 2, 3, 4, 5].map(|byte| saved(&tar(&[("file", File(&vec![byte; 3 << 20]))])));
    // Only a source that has not changed lately gets a stamp, which must go with its image.
    std::thread::sleep(std::time::Duration::from_secs(3));
    let add_within = |index: usize, limit| {
        let mut add = ebb("image add");
        let path = output_of(add.arg(sources[index].path()).env("EBB_CACHE_LIMIT", limit));
        std::path::PathBuf::from(path.trim_end())
    };
    let [in_use, reused, oldest] = [0, 1, 2].map(|index| add_within(index, "10M"));
    let guest = fs::File::open(&in_use).unwrap();
    guest.lock_shared().unwrap();
    add_within(1, "10M");
    let newest = add_within(3, "10M");
    assert_eq!(
        [&in_use, &reused, &oldest, &newest].map(|path| path.exists()),
        [true, true, false, true]
    );

    let larger_than_the_limit = add_within(4, "1M");
    assert!(larger_than_the_limit.exists() && in_use.exists());
    assert_eq!(listing().len(), 2);
    assert_eq!(cache_files().iter().filter(|kind| *kind == "stamp").count(), 2);

    let ended = outcome(ebb("image ls").env("EBB_CACHE_LIMIT", "much"));
    assert!(ended.status == Some(1) && ended.stderr.contains("EBB_CACHE_LIMIT"), "{ended:?}");
}

#[test]
fn a_conversion_that_is_interrupted_or_cannot_write_leaves_nothing() {
    let bytes = tar(&[("file", File(&vec![1; 4 << 20]))]);
    for (signal, status, message) in
        [(Signal::INT, Some(130), "interrupted"), (Signal::KILL, None, "")]
    {
        let mut child = ebb("image add /dev/stdin")
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = child.stdin.take().unwrap();
        input.write_all(&bytes[..2 << 20]).unwrap();
        kill_process(Pid::from_child(&child), signal).unwrap();
        eventually("it to end", || child.try_wait().unwrap(), Option::is_some);
        let ended = child.wait_with_output().unwrap();
        assert!(
            ended.status.code() == status
                && String::from_utf8_lossy(&ended.stderr).contains(message),
            "{ended:?}"
        );
        assert_eq!(cache_files(), [""; 0]);
    }

    let source = saved(&bytes);
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "ulimit -f 1000; exec \"$0\" image add \"$1\""])
        .arg(product::binary())
        .arg(source.path());
    let ended = outcome(limited.env("EBB_CACHE_DIR", cache_dir()));
    assert!(
        ended.status == Some(1) && ended.stderr.contains("cannot write to the image cache"),
        "{ended:?}"
    );
    assert_eq!(cache_files(), [""; 0]);
}

#[test]
fn a_damaged_entry_is_made_again_and_one_without_checksums_is_used() {
    let layer = tar(&[("file", File(&vec![1; 1 << 20]))]);
    let archive = docker_archive(&[layer], |config| config["config"]["User"] = "nobody".into());
    let source = saved(&archive);
    let image = add(source.path());
    let record = image.with_extension("json");
    let whole = fs::read(&image).unwrap();
    let is_converted = || {
        let ended = outcome(ebb("image add").arg(source.path()));
        assert!(ended.status == Some(0) && fs::read(&image).unwrap() == whole, "{ended:?}");
        assert!(fs::read_to_string(&record).unwrap().contains("nobody"));
        ended.stderr.contains("converting")
    };
    assert!(!is_converted());

    damage(&image, 512 << 10);
    assert!(is_converted());
    fs::write(&image, &whole[..4096]).unwrap();
    assert!(is_converted());
    fs::write(&record, fs::read_to_string(&record).unwrap().replace("nobody", "root")).unwrap();
    assert!(is_converted());
    assert!(!is_converted());

    let mut json: Value = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
    json.as_object_mut().unwrap().remove("checksums").unwrap();
    fs::write(&record, json.to_string()).unwrap();
    assert!(!is_converted());
}

#[test]
fn the_cache_works_on_a_file_system_without_o_tmpfile() {
    let source = saved(&tar(&[("file", File(b"contents"))]));
    let image = output_of(without_unnamed_files(ebb("image add").arg(source.path())));
    let files = unpack(image.trim_end().as_ref());
    assert_eq!(fs::read(files.path().join("root/file")).unwrap(), b"contents");
    assert_eq!(cache_files(), ["erofs", "json"]);
}
