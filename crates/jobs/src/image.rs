//! From a container image to a VM that can be booted.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use ebb_control::{ConfigBuilder, NotStarted};
use ebb_image::{Cache, Image, Kernel, Progress, Pull, Source};
use ebb_units::Size;

/// What a guest that runs an image is made from.
///
/// Call [`Self::find_kernel`], [`Self::fetch_image`] and [`Self::prepare_vm`], in that order. The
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
    /// Whether the guest needs the drivers for a network interface.
    pub has_network: bool,
    /// The size of the sparse disk that takes what the guest writes.
    pub scratch_size: Size,
}

/// A kernel, and the initramfs with ebb's init and that kernel's modules.
pub struct BootKernel {
    kernel: Kernel,
    initramfs: File,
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
        Ok(BootKernel { initramfs: kernel.initramfs(self.has_network)?, kernel })
    }

    /// See [`fetch_image`]. Keep the result while the guest runs, so that the cache is not pruned of it.
    pub fn fetch_image(&self, progress: &dyn Progress) -> anyhow::Result<Image> {
        fetch_image(&self.source, self.size_limit, self.pull, progress)
    }

    /// Makes the scratch disk, and adds it, the kernel and the image to the rest of `config`.
    pub fn prepare_vm(
        &self,
        boot: BootKernel,
        image: &Image,
        mut config: ConfigBuilder,
    ) -> anyhow::Result<NotStarted> {
        let path_of = |fd: RawFd| PathBuf::from(format!("/proc/self/fd/{fd}"));
        // This descriptor is never closed, since the disk has no other name.
        let scratch = Cache::open()?.scratch_disk(self.scratch_size)?.into_raw_fd();
        config.kernel = Some(boot.kernel.path());
        config.set_image(path_of(boot.initramfs.as_raw_fd()), image.path.clone(), path_of(scratch));
        let vm = NotStarted::new(config.build()?)?;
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
