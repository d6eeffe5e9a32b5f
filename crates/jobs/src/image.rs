//! From a container image to a VM that can be booted.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use ebb_control::{ConfigBuilder, NotStarted};
use ebb_image::{Cache, Image, Kernel, Needs, Progress, Pull, Source};
use ebb_machine::{Disk, MAX_DEVICES};
use ebb_snapshot::MODULES_DISK;
use ebb_units::Size;

/// What a guest that runs an image is made from.
///
/// Call [`Self::find_kernel`], [`Self::fetch_images`] and [`Self::prepare_vm`], in that order. The
/// first two can block for minutes, and can be cancelled through their [`Progress`].
#[derive(Clone)]
pub struct ImageSpec {
    /// A path or a registry's reference, as [`Source::parse`] takes it.
    pub source: OsString,
    /// When to ask a registry for the image.
    pub pull: Pull,
    /// An image that unpacks to more than this is refused.
    pub size_limit: Size,
    /// A kernel or its Debian package. See [`chosen_kernel`] for the default.
    pub kernel: Option<PathBuf>,
    /// The kernel's modules, if they are not in the usual place.
    pub modules: Option<PathBuf>,
    /// The optional devices that the guest has.
    pub needs: Needs,
    /// The size of the sparse disk that takes what the guest writes.
    pub scratch_size: Size,
}

/// A kernel, and the initramfs with ebb's init and that kernel's modules.
pub struct BootKernel {
    kernel: Kernel,
    initramfs: File,
}

/// The files of the cache that a guest runs from. Keep this while it runs, so that they are not pruned.
pub struct Images {
    /// The container image.
    pub root: Image,
    modules: Option<Image>,
}

/// The kernel that the user has named, or else `$EBB_KERNEL`. `None` stands for the host's own.
pub fn chosen_kernel(named: Option<&Path>) -> Option<PathBuf> {
    let variable = || std::env::var_os("EBB_KERNEL").filter(|value| !value.is_empty());
    named.map(Into::into).or_else(|| variable().map(Into::into))
}

/// Returns an image from the cache, and converts it first if it is not there.
pub fn fetch_image(
    source: &OsStr,
    size_limit: Size,
    pull: Pull,
    progress: &dyn Progress,
) -> anyhow::Result<Image> {
    ebb_control::survive_file_size_limit();
    Source::parse(source)?.image(&Cache::open()?, size_limit, pull, progress)
}

impl ImageSpec {
    /// Finds the kernel and builds the initramfs. A package is unpacked the first time.
    pub fn find_kernel(&self, progress: &dyn Progress) -> anyhow::Result<BootKernel> {
        // A mistake in the image's name is reported before any slow work.
        Source::parse(&self.source)?;
        ebb_control::survive_file_size_limit();
        let path = chosen_kernel(self.kernel.as_deref());
        let kernel = Kernel::find(path.as_deref(), self.modules.as_deref(), progress)?;
        Ok(BootKernel { initramfs: kernel.initramfs(self.needs)?, kernel })
    }

    /// Gets the image as [`fetch_image`] does, and the disk with the kernel's modules.
    pub fn fetch_images(
        &self,
        boot: &mut BootKernel,
        progress: &dyn Progress,
    ) -> anyhow::Result<Images> {
        let root = fetch_image(&self.source, self.size_limit, self.pull, progress)?;
        // Most jobs load no module, so they can run without that disk.
        let modules = boot.kernel.modules_disk(progress).unwrap_or_else(|error| {
            tracing::warn!("the guest will not be able to load modules: {error:#}");
            None
        });
        Ok(Images { root, modules })
    }

    /// Makes the scratch disk, and adds it, the kernel and the images to the rest of `config`.
    pub fn prepare_vm(
        &self,
        boot: BootKernel,
        images: &Images,
        mut config: ConfigBuilder,
    ) -> anyhow::Result<NotStarted> {
        let path_of = |fd: RawFd| PathBuf::from(format!("/proc/self/fd/{fd}"));
        // This descriptor is never closed, since the disk has no other name.
        let scratch = Cache::open()?.scratch_disk(self.scratch_size)?.into_raw_fd();
        config.kernel = Some(boot.kernel.path());
        config.set_image(
            path_of(boot.initramfs.as_raw_fd()),
            images.root.path.clone(),
            path_of(scratch),
        );
        let mut config = config.build()?;
        // This disk comes last, so that the user's own keep their names.
        if let Some(modules) =
            images.modules.as_ref().filter(|_| config.machine.device_count() < MAX_DEVICES)
        {
            let disk =
                Disk { id: MODULES_DISK.into(), is_read_only: true, ..Disk::new(&modules.path) };
            config.machine.disks.push(disk);
        }
        let vm = NotStarted::new(config)?;
        // A kernel that the user has chosen may have been built for a KVM without VMX or SVM.
        ensure!(
            chosen_kernel(self.kernel.as_deref()).is_some()
                || ebb_machine::arch::has_hardware_support(),
            "this host has no VMX or SVM, which Linux needs as a guest; turn on virtualization in its firmware, or nested virtualization if it is a VM"
        );
        // A conversion leaves much free memory in the heap, which the VMM would hold for its life.
        // SAFETY: the call only gives the kernel pages that hold no allocation.
        unsafe { libc::malloc_trim(0) };
        Ok(vm)
    }
}
