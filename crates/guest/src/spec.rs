//! `NAME[,KEY=VALUE...]`: which workload to run, and how.

use core::fmt;
use core::time::Duration;

use ebb_guest_driver::{Config, Order, Pacing, Settings, Shuffle};
use ebb_units::{ParseError, Size, parse_percentage, parse_time};

/// A workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Fill, hold, free, idle, repeat.
    Burst,
    /// Allocate, touch and free as fast as it can.
    Churn,
    /// Fill with movable pages, free a random share, idle.
    Fragment,
    /// A hot set beside cold memory.
    HotCold,
    /// Skewed access.
    Zipf,
    /// Sequential access to all of its memory, over and over.
    Stream,
    /// Drives the device's queues on command, for the benchmark.
    Probe,
    /// Fills every queue with garbage, to test the VMM.
    Flood,
}

/// A workload as the user names it, and the keys that it takes.
struct Syntax {
    name: &'static str,
    kind: Kind,
    keys: &'static [&'static str],
}

const WORKLOADS: [Syntax; 8] = [
    Syntax {
        name: "burst",
        kind: Kind::Burst,
        keys: &["size", "hold", "idle", "rounds", "linger", "cue", "pacing", "shuffle"],
    },
    Syntax {
        name: "churn",
        kind: Kind::Churn,
        keys: &["size", "time", "linger", "pacing", "shuffle"],
    },
    Syntax {
        name: "fragment",
        kind: Kind::Fragment,
        keys: &["size", "keep", "hold", "idle", "compact", "pacing", "shuffle"],
    },
    Syntax {
        name: "hotcold",
        kind: Kind::HotCold,
        keys: &[
            "size", "hot", "then", "time", "laps", "stride", "pause", "cue", "pacing", "shuffle",
        ],
    },
    Syntax {
        name: "zipf",
        kind: Kind::Zipf,
        keys: &["size", "alpha", "time", "laps", "stride", "pause", "cue", "pacing", "shuffle"],
    },
    Syntax {
        name: "stream",
        kind: Kind::Stream,
        keys: &["size", "time", "laps", "stride", "pause", "cue", "pacing", "shuffle"],
    },
    Syntax { name: "probe", kind: Kind::Probe, keys: &["size"] },
    Syntax { name: "flood", kind: Kind::Flood, keys: &[] },
];

/// A workload with its settings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spec {
    /// The workload to run.
    pub kind: Kind,
    /// How much memory the workload uses, or `None` for half of the guest's.
    pub size: Option<Size>,
    /// The size of `hotcold`'s hot set.
    pub(crate) hot: Option<Size>,
    /// The hot set of a second phase.
    pub(crate) then: Option<Size>,
    /// How much memory is accessed after each cue.
    pub(crate) stride: Option<Size>,
    /// How long `burst` and `fragment` keep their memory before they free it.
    pub(crate) hold: Duration,
    /// How long they sleep after freeing it.
    pub(crate) idle: Duration,
    /// How long the guest keeps running after the workload has finished.
    pub(crate) linger: Duration,
    /// How long a phase lasts, or zero for no limit.
    pub(crate) time: Duration,
    /// The sleep after each 512 page accesses.
    pub(crate) pause: Duration,
    /// The number of bursts, or 0 for no limit.
    pub(crate) rounds: u32,
    /// A phase ends after this many accesses for each page of the workload, or 0 for no limit.
    pub(crate) laps: u32,
    /// Whether each phase lasts until a cue, which is a newline on the console.
    pub(crate) cue: bool,
    /// The share of pages that `fragment` keeps, in parts per million.
    pub(crate) keep: u32,
    /// The exponent of `zipf`'s distribution.
    pub(crate) alpha: f64,
    /// Whether `fragment` compacts the pages that it keeps.
    pub(crate) compact: bool,
    pacing: Pacing,
    shuffle: bool,
}

/// What is wrong with a [`Spec`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum SpecError<'a> {
    #[error("there is no workload {0:?}; choose one of {names}", names = Words(&WORKLOADS.map(|syntax| syntax.name)))]
    UnknownWorkload(&'a str),
    #[error("{workload} has no key {key:?}; it takes {}", Words(keys))]
    UnknownKey { workload: &'static str, key: &'a str, keys: &'static [&'static str] },
    #[error("{key}={value:?}: {problem}")]
    Unit { key: &'a str, value: &'a str, problem: ParseError },
    #[error("{key}={value:?}: expected {expected}")]
    Value { key: &'a str, value: &'a str, expected: &'static str },
}

/// Displays a list of words with commas between them.
struct Words<'a>(&'a [&'a str]);

impl fmt::Display for Words<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = self.0.iter();
        words.next().map_or(Ok(()), |first| f.write_str(first))?;
        words.try_for_each(|word| write!(f, ", {word}"))
    }
}

