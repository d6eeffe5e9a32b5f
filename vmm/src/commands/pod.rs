//! The VMM of a pod, which the containerd shim starts.

use std::process::ExitCode;

use ebb_jobs::TemplateMaker;
use ebb_jobs::pod::PodVmm;

use crate::cli::MAKE_TEMPLATE;
use crate::signals::Termination;
use crate::{job, terminal};

pub async fn run() -> anyhow::Result<ExitCode> {
    let mut termination = Termination::new()?;
    let mut vmm = PodVmm::new()?;
    let templates = TemplateMaker { arguments: vec![MAKE_TEMPLATE.into()] };
    let Some((instance, job)) = vmm.start(templates, terminal::restore_and_die).await? else {
        return Ok(ExitCode::FAILURE);
    };
    let outcome = tokio::select! {
        outcome = job::run(&instance, job, None, None, None, &mut termination) => outcome,
        never = vmm.serve(&instance.vm) => never,
    };
    if let Err(error) = &outcome {
        vmm.report(error).await;
    }
    let conclusion = outcome?;
    instance.conclude(conclusion.status, &conclusion.reason, false);
    Ok(conclusion.status.into())
}
