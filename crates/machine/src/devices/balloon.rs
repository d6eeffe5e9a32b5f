//! The [`MachineDevice`] side of the balloon: its ID, and its state in snapshots.

use anyhow::Context;
use ebb_balloon::{Balloon, BalloonState};
use ebb_memory::BalloonedPages;
use ebb_snapshot::format::DeviceState;
use serde::{Deserialize, Serialize};

use super::{DeviceId, MachineDevice};

/// The balloon's state as snapshots store it. A variant that has been released must not change.
#[derive(Serialize, Deserialize)]
enum Saved {
    V1 {
        config_space: [u8; 16],
        held_statistics_buffer: Option<u16>,
        /// The number of each 2 MiB block that has ballooned pages, and a bit for each of its
        /// pages.
        ledger: Vec<(u32, [u64; 8])>,
    },
}

impl MachineDevice for Balloon {
    fn id(&self) -> DeviceId {
        DeviceId::only("balloon")
    }

    fn save(&mut self) -> anyhow::Result<Option<DeviceState>> {
        let BalloonState { config_space, held_statistics_buffer, ballooned_pages } = self.state();
        let saved = Saved::V1 { config_space, held_statistics_buffer, ledger: ballooned_pages.0 };
        DeviceState::encode(&saved).map(Some)
    }

    fn restore(&mut self, state: Option<&DeviceState>) -> anyhow::Result<()> {
        let Saved::V1 { config_space, held_statistics_buffer, ledger } =
            state.context("its state is missing")?.decode()?;
        let ballooned_pages = BalloonedPages(ledger);
        self.set_state(&BalloonState { config_space, held_statistics_buffer, ballooned_pages });
        Ok(())
    }

    fn unused_pages(&mut self) -> Option<BalloonedPages> {
        self.pages_known_unused()
    }
}