impl Spec {
    /// Parses a spec. Keys that are left out take their defaults.
    pub fn parse(text: &str) -> Result<Self, SpecError<'_>> {
        let mut parts = text.split(',').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let known = WORKLOADS.into_iter().find(|syntax| syntax.name == name);
        let Syntax { name: workload, kind, keys } =
            known.ok_or(SpecError::UnknownWorkload(name))?;
        let mut spec = Self::new(kind);
        for part in parts.filter(|part| !part.is_empty()) {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            let key = key.trim_end();
            if !keys.contains(&key) {
                return Err(SpecError::UnknownKey { workload, key, keys });
            }
            spec.set(key, value.trim_start())?;
        }
        Ok(spec)
    }

    fn new(kind: Kind) -> Self {
        Self {
            kind,
            size: (kind == Kind::Probe).then_some(Size::mib(1024)),
            hot: None,
            then: None,
            stride: None,
            hold: Duration::from_secs(3),
            idle: Duration::from_secs(15),
            linger: Duration::ZERO,
            time: Duration::from_secs(if kind == Kind::Churn { 10 } else { 0 }),
            pause: Duration::from_millis(1),
            rounds: 0,
            laps: 0,
            cue: false,
            keep: 100_000,
            alpha: 0.7,
            compact: true,
            pacing: Pacing::Adaptive,
            shuffle: false,
        }
    }

    fn set<'a>(&mut self, key: &'a str, value: &'a str) -> Result<(), SpecError<'a>> {
        let unit = |problem| SpecError::Unit { key, value, problem };
        let expected = |expected| SpecError::Value { key, value, expected };
        let switch = || match value {
            "on" | "true" | "yes" | "1" => Ok(true),
            "off" | "false" | "no" | "0" => Ok(false),
            _ => Err(expected("on or off")),
        };
        let size = || match value.parse().map_err(unit)? {
            Size(0) => Err(expected("more than 0")),
            size => Ok(Some(size)),
        };
        match key {
            "size" => self.size = size()?,
            "hot" => self.hot = size()?,
            "then" => self.then = size()?,
            "stride" => self.stride = size()?,
            "hold" => self.hold = parse_time(value).map_err(unit)?,
            "idle" => self.idle = parse_time(value).map_err(unit)?,
            "linger" => self.linger = parse_time(value).map_err(unit)?,
            "time" => self.time = parse_time(value).map_err(unit)?,
            "pause" => self.pause = parse_time(value).map_err(unit)?,
            "keep" => self.keep = parse_percentage(value).map_err(unit)?,
            "rounds" => self.rounds = value.parse().map_err(|_| expected("a whole number"))?,
            "laps" => self.laps = value.parse().map_err(|_| expected("a whole number"))?,
            "cue" => self.cue = switch()?,
            "alpha" => {
                let alpha = value.parse().ok().filter(|alpha| (0.0..=10.0).contains(alpha));
                self.alpha = alpha.ok_or(expected("a number from 0 to 10"))?;
            }
            "compact" => self.compact = switch()?,
            "shuffle" => self.shuffle = switch()?,
            _ => {
                self.pacing = match value {
                    "adaptive" => Pacing::Adaptive,
                    "linux" => Pacing::Linux,
                    _ => return Err(expected("adaptive or linux")),
                }
            }
        }
        Ok(())
    }

    /// The minimum guest RAM that this workload needs.
    pub fn memory_needed(&self) -> Size {
        // The allocator's metadata takes 1/340 of RAM, and the workload's own table 1/1,024.
        let size = self.size.unwrap_or_default().0;
        Size(size.saturating_add(size / 200).saturating_add(Size::mib(16).0))
    }

    /// The allocator's settings.
    pub fn settings(&self, seed: u64) -> Settings {
        let mut settings = Settings::DEFAULT;
        settings.shuffle = self.shuffle.then_some(Shuffle { order: Order::MAX, seed });
        settings
    }

    /// The driver's settings.
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.reporting = Some(self.pacing);
        config
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_override_defaults() {
        let spec = Spec::parse("fragment, size=1 GiB,keep=25%,compact=off,").unwrap();
        let expected = Spec {
            size: Some(Size::mib(1024)),
            keep: 250_000,
            compact: false,
            ..Spec::new(Kind::Fragment)
        };
        assert_eq!(spec, expected);
    }

    #[test]
    fn errors_name_the_mistake_and_the_choices() {
        for (text, message) in [
            ("brust", "no workload \"brust\"; choose one of burst, churn,"),
            ("burst,keep=1%", "burst has no key \"keep\"; it takes size, hold,"),
            ("burst,size=512", "size=\"512\": a size needs a unit, as in 512M"),
            ("burst,size", "size=\"\": expected a size"),
            ("zipf,alpha=NaN", "expected a number from 0 to 10"),
        ] {
            let error = Spec::parse(text).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
