//! A program for a test's guest. `kexec KERNEL INITRAMFS COMMAND_LINE` starts that kernel in place
//! of the running one.

use std::ffi::CString;
use std::fs::File;
use std::io::Error;
use std::os::fd::AsRawFd;

fn main() {
    let [_, kernel, initramfs, line] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: kexec KERNEL INITRAMFS COMMAND_LINE");
    };
    let files = [kernel, initramfs].map(|path| File::open(path).unwrap());
    let [kernel, initramfs] = files.each_ref().map(AsRawFd::as_raw_fd);
    let line = CString::new(line.as_str()).unwrap();
    // SAFETY: the only pointer is to `line`, which outlives the call, and the length is that of the
    // string with its closing zero.
    let status = unsafe {
        libc::syscall(
            libc::SYS_kexec_file_load,
            kernel,
            initramfs,
            line.count_bytes() + 1,
            line.as_ptr(),
            0usize,
        )
    };
    assert_eq!(status, 0, "{}", Error::last_os_error());
    // SAFETY: `reboot` takes no pointer.
    unsafe { libc::reboot(libc::RB_KEXEC) };
    panic!("{}", Error::last_os_error());
}
