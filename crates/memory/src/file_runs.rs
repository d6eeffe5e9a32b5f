//! Which pages of a clone's RAM are still mapped from its snapshot's memory file.

use std::collections::BTreeMap;

use crate::pages::Run;

/// The runs of pages that are mapped from the file. They do not overlap.
pub(crate) struct FileRuns {
    /// The end of each run, by its start.
    ends: BTreeMap<usize, usize>,
    /// How many times a mapping has been cut in two. The kernel may never merge the pieces again,
    /// so this does not fall when a piece is replaced.
    pub cuts: usize,
}

impl FileRuns {
    pub fn new(runs: &[Run]) -> Self {
        Self { ends: runs.iter().map(|run| (run.start, run.end)).collect(), cuts: 0 }
    }

    /// The runs that share a page with `run`, from the highest to the lowest.
    pub fn overlapping(&self, run: Run) -> impl Iterator<Item = Run> {
        let before_end = self.ends.range(..run.end).rev().map(|(&start, &end)| Run { start, end });
        before_end.take_while(move |other| other.end > run.start)
    }

    /// Takes the pages of `removed` out of `mapped`, which must be one of the runs that it
    /// overlaps.
    pub fn remove_from(&mut self, mapped: Run, removed: Run) {
        self.ends.remove(&mapped.start);
        let rest = [(mapped.start, removed.start), (removed.end, mapped.end)];
        self.ends.extend(rest.into_iter().filter(|(start, end)| start < end));
    }
}
