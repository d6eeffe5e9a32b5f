//! Kernels for `--image`: Debian packages, and the errors for an unsuitable kernel.

use std::fs;
use std::path::Path;
use std::process::Command;

use ebb_integration_tests::faults::damage;
use ebb_integration_tests::lab::Kernel;
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::{cache_dir, ebb};
use tempfile::{NamedTempFile, TempDir};

use super::{cache_files, outcome};
use crate::bad_input::refuses;

/// The part of a kernel's package that guests need, without the files whose names start with one of
/// `left_out`.
fn unpacked(kernel: Kernel, left_out: &[&str]) -> TempDir {
    let tree = tempfile::tempdir().unwrap();
    for (inside, outside) in kernel.files_for_images() {
        let name = inside.file_name().unwrap().to_str().unwrap();
        if !left_out.iter().any(|prefix| name.starts_with(prefix)) {
            fs::create_dir_all(tree.path().join(&inside).parent().unwrap()).unwrap();
            fs::copy(outside, tree.path().join(&inside)).unwrap();
        }
    }
    tree
}

/// The files of [`unpacked`], packed by `dpkg-deb`.
pub fn package(kernel: Kernel, compression: &str, left_out: &[&str]) -> NamedTempFile {
    let tree = unpacked(kernel, left_out);
    let control = "Package: linux-image-test\nVersion: 1\nArchitecture: amd64\nMaintainer: ebb\n\
        Depends: kmod, linux-image-6.12.9-cloud-amd64 (= 6.12.9-1)\nDescription: a kernel\n";
    fs::create_dir(tree.path().join("DEBIAN")).unwrap();
    fs::write(tree.path().join("DEBIAN/control"), control).unwrap();
    let package = NamedTempFile::new().unwrap();
    let mut dpkg = Command::new("dpkg-deb");
    dpkg.args(["--nocheck", "-z1", "-Z", compression, "--build"]);
    output_of(dpkg.arg(tree.path()).arg(package.path()));
    package
}

/// What `ebb doctor` says of a kernel, with its remedy.
fn diagnosis(kernel: &Path) -> String {
    let report = outcome(ebb("doctor").env("EBB_KERNEL", kernel)).stdout;
    let lines: Vec<_> = report.lines().skip_while(|line| !line.contains("  kernel  ")).collect();
    lines.join("\n")
}

#[test]
fn a_package_is_unpacked_once_and_again_if_its_copy_is_damaged() {
    for (kernel, compression) in [(Kernel::Cloud, "xz"), (Kernel::Generic, "zstd")] {
        let package = package(kernel, compression, &[]);
        let is_unpacked = || {
            let ended = outcome(ebb("run --image /dev/null --kernel").arg(package.path()));
            assert!(ended.stderr.contains("cannot use the image"), "{ended:?}");
            ended.stderr.contains("ebb: unpacking the kernel")
        };
        assert_eq!([is_unpacked(), is_unpacked()], [true, false]);
        let paths = fs::read_dir(cache_dir()).unwrap().map(|entry| entry.unwrap().path());
        let copies: Vec<_> = paths.filter(|path| path.extension().unwrap() == "kernel").collect();
        damage(&copies[0], 1 << 20);
        assert_eq!([is_unpacked(), is_unpacked()], [true, false]);
        assert!(diagnosis(package.path()).starts_with("ok "));

        output_of(&mut ebb("image prune --keep 1h"));
        assert_eq!(cache_files(), ["kernel", "table"]);
        output_of(&mut ebb("image prune"));
        assert_eq!(cache_files(), ["table"]);
    }
}

#[test]
fn an_unsuitable_kernel_is_refused_with_all_that_it_lacks_and_the_package_to_get() {
    let vmlinuz =
        |tree: &TempDir| tree.path().join("boot").join(Kernel::Cloud.path().file_name().unwrap());
    let without_drivers = unpacked(Kernel::Cloud, &["virtio_mmio", "virtio_pmem"]);
    let without_dax = unpacked(Kernel::Cloud, &[]);
    let config = vmlinuz(&without_dax).to_str().unwrap().replace("vmlinuz-", "config-");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("CONFIG_FS_DAX=y", ""))
        .unwrap();
    let metapackage = package(Kernel::Cloud, "none", &[""]);
    let without_erofs = package(Kernel::Cloud, "none", &["erofs"]);
    let truncated = package(Kernel::Cloud, "gzip", &[]);
    truncated.as_file().set_len(1 << 20).unwrap();

    let get = "linux-image-cloud-amd64";
    for (kernel, cause, remedy) in [
        (&*vmlinuz(&without_drivers), "lacks the drivers virtio_mmio, virtio_pmem", get),
        (&vmlinuz(&without_dax), "without CONFIG_FS_DAX", get),
        (metapackage.path(), "holds no kernel", "\"linux-image-6.12.9-cloud-amd64\""),
        (without_erofs.path(), "lacks the driver erofs", get),
        (truncated.path(), "is damaged", "download it again"),
        ("/no/such/kernel".as_ref(), "No such file", "EBB_KERNEL"),
    ] {
        let ended = outcome(ebb("run --image /dev/null -- true").env("EBB_KERNEL", kernel));
        assert_eq!(ended.status, Some(125));
        for text in [ended.stderr, diagnosis(kernel)] {
            assert!(text.contains(cause) && text.contains(remedy), "{text}");
        }
    }
}

#[test]
fn a_guest_that_runs_no_image_boots_the_kernel_of_a_package() {
    let package = package(Kernel::Cloud, "none", &[]);
    // The loader reports too little memory only after it has read the kernel's header.
    refuses(ebb("run --memory 16M --kernel").arg(package.path()), 1, &["--memory"]);
}
