//! The settings of a VM that has not been started, and the host resources that it holds already.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use ebb_api::firecracker::*;
use ebb_machine::arch::CpuTemplate;
use ebb_machine::devices::{RateLimiter, WhenFull, attach_tap, check_image};
use ebb_machine::{Backends, RateLimit, Root};
use ebb_network::mmds::Store;

use super::output::RateLimitedWriter;
use super::validate::{check_fields, device_id};
use super::{MetricsFile, Unsupported, open_output};
use crate::config::{cpu_template, describe, file, rate_limit, text};
use crate::socket::{Access, SocketClaim};
use crate::{Config, ConfigBuilder, json};

/// The longest command line that Linux accepts on x86-64.
const MAX_BOOT_ARGS_BYTES: usize = 2047;

/// The settings that a client's requests have made before the boot. A method that fails changes
/// nothing.
///
/// Each request opens the files that it names, so that a mistake is reported in the reply to that
/// request.
pub struct Setup {
    builder: ConfigBuilder,
    /// The open tap devices, by name. A tap that ebb has created exists only while it is open.
    taps: BTreeMap<String, OwnedFd>,
    pub(super) vsock: Option<SocketClaim>,
    console: Option<File>,
    console_limit: RateLimit,
    pub(super) metrics: Option<MetricsFile>,
    /// The data of MMDS, which the guest keeps whether it boots or is a clone.
    pub metadata: Store,
    configure_log: fn(Logger) -> anyhow::Result<()>,
}

/// Removes the device that a request replaces, if there is one, and returns the index that it had.
fn remove_replaced<T>(devices: &mut Vec<T>, has_id: impl Fn(&T) -> bool) -> Option<usize> {
    let index = devices.iter().position(has_id)?;
    devices.remove(index);
    Some(index)
}

/// Moves the last device to the index of the device that it replaces, if any, so that the guest's
/// names for its devices stay the same.
fn move_last_to<T>(devices: &mut [T], index: Option<usize>) {
    if let Some(index) = index {
        devices[index..].rotate_right(1);
    }
}

#[expect(missing_docs, reason = "each `set_` is Firecracker's PUT, and `update_` its PATCH")]
impl Setup {
    /// Makes the default settings for the VM with this `--id`. `configure_log` carries out
    /// `PUT /logger`.
    pub fn new(id: String, configure_log: fn(Logger) -> anyhow::Result<()>) -> Self {
        Self {
            builder: ConfigBuilder {
                firecracker_id: Some(id),
                // An empty path stands for "no kernel yet". `None` would select the built-in guest.
                kernel: Some("".into()),
                ..ConfigBuilder::default()
            },
            taps: BTreeMap::new(),
            vsock: None,
            console: None,
            console_limit: RateLimit::default(),
            metrics: None,
            metadata: Store::default(),
            configure_log,
        }
    }

    /// The configuration that the requests so far have made.
    pub fn config(&self) -> anyhow::Result<Config> {
        Ok(self.builder.clone().build()?)
    }

    /// Applies `change` to a copy of the builder, and returns the copy if its configuration is
    /// valid.
    fn try_on_copy(
        &self,
        change: impl FnOnce(&mut ConfigBuilder) -> anyhow::Result<()>,
    ) -> anyhow::Result<ConfigBuilder> {
        let mut builder = self.builder.clone();
        change(&mut builder)?;
        builder.clone().build()?;
        Ok(builder)
    }

    /// Applies `change`, unless that would make the configuration invalid.
    fn change(&mut self, change: impl FnOnce(&mut ConfigBuilder)) -> anyhow::Result<()> {
        self.builder = self.try_on_copy(|builder| {
            change(builder);
            Ok(())
        })?;
        Ok(())
    }

