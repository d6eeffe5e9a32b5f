//! Text that more than one command shows.

/// An age in at most three characters, for up to 99 days.
pub fn age(seconds: u64) -> String {
    match seconds {
        ..100 => format!("{seconds}s"),
        100..6000 => format!("{}m", seconds / 60),
        6000..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
