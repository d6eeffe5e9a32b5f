//! The `StopSignal` of an image.

/// The names of signals 1 to 31.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
    CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
/// The real-time signals as glibc numbers them, which is also how Docker reads their names.
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

/// Parses a signal's number, or its name with or without `SIG`, such as `SIGRTMIN+3`.
pub fn parse(text: &str) -> Option<i32> {
    let text = text.trim().to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let real_time = |prefix, base: i32| match name.strip_prefix(prefix)? {
        "" => Some(base),
        offset => base.checked_add(offset.parse().ok()?),
    };
    let named = || NAMES.split(' ').zip(1..).find(|&(known, _)| known == name);
    let number = named().map(|(_, number)| number).or_else(|| name.parse().ok());
    let number = number.or_else(|| real_time("RTMIN", RTMIN)).or_else(|| real_time("RTMAX", RTMAX));
    number.filter(|number| (1..=RTMAX).contains(number))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_known_by_its_name_or_its_number() {
        for (text, number) in [
            ("SIGQUIT", libc::SIGQUIT),
            ("winch", libc::SIGWINCH),
            ("SYS", libc::SIGSYS),
            ("9", libc::SIGKILL),
            ("SIGRTMIN+3", 37),
            ("RTMAX-1", 63),
        ] {
            assert_eq!(parse(text), Some(number), "{text}");
        }
        for text in ["", "0", "65", "SIG", "RTMAX+1", "STOPP"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
