//! How many pages a fault brings in.

/// The window, in pages, of a fault that is not part of a sequential stream.
const FIRST_WINDOW: usize = 4;
/// The number of sequential streams that are tracked at once.
const STREAMS: usize = 32;

/// Readahead starts once a stream has this many pages. The last window may go unused, but it is
/// then at most an eighth of the stream.
const LONG_STREAM: usize = 4096;

/// A series of faults, each just past the window of the one before.
#[derive(Clone, Copy)]
struct Stream {
    first_page: usize,
    next_page: usize,
    window: usize,
}

/// Sizes each fault's window from the recent streams, as readahead does for a file.
pub(super) struct Windows {
    /// The streams, with the most recently used first.
    streams: [Stream; STREAMS],
    /// The largest window, in pages.
    max: usize,
}

impl Windows {
    pub fn new(max: usize) -> Self {
        Self { streams: [Stream { first_page: 0, next_page: usize::MAX, window: 0 }; STREAMS], max }
    }

    /// The window for a fault at `page`, which is at most `room`. It doubles when the fault lands
    /// just past an earlier window, and is back at its smallest otherwise.
    pub fn fault(&mut self, page: usize, room: usize) -> usize {
        let known = self.streams.iter().position(|stream| stream.next_page == page);
        let window =
            known.map_or(FIRST_WINDOW, |index| self.streams[index].window * 2).min(self.max);
        let first_page = known.map_or(page, |index| self.streams[index].first_page);
        self.streams[..=known.unwrap_or(STREAMS - 1)].rotate_right(1);
        self.streams[0] = Stream { first_page, next_page: page + window.min(room), window };
        window.min(room)
    }

    /// The page and the window of the next expected fault in the latest stream, if that stream is
    /// long enough for readahead.
    pub fn ahead(&self) -> Option<(usize, usize)> {
        let Stream { first_page, next_page, window } = self.streams[0];
        (next_page - first_page >= LONG_STREAM).then_some((next_page, window))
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
    fn only_a_long_stream_is_read_ahead_of() {
        let mut windows = Windows::new(64);
        let mut page = 100;
        while page < 100 + LONG_STREAM {
            assert!(page == 100 || windows.ahead().is_none());
            page += windows.fault(page, 512);
        }
        assert_eq!(windows.ahead(), Some((page, 64)));
        windows.fault(0, 512);
        assert_eq!(windows.ahead(), None);
    }

    #[test]
    fn a_window_that_was_cut_short_still_continues() {
        let mut windows = Windows::new(64);
        assert_eq!(windows.fault(510, 2), 2);
        assert_eq!(windows.fault(512, 512), 8);
    }
}
