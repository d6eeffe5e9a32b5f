//! The versions of the protocol, and what an init of each can do.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

/// The version of the protocol that an init speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(u32);

/// Something that an init of version 1 cannot do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// Acting on [`Setup::seed`](crate::Setup::seed).
    Reseed,
    /// Unmounting the guest's disks before it powers off.
    UnmountDisks,
    /// Sending [`Reply::HasCommand`](crate::Reply::HasCommand) and
    /// [`Reply::Ended`](crate::Reply::Ended).
    ReportEnding,
    /// Acting on [`Request::Kill`](crate::Request::Kill).
    Kill,
    /// Acting on [`Request::Stop`](crate::Request::Stop).
    StopGrace,
    /// Acting on [`Request::CopyIn`](crate::Request::CopyIn) and
    /// [`Request::CopyOut`](crate::Request::CopyOut).
    Copy,
    /// Acting on [`Run::is_detached`](crate::Run::is_detached).
    Detach,
    /// Acting on [`Setup::macs`](crate::Setup::macs).
    ChangeMac,
    /// [`Request::DropBehind`](crate::Request::DropBehind).
    DropBehind,
}

impl Feature {
    fn first_version(self) -> u32 {
        match self {
            Self::Reseed | Self::UnmountDisks | Self::ReportEnding | Self::Kill => 2,
            Self::StopGrace | Self::Copy | Self::Detach => 3,
            Self::ChangeMac | Self::DropBehind => 4,
        }
    }

    /// Describes the feature, in words that follow "cannot" in an error.
    fn action(self) -> &'static str {
        match self {
            Self::Reseed => "reseed the kernel's random numbers",
            Self::UnmountDisks => "unmount the disks before it powers off",
            Self::ReportEnding => "say how a saved command has ended",
            Self::Kill => "end the guest's processes at once",
            Self::StopGrace => "give a job more than 10 s to end",
            Self::Copy => "copy files",
            Self::Detach => "run a command in the background",
            Self::ChangeMac => "give a clone its own MAC address",
            Self::DropBehind => "keep its page cache from growing",
        }
    }
}

impl Version {
    /// The version of the init in this release.
    pub const CURRENT: Self = Self(4);

    /// The version with this number. The error is a message for the user.
    pub fn from_number(number: u32) -> Result<Self, String> {
        let newest = Self::CURRENT.0;
        if !(1..=newest).contains(&number) {
            return Err(format!(
                "its init has protocol version {number}, and this ebb knows 1 to {newest}; upgrade ebb"
            ));
        }
        Ok(Self(number))
    }

    /// The number that snapshots record.
    pub fn number(self) -> u32 {
        self.0
    }

    /// Whether an init of this version has the feature.
    pub fn has(self, feature: Feature) -> bool {
        self.0 >= feature.first_version()
    }

    /// Checks that an init of this version has all of `features`. The error tells the user which
    /// it lacks, and how to get them.
    pub fn require(self, features: &[Feature]) -> Result<(), String> {
        let missing = features.iter().filter(|&&feature| !self.has(feature));
        let actions: Vec<_> = missing.map(|feature| feature.action()).collect();
        if actions.is_empty() {
            return Ok(());
        }
        Err(format!(
            "the snapshot's init is from an older ebb, and cannot {}; save a guest that has booted under this release",
            actions.join(", or ")
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_init_is_told_apart_by_what_it_cannot_do() {
        let needed = [Feature::Reseed, Feature::ReportEnding];
        assert_eq!(Version::CURRENT.require(&needed), Ok(()));
        let old = Version::from_number(1).unwrap();
        assert_eq!(old.require(&[]), Ok(()));
        let message = old.require(&needed).unwrap_err();
        assert!(message.contains("cannot reseed the kernel's random numbers, or say how"));
    }

    #[test]
    fn an_init_from_a_later_release_is_refused() {
        let next = Version::CURRENT.number() + 1;
        assert!(Version::from_number(next).unwrap_err().contains("upgrade ebb"));
        assert!(Version::from_number(0).is_err());
    }
}
