//! From a container image to a VM that can be booted.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use ebb_control::{Config, ConfigBuilder, NotStarted};
use ebb_files::path_of_open;
use ebb_image::{Cache, Image, Kernel, Needs, Progress, Pull, Source};
use ebb_machine::Boot;
use ebb_units::Size;

use crate::images::Images;
use crate::template::{self, TemplateMaker};

/// What a guest that runs an image is made from.
///
/// Call [`Self::fetch`], and then [`Self::prepare_vm`]. Both can block for minutes, and can be
/// cancelled through their [`Progress`].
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
    /// How to make a template, of which the guest is then a clone. Without this it boots.
    pub templates: Option<TemplateMaker>,
}

/// A VM that is ready to be started.
pub struct PreparedVm {
    /// A clone of a template, or a guest that boots.
    pub vm: NotStarted,
    /// Why the guest boots although it was to be a clone. If the boot fails too, its error says more.
    pub template_error: Option<anyhow::Error>,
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
    /// Finds the kernel, and gets the image as [`fetch_image`] does.
    pub fn fetch(&self, progress: &dyn Progress) -> anyhow::Result<Images> {
        // A mistake in the image's name is reported before any slow work.
        let source = Source::parse(&self.source)?;
        ebb_control::survive_file_size_limit();
        let path = chosen_kernel(self.kernel.as_deref());
        let mut kernel = Kernel::find(path.as_deref(), self.modules.as_deref(), progress)?;
        let cache = Cache::open()?;
        let root = match source.cached(&cache, self.pull, progress) {
            Some(root) => root,
            None => {
                // So is an unsuitable kernel, but that check would take longer than a clone's start.
                kernel.load(progress)?.initramfs(self.needs)?;
                source.read(&cache, self.size_limit, self.pull, progress)?
            }
        };
        let modules = kernel.modules_disk(progress).or_else(|error| {
            kernel.load(progress)?.initramfs(self.needs)?;
            // The kernel can boot, and most jobs load no module.
            tracing::warn!("the guest will not be able to load modules: {error:#}");
            anyhow::Ok(None)
        })?;
        Ok(Images { root, modules, kernel })
    }

    /// Makes the scratch disk, and adds it, the kernel and the images to the rest of `config`.
    pub fn prepare_vm(
        &self,
        images: &mut Images,
        mut config: ConfigBuilder,
        progress: &dyn Progress,
    ) -> anyhow::Result<PreparedVm> {
        // This descriptor is never closed, since the disk has no other name.
        let scratch = Box::leak(Box::new(Cache::open()?.scratch_disk(self.scratch_size)?));
        let modules = images.modules.as_ref().map(|modules| modules.path.clone());
        config.kernel = Some(images.kernel.source.clone());
        config.set_image(images.root.path.clone(), path_of_open(scratch), modules);
        let config = config.build()?;

        let clone = self.templates.as_ref().filter(|_| self.can_boot_here()).and_then(|maker| {
            template::clone(maker, &config, images, self.needs, progress).transpose()
        });
        let prepared = match clone.transpose() {
            Ok(Some(vm)) => PreparedVm { vm, template_error: None },
            outcome => PreparedVm {
                vm: self.prepare_boot(&mut images.kernel, config, progress)?,
                template_error: outcome.err(),
            },
        };
        // A conversion leaves much free memory in the heap, which the VMM would hold for its life.
        // SAFETY: the call only gives the kernel pages that hold no allocation.
        unsafe { libc::malloc_trim(0) };
        Ok(prepared)
    }

    fn prepare_boot(
        &self,
        kernel: &mut Kernel,
        mut config: Config,
        progress: &dyn Progress,
    ) -> anyhow::Result<NotStarted> {
        let loaded = kernel.load(progress)?;
        let initramfs = loaded.initramfs(self.needs)?;
        if let Boot::Kernel { kernel, initrd, .. } = &mut config.machine.boot {
            *kernel = loaded.path();
            *initrd = Some(path_of_open(&initramfs));
        }
        let vm = NotStarted::new(config)?;
        ensure!(
            self.can_boot_here(),
            "this host has no VMX or SVM, which Linux needs as a guest; turn on virtualization in its firmware, or nested virtualization if it is a VM"
        );
        Ok(vm)
    }

    /// A kernel that the user has chosen may have been built for a KVM without VMX or SVM.
    fn can_boot_here(&self) -> bool {
        chosen_kernel(self.kernel.as_deref()).is_some() || ebb_machine::arch::has_hardware_support()
    }
}
