//! A root file system in which Debian's systemd is the first process.

use super::{Root, SERVE};

/// What the packages' own scripts would have done, which are not run when they are unpacked.
const CONFIGURE: &str = "chmod 755 /run; chmod 4755 /usr/bin/sudo; chmod 644 /etc/systemd/system/lab-shell.service
    cp /usr/share/base-passwd/passwd.master /etc/passwd; cp /usr/share/base-passwd/group.master /etc/group
    cd /etc/pam.d; for kind in auth account password; do echo $kind required pam_permit.so >common-$kind; done
    printf 'session required pam_permit.so\\nsession optional pam_systemd.so\\n' >common-session
    echo session required pam_permit.so >common-session-noninteractive
    echo lab >/etc/hostname; echo 127.0.0.1 localhost lab >/etc/hosts; : >/etc/machine-id; : >/var/lib/dpkg/status
    rmdir /var/run; ln -s /run /var/run; echo LANG=C.UTF-8 >/etc/default/locale; echo kvm:x:106: >>/etc/group
    systemctl -q enable lab-shell; systemctl -q mask serial-getty@ttyS0 getty-static ldconfig";

const SHELL_UNIT: &str = "[Unit]
After=dbus.socket systemd-logind.service
[Service]
ExecStart=/bin/sh -c 'stty raw -echo; exec /serve'
StandardInput=tty
Environment=HOME=/root
[Install]
WantedBy=multi-user.target
";

impl Root {
    /// Makes this a Debian that boots under systemd, and serves its [`Shell`](super::Shell) from a
    /// unit. `script` runs before systemd does. Such a root works only as a disk image.
    pub fn boot_systemd(&mut self, script: &str) {
        self.base = Some("systemd");
        self.add("/serve", SERVE);
        self.add("/etc/systemd/system/lab-shell.service", SHELL_UNIT);
        self.add("/before-systemd", format!("{CONFIGURE}\n{script}"));
    }
}
