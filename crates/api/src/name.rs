//! Guests' names.

use std::fmt;
use std::str::FromStr;

const MAX_BYTES: usize = 48;

/// A guest's name. It is safe as a file name, as a command's argument and on a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

impl Name {
    /// A name that no other running VMM has generated.
    pub fn generate() -> Self {
        Self(format!("guest-{}", std::process::id()))
    }

    /// Makes a valid name from the name that another program has given a guest. `taken` is the
    /// number of guests that already have the result; if it is not 0, the name gets a suffix such
    /// as `@2`.
    pub fn from_any(text: &str, taken: u32) -> Self {
        let suffix = if taken == 0 { String::new() } else { format!("@{}", u64::from(taken) + 1) };
        Self::with_suffix(text, &suffix)
    }

    /// The name by which the whole host knows a guest of this `user`, such as `web@alice`. `taken`
    /// is the number of that user's guests that already have the result. No user can choose a name
    /// that ends as another's do.
    pub fn of_user(&self, user: &str, taken: u32) -> Self {
        let count = if taken == 0 { String::new() } else { format!(".{}", u64::from(taken) + 1) };
        Self::with_suffix(&self.0, &format!("{count}@{user}"))
    }

    /// Whether [`Self::of_user`] can take this as a user's name.
    pub fn can_end_with(user: &str) -> bool {
        user.len() <= MAX_BYTES / 2 && user.chars().all(|c| c != '@' && is_allowed(c))
    }

    /// The name of the guest of a pod. `unique` tells it from other pods of the same name.
    pub fn of_pod(pod: &str, unique: u32) -> Self {
        Self::with_suffix(pod, &format!("-{unique:08x}"))
    }

    fn with_suffix(text: &str, suffix: &str) -> Self {
        let mut name = text
            .trim_start_matches(|c: char| !c.is_alphanumeric())
            .replace(|c| !is_allowed(c), "_");
        name.truncate(name.floor_char_boundary(MAX_BYTES - suffix.len()));
        if name.is_empty() {
            name = "guest".into();
        }
        Self(name + suffix)
    }
}

fn is_allowed(c: char) -> bool {
    c.is_alphanumeric() || "-_.@+".contains(c)
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(other) = text.chars().find(|&c| !is_allowed(c)) {
            Err(format!("a name cannot contain {other:?}; use letters, digits and - _ . @ +"))
        } else if !text.starts_with(char::is_alphanumeric) {
            Err("a name starts with a letter or a digit".into())
        } else if text.len() > MAX_BYTES {
            Err(format!("a name has at most {MAX_BYTES} bytes, and this one has {}", text.len()))
        } else {
            Ok(Self(text.into()))
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
