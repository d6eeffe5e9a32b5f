//! Taking a snapshot of a VM.

use std::io;
use std::path::Path;

use anyhow::{bail, ensure};
use ebb_files::Verifier;
use ebb_snapshot::{Snapshot, pair, stream};
use tokio::io::{AsyncRead, AsyncWrite};

use super::Vm;

impl Vm {
    /// Saves a paused VM to the two files of Firecracker's routes. Call this through
    /// [`Self::run_exclusive`].
    pub(crate) fn save_to_files(
        &self,
        state_path: &Path,
        memory_path: &Path,
    ) -> anyhow::Result<()> {
        ensure!(!self.machine.is_running(), "the guest is running; pause it first");
        pair::save(
            state_path,
            memory_path,
            |write| self.take_snapshot(write),
            |device| self.machine.read_image(device, |file| Verifier::ConfinedUser.contents(file)),
        )
    }

    /// Pauses the VM, sends its snapshot to `ebb snapshot`, and resumes it if it was running. Call
    /// this through [`Self::run_exclusive`].
    pub(crate) fn send_snapshot(&self, mut connection: impl AsyncRead + AsyncWrite + Unpin) {
        let was_running = self.machine.is_running();
        self.is_saving.send_replace(was_running);
        self.machine.pause();
        stream::send(&mut connection, |write| self.take_snapshot(write));
        if was_running {
            self.machine.resume();
        }
        self.is_saving.send_replace(false);
    }

    /// Saves the state of the VM, which must be paused. `write` is called with the offset and the
    /// bytes of each part of the memory file that is not a hole.
    fn take_snapshot(
        &self,
        write: &mut dyn FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> anyhow::Result<Snapshot> {
        ensure!(
            self.config.machine.volumes.is_empty(),
            "it has volumes, whose files and locks are the host's and cannot be saved; start it without --volume, and bring the files in with `ebb cp`"
        );
        // A clone would not know of the failed write, and its job would seem to succeed.
        let failure = self.machine.io.disk_health.failure();
        if let Some(cause) = failure.filter(|_| self.config.has_init()) {
            bail!("its disks may lack what it has written, because {cause}");
        }
        let config = self.current_config();
        let mut id = [0; 16];
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
        let snapshot = Snapshot {
            id,
            balloon_target_bytes: config.balloon_target.0,
            statistics_interval_s: config.statistics_interval,
            min_memory_bytes: config.min_memory.0,
            weight: config.weight,
            is_in_folder: false,
            init_version: config.init.map(ebb_init::Version::number),
            memory_contents: None,
            machine: self.machine.save(&config.machine, &mut *write)?,
        };
        let (offset, trailer) = snapshot.memory_trailer();
        write(offset, &trailer)?;
        Ok(snapshot)
    }
}
