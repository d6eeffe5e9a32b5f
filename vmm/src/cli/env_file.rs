//! The file of `--env-file`, in Docker's format.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, ensure};

/// Returns each `NAME=VALUE` or `NAME` of the file.
pub fn read(path: &Path) -> anyhow::Result<Vec<OsString>> {
    let variables = ebb_control::config::read_text(path).and_then(|text| parse(&text));
    variables.with_context(|| format!("cannot use the --env-file {path:?}"))
}

fn parse(text: &str) -> anyhow::Result<Vec<OsString>> {
    let mut variables = Vec::new();
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        // A value is taken as it stands, with its quotes and its spaces.
        let line = if line.contains('=') { line } else { line.trim_end() };
        let name = line.split('=').next().unwrap_or_default();
        ensure!(!line.contains('\0'), "line {number} has a NUL byte; save the file as UTF-8");
        // The message quotes nothing, since a broken line may be part of a secret.
        ensure!(
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic()),
            "line {number} does not start with a variable's name; write NAME=VALUE, with no `export` and no space before the `=`"
        );
        variables.push(line.into());
    }
    Ok(variables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_literal_and_comments_and_line_ends_are_not_part_of_them() {
        let variables = parse("# a=1\r\n\n  A=\"x y\" # z \r\nB \nC=\rD=a=b").unwrap();
        assert_eq!(variables, ["A=\"x y\" # z ", "B", "C=", "D=a=b"]);
    }

    #[test]
    fn a_line_without_a_name_is_refused_by_its_number() {
        for line in ["export A=1", "A = 1", "=1", "A\u{a0}=1", "A=\0"] {
            let error = parse(&format!("B=1\r\n{line}")).unwrap_err().to_string();
            assert!(error.starts_with("line 2 "), "{line}: {error}");
        }
    }
}