    /// Gives MMDS a new store, whose data is limited to `limit` bytes, and is at first that of the
    /// JSON file at `path`.
    pub fn set_metadata(&mut self, limit: usize, path: Option<&Path>) -> anyhow::Result<()> {
        self.metadata = Store::new(limit);
        let Some(path) = path else { return Ok(()) };
        let load = || {
            let text = text::read_text_within(
                path,
                text::MAX_BYTES.max((limit as u64).saturating_mul(2)),
            )?;
            anyhow::Ok(self.metadata.put(serde_json::from_str(&text)?)?)
        };
        load().with_context(|| format!("cannot use the metadata in {path:?}"))
    }

    /// Applies each section of a config file as if it were a request.
    pub fn load_file(&mut self, path: &Path) -> anyhow::Result<()> {
        file::read_with(path, &[], |config| self.load(config))
    }

    fn load(&mut self, config: VmConfig) -> anyhow::Result<()> {
        ensure!(!config.memory_hotplug.as_ref().is_some_and(is_set), Unsupported::MemoryHotplug);
        if let Some(logger) = config.logger {
            self.set_logger(json::parse(logger.to_string().as_bytes()).context("logger")?)?;
        }
        if let Some(metrics) = config.metrics {
            self.set_metrics(json::parse(metrics.to_string().as_bytes()).context("metrics")?)?;
        }
        for key in config.unknown.keys() {
            tracing::warn!("config file: the unknown section {key:?} is ignored");
        }
        if let Some(machine) = config.machine_config {
            self.set_machine_config(machine)?;
        }
        if let Some(section) = config.cpu_config.filter(is_set) {
            self.builder.cpu_template = cpu_template::of_section(&section)?;
        }
        if let Some(source) = config.boot_source {
            self.set_boot_source(source)?;
        }
        for drive in config.drives.unwrap_or_default() {
            self.set_drive(drive)?;
        }
        for pmem in config.pmem.unwrap_or_default() {
            self.set_pmem(pmem)?;
        }
        for interface in config.network_interfaces.unwrap_or_default() {
            self.set_interface(interface)?;
        }
        if let Some(mmds) = config.mmds_config {
            self.set_mmds_config(mmds)?;
        }
        if let Some(balloon) = config.balloon {
            self.set_balloon(balloon)?;
        }
        if let Some(vsock) = config.vsock {
            self.set_vsock(vsock)?;
        }
        if let Some(entropy) = config.entropy {
            self.set_entropy(entropy)?;
        }
        Ok(())
    }

    pub fn set_machine_config(&mut self, machine: MachineConfig) -> anyhow::Result<()> {
        let required = [
            ("vcpu_count", machine.vcpu_count.is_some()),
            ("mem_size_mib", machine.mem_size_mib.is_some()),
        ];
        check_fields("machine-config", &machine.unknown, &required)?;
        self.builder = self.try_on_copy(|builder| {
            // Unlike a PATCH, a PUT resets the optional fields that it omits.
            builder.backing = None;
            builder.has_smt = false;
            builder.tracks_dirty_pages = false;
            Ok(builder.update_machine_config(&machine)?)
        })?;
        Ok(())
    }

    pub fn update_machine_config(&mut self, machine: MachineConfig) -> anyhow::Result<()> {
        check_fields("machine-config", &machine.unknown, &[])?;
        ensure!(
            json::without_nulls(&machine) != serde_json::json!({}),
            "the body is empty; give a field to change"
        );
        self.builder = self.try_on_copy(|builder| Ok(builder.update_machine_config(&machine)?))?;
        Ok(())
    }

    pub fn set_cpu_config(&mut self, config: CpuConfig) -> anyhow::Result<()> {
        self.builder.cpu_template = cpu_template::custom(config)?;
        Ok(())
    }

    pub fn set_mmds_config(&mut self, config: MmdsConfig) -> anyhow::Result<()> {
        self.change(|builder| builder.set_mmds(config))
    }

