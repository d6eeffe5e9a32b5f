//! The platforms that images are built for, and which of them suits a guest best.

use serde::Deserialize;

#[derive(Clone, Default, Deserialize)]
pub struct Platform {
    pub os: Option<String>,
    pub architecture: Option<String>,
    pub variant: Option<String>,
}

/// The platforms that a guest can run, the best first. A lower level of amd64 runs on more hosts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Amd64 { level: u8 },
    I386,
}

impl Platform {
    /// `None` if a guest cannot run it. What is not stated is taken to fit.
    pub fn fit(&self) -> Option<Fit> {
        let level = match self.variant.as_deref().unwrap_or_default() {
            "" => 1,
            variant => variant.trim_start_matches('v').parse().unwrap_or(u8::MAX),
        };
        match (
            self.os.as_deref().unwrap_or_default(),
            self.architecture.as_deref().unwrap_or_default(),
        ) {
            ("linux" | "", "amd64" | "x86_64" | "") => Some(Fit::Amd64 { level }),
            ("linux" | "", "386") => Some(Fit::I386),
            _ => None,
        }
    }

    /// BuildKit lists its attestations under this platform.
    pub fn is_unknown(&self) -> bool {
        self.architecture.as_deref() == Some("unknown")
    }

    pub fn name(&self) -> String {
        let [os, architecture] =
            [&self.os, &self.architecture].map(|part| part.as_deref().unwrap_or_default());
        format!("{os:.32}/{architecture:.32}")
    }
}
