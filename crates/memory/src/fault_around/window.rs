//! How many pages a fault brings in.

/// The window of a fault that continues nothing.
const FIRST_WINDOW: usize = 4;
/// Sequential readers that are told apart.
const STREAMS: usize = 32;

#[derive(Clone, Copy)]
struct Stream {
    next_page: usize,
    window: usize,
}

/// The streams seen lately, the most recent first.
pub(super) struct Windows {
    streams: [Stream; STREAMS],
    max: usize,
}

impl Windows {
    pub fn new(max: usize) -> Self {
        Self { streams: [Stream { next_page: usize::MAX, window: 0 }; STREAMS], max }
    }

    /// The window for a fault at `page`, which is at most `room`. It doubles when the fault lands
    /// just past an earlier window, and is back at its smallest otherwise.
    pub fn fault(&mut self, page: usize, room: usize) -> usize {
        let known = self.streams.iter().position(|stream| stream.next_page == page);
        let window =
            known.map_or(FIRST_WINDOW, |index| self.streams[index].window * 2).min(self.max);
        self.streams[..=known.unwrap_or(STREAMS - 1)].rotate_right(1);
        self.streams[0] = Stream { next_page: page + window.min(room), window };
        window.min(room)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_sequences_each_grow_and_a_jump_starts_small() {
        let mut windows = Windows::new(32);
        let mut pages = [0, 10_000];
        for expected in [4, 8, 16, 32, 32] {
            for page in &mut pages {
                assert_eq!(windows.fault(*page, 512), expected);
                *page += expected;
            }
        }
        assert_eq!(windows.fault(5000, 512), 4);
    }

    #[test]
    fn a_window_that_was_cut_short_still_continues() {
        let mut windows = Windows::new(64);
        assert_eq!(windows.fault(510, 2), 2);
        assert_eq!(windows.fault(512, 512), 8);
    }
}
