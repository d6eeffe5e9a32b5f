//! The config file of `ebb host`: weights, minimums and exclusions for other VMMs' guests, by name.

use std::str::FromStr;

use anyhow::anyhow;
use ebb_units::Size;
use glob::Pattern;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use unicode_normalization::UnicodeNormalization;

/// The same limit as for `ebb run --weight`.
const MAX_WEIGHT: u32 = 10_000;

/// The rules of a config file. The first that matches a guest applies to it.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    #[serde(default)]
    guest: Vec<Rule>,
}

/// One `[[guest]]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Rule {
    #[serde(deserialize_with = "parsed")]
    name: Pattern,
    #[serde(default = "default_weight", deserialize_with = "weight")]
    pub weight: u32,
    #[serde(default, deserialize_with = "parsed")]
    pub min_memory: Size,
    #[serde(default)]
    pub exclude: bool,
}

impl Default for Rule {
    fn default() -> Self {
        Self {
            name: Pattern::default(),
            weight: default_weight(),
            min_memory: Size(0),
            exclude: false,
        }
    }
}

fn default_weight() -> u32 {
    1
}

fn weight<'a, D: Deserializer<'a>>(input: D) -> Result<u32, D::Error> {
    match i64::deserialize(input)?.try_into() {
        Ok(weight @ 1..=MAX_WEIGHT) => Ok(weight),
        _ => Err(Error::custom(format!("a weight is from 1 to {MAX_WEIGHT}"))),
    }
}

/// Parses a string after normalising it to NFC, so that an accent matches however it is encoded.
fn parsed<'a, D: Deserializer<'a>, T: FromStr<Err: std::fmt::Display>>(
    input: D,
) -> Result<T, D::Error> {
    String::deserialize(input)?.nfc().collect::<String>().parse().map_err(Error::custom)
}

impl FromStr for Rules {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        toml::from_str(text).map_err(|error: toml::de::Error| {
            let before = error.span().map_or(0, |span| span.start);
            let line = text.bytes().take(before).filter(|&byte| byte == b'\n').count() + 1;
            anyhow!("line {line}: {}", error.message().replace(char::is_control, " "))
        })
    }
}

impl Rules {
    /// The rule for a guest that has any of these names.
    pub(super) fn find(&self, names: &[&str]) -> Rule {
        let matches = |rule: &&Rule| {
            names.iter().any(|name| rule.name.matches(&name.nfc().collect::<String>()))
        };
        self.guest.iter().find(matches).cloned().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_applies() {
        let text = "[[guest]]\nname = 'db-old'\nexclude = true\n[[guest]]\nname = 'db-*'\nweight = 3\nmin-memory = '1G'";
        let rules: Rules = text.parse().unwrap();
        let found = ["db-old", "db-1", "web"].map(|name| rules.find(&[name]));
        assert_eq!(
            found.map(|rule| (rule.exclude, rule.weight, rule.min_memory)),
            [(true, 1, Size(0)), (false, 3, Size::mib(1024)), (false, 1, Size(0))]
        );
    }

    #[test]
    fn an_accent_matches_however_it_is_encoded() {
        let rules: Rules = "[[guest]]\nname = 'we\u{301}b'\nexclude = true".parse().unwrap();
        assert!(rules.find(&["w\u{e9}b"]).exclude && rules.find(&["we\u{301}b"]).exclude);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (line, cause) in [
            ("wieght = 3", "wieght"),
            ("weight = 0", "from 1 to"),
            ("min-memory = 'lots'", "size"),
            ("exclude = 'yes'", "boolean"),
        ] {
            let error =
                format!("[[guest]]\nname = 'a'\n{line}").parse::<Rules>().unwrap_err().to_string();
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
    }
}
