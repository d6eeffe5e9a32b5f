//! Choosing the kernel for `--image`.

use std::path::{Path, PathBuf};

use ebb_image::Kernel;

use super::image::with_progress;
use crate::signals::Termination;

/// `--kernel`, or else `$EBB_KERNEL`. `None` stands for the host's own kernel.
pub fn chosen(flag: Option<&Path>) -> Option<PathBuf> {
    let variable = || std::env::var_os("EBB_KERNEL").filter(|value| !value.is_empty());
    flag.map(Into::into).or_else(|| variable().map(Into::into))
}

/// A package is unpacked the first time, which takes some seconds.
pub async fn find(
    path: Option<PathBuf>,
    modules: Option<PathBuf>,
    termination: &mut Termination,
) -> anyhow::Result<Kernel> {
    ebb_control::survive_file_size_limit();
    with_progress(termination, move |progress| {
        Kernel::find(path.as_deref(), modules.as_deref(), progress)
    })
    .await
}
