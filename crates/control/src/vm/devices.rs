//! Changes to the devices of a booted VM. An update waits for its device, so call it through
//! [`Vm::run_exclusive`].

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use ebb_api::firecracker::{DriveUpdate, InterfaceUpdate};
use ebb_machine::PmemImage;
use ebb_machine::devices::{Backend, Caller, DeviceId, Net, share, vsock};
use ebb_share::Volume;

use super::Vm;
use crate::config::rate_limit::updated;
use crate::http::ApiError;

/// The index of a device in the configuration's list of its kind, or an error that lists them all.
pub fn find_device<'a>(
    kind: &str,
    id: &str,
    ids: impl Iterator<Item = &'a String>,
) -> Result<usize, ApiError> {
    let ids: Vec<_> = ids.collect();
    let index = ids.iter().position(|other| *other == id);
    index.ok_or_else(|| ApiError(format!("there is no {kind} {id:?}; the guest has {ids:?}")))
}

impl Vm {
    pub(crate) fn update_drive(&self, update: DriveUpdate) -> Result<(), ApiError> {
        let disks = self.current_config().machine.disks;
        let index = find_device("drive", &update.drive_id, disks.iter().map(|disk| &disk.id))?;
        if update.path_on_host.is_none() && update.rate_limiter.is_none() {
            return Err(ApiError("give path_on_host, rate_limiter or both".into()));
        }
        let device = DeviceId::disk(&update.drive_id);
        let mut disk = disks[index].clone();
        if let Some(path) = update.path_on_host.map(PathBuf::from) {
            let outcome = self.machine.set_backend(&device, Backend::DiskImage(path.clone()));
            outcome.map_err(|error| self.reach.explain(error))?;
            disk.path = path;
        }
        disk.rate_limit = updated(disk.rate_limit, update.rate_limiter);
        self.machine.set_backend(&device, Backend::DiskLimit(disk.rate_limit))?;
        self.change_settings(|settings| settings.machine.disks[index] = disk);
        Ok(())
    }

    pub(crate) fn update_interface(&self, update: &InterfaceUpdate) -> Result<(), ApiError> {
        let ids = self.config.machine.interfaces.iter().map(|interface| &interface.id);
        let index = find_device("interface", &update.iface_id, ids)?;
        let (rx, tx) = self.change_settings(|settings| {
            let interface = &mut settings.machine.interfaces[index];
            interface.rx_limit = updated(interface.rx_limit, update.rx_rate_limiter);
            interface.tx_limit = updated(interface.tx_limit, update.tx_rate_limiter);
            (interface.rx_limit, interface.tx_limit)
        });
        self.machine.set_backend(&Net::id_of(&update.iface_id), Backend::NetLimits { rx, tx })?;
        Ok(())
    }

    /// Adds a pmem image, and returns its slot, or `None` if the machine has no room for it.
    pub async fn add_pmem(
        self: &Arc<Self>,
        id: String,
        path: PathBuf,
    ) -> anyhow::Result<Option<usize>> {
        let add = |vm: &Self| {
            let has_room = vm.machine.empty_slots() > 0;
            has_room.then(|| vm.machine.add_pmem(&PmemImage { id, path })).transpose()
        };
        Arc::clone(self).run_exclusive(add).await
    }

    /// Starts to share a volume under this index, or with `None` stops that.
    pub async fn set_volume(
        self: &Arc<Self>,
        index: usize,
        volume: Option<Volume>,
    ) -> anyhow::Result<()> {
        let backend = Backend::Volume(index, volume);
        let set = |vm: &Self| vm.machine.set_backend(&share::device_id(), backend);
        Arc::clone(self).run_exclusive(set).await
    }

    /// Hands a connection to the vsock device, as if it had been accepted on the device's own
    /// socket.
    pub(crate) fn connect_vsock(&self, stream: UnixStream, caller: Caller) -> anyhow::Result<()> {
        self.machine.set_backend(&vsock::device_id(), Backend::VsockConnection(stream, caller))
    }
}
