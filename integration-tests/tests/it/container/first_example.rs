//! The README's first example, on bzip2's source, with a Debian mirror on another machine.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use ebb_integration_tests::environment::checkout;
use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::{Running, shell};

use super::provide_packages;
use crate::user::{as_user, log_in, outcome};
use crate::user_network::servers;

const README: &str = include_str!("../../../../README.md");
/// This stands in for the example's image, which is in a registry. It has gcc, and lacks make.
const IMAGE: &str = "/debian.tar";

#[test]
fn lab_the_readmes_first_example_installs_a_package_and_builds_and_tests_a_shared_project() {
    let prepare = |lab: &mut lab::Lab| {
        lab.root.install_kernel(lab.root.kernel());
        provide_packages(lab, "apt", "lto1 *lto-dump* lib*san.*", IMAGE);
        let files = tempfile::NamedTempFile::new().unwrap();
        let folder = checkout().join("target/lab");
        shell(&format!(
            "tar -cf '{}' -C '{}' project mirror",
            files.path().display(),
            folder.display()
        ));
        lab.root.add("/files.tar", fs::read(files).unwrap());
        lab.root.add_program("/sbin/ip", &lab::program("ip"));
        lab.root.add_modules(&["veth"]);
        lab.disk_mib = Some(8192);
    };
    lab::inside_with(prepare, || {
        log_in();
        servers::start();
        host::change(&format!(
            "tar -xf /files.tar -C /home; chown -R 1000:36 /home/project
             mkdir /image; cd /image; tar -xf {IMAGE}
             printf 'root:x:0:0::/root:/bin/sh\\n_apt:x:42:42::/:/bin/sh\\n' >etc/passwd; echo root:x:0: >etc/group
             echo 'deb [trusted=yes] http://mirror.test ./' >etc/apt/sources.list
             mkdir -p var/lib/apt/lists/partial var/cache/apt/archives/partial"
        ));
        let serve = "netns exec other httpd -f -h /home/mirror";
        let _mirror = Running::start(Command::new("/sbin/ip").args(serve.split(' ')));

        let example = README.split("```sh\n").nth(1).unwrap().split("\n```").next().unwrap();
        assert!(example.starts_with("ebb run ") && example.contains(" debian:12 "), "{example}");
        let user = as_user("");
        let mut command = Command::new("sh");
        command.args(["-c", &example.replace("debian:12", "/image")]).current_dir("/home/project");
        command.envs(user.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let ended = outcome(command.uid(1000).gid(36));
        assert!(ended.status == Some(0) && ended.stdout.contains("Setting up make"), "{ended:?}");

        let project = Path::new("/home/project");
        assert!(
            fs::read(project.join("sample1.tst")).unwrap()
                == fs::read(project.join("sample1.ref")).unwrap()
        );
        assert_eq!(project.join("bzip2").metadata().unwrap().mode() & 0o777, 0o755);
        assert_eq!(shell("find /home/project ! -user 1000 -o ! -group 36"), "");
    });
}