    pub fn set_boot_source(&mut self, source: BootSource) -> anyhow::Result<()> {
        let has_kernel = source.kernel_image_path.as_ref().is_some_and(|path| !path.is_empty());
        check_fields("boot-source", &source.unknown, &[("kernel_image_path", has_kernel)])?;
        ensure!(
            source.boot_args.as_ref().is_none_or(|text| text.len() <= MAX_BOOT_ARGS_BYTES),
            "boot_args is over the limit of {MAX_BOOT_ARGS_BYTES} bytes; shorten it"
        );
        if let Some(path) = &source.kernel_image_path {
            check_boot_file("kernel", path)?;
        }
        if let Some(path) = source.initrd_path.as_ref().filter(|path| !path.is_empty()) {
            check_boot_file("initrd", path)?;
        }
        self.change(|builder| builder.set_boot_source(source))
    }

    pub fn set_balloon(&mut self, balloon: Balloon) -> anyhow::Result<()> {
        let required = [
            ("amount_mib", balloon.amount_mib.is_some()),
            ("deflate_on_oom", balloon.deflate_on_oom.is_some()),
        ];
        check_fields("the balloon", &balloon.unknown, &required)?;
        ensure!(balloon.free_page_hinting != Some(true), Unsupported::Hinting);
        self.change(|builder| builder.set_balloon(&balloon))
    }

    pub fn set_drive(&mut self, drive: Drive) -> anyhow::Result<()> {
        let id = device_id("drive_id", drive.drive_id.as_ref())?;
        ensure!(!drive.socket.as_ref().is_some_and(is_set), Unsupported::VhostUser);
        let required = [
            ("is_root_device", drive.is_root_device.is_some()),
            ("path_on_host", drive.path_on_host.is_some()),
        ];
        check_fields("the drive", &drive.unknown, &required)?;
        let path = drive.path_on_host.clone().unwrap_or_default();
        let is_root = drive.is_root_device == Some(true);
        check_image("disk", path.as_ref(), drive.is_read_only == Some(true))?;
        self.builder = self.try_on_copy(|builder| {
            let index = remove_replaced(&mut builder.disks, |disk| disk.id == id);
            if index == Some(0) && matches!(builder.root, Some(Root::Disk { .. })) {
                builder.root = None;
            }
            builder.add_drive(drive)?;
            move_last_to(&mut builder.disks, index.filter(|_| !is_root));
            Ok(())
        })?;
        Ok(())
    }

    pub fn set_pmem(&mut self, pmem: Pmem) -> anyhow::Result<()> {
        let id = device_id("id", pmem.id.as_ref())?;
        check_fields(
            "the pmem device",
            &pmem.unknown,
            &[("path_on_host", pmem.path_on_host.is_some())],
        )?;
        check_image("pmem image", pmem.path_on_host.as_deref().unwrap_or_default().as_ref(), true)?;
        let is_root = pmem.root_device == Some(true);
        self.builder = self.try_on_copy(|builder| {
            let index = remove_replaced(&mut builder.pmem, |image| image.id == id);
            if index == Some(0) && builder.root == Some(Root::Pmem) {
                builder.root = None;
            }
            builder.add_pmem(pmem)?;
            move_last_to(&mut builder.pmem, index.filter(|_| !is_root));
            Ok(())
        })?;
        Ok(())
    }

    pub fn set_interface(&mut self, interface: NetworkInterface) -> anyhow::Result<()> {
        let id = device_id("iface_id", interface.iface_id.as_ref())?;
        check_fields(
            "the interface",
            &interface.unknown,
            &[("host_dev_name", interface.host_dev_name.is_some())],
        )?;
        let tap = interface.host_dev_name.clone().unwrap_or_default();
        let builder = self.try_on_copy(|builder| {
            let index = remove_replaced(&mut builder.interfaces, |other| other.id == id);
            builder.add_interface(interface)?;
            if let [others @ .., new] = &builder.interfaces[..]
                && let Some(other) =
                    others.iter().find(|other| other.tap == tap || other.mac == new.mac)
            {
                bail!(
                    "the interface {:?} has that host_dev_name or guest_mac already; change one",
                    other.id
                );
            }
            move_last_to(&mut builder.interfaces, index);
            Ok(())
        })?;
        if !self.taps.contains_key(&tap) {
            self.taps.insert(tap.clone(), attach_tap(&tap, true)?);
        }
        self.taps
            .retain(|name, _| builder.interfaces.iter().any(|interface| interface.tap == *name));
        self.builder = builder;
        Ok(())
    }

