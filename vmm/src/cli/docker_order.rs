//! Docker's order of arguments: `run [FLAGS] IMAGE [COMMAND...]` and `exec [FLAGS] NAME COMMAND...`.

use std::ffi::OsString;

use clap::error::ErrorKind;

/// Rewrites arguments that are in Docker's order to have `--image` and `--`. Others are returned as
/// they are.
pub fn rewrite(mut parser: clap::Command, mut arguments: Vec<OsString>) -> Vec<OsString> {
    let is_run = match arguments.get(1).and_then(|word| word.to_str()) {
        Some("run") => true,
        Some("exec") => false,
        _ => return arguments,
    };
    let mut is_unexpected = |last: usize| {
        let parsed = parser.try_get_matches_from_mut(&arguments[..=last]);
        parsed.is_err_and(|error| error.kind() == ErrorKind::UnknownArgument)
    };
    // The parser finds the first word that is neither a flag nor a flag's value.
    let words = (2..arguments.len()).take_while(|&index| arguments[index] != "--");
    let first = words.last().filter(|&last| is_unexpected(last));
    let Some(index) = first.and_then(|last| (2..=last).find(|&index| is_unexpected(index))) else {
        return arguments;
    };
    if arguments[index].as_encoded_bytes().starts_with(b"-") {
        return arguments;
    }
    let names_a_source = |word: &OsString| {
        let flag = word.as_encoded_bytes().split(|&byte| byte == b'=').next();
        matches!(flag, Some(b"--image" | b"--restore"))
    };
    let mut command = index;
    if is_run && !arguments[..index].iter().any(names_a_source) {
        arguments.insert(index, "--image".into());
        command += 2;
    }
    if arguments.get(command).is_some_and(|word| word != "--") {
        arguments.insert(command, "--".into());
    }
    arguments
}
