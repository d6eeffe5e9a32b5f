//! The Debian package, and the licences of what goes into it.

use std::process::Command;
use std::sync::LazyLock;

use ebb_integration_tests::environment::checkout;
use ebb_integration_tests::lab::program;
use ebb_integration_tests::process::{output_of, shell};
use ebb_integration_tests::product::{self, outside_cargo};

/// The licences that a dependency may have. None requires more than keeping its notice.
const ALLOWED: [&str; 10] = [
    "0BSD",
    "Apache-2.0",
    "MIT",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "ISC",
    "NCSA",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
];

/// The bytes of the package.
pub static PACKAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let mut script = Command::new(checkout().join("packaging/build-deb"));
    std::fs::read(output_of(outside_cargo(script.arg(folder.path()))).trim_end()).unwrap()
});

fn is_allowed(licence: &str) -> bool {
    let expression = spdx::Expression::parse_mode(licence, spdx::ParseMode::LAX);
    expression.is_ok_and(|all| {
        all.evaluate(|one| one.license.id().is_some_and(|id| ALLOWED.contains(&id.name)))
    })
}

#[test]
fn every_dependency_has_a_permissive_licence() {
    assert!(is_allowed("GPL-2.0 OR MIT") && !is_allowed("MIT AND GPL-2.0") && !is_allowed(""));
    let metadata = product::cargo_metadata();
    let packages = metadata["packages"].as_array().unwrap();
    assert!(packages.len() > 100);
    for package in packages {
        let licence = package["license"].as_str().unwrap_or_default();
        assert!(is_allowed(licence), "{} is under {licence:?}", package["name"]);
    }
}

#[test]
fn the_package_has_a_working_binary_its_documents_and_units_that_systemd_accepts() {
    let folder = tempfile::tempdir().unwrap();
    let package = folder.path().join("ebb.deb");
    std::fs::write(&package, &*PACKAGE).unwrap();
    let root = folder.path().join("root");
    output_of(Command::new("dpkg-deb").arg("-x").arg(&package).arg(&root));
    assert!(
        output_of(Command::new("dpkg-deb").arg("-f").arg(&package).arg("Built-Using"))
            .contains("glibc")
    );

    let in_root = |script: &str| shell(&format!("cd '{}'; {script}", root.display()));
    assert!(in_root("usr/bin/ebb --version").starts_with("ebb "));
    assert!(in_root("usr/lib/ebb/firecracker --version").starts_with("Firecracker v1."));
    assert!(in_root("ldd usr/lib/ebb/firecracker").contains("statically linked"));
    for (file, text) in [
        ("man/man1/ebb.1.gz", "ebb\\-host"),
        ("man/man1/ebb-run.1.gz", "\\-\\-min\\-memory"),
        ("bash-completion/completions/ebb", "--dry-run"),
        ("zsh/vendor-completions/_ebb", "--dry-run"),
        ("fish/vendor_completions.d/ebb.fish", "dry-run"),
        ("ebb/dashboards/grafana/fleet.json", "ebb_guest_resident_bytes"),
        ("ebb/dashboards/prometheus/rules.yml", "alert:"),
        ("doc/ebb/third-party-licences.gz", "==== virtio-drivers"),
    ] {
        assert!(in_root(&format!("zcat -f usr/share/{file}")).contains(text), "{file}");
    }
    // `systemd-analyze verify` checks that a unit's program exists. The package is only unpacked,
    // so the units are first pointed at the unpacked binary.
    let complaints = in_root(&format!(
        "cd usr/lib/systemd/system; sed -i \"s|/usr/bin/ebb|{}/usr/bin/ebb|\" *.service
         '{}' verify --man=no ./ebb.slice ./ebb-host.service ./ebb-guest@db.service 2>&1",
        root.display(),
        program("systemd-analyze").display()
    ));
    assert!(!complaints.contains("ebb"), "{complaints}");
}