    pub fn set_vsock(&mut self, vsock: Vsock) -> anyhow::Result<()> {
        let path = std::path::PathBuf::from(&vsock.uds_path);
        let builder = self.try_on_copy(|builder| {
            builder.set_vsock(vsock);
            Ok(())
        })?;
        match &mut self.vsock {
            Some(claim) => claim.move_to(&path, "uds_path", Access::ByUmask)?,
            None => self.vsock = Some(SocketClaim::at(&path, "uds_path", Access::ByUmask)?),
        }
        self.builder = builder;
        Ok(())
    }

    pub fn set_entropy(&mut self, entropy: Entropy) -> anyhow::Result<()> {
        check_fields("the entropy device", &entropy.unknown, &[])?;
        self.change(|builder| builder.entropy_limit = rate_limit::new(entropy.rate_limiter))
    }

    pub fn set_serial(&mut self, serial: Serial) -> anyhow::Result<()> {
        let open = |path| open_output("serial output", path);
        self.console = serial.serial_out_path.as_deref().map(open).transpose()?;
        self.console_limit.bytes = serial.rate_limiter.and_then(rate_limit::bucket);
        Ok(())
    }

    pub fn set_logger(&mut self, logger: Logger) -> anyhow::Result<()> {
        (self.configure_log)(logger)
    }

    pub fn set_metrics(&mut self, metrics: Metrics) -> anyhow::Result<()> {
        ensure!(
            self.metrics.is_none(),
            "the metrics file is set already, and can be set only once"
        );
        self.metrics = Some(MetricsFile::open(metrics, self.builder.firecracker_id.as_deref())?);
        Ok(())
    }

    /// Whether the console is on standard input and output.
    pub(super) fn uses_stdio(&self) -> bool {
        self.console.is_none()
    }

    /// Makes the writer for the serial console's output.
    pub(super) fn console(&self) -> anyhow::Result<Box<dyn Write + Send>> {
        let console: Box<dyn Write + Send> = match &self.console {
            Some(file) => Box::new(file.try_clone()?),
            None => Box::new(std::io::stdout()),
        };
        let limiter = RateLimiter::new(self.console_limit);
        Ok(Box::new(RateLimitedWriter { writer: console, limiter }))
    }

    /// Whether any request has changed the machine's configuration from the default.
    pub(super) fn is_machine_configured(&self) -> bool {
        let describe = |setup: &Self| {
            setup.config().ok().map(|config| json::without_nulls(describe::vm_config(&config)))
        };
        self.builder.cpu_template != CpuTemplate::default()
            || describe(self) != describe(&Self::new(String::new(), self.configure_log))
    }

    /// Makes the machine's back ends from duplicates of the descriptors, so that a failed boot can
    /// be tried again.
    pub(super) fn backends(&self) -> anyhow::Result<Backends> {
        let taps =
            self.builder.interfaces.iter().map(|interface| self.taps[&interface.tap].try_clone());
        Ok(Backends {
            console: self.console()?,
            taps: taps.collect::<Result<_, _>>()?,
            vsock: self.vsock.as_ref().map(SocketClaim::vsock_host).transpose()?,
            metadata: self.metadata.clone(),
            when_full: WhenFull::Fail,
            ..Backends::default()
        })
    }
}

/// Checks that a kernel or an initrd is a regular file that can be opened. A pipe is refused, since
/// reading it would block the API.
fn check_boot_file(what: &str, path: &str) -> anyhow::Result<()> {
    let cannot_open = |error| {
        anyhow!("cannot open the {what} {path:?}: {error}; check the path and its permissions")
    };
    ensure!(
        std::fs::metadata(path).map_err(cannot_open)?.is_file(),
        "the {what} {path:?} is not a regular file; give the file itself"
    );
    File::open(path).map(drop).map_err(cannot_open)
}
