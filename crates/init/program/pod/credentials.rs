//! Giving a process its limits, its user, its capabilities and its seccomp filter.

use alloc::format;
use alloc::vec::Vec;

use ebb_init::pod::{Capabilities, Process, Seccomp};
use rustix::fs::{Gid, Mode, Uid};
use rustix::io::{Errno, Result};
use rustix::process::umask;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, configure_capability_in_ambient_set,
    remove_capability_from_bounding_set, set_capabilities, set_keep_capabilities, set_no_new_privs,
    set_thread_gid, set_thread_groups, set_thread_uid,
};

use crate::failure::{Explain, Outcome};

const SET_MODE_FILTER: u32 = 1;

/// Linux's `sock_fprog`.
#[repr(C)]
struct FilterProgram {
    length: u16,
    instructions: *const [u8; 8],
}

pub fn assume(process: &Process) -> Outcome<()> {
    for &(resource, rlim_cur, rlim_max) in &process.rlimits {
        // SAFETY: the call only reads the new limit.
        unsafe { nc::prlimit64(0, resource, Some(&nc::rlimit64_t { rlim_cur, rlim_max }), None) }
            .map_err(Errno::from_raw_os_error)
            .cannot(&format!("set resource limit {resource} to {rlim_cur} and {rlim_max}"))?;
    }
    umask(Mode::from_raw_mode(process.umask));
    let filter = || process.seccomp.iter().try_for_each(install).cannot("apply the seccomp filter");
    let switch = || switch_user(process).cannot("give the process its user and capabilities");
    // The filter comes last if it can, so that it need not allow the other steps. Without
    // `no_new_privs`, it takes a capability that the process is about to lose.
    if process.has_no_new_privileges {
        set_no_new_privs(true).cannot("set no_new_privs")?;
        switch().and_then(|()| filter())
    } else {
        filter().and_then(|()| switch())
    }
}

fn switch_user(process: &Process) -> Result<()> {
    let Capabilities { bounding, effective, permitted, inheritable, ambient } =
        process.capabilities;
    // The init has every capability that this kernel knows, which may be fewer than the host's does.
    let known = capabilities(None)?.permitted;
    let set = |bits| CapabilitySet::from_bits_retain(bits) & known;
    let each = |bits: u64| {
        (0..u64::BITS).map(move |bit| set(bits & 1 << bit)).filter(|one| !one.is_empty())
    };

    each(!bounding).try_for_each(remove_capability_from_bounding_set)?;
    set_keep_capabilities(true)?;
    set_thread_groups(&process.groups.iter().map(|&id| Gid::from_raw(id)).collect::<Vec<_>>())?;
    set_thread_gid(Gid::from_raw(process.gid))?;
    set_thread_uid(Uid::from_raw(process.uid))?;
    let sets = CapabilitySets {
        effective: set(effective),
        permitted: set(permitted),
        inheritable: set(inheritable),
    };
    set_capabilities(None, sets)?;
    each(ambient).try_for_each(|one| configure_capability_in_ambient_set(one, true))
}

fn install(Seccomp { program, flags }: &Seccomp) -> Result<()> {
    let length = program.len().try_into().or(Err(Errno::TOOBIG))?;
    let program = FilterProgram { length, instructions: program.as_ptr() };
    // SAFETY: the call copies that many instructions, and keeps no pointer.
    unsafe { nc::seccomp(SET_MODE_FILTER, *flags, (&raw const program).cast()) }
        .map_err(Errno::from_raw_os_error)
}
