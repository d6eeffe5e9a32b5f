//! A read-only Debian image with gcc and Python, and the CI job that guests run from it.

mod guests;
mod meter;
mod setup;

use std::fs;
use std::path::{Path, PathBuf};

pub use self::guests::{Guest, Launcher};
pub use self::meter::Meter;
pub use self::setup::{GUEST_ADDRESS, GUEST_MIB, Setup, Vmm};
use crate::environment::{checkout, is_in_lab};
use crate::lab::{self, Kernel, Lab, Root};
use crate::linux;
use crate::process::shell;

/// Where a lab host has the image.
const IMAGE: &str = "/guest/debian.img";
/// The size of a lab host's disk, which is a sparse file.
const LAB_DISK_MIB: u64 = 16 << 10;

/// Large files that no job uses. The image is converted and copied many times, so they are left
/// out.
const UNUSED: &str = "usr/share/doc usr/share/locale usr/share/man usr/bin/*lto-dump* usr/lib/gcc/*/*/lto1 \
    usr/lib/*/lib*san.so* usr/lib/gcc/*/*/lib*san.a usr/lib/*/gconv";

/// The job's script, which is `/job` in the image.
pub const JOB: &str = include_str!("job.sh");

/// A script that mounts the image from pmem, and the scratch disk inside it. It first waits until
/// both devices can be opened, which is a moment after their nodes appear.
const MOUNT: &str = "until true </dev/pmem0 && true </dev/vda; do sleep 0.1; done 2>/dev/null
    mkdir /image; mount -t ext4 -o ro,dax /dev/pmem0 /image
    mount -t ext4 /dev/vda /image/work; mount --bind /dev /image/dev";

/// Returns the path of the image. The image is made from the packages that
/// `integration-tests/setup` has unpacked, and is kept until the job or the script that makes it
/// changes.
pub fn image() -> PathBuf {
    if is_in_lab() {
        return IMAGE.into();
    }
    let folder = checkout().join("target/lab");
    let script = format!(
        "cp -a '{}/debian' root; cd root
         mkdir -p bin work dev run; cp '{}' bin/busybox; cp ../job job; chmod +x job
         mkdir -p ../sources/tree; gzip -cdf usr/share/doc/zlib1g-dev/examples/zpipe.c* >../sources/zpipe.c
         find usr/lib -name '*.a' -type f -exec cp {{}} ../sources/tree \\;
         cp usr/include/*.h usr/lib/python3.*/*.py usr/lib/gcc/*/*/cc1 ../sources/tree
         rm -r {UNUSED}
         tar -cf sources.tar -C ../sources .
         {} -qt ext4 -b 4096 -O ^has_journal -d . ../image 512M
         ln -s busybox bin/sh; tar -cf ../archive --owner=0 --group=0 .",
        folder.display(),
        lab::packaged("busybox", "busybox").display(),
        lab::program("mke2fs").display(),
    );
    let image = folder.join("debian.img");
    let stamp = folder.join("debian.stamp");
    let lock = fs::File::create(folder.join("debian.lock")).unwrap();
    lock.lock().unwrap();
    if fs::read_to_string(&stamp).ok() != Some(format!("{script}{JOB}")) {
        let work = tempfile::tempdir_in(&folder).unwrap();
        fs::write(work.path().join("job"), JOB).unwrap();
        shell(&format!("cd '{}'; {script}", work.path().display()));
        fs::rename(work.path().join("image"), &image).unwrap();
        fs::rename(work.path().join("archive"), image.with_extension("tar")).unwrap();
        fs::write(stamp, format!("{script}{JOB}")).unwrap();
    }
    image
}

/// Returns the path of a tar archive of the image's files, for `--image`.
pub fn archive() -> PathBuf {
    image().with_extension("tar")
}

/// Gives a lab host a disk and the archive, and installs the host's own kernel where
/// `ebb run --image` finds it.
pub fn provide_archive(lab: &mut Lab) {
    lab.root.install_kernel(lab.root.kernel());
    lab.root.add(Path::new(IMAGE).with_extension("tar"), fs::read(archive()).unwrap());
    lab.disk_mib = Some(LAB_DISK_MIB);
}

/// A guest's initramfs, with drivers for the disks and pmem of each VMM.
pub fn root() -> Root {
    let drivers =
        ["virtio_mmio", "virtio_pci", "virtio_balloon", "virtio_blk", "nd_pmem", "virtio_pmem"];
    Root::new(Kernel::Cloud, &drivers, &["virtio_net"])
}

/// Gives a lab host a disk, the image, and what a guest boots from.
pub fn provide(lab: &mut Lab) {
    linux::provide(lab);
    lab.root.add(linux::INITRAMFS, root().archive());
    lab.root.add(IMAGE, fs::read(image()).unwrap());
    lab.root.add_program("/bin/mkfs.ext4", &lab::program("mke2fs"));
    lab.disk_mib = Some(LAB_DISK_MIB);
}

/// Makes an empty scratch disk.
fn make_scratch_disk(path: &Path) {
    let mkfs = lab::program("mkfs.ext4");
    let path = path.display();
    shell(&format!(
        "{} -qF -b 4096 -O extent,sparse_super,dir_index -N 4096 '{path}' 512M",
        mkfs.display()
    ));
}
