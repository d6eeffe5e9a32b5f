//! What GNU tar, bsdtar, skopeo and umoci write in each of their formats, against their own
//! unpacking of it.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::process::Command;

use ebb_integration_tests::lab::program;
use ebb_integration_tests::process::{output_of, shell};
use ebb_integration_tests::{GIB, number_after};
use serde_json::{Value, json};

use super::listing::{self, Listing, as_root, assert_same};
use super::{add, unpack};

/// Makes `old`, which every format can hold, and `new`, which has all that any format can.
/// Only root can give files away, so the owners vary only when root runs the tests.
const TREES: &str = r#"
    mkdir -p old/etc old/shared; cd old
    getent passwd 0 1 >etc/passwd || true; getent group 0 8 >etc/group || true
    head -c 70000 /dev/urandom >data; : >empty; ln data etc/hard; ln -s ../data etc/link
    for n in $(seq 30); do echo $n | dd of=sparse bs=64k seek=$((n * 2)) conv=notrunc status=none; done
    truncate -s 5M sparse; truncate -s 1M hole
    if [ "$(id -u)" = 0 ]; then chown 1500:70000 data; fi
    chmod 4751 data; chmod 3775 shared; cd ..

    cp -a old new; cd new; long=$(printf '%0200d' 0)
    mkdir -p "$long/$long"; ln -s "$long/$long" "$long/link"; cp sparse "$long/sparse"; mkfifo pipe
    echo odd >"$(printf 'a\nb c')"; echo kept >shared/file; echo secret >acl; chmod 600 acl
    setfacl -m u:1:rw,u:4242:-,g:8:r,g::- acl; setfacl -m g:4243:rwx,d:u:1:rx,d:o::- shared
    setfattr -n user.binary -v 0x000a3d01 data; setfattr -n user.text -v yes shared
    touch -d '1960-01-01 00:00:00.25' empty; touch -d '2250-01-01 00:00:00.000000001' hole
    if [ "$(id -u)" = 0 ]; then chown 3000000000:3000000001 hole; fi
    cd .."#;

struct Work(tempfile::TempDir);

