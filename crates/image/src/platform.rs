//! The platforms that images are built for, and which of them suits a guest best.

use serde::Deserialize;

#[derive(Clone, Default, Deserialize)]
pub struct Platform {
    pub os: Option<String>,
    pub architecture: Option<String>,
    pub variant: Option<String>,
}

/// The architectures that a guest can run, in order of preference. A lower microarchitecture level
/// of amd64 is preferred, because it runs on more hosts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Architecture {
    Amd64 { level: u8 },
    I386,
}

impl Platform {
    /// Returns `None` if a guest cannot run the platform. A missing field is assumed to match.
    pub fn runnable_architecture(&self) -> Option<Architecture> {
        let level = match self.variant.as_deref().unwrap_or_default() {
            "" => 1,
            variant => variant.trim_start_matches('v').parse().unwrap_or(u8::MAX),
        };
        match (
            self.os.as_deref().unwrap_or_default(),
            self.architecture.as_deref().unwrap_or_default(),
        ) {
            ("linux" | "", "amd64" | "x86_64" | "") => Some(Architecture::Amd64 { level }),
            ("linux" | "", "386") => Some(Architecture::I386),
            _ => None,
        }
    }

    /// Whether this is the platform `unknown`, under which BuildKit lists its attestations.
    pub fn is_unknown(&self) -> bool {
        self.architecture.as_deref() == Some("unknown")
    }

    pub fn name(&self) -> String {
        let [os, architecture] =
            [&self.os, &self.architecture].map(|part| part.as_deref().unwrap_or_default());
        format!("{os:.32}/{architecture:.32}")
    }
}
