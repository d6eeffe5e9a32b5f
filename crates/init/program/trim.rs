//! Giving the guest's page cache and its scattered free pages to free page reporting.

use alloc::vec::Vec;

use ebb_init::Reply;

use crate::connection::Connection;
use crate::failure::Explain;
use crate::io::{read_file, write_file};

const ORDER: &str = "/sys/module/page_reporting/parameters/page_reporting_order";

/// The smallest order that the kernel reports outside a trim. Its default keeps the host's huge pages whole.
pub struct Reporting(Vec<u8>);

impl Reporting {
    pub fn find() -> Self {
        Self(read_file(ORDER).unwrap_or_default())
    }

    /// For a clone, whose writes to the snapshot's memory are copied a page at a time.
    pub fn report_single_pages(&mut self) {
        self.0 = b"0".into();
        let _ = write_file(ORDER, &self.0);
    }

    pub fn trim(&self, connection: &mut Connection) {
        rustix::fs::sync();
        if has_hung_up(connection) {
            return;
        }
        // Freeing pages of the new order is what starts the kernel's reporting.
        let outcome =
            write_file(ORDER, b"0").and_then(|()| write_file("/proc/sys/vm/drop_caches", b"3"));
        // Without compaction more huge pages are split, and no less is returned.
        if !has_hung_up(connection) {
            let _ = write_file("/proc/sys/vm/compact_memory", b"1");
        }
        connection.send(
            &outcome.cannot("drop the page cache").map_or_else(Reply::from, |()| Reply::Done),
        );
        connection.wait_for_close();
        let _ = write_file(ORDER, &self.0);
    }
}

/// The VMM cancels a trim by hanging up.
fn has_hung_up(connection: &mut Connection) -> bool {
    connection.transfer();
    !connection.is_open()
}