impl Work {
    fn new() -> Self {
        let work = Self(tempfile::tempdir().unwrap());
        work.run(TREES);
        work
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        shell(&format!("cd '{}'; umask 022; {script}", self.0.path().display()))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn folder(&self, name: &str) -> Listing {
        listing::of_folder(&self.path(name))
    }

    /// erofs-utils checks the image too.
    #[track_caller]
    fn converted(&self, name: &str) -> Listing {
        let image = add(&self.path(name));
        unpack(&image);
        listing::of_image(&image)
    }

    /// `pack` writes an archive to standard output, and `extract` is the same tool's command to
    /// unpack one.
    #[track_caller]
    fn compare(&self, pack: &str, extract: &str) {
        self.run(&format!(
            "rm -rf out; mkdir out; {pack} | cat >archive; {extract} --numeric-owner -pf archive -C out"
        ));
        let mut image = self.converted("archive");
        let mut unpacked = self.folder("out");
        // bsdtar leaves the folder that it unpacks into as it is.
        if extract.starts_with("bsdtar") {
            image.remove(".");
            unpacked.remove(".");
        }
        assert!(unpacked.contains_key("./sparse"), "{pack}");
        assert_same(&image, &unpacked, pack);
    }

    #[track_caller]
    fn compare_gnu_tar(&self, tree: &str, flags: &str) {
        // With --acls, tar removes an ACL that the archive has only as an extended attribute.
        let acls = if flags.contains("--acls") { "--acls" } else { "" };
        let extract = format!("tar -x {acls} --xattrs --xattrs-include='*'");
        self.compare(&format!("tar -C {tree} {flags} -c ."), &extract);
    }

    #[track_caller]
    fn compare_bsdtar(&self, tree: &str, flags: &str) {
        self.compare(&format!("bsdtar -C {tree} {flags} -cf - ."), "bsdtar -x");
    }

    /// Makes `layout:job` with the given commands, and unpacks it into `bundle`.
    fn build_with_umoci(&self, commands: &str) -> Listing {
        self.run(&format!(
            "umoci init --layout layout; umoci new --image layout:job; {commands}
            umoci unpack --rootless --image layout:job bundle"
        ));
        as_root(self.folder("bundle/rootfs"))
    }

    /// Two layers from `umoci repack`. Rootless, umoci keeps no owners, so every file is first made
    /// this user's.
    fn repack(&self) -> Listing {
        self.build_with_umoci(
            r#"chown -hR "$(id -u):$(id -g)" new; chmod 4751 new/data
            umoci unpack --rootless --image layout:job edit; cp -a new/. edit/rootfs
            umoci repack --refresh-bundle --image layout:job edit
            rm -r edit/rootfs/etc/hard edit/rootfs/shared/file; echo more >>edit/rootfs/acl
            umoci repack --image layout:job edit
            umoci config --image layout:job --config.workingdir /shared --config.env A=1 \
                --config.entrypoint echo --config.cmd hello"#,
        )
    }
}

#[test]
fn gnu_tar_in_each_format() {
    let work = Work::new();
    for format in ["v7", "ustar"] {
        work.compare_gnu_tar("old", &format!("--format={format}"));
    }
    for flags in ["--format=oldgnu", "--format=gnu", "--format=gnu --sparse", "--format=pax"] {
        work.compare_gnu_tar("new", flags);
    }
}

#[test]
fn gnu_tar_with_acls_as_text_and_as_extended_attributes() {
    let work = Work::new();
    for flags in ["--acls", "--acls --numeric-owner", "--xattrs", "--acls --xattrs"] {
        work.compare_gnu_tar("new", flags);
    }
    assert_same(&work.converted("archive"), &work.folder("new"), "the original files");
}

#[test]
fn gnu_tar_with_each_pax_format_of_sparse_files() {
    let work = Work::new();
    for version in ["0.0", "0.1", "1.0"] {
        work.compare_gnu_tar("new", &format!("--format=pax --sparse --sparse-version={version}"));
    }
}

#[test]
fn gnu_tar_with_a_label_or_as_an_incremental_dump() {
    let work = Work::new();
    for format in ["gnu", "pax"] {
        work.compare_gnu_tar("old", &format!("--format={format} --label=label"));
        // tar sets a folder's time too early in such an archive, unless it knows the archive's
        // kind.
        let pack = format!("tar -C old --format={format} --listed-incremental={format}.list -c .");
        work.compare(&pack, "tar -x --incremental");
    }
}

#[test]
fn gnu_tar_with_a_global_header() {
    let work = Work::new();
    work.compare_gnu_tar("old", "--format=pax --mtime=@5 --pax-option=mtime=77.5,comment=text");
    assert_eq!(work.converted("archive")["./data"].modified, (77, 500_000_000));
}

#[test]
fn bsdtar_in_each_format() {
    let work = Work::new();
    for format in ["v7tar", "ustar"] {
        work.compare_bsdtar("old", &format!("--format={format}"));
    }
    work.compare_bsdtar("old", "--format=gnutar");
    for flags in
        ["", "--options=xattrheader=LIBARCHIVE", "--options=xattrheader=SCHILY", "--format=pax"]
    {
        work.compare_bsdtar("new", flags);
    }
    assert_same(&work.converted("archive"), &work.folder("new"), "the original files");
}

#[test]
fn each_tool_with_each_compression() {
    let work = Work::new();
    for flag in ["--gzip", "--xz", "--zstd"] {
        work.compare_gnu_tar("old", flag);
    }
    // bsdtar pads what it writes to a pipe, and cannot itself read zstd that is padded.
    work.compare_bsdtar("old", "--gzip");
    work.compare_bsdtar("old", "--xz");
    work.run("bsdtar -C old --zstd -cf - . | cat >piped; bsdtar -C old --zstd -cf named .");
    for name in ["piped", "named"] {
        assert_eq!(work.converted(name), work.converted("archive"), "{name}");
    }
}

#[test]
fn compressed_archives_that_are_padded_with_zeros() {
    let work = Work::new();
    work.run("tar -C old -cf plain.tar .");
    let expected = work.converted("plain.tar");
    for program in ["gzip", "xz -0", "zstd"] {
        for zeros in [1, 10240] {
            work.run(&format!(
                "{{ head -c 9999 plain.tar | {program}; tail -c +10000 plain.tar | {program}; head -c {zeros} /dev/zero; }} >padded"
            ));
            assert_eq!(work.converted("padded"), expected, "{program} with {zeros} zeros");
        }
    }
}

/// bsdtar's own unpacking adds a second attribute with the encoded name, so these are compared with
/// the original.
#[test]
fn names_of_extended_attributes_that_the_tools_encode() {
    let work = Work::new();
    work.run("setfattr -n 'user.a=b%c é%20' -v 1 old/data; setfattr -n user.empty old/data");
    for pack in ["tar --xattrs", "bsdtar --no-read-sparse"] {
        work.run(&format!("{pack} -C old -cf archive data"));
        let found = &work.converted("archive")["./data"];
        assert_eq!(found.xattrs, work.folder("old")["./data"].xattrs, "{pack}");
    }
}

#[test]
fn owners_that_do_not_fit_in_a_header() {
    let work = Work::new();
    for pack in [
        "tar --format=gnu --owner=:2000000000 --group=:2100000000",
        "tar --format=pax --owner=:2000000000 --group=:2100000000",
        "tar --format=pax --owner=:1 --group=:1 --pax-option=uid=2000000000,gid=2100000000",
        "bsdtar --uid 2000000000 --gid 2100000000",
    ] {
        work.run(&format!("{pack} -C old -cf archive data"));
        let found = &work.converted("archive")["./data"];
        assert_eq!((found.uid, found.gid), (2_000_000_000, 2_100_000_000), "{pack}");
    }
}

#[test]
fn a_sparse_file_whose_size_does_not_fit_in_a_header() {
    let work = Work(tempfile::tempdir().unwrap());
    work.run("truncate -s 9G large; printf end >>large");
    for pack in ["tar --format=gnu --sparse", "tar --format=pax --sparse", "bsdtar"] {
        work.run(&format!("{pack} -cf archive large"));
        let image = add(&work.path("archive"));
        let report =
            output_of(Command::new(program("dump.erofs")).arg("--path=/large").arg(&image));
        assert_eq!(number_after::<u64>(&report, "Size:"), 9 * GIB + 3, "{pack}");
        // The first file's data follows the superblock's block.
        let file = std::fs::File::open(image).unwrap();
        let mut end = [0; 4];
        file.read_exact_at(&mut end, 4096 + 9 * GIB - 1).unwrap();
        assert_eq!(&end, b"\0end", "{pack}");
        assert!(file.metadata().unwrap().blocks() * 512 < 64 << 10, "{pack}");
    }
}

#[test]
fn a_folder_keeps_everything_and_its_owner_is_root_in_acls_too() {
    let work = Work::new();
    assert_same(&work.converted("new"), &as_root(work.folder("new")), "a folder");

    work.run(
        r#"mkdir mine; touch mine/file expected; setfacl -m u:0:r,g:0:w expected
        if [ "$(id -u)" = 0 ]; then chown -R 1500:1600 mine; fi
        setfacl -m "u:$(stat -c %u mine):r,g:$(stat -c %g mine):w" mine/file"#,
    );
    assert_eq!(work.converted("mine")["./file"].xattrs, work.folder("expected")["."].xattrs);
}

#[test]
fn skopeo_in_each_format() {
    let work = Work::new();
    let unpacked = work.repack();
    assert_same(&work.converted("layout"), &unpacked, "umoci's layout");
    for (number, destination) in [
        "oci:@",
        "--dest-compress-format=zstd oci:@",
        "oci-archive:@",
        "docker-archive:@:job:1",
        "dir:@",
        "--dest-compress --format=v2s2 dir:@",
        "--dest-compress --dest-compress-format=zstd dir:@",
    ]
    .iter()
    .enumerate()
    {
        let name = format!("copy-{number}");
        // skopeo compresses only the layers that are not compressed yet.
        work.run(&format!(
            "skopeo() {{ command skopeo --insecure-policy copy -q \"$@\"; }}
            [ -e plain ] || skopeo --dest-decompress oci:layout:job dir:plain; skopeo dir:plain {}",
            destination.replace('@', &name)
        ));
        assert_same(&work.converted(&name), &unpacked, destination);
    }
}

#[test]
fn an_image_that_is_packed_with_its_folder() {
    let work = Work::new();
    let unpacked = work.repack();
    work.run("mkdir -p a/b; cp -a layout a/b");
    for pack in ["tar -cf archive layout", "bsdtar -czf archive ./a/b/layout"] {
        work.run(pack);
        assert_same(&work.converted("archive"), &unpacked, pack);
    }
    assert_same(&work.converted("a"), &unpacked, "a folder around a layout");
}

#[test]
fn a_bundle_of_umoci_gives_its_root_file_system_and_its_settings() {
    let work = Work::new();
    let unpacked = work.repack();
    work.run("bsdtar --format=pax -cf outside.tar bundle; tar --xattrs --acls -C bundle -cf inside.tar .");
    for source in ["bundle", "outside.tar", "inside.tar"] {
        assert_same(&work.converted(source), &unpacked, source);
        let record = add(&work.path(source)).with_extension("json");
        let record: Value = serde_json::from_slice(&std::fs::read(record).unwrap()).unwrap();
        let settings = &record["settings"];
        assert_eq!(settings["Cmd"], json!(["echo", "hello"]));
        assert_eq!(settings["WorkingDir"], "/shared");
        assert!(settings["Env"].as_array().unwrap().contains(&json!("A=1")), "{settings}");
    }
}

#[test]
fn a_rootless_bundle_gives_the_owners_that_its_image_had() {
    let work = Work::new();
    work.build_with_umoci(
        "tar -C old --owner=:1500 --group=:70000 -cf layer.tar empty; tar -C old --owner=:0 --group=:8 -rf layer.tar hole
        umoci raw add-layer --image layout:job layer.tar",
    );
    let found = work.converted("bundle");
    let owners = ["./empty", "./hole"].map(|path| (found[path].uid, found[path].gid));
    assert_eq!(owners, [(1500, 70000), (0, 8)]);
    assert!(found.values().all(|info| info.xattrs.is_empty()), "{found:?}");
}

#[test]
fn layers_from_umoci_insert() {
    let work = Work::new();
    let mut unpacked = work.build_with_umoci(
        r#"chown -hR "$(id -u):$(id -g)" new; insert() { umoci insert --rootless --image layout:job "$@"; }
        insert new /; insert new/acl /added; insert --whiteout /data; insert --opaque old/etc /shared"#,
    );
    let found = work.converted("layout");
    // umoci gives the root the present time when a later layer changes what is in it.
    unpacked.get_mut(".").unwrap().modified = found["."].modified;
    assert!(unpacked.contains_key("./added") && !unpacked.contains_key("./shared/file"));
    assert_same(&found, &unpacked, "inserted layers");
}
